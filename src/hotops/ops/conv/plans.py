"""The kernel candidates: each puts its operands in the kernels' layout, allocates, and launches.

Most are offered and never run, so they build nothing until their first call.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from hotops.ops.conv.banded import Blocking
from hotops.ops.conv.geometry import Geometry
from hotops.ops.conv.problem import Problem
from hotops.ops.conv.work import Tile
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, channels_last_strides, contiguous_strides, lies_as, with_strides

Design = Tile | Blocking


class _Layout:
    """Gives tensors of one shape in one layout. From the other it transposes, at a few times the speed of `copy_`."""

    def __init__(self, geometry: Geometry, shape: Shape, planar: bool) -> None:
        strides = contiguous_strides(shape), channels_last_strides(shape)
        self._planar, (self._strides, self._others) = planar, strides if planar else strides[::-1]
        self.new = Buffer(shape, self._strides, geometry.dtype, geometry.device)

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
    """The forward pass or, transposed, the input's gradient."""

    def __init__(self, problem: Problem, tile: Design, transposed: bool) -> None:
        self._problem, self._tile, self._transposed = problem, tile, transposed

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_settled: object) -> Tensor:
        launch, as_read, weight_strides, new_target, as_returned = self._built
        target, bias = new_target(), bias if bias is None else bias.contiguous()
        launch((as_read(x), with_strides(weight, weight_strides), bias, target))
        return as_returned(target) if as_returned else target

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, *_settled: object) -> Tensor:
        return self.forward(grad, weight, None)

    @cached_property
    def _built(self) -> tuple[Callable[..., None], _Layout, Shape, Buffer, _Layout | None]:
        from hotops.ops.conv.banded_launches import BandedConvolution
        from hotops.ops.conv.launches import convolution

        geometry, tile, strides = self._problem.geometry, self._tile, _weight_strides(self._problem, self._tile)
        source, target = (geometry.input_shape, geometry.output_shape)[:: -1 if self._transposed else 1]
        launch = (
            BandedConvolution(geometry, tile, self._transposed)
            if isinstance(tile, Blocking)
            else convolution(self._problem, tile, self._transposed, strides)
        )
        planar = _runs_planar(geometry, tile)
        as_read, as_returned = _Layout(geometry, source, planar), _Layout(geometry, target, geometry.planar)
        # With one pixel, the layouts differ only in the strides of axes of size 1.
        if geometry.planar == planar or max(target[2:]) == 1:
            return launch, as_read, strides, as_returned.new, None
        return launch, as_read, strides, _Layout(geometry, target, planar).new, as_returned


def _runs_planar(geometry: Geometry, tile: Design) -> bool:
    return geometry.runs_planar or isinstance(tile, Blocking)


def _weight_strides(problem: Problem, tile: Design) -> Shape:
    """A copy puts neighbouring threads' weights together. A depthwise walk needs none, as it reads them once."""
    geometry, shape = problem.geometry, problem.weight_shape
    if not geometry.is_depthwise:
        return channels_last_strides(shape)
    if isinstance(tile, Blocking) or tile.walks or geometry.planar:
        return contiguous_strides(shape)
    return 1, 1, *(shape[0] * step for step in contiguous_strides(shape[2:]))


class WeightGradient:
    def __init__(self, problem: Problem, tile: Design) -> None:
        self._problem, self._tile = problem, tile

    def gradients(self, grad: Tensor, x: Tensor, *_settled: object) -> tuple[Tensor, Tensor | None]:
        correlate, as_input, as_output, new_weight_grad, new_bias_grad = self._built
        weight_grad, bias_grad = new_weight_grad(), new_bias_grad() if new_bias_grad else None
        correlate(as_input(x), as_output(grad), weight_grad, bias_grad)
        return with_strides(weight_grad, self._problem.weight_grad_strides), bias_grad

    @cached_property
    def _built(self) -> tuple[Callable[..., None], _Layout, _Layout, Buffer, Buffer | None]:
        from hotops.ops.conv.banded_launches import BandedCorrelate
        from hotops.ops.conv.launches import Correlate

        problem, geometry, shape = self._problem, self._problem.geometry, self._problem.weight_shape
        wanted = torch.empty_strided(shape, problem.weight_grad_strides, device="meta")
        strides = problem.weight_grad_strides if lies_as(wanted, problem.weight_strides) else problem.weight_strides
        tile, planar = self._tile, _runs_planar(geometry, self._tile)
        return (
            BandedCorrelate(problem, tile) if isinstance(tile, Blocking) else Correlate(problem, tile),
            _Layout(geometry, geometry.input_shape, planar),
            _Layout(geometry, geometry.output_shape, planar),
            Buffer(shape, strides, geometry.dtype, geometry.device),
            Buffer.flat(shape[0], geometry.dtype, geometry.device) if problem.has_bias else None,
        )
