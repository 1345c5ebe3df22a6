"""Runs a `forward` through its rewritten graphs, or as written where that is the right thing."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn

from hotops.runtime import dynamo, memory, switches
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
        attempts, modes = self.attempts, switches.positions()
        attempts.codes, attempts.failure = [], None
        try:
            output = self._traced(module, *args, **kwargs)
        except BaseException as error:
            switches.put_back(modes, error)
            # The input was bad, and must not decide how good ones run. A checkpoint's recomputation
            # is another matter: it ends early by raising.
            if isinstance(error, Exception) and not in_backward():
                attempts.forget()
            raise
        finally:
            failure, attempts.failure = attempts.failure, None
        if memory.ran_out(failure):  # the next call traces again
            attempts.forget()
        elif failure is not None:
            self.failure = one_line(failure)
        return output
