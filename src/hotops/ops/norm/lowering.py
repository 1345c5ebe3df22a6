"""A training batch norm, with all that is fused into it, for compilers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.autograd import Needs, Tensors
from hotops.ops.core.library import Lowering
from hotops.ops.norm.candidates import Link, Norm, split
from hotops.ops.norm.geometry import Matrix
from hotops.ops.norm.plan import Problem
from hotops.ops.norm.reference import Call, Pooling
from hotops.ops.norm.schedules import schedules_for
from hotops.runtime.compilers import keeping_version
from hotops.runtime.layouts import Shape, exactly_dense, new_dense
from hotops.tuner.dispatch import MAX_CHOICES


def lower(problem: Problem, candidate: str, pieces: Sequence[Tensor], call: Call, link: Link) -> Any:
    _guard(problem, pieces, call)
    if isinstance(call.x.numel(), torch.SymInt):  # it was chosen for one size
        candidate = ""
    known, earlier, inputs = link.follow(problem, pieces)
    unsized = astuple(replace(problem, shape=(0, problem.channels), strides=()))
    lowered = _Lowered(candidate, unsized, (known.start, known.stop))
    rest = pieces, earlier, link
    y, twin, link.proxy = lowered.apply(*inputs, call.residual, call.weight, call.bias, None, extras=(rest,))
    assert link.stats is not None
    _track(call, link.stats)
    return (y, twin) if call.fork else y


@dataclass(frozen=True)
class _Lowered(Lowering, called="batch_norm"):
    """From the pieces, the residual, the weight, the bias and an earlier `stats` to the output, `stats` and any `aux`.

    Backward must read `aux` as forward wrote it, so the fields and the sizes decide the schedule, and not the tuner.
    """

    candidate: str
    unsized: tuple[Any, ...]
    """A `Problem`'s fields, with no size but the channels."""
    known: tuple[int, int]
    """The range of pieces that the earlier norm has read."""

    def problem(self, shape: Sequence[int], device: torch.device) -> Problem:
        """`shape` is the first piece's."""
        blank = Problem(*self.unsized)
        shape, pooling = (shape[0], blank.channels, *shape[2:]), blank.pooling and Pooling(*blank.pooling)
        return replace(blank, shape=shape, strides=blank.strides_of(shape), device=device, pooling=pooling)

    def compute(self, *inputs: Any) -> list[Tensor]:
        *pieces, residual, weight, bias, earlier = inputs
        norm, state = _norm(self.text, pieces[0].shape, pieces[0].device), (weight, bias, None, None, None)
        y, stats, aux = norm.launch_forward(pieces, residual, state, 0, range(*self.known), earlier)
        return [y, stats] if aux is None else [y, stats, aux]

    def meta(self, x: Tensor, *_: Any) -> list[Tensor]:
        problem = self.problem(x.shape, x.device)
        y = new_dense(x, problem.out_shape, problem.contiguous)
        results = [y, x.new_empty(5 * problem.channels, dtype=torch.float32)]
        if problem.aux == "bits":
            results.append(x.new_empty(_bit_bytes(problem), dtype=torch.uint8))
        elif problem.aux:
            dtype = torch.uint8 if problem.aux == "taps" else y.dtype
            results.append(x.new_empty_strided(y.shape, y.stride(), dtype=dtype))
        return results

    def saved(self, inputs: Tensors, results: list[Tensor]) -> Tensors:
        return *inputs[:-4], *(*results[1:], None)[:2]

    def forward(self, *args: Any) -> tuple[Any, ...]:
        """A gradient proxy may stand for the known pieces. It returns the output twice, and a proxy of its own."""
        *inputs, residual, weight, bias, _, (pieces, earlier, link) = args
        operands = *pieces, residual, weight, bias, earlier
        y, link.stats, *_ = results = self.results(*operands)
        shape = self.problem(pieces[0].shape, y.device).shape
        proxy = y.new_empty_strided(shape, [0] * len(shape)) if any(each.requires_grad for each in inputs) else None
        return (y, y.detach(), proxy), self.saved(operands, results), pieces[0].shape

    def backward(self, saved: Tensors, needs: Needs, grad: Any, other_grad: Any = None, carried: Any = None) -> Tensors:
        *needs_inputs, needs_residual, needs_weight, needs_bias, _ = needs
        *pieces, stats, _, shape = saved
        problem, widths = self.problem(shape, stats.device), [piece.shape[1] for piece in pieces]
        if len(needs_inputs) < len(pieces):
            widths[slice(*self.known)] = [sum(widths[slice(*self.known)])]
        given = [_in_kernel_layout(each, problem) for each in (grad, other_grad) if each is not None]
        if not given:
            return *split(carried, widths, needs_inputs), None, None, None, None
        # An operator may not return its argument, which the residual's gradient is if there is nothing to apply.
        computes = needs_residual and bool(problem.activation or len(given) == 2)
        wanted = True in needs_inputs, needs_weight, needs_bias, computes
        x_grad, weight_grad, bias_grad, computed = self.gradients(
            shape, saved[:-1], wanted, *[*given, None][:2], carried
        )
        residual_grad = given[0] if needs_residual and not computes else computed
        return *split(x_grad, widths, needs_inputs), residual_grad, weight_grad, bias_grad, None

    def compute_gradients(self, shape: Shape, saved: Tensors, needs: Needs, *grads: Any) -> list[Tensor]:
        *pieces, stats, aux = saved
        found = _norm(self.text, shape, stats.device).launch_backward(needs, pieces, stats, aux, *grads)
        return [each for each in found if each is not None]

    def meta_gradients(self, shape: Shape, saved: Tensors, needs: Needs, *grads: Any) -> list[Tensor]:
        x = saved[0]
        problem = self.problem(shape, x.device)
        image = functools.partial(x.new_empty_strided, problem.shape, problem.strides)
        vector = functools.partial(x.new_empty, problem.channels, dtype=problem.parameter_dtype)
        return [new() for new, needed in zip((image, vector, vector, image), needs, strict=True) if needed]


@functools.lru_cache(MAX_CHOICES)
def _norm(text: str, shape: Shape, device: torch.device) -> Norm:
    lowered = _Lowered.parse(text)
    problem = lowered.problem(shape, device)
    offered = {
        name: schedule
        for name, schedule in schedules_for(problem).items()
        if problem.aux != "bits" or schedule.matrix.bit_bytes == _bit_bytes(problem)
    }
    return Norm(offered.get(lowered.candidate) or next(iter(offered.values())))


def _guard(problem: Problem, pieces: Sequence[Tensor], call: Call) -> None:
    """What the problem's checks found for the sizes being traced must hold for all that the graph will serve."""
    for piece, width in zip(pieces, problem.widths or [problem.channels], strict=True):
        torch._check(piece.shape == (call.x.shape[0], width, *call.x.shape[2:]))
    for vector in (call.running_mean, call.running_var, call.weight, call.bias):
        torch._check(vector is None or vector.shape == (problem.channels,))
    torch._check(call.residual is None or call.residual.shape == call.x.shape)


def _track(call: Call, stats: Tensor) -> None:
    """Left to the compiler, so that the operator writes to no argument, and a checkpoint may run it again."""
    if call.batches is not None:
        call.batches.add_(1)
    if call.running_mean is not None and call.running_var is not None:
        mean, *_, variance = stats.view(5, -1)
        values, momentum = call.x.numel() // call.x.shape[1], call.momentum or 0
        for running, found in ((call.running_mean, mean), (call.running_var, variance * values / (values - 1))):
            with keeping_version(running):  # as PyTorch's norm does, whose backward may have saved it
                running.copy_((1 - momentum) * running.float() + momentum * found)


def _bit_bytes(problem: Problem) -> int:
    """The size of the natural matrix's bit mask. Working out its alignment would make the sizes static."""
    view = "planes" if problem.is_in_planes else "pixels"
    return Matrix(view, problem.values, problem.channels, problem.channels, run=1, vector=1).bit_bytes


def _in_kernel_layout(grad: Tensor, problem: Problem) -> Tensor:
    """A compiler fuses this copy into the gradient's producer. A slice of channels needs none."""
    is_slice = not problem.contiguous and grad.stride(1) == 1 and grad.stride(0) > math.prod(grad.shape[1:])
    return grad if is_slice else exactly_dense(grad, problem.contiguous)
