"""The measured parts of the manual come from the raw results."""

import json
import re
import shutil

import pytest

from tests.support import ROOT, python

STALE = "run benchmarks/publish/run.py"


@pytest.fixture
def tree(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / "docs").mkdir()
    return tmp_path


def pages(root):
    """The README, the benchmarks, and the chart's words: its geometry varies with fonts and with matplotlib."""
    readme, benchmarks, chart = (
        (root / name).read_text("utf-8") for name in ("README.md", "docs/benchmarks.md", "docs/speed.svg")
    )
    return readme, benchmarks, re.findall(r">([^<]+)</text>", chart)


def published(tree):
    run = python(tree / "benchmarks/publish/run.py")
    assert run.returncode == 0, run.stderr
    return pages(tree)


def change(tree, name, edit):
    path = tree / "benchmarks/results" / name
    run = json.loads(path.read_text())
    edit(run)
    path.write_text(json.dumps(run))


def test_the_pages_match_the_raw_results(tree):
    assert published(tree) == pages(ROOT), STALE


def test_a_new_run_brings_its_own_card_sides_tables_and_losses(tree):
    def uncompiled_and_slow(run):
        run["machine"] = "Card X, torch 9"
        for row in run["rows"]:
            row["step_ms"] = {"PyTorch": 100.0, "hotops": 200.0, "hotops, graphs": 125.0}
            row["busy_ms"] = {"PyTorch": 50.0, "hotops": 40.0, "hotops, graphs": 40.0}

    def row(workload, device, wall, correct=True):
        times = {"PyTorch": {"device": 100, "wall": 100}, "hotops": {"device": device, "wall": wall}}
        floors = {"floor": 10, "backward_floor": 0}
        return {"table": "new", "workload": workload, "runs": "triton", "correct": correct, "times": times, **floors}

    change(tree, "training.json", uncompiled_and_slow)
    rows = [row("behind", 200, 50), row("host-bound", 50, 125), row("level", 104, 104), row("wrong", 50, 50, False)]
    run = {"machine": "Card Y, torch 9", "copy_terabytes_per_second": 1, "rows": rows}
    (tree / "benchmarks/results/operators/new.json").write_text(json.dumps(run))
    readme, benchmarks, chart = published(tree)

    assert "Card X" in readme
    assert "| ResNet-50 | 50.0 | 125.0 | 0.40x |" in readme
    assert "slower than PyTorch, even with graphs: ResNet-50 at batch 256 (0.80x)" in readme
    assert "the check of `wrong`" in readme
    assert "0.40x" in chart
    assert "torch.compile" not in chart
    assert "`hotops bench --ops new`, on Card Y" in benchmarks
    losses = benchmarks[benchmarks.index("## Losses") : benchmarks.index("## The tuner")]
    assert "| behind | PyTorch | device | 200, 100 | 0.50x |" in losses
    assert "| host-bound | PyTorch | wall | 125, 100 | 0.80x |" in losses
    assert "| level |" not in losses


def test_a_cut_file_is_named_and_no_page_changes(tree):
    (tree / "benchmarks/results/sweep.json").write_text('{"machine": ')
    run = python(tree / "benchmarks/publish/run.py")
    assert run.returncode == 1
    assert re.match(r"cannot read \S+sweep.json", run.stderr)
    assert (tree / "README.md").read_bytes() == (ROOT / "README.md").read_bytes()
    assert not list((tree / "docs").iterdir())
