import dataclasses
import json
import sys
from functools import partial

import pytest
import torch

from hotops.cli import models, reports
from hotops.ops.core.suites import suites
from hotops.ops.pool import MAX_POOL2D
from hotops.report import model_bench, operator_bench
from tests.report.pages import Parsed
from tests.support import DEVICE, NET_BACKWARD, python

NET = "tests.support:Net", "--batch", "2", "--size", "8"


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(model_bench, "ROUNDS", 1)
    monkeypatch.setattr(operator_bench, "ROUNDS", 1)
    small = [dataclasses.replace(suite, workloads=suite.cases[:1]) for suite in suites()]
    monkeypatch.setattr(reports, "suites", lambda: small)


def test_bench_a_model(hotops, launches, triton_backend):
    status, out, err = hotops("bench", *NET, "--json")
    result = json.loads(out)
    assert (status, result["correct"], list(result["sides"])) == (0, True, ["PyTorch", "hotops"])
    assert list(result["errors"]) == ["outputs", "gradients", "buffers"]
    assert set(NET_BACKWARD) <= set(launches)
    assert ("No GPU found" in err) == (DEVICE.type == "cpu")


def test_bench_and_explain_with_graphs(hotops):
    status, out, _ = hotops("bench", *NET, "--graphs", "--json")
    result = json.loads(out)
    assert (status, list(result["sides"])) == (0, ["PyTorch", "hotops", "hotops, graphs"])
    assert list(result["errors"]["gradients"]) == list(result["sides"])
    assert f"Graphs that replay: {int(DEVICE.type == 'cuda')} of 1" in hotops("explain", *NET, "--graphs")[1]


def test_bench_an_operator(hotops, launches, triton_backend):
    status, out, _ = hotops("bench", "--ops", "max_pool2d")
    assert status == 0
    assert all(words in out for words in ("floor", "backward alone", "match float64"))
    assert "patch_backward" in launches


@pytest.mark.parametrize("args", [NET, ("--ops", "max_pool2d")], ids=["model", "operator"])
def test_bench_catches_a_wrong_kernel(args, hotops, monkeypatch):
    choice = MAX_POOL2D.choose((torch.ones(1, 1, 2, 2), 2, 2, 0, 1, False, False))
    monkeypatch.setattr(
        MAX_POOL2D, "choose", lambda _: choice._replace(run=lambda x, *rest: -MAX_POOL2D.reference(-x, *rest))
    )
    status, out, _ = hotops("bench", *args)
    assert status == 1
    assert "WRONG" in out


@pytest.mark.parametrize("args", [NET, ("--ops", "batch_norm")], ids=["model", "operator"])
def test_bench_beside_torch_compile(args, hotops, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # Inductor takes a minute
    status, out, _ = hotops("bench", *args, "--compile")
    assert status == 0
    assert "torch.compile" in out


def test_explain(hotops):
    status, out, _ = hotops("explain", *NET)
    assert status == 0
    assert "block.norm  batch_norm+add+relu" in out


@pytest.mark.parametrize(
    ("args", "cell", "has_bars"),
    [
        (("explain", *NET), "block.norm", DEVICE.type == "cuda"),
        (("bench", *NET), "gradients", True),
        (("bench", "--ops", "max_pool2d"), "floor", True),
    ],
    ids=["explain", "model", "operator"],
)
def test_a_page_is_written_beside_the_output(args, cell, has_bars, hotops, tmp_path):
    path = tmp_path / "page.html"
    status, out, _ = hotops(*args, "--json", "--html", path)
    page = Parsed(path.read_text(encoding="utf-8"))
    assert (status, type(json.loads(out))) == (0, dict)
    assert cell in page.texts
    assert bool(page.bars) == has_bars


@pytest.mark.parametrize("command", ["explain", "bench"])
@pytest.mark.parametrize(
    ("path", "cause"),
    [("missing/page.html", "No such file"), (".", "Is a directory"), ("", "Is a directory"), ("-", "name a file")],
)
def test_a_page_that_cannot_be_written_is_refused_first(command, path, cause, hotops, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "load", lambda name: pytest.fail("the work began"))
    status, out, err = hotops(command, *NET, "--html", path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_run_that_fails_leaves_the_pages_path_alone(hotops, tmp_path):
    old, new = tmp_path / "old.html", tmp_path / "new.html"
    old.write_text("earlier")
    assert [hotops("explain", "nowhere:build", "--html", path)[0] for path in (old, new)] == [2, 2]
    assert (old.read_text(), new.exists()) == ("earlier", False)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["bench", "resnet5O"], "no torchvision model named 'resnet5o'; did you mean resnet50"),
        (["bench", "timm:resnet5O"], "no timm model named 'resnet5O'"),
        (["bench", "nowhere.near:build"], "cannot import 'nowhere.near'"),
        (["bench", ":"], "cannot import ''"),
        (["bench", "tests.support:Nett"], "did you mean Net"),
        (["bench", "tests.support:images"], "gave a Tensor, not a torch.nn.Module"),
        (["bench", "tests.support:twins"], "cannot build tests.support:twins: TypeError"),
        (["bench", "tests.support:Block"], "failed on images of shape"),
        (["bench", "torch.nn:Identity"], "has no parameter to train"),
        (
            ["bench", "--ops", "batchnorm"],
            "no operator named 'batchnorm'; did you mean batch_norm or conv_batch_norm or batch_norm_chain?",
        ),
        (["bench", "--ops", "--batch", "2"], "are for models"),
        (["bench", "resnet50", "--batch", "0"], "--batch"),
        (["bench"], "name a model"),
        (["explain"], "MODEL"),
        (["bnech"], "bnech"),
    ],
)
def test_a_mistake_gets_one_line(args, cause, hotops):
    status, out, err = hotops(*args)
    lines = [line for line in err.splitlines() if "No GPU found" not in line]
    assert (status, out, len(lines)) == (2, "", 1)
    assert cause in lines[0]


def test_a_mistyped_setting_gets_one_line():
    run = python("-m", "hotops", "bench", "resnet50", HOTOPS_BACKEND="tritn")
    assert (run.returncode, run.stderr) == (
        2,
        "hotops: HOTOPS_BACKEND must be one of auto, torch, triton, not 'tritn'\n",
    )


@pytest.mark.parametrize(("start", "is_quiet"), [("-m hotops", True), ("hotops", True), ("train.py", False)])
def test_ctrl_c_while_pytorch_loads(start, is_quiet, tmp_path, monkeypatch):
    """A program that only imports hotops keeps its KeyboardInterrupt."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    (tmp_path / start).write_text("from hotops.cli.main import main\nmain()")
    launcher = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.executable, sys.argv[1:])"
    run = python("-c", launcher, sys.executable, *start.split(), "check")  # a background job ignores the signal
    assert (run.returncode, run.stderr) == (130, "") if is_quiet else "KeyboardInterrupt" in run.stderr
