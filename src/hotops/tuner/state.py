"""What every call shares: whether the choices already made still hold, and the right to measure."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hotops.runtime.modes import capturing, in_backward

PROVISIONAL = -1
"""The epoch of a choice that is to be made again on the next call."""
POSTPONED = -2
"""The epoch of a choice whose trial ran out of memory. It is made again after a rest."""
REST = 50
"""Seconds, for each that such a trial took. Where memory stays short, trying again then costs little."""

epoch = 0
"""A choice from an earlier epoch is made again."""
postponements = 0

PATIENCE_SECONDS = 3.0
"""A thread waits no longer for its turn: it may be working for the candidate that is under trial."""

_lock = threading.Lock()
_holder: int | None = None
_patient = True
"""False once a thread has waited in vain for the present holder, so that no other waits as well."""
_rest_ends = 0.0


def reconsider_choices() -> None:
    global epoch, _rest_ends
    epoch, _rest_ends = epoch + 1, 0.0


def postpone(seconds_lost: float) -> None:
    global postponements, _rest_ends
    postponements, _rest_ends = postponements + 1, max(_rest_ends, time.monotonic()) + REST * seconds_lost


def is_resting() -> bool:
    return time.monotonic() < _rest_ends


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
