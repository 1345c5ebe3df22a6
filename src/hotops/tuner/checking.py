"""Whether a candidate is right: its outputs, gradients and side effects, against float64 on the same device."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotops.runtime import memory
from hotops.tuner import scratch
from hotops.tuner.arguments import Arguments, Candidate, differentiable, flatten, map_tensors, tensors
from hotops.tuner.limits import Bound, Deadline
from hotops.tuner.log import one_line, raised

Results = dict[str, Tensor]
Errors = dict[str, list[float]]
"""For each result, the relative error in the 2-norm and in the largest element."""

ULPS = 4
"""An error of this many units in the last place passes, however exact PyTorch happens to be."""
ROUNDING = 0.1
"""No rounding explains a relative error above this."""
NOISE = 1e3
"""A gradient this far from float64's is rounding noise about a true zero, as for a bias before a norm."""
CHUNK = 1 << 24
_LONG_SUM = 32 * torch.finfo(torch.float32).eps
"""What the order of a long sum in fp32 can do to one element."""


class CannotCheck(Exception):
    """The reference failed, which says nothing about the candidate."""


def tolerance(pytorch_error: float, dtype: torch.dtype) -> float:
    """The relative error allowed where PyTorch's own, in the same dtype, is `pytorch_error`."""
    return max(2 * pytorch_error, ULPS * torch.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def evaluate(run: Candidate, args: Arguments, grads: Sequence[Tensor], create_graph: bool = False) -> Results:
    """All that a call yields: outputs, gradients, and the arguments as it leaves them.

    `grads` has a gradient for each output that takes one.
    """
    return _finish(run(*args), args, grads, create_graph)


@dataclass(frozen=True)
class Checker:
    """For hotops' operators."""

    exact: Candidate
    """The truth, which is called on float64 arguments."""
    baseline: Candidate
    """PyTorch's call, on the candidates' own arguments. They may have twice its error, unless it is simply wrong."""
    sandbox: Callable[[], AbstractContextManager[object]] = nullcontext
    """Every forward runs inside one, and so sees the same random state."""
    chunk: int = CHUNK
    axis: int | None = 1
    """One along which the operator treats elements independently, so that float64 can take a few at a time."""
    unit: int = 1
    """How many along that axis belong together."""
    ill_conditioned: Candidate | None = None
    """Given float64 arguments, it marks the outputs at which rounding may choose between two right gradients."""

    def fault(
        self,
        run: Candidate,
        args: Arguments,
        grads: Sequence[Tensor],
        deadline: Deadline | None = None,
        bound: Bound | None = None,
    ) -> str | None:
        """What is wrong with `run`, or None. Leaves `args` as they are."""
        deadline = deadline or Deadline()
        try:
            return self._fault(run, args, grads, deadline, bound)
        except _CandidateRaised as failure:
            return str(failure)
        except Exception as error:
            raise CannotCheck(one_line(error)) from error

    def errors(
        self, args: Arguments, grads: Sequence[Tensor], contenders: Sequence[Results], deadline: Deadline
    ) -> list[Errors]:
        """Each contender's, against float64."""
        gaps = _Distances(len(contenders))
        for part in self._parts(args, deadline):
            wide = map_tensors(lambda tensor: widened(part(tensor)), (args, grads))  # noqa: B023
            for name, exact in _finish(self._forward(self.exact, wide[0]), *wide).items():
                gaps.add(name, exact, [part(results[name]) for results in contenders])
        return gaps.relative()

    def _fault(
        self, run: Candidate, args: Arguments, grads: Sequence[Tensor], deadline: Deadline, bound: Bound | None
    ) -> str | None:
        our_args, their_args = (map_tensors(scratch.copy, args) for _ in range(2))
        deadline.require()
        ours = _blaming_the_candidate(self._forward, run, our_args)
        deadline.require()
        theirs = self._forward(self.baseline, their_args)
        if difference := difference_in_form(ours, theirs) or self._aliasing(run, our_args, ours, their_args, theirs):
            return difference
        grads = self._masked_at_kinks(args, grads, ours, theirs, deadline)
        deadline.require()
        ours, theirs = _blaming_the_candidate(_finish, ours, our_args, grads), _finish(theirs, their_args, grads)

        for name, error, allowed in self._errors_and_limits(args, grads, ours, theirs, deadline):
            if not error <= allowed:
                return f"is wrong: {name} has a relative error of {error:.2g}, where {allowed:.2g} is allowed"
        if bound:
            absolute, relative = bound
            for name, result in theirs.items():
                if not widened(ours[name]).allclose(widened(result), relative, absolute, equal_nan=True):
                    return f"is wrong: {name} is beyond PYTORCH_TUNABLEOP_NUMERICAL_CHECK"
        return None

    def _aliasing(self, run: Candidate, args: Arguments, ours: Any, their_args: Arguments, theirs: Any) -> str | None:
        """hotops' own operators always return new tensors."""
        return None

    def _errors_and_limits(
        self, args: Arguments, grads: Sequence[Tensor], ours: Results, theirs: Results, deadline: Deadline
    ) -> Iterator[tuple[str, float, float]]:
        """Each error of ours, with what is allowed."""
        our_errors, their_errors = self.errors(args, grads, [ours, theirs], deadline)
        for name, (overall, worst) in our_errors.items():
            allowed = [tolerance(usual if usual <= ROUNDING else 0.0, ours[name].dtype) for usual in their_errors[name]]
            yield name, overall, allowed[0]
            yield f"an element of {name}", worst, max(allowed[1], _LONG_SUM) if allowed[1] else 0.0

    def _masked_at_kinks(
        self, args: Arguments, grads: Sequence[Tensor], ours: Any, theirs: Any, deadline: Deadline
    ) -> Sequence[Tensor]:
        """Rounding decides on which side of ReLU's kink a value near zero falls, and either gradient is right."""
        grads = [grad.clone() for grad in grads]
        for part in self._parts(args, deadline) if grads else ():
            exact = tensors(self._forward(self.exact, map_tensors(lambda t: widened(part(t)), args)))  # noqa: B023
            marked = self.ill_conditioned and self.ill_conditioned(*map_tensors(lambda t: widened(part(t)), args))  # noqa: B023
            for grad, (i, our_output) in zip(grads, differentiable(ours).items(), strict=True):
                zeros = exact[i] == 0
                differs = (zeros != (part(our_output) == 0)) | (zeros != (part(tensors(theirs)[i]) == 0))
                part(grad).masked_fill_(differs if marked is None else differs | marked, 0)
        return grads

    def _parts(self, args: Arguments, deadline: Deadline) -> Iterator[Callable[[Tensor], Tensor]]:
        """Functions that cut any argument, output or gradient down to the same stretch of the axis."""
        if self.axis is None:
            yield Tensor.detach
            return
        given = list(tensors(args).values())
        size = given[0].shape[self.axis]
        width = max(1, self.chunk * size // sum(tensor.numel() for tensor in given) // self.unit) * self.unit
        for start in range(0, size, width):
            deadline.require()

            def part(tensor: Tensor, start: int = start, axis: int = self.axis) -> Tensor:
                axis, length = min(axis, tensor.dim() - 1), min(width, size - start)
                return tensor.detach().narrow(axis, start, length) if tensor.dim() else tensor.detach()

            yield part

    def _forward(self, run: Candidate, args: Arguments) -> Any:
        with self.sandbox():
            return run(*args)


def _finish(outputs: Any, args: Arguments, grads: Sequence[Tensor], create_graph: bool = False) -> Results:
    results = {f"output {i}": output for i, output in tensors(outputs).items()}
    if grads:
        roots, wanted = list(differentiable(outputs).values()), differentiable(args)
        found = torch.autograd.grad(roots, [*wanted.values()], grads, create_graph=create_graph, materialize_grads=True)
        results |= {f"gradient {i}": grad for i, grad in zip(wanted, found, strict=True)}
    return results | {f"argument {i}": arg for i, arg in tensors(args).items()}


class _CandidateRaised(Exception):
    pass


def _blaming_the_candidate(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        if memory.ran_out(error):  # the check itself holds most of it
            raise
        raise _CandidateRaised(raised(error)) from error


class UserChecker(Checker):
    """For a user's operator, whose first candidate is right by definition.

    It may not take float64, or mean something else there. Then candidates are held to its own results.
    """

    def _aliasing(self, run: Candidate, args: Arguments, ours: Any, their_args: Arguments, theirs: Any) -> str | None:
        if sharing(args, ours) != sharing(their_args, theirs):
            return "is wrong: its outputs do not share memory with the arguments, or each other, as the reference's do"

        def reuses_memory(run: Candidate, args: Arguments, outputs: Any) -> bool:
            again = self._forward(run, map_tensors(scratch.copy, args))
            return len(set(sharing(outputs, again))) < len(set(sharing(outputs))) + len(set(sharing(again)))

        if reuses_memory(run, args, ours) and not reuses_memory(self.baseline, their_args, theirs):
            return "is wrong: each call overwrites the output of the one before"
        return None

    def _errors_and_limits(
        self, args: Arguments, grads: Sequence[Tensor], ours: Results, theirs: Results, deadline: Deadline
    ) -> Iterator[tuple[str, float, float]]:
        try:
            errors = self.errors(args, grads, [ours, theirs], deadline)
        except Exception as failure:
            memory.unpinned(failure)  # the comparison needs the room
            judged = list(self._held_to(ours, theirs, {}, {}))
            # This test is the stricter one, so with more memory the candidate might have passed.
            if memory.ran_out(failure) and not all(error <= allowed for _, error, allowed in judged):
                raise
            return iter(judged)
        return self._held_to(ours, theirs, *errors)

    def _held_to(
        self, ours: Results, theirs: Results, our_errors: Errors, their_errors: Errors
    ) -> Iterator[tuple[str, float, float]]:
        """The errors are against float64. Where there are none, the first candidate's results take its place."""
        agrees = all(max(errors) <= ROUNDING for name, errors in their_errors.items() if name.startswith("output"))
        for name, result in theirs.items():
            # Narrow results are summed in fp32 and rounded once. In wider ones the order of the sums shows.
            dtype, usual = result.dtype, their_errors.get(name)
            eps = torch.finfo(dtype).eps if is_inexact(dtype) else 0.0
            floor = eps * (1 if dtype.itemsize <= 2 else 32)
            if usual and agrees and name.startswith("gradient") and NOISE < min(usual) <= max(usual) < math.inf:
                yield from ((name, error, 8 * own) for error, own in zip(our_errors[name], usual, strict=True))
                continue
            if usual and floor and max(usual) <= ROUNDING and dtype not in (torch.float64, torch.complex128):
                pairs = zip(our_errors[name], usual, strict=True)
                yield from ((name, error, max(2 * own, floor)) for error, own in pairs)
            else:
                gaps = _Distances(1)
                gaps.add(name, result, [ours[name]])
                yield from ((name, error, ULPS * floor) for error in gaps.relative()[0][name])
            if floor and result.numel() and name.startswith("output"):
                yield f"a typical element of {name}", typical_error(ours[name], result), max(eps**0.5, ROUNDING / 4)

    def _masked_at_kinks(
        self, args: Arguments, grads: Sequence[Tensor], ours: Any, theirs: Any, deadline: Deadline
    ) -> Sequence[Tensor]:
        with suppress(Exception):
            return super()._masked_at_kinks(args, grads, ours, theirs, deadline)
        pairs = zip(differentiable(ours).values(), differentiable(theirs).values(), strict=True)
        return [grad.masked_fill((a == 0) != (b == 0), 0) for grad, (a, b) in zip(grads, pairs, strict=False)]

    def _parts(self, args: Arguments, deadline: Deadline) -> Iterator[Callable[[Tensor], Tensor]]:
        deadline.require()
        yield Tensor.detach


def widened(tensor: Tensor) -> Tensor:
    """A contiguous copy, in float64 if it holds floats. PyTorch's channels-last GPU kernels have bugs."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def difference_in_form(ours: Any, theirs: Any) -> str | None:
    """What a caller would notice before looking at a tensor's values."""

    def form(value: Any) -> dict[str, Any]:
        if not isinstance(value, Tensor):
            return {"value": value}
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(value.shape, value.stride(), strict=True))
        found = {"shape": tuple(value.shape), "dtype": value.dtype, "device": value.device}
        return found | {"strides": strides if value.numel() else (), "requires_grad": value.requires_grad}

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            return [(name, outline(item)) for name, item in value.items()]
        return list(map(outline, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)

    if outline(ours) != outline(theirs):
        return "is wrong: its outputs differ in number or kind from the reference's"
    for i, (our_form, their_form) in enumerate(
        zip(*(map(form, flatten(each)) for each in (ours, theirs)), strict=True)
    ):
        for aspect, expected in their_form.items():
            if not _is_same(our_form[aspect], expected):
                return f"is wrong: output {i} has {aspect} {our_form[aspect]}, not {expected}"[:200]
    return None


def sharing(*values: Any) -> list[int]:
    """For each tensor, the position of the first that it shares memory with."""
    found = [tensor.untyped_storage().data_ptr() if tensor.numel() else None for tensor in tensors(values).values()]
    return list(map(found.index, found))


def typical_error(found: Tensor, truth: Tensor) -> float:
    """The mean of the elements' own relative errors, each at most 1. In a norm, huge elements hide the rest."""
    truth = widened(truth.detach())
    return float((_gap(found.detach(), truth) / truth.abs().nan_to_num(1, 1)).nan_to_num_(0).clamp_(max=1).mean())


def _is_same(found: Any, expected: Any) -> bool:
    if type(found) is type(expected) is float:  # most likely a float32 tensor's item
        return math.isclose(found, expected, rel_tol=1e-5) or (math.isnan(found) and math.isnan(expected))
    return bool(found == expected)


class _Distances:
    """The distances of several contenders from the truth, gathered part by part."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._norms: dict[str, list[Tensor]] = {}

    def add(self, name: str, truth: Tensor, contenders: Sequence[Tensor]) -> None:
        truth = widened(truth.detach())
        rows = [
            (truth if is_inexact(truth.dtype) else truth.double()).abs().nan_to_num_(0, 0),
            *(_gap(each.detach(), truth) for each in contenders),
        ]
        norms = [torch.stack([row.norm(), row.max() if row.numel() else row.norm()]) for row in rows]
        self._norms.setdefault(name, []).append(torch.stack(norms))

    def relative(self) -> list[Errors]:
        found: list[Errors] = [{} for _ in range(self._count)]
        for name, parts in self._norms.items():
            squares, largest = torch.stack(parts).unbind(-1)
            size, *gaps = torch.stack([squares.norm(dim=0), largest.amax(0)], dim=1)
            for errors, gap in zip(found, gaps, strict=True):
                errors[name] = (gap / size.clamp_min(1e-300)).tolist()
        return found


def _gap(found: Tensor, truth: Tensor) -> Tensor:
    """NaN and infinity are right where the truth has them or overflows to them, and infinitely wrong elsewhere."""
    if not is_inexact(truth.dtype):
        return (found != truth).double()
    overflowed = truth.to(found.dtype) if found.dtype is torch.float16 else truth
    found = widened(found)
    agree = (found.isinf() & (found == overflowed)) | (found == truth) | (found.isnan() & truth.isnan())
    return (found - truth).abs().masked_fill_(agree, 0).nan_to_num_(torch.inf, torch.inf)
