"""Runs the benchmark, or the parts named, into benchmarks/results. Each file records the commit and the card.

field        Detection, segmentation, diffusion, audio and more: eager in both layouts, hotops and torch.compile
classifiers  The same for torchvision's classifiers
sweep        Many more of torchvision's and timm's, without torch.compile
operators    The tables of `hotops bench --ops --compile`
start-up     The first three steps of a process
frameworks   Whole programs in Ultralytics, diffusers and MONAI
tuner        How well the tuner chooses on a quiet GPU

`make measure PARTS="field start-up"` runs this, and then publishes. The scripts that it calls have further options.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from field import models

from hotops.runtime.machine import default_device, describe

HERE = Path(__file__).resolve().parent
EAGER_AND_HOTOPS = "eager,eager-contiguous,hotops"
AT_ONCE = 14
"""Models in one run of field/run.py, which has a process for each."""
SWEEP = """
    alexnet efficientnet_v2_s googlenet maxvit_t mnasnet1_0 mobilenet_v3_large regnet_y_800mf squeezenet1_1 swin_t
    vgg11_bn vit_b_32 wide_resnet50_2 timm:convmixer_768_32 timm:cspdarknet53 timm:dla34 timm:dpn68 timm:ecaresnet26t
    timm:ese_vovnet19b_dw timm:ghostnet_100 timm:hrnet_w18_small timm:legacy_xception timm:levit_128s timm:mixnet_s
    timm:mobilevit_xxs timm:nf_resnet26 timm:repvgg_a0 timm:res2net50_26w_4s timm:resnest14d
""".split()  # noqa: SIM905
UNCOMPILED = {"faster-rcnn"}
"""Its sizes change on every step, and a profile of one step would not stand for the rest."""

Files = dict[str, dict[str, Any]]
"""Contents, by the file's name in the results."""

failed: list[str] = []


def run(script: str, *args: object, **options: Any) -> None:
    """A script that fails still leaves what it has measured."""
    if subprocess.run([sys.executable, HERE / script, *map(str, args)], **options).returncode:
        failed.append(script)


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() and path.stat().st_size else {}


def networks(names: list[str], sides: str, part: str, scratch: Path) -> Files:
    jobs, found = [f"{name}={EAGER_AND_HOTOPS if name in UNCOMPILED else sides}" for name in names], {}
    for first in range(0, len(jobs), AT_ONCE):
        run("field/run.py", "--profile", 3, "--json", path := scratch / f"{first}.json", *jobs[first : first + AT_ONCE])
        found |= {job.partition("=")[0]: rows for job, rows in read(path).get("models", {}).items()}
    return {part: {"models": found, "missing": [name for name in names if name not in found]}}


def operators(part: str, scratch: Path) -> Files:
    run("operators.py", scratch)
    return {f"{part}/{path.stem}": read(path) for path in scratch.glob("*.json")}


def start_up(part: str, scratch: Path) -> Files:
    run("first_step.py", "--json", path := scratch / "run.json")
    return {part: read(path)}


def frameworks(part: str, scratch: Path) -> Files:
    run("frameworks.py", "--json", path := scratch / "run.json")
    return {part: read(path) and {"jobs": read(path)}}


def tuner(part: str, scratch: Path) -> Files:
    with (path := scratch / "run.json").open("w") as output:
        run("tuner/choices.py", "--quick", stdout=output)
    return {part: read(path)}


PARTS = {
    "field": partial(networks, list(models.FIELD), f"{EAGER_AND_HOTOPS},compile"),
    "classifiers": partial(networks, list(models.CLASSIFIERS), f"{EAGER_AND_HOTOPS},compile"),
    "sweep": partial(networks, SWEEP, EAGER_AND_HOTOPS),
    "operators": operators,
    "start-up": start_up,
    "frameworks": frameworks,
    "tuner": tuner,
}


def head() -> str:
    def git(*args: str) -> str:
        return subprocess.run(["git", *args], cwd=HERE.parent, capture_output=True, text=True).stdout.strip()

    if commit := git("rev-parse", "--short", "HEAD"):
        return commit + "-modified" * bool(git("status", "--porcelain", "src"))
    sys.exit("this is no git checkout: name its commit with --commit")


def measure(part: str, into: Path, source: dict[str, str]) -> None:
    """No older figure of the part outlives the run, so a failure cannot pass for a result."""
    earlier_failures = len(failed)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOTOPS_RESULTS"] = f"{scratch}/results.jsonl"  # empty, as a new user's is
        files = PARTS[part](part, Path(scratch))
    if failed[earlier_failures:] and not files.get(part, {}).get("missing"):
        files[f"{part}.failed"] = {"missing": [f"Some of part `{part}`"]}
    for old in [*into.glob(f"{part}.*"), *into.glob(f"{part}/*.json")]:
        old.unlink()
    for name, content in files.items():
        if content:
            (path := into / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(source | content, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS))
    parser.add_argument("--into", type=Path, default=HERE / "results", metavar="FOLDER")
    parser.add_argument("--commit", help="for a copy of the tree that git does not know")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        sys.exit(f"the benchmark needs a GPU, and torch {torch.__version__} finds none")
    source = {"commit": options.commit or head(), "machine": describe(default_device())}
    for part in options.parts:
        measure(part, options.into, source)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
