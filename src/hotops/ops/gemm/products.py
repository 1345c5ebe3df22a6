"""How a public call becomes up to three products: one for its result, and one for each operand's gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.checks import require, wanted_gradients
from hotops.ops.gemm.candidates import Padded, Resize, reference_product, resized
from hotops.ops.gemm.plan import Problem
from hotops.runtime import blas
from hotops.runtime.layouts import Shape
from hotops.runtime.modes import autocast_dtype, gradients_in_use
from hotops.tuner.arguments import Arguments, Candidate

Operands = tuple[Tensor, Tensor, Shape]
Form = Callable[[Tensor, Tensor], Operands]
"""From a public call's operands to the product's, and the shape of the call's result.

It makes the views and copies that PyTorch would, under autograd, and raises `NoKernel` for the rest.
"""


def of_matrices(a: Tensor, b: Tensor) -> Operands:
    require(a.dim() == b.dim() == 2, "the operands are not matrices")
    return a, b, (a.shape[0], b.shape[1])


def of_batches(a: Tensor, b: Tensor) -> Operands:
    require(a.dim() == b.dim() == 3, "the operands are not batches of matrices")
    return a, b, (*a.shape[:2], b.shape[2])


def of_linear(x: Tensor, weight: Tensor) -> Operands:
    require(x.dim() and weight.dim() == 2, "the weight is not a matrix, or the input is a scalar")
    return _stacked(x, weight.t())


def of_matmul(a: Tensor, b: Tensor) -> Operands:
    require(a.dim() > 1 and b.dim() > 1, "an operand is a vector")
    if b.dim() == 2:
        return _stacked(a, b)
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    return _batched(a, batch), _batched(b, batch), (*batch, a.shape[-2], b.shape[-1])


def _stacked(a: Tensor, b: Tensor) -> Operands:
    """All of `a`'s rows as one matrix."""
    return a if a.dim() == 2 else a.reshape(-1, a.shape[-1]), b, (*a.shape[:-1], b.shape[1])


def _broadcast(first: Shape, second: Shape) -> Shape:
    if first == second:
        return first
    pairs = zip(reversed(first), reversed(second), strict=False)
    require(all(x == y or 1 in (x, y) for x, y in pairs), "the shapes do not fit")
    return torch.broadcast_shapes(first, second)


def _batched(operand: Tensor, batch: Shape) -> Tensor:
    if operand.shape[:-2] != batch:
        # PyTorch may fold the batch away, where this would need a gradient for every item.
        require(not (operand.requires_grad and torch.is_grad_enabled()), "a broadcast operand needs a gradient")
        operand = operand.expand(*batch, -1, -1)
    return operand if operand.dim() == 3 else operand.flatten(0, -3)


class Preparation(NamedTuple):
    """What PyTorch does before its own product."""

    form: Form
    autocast: torch.dtype | None

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> tuple[Operands, Tensor | None]:
        if dtype := self.autocast:
            a, b, bias = a.to(dtype), b.to(dtype), bias if bias is None else bias.to(dtype)
        return self.form(a, b), bias


class Whole(NamedTuple):
    """The problem of a whole call, as against one product's."""

    preparation: Preparation
    problems: dict[str, Problem]
    """By role: "forward", and "a_grad" and "b_grad" if they are wanted."""
    transposed: tuple[bool, bool]
    """`Gradient.is_transposed`, for `a` and `b`."""
    differentiable: bool


class Gradient(NamedTuple):
    """The product that gives one operand's gradient."""

    is_transposed: bool
    """Whether it is computed transposed, as PyTorch does to give a column-major matrix a column-major gradient."""
    run: Candidate = reference_product

    def arguments(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, None]:
        return (right.mT, left.mT, None) if self.is_transposed else (left, right, None)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        gradient = self.run(*self.arguments(left, right))
        return gradient.mT if self.is_transposed else gradient

    @property
    def pads(self) -> tuple[Resize | None, ...]:
        """What it would do to `left` and `right`."""
        pads = self.run.pads if isinstance(self.run, Padded) else (None, None)
        return tuple(pad and pad.transposed() for pad in reversed(pads)) if self.is_transposed else pads


def products_of(prepare: Preparation, args: Arguments) -> tuple[dict[str, Arguments], tuple[bool, bool]]:
    """Arguments like those that `GEMM` gets in each role, and `Whole.transposed`."""
    wants_a, wants_b = wanted_gradients(*args[:2])
    (a, b, _), bias = prepare(*args)
    a, b = a.detach(), b.detach()
    products = {"forward": (a, b, bias if bias is None else bias.detach())}
    transposed = a.stride() == (1, len(a)), b.stride() == (1, len(b))
    grad = a.new_empty(*a.shape[:-1], b.shape[-1]) if wants_a or wants_b else a
    if wants_a:
        products["a_grad"] = Gradient(transposed[0]).arguments(grad, b.mT)
    if wants_b:
        products["b_grad"] = Gradient(transposed[1]).arguments(a.mT, grad)
    return products, transposed


class Multiply(Implementation):
    """A whole call. Where two of its products would pad `b` or the incoming gradient alike, they share the copy.

    `a` is padded afresh: it is usually an activation, of which backward should not keep two.
    """

    def __init__(self, whole: Whole, asks_about_leaves: bool, runs: dict[str, Candidate]) -> None:
        self._prepare, self._problem = whole.preparation, whole.problems["forward"]
        self._asks_about_leaves = asks_about_leaves
        self.differentiable, self._shape = whole.differentiable, self._problem.out_shape
        self._forward = forward = runs["forward"]
        self._a_grad = a_grad = Gradient(whole.transposed[0], runs.get("a_grad", reference_product))
        self._b_grad = b_grad = Gradient(whole.transposed[1], runs.get("b_grad", reference_product))
        pad_b = forward.pads[1] if isinstance(forward, Padded) else None
        self._pad_b = pad_b if pad_b and pad_b.transposed() == a_grad.pads[1] else None
        self._pad_grad = a_grad.pads[0] if a_grad.pads[0] == b_grad.pads[1] else None

    def __call__(self, *args: Any) -> Tensor:
        (a, b, shape), bias = self._prepare(*args)
        if self.differentiable:
            return self.apply(a, b, bias, extras=(shape,))
        return resized(self._forward(a, b, bias), shape)

    def forward(self, a: Tensor, b: Tensor, bias: Tensor | None, shape: Shape) -> tuple[Any, ...]:
        padded_b = self._pad_b(b) if self._pad_b else None
        out = resized(self._forward(a, b if padded_b is None else padded_b, bias), shape)
        return out, (a if b.requires_grad else None, b if a.requires_grad else None, padded_b), a.stride(), b.stride()

    def needs(self, ctx: Any) -> Needs:
        return gradients_in_use(ctx, self._asks_about_leaves)

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        (a, b, padded_b, a_strides, b_strides), (wants_a, wants_b, wants_bias) = saved, needs
        # Saved-tensor hooks may hand back another layout than the kernels were planned for.
        has_moved = (wants_b and a.stride() != a_strides) or (wants_a and b.stride() != b_strides)
        has_moved = has_moved or (self._pad_b is not None and padded_b.stride() != self._pad_b.strides)
        has_lost_tf32 = self._problem.tf32 and not blas.may_use_tf32()
        if has_moved or has_lost_tf32 or autocast_dtype(grad) not in (None, grad.dtype) or not (wants_a or wants_b):
            return self.reference_backward(saved, needs, grad)
        grad = grad if grad.shape == self._shape else grad.reshape(self._shape)
        factor = self._pad_grad(grad.contiguous()) if self._pad_grad else grad.contiguous()
        return (
            self._a_grad(factor, (b if padded_b is None else padded_b).mH) if wants_a else None,
            self._b_grad(a.mH, factor) if wants_b else None,
            grad.sum(0) if wants_bias else None,
        )

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        (a, b, *_), grad = saved, grad.reshape(self._shape)
        return (
            Gradient(self._a_grad.is_transposed)(grad, b.mH) if needs[0] else None,
            Gradient(self._b_grad.is_transposed)(a.mH, grad) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )
