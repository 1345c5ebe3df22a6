"""A plan's two passes on real tensors: what they allocate, and the layouts that the kernels need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm.geometry import addresses
from hotops.ops.norm.plans import NOTHING_KNOWN, Plan
from hotops.runtime.layouts import lies_as, with_strides

State = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""The weight, the bias, the running mean and variance, and the batch counter."""


def forward(
    plan: Plan, pieces: Sequence[Tensor], residual: Tensor | None, state: State, momentum: float | None,
    known: range = NOTHING_KNOWN, earlier: Tensor | None = None,
) -> tuple[Tensor, Any, Any]:  # fmt: skip
    """The output, the table and the notes. The statistics of the pieces at `known` are in the table `earlier`."""
    problem = plan.problem
    if problem.widths:
        pieces = _dense(plan, pieces)
        x, step = pieces[0], plan.forward_knowing(known)
    else:
        x, pieces, step = with_strides(pieces[0], problem.strides), (), plan.forward
    if residual is not None:
        residual = with_strides(residual, problem.strides)
    y = plan.new_output()
    table = plan.new_table() if problem.training or problem.differentiable else None
    notes = plan.new_notes() if plan.new_notes else None
    step((x, residual, *state, table, y, notes), float(momentum or 0), pieces, earlier)
    if state[4] is not None:
        torch.autograd.graph.increment_version(state[4])
    return y, table, notes


def backward(
    plan: Plan, needs: tuple[bool, ...], pieces: Sequence[Any], table: Tensor, notes: Tensor | None,
    grad: Tensor, other_grad: Tensor | None = None, carried: Tensor | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The gradients that it `needs`, of the input, weight, bias and residual. The last may be `grad` itself."""
    problem, x, places, carried_pitch = plan.problem, pieces[0], None, 0
    if problem.widths:
        pieces = _dense(plan, pieces)
        x, places = pieces[0], addresses(pieces)
    elif x is not None:
        x = with_strides(x, problem.strides)
    if other_grad is not None:
        other_grad = with_strides(other_grad, problem.strides)
    if notes is not None:
        notes = with_strides(notes, plan.new_notes.strides)  # type: ignore[union-attr]
    if carried is not None:
        carried, carried_pitch = _pitched(plan, carried, problem.strides)
    grad, pitch = _pitched(plan, grad, plan.new_output.strides)

    needs_input, needs_weight, needs_bias, needs_residual = needs
    x_grad = plan.new_input() if needs_input else None
    weight_grad = plan.new_vector() if needs_weight else None
    bias_grad = plan.new_vector() if needs_bias else None
    computed = plan.new_output() if needs_residual and (problem.activation or other_grad is not None) else None
    step = plan.backward(needs, other_grad is not None, carried is not None)
    tensors = x, grad, other_grad, notes, table, carried, x_grad, weight_grad, bias_grad, computed
    step(tensors, pitch, carried_pitch, places)
    return x_grad, weight_grad, bias_grad, grad if needs_residual and computed is None else computed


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
