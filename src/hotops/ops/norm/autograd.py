"""Runs a plan, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm import differentiable
from hotops.ops.norm.geometry import addresses
from hotops.ops.norm.plans import NOTHING_KNOWN, Plan
from hotops.runtime.layouts import lies_as, with_strides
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
        problem = plan.problem
        dense = with_strides(x, problem.strides)
        if residual is not None:
            residual = with_strides(residual, problem.strides)
        y = plan.new_output()
        table = plan.new_table() if problem.training or problem.differentiable else None
        notes = plan.new_notes and plan.new_notes()
        tensors = dense, residual, weight, bias, running_mean, running_var, batches, table, y, notes
        plan.forward(tensors, float(momentum or 0), (), None)
        if batches is not None:
            torch.autograd.graph.increment_version(batches)
        if ctx is not None:
            ctx.save_for_backward(
                x if problem.keeps_input else None, weight if problem.keeps_weight else None, table, notes
            )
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
        problem, needs = plan.problem, ctx.needs_input_grad[:4]
        if (
            grad is None
            or notes_grad is not None
            or backward_needs_pytorch(grad)
            or (other_grad is not None and not is_plain(other_grad))
        ):
            saved = differentiable.Saved(x, weight, ctx.bias, table, notes)
            grads = differentiable.gradients(plan, saved, grad, other_grad, notes_grad)
            return *(each if needed else None for each, needed in zip(grads, needs, strict=True)), None

        if x is not None:
            x = with_strides(x, problem.strides)
        if other_grad is not None:
            other_grad = with_strides(other_grad, problem.strides)
        if notes is not None:
            notes = with_strides(notes, plan.new_notes.strides)
        grad, pitch = _pitched(plan, grad, problem.strides)
        needs_input, needs_weight, needs_bias, needs_residual = needs
        x_grad = plan.new_input() if needs_input else None
        weight_grad = plan.new_vector() if needs_weight else None
        bias_grad = plan.new_vector() if needs_bias else None
        # The residual's gradient is the incoming one, unless there is an activation or a sum to apply first.
        computed = plan.new_output() if needs_residual and (problem.activation or other_grad is not None) else None
        step = plan.backward(needs, other_grad is not None)
        step((x, grad, other_grad, notes, table, None, x_grad, weight_grad, bias_grad, computed), pitch, 0, None)
        return x_grad, weight_grad, bias_grad, grad if needs_residual and computed is None else computed, None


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


_UNLINKED = Link()


def run_chained(plan: Plan, pieces: Sequence[Tensor], pooling: object, *args: Any) -> Tensor:
    """Takes the fields of `Call` after `x`, and perhaps a `Link`, which it fills."""
    running_mean, running_var, weight, bias, _, momentum, _, _, _, batches = args[:10]
    link = args[-1] if isinstance(args[-1], Link) else Link()
    earlier, link.earlier, link.count = link.earlier or _UNLINKED, None, len(pieces)
    shared = range(link.start, link.start + earlier.count)
    # A cumulative average is counted by the launch that reduces, so that needs something left to reduce.
    knows = earlier.table is not None and not (plan.problem.cumulative and len(shared) == len(pieces))
    known = (shared, earlier.table) if knows and plan.problem.training else (NOTHING_KNOWN, None)
    rest = plan, pieces, link, *known, running_mean, running_var, batches, momentum
    if not plan.problem.differentiable:
        return _ChainedNorm.forward(None, weight, bias, rest)[0]
    if link.carry and earlier.carrier is not None:
        pieces = [*pieces[: shared.start], earlier.carrier, *pieces[shared.stop :]]
    y, link.carrier = _apply_chained(weight, bias, rest, *pieces)
    return y


class _ChainedNorm(torch.autograd.Function):
    """Its `inputs` are the pieces, with a carrier in place of those that it stands for."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor | None, bias: Tensor | None, rest: tuple[Any, ...], *inputs: Tensor) -> Any:
        plan, pieces, link, known, earlier, running_mean, running_var, batches, momentum = rest
        problem, dense = plan.problem, _dense(plan, pieces)
        y = plan.new_output()
        table = plan.new_table() if problem.training or problem.differentiable else None
        notes = plan.new_notes and plan.new_notes()
        tensors = dense[0], None, weight, bias, running_mean, running_var, batches, table, y, notes
        plan.forward_knowing(known)(tensors, float(momentum or 0), dense, earlier)
        if batches is not None:
            torch.autograd.graph.increment_version(batches)
        link.table = table if problem.training else None
        if ctx is None:
            return y, None
        ctx.save_for_backward(weight if problem.keeps_weight else None, table, notes, *pieces)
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
                x_grad, weight_grad, bias_grad = _chained_gradients(plan, needs, pieces, table, notes, grad, carried)
        parts, start = [], 0
        for width, needed in zip(ctx.widths, needs_inputs, strict=True):
            parts.append(x_grad.narrow(1, start, width) if needed and x_grad is not None else None)
            start += width
        return weight_grad if needs_weight else None, bias_grad if needs_bias else None, None, *parts


def _chained_gradients(
    plan: Plan, needs: tuple[bool, ...], pieces: list[Tensor], table: Tensor, notes: Tensor | None,
    grad: Tensor, carried: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    dense, carried_pitch = _dense(plan, pieces), 0
    grad, pitch = _pitched(plan, grad, plan.new_output.strides)
    if carried is not None:
        carried, carried_pitch = _pitched(plan, carried, plan.problem.strides)
    if notes is not None:
        notes = with_strides(notes, plan.new_output.strides)
    makers = plan.new_input, plan.new_vector, plan.new_vector
    grads = tuple([new() if needed else None for new, needed in zip(makers, needs[:3], strict=True)])
    step = plan.backward(needs, False, carried is not None)
    step((dense[0], grad, None, notes, table, carried, *grads, None), pitch, carried_pitch, addresses(dense))
    return grads


def _dense(plan: Plan, pieces: Sequence[Tensor]) -> list[Tensor]:
    """The kernels take every piece to start on a 16-byte boundary. Saved ones may come back in any layout."""
    return [
        piece
        if piece.stride() == strides and not piece.data_ptr() & 15
        else piece.new_empty_strided(piece.shape, strides).copy_(piece)
        for piece, strides in zip(pieces, plan.piece_strides, strict=True)
    ]


def _pitched(plan: Plan, grad: Tensor, strides: tuple[int, ...]) -> tuple[Tensor, int]:
    """A gradient that the kernels can read, and its pitch. Some of the channels of a wider one need no copy."""
    matrix, given = plan.matrix, grad.stride()
    if given == strides:
        return grad, matrix.pitch
    if plan.problem.planar:
        pitch = given[0]
        sliced, has_rows = (pitch, *strides[1:]), matrix.pitch == strides[0]
    else:
        pitch, channels = given[-1 if len(given) > 2 else 0], matrix.channels
        sliced = tuple(1 if axis == 1 else stride // channels * pitch for axis, stride in enumerate(strides))
        has_rows = matrix.view == "pixels"
    if has_rows and pitch % matrix.vector == 0 and pitch < 2**31 and lies_as(grad, sliced):
        return grad, pitch
    return with_strides(grad, strides), matrix.pitch


_apply, _apply_chained = direct_apply(_Norm), direct_apply(_ChainedNorm)
