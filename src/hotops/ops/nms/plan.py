"""Which calls the kernels serve."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import require, require_floats, require_kernels

WORD = 32
"""Boxes to a word of bits."""
STEP = 1024
MAX_BOXES = 16384
"""One program holds a bit for each."""


class Args(NamedTuple):
    boxes: Tensor
    """[count, 4] of left, top, right and bottom, the best first."""
    threshold: float


@dataclass(frozen=True)
class Problem:
    count: int
    threshold: float
    device: torch.device


def problem_of(args: Args) -> Problem:
    boxes, threshold = args
    require_floats(boxes)
    require_kernels(boxes.device)
    require(boxes.dtype is torch.float32 and boxes.shape[1:] == (4,), "the boxes are not rows of four float32 numbers")
    require(len(boxes) <= MAX_BOXES, f"there are more than {MAX_BOXES} boxes")
    require(type(threshold) is float, "the threshold is unusual")
    return Problem(len(boxes), threshold, boxes.device)
