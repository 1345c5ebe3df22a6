"""Batch norm's three steps in one, two or three launches each way. Fewer launches have less parallelism."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm.geometry import Matrix, Tile, Tiling, addresses, cells, features, folded, natural, pooled, ragged
from hotops.ops.norm.plan import Problem
from hotops.runtime import device
from hotops.runtime.launch import hidden
from hotops.runtime.layouts import Shape
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

ELEMENTWISE = {
    "pixels": Tile(columns=64, warps=4, loads=2),
    "planes": Tile(columns=2, warps=4, loads=2),
    "folded": Tile(columns=64, warps=4, loads=8),
    "ragged": Tile(columns=1, warps=4, loads=4),
    "joined": Tile(columns=64, warps=4, loads=4),
    "pooled": Tile(columns=64, warps=4, loads=1),
    "maxima": Tile(columns=64, warps=2, loads=1),
}
MOMENTS_STAGES = 5
STAGES = 3
"""The moments read one tensor and the other loops up to three, in about the same shared memory."""
CELLS = Tile(columns=64, warps=4, loads=1, max_splits=512)
MAX_TURNS = 32
"""Loops this short keep the GPU busy for less time than the host takes over the call."""
MAX_NARROW = 1 << 22
"""Past this many elements, loads of less than 16 bytes keep the GPU busy for longer than that."""
HOPELESS_TURNS = 1024
"""One launch with a longer loop takes milliseconds, and its sums gather more rounding than is allowed."""

Pointers = tuple[Tensor | None, ...]
Forward = Callable[[Pointers, float, Sequence[Tensor], Tensor | None], None]
"""Takes x, residual, weight, bias, running_mean, running_var, batches, stats, y and aux; the momentum; the pieces,
if x is the first of several; and the earlier statistics."""
Backward = Callable[[Pointers, int, int, tuple[int, ...] | None], None]
"""Takes x, grad, other_grad, aux, stats, carried, x_grad, weight_grad, bias_grad and residual_grad; the pitches of
grad and carried; and the pieces' addresses."""

NOTHING_KNOWN = range(0)


class Schedule(ABC):
    """One candidate's buffers and launches for one problem. A launch is built when first needed."""

    LAUNCHES: int
    TILES: dict[str, Tile]

    def __init__(self, problem: Problem, matrix: Matrix) -> None:
        self.problem, self.matrix = problem, matrix
        self.tiling = Tiling(problem, matrix, self.TILES[matrix.view])
        self._overlap = device.facts(problem.device).overlaps_launches
        self._features = features(problem)
        self._forwards: dict[range, Forward] = {}
        self._backwards: dict[tuple[bool, ...], Backward] = {}

        shape, channels, where = problem.out_shape, problem.channels, problem.device
        self.new_input = Buffer(problem.shape, problem.strides, problem.dtype, where)
        self.new_output = Buffer(
            shape, problem.strides_of(shape) if problem.pooling else problem.strides, problem.out_dtype, where
        )
        self.new_proxy = Buffer(problem.shape, (0,) * len(shape), problem.dtype, where)
        self.new_vector = Buffer.flat(channels, problem.parameter_dtype, where)
        self.new_stats = Buffer.flat(5 * channels, torch.float32, where)
        self.new_aux = {
            "": None,
            "bits": Buffer.flat(matrix.bit_bytes, torch.uint8, where),
            "values": self.new_output,
            "taps": Buffer(shape, self.new_output.strides, torch.uint8, where),
        }[problem.aux]

    @cached_property
    def piece_strides(self) -> list[Shape]:
        batch, _, *sizes = self.problem.shape
        return [self.problem.strides_of((batch, width, *sizes)) for width in self.problem.widths]

    @cached_property
    def forward(self) -> Forward:
        return self.forward_knowing(NOTHING_KNOWN)

    def forward_knowing(self, known: range) -> Forward:
        """The statistics of the pieces at `known` are in the earlier statistics."""
        step = self._forwards.get(known)
        if step is None:
            step = self._training_forward(known) if self.problem.training else self._running_forward()
            self._forwards[known] = step
        return step

    def backward(self, needs: Sequence[bool], two_grads: bool, carries: bool = False) -> Backward:
        """`needs` tells which of the input, weight, bias and residual take a gradient."""
        key = *needs, two_grads, carries  # a launch serves one pattern of absent pointers
        step = self._backwards.get(key)
        if step is None:
            input, weight, bias, _ = needs
            reduces = weight or bias or (input and self.problem.training)
            step = self._backwards[key] = self._reducing_backward() if reduces else self._elementwise_backward()
        return step

    def _elementwise_tiling(self, output: bool) -> Tiling:
        problem, matrix = self.problem, self.matrix
        if problem.pooling:
            kind = "maxima" if problem.pooling.reduction == "max" and not problem.aux else "pooled"
            return Tiling(problem, pooled(problem) if output else cells(problem), ELEMENTWISE[kind])
        is_joined = len(problem.widths) > 1 and matrix.view == "pixels"
        return Tiling(
            problem, matrix, ELEMENTWISE["joined" if is_joined else "ragged" if matrix.ragged else matrix.view]
        )

    def _running_forward(self) -> Forward:
        from hotops.ops.norm.kernels.forward import normalize

        launch = self._elementwise_tiling(output=True).elementwise(normalize, **self._features)
        return lambda tensors, momentum, pieces, earlier: launch(tensors[:6] + tensors[7:], addresses(pieces))

    def _elementwise_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import input_gradient

        launch = self._elementwise_tiling(output=False).elementwise(input_gradient, **self._features)

        def step(tensors: Pointers, *scalars: Any) -> None:
            *inputs, x_grad, _, _, residual_grad = tensors
            if x_grad is not None or residual_grad is not None:
                launch((*inputs, x_grad, None, residual_grad), *scalars)

        return step

    @abstractmethod
    def _training_forward(self, known: range) -> Forward: ...

    @abstractmethod
    def _reducing_backward(self) -> Backward: ...


class OneLaunch(Schedule):
    """Programs own whole columns. There are few of them, which suits only short matrices."""

    LAUNCHES = 1
    TILES = {"pixels": Tile(columns=16, warps=8, loads=2), "planes": Tile(columns=2, warps=4, loads=2)}  # noqa: RUF012

    def _training_forward(self, known: range) -> Forward:
        from hotops.ops.norm.kernels.forward import forward_by_columns

        launch = self.tiling.loop(forward_by_columns, STAGES, {"known": None}, **self._features)
        return lambda tensors, momentum, pieces, earlier: launch((*tensors, None, None), momentum, None)

    def _reducing_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import backward_by_columns

        launch = self.tiling.loop(backward_by_columns, STAGES, training=self.problem.training, **self._features)
        return lambda tensors, *scalars: launch((*tensors, None), *scalars)


class Split(Schedule):
    """A first launch reduces each split's rows. Subclasses finish from its partial results."""

    def _training_forward(self, known: range) -> Forward:
        from hotops.ops.norm.kernels.forward import partial_moments

        problem, tiling, fixed = self.problem, self.tiling, dict[str, Any](known=None)
        if known:
            before, widths, after = (
                problem.widths[: known.start],
                problem.widths[known.start : known.stop],
                problem.widths[known.stop :],
            )
            fixed["known"] = hidden((sum(before), sum(widths)))
            if not (before or after):
                finish = self._finish_forward(fixed, overlap=False)
                return lambda tensors, momentum, pieces, earlier: finish(
                    tensors, None, earlier, momentum, addresses(pieces)
                )
            fresh = problem.with_pieces(before + after)
            tiling = Tiling(fresh, matrix := natural(fresh), self.TILES[matrix.view])
        reduce = tiling.loop(partial_moments, MOMENTS_STAGES, admits=self._overlap)
        new_partials, counts_first = tiling.partials(), problem.cumulative
        finish = self._finish_forward(fixed | {"splits": tiling.splits}, self._overlap)

        def step(tensors: Pointers, momentum: float, pieces: Sequence[Tensor], earlier: Tensor | None) -> None:
            partials, batches = new_partials(), tensors[6] if counts_first else None
            if pieces:
                unknown = [*pieces[: known.start], *pieces[known.stop :]]
                reduce((unknown[0], batches, partials), addresses(unknown))
                finish(tensors, partials, earlier, momentum, addresses(pieces))
            else:
                reduce((tensors[0], batches, partials), None)
                finish(tensors, partials, None, momentum, None)

        return step

    def _reducing_backward(self) -> Backward:
        from hotops.ops.norm.kernels.backward import partial_gradient_sums

        problem, dense = self.problem, self.matrix.pitch
        tiling = Tiling(problem, cells(problem), CELLS) if problem.pooling else self.tiling
        reduce = tiling.loop(partial_gradient_sums, STAGES, admits=self._overlap, **self._features)
        new_partials, finish = tiling.partials(), self._finish_backward(tiling, self._features)
        finish_plainly = self._finish_backward(tiling, {})

        def step(tensors: Pointers, pitch: int, carried_pitch: int, pieces: tuple[int, ...] | None) -> None:
            x, grad, other_grad, aux, stats, *outputs, residual_grad = tensors
            partials = new_partials()
            reduce((x, grad, other_grad, aux, stats, residual_grad, partials), pitch, pieces)
            if residual_grad is None:
                finish((*tensors, partials), pitch, carried_pitch, pieces)
            else:  # one tensor to read back, in place of up to three
                finish_plainly((x, residual_grad, None, None, stats, *outputs, None, partials), dense, 0, None)

        return step

    @abstractmethod
    def _finish_forward(self, fixed: dict[str, Any], overlap: bool) -> Callable[..., None]:
        """It takes `Forward`'s tensors, the partial results, the earlier statistics, the momentum and the addresses."""

    @abstractmethod
    def _finish_backward(self, reduction: Tiling, features: dict[str, Any]) -> Backward:
        """It takes the partial results as a last pointer."""


class TwoLaunches(Split):
    """Every program of the second launch combines its columns for itself, so there may be only a few splits."""

    LAUNCHES = 2
    TILES = {  # noqa: RUF012
        "pixels": Tile(columns=32, warps=4, loads=2, max_splits=64),
        "planes": Tile(columns=2, warps=4, loads=2, max_splits=64, programs=4),
    }

    def _finish_forward(self, fixed: dict[str, Any], overlap: bool) -> Callable[..., None]:
        from hotops.ops.norm.kernels.forward import forward_by_columns

        launch = self.tiling.loop(
            forward_by_columns, STAGES, fixed, splits=self.tiling.tile.max_splits, overlap=overlap,
            cumulative=self.problem.cumulative, **self._features,
        )  # fmt: skip
        return lambda tensors, partials, earlier, *scalars: launch((*tensors, partials, earlier), *scalars)

    def _finish_backward(self, reduction: Tiling, features: dict[str, Any]) -> Backward:
        from hotops.ops.norm.kernels.backward import backward_by_columns

        return reduction.loop(
            backward_by_columns, STAGES, splits=reduction.tile.max_splits, overlap=self._overlap,
            training=self.problem.training, **features,
        )  # fmt: skip


class ThreeLaunches(Split):
    """The reduction, the combination and the elementwise pass, each on the grid that suits it."""

    LAUNCHES = 3
    TILES = {  # noqa: RUF012
        "pixels": Tile(columns=64, warps=4, loads=4, max_splits=512),
        "planes": Tile(columns=2, warps=4, loads=2, max_splits=512, programs=8),
        "folded": Tile(columns=64, warps=4, loads=4, max_splits=128),
    }

    def _finish_forward(self, fixed: dict[str, Any], overlap: bool) -> Callable[..., None]:
        from hotops.ops.norm.kernels.forward import combine_moments, normalize

        early, cumulative = self._overlap, self.problem.cumulative
        combine = self.tiling.combination(combine_moments, fixed, admits=early, overlap=overlap, cumulative=cumulative)
        elementwise = self._elementwise_tiling(output=True).elementwise(normalize, overlap=early, **self._features)

        def finish(
            tensors: Pointers, partials: Tensor | None, earlier: Tensor | None, momentum: float, pieces: Any
        ) -> None:
            x, residual, *state, stats, y, aux = tensors
            combine((partials, earlier, *state, stats), momentum)
            elementwise((x, residual, None, None, None, None, stats, y, aux), pieces)

        return finish

    def _finish_backward(self, reduction: Tiling, features: dict[str, Any]) -> Backward:
        from hotops.ops.norm.kernels.backward import combine_gradient_sums, input_gradient

        problem, early = self.problem, self._overlap
        combine = reduction.combination(combine_gradient_sums, admits=early, overlap=early)
        elementwise = self._elementwise_tiling(output=False).elementwise(input_gradient, overlap=early, **features)
        new_fit = Buffer.flat(2 * problem.channels, torch.float32, problem.device)

        def finish(tensors: Pointers, *scalars: Any) -> None:
            *inputs, stats, carried, x_grad, weight_grad, bias_grad, _, partials = tensors
            fit = new_fit() if problem.training else None
            combine((partials, stats, weight_grad, bias_grad, fit))
            if x_grad is not None:
                elementwise((*inputs, stats, carried, x_grad, fit, None), *scalars)

        return finish


def schedules_for(problem: Problem) -> dict[str, Schedule]:
    """The default comes first: the fewest launches whose loops stay short."""
    matrix, found = natural(problem), dict[str, Schedule]()
    if not problem.pooling:
        # A cumulative average is counted by one launch and read by the next. Pieces share their statistics.
        if (
            not (problem.cumulative or problem.widths)
            and (one := OneLaunch(problem, matrix)).tiling.turns <= HOPELESS_TURNS
        ):
            found["triton-1"] = one
        found["triton-2"] = TwoLaunches(problem, matrix)
    found["triton-3"] = ThreeLaunches(problem, matrix)
    if aligned := folded(problem):
        found["triton-folded"] = ThreeLaunches(problem, aligned)
    if widened := ragged(problem):
        found["triton-ragged"] = ThreeLaunches(problem, widened)

    default = next(
        (name for name in ("triton-1", "triton-2") if name in found and found[name].tiling.turns <= MAX_TURNS),
        "triton-3",
    )
    is_narrow = matrix.vector * problem.dtype.itemsize < 16
    if is_narrow and (default == "triton-3" or math.prod(problem.shape) > MAX_NARROW):
        default = "triton-ragged" if widened else "triton-folded" if aligned else "triton-3"
    return {default: found.pop(default), **found}
