"""Whether a candidate of a user's operator is right. Nothing is known of what it computes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hotops.runtime import memory
from hotops.tuner import scratch
from hotops.tuner.arguments import Arguments, Candidate, differentiable, map_tensors
from hotops.tuner.comparison import Errors, Gaps, is_inexact, sharing, typical_error
from hotops.tuner.limits import Deadline
from hotops.tuner.reference import ROUNDING, ULPS, Reference, Results

NOISE = 1e3
"""A gradient this far from float64's is rounding noise about a true zero, as for a bias before a norm."""


class OwnReference(Reference):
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

    def _judged(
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
                gaps = Gaps(1)
                gaps.add(name, result, [ours[name]])
                yield from ((name, error, ULPS * floor) for error in gaps.relative()[0][name])
            if floor and result.numel() and name.startswith("output"):
                yield f"a typical element of {name}", typical_error(ours[name], result), max(eps**0.5, ROUNDING / 4)

    def _clear_of_kinks(
        self, args: Arguments, grads: Sequence[Tensor], ours: Any, theirs: Any, deadline: Deadline
    ) -> Sequence[Tensor]:
        with suppress(Exception):
            return super()._clear_of_kinks(args, grads, ours, theirs, deadline)
        pairs = zip(differentiable(ours).values(), differentiable(theirs).values(), strict=True)
        return [grad.masked_fill((a == 0) != (b == 0), 0) for grad, (a, b) in zip(grads, pairs, strict=False)]

    def _parts(self, args: Arguments, deadline: Deadline) -> Iterator[Callable[[Tensor], Tensor]]:
        deadline.require()
        yield Tensor.detach
