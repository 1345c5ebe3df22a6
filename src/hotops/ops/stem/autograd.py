"""Runs a plan, forward and backward. The input takes no gradient, so it is packed outside autograd."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.stem.plans import Plan
from hotops.runtime.modes import backward_needs_pytorch, direct_apply, gradients_in_use


def run(plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, *_settled: object) -> Tensor:
    packed, dtype = plan.new_packed(), plan.problem.dtype
    plan.pack((x, packed))
    weight, bias = weight.to(dtype), bias if bias is None else bias.to(dtype)
    if plan.problem.is_differentiable:
        return _apply(weight, bias, (plan, packed))
    return plan.forward(packed, weight, bias)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, rest: tuple[Plan, Tensor]) -> Tensor:
        ctx.plan, packed = rest
        ctx.save_for_backward(*(packed, weight) if ctx.needs_input_grad[0] else ())
        ctx.set_materialize_grads(False)
        return ctx.plan.forward(packed, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        weight_grad, (wants_weight, wants_bias, _) = None, gradients_in_use(ctx, False)
        if wants_weight:
            packed, weight = ctx.saved_tensors
            if backward_needs_pytorch(grad):
                weight_grad = ctx.plan.weight_gradient_in_pytorch(packed.contiguous(), weight, grad)
            else:
                weight_grad = ctx.plan.weight_gradient(packed.contiguous(), grad)
        return weight_grad, grad.sum((0, 2, 3)) if wants_bias else None, None


_apply = direct_apply(_Convolve)
