"""Batch norm's candidates: which kernels run, on what grid, and which is the default."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.norm.problem import Problem
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div, elements_per_load, next_power_of_two, vector_width


class Tile(NamedTuple):
    """What one program holds at a time."""

    columns: int
    warps: int
    loads: int
    """For each lane."""


REDUCE = Tile(columns=64, warps=4, loads=4)
SWEEP = Tile(columns=64, warps=4, loads=2)
COLUMN = Tile(columns=16, warps=8, loads=2)
MOMENTS_STAGES = 5
SUMS_STAGES = 3
"""Tiles that a loop has in flight. Backward reads up to three tensors, so it takes fewer."""
REDUCERS_PER_PROCESSOR = 2
MAX_SPLITS = 512
"""The most partial results that a channel has. Fixed, so that no size changes the combining kernels."""
MAX_COLUMN_ROWS = 8192
"""Up to here, one launch saves more on the host than its few programs lose on the device."""
INTERPRETED_SIDE = 64
"""The interpreter pays by the program, so its tiles are wide; it adds rows one by one, so they are not tall."""


class Wanted(NamedTuple):
    """The gradients that a backward pass needs, and whether two arrive."""

    input: bool
    weight: bool
    bias: bool
    residual: bool
    two_grads: bool


Step = Callable[..., None]


class Plan(ABC):
    """One way to solve one problem. Launches are built when first needed, as that imports Triton."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        channels, where = problem.channels, problem.device
        self.new_image = Buffer(problem.shape, problem.strides, problem.dtype, where)
        self.new_vector = Buffer.flat(channels, problem.parameter_dtype, where)
        self.new_table = Buffer.flat(4 * channels, torch.float32, where)
        # With a residual, ReLU's mask cannot be recomputed from the input, so it is saved as bits.
        self.saves_mask = problem.relu and problem.residual and problem.differentiable
        self.new_mask = Buffer.flat(problem.rows * ceil_div(channels, 8), torch.uint8, where)
        self._recomputes_mask = problem.relu and not problem.residual
        self._backward: dict[tuple[bool, ...], Step] = {}

    @cached_property
    def forward(self) -> Step:
        """Takes the pointers of `forward_by_columns` as a tuple, and the momentum."""
        if self.problem.training:
            return self._training_forward()
        from hotops.ops.norm.kernels.forward import normalize_by_running

        launch = self._sweep(normalize_by_running, eps=self.problem.eps, RELU=self.problem.relu)
        return lambda tensors, momentum: launch(tensors[:6] + tensors[7:])  # all but the counter

    def backward(self, wanted: tuple[bool, ...]) -> Step:
        """Takes the pointers of `backward_by_columns` as a tuple."""
        step = self._backward.get(wanted)
        if step is None:
            step = self._backward[wanted] = self._new_backward(Wanted(*wanted))
        return step

    @abstractmethod
    def _training_forward(self) -> Step: ...

    @abstractmethod
    def _new_backward(self, wanted: Wanted) -> Step: ...

    def _tiled(self, kernel: Any, tile: Tile, grid: Callable[[int, int], tuple[int, ...]], **fixed: Any) -> Launch:
        """`grid` takes the number of tiles across and down."""
        problem, facts = self.problem, device.facts(self.problem.device)
        vector = vector_width(problem.channels)
        # NVIDIA's 16-byte loads can wait in shared memory. All others hold registers while in flight.
        if not (facts.nvidia and vector * problem.dtype.itemsize >= 16):
            tile = tile._replace(loads=min(tile.loads, 2))
            if "STAGES" in fixed:
                fixed["STAGES"] = 2
        widest = max(8, next_power_of_two(problem.channels))  # 8 fill a byte of the mask
        columns = min(tile.columns, widest)
        rows = tile.warps * facts.lanes * tile.loads * elements_per_load(problem.channels, problem.dtype) // columns
        if device.interpreting():
            rows, columns = INTERPRETED_SIDE, min(INTERPRETED_SIDE, widest)
        return Launch(
            kernel,
            problem.device,
            grid(ceil_div(problem.channels, columns), ceil_div(problem.rows, rows)),
            warps=tile.warps,
            rows=problem.rows,
            vectors=problem.channels // vector,
            VECTOR=vector,
            ROWS=rows,
            COLUMNS=columns,
            **fixed,
        )

    def _sweep(self, kernel: Any, **fixed: Any) -> Launch:
        return self._tiled(kernel, SWEEP, lambda across, down: (across * down,), **fixed)


class ByColumns(Plan):
    """One launch each way."""

    def _training_forward(self) -> Step:
        from hotops.ops.norm.kernels.forward import forward_by_columns

        return self._by_columns(forward_by_columns, eps=self.problem.eps, RELU=self.problem.relu)

    def _new_backward(self, wanted: Wanted) -> Step:
        from hotops.ops.norm.kernels.backward import backward_by_columns

        return self._by_columns(backward_by_columns, TRAINING=self.problem.training, RELU=self._recomputes_mask)

    def _by_columns(self, kernel: Any, **fixed: Any) -> Launch:
        return self._tiled(kernel, COLUMN, lambda across, down: (across,), STAGES=SUMS_STAGES, **fixed)


class Split(Plan):
    """Reduce, combine and sweep, with the rows split over the whole GPU."""

    def _training_forward(self) -> Step:
        from hotops.ops.norm.kernels import forward

        problem = self.problem
        reduce, new_partials = self._reduction(forward.partial_moments, STAGES=MOMENTS_STAGES)
        combine = self._combination(forward.combine_moments, reduce, eps=problem.eps)
        sweep = self._sweep(forward.normalize, RELU=problem.relu, **self._following(True))

        def step(tensors: tuple[Tensor | None, ...], momentum: float) -> None:
            x, residual, weight, bias, running_mean, running_var, batches, table, y, mask = tensors
            partials = new_partials()
            reduce((x, partials))
            combine((partials, weight, bias, running_mean, running_var, batches, table), momentum)
            sweep((x, residual, table, y, mask))

        return step

    def _new_backward(self, wanted: Wanted) -> Step:
        from hotops.ops.norm.kernels import backward

        problem, relu = self.problem, self._recomputes_mask
        fits = problem.training and wanted.input
        sums = fits or wanted.weight or wanted.bias
        reduce, new_partials = self._reduction(backward.partial_gradient_sums, RELU=relu, STAGES=SUMS_STAGES)
        combine = self._combination(backward.combine_gradient_sums, reduce, rows=problem.rows)
        sweep = self._sweep(backward.input_gradient, RELU=relu, **self._following(sums))
        new_fit = Buffer.flat(2 * problem.channels, torch.float32, problem.device)

        def step(tensors: tuple[Tensor | None, ...]) -> None:
            x, grad, other_grad, mask, table, x_grad, weight_grad, bias_grad, residual_grad = tensors
            fit = new_fit() if fits else None
            if sums:
                partials = new_partials()
                reduce((x, grad, other_grad, mask, table, residual_grad, partials))
                combine((partials, table, weight_grad, bias_grad, fit))
                if residual_grad is not None:  # one tensor to read back, in place of up to three
                    grad, other_grad, mask, residual_grad = residual_grad, None, None, None
            if x_grad is not None or residual_grad is not None:
                sweep((x, grad, other_grad, mask, table, fit, residual_grad, x_grad))

        return step

    def _following(self, our_kernel: bool) -> dict[str, bool]:
        """A launch may start early only behind a kernel of ours, which leaves its first reads alone."""
        overlap = our_kernel and device.facts(self.problem.device).overlaps_launches
        return {"overlap": overlap, "OVERLAP": overlap}

    def _reduction(self, kernel: Any, **fixed: Any) -> tuple[Launch, Buffer]:
        """One wave of programs, each looping over its share of the rows; and room for their results."""
        facts = device.facts(self.problem.device)

        def grid(across: int, down: int) -> tuple[int, int]:
            return across, max(1, min(down, facts.processors * REDUCERS_PER_PROCESSOR // across, MAX_SPLITS))

        launch = self._tiled(kernel, REDUCE, grid, OVERLAP=facts.overlaps_launches, **fixed)
        return launch, Buffer.flat((2 * self.problem.channels + 1) * launch.grid[1], torch.float32, self.problem.device)

    def _combination(self, kernel: Any, reduce: Launch, **fixed: Any) -> Launch:
        """A warp to a channel, which needs no shared memory."""
        problem = self.problem
        columns = INTERPRETED_SIDE if device.interpreting() else 1
        fixed |= {"channels": problem.channels, "splits": reduce.grid[1], "COLUMNS": columns, "SPLITS": MAX_SPLITS}
        return Launch(
            kernel, problem.device, (ceil_div(problem.channels, columns),), warps=1, **self._following(True), **fixed
        )


def plans(problem: Problem) -> dict[str, Plan]:
    """The default comes first."""
    both = [("triton-columns", ByColumns(problem)), ("triton-split", Split(problem))]
    return dict(both if problem.rows <= MAX_COLUMN_ROWS else reversed(both))
