"""Which calls the kernels serve, and how their rows are cut into tiles."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.checks import (
    FLOATS,
    MAX_PIXELS,
    is_list,
    require,
    require_floats,
    require_kernels,
    tried,
    wanted_gradients,
)
from hotops.runtime import device
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two
from hotops.tuner.arguments import Arguments

MAX_WIDTH = 8192
"""A program keeps whole rows in its registers, and in backward two sums for each column."""


class Args(NamedTuple):
    x: Tensor
    normalized_shape: Any
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    dtype: torch.dtype | None
    """If given, the norm works in float32, as under autocast, and rounds its result to this."""


@dataclass(frozen=True)
class Problem:
    shape: Shape
    normalized_shape: Shape
    eps: float
    dtypes: tuple[torch.dtype | None, ...]
    """Of the input, the weight and the bias. None for one that is absent."""
    needs_grad: tuple[bool, ...]
    """Which of those get a gradient."""
    output_dtype: torch.dtype
    casts: int
    """Of the input and the output, those that PyTorch would copy to another dtype."""
    device: torch.device

    @property
    def width(self) -> int:
        return math.prod(self.normalized_shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.width


def problem_of(args: Arguments) -> Problem:
    x, shape, weight, bias, eps, dtype = args
    require_floats(x)
    require_kernels(x.device)
    require(is_list(shape) and shape and all(type(size) is int for size in shape), "the normalized shape is unusual")
    require(x.shape[-len(shape) :] == tuple(shape), "the normalized shape does not fit the input")
    for each in (weight, bias):
        if each is not None:
            require_floats(each)
            require((each.shape, each.device) == (tuple(shape), x.device), "a parameter does not fit the input")
    require(type(eps) in (int, float) and abs(eps) < 2**30, "eps is unusual")
    require(dtype is None or dtype in FLOATS, f"there is no kernel for {dtype}")

    dtypes = tuple(each if each is None else each.dtype for each in (x, weight, bias))
    needs_grad = wanted_gradients(x, weight, bias)
    working = torch.float32 if dtype else _pytorchs_dtype(x, weight, bias)
    output = dtype or working
    casts = (x.dtype != working) + (output != working)
    problem = Problem(tuple(x.shape), tuple(shape), float(eps), dtypes, needs_grad, output, casts, x.device)
    require(problem.width <= MAX_WIDTH, f"a row has more than {MAX_WIDTH} elements")
    require(problem.rows <= MAX_PIXELS, "the rows are too many to count in 32 bits")
    return problem


def _pytorchs_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """What autocast does, and which dtypes may be mixed, depends on the device. So one element is tried."""
    x, (weight, bias) = x.new_empty(1), (each if each is None else each.new_empty(1) for each in parameters)
    return tried(lambda: F.layer_norm(x, (1,), weight, bias, 1.0), "PyTorch does not mix these dtypes").dtype


class Tile(NamedTuple):
    threads: int
    """The least: a row that needs more gets more."""
    values: int = 8
    """How many a thread holds of each part of a row."""
    stages: int = 1
    """Backward's tiles in flight."""


TILES = {
    "triton": (Tile(64), Tile(128, values=4, stages=3)),
    "triton-large": (Tile(128), Tile(128, stages=3)),
    "triton-small": (Tile(64, values=4), Tile(64, stages=4)),
}
"""Each candidate's, forward and backward. The default comes first."""

MIN_BLOCK = 32
"""Narrower parts would split a row's sectors of memory between accesses."""


@dataclass(frozen=True)
class Config:
    width: int
    block: int
    """A part's columns."""
    parts: tuple[int, ...]
    """0, 1, ...: a kernel's comprehensions take tuples only."""
    rows: int
    stages: int


def tiled(problem: Problem, tile: Tile) -> tuple[Config, int]:
    """The config, and a program's warps."""
    facts, width, whole = device.facts(problem.device), problem.width, next_power_of_two(problem.width)
    block = max(whole // (4 if 4 * width <= 3 * whole else 2), min(whole, MIN_BLOCK))  # three parts, or two
    threads = max(tile.threads, block // tile.values)
    parts, rows = ceil_div(width, block), threads * tile.values // block
    # A stage holds the input and the gradient in shared memory, at up to 4 bytes each.
    stages = min(tile.stages, max(1, facts.shared // (8 * rows * parts * block))) if facts.nvidia else 1
    return Config(width, block, tuple(range(parts)), rows, stages), threads // facts.lanes
