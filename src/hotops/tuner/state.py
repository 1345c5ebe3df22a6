"""What every call shares: whether the choices already made still hold, and the right to measure."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hotops.runtime.modes import capturing, in_backward

PROVISIONAL = -1
"""The epoch of a choice that is to be made again on the next call."""

epoch = 0
"""A choice from an earlier epoch is made again."""

_lock = threading.Lock()
_holder: int | None = None


def reconsider_choices() -> None:
    global epoch
    epoch += 1


def is_measuring() -> bool:
    """Whether this thread is inside the tuner, so that a call comes from a candidate under trial."""
    return _holder == threading.get_ident()


@contextmanager
def turn_to_measure() -> Iterator[bool]:
    """Waits for other threads' measurements. Gives False where this one may not make any."""
    global _holder
    # Autograd's thread must not wait: the holder may be waiting for it.
    if is_measuring() or capturing() or not _lock.acquire(blocking=not in_backward()):
        yield False
        return
    try:
        _holder = threading.get_ident()
        yield True
    finally:
        _holder = None
        _lock.release()
