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


def only(tree, files):
    shutil.rmtree(folder := tree / "benchmarks/results")
    (folder / "operators").mkdir(parents=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps({"commit": "abc", "machine": "Card X, torch 9"} | content))


def sides(**times):
    return {side.replace("_", "-"): {"ms": ms, "busy_ms": ms / 2, "gib": ms / 10} for side, ms in times.items()}


def operator(workload, device, wall, correct=True):
    times = {"PyTorch": {"device": 100, "wall": 100}, "hotops": {"device": device, "wall": wall}}
    return {"workload": workload, "correct": correct, "times": times, "floor": 10}


def test_the_pages_match_the_raw_results(tree):
    assert published(tree) == pages(ROOT), STALE


def test_a_run_with_gaps_shows_its_figures_losses_and_sources(tree):
    models = {
        "unet": sides(eager=90, eager_contiguous=80, hotops=10, compile=40),
        "ddpm": sides(eager=20, hotops=40),
        "hifigan": sides(hotops=5),
    }
    rows = [operator("behind", 200, 50), operator("host-bound", 50, 125), operator("wrong", 104, 104, correct=False)]
    files = {
        "field": {"models": models, "missing": ["esrgan"]},
        "start-up": {"seconds": {"resnet50": {"pytorch": 3, "cold": 12}}},
        "frameworks": {"jobs": {"monai": {"stock_s": 4, "hotops_s": 1}, "ultralytics": {"stock_s": 5}}},
        "operators/new": {"rows": rows},
        "operators/old": {"commit": "def", "machine": "Card Y, torch 8", "rows": rows[:1]},
    }
    only(tree, files)
    readme, benchmarks, chart = published(tree)

    assert "Card X, at commit abc" in readme
    assert "| U-Net | 80.0 | 20.0 (40.0) | 10.0 | 8.00x | 2.00x |" in readme
    assert "| HiFi-GAN inference | - | - | 5.0 | - | - |" in readme
    assert "better layout in 1 of 3 networks" in readme
    assert (
        "**2.00x** against PyTorch (2 of 3 networks), and **2.00x** against `torch.compile`'s GPU time (1 of" in readme
    )
    assert "Slower than PyTorch: DDPM (0.50x)." in readme
    assert "ESRGAN gave no figure; `wrong` failed its check" in readme
    assert {"8.00x", "4.00x", "0.50x"} <= set(chart)

    assert "| U-Net | 16 x 512² | 8.00, 4.00, 1.00 |" in benchmarks
    assert "| ResNet-50 | 3.0 | 12.0 | - | - |" in benchmarks
    assert "| MONAI's sliding window over 256 x 256 x 192 | 4.0 | 1.00 |" in benchmarks
    assert "Of 4 rows, 2 are slower than PyTorch on the device and\n1 in wall time" in benchmarks
    assert "| 0.50x: behind | 0.80x: host-bound |" in benchmarks
    assert "| `old` (at commit def, on Card Y, torch 8) | 0.50x, 2.00x | 5% | 0.50x: behind | - |" in benchmarks
    assert benchmarks.count("commit abc") == 1
    assert "tuner" not in benchmarks


def test_an_output_that_is_far_from_pytorchs_is_a_failure(tree):
    models = {name: sides(eager=2, eager_contiguous=2, hotops=1) for name in ("unet", "ddpm", "esrgan")}
    for name, difference in {"unet": 0.6, "ddpm": 0.6, "esrgan": float("nan")}.items():
        models[name]["hotops"]["difference"] = difference
    models["ddpm"]["eager-contiguous"]["difference"] = 0.4
    only(tree, {"field": {"models": models}})
    assert "** U-Net differs from PyTorch's output; ESRGAN differs from PyTorch's output." in published(tree)[0]


def test_a_part_that_fails_leaves_no_older_figure(tree):
    for script in ("field/run.py", "operators.py"):
        (tree / "benchmarks" / script).write_text("raise SystemExit(1)")
    script = """if True:
        import measure
        for part in ("classifiers", "operators"):
            measure.measure(part, measure.HERE / "results", {"commit": "abc", "machine": "Card X"})
    """
    run = python("-c", f"import sys; sys.path.insert(0, {str(tree / 'benchmarks')!r})\n{script}")
    assert run.returncode == 0, run.stderr
    readme, benchmarks, _ = published(tree)
    assert "ShuffleNetV2 gave no figure; Some of part `operators` gave no figure" in readme
    assert "| ShuffleNetV2 |" not in benchmarks
    assert "## Operators" not in benchmarks


@pytest.mark.parametrize("text", ['{"machine": ', '{"machine": "Card X", "models": {}}'], ids=["cut", "no commit"])
def test_a_bad_file_is_named_and_no_page_changes(tree, text):
    (tree / "benchmarks/results/sweep.json").write_text(text)
    run = python(tree / "benchmarks/publish/run.py")
    assert run.returncode == 1
    assert re.match(r"cannot (read|use) \S+sweep.json", run.stderr)
    assert (tree / "README.md").read_bytes() == (ROOT / "README.md").read_bytes()
    assert not list((tree / "docs").iterdir())
