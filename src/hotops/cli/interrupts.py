"""Ctrl-C while the command imports PyTorch, which takes seconds and has no handler around it.

Both `hotops` and `python -m hotops` import the package before any code of the command's, so this is its first import.
"""

import os
import signal
import sys
import threading

STATUS = 130


def _leave(*_: object) -> None:
    os._exit(STATUS)  # nothing is open yet, and an exception could abort an extension that is loading


def _is_the_command() -> bool:
    program = next(iter(getattr(sys, "argv", ())), "")
    if program == "-m":  # until Python has found the module
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(program) == "hotops" and threading.current_thread() is threading.main_thread()


def started() -> None:
    """From here on, Ctrl-C raises as usual."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
