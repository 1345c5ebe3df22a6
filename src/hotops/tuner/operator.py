"""The shape that every operator has: a call is a problem, a problem has candidates, and one is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from hotops.runtime.modes import interception
from hotops.tuner.settings import backend_is_out_of_sight, current_backend

PYTORCH = "torch"
"""The name of the candidate that is PyTorch's own operator."""

MAX_CHOICES = 4096
"""Choices that one operator remembers. Past it, it starts afresh: kernels stay compiled."""

P = TypeVar("P")
Candidate = Callable[..., Any]


class NoKernel(Exception):
    """No kernel serves this call. The message says why."""


class NoWork(NoKernel):
    """The input is empty, so PyTorch answers under every backend."""


class Choice(NamedTuple):
    name: str
    reason: str
    run: Candidate
    backend: str


class Operator(ABC, Generic[P]):
    """Calls the chosen candidate. Every method that takes `*args` takes the call's, by position."""

    name: str

    def __init__(self) -> None:
        self.__name__ = self.name  # what an FX graph prints for a call to it
        self._choices: dict[Hashable, Choice] = {}

    @abstractmethod
    def stock(self, *args: Any) -> Any:
        """The call in PyTorch's operators. It defines the results, and the errors for bad arguments."""

    @abstractmethod
    def key(self, *args: Any) -> Hashable:
        """Equal for calls that are the same problem. Runs on every call, so it validates nothing, but it may raise."""

    @abstractmethod
    def problem(self, *args: Any) -> P:
        """Raises `NoKernel` for any call that the kernels do not serve, the invalid ones included."""

    @abstractmethod
    def candidates(self, problem: P) -> dict[str, Candidate]:
        """Every implementation by name: the default kernel first, and `PYTORCH` among the rest."""

    def prefers_pytorch(self, problem: P) -> str | None:
        """The default rule: why PyTorch is faster than the default kernel here, or None."""
        return None

    def describe(self, *args: Any) -> str:
        """What the call computes, for a report."""
        return self.name

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo would break its graph on the lookup
            return self.stock(*args)
        return self.choose(args).run(*args)

    def choose(self, args: tuple[Any, ...]) -> Choice:
        backend = current_backend()
        if reason := interception():
            return self._fall_back(backend, reason)
        try:
            key = self.key(*args)
            choice = self._choices.get(key)
        except (AttributeError, RuntimeError, TypeError):
            return self._fall_back(backend, "an argument is not a dense tensor or a plain value")
        # A recomputation must save what its first run saved, which the latest choice is likeliest to do.
        if choice is None or (choice.backend != backend and not backend_is_out_of_sight()):
            choice = self._decide(args, backend)
            if len(self._choices) >= MAX_CHOICES:
                self._choices.clear()
            self._choices[key] = choice
        return choice

    def _decide(self, args: tuple[Any, ...], backend: str) -> Choice:
        if backend == "torch":
            return Choice(PYTORCH, 'the backend is "torch"', self.stock, backend)
        try:
            problem = self.problem(*args)
        except NoWork as reason:
            return Choice(PYTORCH, str(reason), self.stock, backend)
        except NoKernel as reason:
            return self._fall_back(backend, str(reason))

        candidates = self.candidates(problem)
        name, run = next(iter(candidates.items()))
        if backend == "triton":
            return Choice(name, 'the backend is "triton"', run, backend)
        if preference := self.prefers_pytorch(problem):
            return Choice(PYTORCH, preference, candidates[PYTORCH], backend)
        return Choice(name, "the default rule", run, backend)

    def _fall_back(self, backend: str, reason: str) -> Choice:
        def refuse(*args: Any) -> None:
            # Bad arguments come first, with PyTorch's own error. Copies keep running statistics still.
            self.stock(*(arg.clone() if isinstance(arg, Tensor) else arg for arg in args))
            raise NotImplementedError(f'the backend is "triton", but {self.name} has no kernel here: {reason}')

        return Choice(PYTORCH, reason, refuse if backend == "triton" else self.stock, backend)
