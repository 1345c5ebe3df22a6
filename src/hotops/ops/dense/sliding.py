"""Grouped convolution's sliding-window kernels, with one group, as candidates."""

from typing import Any

from torch import Tensor

from hotops.ops.conv import candidates, plan, tiles
from hotops.ops.core.convolution import Axis, Settings
from hotops.ops.dense.plan import Problem
from hotops.runtime.layouts import channels_last_strides
from hotops.tuner.arguments import Candidate

SLIDING = "triton-sliding"


def convolving(problem: Problem) -> Candidate:
    grouped, transposed = _grouped(problem), problem.geometry.transposed
    tile = tiles.strip_tiles(grouped.geometry, "input_grad" if transposed else "forward")["triton"]
    return candidates.Convolution(grouped, tile, transposed).forward


def correlating(problem: Problem) -> Candidate:
    grouped = _grouped(problem)
    tile = tiles.strip_tiles(grouped.geometry, "weight_grad")["triton"]
    gradients = candidates.WeightGradient(grouped, tile).gradients

    def correlate(x: Tensor, grad: Tensor, *_: Any) -> Tensor:
        return gradients(grad, x)[0]

    return correlate


def _grouped(problem: Problem) -> plan.Problem:
    dense = problem.geometry.untransposed
    axes, shape = tuple(Axis(span.sources, *span[2:]) for span in dense.spans), dense.weight_shape
    geometry = plan.Geometry(dense.batch, 1, dense.inputs, dense.outputs, axes, False, dense.dtype, False, dense.device)
    settings, strides = Settings._make((*dense.settings[:3], 1)), channels_last_strides(shape)
    return plan.Problem(geometry, settings, problem.epilogue.has_bias, shape, strides, problem.weight_grad_strides)
