"""Runs a convolution's three passes, each by its own winner."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv import vendor
from hotops.ops.conv.problem import Problem
from hotops.runtime.modes import backward_needs_pytorch, convolutions_may_use_tf32, direct_apply, gradients_in_use
from hotops.tuner.arguments import Candidate


@dataclass(frozen=True)
class Call:
    problem: Problem
    is_batched: bool
    gradients: tuple[bool, ...]
    """Whether the input, the weight and the bias get one."""


@dataclass(frozen=True)
class Passes:
    """A gradient that nobody can ask for has the vendor's."""

    call: Call
    asks_about_leaves: bool
    """Whether to learn which leaves `autograd.grad` was called for, which costs the host as much as a pass."""
    forward: Candidate
    input_grad: Candidate = vendor.input_gradient
    weight_grad: Candidate = vendor.weight_gradient

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_settled: object) -> Tensor:
        call = self.call
        if x.dtype is not call.problem.geometry.dtype:
            x = x.to(call.problem.geometry.dtype)
        if not call.is_batched:
            x = x.unsqueeze(0)
        y = (
            _apply(x, weight, bias, self)
            if True in call.gradients
            else self.forward(x, weight, bias, *call.problem.settings)
        )
        return y if call.is_batched else y.squeeze(0)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        # Only the bias's dtype is read again, so it may change meanwhile, as it may in PyTorch.
        ctx.passes, ctx.bias = passes, bias if passes.call.gradients[2] else None
        return passes.forward(x, weight, bias, *passes.call.problem.settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        passes, bias, (x, weight) = ctx.passes, ctx.bias, ctx.saved_tensors
        problem = passes.call.problem
        if backward_needs_pytorch(grad) or (problem.geometry.tf32 and not convolutions_may_use_tf32()):
            passes = Passes(passes.call, True, vendor.forward)
        x_grad = weight_grad = bias_grad = None
        wants_x, wants_weight, wants_bias = gradients_in_use(ctx, passes.asks_about_leaves)[:3]
        if wants_x:
            x_grad = passes.input_grad(grad, x, weight, *problem.settings)
        if wants_weight:
            weight_grad, bias_grad = passes.weight_grad(grad, x, weight, bias, *problem.settings)
        elif wants_bias:
            bias_grad = grad.sum((0, *range(2, grad.dim())), dtype=bias.dtype)
        return x_grad, weight_grad, bias_grad, None


_apply = direct_apply(_Convolve)
