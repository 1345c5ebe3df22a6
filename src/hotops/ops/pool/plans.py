"""Max pooling's problems, and the launches that solve them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, channels_last_strides, next_power_of_two, vector_width

MAX_UNROLLED = 5
"""The longest side of a window, or of a stride, for which a kernel of its own is compiled."""


class Axis(NamedTuple):
    """The windows along the height or the width."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def windows(self) -> int:
        room = self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1
        last = ceil_div(room, self.stride) if self.ceil_mode else room // self.stride
        starts_past_the_image = self.ceil_mode and last * self.stride >= self.size + self.padding
        return last if starts_past_the_image else last + 1

    @property
    def has_empty_window(self) -> bool:
        """Dilation can step over a small image altogether."""
        starts = range(-self.padding, min(0, self.windows * self.stride - self.padding), self.stride)
        return any(start % self.dilation >= self.size for start in starts)


@dataclass(frozen=True)
class Problem:
    batch: int
    channels: int
    down: Axis
    across: Axis
    strides: Shape
    """The output's."""
    dtype: torch.dtype
    device: torch.device
    return_indices: bool
    differentiable: bool

    @property
    def input_shape(self) -> Shape:
        return self.batch, self.channels, self.down.size, self.across.size

    @property
    def output_shape(self) -> Shape:
        return self.batch, self.channels, self.down.windows, self.across.windows


class Tiling(NamedTuple):
    elements: int
    columns: int
    warps: int
    mode: int = 0


TILINGS = {"triton": Tiling(elements=1024, columns=64, warps=4)}


class Plan:
    """One tiling of one problem. Each launch is built when it is first needed."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem = problem
        self.tiling = tiling
        self.input_shape, self.output_shape = problem.input_shape, problem.output_shape
        self.input_strides = channels_last_strides(self.input_shape)
        down, across = problem.down, problem.across
        taps = down.kernel * across.kernel
        self.tap_dtype = torch.uint8 if taps <= 256 else torch.int32
        self._unrolled = max(down.kernel, across.kernel, down.stride, across.stride) <= MAX_UNROLLED

    @cached_property
    def forward(self) -> Launch:
        import triton.language as tl

        from hotops.ops.pool import kernels

        problem, window = self.problem, self._window()
        unroll = {"UNROLL_H": 1, "UNROLL_W": 1}
        if self._unrolled:
            unroll = {"UNROLL_H": window["k_h"], "UNROLL_W": window["k_w"]}
            window = {name: tl.constexpr(value) for name, value in window.items()}
        pixels = problem.batch * problem.down.windows * problem.across.windows
        return self._launch(kernels.max_forward, pixels, **window, **unroll, MODE=self.tiling.mode)

    @cached_property
    def backward(self) -> Launch:
        from hotops.ops.pool import kernels

        batch, down, across = self.problem.batch, self.problem.down, self.problem.across
        window = self._window()
        if not self._unrolled or (down.dilation, across.dilation) != (1, 1):
            return self._launch(kernels.max_backward_by_pixel, batch * down.size * across.size, **window)
        del window["d_h"], window["d_w"]
        cells_down, cells_across = (ceil_div(axis.size + axis.padding, axis.stride) for axis in (down, across))
        cells = batch * cells_down * cells_across
        return self._launch(kernels.max_backward_by_cell, cells, cells_down=cells_down, cells_across=cells_across, **window)

    def _window(self) -> dict[str, Any]:
        return {
            f"{letter}_{suffix}": value
            for suffix, axis in (("h", self.problem.down), ("w", self.problem.across))
            for letter, value in zip("kspd", (axis.kernel, axis.stride, axis.padding, axis.dilation), strict=True)
        }

    def _launch(self, kernel: Any, pixels: int, **fixed: Any) -> Launch:
        problem, tiling = self.problem, self.tiling
        vector = vector_width(problem.channels)
        columns = min(tiling.columns, next_power_of_two(problem.channels))
        per_program = tiling.elements // columns
        return Launch(
            kernel,
            problem.device,
            (ceil_div(pixels, per_program) * ceil_div(problem.channels, columns),),
            warps=tiling.warps,
            pixels=pixels,
            height=problem.down.size,
            width=problem.across.size,
            out_height=problem.down.windows,
            out_width=problem.across.windows,
            vectors=problem.channels // vector,
            VECTOR=vector,
            PIXELS=per_program,
            COLUMNS=columns,
            **fixed,
        )
