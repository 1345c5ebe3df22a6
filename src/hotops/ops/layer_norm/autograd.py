"""Runs a plan, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.layer_norm.plans import Plan
from hotops.ops.layer_norm.problem import Problem
from hotops.runtime.modes import backward_needs_pytorch, direct_apply


def run(plan: Plan, x: Tensor, _shape: object, weight: Tensor | None, bias: Tensor | None, *_settled: object) -> Tensor:
    operands = _contiguous(x, weight, bias)
    return _apply(*operands, plan) if any(plan.problem.learns) else plan.forward(*operands)[0]


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [each if each is None else each.contiguous() for each in tensors]


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, plan: Plan) -> Tensor:
        y, statistics = plan.forward(x, weight, bias)
        ctx.save_for_backward(x, weight, statistics)
        ctx.set_materialize_grads(False)
        ctx.plan = plan
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, weight, statistics = ctx.saved_tensors
        if backward_needs_pytorch(grad):
            return *_gradients_in_pytorch(ctx.plan.problem, grad, x, weight), None
        return *ctx.plan.backward(*_contiguous(grad, x, weight, statistics)), None


def _gradients_in_pytorch(problem: Problem, grad: Tensor, x: Tensor, weight: Tensor | None) -> list[Tensor | None]:
    """In float32. Autograd casts each to its tensor's dtype."""
    g, values = (each.reshape(problem.rows, problem.width).float() for each in (grad, x))
    variance, mean = torch.var_mean(values, 1, correction=0, keepdim=True)
    inverse_deviation = torch.rsqrt(variance + problem.eps)
    values = (values - mean) * inverse_deviation
    sums = [each.sum(0).view(problem.normalized_shape) for each in (g * values, g)]
    g = g if weight is None else g * weight.reshape(-1).float()
    x_grad = (g - g.mean(1, keepdim=True) - values * (g * values).mean(1, keepdim=True)) * inverse_deviation
    gradients = x_grad.contiguous().view(problem.shape), *sums
    return [each if learns else None for each, learns in zip(gradients, problem.learns, strict=True)]


_apply = direct_apply(_LayerNorm)
