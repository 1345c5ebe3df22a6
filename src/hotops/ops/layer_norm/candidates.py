"""Layer norm's kernel candidates, which differ in their tiles."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.layer_norm.plan import Problem, Tile, tiled
from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, contiguous_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

COMBINED_SHARES, COMBINED_COLUMNS = 512, 8


class LayerNorm(Implementation):
    def __init__(self, problem: Problem, forward: Tile, backward: Tile) -> None:
        self.problem, self._tiles = problem, (forward, backward)
        self.differentiable = any(problem.needs_grad)
        self._new_output = self._buffer(problem.shape, problem.output_dtype)
        self._new_statistics = self._buffer((problem.rows, 2), torch.float32)
        shapes = problem.shape, problem.normalized_shape, problem.normalized_shape
        self._new_gradients = [
            self._buffer(shape, dtype) if dtype and needs_grad else None
            for shape, dtype, needs_grad in zip(shapes, problem.dtypes, problem.needs_grad, strict=True)
        ]

    def __call__(self, x: Tensor, _shape: object, weight: Tensor | None, bias: Tensor | None, *_: object) -> Tensor:
        return self.apply(*_contiguous(x, weight, bias))

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensors]:
        y, statistics = self._new_output(), self._new_statistics() if self.differentiable else None
        self._normalize((x, weight, bias, y, statistics))
        return y, (x, weight, statistics)

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        x_grad, weight_grad, bias_grad = [new() if new else None for new in self._new_gradients]
        partials = self._new_partials() if self._new_partials else None
        self._differentiate((*_contiguous(grad, *saved), x_grad, partials))
        if partials is not None:
            self._combine((partials, weight_grad, bias_grad))
        return x_grad, weight_grad, bias_grad

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        """In float32. Autograd casts each to its tensor's dtype."""
        problem, (x, weight, _) = self.problem, saved
        g, values = (each.reshape(problem.rows, problem.width).float() for each in (grad, x))
        variance, mean = torch.var_mean(values, 1, correction=0, keepdim=True)
        inverse_deviation = torch.rsqrt(variance + problem.eps)
        values = (values - mean) * inverse_deviation
        sums = [each.sum(0).view(problem.normalized_shape) for each in (g * values, g)]
        g = g if weight is None else g * weight.reshape(-1).float()
        x_grad = (g - g.mean(1, keepdim=True) - values * (g * values).mean(1, keepdim=True)) * inverse_deviation
        gradients = x_grad.contiguous().view(problem.shape), *sums
        return [each if needs_grad else None for each, needs_grad in zip(gradients, problem.needs_grad, strict=True)]

    @cached_property
    def _normalize(self) -> Launch:
        from hotops.ops.layer_norm.kernels import normalize_rows

        tiles, fixed = self._tiled(self._tiles[0])
        return Launch(normalize_rows, self.problem.device, (tiles,), eps=self.problem.eps, **fixed)

    @cached_property
    def _differentiate(self) -> Launch:
        """One wave of programs."""
        from hotops.ops.layer_norm.kernels import differentiate_rows

        problem, (tiles, fixed) = self.problem, self._tiled(self._tiles[1])
        x, weight, _ = problem.dtypes
        written = x if problem.needs_grad[0] else None, torch.float32 if any(problem.needs_grad[1:]) else None
        dtypes = problem.output_dtype, x, weight, torch.float32, *written
        wave = Launch(differentiate_rows, problem.device, (1,), **fixed).slots(dtypes)
        return Launch(differentiate_rows, problem.device, (min(tiles, wave),), **fixed)

    @cached_property
    def _new_partials(self) -> Buffer | None:
        shape = self._differentiate.grid[0], 2, self.problem.width
        return self._buffer(shape, torch.float32) if any(self.problem.needs_grad[1:]) else None

    @cached_property
    def _combine(self) -> Launch:
        from hotops.ops.layer_norm.kernels import combine_row_sums

        width, place = self.problem.width, self.problem.device
        return Launch(
            combine_row_sums, place, (ceil_div(2 * width, COMBINED_COLUMNS),), warps=256 // device.facts(place).lanes,
            shares=self._differentiate.grid[0], WIDTH=width, SHARES=COMBINED_SHARES, COLUMNS=COMBINED_COLUMNS,
        )  # fmt: skip

    def _tiled(self, tile: Tile) -> tuple[int, dict[str, Any]]:
        """How many tiles there are, and a launch's arguments."""
        config, warps = tiled(self.problem, tile)
        return ceil_div(self.problem.rows, config.rows), {"warps": warps, "rows": self.problem.rows, "S": config}

    def _buffer(self, shape: Shape, dtype: torch.dtype) -> Buffer:
        return Buffer(shape, contiguous_strides(shape), dtype, self.problem.device)


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [each if each is None else each.contiguous() for each in tensors]
