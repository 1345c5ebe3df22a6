"""Runs a synchronised plan. Its backward takes no short cut that would leave the other ranks waiting."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm.call import Call
from hotops.ops.norm.sync.first_order import first_order_only
from hotops.ops.norm.sync.plan import Synchronized
from hotops.runtime.layouts import with_strides
from hotops.runtime.modes import direct_apply, is_plain


def run(plan: Synchronized, *args: Any) -> Any:
    """Takes the operator's arguments."""
    call = Call(*args[:-1])
    inputs = call.x, call.weight, call.bias, call.residual, plan, call
    return _apply(*inputs) if plan.problem.differentiable else _SyncNorm.forward(None, *inputs)


class _SyncNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
        plan: Synchronized, call: Call,
    ) -> Any:  # fmt: skip
        inputs = [each if each is None else with_strides(each, plan.problem.strides) for each in (x, residual)]
        state = weight, bias, call.running_mean, call.running_var, call.batches
        table, y, notes = plan.new_table(), plan.new_output(), plan.new_notes() if plan.new_notes else None
        plan.forward((*inputs, *state, table, y, notes), float(call.momentum or 0), (), None)
        if call.batches is not None:
            torch.autograd.graph.increment_version(call.batches)
        if ctx is not None:
            ctx.save_for_backward(x, weight, table, notes)
            ctx.set_materialize_grads(False)
            ctx.plan = plan
        return (y, y.detach()) if call.fork else y

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, table, notes = ctx.saved_tensors
        given = [grad for grad in incoming if grad is not None] or [ctx.plan.new_output().zero_()]
        with torch.no_grad():
            grads = _gradients(ctx.plan, ctx.needs_input_grad[:4], x, table, notes, given)
        return *first_order_only(grads, x, weight, *given), None, None


def _gradients(
    plan: Synchronized, needs: tuple[bool, ...], x: Tensor, table: Tensor, notes: Tensor | None, given: list[Tensor]
) -> tuple[Tensor | None, ...]:
    strides, has_two = plan.problem.strides, len(given) == 2
    grad, *other = (with_strides(each, strides) if is_plain(each) else plan.new_output().copy_(each) for each in given)
    if notes is not None and plan.new_notes is not None:
        notes = with_strides(notes, plan.new_notes.strides)
    makers = plan.new_input, plan.new_vector, plan.new_vector
    grads = [new() if needed else None for new, needed in zip(makers, needs[:3], strict=True)]
    # The residual's gradient is the incoming one, unless there is an activation or a sum to apply first.
    computed = plan.new_output() if needs[3] and (plan.problem.activation or has_two) else None
    inputs = with_strides(x, strides), grad, other[0] if has_two else None, notes, table, None
    plan.backward(needs, has_two)((*inputs, *grads, computed), plan.matrix.pitch, 0, None)
    return *grads, grad if needs[3] and computed is None else computed


_apply = direct_apply(_SyncNorm)
