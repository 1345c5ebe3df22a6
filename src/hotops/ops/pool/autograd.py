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


def forward(plan: Plan, x: Tensor, takes_notes: bool) -> tuple[Tensor, Tensor | None, list[Any]]:
    """The output, the indices, and each stage's notes."""
    y, noted = with_strides(x, plan.problem.input.strides), []
    indices = plan.new_indices() if plan.new_indices else None
    for stage in plan.stages:
        source, y = y, stage.new_output()
        notes = stage.new_notes() if takes_notes and stage.new_notes else None
        stage.forward((source, y, notes, indices))
        noted.append(notes)
    return y, indices, noted


def operands_to_save(fold: str, x: Tensor, y: Tensor) -> tuple[Tensor | None, Tensor | None]:
    return x if fold in ("lp", "amax") else None, y if fold == "amax" else None


def backward(plan: Plan, grad: Tensor, x: Tensor | None, y: Tensor | None, noted: list[Any]) -> Tensor:
    problem = plan.problem
    grad = with_strides(grad, problem.output.strides)
    if x is not None:
        x, y = with_strides(x, problem.input.strides), y if y is None else with_strides(y, problem.output.strides)
    for stage in reversed(plan.stages):
        notes, source, grad = noted.pop(), grad, stage.new_input()
        if notes is not None and stage.new_notes:
            notes = with_strides(notes, stage.new_notes.strides)
        stage.backward((source, notes, x, y, grad))
    return grad


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> Any:
        y, indices, noted = forward(plan, x, ctx is not None)
        if ctx is not None:
            ctx.save_for_backward(*operands_to_save(plan.problem.whole.fold, x, y), *noted)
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
        return backward(plan, grad, x, y, noted), None


_apply = direct_apply(_Pool)
