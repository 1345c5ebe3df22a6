"""Runs a `forward` through its rewritten graphs, or as written where that is the right thing."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn

from hotops.runtime import dynamo
from hotops.runtime.modes import in_backward
from hotops.tuner.log import one_line


class Capture:
    def __init__(self, forward: Callable[..., Any], backend: dynamo.Backend) -> None:
        self.forward = forward
        self.backend = backend
        self.attempts = dynamo.Attempts()
        self.failure: str | None = None
        """Why a valid call could not be captured."""

    @cached_property
    def _traced(self) -> Callable[..., Any]:
        return dynamo.traced(self.forward, self.backend, self.attempts)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        attempts = self.attempts
        attempts.codes, attempts.failure = [], None
        try:
            output = self._traced(module, *args, **kwargs)
        except Exception:
            # The input was bad, and must not decide how good ones run. A checkpoint's recomputation
            # is another matter: it ends early by raising.
            if not in_backward():
                attempts.forget()
            raise
        finally:
            failure, attempts.failure = attempts.failure, None
        if failure is not None:
            self.failure = one_line(failure)
        return output
