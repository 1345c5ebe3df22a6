"""The kernel candidates of each pass. Most are offered and never run, so they build nothing until their first call."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.convolution import Axis
from hotops.ops.core.convolution.auxiliary import Packing, Relayout, combination
from hotops.ops.dense.config import Tile, Work, three_axes
from hotops.ops.dense.epilogue import EpilogueLaunch, numbers_of, without_gaps
from hotops.ops.dense.pixels import Pixels, pixels_of
from hotops.ops.dense.plan import Call, Problem
from hotops.ops.dense.slots import Slot
from hotops.ops.dense.statistics import Recipient, Statistics, statistics_for
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import aligned, ceil_div, channels_last_strides, exactly_strided, with_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

MAX_TERMS = 1 << 15
"""Pixels in a share of the weight's gradient. The matrix units truncate as they add, which would bias a longer sum."""

Hint = Slot | Recipient | None
"""Where to write the output, or where to leave its statistics for a norm. A candidate may ignore it."""


class Convolver(ABC):
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def __call__(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, *_: object, hint: Hint = None) -> Any:
        """An input's gradient is planned with a residual, the other users' gradient, which may turn out to be None."""
        has_slot = isinstance(hint, Slot) and not self._problem.contiguous
        y = hint.buffer.view_for(self._pixels[1].new, hint.start) if has_slot else None  # type: ignore[union-attr]
        return self._convolve(x, weight, bias, residual, y, None if isinstance(hint, Slot) else hint)

    @abstractmethod
    def _convolve(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, y: Any, norm: Recipient | None) -> Any: ...

    @cached_property
    def _pixels(self) -> tuple[Pixels, Pixels]:
        return pixels_of(self._problem.geometry)


class Convolution(Convolver):
    def __init__(self, problem: Problem, tile: Tile) -> None:
        super().__init__(problem)
        self._tile, self._launches = tile, dict[tuple[bool, Statistics | None], Launch]()
        self._statistics = dict[type, Statistics | None]()

    def _convolve(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, y: Any, norm: Recipient | None) -> Any:
        source, target = self._pixels
        (x, pitch), (residual, residual_pitch) = source.read(x), target.read(residual)
        y, statistics = target.new() if y is None else y, self._statistics_for(norm) if norm else None
        before = target.new() if self._problem.epilogue.keeps else None
        moments = statistics.new_moments() if statistics else None
        if (key := (residual is None, statistics)) not in self._launches:
            self._launches[key] = self._launch(statistics)
        operands = x, with_strides(weight, self._weight_strides), bias if bias is None else bias.contiguous(), residual
        self._launches[key]((*operands, y, before, moments), hidden((pitch, residual_pitch, target.pitch_of(y))))
        if statistics:
            statistics.hand_over(moments, norm)
        return self._returned(y) if before is None else (self._returned(y), self._returned(before))

    def _returned(self, y: Tensor) -> Tensor:
        if not self._problem.contiguous:
            return y
        # With one channel or one pixel this is a view, which autograd would forbid the program to overwrite.
        return exactly_strided(self._contiguous(y), self._contiguous.new.strides).detach()

    def _statistics_for(self, norm: Recipient) -> Statistics | None:
        if type(norm) not in self._statistics:
            self._statistics[type(norm)] = statistics_for(norm, self._problem, self._tile)
        return self._statistics[type(norm)]

    def _launch(self, statistics: Statistics | None) -> Launch:
        from hotops.ops.dense.kernels.patches import convolve_dense

        work = statistics.work if statistics else Work(self._problem, self._tile)
        return work.launch(convolve_dense, work.programs, **numbers_of(self._problem.epilogue))

    @cached_property
    def _weight_strides(self) -> tuple[int, ...]:
        return channels_last_strides(self._problem.geometry.weight_shape)

    @cached_property
    def _contiguous(self) -> Relayout:
        geometry = self._problem.geometry
        return Relayout(geometry.target_shape, True, geometry.dtype, geometry.device)


class VendorConvolution(Convolver):
    def _convolve(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, y: Any, norm: Recipient | None) -> Any:
        source, target = self._pixels
        z = target.dense(Call(without_gaps(source, x), weight, None, None, *self._settings).convolved())
        if residual is None and self._problem.epilogue.steps == ["add"]:  # backward has found no other gradient
            return z
        if self._problem.epilogue.keeps:
            return self._epilogue(z, bias, residual, target.new(), z), z
        return self._epilogue(z, bias, residual, z if y is None else y, None)

    @cached_property
    def _settings(self) -> tuple[Any, ...]:
        return self._problem.geometry.settings

    @cached_property
    def _epilogue(self) -> EpilogueLaunch:
        return EpilogueLaunch(self._pixels[1], self._problem.epilogue)


class FusedVendorConvolution(VendorConvolution):
    """With cuDNN's own bias and ReLU, unless the output has a slot in a `cat`."""

    def _convolve(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, y: Any, norm: Recipient | None) -> Any:
        if y is not None:
            return super()._convolve(x, weight, bias, residual, y, norm)
        (source, target), strides = self._pixels, channels_last_strides(self._problem.geometry.weight_shape)
        x, weight, bias = map(aligned, (source.dense(x), with_strides(weight, strides), bias.contiguous()))
        stride, padding, dilation, _ = self._settings
        return target.dense(torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, 1))


class Correlation:
    """The weight's gradient."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        self._problem, self._tile = problem, tile

    def __call__(self, x: Tensor, grad: Tensor, *_: object) -> Tensor:
        (source, target), correlate, combine, new_partials, new_weight_grad = self._built
        (x, pitch), (grad, grad_pitch) = source.read(x), target.read(grad)
        partials, weight_grad, pitches = new_partials(), new_weight_grad(), hidden((pitch, grad_pitch))
        if self._tile.shifts_gradient:
            correlate((grad, x, partials), pitches[::-1])
        else:
            correlate((x, grad, partials), pitches)
        combine((partials, None, weight_grad, None, x, grad), pitches)
        return exactly_strided(weight_grad, self._problem.weight_grad_strides)

    @cached_property
    def _built(self) -> tuple[tuple[Pixels, Pixels], Launch, Launch, Buffer, Buffer]:
        from hotops.ops.dense.kernels.patches import correlate_dense

        geometry, tile = self._problem.geometry, self._tile
        work, dtype = Work(self._problem, tile), geometry.dtype
        inputs, outputs, shape = geometry.inputs, geometry.outputs, geometry.weight_shape
        packing = Packing(outputs, geometry.taps, outputs, inputs, outputs, outputs, inputs)

        def launch(shares: int) -> Launch:
            programs = shares * work.steps * work.blocks
            return work.launch(correlate_dense, programs, tiles=work.tiles, shares=shares, size=packing.size)

        wave = max(1, launch(1).slots((dtype, dtype, torch.float32), hidden((0, 0))) // (work.steps * work.blocks))
        waves = ceil_div(work.tiles * tile.lanes * work.config.cells, wave * MAX_TERMS)
        shares = ceil_div(work.tiles, ceil_div(work.tiles, wave * waves))
        strides = self._weight_strides(shape)
        axes = tuple(Axis(span.sources, *span[2:]) for span in three_axes(geometry, unrolls=True))
        combine = combination(
            packing, shares, strides, axes, geometry.batch, geometry.device,
            groups=1, has_bias=False, contiguous=False, overlap=work.config.overlap,
        )  # fmt: skip
        new_partials = Buffer.flat(shares * packing.size, torch.float32, geometry.device)
        return (
            pixels_of(geometry),
            launch(shares),
            combine,
            new_partials,
            Buffer(shape, strides, dtype, geometry.device),
        )

    def _weight_strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The wanted ones, if the taps are evenly spaced there."""
        wanted = self._problem.weight_grad_strides
        is_even = all(wanted[axis] == wanted[-1] * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))
        return wanted if is_even else channels_last_strides(shape)
