"""Which calls the kernels serve, and their sizes. Whatever is unusual or invalid raises `NoKernel`."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import MAX_PIXELS, require, require_floats, require_kernels
from hotops.ops.core.convolution import MAX_WEIGHTS, Axis, Preparation, Settings, may_use_tf32, window_of
from hotops.ops.core.convolution.auxiliary import Packing
from hotops.runtime import layouts
from hotops.runtime.layouts import (
    Shape,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
    dense_strides,
    next_power_of_two,
)

Pass = Literal["forward", "input_grad", "weight_grad"]

MATRIX = 16
"""The shortest side of a product on the matrix units."""
MAX_STRIDE = 16
"""A transposed strip is unrolled that many times."""


@dataclass(frozen=True)
class Geometry:
    """What the three passes of one convolution have in common."""

    batch: int
    groups: int
    group_in: int
    group_out: int
    axes: tuple[Axis, ...]
    contiguous: bool
    dtype: torch.dtype
    tf32: bool
    device: torch.device

    @property
    def is_depthwise(self) -> bool:
        return self.group_in == 1

    @property
    def runs_contiguous(self) -> bool:
        """Whether the kernels do. The matrix units need channels side by side."""
        return self.contiguous and self.is_depthwise

    @property
    def is_exact(self) -> bool:
        """Whether the products have float32's full precision."""
        return self.dtype is torch.float32 and not self.tf32

    @property
    def is_strided(self) -> bool:
        return any(axis.stride > 1 for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def input_shape(self) -> Shape:
        return self.batch, self.groups * self.group_in, *(axis.size for axis in self.axes)

    @property
    def output_shape(self) -> Shape:
        return self.batch, self.groups * self.group_out, *(axis.out for axis in self.axes)

    def strides(self, shape: Shape) -> Shape:
        """The strides of the output, or of the input's gradient."""
        return dense_strides(shape, self.contiguous)

    @property
    def products(self) -> int:
        """Multiplications in one pass."""
        return math.prod(self.output_shape) * self.group_in * self.taps

    @property
    def block_groups(self) -> int:
        """How many groups share a block-diagonal matrix."""
        fitting = MATRIX // next_power_of_two(max(self.group_in, self.group_out))
        return 1 if self.is_depthwise else max(1, fitting)


def padded(width: int) -> int:
    """A block's channels, with the zeros that make whole tiles of them."""
    return max(MATRIX, next_power_of_two(width)) if width <= 64 else ceil_div(width, 64) * 64


def packing_of(geometry: Geometry) -> Packing:
    channels, groups = geometry.output_shape[1], geometry.block_groups
    if geometry.is_depthwise:  # whichever of channels and taps a program has more of is innermost
        rows = 1 if geometry.contiguous else channels
        return Packing(channels, geometry.taps, rows, 1, rows, rows, 1)
    block_out, block_in = groups * geometry.group_out, groups * geometry.group_in
    sizes = padded(block_out), padded(block_in), block_out, geometry.group_out, geometry.group_in
    return Packing(channels, geometry.taps, *sizes)


@dataclass(frozen=True)
class Epilogue:
    """What the forward kernels do to a sum before they store it. All of it is compiled in."""

    norm_dtypes: tuple[torch.dtype | None, ...] = (None,) * 4
    """Of the running mean and variance, the weight and the bias of a batch norm, which comes first."""
    eps: float = 0.0
    activation: str = ""
    slope: float = 0.0
    precise: bool = False


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    settings: Settings
    has_bias: bool
    weight_shape: Shape
    weight_strides: Shape
    """The weight's own, if it is contiguous or channels-last. Otherwise a copy's."""
    weight_grad_strides: Shape
    epilogue: Epilogue = NO_EPILOGUE


def problem_of(x: Tensor, weight: Tensor, has_bias: bool, settings: Settings) -> Problem:
    """`x` is batched."""
    groups = settings.groups
    require_floats(x)
    require_floats(weight)
    require((weight.dtype, weight.device) == (x.dtype, x.device), "the dtypes or the devices differ")
    require_grouped(groups, x.device)
    require(x.dim() == weight.dim() and x.dim() in (3, 4, 5), "the input and the weight differ in rank")
    (batch, channels), (outputs, group_in) = x.shape[:2], weight.shape[:2]
    require(channels == groups * group_in and outputs % groups == 0, "the channels do not fit the groups")

    axes, settings = window_of(x, weight, settings)
    require(max(settings.stride) <= MAX_STRIDE, f"there is no kernel for a stride above {MAX_STRIDE}")
    _require_countable(batch, max(channels, outputs), axes, weight)
    tf32 = group_in > 1 and may_use_tf32(x.dtype, x.device)
    contiguous = not layouts.convolves_channels_last(x, weight, *settings)
    geometry = Geometry(batch, groups, group_in, outputs // groups, axes, contiguous, x.dtype, tf32, x.device)

    shape = tuple(weight.shape)
    dense = channels_last_strides(shape), contiguous_strides(shape)
    strides = next((each for each in dense if layouts.lies_as(weight, each)), dense[0])
    return Problem(geometry, settings, has_bias, shape, strides, layouts.gradient_strides(weight))


def require_grouped(groups: Any, place: torch.device) -> None:
    require(type(groups) is int and groups > 0, "groups is not a positive number")
    require(groups > 1, "these kernels are for several groups")
    require_kernels(place)


def _require_countable(batch: int, channels: int, axes: tuple[Axis, ...], weight: Tensor) -> None:
    """Offsets within an image, and counts of lanes, are 32-bit."""
    pixels = math.prod(axis.size + 2 * axis.padding for axis in axes)
    require(pixels * channels <= MAX_PIXELS, "a padded image has 2^31 elements or more")
    require(batch * max(pixels, channels) <= MAX_PIXELS, "the padded input has 2^31 pixels or more")
    require(weight.numel() <= MAX_WEIGHTS, "the weight has more than 2^26 elements")


class Whole(NamedTuple):
    """The problem of a whole call, as against one pass's."""

    problem: Problem
    preparation: Preparation
    needs_grad: tuple[bool, ...]
    """For the input, the weight and the bias."""
