"""Puts results into the package. Those that are there are dropped where the operator's code has changed since.

scripts/ship_results.py           tunes common models on this GPU, in place of the earlier results for it
scripts/ship_results.py NAME      tunes one of them, and adds its results
scripts/ship_results.py FILE...   adds the results in files that `hotops check` wrote, and needs no GPU
"""

import copy
import json
import math
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
from torch import nn

import hotops
from hotops.ops.nms import NMS
from hotops.report.check import report_file
from hotops.report.check.summary import is_for_everyone
from hotops.runtime import machine
from hotops.tuner.entry import Entry, Index, NewerFormat
from hotops.tuner.operator import operators_for
from hotops.tuner.results import SHIPPED, Judge
from hotops.tuner.results_file import ResultsFile

MODELS = {
    "resnet18": (256, 128, 64, 32),
    "resnet50": (256, 128, 64, 32),
    "resnext50_32x4d": (256, 128, 64, 32),
    "squeezenet1_1": (256, 64),
    "convnext_tiny": (256,),
    "decoder": (8,),
    "suppression": (1,),
}
"""With their batch sizes in training. Inference is tuned at the first."""


def decoder() -> nn.Module:
    """As in diffusion models."""
    first, second = (nn.Conv2d(width, 128, 3, padding=1) for width in (3, 128))
    return nn.Sequential(first, nn.GroupNorm(32, 128), nn.SiLU(), nn.Upsample(scale_factor=2), second, nn.LeakyReLU())


class Suppression(nn.Module):
    """As in a detector's region proposals."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return NMS(*NMS.made_realistic((torch.randn(8192, 4, device=images.device), 0.7)))


def lines_of(path: Path) -> list[str]:
    file = ResultsFile(path)
    file.refresh()
    judge = Judge(file.index)
    return [line for line in file.index.lines() if not judge.staleness(Entry.parse(line))]


def write(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in sorted(lines)))
    print(f"{len(lines)} entries in {path}")


def read_check(path: Path) -> tuple[str, list[str]]:
    """The GPU's family, and the results that hold for this code."""
    try:
        fields = json.loads(path.read_bytes())
        if fields[report_file.FORMAT_KEY] != report_file.FORMAT:
            raise NewerFormat
        family, index = fields["family"], Index()
        index.add(list(map(json.dumps, fields["results"])), 1)
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except NewerFormat:
        sys.exit(f"{path} is from another release of hotops")
    except (KeyError, RecursionError, TypeError, ValueError):
        sys.exit(f"{path} is not a file that `hotops check` wrote, or is damaged")
    if not re.fullmatch(r"gfx[0-9a-f]+|sm_\d+", str(family)):
        sys.exit(f"{path} is not from a GPU")
    if index.faults:
        sys.exit(f"{path} has a damaged result: {next(iter(index.faults.values()))}")
    current = [entry for entry in index if any(each.revision == entry.revision for each in operators_for(entry))]
    print(f"{path}: {len(current)} of {index.count} results are for this code")
    return family, [entry.line for entry in current]


def ship_checks(paths: list[Path]) -> None:
    """All are read before any is shipped."""
    for family, lines in [read_check(path) for path in paths]:
        if lines:
            index, shipped = Index(), SHIPPED / f"{family}.jsonl"
            index.add(lines_of(shipped) + lines, 1)
            write(shipped, index.lines())


def tune_and_ship(names: list[str]) -> None:
    gpu = torch.device("cuda", torch.cuda.current_device())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOTOPS_RESULTS"] = fresh = f"{folder}/results.jsonl"
        for name in names or MODELS:
            own = {"decoder": decoder, "suppression": Suppression}.get(name)
            model, batches = own() if own else torchvision.models.get_model(name), MODELS[name]
            model = model.to(gpu, memory_format=torch.channels_last)
            for batch in batches:
                images = torch.randn(batch, 3, 224, 224, device=gpu).contiguous(memory_format=torch.channels_last)
                with torch.autocast("cuda", torch.bfloat16):
                    print(hotops.tune(model, images, budget=math.inf))
                if batch == batches[0]:
                    with torch.no_grad():
                        print(hotops.tune(copy.deepcopy(model).bfloat16().eval(), images.bfloat16(), budget=math.inf))
        lines = [line for line in lines_of(Path(fresh)) if is_for_everyone(Entry.parse(line))]

    path = SHIPPED / f"{machine.architecture(gpu)}.jsonl"
    kept = [line for line in lines_of(path) if names or Entry.parse(line).device != machine.device_name(gpu)]
    path.parent.mkdir(exist_ok=True)
    (index := Index()).add(kept + lines, 1)
    write(path, index.lines())
    for other in set(SHIPPED.glob("*.jsonl")) - {path}:
        write(other, lines_of(other))


if __name__ == "__main__":
    if {"-h", "--help"} & set(arguments := sys.argv[1:]):
        print(__doc__)
    elif MODELS.keys() >= set(arguments):
        tune_and_ship(arguments)
    else:
        ship_checks(list(map(Path, arguments)))
