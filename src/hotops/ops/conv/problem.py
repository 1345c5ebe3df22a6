"""What a convolution asks for. Whatever is unusual or invalid raises `NoKernel`, and is left to PyTorch."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.conv.geometry import Axis, Geometry
from hotops.ops.support import MAX_PIXELS, each_axis, require, require_floats, require_kernels
from hotops.runtime import device, layouts
from hotops.runtime.layouts import Shape, channels_last_strides, contiguous_strides
from hotops.runtime.modes import convolutions_may_use_tf32

MAX_STRIDE = 16
"""A transposed strip is unrolled that many times."""
MAX_WEIGHTS = 2**26
"""Padded to 16 by 16, they are counted in 32 bits."""


class Settings(NamedTuple):
    """A call's arguments after its tensors, with a number for each axis."""

    stride: Shape
    padding: Shape | str
    """Or "same", but only where that pads one end more than the other."""
    dilation: Shape
    groups: int


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    settings: Settings
    weight_shape: Shape
    weight_strides: Shape
    """The weight's own, if its filters are evenly spaced and dense. Otherwise a copy's."""
    weight_grad_strides: Shape
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None

    def strides(self, shape: Shape) -> Shape:
        """Of the output or the input's gradient."""
        return (contiguous_strides if self.geometry.planar else channels_last_strides)(shape)


def problem_of(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> Problem:
    """`x` is batched, and has the dtype to compute in. The weight and the bias may have another, as under autocast."""
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        require_floats(tensor)
        require(tensor.device == x.device, "the tensors are on different devices")
    require(type(groups) is int and groups > 0, "groups is not a positive number")
    require(groups > 1, "dense convolutions stay with the vendor's library")
    require_kernels(x.device)
    require(x.dim() == weight.dim() and x.dim() in (3, 4, 5), "the input and the weight differ in rank")
    (batch, channels, *sizes), (outputs, group_in, *taps) = x.shape, weight.shape
    require(channels == groups * group_in and outputs % groups == 0, "the channels do not fit the groups")
    require(bias is None or bias.shape == (outputs,), "the bias does not fit the weight")

    axes, settings = _axes(sizes, taps, stride, padding, dilation, groups)
    _require_countable(batch, max(channels, outputs), axes, weight)
    tf32 = x.dtype is torch.float32 and group_in > 1 and device.facts(x.device).nvidia and convolutions_may_use_tf32()
    ends = tuple(axis.padding + axis.extra for axis in axes)
    planar = not layouts.convolves_channels_last(x, weight, settings.stride, ends, settings.dilation, groups)
    geometry = Geometry(batch, groups, group_in, outputs // groups, axes, planar, x.dtype, tf32, x.device)

    shape = tuple(weight.shape)
    dense = contiguous_strides(shape), channels_last_strides(shape)
    strides = next((each for each in dense if layouts.lies_as(weight, each)), dense[0])
    grad_strides = weight.stride() if layouts.is_dense(weight) else dense[0]
    return Problem(geometry, settings, shape, strides, grad_strides, weight.dtype, None if bias is None else bias.dtype)


def _axes(
    sizes: list[int], taps: list[int], stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[tuple[Axis, ...], Settings]:
    rank = len(sizes)
    stride, dilation, extra = each_axis(stride, rank, 1), each_axis(dilation, rank, 1), (0,) * rank
    require(max(stride) <= MAX_STRIDE, f"there is no kernel for a stride above {MAX_STRIDE}")
    if isinstance(padding, str):
        require(padding == "valid" or (padding == "same" and max(stride) == 1), "the padding is unusual")
        totals = [step * (count - 1) * (padding == "same") for step, count in zip(dilation, taps, strict=True)]
        padding, extra = [total // 2 for total in totals], tuple(total % 2 for total in totals)
    padding = each_axis(padding, rank, 0)
    axes = tuple(map(Axis, sizes, taps, stride, padding, dilation, extra))
    require(all(axis.out > 0 for axis in axes), "the filter does not fit")
    return axes, Settings(stride, "same" if any(extra) else padding, dilation, groups)


def _require_countable(batch: int, channels: int, axes: tuple[Axis, ...], weight: Tensor) -> None:
    """Offsets within an image, and counts of lanes, are 32-bit."""
    pixels = math.prod(axis.size + 2 * axis.padding + axis.extra for axis in axes)
    require(pixels * channels <= MAX_PIXELS, "a padded image has 2^31 elements or more")
    require(batch * max(pixels, channels) <= MAX_PIXELS, "the padded input has 2^31 pixels or more")
    require(weight.numel() <= MAX_WEIGHTS, "the weight has more than 2^26 elements")
