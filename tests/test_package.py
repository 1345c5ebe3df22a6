import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, python


def test_importing_loads_nothing_heavy_and_touches_no_gpu():
    script = """
import sys, torch
before = set(sys.modules)
import hotops
packages = {name.split(".")[0] for name in set(sys.modules) - before}
print(torch.cuda.is_initialized(), *packages - sys.stdlib_module_names)
"""
    run = python("-c", script)
    assert run.stdout.split() == ["False", "hotops"], run.stderr


def test_without_triton_everything_runs_in_pytorch():
    script = """
import sys
sys.modules["triton"] = None
import hotops
from tests.support import Net, assert_same_step, images, twins
stock, ours = twins(Net())
assert_same_step(stock, ours, images())
print(hotops.explain(ours, images()))
"""
    run = python("-c", script)
    assert run.stdout.count("Triton is not installed") == 3, run.stderr


def test_accelerating_leaves_no_setting_changed():
    script = """
import torch, hotops, hotops.runtime.tracing.frames
def settings():
    return [getattr(torch._dynamo.config, name) for name in hotops.runtime.tracing.frames.CONFIG]
before = settings()
hotops.accelerate(torch.nn.BatchNorm1d(2))(torch.randn(3, 2))
assert settings() == before
torch.distributions.Normal(0.0, -1.0)
"""
    assert "ValueError: Expected parameter scale" in python("-c", script, TRITON_INTERPRET="1").stderr


def test_the_torch_range_that_is_stated_is_the_one_that_is_tested():
    pins = runpy.run_path(ROOT / "scripts/environment.py")
    oldest, newest = (re.fullmatch(r"torch==(\d+\.\d+).*", pins[end][0])[1] for end in ("OLDEST", "NEWEST"))
    assert f"torch {oldest} to {newest}" in (ROOT / "README.md").read_text("utf-8")
    assert f'"torch>={oldest}"' in (ROOT / "pyproject.toml").read_text()


def succeeded(run):
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def pip(command, *args):
    """Offline, with the torch and setuptools that are here."""
    succeeded(python("-m", "pip", command, "--no-deps", "--no-index", "--no-build-isolation", *args, PYTHONPATH=""))


def wheel(source):
    pip("wheel", "--wheel-dir", source / "dist", source)
    (built,) = source.glob("dist/hotops-*-py3-none-any.whl")
    return built


def git_url(source):
    author = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in ("init",), ("add", "."), ("commit", "--no-verify", "--message", "All that git does not ignore"):
        succeeded(subprocess.run(["git", *author, *command], cwd=source, capture_output=True, text=True))
    return f"git+{source.as_uri()}"


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


USERS_MODEL = """
import pathlib, hotops
from torch import nn

def build():
    pathlib.Path("imported-from").write_text(hotops.__file__)
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(8, 4))
"""
USERS_SCRIPT = """
import copy, json, os, torch
from importlib import metadata

device = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
backend = torch._dynamo.lookup_backend("hotops")  # before anything imports it

import hotops, mine
from hotops.runtime import machine
from hotops.tuner.results import shipped_results

stock, x = mine.build()[:4].to(device), torch.randn(2, 3, 8, 8, device=device)
with hotops.backend("triton"):
    torch.testing.assert_close(hotops.accelerate(copy.deepcopy(stock))(x), stock(x), rtol=1e-3, atol=1e-3)
    summary = str(hotops.explain(stock, x)).splitlines()[0]
machine.architecture = lambda _: "sm_90"
shipped_results.cache_clear()
package = metadata.distribution("hotops")
print(json.dumps({
    "summary": summary,
    "shipped": len(shipped_results(torch.device(device)).lines()),
    "backends": [each.load() is backend for each in package.entry_points.select(group="torch_dynamo_backends")],
    "licence": package.metadata.get_all("License-File"),
    "folder": str(package.locate_file("")),
}))
"""


@pytest.mark.long
@pytest.mark.parametrize("packed", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_runs_from_another_folder(packed, tmp_path, monkeypatch):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip("install", "--no-compile", "--target", site, packed(source))
    assert files(site / "hotops") == files(source / "src/hotops")
    shutil.rmtree(source)

    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    Path("mine.py").write_text(USERS_MODEL)
    command = site / "bin/hotops", "bench", "mine:build", "--batch", "8", "--size", "16", "--json", "--html", "a.html"
    assert json.loads(succeeded(python(*command, PYTHONPATH=str(site))))["correct"]
    assert Path("imported-from").read_text() == str(site / "hotops/__init__.py")
    assert "mine:build" in Path("a.html").read_text("utf-8")

    found = json.loads(succeeded(python("-c", USERS_SCRIPT, PYTHONPATH=str(site))))
    assert "2 of 2" in found.pop("summary")
    assert found.pop("shipped") == len((site / "hotops/tuner/shipped/sm_90.jsonl").read_text().splitlines()) > 0
    assert found == {"backends": [True], "licence": ["LICENSE"], "folder": str(site)}
