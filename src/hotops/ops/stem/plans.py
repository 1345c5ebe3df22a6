"""The kernel candidate. It may be offered and never run, so it builds nothing until its first call."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv import vendor
from hotops.ops.stem.problem import CHANNELS, Problem
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, channels_last_strides, next_power_of_two, with_strides

PACK_BLOCK = 512
MAX_TERMS = 1 << 14
"""Pixels to a program. The matrix units truncate as they add, which would bias a longer sum."""


@dataclass(frozen=True)
class Scheme:
    rows: int
    """A patch's pixels."""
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

    across = 16
    """A patch's width."""
    precision = "ieee"


class Plan:
    def __init__(self, problem: Problem) -> None:
        self.problem, self._columns = problem, min(64, max(16, next_power_of_two(problem.outputs)))
        shape, dtype, place = problem.output_shape, problem.dtype, problem.device
        self.new_packed = Buffer.flat(math.prod(problem.packed_shape), dtype, place)
        self._new_output = Buffer(shape, channels_last_strides(shape), dtype, place)
        self._sizes = hidden((*problem.packed_shape[:3], *shape[1:]))

    def forward(self, packed: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y, weight = self._new_output(), with_strides(weight, self.problem.weight_strides)
        self._convolve((packed, weight, bias if bias is None else bias.contiguous(), y))
        return y

    def weight_gradient(self, packed: Tensor, grad: Tensor) -> Tensor:
        problem, launch = self.problem, self._correlate
        partials = packed.new_empty(launch.grid[1], math.prod(problem.weight_shape), dtype=torch.float32)
        launch((packed, with_strides(grad, self._new_output.strides), partials))
        return partials.sum(0).as_strided(problem.weight_shape, problem.weight_strides).to(problem.dtype)

    def weight_gradient_in_pytorch(self, packed: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        problem = self.problem
        (_, inputs, *_), (rows, columns) = problem.weight_shape, problem.axes
        width = (columns.out - 1) * columns.stride + columns.taps
        padded = packed.view(problem.packed_shape)[:, :, :width, :inputs].permute(0, 3, 1, 2)
        return vendor.weight_gradient(grad, padded, weight, False, (rows.stride, columns.stride), (0, 0), (1, 1), 1)[0]

    @cached_property
    def pack(self) -> Launch:
        from hotops.ops.stem.kernels import pack_image

        problem, (rows, columns) = self.problem, self.problem.axes
        return Launch(
            pack_image, problem.device, (ceil_div(math.prod(problem.packed_shape[:3]), PACK_BLOCK),), warps=2,
            image=hidden(problem.input_shape[2:]), strides=hidden(problem.input_strides), sizes=self._sizes,
            BLOCK=PACK_BLOCK, INPUTS=problem.input_shape[1], TOP=rows.padding, LEFT=columns.padding,
        )  # fmt: skip

    @cached_property
    def _convolve(self) -> Launch:
        from hotops.ops.stem.kernels import convolve_packed

        problem, dtype = self.problem, self.problem.dtype
        stages = 1 if problem.span > 4 else 2  # a second stage of long windows would crowd out other programs
        return self._one_wave(convolve_packed, 64, stages, [dtype, dtype, dtype if problem.has_bias else None, dtype])

    @cached_property
    def _correlate(self) -> Launch:
        from hotops.ops.stem.kernels import correlate_packed

        batch, _, height, width = self.problem.output_shape
        least, dtype = ceil_div(batch * height * width, MAX_TERMS), self.problem.dtype
        return self._one_wave(correlate_packed, 32, 3, [dtype, dtype, torch.float32], least)

    def _one_wave(
        self, kernel: Any, rows: int, stages: int, dtypes: list[torch.dtype | None], least: int = 1
    ) -> Launch:
        """Or as many whole waves as it takes to share the patches among `least` programs."""
        from hotops.runtime.jit import constants

        problem, (batch, outputs, height, width) = self.problem, self.problem.output_shape
        facts = device.facts(problem.device)
        threads = 128
        if not facts.multiplies_from_shared:  # operands take registers, and those of further stages would spill
            stages, threads = 1, 256 if problem.span > 4 else 128
        _, taps, stride, *_ = zip(*problem.axes, strict=True)
        scheme = Scheme(
            rows, self._columns, CHANNELS * problem.span, stages,
            problem.input_shape[1], taps, stride, widens=device.interpreting(),
        )  # fmt: skip
        fixed: dict[str, Any] = {"strides": hidden(problem.weight_strides), "sizes": self._sizes}
        fixed |= {"S": constants(scheme), "warps": threads // facts.lanes}
        blocks = ceil_div(outputs, self._columns)
        wave = max(1, Launch(kernel, problem.device, (1,), **fixed).slots(dtypes) // blocks)
        patches = batch * ceil_div(height, rows // Scheme.across) * ceil_div(width, Scheme.across)
        return Launch(kernel, problem.device, (blocks, min(patches, wave * ceil_div(least, wave), 65535)), **fixed)
