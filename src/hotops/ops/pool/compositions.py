"""The candidates that are made of PyTorch's operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.pool.problem import Problem
from hotops.runtime.layouts import Shape, contiguous_view
from hotops.tuner.arguments import Candidate
from hotops.tuner.operator import PYTORCH


def compositions(problem: Problem, stock: Candidate) -> dict[str, Candidate]:
    def through(relayout: Callable[[Tensor], Tensor]) -> Candidate:
        return partial(_restrided, lambda x, *rest: stock(relayout(x), *rest), strides)

    whole, windows, strides = problem.whole, problem.windows, problem.output.strides
    found = {PYTORCH: through(contiguous_view) if stock_is_wrong(problem) else stock}
    if whole.device.type == "cpu" and problem.is_batched and len(windows.axes) > 1:
        if not whole.planar:
            found[f"{PYTORCH}-contiguous"] = through(contiguous_view)
        elif len(windows.axes) == 2:
            found[f"{PYTORCH}-channels-last"] = through(partial(Tensor.contiguous, memory_format=torch.channels_last))
        elif not _indices_matter(problem):  # in three dimensions, the CPU's indices for -inf are wrong too
            found[f"{PYTORCH}-channels-last"] = through(
                partial(Tensor.contiguous, memory_format=torch.channels_last_3d)
            )
    is_global_average = (windows.fold, windows.form) == ("mean", "sliding") and all(
        axis.is_whole for axis in windows.axes
    )
    if is_global_average and windows.divisor is None and whole.dtype == whole.out_dtype:
        axes = tuple(range(-len(windows.axes), 0))
        found[f"{PYTORCH}-mean"] = partial(_restrided, lambda x, *_: x.mean(axes, keepdim=True), strides)
    return found


def stock_is_wrong(problem: Problem) -> bool:
    """PyTorch's channels-last GPU kernels have two faults that its contiguous ones have not.

    A window that is all -inf gets the index 0, and a padded mean's gradient lands on the wrong pixels.
    """
    whole, windows = problem.whole, problem.windows
    if whole.device.type == "cpu" or problem.is_contiguous:
        return False
    return _indices_matter(problem) or (problem.differentiable and any(axis.padding for axis in windows.axes))


def _indices_matter(problem: Problem) -> bool:
    return problem.whole.fold == "max" and (problem.differentiable or problem.windows.return_indices)


def _restrided(run: Callable[..., Any], strides: Shape, *args: Any) -> Any:
    def restride(output: Tensor) -> Tensor:
        if output.stride() == strides:
            return output
        return output.new_empty_strided(output.shape, strides).copy_(output)

    outputs = run(*args)
    return restride(outputs) if isinstance(outputs, Tensor) else tuple(map(restride, outputs))
