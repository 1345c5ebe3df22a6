"""Batch norm's kernel candidates on real tensors: what they allocate and save, and the layouts that they need."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.activations import RELUS, through, through_cut
from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.codegen.copies import relaid
from hotops.ops.norm.geometry import addresses
from hotops.ops.norm.plan import Problem
from hotops.ops.norm.schedules import NOTHING_KNOWN, Schedule
from hotops.runtime.layouts import lies_as, with_strides

State = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""The weight, the bias, the running mean and variance, and the batch counter."""


class Norm(Implementation):
    """Where it saves the activation's input, that is a third output, so that a second derivative can pass through."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.problem, self.differentiable = schedule, schedule.problem, schedule.problem.differentiable
        self._has_third_output = schedule.problem.aux == "values"

    def __call__(self, *args: Any) -> Any:
        x, running_mean, running_var, weight, bias, _, momentum, _, _, residual, batches, fork = args[:12]
        outputs = self.apply(x, weight, bias, residual, extras=(running_mean, running_var, batches, momentum, fork))
        if self._has_third_output:
            return outputs[:2] if fork else outputs[0]
        return outputs

    def forward(self, *args: Any) -> tuple[Any, ...]:
        x, weight, bias, residual, running_mean, running_var, batches, momentum, fork = args
        state = weight, bias, running_mean, running_var, batches
        y, stats, aux = self.launch_forward((x,), residual, state, momentum)
        saved = (x, weight, stats, aux) if self.problem.keeps_operands else (None, None, stats, aux)
        if self._has_third_output:
            return (y, y.detach() if fork else None, aux), saved, bias
        return (y, y.detach()) if fork else y, saved, bias

    def backward(
        self, saved: Tensors, needs: Needs, grad: Any, other_grad: Any = None, aux_grad: Any = None
    ) -> Tensors:
        if aux_grad is not None:
            return self.reference_backward(saved, needs, grad, other_grad, aux_grad)
        # Only the first may have a pitch.
        if grad is None or (other_grad is not None and grad.stride() == self.problem.strides):
            grad, other_grad = other_grad, grad
        x, _, stats, aux, _ = saved
        return self.launch_backward(needs, (x,), stats, aux, grad, other_grad)

    def reference_backward(
        self, saved: Tensors, needs: Needs, grad: Any, other_grad: Any = None, aux_grad: Any = None
    ) -> Tensors:
        if grad is None:
            grad, other_grad = other_grad, None
        grads = _gradients_in_pytorch(self.schedule, saved, grad, other_grad, aux_grad)
        return [each if needed else None for each, needed in zip(grads, needs, strict=True)]

    def launch_forward(
        self, pieces: Sequence[Tensor], residual: Tensor | None, state: State, momentum: float | None,
        known: range = NOTHING_KNOWN, earlier: Tensor | None = None,
    ) -> tuple[Tensor, Any, Any]:  # fmt: skip
        """The output, `stats` and `aux`. The pieces at `known` have their statistics in `earlier`."""
        schedule, problem = self.schedule, self.problem
        if problem.widths:
            pieces = _dense(schedule, pieces)
            x, step = pieces[0], schedule.forward_knowing(known)
        else:
            x, pieces, step = with_strides(pieces[0], problem.strides), (), schedule.forward
        if residual is not None:
            residual = with_strides(residual, problem.strides)
        y = schedule.new_output()
        stats = schedule.new_stats() if problem.training or problem.differentiable else None
        aux = schedule.new_aux() if schedule.new_aux else None
        step((x, residual, *state, stats, y, aux), float(momentum or 0), pieces, earlier)
        if state[4] is not None:
            torch.autograd.graph.increment_version(state[4])
        return y, stats, aux

    def launch_backward(
        self, needs: Needs, pieces: Sequence[Any], stats: Tensor, aux: Tensor | None,
        grad: Tensor, other_grad: Tensor | None = None, carried: Tensor | None = None,
    ) -> tuple[Any, ...]:  # fmt: skip
        """The gradients that it `needs`, of the input, weight, bias and residual. The last may be `grad` itself."""
        schedule, problem, x, places, carried_pitch = self.schedule, self.problem, pieces[0], None, 0
        if problem.widths:
            pieces = _dense(schedule, pieces)
            x, places = pieces[0], addresses(pieces)
        elif x is not None:
            x = with_strides(x, problem.strides)
        if other_grad is not None:
            other_grad = relaid(other_grad, problem.strides)
        if aux is not None:
            aux = with_strides(aux, schedule.new_aux.strides)  # type: ignore[union-attr]
        if carried is not None:
            carried, carried_pitch = _pitched(schedule, carried, problem.strides)
        grad, pitch = _pitched(schedule, grad, schedule.new_output.strides)

        needs_input, needs_weight, needs_bias, needs_residual = needs
        x_grad = schedule.new_input() if needs_input else None
        weight_grad = schedule.new_vector() if needs_weight else None
        bias_grad = schedule.new_vector() if needs_bias else None
        computed = schedule.new_output() if needs_residual and (problem.activation or other_grad is not None) else None
        step = schedule.backward(needs, other_grad is not None, carried is not None)
        tensors = x, grad, other_grad, aux, stats, carried, x_grad, weight_grad, bias_grad, computed
        step(tensors, pitch, carried_pitch, places)
        return x_grad, weight_grad, bias_grad, grad if needs_residual and computed is None else computed


class Link:
    """What one norm of a chain passes to the next, which reads the same pieces from its own `start` on, and others.

    `stats` has their statistics. `proxy` stands for their concatenation in autograd, and has no memory.
    Autograd would add a gradient for every pair of a piece and a reader. Instead, the pieces' gradient comes back
    through the proxies as one tensor, to which each norm's kernel adds its share. A norm that does not `carry` gives
    the pieces its own.
    """

    __slots__ = ("carry", "count", "earlier", "proxy", "start", "stats")

    def __init__(self, earlier: "Link | None" = None, start: int = 0, carry: bool = False) -> None:
        self.earlier, self.start, self.carry = earlier, start, carry
        self.count = 0
        self.stats: Tensor | None = None
        self.proxy: Tensor | None = None

    def follow(self, problem: Problem, pieces: Sequence[Tensor]) -> tuple[range, Tensor | None, Sequence[Tensor]]:
        """Which pieces' statistics are known, those statistics, and what stands for the pieces in autograd."""
        earlier, self.earlier, self.count = self.earlier or _UNLINKED, None, len(pieces)
        shared = range(self.start, self.start + earlier.count)
        if self.carry and earlier.proxy is not None:
            pieces = [*pieces[: shared.start], earlier.proxy, *pieces[shared.stop :]]
        # A cumulative average is counted by the launch that reduces, so that needs something left to reduce.
        if earlier.stats is None or not problem.training or (problem.cumulative and len(shared) == self.count):
            return NOTHING_KNOWN, None, pieces
        return shared, earlier.stats, pieces


_UNLINKED = Link()


class Chained(Norm):
    """Its inputs are the weight, the bias and the pieces, or a gradient proxy in place of some of those."""

    def __call__(self, pieces: Sequence[Tensor], _pooling: object, *args: Any) -> Tensor:
        """A `Link` may follow the operator's arguments. It fills that."""
        running_mean, running_var, weight, bias, _, momentum, _, _, _, batches = args[:10]
        link = args[-1] if isinstance(args[-1], Link) else Link()
        known, earlier, inputs = link.follow(self.problem, pieces)
        rest = pieces, link, known, earlier, running_mean, running_var, batches, momentum
        y, link.proxy = self.apply(weight, bias, *inputs, extras=(rest,))
        return y

    def forward(self, weight: Tensor | None, bias: Tensor | None, *args: Any) -> tuple[Any, ...]:
        *inputs, (pieces, link, known, earlier, running_mean, running_var, batches, momentum) = args
        problem, state = self.problem, (weight, bias, running_mean, running_var, batches)
        y, stats, aux = self.launch_forward(pieces, None, state, momentum, known, earlier)
        link.stats = stats if problem.training else None
        if not self.differentiable:
            return (y, None), ()
        proxy = self.schedule.new_proxy() if any(each.requires_grad for each in inputs) else None
        saved = *pieces, weight if problem.keeps_operands else None, stats, aux
        return (y, proxy), saved, bias, [each.shape[1] for each in inputs]

    def backward(self, saved: Tensors, needs: Needs, grad: Any, carried: Any) -> Tensors:  # type: ignore[override]
        *pieces, _, stats, aux, _, widths = saved
        x_grad, weight_grad, bias_grad = carried, None, None
        if grad is not None:
            wanted = True in needs[2:], *needs[:2], False
            x_grad, weight_grad, bias_grad, _ = self.launch_backward(wanted, pieces, stats, aux, grad, None, carried)
        return weight_grad, bias_grad, *split(x_grad, widths, needs[2:])

    def reference_backward(  # type: ignore[override]
        self, saved: Tensors, needs: Needs, grad: Any, carried: Any
    ) -> Tensors:
        if grad is None:
            return self.backward(saved, needs, grad, carried)
        x_grad, weight_grad, bias_grad, _ = _gradients_in_pytorch(
            self.schedule, (torch.cat([*saved[:-5]], 1), *saved[-5:-1]), grad
        )
        parts = split(x_grad if carried is None else x_grad + carried, saved[-1], needs[2:])
        return weight_grad if needs[0] else None, bias_grad if needs[1] else None, *parts


def split(x_grad: Tensor | None, widths: Sequence[int], needs: Sequence[bool]) -> list[Tensor | None]:
    """Splits a concatenation's gradient among its inputs."""
    parts, start = [], 0
    for width, needed in zip(widths, needs, strict=True):
        parts.append(x_grad.narrow(1, start, width) if needed and x_grad is not None else None)
        start += width
    return parts


def _dense(schedule: Schedule, pieces: Sequence[Tensor]) -> list[Tensor]:
    """The kernels take every piece to start on a 16-byte boundary. Saved ones may come back in any layout."""
    return [
        piece
        if piece.stride() == strides and not piece.data_ptr() & 15
        else piece.new_empty_strided(piece.shape, strides).copy_(piece)
        for piece, strides in zip(pieces, schedule.piece_strides, strict=True)
    ]


def _pitched(schedule: Schedule, grad: Tensor, strides: tuple[int, ...]) -> tuple[Tensor, int]:
    """A gradient that the kernels can read, and its pitch. Some of the channels of a wider one need no copy."""
    matrix, given = schedule.matrix, grad.stride()
    if given == strides:
        return grad, matrix.pitch
    if schedule.problem.contiguous:
        pitch = given[0]
        sliced, has_rows = (pitch, *strides[1:]), matrix.pitch == strides[0] and not matrix.ragged
    else:
        pitch, channels = given[-1 if len(given) > 2 else 0], matrix.channels
        sliced = tuple(1 if axis == 1 else stride // channels * pitch for axis, stride in enumerate(strides))
        has_rows = matrix.view == "pixels"
    if has_rows and pitch % matrix.vector == 0 and pitch < 2**31 and lies_as(grad, sliced):
        return grad, pitch
    return relaid(grad, strides), matrix.pitch


def _gradients_in_pytorch(
    schedule: Schedule,
    saved: Tensors,
    grad: Tensor | None,
    other_grad: Tensor | None = None,
    aux_grad: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of the input, weight, bias and residual, in float32. Autograd casts each to its tensor's dtype.

    The bias is there for its place in the graph alone: PyTorch does not save it, so it may have changed.
    """
    problem, (x, weight, stats, aux, bias) = schedule.problem, saved
    along = (1, -1, *[1] * (len(problem.shape) - 2))
    pixels = (0, *range(2, len(problem.shape)))
    mean, inverse_deviation, scale, shift, _ = stats.view(5, *along)

    centred = torch.zeros_like(mean) if x is None else x.float() - mean
    z = aux.float() if aux is not None and problem.aux == "values" else None
    recomputes = bool(problem.activation) and problem.aux in ("", "taps")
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

    terms = [] if aux_grad is None else [aux_grad.float()]
    if grad is not None:
        g = _unpooled(problem, grad.float() if other_grad is None else grad.float() + other_grad, aux)
        if aux is not None and problem.aux == "bits":
            g = through_cut(g, schedule.matrix.unpacked(aux, problem), problem.activation, problem.slope)
        elif problem.activation:
            assert z is not None
            g = through(g, z, problem.activation, problem.slope)
        terms.append(g)
    g = sum(terms[1:], terms[0])

    bias_grad, weight_grad = g.sum(pixels, keepdim=True), (g * centred).sum(pixels, keepdim=True) * inverse_deviation
    x_grad = g - (bias_grad + normalized * weight_grad) / problem.values if problem.training else g
    x_grad = x_grad * scale
    if not problem.contiguous:
        x_grad = x_grad.movedim(1, -1).contiguous().movedim(-1, 1)
    return x_grad, weight_grad.view(-1), bias_grad.view(-1), g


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
