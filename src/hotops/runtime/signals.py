"""Keeps the program's signal handlers out of code that would swallow their errors, or be left broken by them."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class _Raised(BaseException):
    """Carries a handler's error past every `except Exception`."""


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Handlers run as it ends, or at a call of the function that it gives. Ctrl-C's own needs no help."""
    pending: set[int] = set()
    held = ExitStack()

    def run(number: int, handler: Any) -> None:
        if number in pending:
            pending.remove(number)
            handler(number, sys._getframe())

    def hold() -> None:
        numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
        handlers = [(number, signal.getsignal(number)) for number in numbers]
        handlers = [each for each in handlers if callable(each[1]) and each[1] is not signal.default_int_handler]
        for each in handlers:
            held.callback(run, *each)  # after all are back in place
        for number, handler in handlers:
            held.callback(_set_handler, number, handler)
            _set_handler(number, lambda number, _: pending.add(number))

    def deliver() -> None:
        if pending:
            try:
                held.close()
                hold()
            except Exception as error:
                raise _Raised(error) from None

    with held:
        try:
            hold()
            yield deliver
        except _Raised as raised:
            raise raised.args[0] from raised.args[0].__cause__


def _set_handler(number: int, handler: Any) -> None:
    """Python's alone. `signal.signal` also resets the system's flags, and drops `faulthandler`'s own handler."""
    sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: None
    sigaction(number, None, action := ctypes.create_string_buffer(512))
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, action, None)
