"""Which calls the kernels serve, and what they are compiled for."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import MAX_PIXELS, require, require_half_convolution, wanted_gradients
from hotops.ops.core.convolution import Axis, Settings, window_of
from hotops.runtime import layouts
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two

CHANNELS = 4
"""The channels of a packed pixel."""
MAX_TAPS = 7
"""Along each axis. A program keeps a matrix for each row of the filter."""
MAX_OUTPUTS = 1024


class Call(NamedTuple):
    """`torch.conv2d`'s arguments without the groups, and the activation after it."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    activation: str = ""
    slope: float = 0.01


@dataclass(frozen=True)
class Problem:
    input_shape: Shape
    input_strides: Shape
    outputs: int
    axes: tuple[Axis, ...]
    weight_strides: Shape
    """The weight's own, if it is dense. Otherwise a contiguous copy's."""
    has_bias: bool
    activation: str
    slope: float
    differentiable: bool
    dtype: torch.dtype
    device: torch.device

    @property
    def weight_shape(self) -> Shape:
        return self.outputs, self.input_shape[1], *(axis.taps for axis in self.axes)

    @property
    def output_shape(self) -> Shape:
        return self.input_shape[0], self.outputs, *(axis.out for axis in self.axes)

    @property
    def span(self) -> int:
        """The pixels that are read for a row of the filter."""
        return max(4, next_power_of_two(self.axes[1].taps))

    @property
    def packed_shape(self) -> Shape:
        """Images, rows, pixels and channels. A row is a multiple of 16 bytes."""
        rows, columns = self.axes
        width = 2 * ceil_div((columns.out - 1) * columns.stride + self.span, 2)
        return self.input_shape[0], (rows.out - 1) * rows.stride + rows.taps, width, CHANNELS


@dataclass(frozen=True)
class KernelConfig:
    lanes: int
    cells: int
    """A lane's pixels."""
    columns: int
    """Output channels to a program."""
    depth: int
    """Packed values in a row of the filter."""
    stages: int
    inputs: int
    taps: Shape
    stride: Shape
    widens: bool
    """Whether factors become float32, as the interpreter's bfloat16 is wrong."""
    activation: str

    across = 16
    """A patch's width."""
    precision, precise = "ieee", False

    @property
    def height(self) -> int:
        """A patch's height."""
        return self.lanes // self.across * self.cells

    @property
    def slots(self) -> int:
        """The filter's rows, as the length of a tile."""
        return next_power_of_two(self.taps[0])


def suits(weight_shape: Shape) -> bool:
    outputs, inputs, *taps = weight_shape
    return len(taps) == 2 and inputs <= CHANNELS and max(taps) <= MAX_TAPS and outputs in range(8, MAX_OUTPUTS + 1, 8)


def problem_of(call: Call) -> Problem:
    x, weight, bias, stride, padding, dilation, activation, slope = call
    dtype = require_half_convolution(x, weight, bias)
    require(suits(weight.shape), "there is no kernel for this filter")
    wants_x, *wanted = wanted_gradients(x, weight, bias)
    require(not wants_x, "the input needs a gradient")
    require(not (activation and any(wanted)), "the activation is fused only where no gradient is needed")

    axes, settings = window_of(x, weight, Settings(stride, padding, dilation, groups=1))
    require(
        settings.dilation == (1, 1) and max(settings.stride) <= 8, "the filter is dilated, or its stride is above 8"
    )
    is_channels_last = layouts.convolves_channels_last(x.detach().to(dtype), weight.detach().to(dtype), *settings)
    require(is_channels_last, "the kernels write channels-last images only")

    strides = layouts.gradient_strides(weight)
    problem = Problem(
        tuple(x.shape), x.stride(), len(weight), axes, strides,
        bias is not None, activation, slope, any(wanted), dtype, x.device,
    )  # fmt: skip
    batch, *packed = problem.packed_shape
    largest = batch * math.prod(packed[:2]), math.prod(packed), math.prod(problem.output_shape[1:])
    require(max(largest) <= MAX_PIXELS, "the images are too large to count in 32 bits")
    return problem
