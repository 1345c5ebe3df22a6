"""The candidates that are made of PyTorch's operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.pool.problem import Problem
from hotops.runtime.layouts import Shape
from hotops.tuner.arguments import Candidate
from hotops.tuner.operator import PYTORCH

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def compositions(problem: Problem, stock: Candidate) -> dict[str, Candidate]:
    def through(layout: torch.memory_format) -> Candidate:
        return partial(_restrided, lambda x, *rest: stock(x.contiguous(memory_format=layout), *rest), strides)

    whole, windows, strides = problem.whole, problem.windows, problem.output.strides
    found = {PYTORCH: through(torch.contiguous_format) if stock_is_wrong(problem) else stock}
    is_global = all(axis.is_whole for axis in windows.axes)
    if whole.device.type == "cpu" and problem.is_batched and len(problem.input.shape) in _CHANNELS_LAST:
        name, other = "channels-last", _CHANNELS_LAST[len(problem.input.shape)]
        if not whole.planar:
            name, other = "contiguous", torch.contiguous_format
        found[f"{PYTORCH}-{name}"] = through(other)
    is_mean = whole.fold == "mean" and windows.divisor is None and whole.dtype == whole.out_dtype
    if is_global and is_mean and stock.__name__.startswith("avg_pool"):
        axes = tuple(range(-len(windows.axes), 0))
        found[f"{PYTORCH}-mean"] = partial(_restrided, lambda x, *_: x.mean(axes, keepdim=True), strides)
    return found


def stock_is_wrong(problem: Problem) -> bool:
    """PyTorch's channels-last GPU kernels have two faults that its contiguous ones have not.

    A window that is all -inf gets the index 0, and a padded mean's gradient lands on the wrong pixels.
    """
    whole, windows = problem.whole, problem.windows
    if whole.device.type == "cpu" or (whole.planar and whole.channels > 1 and whole.pixels > 1):
        return False
    if whole.fold == "max":
        return problem.differentiable or windows.return_indices
    return problem.differentiable and any(axis.padding for axis in windows.axes)


def _restrided(run: Callable[..., Any], strides: Shape, *args: Any) -> Any:
    def restride(output: Tensor) -> Tensor:
        if output.stride() == strides:
            return output
        return output.new_empty_strided(output.shape, strides).copy_(output)

    outputs = run(*args)
    return restride(outputs) if isinstance(outputs, Tensor) else tuple(map(restride, outputs))
