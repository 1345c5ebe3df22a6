"""How a batch norm problem is cut into tiles, and the tiles shared among programs."""

from typing import Any, NamedTuple

import torch

from hotops.ops.norm.problem import Problem
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div, elements_per_load, next_power_of_two, vector_width

PROGRAMS_PER_PROCESSOR = 2
"""Of a kernel that loops. Its pipeline hides the latency, and each further program adds partial results."""

INTERPRETED_SIDE = 64
"""The interpreter pays by the program, so its tiles are wide; it adds rows one by one, so they are not tall."""


class Tile(NamedTuple):
    """What one program holds at a time."""

    columns: int
    warps: int
    loads: int
    """For each lane."""
    max_splits: int = 1
    """How many programs may share a column. It is compiled into the kernel that combines their results."""


class Tiling:
    def __init__(self, problem: Problem, tile: Tile) -> None:
        self.problem, self.tile = problem, tile
        self._facts = facts = device.facts(problem.device)
        self._vector = vector_width(problem.channels)
        # NVIDIA's 16-byte loads can wait in shared memory. All others hold registers while in flight.
        self._deep = facts.nvidia and self._vector * problem.dtype.itemsize >= 16

        widest = max(next_power_of_two(problem.channels), 8 if problem.saves_mask else 1)  # 8 fill a mask byte
        loads = tile.loads if self._deep else min(tile.loads, 2)
        self.columns = min(tile.columns, widest)
        self.rows = (
            tile.warps * facts.lanes * loads * elements_per_load(problem.channels, problem.dtype) // self.columns
        )
        if device.interpreting():
            self.rows, self.columns = INTERPRETED_SIDE, min(INTERPRETED_SIDE, widest)

        self.across, self.down = ceil_div(problem.channels, self.columns), ceil_div(problem.rows, self.rows)
        one_wave = facts.processors * PROGRAMS_PER_PROCESSOR // self.across
        self.splits = max(1, min(one_wave, self.down, tile.max_splits))

    @property
    def turns(self) -> int:
        """Of a looping program's loop."""
        return ceil_div(self.down, self.splits)

    def partials(self) -> Buffer:
        """Room for two results a channel and a count, from each split."""
        return Buffer.flat((2 * self.problem.channels + 1) * self.splits, torch.float32, self.problem.device)

    def sweep(self, kernel: Any, **fixed: Any) -> Launch:
        """A program for each tile."""
        return self._launch(kernel, (self.across * self.down,), **fixed)

    def loop(self, kernel: Any, stages: int, **fixed: Any) -> Launch:
        """One wave of programs, each looping over its share of the rows with `stages` tiles in flight."""
        return self._launch(kernel, (self.across, self.splits), STAGES=stages if self._deep else 2, **fixed)

    def combination(self, kernel: Any, **fixed: Any) -> Launch:
        """A warp for each channel's partial results, which needs no shared memory."""
        channels, columns = self.problem.channels, INTERPRETED_SIDE if device.interpreting() else 1
        fixed |= {"channels": channels, "splits": self.splits, "COLUMNS": columns, "SPLITS": self.tile.max_splits}
        return Launch(kernel, self.problem.device, (ceil_div(channels, columns),), warps=1, **fixed)

    def _launch(self, kernel: Any, grid: tuple[int, ...], **fixed: Any) -> Launch:
        problem = self.problem
        fixed |= {"rows": problem.rows, "vectors": problem.channels // self._vector}
        fixed |= {"VECTOR": self._vector, "ROWS": self.rows, "COLUMNS": self.columns}
        return Launch(kernel, problem.device, grid, warps=self.tile.warps, **fixed)
