"""What a family of kernels declares. Dispatch, tuning, the fallback and the rewriter's view of it follow from that.

An `Op` is an `Operator` (reference, problem, candidates, saving) that is called through a `Dispatcher`. Its kernel
candidates are each an `autograd.Implementation`. To be seen by a compiler, it is also a `library.Lowerable`.
"""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress
from typing import Any, TypeVar, get_args, get_type_hints

import torch
from torch import Tensor

from hotops.runtime.layouts import fingerprints
from hotops.runtime.lazy import cached_property
from hotops.runtime.modes import any_autocast, autocast_dtype, is_deterministic
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.dispatch import Choice, Dispatcher, Parts
from hotops.tuner.operator import PYTORCH, NoKernel
from hotops.tuner.task import is_kernel

P = TypeVar("P")
T = TypeVar("T", bound="Op[Any]")

APART = "apart"
"""The choice that runs a fusion's steps one by one, each with its own operator."""

BY_NAME: "weakref.WeakValueDictionary[str, Op[Any]]" = weakref.WeakValueDictionary()
"""A compiler's graphs can only hold an operator's name."""


class Op(Dispatcher[P]):
    """It returns new tensors, or its argument `out`, and has no effect but those that it declares."""

    mutates: tuple[str, ...] = ()
    """The fields of `Args` that it may write."""
    communicates = False
    """Whether a call takes part in a collective with other ranks."""
    keeps_layout = False
    """Whether a channels-last input gives the same values as a contiguous one, in a channels-last output."""
    takes_images = True
    """Whether its tensors lie as the model's images do, so that `explain` may time it channels-last."""

    def __init__(self) -> None:
        super().__init__()
        BY_NAME.setdefault(self.name, self)

    def written(self, args: Sequence[Any]) -> list[Any]:
        """Those of a call's arguments that it writes. A graph has nodes in the tensors' places."""
        named = dict(zip(self.Args._fields, args, strict=False)) if self.mutates else {}
        return [named[name] for name in self.mutates if named.get(name) is not None]

    def describe(self, *args: Any) -> str:
        """What the call computes, for a report."""
        return self.name

    def source(self, *args: Any) -> str:
        """The text of the kernels that are generated for a call that has kernels. Empty for written ones."""
        return ""

    def key(self, *args: Any) -> Hashable:
        """For any `Args` that begin with a tensor. A family may write a quicker one."""
        is_tensor, is_other = self._kinds
        # `repr` takes lists, and tells 2 from 2.0, which PyTorch refuses.
        given = fingerprints(*compress(args, is_tensor)), repr([*compress(args, is_other)])
        return given, torch.is_grad_enabled(), any_autocast() and autocast_dtype(args[0]), is_deterministic()

    @cached_property
    def _kinds(self) -> tuple[list[bool], list[bool]]:
        is_tensor = [Tensor in (hint, *get_args(hint)) for hint in get_type_hints(self.Args).values()]
        return is_tensor, [not each for each in is_tensor]


class PerPass(Op[P]):
    """Its passes are operators of their own, each tuned and stored alone. The whole call has no stored result.

    That takes candidates which all save the same tensors for backward.
    """

    @abstractmethod
    def parts(self, problem: P, args: Arguments) -> Parts: ...

    @abstractmethod
    def assembled(self, problem: P, runs: dict[str, Candidate]) -> Candidate: ...

    @abstractmethod
    def candidates_by_role(self, problem: P) -> dict[str, dict[str, Candidate]]: ...

    def candidates(self, problem: P) -> dict[str, Candidate]:
        """For tests and benchmarks. A pass that has no kernel of some name runs its default one in that place."""
        offers = self.candidates_by_role(problem)

        def named(name: str) -> Candidate:
            runs = {
                role: offer.get(name) or offer[next(iter(offer)) if is_kernel(name) else PYTORCH]
                for role, offer in offers.items()
            }
            return self.assembled(problem, runs)

        names = dict.fromkeys(name for offer in offers.values() for name in offer if name != PYTORCH)
        return {name: named(name) for name in names} | {PYTORCH: self.reference}


class Fusion(Op[P]):
    """It stands for several steps. Where no fused kernel serves a call, they may still have theirs."""

    @abstractmethod
    def apart(self, *args: Any, through: Callable[[Op[Any]], Candidate] = lambda operator: operator) -> Any:
        """The steps one by one. Those that are hotops' operators run as `through` gives them."""

    def _settle(self, args: Arguments, backend: str, epoch: int) -> Choice:
        try:
            return super()._settle(args, backend, epoch)
        except NoKernel as obstacle:
            return Choice(APART, str(obstacle), self.apart, backend, epoch)


def optional(twin: T) -> T:
    """Marks an operator that the rewriter puts into models. Under "triton", it falls back where others would raise."""
    twin.is_optional = True
    return twin


def window_text(letters: str, settings: Iterable[Iterable[int]]) -> str:
    """For a problem's name, as in "k3x3 s2x2". Results files store it."""
    return " ".join(letter + "x".join(map(str, each)) for letter, each in zip(letters, settings, strict=True))


def gradients_text(**specs: Any) -> str:
    """For a problem's name: which of a signature's tensors take a gradient, as in "grad x+weight"."""
    return "grad " + ("+".join(role for role, spec in specs.items() if spec is not None and spec.grad) or "none")
