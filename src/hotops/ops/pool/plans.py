"""Max pooling's problems, and the launches that solve them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import (
    Shape,
    ceil_div,
    channels_last_strides,
    elements_per_load,
    next_power_of_two,
    vector_width,
)

MAX_UNROLLED = 5
"""The longest side of a window, or of a stride, for which a kernel of its own is compiled."""
WARPS = 4
COLUMNS = 64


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
    def taps(self) -> int:
        return self.down.kernel * self.across.kernel

    @property
    def input_shape(self) -> Shape:
        return self.batch, self.channels, self.down.size, self.across.size

    @property
    def output_shape(self) -> Shape:
        return self.batch, self.channels, self.down.windows, self.across.windows


class Plan:
    """The launches for one problem. They are built when first needed, as that imports Triton."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        down, across = problem.down, problem.across
        self.input_strides = channels_last_strides(problem.input_shape)
        self.new_input = Buffer(problem.input_shape, self.input_strides, problem.dtype, problem.device)
        tap_dtype = torch.uint8 if problem.taps <= 256 else torch.int32
        self.new_output, self.new_indices, self.new_taps = (
            Buffer(problem.output_shape, problem.strides, dtype, problem.device)
            for dtype in (problem.dtype, torch.int64, tap_dtype)
        )
        self._unrolled = max(down.kernel, across.kernel, down.stride, across.stride) <= MAX_UNROLLED

    @cached_property
    def forward(self) -> Launch:
        from hotops.ops.pool import kernels
        from hotops.runtime.jit import constant

        problem, window = self.problem, self._window()
        loops = {"UNROLL_H": 1, "UNROLL_W": 1, "STAGES": 6}
        if self._unrolled:
            loops = {"UNROLL_H": window["k_h"], "UNROLL_W": window["k_w"], "STAGES": 1}
            window = {name: constant(value) for name, value in window.items()}
        pixels = problem.batch * problem.down.windows * problem.across.windows
        # A second pixel for each lane hides more latency, where the registers allow it.
        loads = 2 if problem.taps <= 9 and device.facts(problem.device).nvidia else 1
        return self._launch(kernels.max_forward, pixels, loads, **window, **loops)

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
        return self._launch(
            kernels.max_backward_by_cell,
            cells,
            cells_down=cells_down,
            cells_across=cells_across,
            **window,
        )

    def _window(self) -> dict[str, Any]:
        return {
            f"{letter}_{suffix}": value
            for suffix, axis in (("h", self.problem.down), ("w", self.problem.across))
            for letter, value in zip("kspd", (axis.kernel, axis.stride, axis.padding, axis.dilation), strict=True)
        }

    def _launch(self, kernel: Any, pixels: int, loads: int = 1, **fixed: Any) -> Launch:
        problem = self.problem
        vector = vector_width(problem.channels)
        columns = min(COLUMNS, next_power_of_two(problem.channels))
        lanes = WARPS * device.facts(problem.device).lanes
        per_program = lanes * loads * elements_per_load(problem.channels, problem.dtype) // columns
        return Launch(
            kernel,
            problem.device,
            (ceil_div(pixels, per_program) * ceil_div(problem.channels, columns),),
            warps=WARPS,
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
