"""Reads the raw results, and works out what the pages say of them. Any part, and any side, may be missing."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, mode
from typing import Any

Row = dict[str, Any]

MODEL_MARGIN, OPERATOR_MARGIN, OPERATOR_MICROSECONDS = 0.03, 0.05, 4
"""Identical code differs by this much, so a loss is what exceeds it."""
MOST_DIFFERENCE = 0.25
"""From PyTorch's first output, relative to it. With random weights in bf16, rounding gives most networks up to 0.14."""
FIELD = {
    "yolo11s": ("YOLO11s", "Detection", "16 x 640²"),
    "yolo11s-inference": ("YOLO11s inference", "Detection", "32 x 640²"),
    "faster-rcnn": ("Faster R-CNN", "Detection", "4, of changing sizes"),
    "unet": ("U-Net", "Segmentation", "16 x 512²"),
    "nnunet": ("nnU-Net", "Medical", "2 x 128³"),
    "vae-decoder": ("VAE decoder inference", "Diffusion", "1 x 128²"),
    "ddpm": ("DDPM", "Diffusion", "32 x 64²"),
    "esrgan": ("ESRGAN", "Upscaling", "16 x 64²"),
    "hifigan": ("HiFi-GAN inference", "Audio", "16 x 400"),
    "efficientnet": ("EfficientNet-B0", "Classification", "128 x 224²"),
    "convnext-v2": ("ConvNeXt-V2", "Classification", "64 x 224²"),
    "resnet50-one-image": ("ResNet-50 inference, one image", "Classification", "1 x 224²"),
}
"""Title, task and input, in the tables' order."""
CLASSIFIERS = {
    "resnet50": "ResNet-50",
    "resnet50-32": "ResNet-50, batch 32",
    "resnet50-inference": "ResNet-50 inference",
    "resnext50": "ResNeXt-50",
    "densenet121": "DenseNet-121",
    "mobilenet-v2": "MobileNetV2",
    "regnet-y": "RegNetY-3.2GF",
    "convnext-t": "ConvNeXt-T",
    "shufflenet-v2": "ShuffleNetV2",
}
TITLES = {name: title for name, (title, *_) in FIELD.items()} | CLASSIFIERS
JOBS = {
    "ultralytics": "An epoch of YOLO11s in Ultralytics, 24 batches of 16 x 640²",
    "diffusers": "A Stable Diffusion 1.5 picture, 20 steps at 512²",
    "monai": "MONAI's sliding window over 256 x 256 x 192",
    "flop-count": "YOLO11s' FLOP count",
    "onnx-export": "YOLO11s' ONNX export",
}
STOCK, COMPILED, OURS = "PyTorch", "torch.compile", "hotops"
"""An operator's sides."""


def ratio(theirs: float | None, ours: float | None) -> float | None:
    return theirs / ours if theirs and ours else None


def mean(speeds: Iterable[float | None]) -> float | None:
    known = [speed for speed in speeds if speed]
    return geometric_mean(known) if known else None


@dataclass(frozen=True)
class Network:
    name: str
    sides: dict[str, Row]

    @property
    def title(self) -> str:
        return TITLES.get(self.name, f"`{self.name}`")

    @property
    def eager(self) -> Row:
        """In its better layout."""
        layouts = [self.sides[side] for side in ("eager", "eager-contiguous") if side in self.sides]
        return min(layouts, key=lambda row: row["ms"], default={})

    @property
    def ours(self) -> Row:
        return self.sides["hotops"]

    @property
    def compiled_ms(self) -> float | None:
        return self.sides.get("compile", {}).get("busy_ms")

    @property
    def has_both_layouts(self) -> bool:
        return self.sides.keys() >= {"eager", "eager-contiguous"}

    @property
    def over_eager(self) -> float | None:
        return ratio(self.eager.get("ms"), self.ours["ms"])

    @property
    def over_compiled(self) -> float | None:
        return ratio(self.compiled_ms, self.ours["ms"])

    @property
    def is_slower(self) -> bool:
        return (self.over_eager or 1) < 1 - MODEL_MARGIN


@dataclass(frozen=True)
class Table:
    """One of `hotops bench --ops`."""

    name: str
    run: Row

    def speeds(self, peer: str, clock: str) -> list[tuple[float, str]]:
        rows = [row for row in self.run["rows"] if peer in row["times"]]
        return [(row["times"][peer][clock] / row["times"][OURS][clock], row["workload"]) for row in rows]

    def speed(self, peer: str, clock: str) -> float | None:
        return mean(speed for speed, _ in self.speeds(peer, clock))

    @property
    def share(self) -> float:
        return geometric_mean(row["floor"] / row["times"][OURS]["device"] for row in self.run["rows"])

    def losses(self, clock: str) -> int:
        times = [(row["times"][OURS][clock], row["times"][STOCK][clock]) for row in self.run["rows"]]
        return sum(ours - stock > max(OPERATOR_MARGIN * stock, OPERATOR_MICROSECONDS) for ours, stock in times)


def read(path: Path) -> Row:
    try:
        run = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if not (isinstance(run, dict) and run.keys() >= {"commit", "machine"}):
        sys.exit(f"cannot use {path}: it does not name its commit and its machine")
    return run


def networks(run: Row | None) -> list[Network]:
    found = run.get("models", {}) if run else {}
    names = [name for name in TITLES if name in found] + sorted(found.keys() - TITLES.keys())
    return [Network(name, found[name]) for name in names if "hotops" in found[name]]


def differs(ours: Row, other_layout: Row | None = None) -> bool:
    """Some networks amplify rounding so much that PyTorch's own two layouts disagree."""
    return not ours.get("difference", 0) <= max(MOST_DIFFERENCE, 3 * (other_layout or {}).get("difference", 0))


def failures(runs: Iterable[Row], tables: Iterable[Table]) -> Iterator[str]:
    for run in runs:
        yield from (f"{TITLES.get(name, name)} gave no figure" for name in run.get("missing", ()))
        unlike = [each.title for each in networks(run) if differs(each.ours, each.sides.get("eager-contiguous"))]
        unlike += [JOBS.get(name, name) for name, row in run.get("jobs", {}).items() if differs(row)]
        yield from (f"{title} differs from PyTorch's output" for title in unlike)
    for table in tables:
        yield from (f"`{row['workload']}` failed its check" for row in table.run["rows"] if not row["correct"])


def load(folder: Path) -> dict[str, Any]:
    """All that the templates can name."""
    runs = {path.stem: read(path) for path in sorted(folder.glob("*.json"))}
    tables = [Table(path.stem, read(path)) for path in sorted(folder.glob("operators/*.json"))]
    groups = {part: networks(runs.get(part)) for part in ("field", "classifiers", "sweep")}
    sources = [(run["commit"], run["machine"]) for run in (*runs.values(), *(table.run for table in tables))]
    commit, machine = mode(sources or [("none", "GPU")])
    return groups | {
        "runs": runs,
        "tables": tables,
        "measured": [f"`{part}`" for part in sorted([*runs, *["operators"] * bool(tables)]) if "." not in part],
        "commit": commit,
        "machine": machine,
        "operator_losses": {clock: sum(table.losses(clock) for table in tables) for clock in ("device", "wall")},
        "failures": list(failures(runs.values(), tables)),
    }
