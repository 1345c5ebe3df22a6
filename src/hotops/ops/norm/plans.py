"""Batch norm's candidates, which take one, two or three launches each way, and the default rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm.geometry import Tile, Tiling
from hotops.ops.norm.problem import Problem
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.layouts import ceil_div

SWEEP = Tile(columns=64, warps=4, loads=2)
MOMENTS_STAGES = 5
STAGES = 3
"""The moments read one tensor and the other loops up to three, in about the same shared memory."""

MAX_TURNS = 32
"""Loops this short keep the GPU busy for less time than the host takes over the call."""
HOPELESS_TURNS = 1024
"""One launch with a longer loop takes milliseconds, and its sums gather more rounding than is allowed."""

Pointers = tuple[Tensor | None, ...]
Forward = Callable[[Pointers, float], None]
"""Takes x, residual, weight, bias, running_mean, running_var, batches, table, y and mask; and the momentum."""
Backward = Callable[[Pointers], None]
"""Takes x, grad, other_grad, mask, table, x_grad, weight_grad, bias_grad and residual_grad."""


class Plan(ABC):
    """One way to solve one problem. Launches are built when first needed, as that imports Triton."""

    TILE: Tile

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.tiling = Tiling(problem, self.TILE)
        channels, where = problem.channels, problem.device
        self.new_image = Buffer(problem.shape, problem.strides, problem.dtype, where)
        self.new_vector = Buffer.flat(channels, problem.parameter_dtype, where)
        self.new_table = Buffer.flat(4 * channels, torch.float32, where)
        self.new_mask = Buffer.flat(problem.rows * ceil_div(channels, 8), torch.uint8, where)

        self._recomputes_mask = problem.relu and not problem.residual
        self._overlap = device.facts(where).overlaps_launches
        # A launch may start early only behind a kernel of ours, which leaves its first reads alone.
        self._early: dict[str, Any] = {"overlap": self._overlap, "OVERLAP": self._overlap}
        self._backward: dict[tuple[bool, ...], Backward] = {}

    @cached_property
    def forward(self) -> Forward:
        if self.problem.training:
            return self._training_forward()
        from hotops.ops.norm.kernels.forward import normalize_by_running

        launch = Tiling(self.problem, SWEEP).sweep(normalize_by_running, eps=self.problem.eps, RELU=self.problem.relu)
        return lambda tensors, momentum: launch(tensors[:6] + tensors[7:])  # all but `batches`

    def backward(self, needs: tuple[bool, ...], two_grads: bool) -> Backward:
        """`needs` tells which of the input, weight, bias and residual take a gradient."""
        key = *needs, two_grads  # a launch serves one pattern of absent pointers
        step = self._backward.get(key)
        if step is None:
            input, weight, bias, _ = needs
            reduces = weight or bias or (input and self.problem.training)
            step = self._backward[key] = self._reducing_backward() if reduces else self._elementwise_backward()
        return step

    def _elementwise_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import input_gradient

        launch = Tiling(self.problem, SWEEP).sweep(input_gradient, RELU=self._recomputes_mask, OVERLAP=False)

        def step(tensors: Pointers) -> None:
            *inputs, x_grad, _, _, residual_grad = tensors
            if x_grad is not None or residual_grad is not None:
                launch((*inputs, None, residual_grad, x_grad))

        return step

    @abstractmethod
    def _training_forward(self) -> Forward: ...

    @abstractmethod
    def _reducing_backward(self) -> Backward: ...


class OneLaunch(Plan):
    """Programs own whole columns. There are few of them, which suits only short matrices."""

    TILE = Tile(columns=16, warps=8, loads=2)

    def _training_forward(self) -> Forward:
        from hotops.ops.norm.kernels.forward import forward_by_columns

        problem = self.problem
        launch = self.tiling.loop(
            forward_by_columns, STAGES, eps=problem.eps, RELU=problem.relu, SPLITS=1, OVERLAP=False
        )
        return lambda tensors, momentum: launch((*tensors, None), momentum)

    def _reducing_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import backward_by_columns

        training, relu = self.problem.training, self._recomputes_mask
        launch = self.tiling.loop(backward_by_columns, STAGES, TRAINING=training, RELU=relu, SPLITS=1, OVERLAP=False)
        return lambda tensors: launch((*tensors, None))


class Split(Plan):
    """A first launch reduces each split's rows. Subclasses finish from its partial results, a last pointer."""

    def _training_forward(self) -> Forward:
        from hotops.ops.norm.kernels.forward import partial_moments

        reduce = self.tiling.loop(partial_moments, MOMENTS_STAGES, OVERLAP=self._overlap)
        new_partials, finish = self.tiling.partials(), self._finish_forward()

        def step(tensors: Pointers, momentum: float) -> None:
            partials = new_partials()
            reduce((tensors[0], partials))
            finish((*tensors, partials), momentum)

        return step

    def _reducing_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import partial_gradient_sums

        reduce = self.tiling.loop(partial_gradient_sums, STAGES, RELU=self._recomputes_mask, OVERLAP=self._overlap)
        new_partials, finish = self.tiling.partials(), self._finish_backward()

        def step(tensors: Pointers) -> None:
            x, grad, other_grad, mask, table, x_grad, weight_grad, bias_grad, residual_grad = tensors
            partials = new_partials()
            reduce((x, grad, other_grad, mask, table, residual_grad, partials))
            if residual_grad is not None:  # one tensor to read back, in place of up to three
                grad, other_grad, mask = residual_grad, None, None
            finish((x, grad, other_grad, mask, table, x_grad, weight_grad, bias_grad, None, partials))

        return step

    @abstractmethod
    def _finish_forward(self) -> Forward: ...

    @abstractmethod
    def _finish_backward(self) -> Backward: ...


class TwoLaunches(Split):
    """Every program of the second launch combines its columns for itself, so there may be only a few splits."""

    TILE = Tile(columns=32, warps=4, loads=2, max_splits=64)

    def _finish_forward(self) -> Forward:
        from hotops.ops.norm.kernels.forward import forward_by_columns

        return self._by_columns(forward_by_columns, eps=self.problem.eps, RELU=self.problem.relu)

    def _finish_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import backward_by_columns

        return self._by_columns(backward_by_columns, TRAINING=self.problem.training, RELU=self._recomputes_mask)

    def _by_columns(self, kernel: Any, **fixed: Any) -> Callable[..., None]:
        return self.tiling.loop(kernel, STAGES, SPLITS=self.TILE.max_splits, **self._early, **fixed)


class ThreeLaunches(Split):
    """Reduce, combine and sweep, each on the grid that suits it."""

    TILE = Tile(columns=64, warps=4, loads=4, max_splits=512)

    def _finish_forward(self) -> Forward:
        from hotops.ops.norm.kernels.forward import combine_moments, normalize

        combine = self.tiling.combination(combine_moments, eps=self.problem.eps, **self._early)
        sweep = Tiling(self.problem, SWEEP).sweep(normalize, RELU=self.problem.relu, **self._early)

        def finish(tensors: Pointers, momentum: float) -> None:
            x, residual, *state, table, y, mask, partials = tensors
            combine((partials, *state, table), momentum)
            sweep((x, residual, table, y, mask))

        return finish

    def _finish_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import combine_gradient_sums, input_gradient

        problem = self.problem
        combine = self.tiling.combination(combine_gradient_sums, rows=problem.rows, **self._early)
        sweep = Tiling(problem, SWEEP).sweep(input_gradient, RELU=self._recomputes_mask, **self._early)
        new_fit = Buffer.flat(2 * problem.channels, torch.float32, problem.device)

        def finish(tensors: Pointers) -> None:
            *inputs, table, x_grad, weight_grad, bias_grad, _, partials = tensors
            fit = new_fit() if problem.training else None
            combine((partials, table, weight_grad, bias_grad, fit))
            if x_grad is not None:
                sweep((*inputs, table, fit, None, x_grad))

        return finish


def plans(problem: Problem) -> dict[str, Plan]:
    """The default comes first: the fewest launches whose loops stay short."""
    found = {"triton-1": OneLaunch(problem), "triton-2": TwoLaunches(problem), "triton-3": ThreeLaunches(problem)}
    default = next((name for name, plan in found.items() if plan.tiling.turns <= MAX_TURNS), "triton-3")
    if found["triton-1"].tiling.turns > HOPELESS_TURNS:
        del found["triton-1"]
    return {default: found.pop(default), **found}


def prefers_pytorch(problem: Problem) -> str | None:
    """Two-byte accesses lose to PyTorch on large inputs, unless fusion saves it whole passes."""
    narrow = problem.channels % 2 and problem.channels > 1 and problem.dtype.itemsize == 2
    large = Tiling(problem, TwoLaunches.TILE).turns > MAX_TURNS
    unfused = not (problem.relu or problem.residual)
    mostly_masked = problem.saves_mask and problem.channels < 8
    if problem.training and narrow and large and (unfused or mostly_masked):
        return "an odd number of 16-bit channels allows only narrow loads"
    return None
