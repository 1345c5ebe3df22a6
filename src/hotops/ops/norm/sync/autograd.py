"""Runs a synchronised plan. Its backward takes no short cut that would leave the other ranks waiting."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm import passes
from hotops.ops.norm.call import Call
from hotops.ops.norm.sync.first_order import first_order_only
from hotops.ops.norm.sync.plan import Synchronized
from hotops.runtime.modes import direct_apply, is_awaited, is_plain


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
        state = weight, bias, call.running_mean, call.running_var, call.batches
        y, table, notes = passes.forward(plan, [x], residual, state, call.momentum)
        if ctx is not None:
            ctx.save_for_backward(x, weight, table, notes)
            ctx.set_materialize_grads(False)
            ctx.plan = plan
        return (y, y.detach()) if call.fork else y

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, table, notes = ctx.saved_tensors
        plan, needs = ctx.plan, ctx.needs_input_grad[:4]
        # For the residual's gradient alone, a rank that has not fused the add never reaches its norm.
        if needs[3] and not any(is_awaited(node) for node, _ in ctx.next_functions[:-1]):
            needs = False, False, False, True
        given = [grad for grad in incoming if grad is not None] or [plan.new_output().zero_()]
        with torch.no_grad():
            readable = [grad if is_plain(grad) else plan.new_output().copy_(grad) for grad in given]
            grads = passes.backward(plan, needs, [x], table, notes, *readable)
        return *first_order_only(grads, x, weight, *given), None, None


_apply = direct_apply(_SyncNorm)
