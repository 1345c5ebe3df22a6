"""A plan's passes, as functions that autograd knows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm import differentiable, passes
from hotops.ops.norm.plans import NOTHING_KNOWN, Plan
from hotops.ops.norm.problem import Problem
from hotops.runtime.modes import backward_needs_pytorch, direct_apply, is_plain


def run(plan: Plan, *args: Any) -> Any:
    """Takes the fields of `Call`."""
    x, running_mean, running_var, weight, bias, _, momentum, _, _, residual, batches, fork = args[:12]
    rest = plan, running_mean, running_var, batches, momentum, fork
    if not plan.problem.differentiable:
        return _Norm.forward(None, x, weight, bias, residual, rest)
    outputs = _apply(x, weight, bias, residual, rest)
    if plan.new_notes is plan.new_output:
        return outputs[:2] if fork else outputs[0]
    return outputs


class _Norm(torch.autograd.Function):
    """All that takes no gradient travels in one tuple, as autograd spends time on every argument.

    Notes that are the activation's input are a third output, so that a second derivative can pass through them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, rest: tuple[Any, ...]
    ) -> Any:
        plan, running_mean, running_var, batches, momentum, fork = rest
        y, table, notes = passes.forward(
            plan, (x,), residual, (weight, bias, running_mean, running_var, batches), momentum
        )
        if ctx is not None:
            keeps = plan.problem.keeps_operands
            ctx.save_for_backward(x if keeps else None, weight if keeps else None, table, notes)
            ctx.set_materialize_grads(False)
            ctx.plan, ctx.bias = plan, bias
            if plan.new_notes is plan.new_output:
                return y, y.detach() if fork else None, notes
        return (y, y.detach()) if fork else y

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, other_grad: Tensor | None = None, notes_grad: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        if grad is None:
            grad, other_grad = other_grad, None
        if grad is None and notes_grad is None:
            return (None,) * 5
        plan, (x, weight, table, notes) = ctx.plan, ctx.saved_tensors
        needs = ctx.needs_input_grad[:4]
        if (
            grad is None
            or notes_grad is not None
            or backward_needs_pytorch(grad)
            or (other_grad is not None and not is_plain(other_grad))
        ):
            saved = differentiable.Saved(x, weight, ctx.bias, table, notes)
            grads = differentiable.gradients(plan, saved, grad, other_grad, notes_grad)
            return *(each if needed else None for each, needed in zip(grads, needs, strict=True)), None
        return *passes.backward(plan, needs, (x,), table, notes, grad, other_grad), None


class Link:
    """What one norm of a chain hands to the next, which reads the same pieces from its own `start` on, and others.

    `table` has their statistics. `carrier` stands for their concatenation in autograd, with no memory behind it:
    their gradient comes back along the chain as one tensor, to which each norm adds its share. A norm that does not
    `carry` gives them its own.
    """

    __slots__ = ("carrier", "carry", "count", "earlier", "start", "table")

    def __init__(self, earlier: "Link | None" = None, start: int = 0, carry: bool = False) -> None:
        self.earlier, self.start, self.carry = earlier, start, carry
        self.count = 0
        self.table: Tensor | None = None
        self.carrier: Tensor | None = None

    def follow(self, problem: Problem, pieces: Sequence[Tensor]) -> tuple[range, Tensor | None, Sequence[Tensor]]:
        """Which pieces' statistics are known, the table that has them, and what stands for the pieces in autograd."""
        earlier, self.earlier, self.count = self.earlier or _UNLINKED, None, len(pieces)
        shared = range(self.start, self.start + earlier.count)
        if self.carry and earlier.carrier is not None:
            pieces = [*pieces[: shared.start], earlier.carrier, *pieces[shared.stop :]]
        # A cumulative average is counted by the launch that reduces, so that needs something left to reduce.
        if earlier.table is None or not problem.training or (problem.cumulative and len(shared) == self.count):
            return NOTHING_KNOWN, None, pieces
        return shared, earlier.table, pieces


_UNLINKED = Link()


def run_chained(plan: Plan, pieces: Sequence[Tensor], pooling: object, *args: Any) -> Tensor:
    """Takes the fields of `Call` after `x`, and perhaps a `Link`, which it fills."""
    running_mean, running_var, weight, bias, _, momentum, _, _, _, batches = args[:10]
    link = args[-1] if isinstance(args[-1], Link) else Link()
    known, earlier, inputs = link.follow(plan.problem, pieces)
    rest = plan, pieces, link, known, earlier, running_mean, running_var, batches, momentum
    if not plan.problem.differentiable:
        return _ChainedNorm.forward(None, weight, bias, rest)[0]
    y, link.carrier = _apply_chained(weight, bias, rest, *inputs)
    return y


class _ChainedNorm(torch.autograd.Function):
    """Its `inputs` are the pieces, with a carrier in place of those that it stands for."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor | None, bias: Tensor | None, rest: tuple[Any, ...], *inputs: Tensor) -> Any:
        plan, pieces, link, known, earlier, running_mean, running_var, batches, momentum = rest
        problem, state = plan.problem, (weight, bias, running_mean, running_var, batches)
        y, table, notes = passes.forward(plan, pieces, None, state, momentum, known, earlier)
        link.table = table if problem.training else None
        if ctx is None:
            return y, None
        ctx.save_for_backward(weight if problem.keeps_operands else None, table, notes, *pieces)
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.bias, ctx.widths = plan, bias, [each.shape[1] for each in inputs]
        if True in ctx.needs_input_grad[3:]:
            return y, plan.new_carrier()
        return y, None

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, carried: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_weight, needs_bias, _, *needs_inputs = ctx.needs_input_grad
        x_grad, weight_grad, bias_grad = carried, None, None
        if grad is not None:
            plan, (weight, table, notes, *pieces) = ctx.plan, ctx.saved_tensors
            if backward_needs_pytorch(grad) or (carried is not None and not is_plain(carried)):
                saved = differentiable.Saved(torch.cat(pieces, 1), weight, ctx.bias, table, notes)
                x_grad, weight_grad, bias_grad, _ = differentiable.gradients(plan, saved, grad)
                x_grad = x_grad if carried is None else x_grad + carried
            else:
                needs = True in needs_inputs, needs_weight, needs_bias, False
                x_grad, weight_grad, bias_grad, _ = passes.backward(
                    plan, needs, pieces, table, notes, grad, None, carried
                )
        parts = split(x_grad, ctx.widths, needs_inputs)
        return weight_grad if needs_weight else None, bias_grad if needs_bias else None, None, *parts


def split(x_grad: Tensor | None, widths: Sequence[int], needs: Sequence[bool]) -> list[Tensor | None]:
    """A concatenation's gradient, as each input's."""
    parts, start = [], 0
    for width, needed in zip(widths, needs, strict=True):
        parts.append(x_grad.narrow(1, start, width) if needed and x_grad is not None else None)
        start += width
    return parts


_apply, _apply_chained = direct_apply(_Norm), direct_apply(_ChainedNorm)
