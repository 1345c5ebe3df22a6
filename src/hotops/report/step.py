"""How long a whole step takes in PyTorch, against which `explain` sets the calls that hotops handles."""

import time
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hotops.report.model_copy import ModelCopy
from hotops.runtime.modes import no_autocast

STEPS = 2
"""The first loads the vendor's kernels."""


def step_microseconds(twin: ModelCopy, devices: list[torch.device]) -> float | None:
    """By the clock, with backward where gradients are wanted. None if the call cannot be made again."""
    with suppress(Exception):
        return round(1e6 * min(_seconds(twin, devices) for _ in range(STEPS)), 2)
    return None


def _seconds(twin: ModelCopy, devices: list[torch.device]) -> float:
    leaves = _differentiable([list(twin.model.parameters()), twin.inputs, twin.keyword_inputs])
    start = _now(devices)
    if (outputs := _differentiable(twin.run())) and leaves:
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
