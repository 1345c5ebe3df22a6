"""The kernel candidates. Most are offered and never run, so they build nothing until their first call."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.layer_norm.problem import Problem
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, contiguous_strides, next_power_of_two


class Tile(NamedTuple):
    threads: int
    """Or as many more as one row takes."""
    values: int = 8
    """A thread's, of each part."""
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
COMBINED_SHARES, COMBINED_COLUMNS = 512, 8


@dataclass(frozen=True)
class Scheme:
    width: int
    block: int
    """A part's columns."""
    parts: tuple[int, ...]
    """0, 1, ...: a kernel's comprehensions take tuples only."""
    rows: int
    stages: int


class Plan:
    """Its passes take contiguous tensors."""

    def __init__(self, problem: Problem, forward: Tile, backward: Tile) -> None:
        self.problem, self._tiles = problem, (forward, backward)
        self._new_output = self._buffer(problem.shape, problem.output_dtype)
        self._new_statistics = self._buffer((problem.rows, 2), torch.float32)
        shapes = problem.shape, problem.normalized_shape, problem.normalized_shape
        self._new_gradients = [
            self._buffer(shape, dtype) if dtype and learns else None
            for shape, dtype, learns in zip(shapes, problem.dtypes, problem.learns, strict=True)
        ]

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The output, and the statistics if there will be a backward."""
        y, statistics = self._new_output(), self._new_statistics() if any(self.problem.learns) else None
        self._normalize((x, weight, bias, y, statistics))
        return y, statistics

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad, bias_grad = [new() if new else None for new in self._new_gradients]
        partials = self._new_partials() if self._new_partials else None
        self._differentiate((grad, x, weight, statistics, x_grad, partials))
        if partials is not None:
            self._combine((partials, weight_grad, bias_grad))
        return x_grad, weight_grad, bias_grad

    @cached_property
    def _normalize(self) -> Launch:
        from hotops.ops.layer_norm.kernels import normalize_rows

        tiles, fixed = self._tiled(self._tiles[0])
        return Launch(normalize_rows, self.problem.device, (tiles,), eps=self.problem.eps, **fixed)

    @cached_property
    def _differentiate(self) -> Launch:
        """One wave of programs."""
        from hotops.ops.layer_norm.kernels import differentiate_rows

        problem, (tiles, fixed) = self.problem, self._tiled(self._tiles[1])
        x, weight, _ = problem.dtypes
        written = x if problem.learns[0] else None, torch.float32 if any(problem.learns[1:]) else None
        dtypes = problem.output_dtype, x, weight, torch.float32, *written
        wave = Launch(differentiate_rows, problem.device, (1,), **fixed).slots(dtypes)
        return Launch(differentiate_rows, problem.device, (min(tiles, wave),), **fixed)

    @cached_property
    def _new_partials(self) -> Buffer | None:
        shape = self._differentiate.grid[0], 2, self.problem.width
        return self._buffer(shape, torch.float32) if any(self.problem.learns[1:]) else None

    @cached_property
    def _combine(self) -> Launch:
        from hotops.ops.layer_norm.kernels import combine_row_sums

        width, place = self.problem.width, self.problem.device
        return Launch(
            combine_row_sums, place, (ceil_div(2 * width, COMBINED_COLUMNS),), warps=256 // device.facts(place).lanes,
            shares=self._differentiate.grid[0], WIDTH=width, SHARES=COMBINED_SHARES, COLUMNS=COMBINED_COLUMNS,
        )  # fmt: skip

    def _tiled(self, tile: Tile) -> tuple[int, dict[str, Any]]:
        """How many tiles there are, and a launch's arguments."""
        from hotops.runtime.jit import constants

        problem, facts = self.problem, device.facts(self.problem.device)
        width, whole = problem.width, next_power_of_two(problem.width)
        block = max(whole // (4 if 4 * width <= 3 * whole else 2), min(whole, MIN_BLOCK))  # three parts, or two
        threads = max(tile.threads, block // tile.values)
        parts, rows = ceil_div(width, block), threads * tile.values // block
        # A stage holds the input and the gradient in shared memory, at up to 4 bytes each.
        stages = min(tile.stages, max(1, facts.shared // (8 * rows * parts * block))) if facts.nvidia else 1
        scheme = Scheme(width, block, tuple(range(parts)), rows, stages)
        fixed = {"warps": threads // facts.lanes, "rows": problem.rows, "S": constants(scheme)}
        return ceil_div(problem.rows, rows), fixed

    def _buffer(self, shape: Shape, dtype: torch.dtype) -> Buffer:
        return Buffer(shape, contiguous_strides(shape), dtype, self.problem.device)
