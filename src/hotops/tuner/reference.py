"""Whether a candidate is right: its outputs, gradients and side effects, against float64 on the same device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotops.runtime import memory
from hotops.tuner import scratch
from hotops.tuner.arguments import Arguments, Candidate, differentiable, map_tensors, tensors
from hotops.tuner.comparison import Errors, Gaps, difference_in_form, is_inexact, widened
from hotops.tuner.limits import Deadline
from hotops.tuner.log import one_line, raised

Results = dict[str, Tensor]

ULPS = 4
"""An error of this many units in the last place passes, however exact PyTorch happens to be."""
ROUNDING = 0.1
"""No rounding explains a relative error above this."""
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
class Reference:
    """For hotops' operators."""

    exact: Candidate
    """It is given float64."""
    baseline: Candidate
    """It is given what candidates are. They may have twice its error, but it has no exemption itself."""
    sandbox: Callable[[], AbstractContextManager[object]] = nullcontext
    """Every forward runs inside one, and so sees the same random state."""
    chunk: int = CHUNK
    axis: int | None = 1
    """One along which the operator treats elements independently, so that float64 can take a few at a time."""
    unsure: Candidate | None = None
    """Given float64 arguments, it marks the outputs at which rounding may choose between two right gradients."""

    def fault(
        self,
        run: Candidate,
        args: Arguments,
        grads: Sequence[Tensor],
        deadline: Deadline | None = None,
        bound: tuple[float, float] | None = None,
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
        gaps = Gaps(len(contenders))
        for part in self._parts(args, deadline):
            wide = map_tensors(lambda tensor: widened(part(tensor)), (args, grads))  # noqa: B023
            for name, exact in _finish(self._forward(self.exact, wide[0]), *wide).items():
                gaps.add(name, exact, [part(results[name]) for results in contenders])
        return gaps.relative()

    def _fault(
        self,
        run: Candidate,
        args: Arguments,
        grads: Sequence[Tensor],
        deadline: Deadline,
        bound: tuple[float, float] | None,
    ) -> str | None:
        our_args, their_args = (map_tensors(scratch.copy, args) for _ in range(2))
        deadline.require()
        ours = _blaming_the_candidate(self._forward, run, our_args)
        deadline.require()
        theirs = self._forward(self.baseline, their_args)
        if difference := difference_in_form(ours, theirs) or self._aliasing(run, our_args, ours, their_args, theirs):
            return difference
        grads = self._clear_of_kinks(args, grads, ours, theirs, deadline)
        deadline.require()
        ours, theirs = _blaming_the_candidate(_finish, ours, our_args, grads), _finish(theirs, their_args, grads)

        for name, error, allowed in self._judged(args, grads, ours, theirs, deadline):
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

    def _judged(
        self, args: Arguments, grads: Sequence[Tensor], ours: Results, theirs: Results, deadline: Deadline
    ) -> Iterator[tuple[str, float, float]]:
        """Each error of ours, with what is allowed."""
        our_errors, their_errors = self.errors(args, grads, [ours, theirs], deadline)
        for name, (overall, worst) in our_errors.items():
            allowed = [tolerance(usual if usual <= ROUNDING else 0.0, ours[name].dtype) for usual in their_errors[name]]
            yield name, overall, allowed[0]
            yield f"an element of {name}", worst, max(allowed[1], _LONG_SUM) if allowed[1] else 0.0

    def _clear_of_kinks(
        self, args: Arguments, grads: Sequence[Tensor], ours: Any, theirs: Any, deadline: Deadline
    ) -> Sequence[Tensor]:
        """Rounding decides on which side of ReLU's kink a value near zero falls, and either gradient is right."""
        grads = [grad.clone() for grad in grads]
        for part in self._parts(args, deadline) if grads else ():
            exact = tensors(self._forward(self.exact, map_tensors(lambda t: widened(part(t)), args)))  # noqa: B023
            doubted = self.unsure and self.unsure(*map_tensors(lambda t: widened(part(t)), args))  # noqa: B023
            for grad, (i, our_output) in zip(grads, differentiable(ours).items(), strict=True):
                zeros = exact[i] == 0
                unsure = (zeros != (part(our_output) == 0)) | (zeros != (part(tensors(theirs)[i]) == 0))
                part(grad).masked_fill_(unsure if doubted is None else unsure | doubted, 0)
        return grads

    def _parts(self, args: Arguments, deadline: Deadline) -> Iterator[Callable[[Tensor], Tensor]]:
        """Functions that cut any argument, output or gradient down to the same stretch of the axis."""
        if self.axis is None:
            yield Tensor.detach
            return
        given = list(tensors(args).values())
        size = given[0].shape[self.axis]
        width = max(1, self.chunk * size // sum(tensor.numel() for tensor in given))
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
