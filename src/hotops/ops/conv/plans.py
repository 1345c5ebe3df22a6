"""The kernel candidates: each puts its operands in the kernels' layout, allocates, and launches."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hotops.ops.conv.problem import Problem
from hotops.ops.conv.work import Tile
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, channels_last_strides, contiguous_strides, lies_as, with_strides

if TYPE_CHECKING:
    from hotops.ops.conv.launches import Correlate


class _Layout:
    """Gives tensors of one shape in one layout. From the other it transposes, at a few times the speed of `copy_`."""

    def __init__(self, problem: Problem, shape: Shape, planar: bool) -> None:
        strides = contiguous_strides(shape), channels_last_strides(shape)
        self._planar, (self._strides, self._others) = planar, strides if planar else strides[::-1]
        self.new = Buffer(shape, self._strides, problem.geometry.dtype, problem.geometry.device)

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.stride() == self._strides or lies_as(tensor, self._strides):
            return tensor
        if not lies_as(tensor, self._others):
            return with_strides(tensor, self._strides)
        transposed = self.new()
        self._transposition((tensor, transposed))
        return transposed

    @cached_property
    def _transposition(self) -> Launch:
        from hotops.ops.conv.launches import transposition

        return transposition(self.new.shape, self._planar, self.new.device)


class Convolution:
    """The forward pass, or the input's gradient. Launches are built when first needed, as that imports Triton."""

    def __init__(self, problem: Problem, tile: Tile, transposed: bool) -> None:
        geometry = problem.geometry
        self._problem, self._tile, self._transposed = problem, tile, transposed
        source, target = (geometry.input_shape, geometry.output_shape)[:: -1 if transposed else 1]
        self._as_read = _Layout(problem, source, geometry.runs_planar)
        self._as_returned = _Layout(problem, target, geometry.planar)
        # Where the layouts only differ in the strides of axes of size 1, the kernel writes what is returned.
        self._is_relaid = geometry.planar != geometry.runs_planar and max(target[2:]) > 1
        self._new_target = (_Layout(problem, target, False) if self._is_relaid else self._as_returned).new
        self._weights = _weights_as_read(problem, tile)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_settled: object) -> Tensor:
        target, wanted = self._new_target(), self._weights
        if weight.dtype is not wanted.dtype or not (
            weight.stride() == wanted.strides or lies_as(weight, wanted.strides)
        ):
            weight = wanted().copy_(weight)
        self._launch((self._as_read(x), weight, bias if bias is None else bias.contiguous(), target))
        return self._as_returned(target) if self._is_relaid else target

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, *_settled: object) -> Tensor:
        return self.forward(grad, weight, None)

    @cached_property
    def _launch(self) -> Launch:
        from hotops.ops.conv.launches import convolution

        return convolution(self._problem, self._tile, self._transposed, self._weights)


def _weights_as_read(problem: Problem, tile: Tile) -> Buffer:
    """A depthwise walk reads its weights once, however they lie. Other kernels want neighbouring threads' together."""
    geometry, shape = problem.geometry, problem.weight_shape
    is_in_place = tile.walks and (geometry.is_depthwise or problem.weight_strides == channels_last_strides(shape))
    if is_in_place or geometry.runs_planar:
        return Buffer(shape, problem.weight_strides, problem.weight_dtype, geometry.device)
    by_tap = (1, 1, *(shape[0] * step for step in contiguous_strides(shape[2:])))
    return Buffer(
        shape, by_tap if geometry.is_depthwise else channels_last_strides(shape), geometry.dtype, geometry.device
    )


class WeightGradient:
    def __init__(self, problem: Problem, tile: Tile) -> None:
        geometry, shape = problem.geometry, problem.weight_shape
        self._problem, self._tile = problem, tile
        self._input, self._output = (
            _Layout(problem, each, geometry.runs_planar) for each in (geometry.input_shape, geometry.output_shape)
        )
        wanted = torch.empty_strided(shape, problem.weight_grad_strides, device="meta")
        self._is_copied = not lies_as(wanted, problem.weight_strides)
        strides = problem.weight_strides if self._is_copied else problem.weight_grad_strides
        self._new_weight_grad = Buffer(shape, strides, problem.weight_dtype, geometry.device)
        self._new_bias_grad = problem.bias_dtype and Buffer.flat(shape[0], problem.bias_dtype, geometry.device)

    def __call__(self, grad: Tensor, x: Tensor, *_settled: object) -> tuple[Tensor, Tensor | None]:
        weight_grad, bias_grad = self._new_weight_grad(), self._new_bias_grad() if self._new_bias_grad else None
        self._launches(self._input(x), self._output(grad), weight_grad, bias_grad)
        if self._is_copied:
            weight_grad = with_strides(weight_grad, self._problem.weight_grad_strides)
        return weight_grad, bias_grad

    @cached_property
    def _launches(self) -> "Correlate":
        from hotops.ops.conv.launches import Correlate

        return Correlate(self._problem, self._tile)
