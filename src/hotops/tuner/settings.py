"""`hotops.backend`, and the environment's settings. None is read on a call whose choice is known."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from hotops.runtime import scopes
from hotops.runtime.compiling import WORKERS_SETTING
from hotops.runtime.modes import in_backward

BACKENDS = ("auto", "torch", "triton")
MODES = ("use", "record", "tune")
VERBOSITIES = ("0", "1", "2", "3")

_override: ContextVar[str | None] = ContextVar("hotops.backend", default=None)
_kept = ContextVar("hotops.kept", default=False)

T = TypeVar("T")


class SettingError(ValueError):
    """A setting has a value that hotops does not know."""


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses what runs hotops' operators inside the `with`, on this thread.

    `"auto"` takes the tuned choice or the operator's rule, `"torch"` always takes PyTorch, and `"triton"` runs a kernel
    or raises `NotImplementedError`. A backward pass keeps the choice of its forward.

    So does a checkpoint inside an accelerated model. Any other checkpoint recomputes with each operator's latest
    choice, so keep to one backend between its forward and its backward. Under `"triton"`, an accelerated model's matrix
    products, layer norms, dense convolutions and upsampling still run in PyTorch where they have no kernel, as do the
    layers that hotops has no operator for. `HOTOPS_BACKEND`, the default, is read once.
    """
    token = _override.set(_checked(name, "the backend", BACKENDS))
    try:
        yield
    finally:
        _override.reset(token)


def keeping_backend(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, which will run under the backend in force now, whenever and wherever it is called."""
    name = current_backend()

    def kept(*args: Any, **kwargs: Any) -> T:
        with scopes.setting(_kept, True), backend(name):
            return function(*args, **kwargs)

    return kept


def backend_is_out_of_sight() -> bool:
    """Whether this is a checkpoint's recomputation that cannot tell which backend its first run had."""
    return in_backward() and not _kept.get()


backend_override = _override.get
"""The innermost `with backend`'s name, or None. Reading it takes no Python frame."""


def current_backend() -> str:
    return _override.get() or _environment_backend()


@functools.cache
def _environment_backend() -> str:
    return _checked(os.environ.get("HOTOPS_BACKEND") or "auto", "HOTOPS_BACKEND", BACKENDS)


def mode() -> str:
    return _checked(os.environ.get("HOTOPS_MODE") or "use", "HOTOPS_MODE", MODES)


def verbosity() -> int:
    if text := os.environ.get("HOTOPS_VERBOSE"):
        return int(_checked(text, "HOTOPS_VERBOSE", VERBOSITIES))
    text = tunableop_setting("VERBOSE")[1]
    return int(text) if text and text.isdecimal() else 0  # PyTorch takes any value, so hotops refuses none


def named_results_path() -> Path | None:
    text = os.environ.get("HOTOPS_RESULTS")
    return _absolute(text) if text else None


def results_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return named_results_path() or _absolute(cache) / "hotops" / "results.jsonl"


def tunableop_setting(name: str) -> tuple[str, str | None]:
    """The full name of one of PyTorch's settings, and its value."""
    setting = f"PYTORCH_TUNABLEOP_{name}"
    return setting, os.environ.get(setting) or None


def check_settings() -> None:
    """A mistyped setting should fail at the start, not in the first step."""
    current_backend()
    mode()
    verbosity()
    if (count := os.environ.get(WORKERS_SETTING)) and not count.isdecimal():
        raise SettingError(f"{WORKERS_SETTING} must be a whole number, not {count!r}")


@functools.cache
def _absolute(text: str) -> Path:
    """Cached, so that the file stays put when the program changes folder."""
    return Path(os.path.abspath(os.path.expanduser(text)))


def _checked(name: str, setting: str, known: tuple[str, ...]) -> str:
    if name not in known:
        raise SettingError(f"{setting} must be one of {', '.join(known)}, not {name!r}")
    return name
