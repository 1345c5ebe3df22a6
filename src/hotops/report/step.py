"""How long a whole step takes in PyTorch, against which `explain` sets the calls that hotops handles."""

import time
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hotops.report.rehearsal import Rehearsal
from hotops.runtime.modes import no_autocast

STEPS = 2
"""The first loads the vendor's kernels."""


def step_microseconds(rehearsal: Rehearsal, devices: list[torch.device]) -> float | None:
    """By the clock, with backward where gradients are wanted. None if the call cannot be made again."""
    with suppress(Exception):
        return round(1e6 * min(_seconds(rehearsal, devices) for _ in range(STEPS)), 2)
    return None


def _seconds(rehearsal: Rehearsal, devices: list[torch.device]) -> float:
    leaves = _differentiable([list(rehearsal.model.parameters()), rehearsal.inputs, rehearsal.keyword_inputs])
    start = _now(devices)
    if (outputs := _differentiable(rehearsal.run())) and leaves:
        with no_autocast():
            torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
    return _now(devices) - start


def _differentiable(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.requires_grad]


def _now(devices: list[torch.device]) -> float:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter()
