"""Runs a product and the two that give its gradients, each by its own winner."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.gemm import vendor
from hotops.ops.gemm.forms import Form, Operands
from hotops.ops.gemm.padding import Padded, Resize, resized
from hotops.ops.gemm.problem import Problem
from hotops.runtime import blas
from hotops.runtime.modes import autocast_dtype, backward_needs_pytorch, direct_apply, gradients_in_use
from hotops.tuner.arguments import Candidate


class Preparation(NamedTuple):
    """What PyTorch does before its own product."""

    form: Form
    autocast: torch.dtype | None

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> tuple[Operands, Tensor | None]:
        if dtype := self.autocast:
            a, b, bias = a.to(dtype), b.to(dtype), bias if bias is None else bias.to(dtype)
        return self.form(a, b), bias


class Call(NamedTuple):
    preparation: Preparation
    problems: dict[str, Problem]
    """By role: "forward", and "a_grad" and "b_grad" if they are wanted."""
    turned: tuple[bool, bool]
    """`Gradient.is_turned`, for `a` and `b`."""
    is_differentiable: bool


class Gradient(NamedTuple):
    """The product that gives one operand's gradient."""

    is_turned: bool
    """Whether it is computed transposed, as PyTorch does to give a column-major matrix a column-major gradient."""
    run: Candidate = vendor.product

    def arguments(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, None, str]:
        return (right.mT, left.mT, None, "") if self.is_turned else (left, right, None, "")

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        gradient = self.run(*self.arguments(left, right))
        return gradient.mT if self.is_turned else gradient

    @property
    def pads(self) -> tuple[Resize | None, ...]:
        """What it would do to `left` and `right`."""
        pads = self.run.pads if isinstance(self.run, Padded) else (None, None)
        return tuple(pad and pad.transposed() for pad in reversed(pads)) if self.is_turned else pads


class Passes:
    """A whole call. Where two of its products would pad `b` or the incoming gradient alike, they share the copy.

    `a` is padded afresh: it is usually an activation, of which backward should not keep two.
    """

    def __init__(self, call: Call, asks_about_leaves: bool, runs: dict[str, Candidate]) -> None:
        forward = runs["forward"]
        a_grad = Gradient(call.turned[0], runs.get("a_grad", vendor.product))
        b_grad = Gradient(call.turned[1], runs.get("b_grad", vendor.product))
        self.call, self.asks_about_leaves = call, asks_about_leaves
        self.forward, self.a_grad, self.b_grad = forward, a_grad, b_grad
        self.shape = call.problems["forward"].out_shape
        pad_b = forward.pads[1] if isinstance(forward, Padded) else None
        self.pad_b = pad_b if pad_b and pad_b.transposed() == a_grad.pads[1] else None
        self.pad_grad = a_grad.pads[0] if a_grad.pads[0] == b_grad.pads[1] else None

    def __call__(self, *args: Any) -> Tensor:
        (a, b, shape), bias = self.call.preparation(*args)
        if self.call.is_differentiable:
            return _apply(a, b, bias, shape, self)
        return resized(self.forward(a, b, bias, ""), shape)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, shape: tuple[int, ...], passes: Passes) -> Tensor:
        padded_b = passes.pad_b(b) if passes.pad_b else None
        wants_a, wants_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None, padded_b)
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.strides = passes, (a.stride(), b.stride())
        return resized(passes.forward(a, b if padded_b is None else padded_b, bias, ""), shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None
        passes, (a, b, padded_b) = ctx.passes, ctx.saved_tensors
        problem, a_grad, b_grad = passes.call.problems["forward"], passes.a_grad, passes.b_grad
        wants_a, wants_b, wants_bias = gradients_in_use(ctx, passes.asks_about_leaves)[:3]
        # Saved-tensor hooks may hand back another layout than the kernels were planned for.
        has_moved = (wants_b and a.stride() != ctx.strides[0]) or (wants_a and b.stride() != ctx.strides[1])
        has_moved = has_moved or (padded_b is not None and padded_b.stride() != passes.pad_b.strides)
        grad = factor = grad if grad.shape == passes.shape else grad.reshape(passes.shape)
        has_other_precision = autocast_dtype(grad) not in (None, grad.dtype)
        has_other_precision |= problem.tf32 and not blas.may_use_tf32()
        if has_moved or has_other_precision or backward_needs_pytorch(grad):
            a_grad, b_grad = Gradient(a_grad.is_turned), Gradient(b_grad.is_turned)
        elif wants_a or wants_b:
            factor = passes.pad_grad(grad.contiguous()) if passes.pad_grad else grad.contiguous()
            b = b if padded_b is None else padded_b
        return (
            a_grad(factor, b.mH) if wants_a else None,
            b_grad(a.mH, factor) if wants_b else None,
            grad.sum(0) if wants_bias else None,
            None,
            None,
        )


_apply = direct_apply(_Multiply)
