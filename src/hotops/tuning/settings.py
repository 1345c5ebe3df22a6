"""The backend setting: `hotops.backend` and `HOTOPS_BACKEND`."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

BACKENDS = ("auto", "torch", "triton")

_override: ContextVar[str | None] = ContextVar("hotops.backend", default=None)


class SettingError(ValueError):
    """A setting has a value that hotops does not know."""


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses what runs hotops' operators inside the `with`, on this thread.

    `"auto"` takes the faster of a kernel and PyTorch, `"torch"` always takes PyTorch, and `"triton"`
    runs a kernel or raises `NotImplementedError`. A backward pass keeps the choice of its forward.
    """
    token = _override.set(_checked(name, "the backend"))
    try:
        yield
    finally:
        _override.reset(token)


def current_backend() -> str:
    return _override.get() or _environment_backend()


@functools.cache
def _environment_backend() -> str:
    return _checked(os.environ.get("HOTOPS_BACKEND") or "auto", "HOTOPS_BACKEND")


def _checked(name: str, setting: str) -> str:
    if name not in BACKENDS:
        raise SettingError(f"{setting} must be one of {', '.join(BACKENDS)}, not {name!r}")
    return name
