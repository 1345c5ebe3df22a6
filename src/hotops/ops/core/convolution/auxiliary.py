"""The launches before and after a pass's own, which `kernels` describes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.codegen.copies import relaid
from hotops.ops.core.convolution import Axis
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, dense_strides, lies_as, vector_width
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

COMBINE_TILE = 2048
TRANSPOSE_TILE = 64


class Relayout:
    """Gives tensors of one shape in one layout. From the other it transposes, at a few times the speed of `copy_`."""

    def __init__(self, shape: Shape, contiguous: bool, dtype: torch.dtype, place: torch.device) -> None:
        self._contiguous, self._others = contiguous, dense_strides(shape, not contiguous)
        self.new = Buffer(shape, dense_strides(shape, contiguous), dtype, place)

    def __call__(self, tensor: Tensor) -> Tensor:
        strides = self.new.strides
        if tensor.stride() == strides or lies_as(tensor, strides):
            return tensor
        if not lies_as(tensor, self._others):
            return relaid(tensor, strides)
        transposed = self.new()
        self._transposition((tensor, transposed))
        return transposed

    @cached_property
    def _transposition(self) -> Launch:
        from hotops.ops.core.convolution.kernels import transpose

        batch, channels, pixels = *self.new.shape[:2], math.prod(self.new.shape[2:])
        rows, columns = (pixels, channels) if self._contiguous else (channels, pixels)
        programs = batch * ceil_div(rows, TRANSPOSE_TILE) * ceil_div(columns, TRANSPOSE_TILE)
        return Launch(
            transpose, self.new.device, (programs,), warps=4, rows=rows, columns=columns,
            ROW_VECTOR=vector_width(rows), COLUMN_VECTOR=vector_width(columns), TILE=TRANSPOSE_TILE,
        )  # fmt: skip


class Packing(NamedTuple):
    """How partial weight gradients lie: blocks, then taps, then a matrix of `rows` outputs by `columns` inputs."""

    channels: int
    taps: int
    rows: int
    columns: int
    block_out: int
    group_out: int
    group_in: int

    @property
    def size(self) -> int:
        """A multiple of 16, for wide loads."""
        return ceil_div(ceil_div(self.channels, self.block_out) * self.taps * self.rows * self.columns, 16) * 16


def combination(
    packing: Packing, shares: int, weight_strides: Shape, axes: tuple[Axis, ...], batch: int, place: torch.device,
    *, groups: int, has_bias: bool, contiguous: bool, overlap: bool,
) -> Launch:  # fmt: skip
    """See `combine_weights`."""
    from hotops.ops.core.convolution.kernels import combine_weights

    if len(axes) == 3 and axes[0] == Axis(1):  # a volume of one slice shares the kernel for images
        axes = axes[1:]
    at_once = 4 if shares <= 16 else 64
    block = COMBINE_TILE // at_once
    programs = ceil_div(packing.size, block) + has_bias * ceil_div(packing.channels, block)
    return Launch(
        combine_weights, place, (programs,), warps=4, overlap=overlap,
        packing=hidden(packing), strides=hidden(steps_of(weight_strides)), size=packing.size, shares=shares,
        axes=hidden_axes(axes), batch=batch, groups=groups,
        SHARES=at_once, BLOCK=block, CONTIGUOUS=contiguous, OVERLAP=overlap,
    )  # fmt: skip


def hidden_axes(axes: tuple[Axis, ...]) -> tuple[Shape, ...]:
    return tuple(hidden((*axis, axis.out)) for axis in axes)


def steps_of(weight_strides: Shape) -> Shape:
    """A weight's strides from one output channel, input channel and tap to the next."""
    return *weight_strides[:2], weight_strides[-1]
