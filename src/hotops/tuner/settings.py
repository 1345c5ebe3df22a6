"""The backend setting: `hotops.backend` and `HOTOPS_BACKEND`."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from hotops.runtime.modes import in_backward

BACKENDS = ("auto", "torch", "triton")

_override: ContextVar[str | None] = ContextVar("hotops.backend", default=None)
_kept = ContextVar("hotops.kept", default=False)

T = TypeVar("T")


class SettingError(ValueError):
    """A setting has a value that hotops does not know."""


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses what runs hotops' operators inside the `with`, on this thread.

    `"auto"` follows each operator's rule, `"torch"` always takes PyTorch, and `"triton"` runs a kernel
    or raises `NotImplementedError`. A backward pass keeps the choice of its forward.
    """
    token = _override.set(_checked(name, "the backend"))
    try:
        yield
    finally:
        _override.reset(token)


def keeping_backend(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, which will run under the backend in force now, whenever and wherever it is called."""
    name = current_backend()

    def kept(*args: Any) -> T:
        token = _kept.set(True)
        try:
            with backend(name):
                return function(*args)
        finally:
            _kept.reset(token)

    return kept


def backend_is_out_of_sight() -> bool:
    """Whether this is a checkpoint's recomputation that cannot tell which backend its first run had."""
    return in_backward() and not _kept.get()


def current_backend() -> str:
    return _override.get() or _environment_backend()


@functools.cache
def _environment_backend() -> str:
    return _checked(os.environ.get("HOTOPS_BACKEND") or "auto", "HOTOPS_BACKEND")


def _checked(name: str, setting: str) -> str:
    if name not in BACKENDS:
        raise SettingError(f"{setting} must be one of {', '.join(BACKENDS)}, not {name!r}")
    return name
