"""A convolution's sizes, and how its weight's gradient is laid out while it is summed."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from hotops.runtime.layouts import (
    Shape,
    ceil_div,
    dense_strides,
    next_power_of_two,
)

Pass = Literal["forward", "input_grad", "weight_grad"]

MATRIX = 16
"""The shortest side of a product on the matrix units."""


class Axis(NamedTuple):
    size: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def out(self) -> int:
        return (self.size + 2 * self.padding - self.dilation * (self.taps - 1) - 1) // self.stride + 1


@dataclass(frozen=True)
class Geometry:
    """What the three passes of one convolution have in common."""

    batch: int
    groups: int
    group_in: int
    group_out: int
    axes: tuple[Axis, ...]
    planar: bool
    dtype: torch.dtype
    tf32: bool
    device: torch.device

    @property
    def is_depthwise(self) -> bool:
        return self.group_in == 1

    @property
    def runs_planar(self) -> bool:
        """Whether the kernels do. The matrix units need channels side by side."""
        return self.planar and self.is_depthwise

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
        """Of the output or the input's gradient."""
        return dense_strides(shape, self.planar)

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


class Packing(NamedTuple):
    """Blocks, then taps, then a matrix of `rows` outputs by `columns` inputs."""

    channels: int
    taps: int
    rows: int
    columns: int
    block_out: int
    group_out: int
    group_in: int

    @classmethod
    def of(cls, geometry: Geometry) -> "Packing":
        channels, groups = geometry.output_shape[1], geometry.block_groups
        if geometry.is_depthwise:  # whichever of channels and taps a program has more of is innermost
            rows = 1 if geometry.planar else channels
            return cls(channels, geometry.taps, rows, 1, rows, rows, 1)
        block_out, block_in = groups * geometry.group_out, groups * geometry.group_in
        sizes = padded(block_out), padded(block_in), block_out, geometry.group_out, geometry.group_in
        return cls(channels, geometry.taps, *sizes)

    @property
    def size(self) -> int:
        """A multiple of 16, for wide loads."""
        return ceil_div(ceil_div(self.channels, self.block_out) * self.taps * self.rows * self.columns, 16) * 16
