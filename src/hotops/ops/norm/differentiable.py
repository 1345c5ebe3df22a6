"""Batch norm's backward in PyTorch's operators, for `create_graph` and whatever else must see through it."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.norm.call import RELUS
from hotops.ops.norm.plans import Plan
from hotops.ops.norm.problem import Problem


class Saved(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    """For its place in the graph alone: PyTorch does not save it, so it may have changed."""
    table: Tensor
    notes: Tensor | None


def gradients(
    plan: Plan, saved: Saved, grad: Tensor | None, other_grad: Tensor | None = None, notes_grad: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Of the input, weight, bias and residual, in float32. Autograd casts each to its tensor's dtype."""
    problem, (x, weight, bias, table, notes) = plan.problem, saved
    along = (1, -1, *[1] * (len(problem.shape) - 2))
    pixels = (0, *range(2, len(problem.shape)))
    mean, inverse_deviation, scale, shift, _ = table.view(5, *along)

    centred = torch.zeros_like(mean) if x is None else x.float() - mean
    z = notes.float() if notes is not None and problem.notes == "values" else None
    recomputes = bool(problem.activation) and problem.notes in ("", "taps")
    if recomputes and problem.activation in RELUS:
        z = centred.detach().double() * scale + shift  # the product is exact, as in the kernel's fma
    if problem.training:
        variance, rest = torch.var_mean(centred, pixels, correction=0, keepdim=True)
        centred, inverse_deviation = centred - rest, torch.rsqrt(variance + problem.eps)
    normalized = centred * inverse_deviation
    if problem.keeps_operands:
        scale = inverse_deviation if weight is None else inverse_deviation * weight.float().view(along)
    if recomputes and z is None:
        z = centred * scale + shift + (0 if bias is None else (bias - bias.detach()).view(along))

    terms = [] if notes_grad is None else [notes_grad.float()]
    if grad is not None:
        g = _unpooled(problem, grad.float() if other_grad is None else grad.float() + other_grad, notes)
        if notes is not None and problem.notes == "bits":
            g = _through_cut(problem, g, plan.matrix.unpacked(notes, problem))
        elif problem.activation:
            g = _through(problem, g, z)
        terms.append(g)
    g = sum(terms[1:], terms[0])

    bias_grad, weight_grad = g.sum(pixels, keepdim=True), (g * centred).sum(pixels, keepdim=True) * inverse_deviation
    x_grad = g - (bias_grad + normalized * weight_grad) / problem.values if problem.training else g
    x_grad = x_grad * scale
    if not problem.planar:
        x_grad = x_grad.movedim(1, -1).contiguous().movedim(-1, 1)
    return x_grad, weight_grad.view(-1), bias_grad.view(-1), g


def _through_cut(problem: Problem, g: Tensor, cut: Tensor) -> Tensor:
    return torch.where(cut, g * problem.slope if problem.activation == "leaky_relu" else 0.0, g)


def _through(problem: Problem, g: Tensor, z: Tensor | None) -> Tensor:
    assert z is not None
    match problem.activation:
        case "relu":
            return _through_cut(problem, g, z <= 0)
        case "relu6":
            return _through_cut(problem, g, (z <= 0) | (z >= 6))
        case "leaky_relu":
            return _through_cut(problem, g, ~(z > 0))
        case "silu":
            return g * z.sigmoid() * (1 + z * (1 - z.sigmoid()))
        case "hardswish":
            return torch.where(z <= -3, 0.0, torch.where(z < 3, g * (z / 3 + 0.5), g))
    return torch.ops.aten.gelu_backward(g, z, approximate="none" if problem.activation == "gelu" else "tanh")


def _unpooled(problem: Problem, grad: Tensor, winners: Tensor | None) -> Tensor:
    """Each tap's share of the gradient, spread out by the strides and moved to its place."""
    if not (pooling := problem.pooling):
        return grad
    (down, across), (top, left), (height, width) = pooling.strides, pooling.padding, problem.shape[2:]
    total = torch.zeros((), device=grad.device)
    for tap in range(taps := math.prod(pooling.taps)):
        share = grad / taps if winners is None else grad.where(winners == tap, 0.0)
        spread = F.pad(share[:, :, :, None, :, None], (0, across - 1, 0, 0, 0, down - 1))
        spread = spread.reshape(*share.shape[:2], share.shape[2] * down, share.shape[3] * across)
        i, j = tap // pooling.taps[1] - top, tap % pooling.taps[1] - left
        total = total + F.pad(spread, (j, width - j - spread.shape[3], i, height - i - spread.shape[2]))
    return total
