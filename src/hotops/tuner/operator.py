"""What the tuner asks of an operator: a call poses a problem, and a problem has candidates, of which one is chosen."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch

from hotops.runtime.lazy import cached_property
from hotops.tuner import revision
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.entry import Entry
from hotops.tuner.host_cost import Work
from hotops.tuner.signature import Signature

PYTORCH = "torch"
"""The name of the candidate that is PyTorch's own operator."""

P = TypeVar("P")

_operators: "list[weakref.ref[Operator[Any]]]" = []


class NoKernel(Exception):
    """No kernel serves this call. The message says why."""


class NoWork(NoKernel):
    """PyTorch answers under every backend, as for an empty input."""


class Operator(ABC, Generic[P]):
    """Every method that takes `*args` takes the call's, by position. Times are in microseconds."""

    name: str
    version: int
    """Stored results hold for one version. It goes up with any change that could alter which candidate wins."""
    reference: Candidate
    """The call in PyTorch's operators. It defines the results and the errors, and is the fallback."""
    Args: Any = None
    """A `NamedTuple` of the call's arguments. Results files store them under these names."""
    ours = True
    """False for a user's own operator, whose candidates the conformance tests have not seen."""
    baseline = PYTORCH
    """The candidate that runs when no other may."""
    is_pass = False
    """Whether it is one pass of another operator's call, whose host time is weighed as a whole."""
    surroundings = ""
    """A digest of code that the revision does not cover. When it changes, a stored winner is checked again."""

    def __init__(self) -> None:
        self.proven: set[tuple[str, str, str]] = set()
        """The calls and candidates that have run and been checked in this process."""
        _operators.append(weakref.ref(self, _operators.remove))

    @abstractmethod
    def problem(self, *args: Any) -> P:
        """Raises `NoKernel` for any call that the kernels do not serve, the invalid ones included."""

    @abstractmethod
    def candidates(self, problem: P) -> dict[str, Candidate]:
        """Every implementation by name: the default kernel first, and the baseline among the rest."""

    def kernel_obstacle(self, problem: P) -> str | None:
        """Why no kernel can run the problem, or None. PyTorch's own alternatives are then still worth tuning."""
        return None

    def prefers_pytorch(self, problem: P) -> str | None:
        """Why PyTorch is faster on the device than the default kernel, or None."""
        return None

    def composition(self, problem: P) -> str:
        """What runs where the default kernel does not: the baseline, or another call to the vendor's library."""
        return self.baseline

    def saving(self, problem: P) -> float:
        """A low estimate of the device time that the default candidate saves. Infinite for "at any size"."""
        return math.inf

    def host_work(self, problem: P, candidate: str) -> Work:
        """What the host does for a candidate that is not the baseline."""
        return Work(calls=0)

    def family(self, problem: P, signature: Signature) -> Sequence[str]:
        """The phrases that name the problem, its rounded size last. Problems that agree in all share a result."""
        return [signature.text(rounded=True)]

    @cached_property
    def revision(self) -> str:
        return revision.of_version(self.version)

    def made_realistic(self, args: Arguments) -> Arguments:
        """Alters random arguments in place, where they would be invalid or would hide a fault."""
        return args

    def exact(self, *args: Any) -> Any:
        """The call on float64 arguments, which it must not round."""
        return self.reference(*args)

    def checker(self, problem: P, baseline: Candidate, device: torch.device) -> Checker:
        return Checker(self.exact, baseline, axis=None)

    def on_scratch(self, run: Candidate) -> Candidate:
        """A candidate as a trial calls it."""
        return run

    def sandbox(self, device: torch.device) -> AbstractContextManager[None]:
        """Keeps a trial from any state that candidates have besides their arguments."""
        return nullcontext()


def operators_for(entry: Entry) -> list[Operator[Any]]:
    """Those that the entry may be about, the newest first. A user's operators may share a name."""
    wanted = entry.operator, entry.revision.startswith(revision.OURS)
    return [each for reference in reversed(_operators) if (each := reference()) and (each.name, each.ours) == wanted]
