"""Runs a plan, forward and backward."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hotops.ops.cat.plans import Plan
from hotops.runtime.modes import direct_apply


def run(plan: Plan, tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Tensor:
    if out is None:
        return _apply(plan, *tensors) if plan.problem.differentiable else _fill(plan, tensors, plan.new_output())

    problem = plan.problem
    memory = out.untyped_storage()
    if any(each.untyped_storage() is memory for each in tensors):
        # PyTorch judges which overlaps are errors.
        return (torch.stack if problem.stacks else torch.cat)(list(tensors), dim, out=out)
    if out.shape != problem.shape:
        out.resize_(problem.shape).as_strided_(problem.shape, problem.strides)
    torch.autograd.graph.increment_version(out)
    return _fill(plan, tensors, out)


def _fill(plan: Plan, tensors: Sequence[Tensor], out: Tensor) -> Tensor:
    if plan.conversions:
        tensors = list(tensors)
        for position, new in plan.conversions:
            converted = new()
            tensors[position] = converted.copy_(tensors[position].reshape(converted.shape))
    for step in plan.steps:
        step(tensors, out)
    return out


class _Join(torch.autograd.Function):
    """Backward only takes views, so it can be differentiated again as it is."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Tensor) -> Tensor:
        ctx.problem = plan.problem
        ctx.set_materialize_grads(False)
        return _fill(plan, tensors, plan.new_output())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        problem = ctx.problem
        if grad is None:
            return (None,) * (1 + len(problem.lengths))
        lengths = [length or 0 for length in problem.lengths]
        if torch.is_grad_enabled():  # one call is quicker, but its views could not then be changed in place
            parts = tuple(map(partial(grad.narrow, problem.dim), accumulate(lengths, initial=0), lengths))
            parts = tuple(part.squeeze(problem.dim) for part in parts) if problem.stacks else parts
        else:
            parts = grad.unbind(problem.dim) if problem.stacks else grad.split_with_sizes(lengths, problem.dim)
        if None in problem.lengths or grad.is_complex():
            parts = tuple(map(_as_its_input, parts, problem.lengths, problem.dtypes))
        return None, *parts


def _as_its_input(grad: Tensor, length: int | None, dtype: torch.dtype) -> Tensor:
    grad = grad if dtype.is_complex else grad.real
    return grad.reshape(0) if length is None else grad


_apply = direct_apply(_Join)
