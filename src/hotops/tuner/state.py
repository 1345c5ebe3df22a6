"""What every call shares: whether the choices already made still hold, and the right to measure."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hotops.runtime.modes import capturing, in_backward

PROVISIONAL = -1
"""The epoch of a choice that is to be made again on the next call."""

epoch = 0
"""A choice from an earlier epoch is made again."""

PATIENCE_SECONDS = 3.0
"""A thread waits no longer for its turn: it may be working for the candidate that is under trial."""

_lock = threading.Lock()
_holder: int | None = None
_patient = True


def reconsider_choices() -> None:
    global epoch
    epoch += 1


def is_measuring() -> bool:
    """Whether this thread is inside the tuner, so that a call comes from a candidate under trial."""
    return _holder == threading.get_ident()


@contextmanager
def turn_to_measure() -> Iterator[bool]:
    """Waits for other threads' measurements. Gives False where this one may not make any."""
    global _holder, _patient
    # Autograd's thread must not wait at all, as the holder's backward needs it.
    patience = PATIENCE_SECONDS if _patient and not in_backward() else 0
    if is_measuring() or capturing():
        yield False
    elif not (lock := _lock).acquire(timeout=patience):
        _patient = _patient and not patience
        yield False
    else:
        try:
            _holder, _patient = threading.get_ident(), True
            yield True
        finally:
            _holder, _patient = None, True
            lock.release()


def _unlock_in_child() -> None:
    global _lock, _holder
    _lock, _holder = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
