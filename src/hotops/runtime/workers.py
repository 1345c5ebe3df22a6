"""Runs jobs in forked processes, for what they leave on disk.

A fork starts at once, with every module and generated kernel in place. It pickles nothing and imports no `__main__`,
so it serves a script without a guard, a notebook, and a daemonic rank. A job must leave the GPU alone.
"""

import gc
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from hotops.runtime.quiet import ignoring_warnings

Job = Callable[[], object]

PATIENCE_SECONDS = 60.0
"""For one job. A fork may inherit a lock that another thread held, and wait for it for ever."""


def run_all(jobs: Sequence[Job], most: int, timeout: float | None, on_done: Callable[[], object]) -> None:
    """Jobs that fail, crash or find no process are passed over. However this ends, it leaves no process or file."""
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    waiting, busy = list(reversed(range(len(jobs)))), dict[Any, _Worker]()
    with suppress(OSError), tempfile.TemporaryDirectory(prefix="hotops-", ignore_cleanup_errors=True) as scratch:
        try:
            while (busy or (waiting and most)) and (now := time.monotonic()) < end:
                if may_hire := bool(waiting) and len(busy) < most:
                    try:
                        worker = _Worker(jobs, scratch, list(busy))
                    except OSError:  # a limit on processes or memory
                        most = len(busy)
                        continue
                    busy[worker.pipe] = worker
                    worker.assign(waiting.pop())
                due = min(end, *(each.due for each in busy.values()))
                ready = wait(list(busy), 0 if may_hire else max(due - now, 0))
                for worker in [each for each in busy.values() if each.pipe in ready or each.due <= now]:
                    on_done()
                    if worker.has_answered() and waiting:
                        worker.assign(waiting.pop())
                    else:
                        worker.kill()
                        del busy[worker.pipe]
        finally:
            for worker in busy.values():
                worker.kill()


class _Worker:
    """It has a process group of its own, so that the compilers that it starts end with it."""

    def __init__(self, jobs: Sequence[Job], scratch: str, siblings: list[Connection]) -> None:
        self.pipe, theirs = Pipe()
        self.due = math.inf
        # They stay blocked in the child, where the program's handlers must not run, as to save a checkpoint.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with ignoring_warnings(lambda text: "is multi-threaded, use of fork()" in text):
                self._pid = os.fork()
                if not self._pid:
                    _serve(jobs, scratch, theirs, [self.pipe, *siblings])
            with suppress(OSError):
                os.setpgid(self._pid, 0)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def assign(self, job: int) -> None:
        self.due = time.monotonic() + PATIENCE_SECONDS
        with suppress(OSError):  # it has died, which its answer will show
            self.pipe.send(job)

    def has_answered(self) -> bool:
        try:
            return self.pipe.poll() and self.pipe.recv()
        except (EOFError, OSError):
            return False

    def kill(self) -> None:
        if not self.pipe.closed:
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
            self.pipe.close()
            with suppress(ChildProcessError):  # the program reaps its children itself
                os.waitpid(self._pid, 0)


def _serve(jobs: Sequence[Job], scratch: str, pipe: Connection, parents: list[Connection]) -> NoReturn:
    """Ends when the parent closes the pipe, or dies."""
    try:
        gc.freeze()  # the parent's garbage may own GPU memory, or files
        for each in parents:
            each.close()
        tempfile.tempdir = os.environ["TMPDIR"] = scratch
        _streams = sys.stdout, sys.stderr  # freeing them would print what they have buffered
        sys.stdout = sys.stderr = nowhere = open(os.devnull, "w")  # noqa: SIM115
        for stream in 1, 2:
            os.dup2(nowhere.fileno(), stream)
        while True:
            job = jobs[pipe.recv()]
            with suppress(Exception):
                job()
            pipe.send(True)
    finally:
        os._exit(0)
