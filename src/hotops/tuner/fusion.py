"""An operator that stands for several steps, each of which could run by itself."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.operator import Choice, NoKernel, Operator

P = TypeVar("P")

APART = "apart"
"""The choice that leaves the steps to an operator each."""


class Fusion(Operator[P]):
    """Where no fused kernel serves a call, its steps may still have theirs."""

    @abstractmethod
    def apart(self, *args: Any, through: Callable[[Operator[Any]], Candidate] = lambda operator: operator) -> Any:
        """The steps one by one. Those that are hotops' operators run as `through` gives them."""

    def _settle(self, args: Arguments, backend: str, epoch: int) -> Choice:
        try:
            return super()._settle(args, backend, epoch)
        except NoKernel as obstacle:
            return Choice(APART, str(obstacle), self.apart, backend, epoch)
