"""The stem's kernel candidate."""

import math
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.convolution.reference import reference_weight_gradient
from hotops.ops.stem.plan import CHANNELS, KernelConfig, Problem
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import ceil_div, channels_last_strides, next_power_of_two, with_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer
from hotops.runtime.modes import gradients_in_use

PACK_BLOCK = 512
FORWARD, BACKWARD = (64, 2, 3), (32, 1, 4)
"""Lanes, cells and stages."""
MAX_TERMS = 1 << 14
"""Pixels to a program. The matrix units truncate as they add, which would bias a longer sum."""


class StemConv(Implementation):
    def __init__(self, problem: Problem) -> None:
        self.problem, self._columns = problem, min(64, max(16, next_power_of_two(problem.outputs)))
        self.differentiable = problem.differentiable
        shape, dtype, place = problem.output_shape, problem.dtype, problem.device
        self._new_packed = Buffer.flat(math.prod(problem.packed_shape), dtype, place)
        self._new_output = Buffer(shape, channels_last_strides(shape), dtype, place)
        self._sizes = hidden((*problem.packed_shape[:3], *shape[1:]))

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        """The images take no gradient, so they are packed outside autograd."""
        packed, dtype = self._new_packed(), self.problem.dtype
        self._pack((x, packed))
        return self.apply(weight.to(dtype), bias if bias is None else bias.to(dtype), extras=(packed,))

    def forward(self, weight: Tensor, bias: Tensor | None, packed: Tensor) -> tuple[Tensor, Tensors]:
        y, dense = self._new_output(), with_strides(weight, self.problem.weight_strides)
        self._convolve((packed, dense, bias if bias is None else bias.contiguous(), y))
        return y, (packed, weight) if weight.requires_grad else ()

    def needs(self, ctx: Any) -> Needs:
        return gradients_in_use(ctx, False)

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        problem, weight_grad = self.problem, None
        if needs[0]:
            partials = grad.new_empty(self._correlate.grid[1], math.prod(problem.weight_shape), dtype=torch.float32)
            self._correlate((saved[0].contiguous(), with_strides(grad, self._new_output.strides), partials))
            weight_grad = partials.sum(0).as_strided(problem.weight_shape, problem.weight_strides).to(problem.dtype)
        return weight_grad, grad.sum((0, 2, 3)) if needs[1] else None

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        problem, (rows, columns), weight_grad = self.problem, self.problem.axes, None
        if needs[0]:
            (packed, weight), width = saved, (columns.out - 1) * columns.stride + columns.taps
            padded = packed.reshape(problem.packed_shape)[:, :, :width, : weight.shape[1]].permute(0, 3, 1, 2)
            settings = (rows.stride, columns.stride), (0, 0), (1, 1), 1
            weight_grad, _ = reference_weight_gradient(grad, padded, weight, False, *settings)
        return weight_grad, grad.sum((0, 2, 3)) if needs[1] else None

    @cached_property
    def _pack(self) -> Launch:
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
        dtypes = [dtype, dtype, dtype if problem.has_bias else None, dtype]
        return self._one_wave(convolve_packed, FORWARD, dtypes, slope=float(problem.slope))

    @cached_property
    def _correlate(self) -> Launch:
        from hotops.ops.stem.kernels import correlate_packed

        batch, _, height, width = self.problem.output_shape
        least, dtype = ceil_div(batch * height * width, MAX_TERMS), self.problem.dtype
        return self._one_wave(correlate_packed, BACKWARD, [dtype, dtype, torch.float32], least)

    def _one_wave(
        self, kernel: Any, tile: tuple[int, int, int], dtypes: list[torch.dtype | None], least: int = 1, **fixed: Any
    ) -> Launch:
        """A persistent launch: one wave of programs, or as many whole waves as make at least `least` programs."""
        problem, (batch, outputs, height, width) = self.problem, self.problem.output_shape
        facts = device.facts(problem.device)
        (lanes, cells, stages), threads = tile, 128
        # Where operands take registers, those of further cells and stages would spill.
        if not (facts.multiplies_from_shared or device.interpreting()):
            cells, stages, threads = 1, 1, 256 if problem.span > 4 else 128
        _, taps, stride, *_ = zip(*problem.axes, strict=True)
        config = KernelConfig(
            lanes, cells, self._columns, CHANNELS * problem.span, stages,
            problem.input_shape[1], taps, stride, widens=device.interpreting(), activation=problem.activation,
        )  # fmt: skip
        fixed |= {"strides": hidden(problem.weight_strides), "sizes": self._sizes}
        fixed |= {"S": config, "warps": threads // facts.lanes}
        blocks = ceil_div(outputs, self._columns)
        wave = max(1, Launch(kernel, problem.device, (1,), **fixed).slots(dtypes) // blocks)
        patches = batch * ceil_div(height, config.height) * ceil_div(width, KernelConfig.across)
        return Launch(kernel, problem.device, (blocks, min(patches, wave * ceil_div(least, wave), 65535)), **fixed)
