"""What the families' `operators` share."""

from collections.abc import Iterable
from typing import Any, TypeVar

from hotops.tuner.operator import Operator

T = TypeVar("T", bound=Operator[Any])


def optional(twin: T) -> T:
    """For a public operator's twin in models, where a call with no kernel must not rule out a backend."""
    twin.is_optional = True
    return twin


def window_text(letters: str, settings: Iterable[Iterable[int]]) -> str:
    """For a family's name, as in "k3x3 s2x2". Results files store it."""
    return " ".join(letter + "x".join(map(str, each)) for letter, each in zip(letters, settings, strict=True))
