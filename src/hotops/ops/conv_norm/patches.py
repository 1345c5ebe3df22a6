"""Inference on dense convolution's kernel, which has tiles for windows and for few pixels."""

from contextlib import suppress
from typing import Any

from hotops.ops.conv_norm.plan import FIELDS, Problem
from hotops.ops.dense import plan, tiles
from hotops.ops.dense.config import Tile, Work
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, channels_last_strides, with_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer
from hotops.tuner.arguments import Candidate
from hotops.tuner.operator import NoKernel


def as_dense(problem: Problem) -> plan.Problem | None:
    norm, (_, _, *settings) = problem.norm, zip(*problem.axes, strict=True)
    if not norm.training:
        with suppress(NoKernel):
            shapes = problem.input_shape, problem.weight_shape
            geometry = plan.geometry_of(*shapes, (*settings, None), norm.dtype, norm.device)
            return plan.Problem(geometry, plan.Epilogue(True, norm.residual, norm.activation), False, False, ())
    return None


def candidates(problem: Problem) -> dict[str, Candidate]:
    if (dense := as_dense(problem)) is None:
        return {}
    return {"triton-dense": PatchedConvNorm(problem, dense, next(iter(tiles.convolving(dense).values())))}


class PatchedConvNorm:
    def __init__(self, problem: Problem, dense: plan.Problem, tile: Tile) -> None:
        self._problem, self._dense, self._tile = problem, dense, tile

    def __call__(self, *args: Any) -> Any:
        running_mean, running_var, weight, bias, _, _, _, _, residual, _, fork = args[FIELDS:][:11]
        (x, w, conv_bias), (launch, w_strides, new_output) = self._problem.prepare(*args[:3]), self._built
        y, conv_bias = new_output(), conv_bias if conv_bias is None else conv_bias.contiguous()
        launch((x, with_strides(w, w_strides), residual, y, conv_bias, weight, bias, running_mean, running_var))
        return (y, y) if fork else y

    @cached_property
    def _built(self) -> tuple[Launch, Shape, Buffer]:
        from hotops.ops.conv_norm.kernels.forward import convolve_dense_normalized

        work, norm = Work(self._dense, self._tile), self._problem.norm
        launch = work.launch(convolve_dense_normalized, work.programs, eps=norm.eps, slope=norm.slope)
        new_output = Buffer(norm.shape, norm.strides, norm.dtype, norm.device)
        return launch, channels_last_strides(self._problem.weight_shape), new_output
