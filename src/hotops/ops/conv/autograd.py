"""Runs a convolution's three passes, each by its own winner."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.conv import vendor
from hotops.ops.conv.problem import Problem
from hotops.runtime.layouts import Shape
from hotops.runtime.modes import backward_needs_pytorch, convolutions_may_use_tf32, direct_apply, gradients_in_use
from hotops.tuner.arguments import Candidate


class Preparation(NamedTuple):
    """What PyTorch does before its own operator. Backward must save the same copies, as the originals may change."""

    autocast: torch.dtype | None
    is_batched: bool
    ends: Shape
    """For `F.pad`, where "same" pads the end of an axis more than its start."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        if dtype := self.autocast:
            x, weight = x if x.dtype is dtype else x.to(dtype), weight.to(dtype)
            bias = bias if bias is None else bias.to(dtype)
        if not self.is_batched:
            x = x.unsqueeze(0)
        return F.pad(x, self.ends) if self.ends else x, weight, bias


class Call(NamedTuple):
    problem: Problem
    preparation: Preparation
    gradients: tuple[bool, ...]
    """Whether the input, the weight and the bias get one."""


@dataclass(frozen=True)
class Passes:
    """A whole call. The defaults serve the gradients that it will not be asked for."""

    call: Call
    asks_about_leaves: bool
    """Whether to learn which leaves `autograd.grad` was called for, which costs the host as much as a pass."""
    forward: Candidate
    input_grad: Candidate = vendor.input_gradient
    weight_grad: Candidate = vendor.weight_gradient

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_settled: object) -> Tensor:
        problem, prepare, gradients = self.call
        operands = prepare(x, weight, bias)
        y = _apply(*operands, self) if True in gradients else self.forward(*operands, *problem.settings)
        return y if prepare.is_batched else y.squeeze(0)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.passes = passes
        return passes.forward(x, weight, bias, *passes.call.problem.settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        passes, (x, weight) = ctx.passes, ctx.saved_tensors
        problem, _, gradients = passes.call
        input_gradient, weight_gradient = passes.input_grad, passes.weight_grad
        if backward_needs_pytorch(grad) or (problem.geometry.tf32 and not convolutions_may_use_tf32()):
            input_gradient, weight_gradient = vendor.input_gradient, vendor.weight_gradient

        x_grad = weight_grad = bias_grad = None
        wants_x, wants_weight, wants_bias, _ = gradients_in_use(ctx, passes.asks_about_leaves)
        if wants_x:
            x_grad = input_gradient(grad, x, weight, *problem.settings)
        if wants_weight:
            weight_grad, bias_grad = weight_gradient(grad, x, weight, gradients[2], *problem.settings)
        elif wants_bias:
            bias_grad = grad.sum((0, *range(2, grad.dim())))
        return x_grad, weight_grad, bias_grad, None


_apply = direct_apply(_Convolve)
