"""Batch norm's problems, and the launches that solve them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two, vector_width

MAX_SPLITS = 512
"""The most partial results that a channel has. Fixed, so that no size changes the combining kernels."""


@dataclass(frozen=True)
class Problem:
    shape: Shape
    strides: Shape
    """The output's."""
    dtype: torch.dtype
    device: torch.device
    training: bool
    eps: float
    relu: bool
    residual: bool
    differentiable: bool

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.channels


class Tile(NamedTuple):
    """What one program holds at a time."""

    bytes: int
    columns: int
    warps: int
    stages: int = 1
    evict: str = ""


class Tiling(NamedTuple):
    moments: Tile
    sums: Tile
    normalize: Tile
    gradient: Tile
    moments_per_processor: int = 4
    sums_per_processor: int = 4
    overlap: bool = True
    rev: bool = False
    rev_back: bool = False
    combine: int = 1


TILINGS = {
    "triton": Tiling(Tile(4096, 64, 4, 4), Tile(4096, 64, 4, 3), Tile(4096, 64, 4), Tile(4096, 64, 4)),
}


class Backward(NamedTuple):
    """Which gradients arrive, and which are wanted."""

    two_grads: bool
    input: bool
    weight: bool
    bias: bool
    residual: bool


class Plan:
    """One tiling of one problem. Each launch is built when it is first needed."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem = problem
        self.tiling = tiling
        self.channels = problem.channels
        self.strides = problem.strides
        # With a residual, ReLU's mask cannot be recomputed from the input, so it is saved as bits.
        saves_mask = problem.relu and problem.residual and problem.differentiable
        self.mask_shape = (problem.rows, ceil_div(problem.channels, 8)) if saves_mask else None
        self._facts = device.facts(problem.device)
        self._overlap = self._facts.overlaps_launches and tiling.overlap
        self._backward: dict[Backward, tuple[Launch, Launch, Launch]] = {}

    @cached_property
    def training_launches(self) -> tuple[Launch, Launch, Launch]:
        from hotops.ops.norm import kernels

        problem, tiling = self.problem, self.tiling
        reduce = self._reduction(kernels.partial_moments, tiling.moments, tiling.moments_per_processor, REV=tiling.rev)
        combine = self._combination(kernels.combine_moments, reduce, eps=problem.eps)
        sweep = self._sweep(kernels.normalize, tiling.normalize, self._overlap, eps=problem.eps, RELU=problem.relu, REV=tiling.rev)
        return reduce, combine, sweep

    @cached_property
    def eval_launch(self) -> Launch:
        from hotops.ops.norm import kernels

        problem = self.problem
        return self._sweep(kernels.normalize, self.tiling.normalize, False, eps=problem.eps, RELU=problem.relu, REV=False)

    def backward_launches(self, backward: Backward) -> tuple[Launch, Launch, Launch]:
        if launches := self._backward.get(backward):
            return launches
        from hotops.ops.norm import kernels

        problem, tiling = self.problem, self.tiling
        reduce = self._reduction(kernels.partial_gradient_sums, tiling.sums, tiling.sums_per_processor, RELU=problem.relu, REV=tiling.rev_back)
        combine = self._combination(kernels.combine_gradient_sums, reduce, rows=problem.rows)
        # Only a sweep that follows the combining kernel may overlap: others could outrun their gradient.
        overlap = self._overlap and problem.training and backward.input
        recomputes_mask = problem.relu and not problem.residual
        sweep = self._sweep(kernels.input_gradient, tiling.gradient, overlap, RELU=recomputes_mask, REV=tiling.rev_back, EARLY=not problem.residual)
        launches = self._backward[backward] = reduce, combine, sweep
        return launches

    def new_partials(self, like: Tensor, reduce: Launch) -> Tensor:
        return like.new_empty((2 * self.channels + 1) * reduce.grid[1], dtype=torch.float32)

    def _geometry(self, tile: Tile) -> dict[str, Any]:
        vector = vector_width(self.channels)
        columns = min(tile.columns, max(8, next_power_of_two(self.channels)))
        return {
            "warps": tile.warps,
            "rows": self.problem.rows,
            "vectors": self.channels // vector,
            "VECTOR": vector,
            "ROWS": tile.bytes // self.problem.dtype.itemsize // columns,
            "COLUMNS": columns,
            "EVICT": tile.evict,
        }

    def _tiles(self, geometry: dict[str, Any]) -> tuple[int, int]:
        return ceil_div(self.channels, geometry["COLUMNS"]), ceil_div(self.problem.rows, geometry["ROWS"])

    def _reduction(self, kernel: Any, tile: Tile, per_processor: int, **fixed: Any) -> Launch:
        """One wave of programs, each looping over its share of the rows."""
        geometry = self._geometry(tile)
        across, down = self._tiles(geometry)
        splits = max(1, min(down, self._facts.processors * per_processor // across, MAX_SPLITS))
        fixed |= {"STAGES": tile.stages, "OVERLAP": self._overlap}
        return Launch(kernel, self.problem.device, (across, splits), **geometry, **fixed)

    def _combination(self, kernel: Any, reduce: Launch, **fixed: Any) -> Launch:
        """A warp a channel, which needs no shared memory."""
        columns = self.tiling.combine if self.problem.device.type == "cuda" else 64
        fixed |= {"channels": self.channels, "splits": reduce.grid[1], "COLUMNS": columns, "SPLITS": MAX_SPLITS}
        grid = (ceil_div(self.channels, columns),)
        return Launch(kernel, self.problem.device, grid, warps=min(columns, 8), overlap=self._overlap, OVERLAP=self._overlap, **fixed)

    def _sweep(self, kernel: Any, tile: Tile, overlap: bool, **fixed: Any) -> Launch:
        geometry = self._geometry(tile)
        grid = (math.prod(self._tiles(geometry)),)
        return Launch(kernel, self.problem.device, grid, overlap=overlap, OVERLAP=overlap, **geometry, **fixed)
