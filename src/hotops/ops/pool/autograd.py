"""Runs a plan, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.pool import differentiable
from hotops.ops.pool.plans import Plan
from hotops.runtime.layouts import with_strides
from hotops.runtime.modes import backward_needs_pytorch, direct_apply


def run(plan: Plan, x: Tensor, *_settled_in_the_plan: object) -> Any:
    return _apply(x, plan) if plan.problem.differentiable else _Pool.forward(None, x, plan)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> Any:
        y, noted = with_strides(x, plan.problem.input.strides), []
        indices = plan.new_indices() if plan.new_indices else None
        for stage in plan.stages:
            source, y = y, stage.new_output()
            notes = stage.new_notes() if ctx is not None and stage.new_notes else None
            stage.forward((source, y, notes, indices))
            noted.append(notes)
        if ctx is not None:
            fold = plan.problem.whole.fold
            ctx.save_for_backward(x if fold in ("lp", "amax") else None, y if fold == "amax" else None, *noted)
            ctx.set_materialize_grads(False)
            ctx.plan = plan
        return y if indices is None else (y, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        plan, (x, y, *noted) = ctx.plan, ctx.saved_tensors
        if backward_needs_pytorch(grad):
            return differentiable.gradient(plan, grad, x, noted), None

        problem = plan.problem
        grad = with_strides(grad, problem.output.strides)
        if x is not None:
            x, y = with_strides(x, problem.input.strides), y if y is None else with_strides(y, problem.output.strides)
        for stage in reversed(plan.stages):
            notes, source, grad = noted.pop(), grad, stage.new_input()
            if notes is not None:
                notes = with_strides(notes, stage.new_notes.strides)
            stage.backward((source, notes, x, y, grad))
        return grad, None


_apply = direct_apply(_Pool)
