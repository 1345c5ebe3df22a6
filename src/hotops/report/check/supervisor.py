"""Runs the items in another process, and starts a new one whenever a kernel kills it or hangs."""

import multiprocessing
import signal
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from hotops.report.check import worker
from hotops.report.check.plan import Item
from hotops.report.check.trials import CRASHED, HUNG, SKIPPED, Finding
from hotops.report.check.worker import Step
from hotops.tuner.limits import Deadline

HANG_SECONDS = 60.0
"""For one step. A vendor's library may spend much of this compiling a kernel of its own."""
GRACE_SECONDS = 5.0
"""Past the deadline, for the step that is under way."""


class CannotStart(Exception):
    """The message says why."""


def findings(items: Sequence[Item], deadline: Deadline) -> Generator[Finding, None, None]:
    """An item that is not reached has none."""
    left, suspects = list(items), 0
    while left and deadline.left > 0:
        step = Step((), "starting")
        with _started(left, suspects, deadline) as (process, pipe, output):
            try:
                while message := _next_message(pipe, step, deadline):
                    if isinstance(message, Step):
                        step = message
                    else:
                        left.remove(message.item)
                        yield message
                return
            except _Silence as silence:
                status, cause = silence.args
            except (EOFError, OSError):
                status, cause = CRASHED, _cause_of_death(process, output)

        if status == CRASHED and not step.items:
            raise CannotStart(cause)
        blamed = [item for item in step.items if item in left]
        suspects = len(blamed) if len(blamed) > 1 else 0
        if len(blamed) == 1:
            (item,) = blamed
            yield Finding(item, status, f"while {step.doing}: {cause}")
            # A restart takes seconds, which are better spent on other operators than on the same crash.
            left = [each for each in left if each != item and not (item.operator and each.operator == item.operator)]


class _Silence(Exception):
    """The worker has not answered. The arguments are the item's status, and the reason."""


def _next_message(pipe: Connection, step: Step, deadline: Deadline) -> Step | Finding | None:
    """None once the worker has done all that it had time for."""
    start = time.perf_counter()
    while not pipe.poll(0.5):
        waited = time.perf_counter() - start
        if step.items and waited > HANG_SECONDS:
            raise _Silence(HUNG, f"no answer in {waited:.0f} s")
        if deadline.left < -GRACE_SECONDS:
            raise _Silence(SKIPPED, f"the budget ran out, after {waited:.0f} s of this")
    return pipe.recv()


@contextmanager
def _started(items: list[Item], suspects: int, deadline: Deadline) -> Iterator[tuple[BaseProcess, Connection, Path]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    with ours, tempfile.TemporaryDirectory(prefix="hotops-") as folder:
        output = Path(folder, "output")
        # By the wall clock, which both processes share, so that the new one's imports count.
        args = theirs, items, suspects, time.time() + deadline.left, output
        process = context.Process(target=worker.work, args=args, daemon=True)
        with theirs:
            process.start()
        try:
            yield process, ours, output
        finally:
            process.kill()
            process.join(GRACE_SECONDS)


def _cause_of_death(process: BaseProcess, output: Path) -> str:
    """With its last words, which is where ROCm reports a bad address and LLVM a failed assertion."""
    process.join(GRACE_SECONDS)
    code = process.exitcode or 0
    ending = f"killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
    lines = output.read_text(errors="replace").split("\n") if output.exists() else []
    return "; ".join([ending, *[line.strip() for line in lines if line.strip()][-2:]])
