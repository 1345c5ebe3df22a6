"""The kernel candidates of each pass: each puts its operands in the kernels' layout, allocates, and launches.

Most are offered and never run, so they build nothing until their first call.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv.bands import BandedTile, BandedWork
from hotops.ops.conv.config import Filters, Segments, Tile, Work
from hotops.ops.conv.plan import Epilogue, Geometry, Problem, packing_of
from hotops.ops.core.autograd import Tensors
from hotops.ops.core.convolution.auxiliary import Packing, Relayout, combination, hidden_axes, steps_of
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import (
    Shape,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
    lies_as,
    with_strides,
)
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

MEND_TILE = 128
PROGRAMS_A_PROCESSOR = 4
MAX_BOXES_A_SHARE = 128
"""The matrix units truncate, which would bias a longer sum."""

_WHOLE = Segments(1, 1)
_NO_NORM = (None,) * 4


def _relayout(geometry: Geometry, shape: Shape, contiguous: bool) -> Relayout:
    return Relayout(shape, contiguous, geometry.dtype, geometry.device)


class Convolution:
    """The forward pass or, transposed, the input's gradient."""

    def __init__(self, problem: Problem, tile: Tile | BandedTile, transposed: bool) -> None:
        self._problem, self._tile, self._transposed = problem, tile, transposed

    def followed_by(self, epilogue: Epilogue) -> "Convolution":
        return Convolution(replace(self._problem, epilogue=epilogue), self._tile, self._transposed)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *_settled: object, norm: Tensors = _NO_NORM
    ) -> Tensor:
        """`norm` has the epilogue's mean, variance, weight and bias."""
        launch, as_read, weight_strides, new_target, as_returned = self._built
        source, weight, target = as_read(x), with_strides(weight, weight_strides), new_target()
        launch((source, weight, bias if bias is None else bias.contiguous(), target, *norm))
        if self._mend:
            self._mend((source, weight, target))
        return as_returned(target) if as_returned else target

    __call__ = forward

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, *_settled: object) -> Tensor:
        return self.forward(grad, weight, None)

    @cached_property
    def _mend(self) -> Launch | None:
        """Bands and block-diagonal matrices have more zeros, and their kernels look for NaN themselves."""
        from hotops.ops.core.convolution.kernels import mend_input_gradient

        geometry, tile = self._problem.geometry, self._tile
        if not self._transposed or isinstance(tile, BandedTile) or geometry.block_groups > 1:
            return None
        overlap = device.facts(geometry.device).overlaps_launches
        return Launch(
            mend_input_gradient, geometry.device, (geometry.input_shape[1],), warps=2, overlap=overlap,
            strides=hidden(steps_of(_weight_strides(self._problem, tile))), axes=hidden_axes(geometry.axes),
            batch=geometry.batch, group_in=geometry.group_in, group_out=geometry.group_out,
            BLOCK=MEND_TILE, CONTIGUOUS=geometry.runs_contiguous, OVERLAP=overlap,
        )  # fmt: skip

    @cached_property
    def _built(self) -> tuple[Callable[..., None], Relayout, Shape, Buffer, Relayout | None]:
        geometry, tile, strides = self._problem.geometry, self._tile, _weight_strides(self._problem, self._tile)
        source, target = (geometry.input_shape, geometry.output_shape)[:: -1 if self._transposed else 1]
        launch = (
            _BandedLaunches(self._problem, tile, self._transposed)
            if isinstance(tile, BandedTile)
            else _convolution(self._problem, tile, self._transposed, strides)
        )
        contiguous, strides = _runs_contiguous(geometry, tile), _as_the_weight_has(self._problem, strides)
        as_read, as_returned = _relayout(geometry, source, contiguous), _relayout(geometry, target, geometry.contiguous)
        # With one pixel, the layouts differ only in the strides of axes of size 1.
        if geometry.contiguous == contiguous or max(target[2:]) == 1:
            return launch, as_read, strides, as_returned.new, None
        return launch, as_read, strides, _relayout(geometry, target, contiguous).new, as_returned


def _runs_contiguous(geometry: Geometry, tile: Tile | BandedTile) -> bool:
    return geometry.runs_contiguous or isinstance(tile, BandedTile)


def _weight_strides(problem: Problem, tile: Tile | BandedTile) -> Shape:
    """A copy puts neighbouring threads' weights together. A depthwise sliding window reads them only once."""
    geometry, shape = problem.geometry, problem.weight_shape
    if not geometry.is_depthwise:
        return channels_last_strides(shape)
    if isinstance(tile, BandedTile) or tile.slides or geometry.contiguous:
        return contiguous_strides(shape)
    return 1, 1, *(shape[0] * step for step in contiguous_strides(shape[2:]))


def _as_the_weight_has(problem: Problem, strides: Shape) -> Shape:
    """The weight's own strides, if they differ only on axes of size 1. Each call then settles it in one comparison."""
    own = torch.empty_strided(problem.weight_shape, problem.weight_grad_strides, device="meta")
    return problem.weight_grad_strides if lies_as(own, strides) else strides


class WeightGradient:
    def __init__(self, problem: Problem, tile: Tile | BandedTile) -> None:
        self._problem, self._tile = problem, tile

    def gradients(self, grad: Tensor, x: Tensor, *_settled: object) -> tuple[Tensor, Tensor | None]:
        correlate, as_input, as_output, new_weight_grad, new_bias_grad = self._built
        weight_grad, bias_grad = new_weight_grad(), new_bias_grad() if new_bias_grad else None
        correlate(as_input(x), as_output(grad), weight_grad, bias_grad)
        return with_strides(weight_grad, self._problem.weight_grad_strides), bias_grad

    @cached_property
    def _built(self) -> tuple[Callable[..., None], Relayout, Relayout, Buffer, Buffer | None]:
        problem, geometry, shape = self._problem, self._problem.geometry, self._problem.weight_shape
        tile, contiguous = self._tile, _runs_contiguous(geometry, self._tile)
        return (
            _BandedCorrelation(problem, tile) if isinstance(tile, BandedTile) else _Correlation(problem, tile),
            _relayout(geometry, geometry.input_shape, contiguous),
            _relayout(geometry, geometry.output_shape, contiguous),
            Buffer(shape, _as_the_weight_has(problem, problem.weight_strides), geometry.dtype, geometry.device),
            Buffer.flat(shape[0], geometry.dtype, geometry.device) if problem.has_bias else None,
        )


def _convolution(problem: Problem, tile: Tile, transposed: bool, weight_strides: Shape) -> Launch:
    """The forward pass or, transposed, the input's gradient. It takes a source, weights, bias, target and norm."""
    from hotops.ops.conv.kernels.direct import convolve_direct
    from hotops.ops.conv.kernels.sliding_window import convolve_sliding

    geometry, (output_step, _, tap_step) = problem.geometry, steps_of(weight_strides)
    is_by_tap = output_step == 1 and geometry.group_in * geometry.taps > 1
    filters = Filters(geometry.group_out, geometry.group_in, output_step, 0 if is_by_tap else tap_step)
    work = Work(geometry, "input_grad" if transposed else "forward", tile)
    common = _arguments(work, tile, filters=filters, epilogue=problem.epilogue)
    if not tile.slides:
        return Launch(convolve_direct, geometry.device, (work.programs * work.config.phases,), **common)

    def sliding(segmenting: Segments) -> Launch:
        return Launch(
            convolve_sliding, geometry.device, (work.programs * segmenting.segments,), **segmenting._asdict(), **common
        )

    dtypes = geometry.dtype, geometry.dtype, geometry.dtype if problem.has_bias else None, geometry.dtype
    return sliding(work.segmenting(sliding(_WHOLE).slots(dtypes + problem.epilogue.norm_dtypes)))


class _Correlation:
    """The gradients of the weight and the bias."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        from hotops.ops.conv.kernels.direct import correlate_direct
        from hotops.ops.conv.kernels.sliding_window import correlate_sliding

        geometry, place, has_bias = problem.geometry, problem.geometry.device, problem.has_bias
        work, packing = Work(geometry, "weight_grad", tile), packing_of(geometry)
        size, overlap = packing.size, work.config.overlap

        def launch(shares: int, segmenting: Segments) -> Launch:
            kernel, sliding = (correlate_sliding, segmenting._asdict()) if tile.slides else (correlate_direct, {})
            return Launch(
                kernel, place, (shares * work.programs_a_share,),
                tiles=work.tiles, shares=shares, size=size, **sliding, **_arguments(work, tile),
            )  # fmt: skip

        slots = launch(1, _WHOLE).slots((geometry.dtype,) * 2 + (torch.float32, torch.float32 if has_bias else None))
        segmenting = work.weight_segmenting(slots) if tile.slides else _WHOLE
        shares = work.shares(segmenting.segments, slots)
        self._correlate = launch(shares, segmenting)
        self._new_partial = Buffer.flat(shares * size, torch.float32, place)
        self._new_bias_partial = Buffer.flat(shares * packing.channels, torch.float32, place) if has_bias else None
        self._combine = _combination(problem, tile, packing, shares, has_bias, overlap)

    def __call__(self, x: Tensor, grad: Tensor, weight_grad: Tensor, bias_grad: Tensor | None) -> None:
        sums, bias_sums = self._new_partial(), self._new_bias_partial() if self._new_bias_partial else None
        self._correlate((x, grad, sums, bias_sums))
        self._combine((sums, bias_sums, weight_grad, bias_grad, x, grad))


def _combination(
    problem: Problem, tile: Tile | BandedTile, packing: Packing, shares: int, has_bias: bool, overlap: bool
) -> Callable[[Sequence[Tensor | None]], None]:
    """Takes the weight's and the bias's partial gradients, the whole ones, the input and the output's gradient."""
    geometry = problem.geometry
    launch = combination(
        packing, shares, problem.weight_strides, geometry.axes, geometry.batch, geometry.device,
        groups=geometry.groups, has_bias=has_bias, contiguous=_runs_contiguous(geometry, tile), overlap=overlap,
    )  # fmt: skip
    pitches = hidden((geometry.input_shape[1], geometry.output_shape[1]))
    return lambda tensors: launch(tensors, pitches)


def _arguments(work: Work, tile: Tile, **features: Any) -> dict[str, Any]:
    config = replace(work.config, **features)
    return _shapes(work) | {"warps": tile.warps, "registers": tile.registers, "units": work.units, "S": config}


def _shapes(work: Work | BandedWork) -> dict[str, Any]:
    return {"source_shape": hidden(work.source_shape), "target_shape": hidden(work.target_shape)}


class _BandedLaunches:
    def __init__(self, problem: Problem, tile: BandedTile, transposed: bool) -> None:
        from hotops.ops.conv.kernels.banded import convolve_banded, spread_filters

        geometry = problem.geometry
        work, place = BandedWork(geometry, "input_grad" if transposed else "forward", tile), geometry.device
        config, matrices = work.config, geometry.groups * work.config.filter_rows
        self._new_bands = Buffer.flat(matrices * config.patch[2] * config.field[2], geometry.dtype, place)
        self._spread = Launch(spread_filters, place, (matrices,), warps=2, B=config)
        arguments: Any = _banded_arguments(work, tile) | {"B": replace(config, epilogue=problem.epilogue)}
        self._convolve = Launch(convolve_banded, place, (geometry.groups * work.boxes,), **arguments)

    def __call__(self, tensors: Sequence[Tensor | None]) -> None:
        (source, weight, *rest), bands = tensors, self._new_bands()
        self._spread((weight, bands))
        self._convolve((source, weight, bands, *rest))


class _BandedCorrelation:
    def __init__(self, problem: Problem, tile: BandedTile) -> None:
        from hotops.ops.conv.kernels.banded import correlate_banded

        geometry, place = problem.geometry, problem.geometry.device
        work, packing = BandedWork(geometry, "weight_grad", tile), packing_of(replace(geometry, contiguous=True))
        programs, wanted = geometry.groups * work.config.steps, PROGRAMS_A_PROCESSOR * device.facts(place).processors
        shares = min(work.boxes, max(ceil_div(wanted, programs), ceil_div(work.boxes, MAX_BOXES_A_SHARE)))
        parts = shares * math.prod(work.config.patch[:2])
        self._new_partial = Buffer.flat(parts * packing.size, torch.float32, place)
        self._correlate = Launch(
            correlate_banded, place, (programs * shares,), shares=shares, size=packing.size,
            **_banded_arguments(work, tile),
        )  # fmt: skip
        self._combine = _combination(problem, tile, packing, parts, has_bias=False, overlap=False)

    def __call__(self, x: Tensor, grad: Tensor, weight_grad: Tensor, bias_grad: Tensor | None) -> None:
        sums = self._new_partial()
        self._correlate((x, grad, sums))
        self._combine((sums, None, weight_grad, None, x, grad))
        if bias_grad is not None:
            torch.sum(grad, (0, *range(2, grad.dim())), out=bias_grad)


def _banded_arguments(work: BandedWork, tile: BandedTile) -> dict[str, Any]:
    return _shapes(work) | {"warps": tile.warps, "stages": tile.stages, "boxes": work.boxes, "B": work.config}
