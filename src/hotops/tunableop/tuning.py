"""Tunes entries offline, each GEMM under the precision that it was met with."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hotops.runtime import machine
from hotops.tunableop import calls
from hotops.tuner.entry import Entry
from hotops.tuner.limits import Deadline
from hotops.tuner.offline import Obstacles, tasks_in
from hotops.tuner.session import Outcome, Session
from hotops.tuner.task import Task


class Agenda:
    """Two lists of tasks, as TF32 is a switch for the whole process."""

    def __init__(self, entries: Sequence[Entry], gpu: torch.device, deadline: Deadline) -> None:
        self.obstacles: Obstacles = {}
        self.tasks: dict[bool, list[Task]] = {}
        groups: dict[bool, list[Entry]] = {}
        for entry in entries:
            if calls.is_gemm(entry) and _outgrows(entry, gpu):
                reason = f"{entry.operator}: its operands and result take more than the device has"
                self.obstacles.setdefault(reason, []).append(entry)
            else:
                tf32 = calls.allows_tf32(entry.problem) if calls.is_gemm(entry) else _allows_tf32()
                groups.setdefault(tf32, []).append(entry)
        for tf32, group in groups.items():
            with _precision(tf32):
                if tasks := tasks_in(group, gpu, deadline, self.obstacles):
                    self.tasks[tf32] = tasks

    def tune(self, session: Session, deadline: Deadline) -> list[Outcome]:
        outcomes = []
        for tf32, tasks in sorted(self.tasks.items(), key=lambda item: -item[1][0].signature.nbytes):
            with _precision(tf32):
                outcomes += session.tune_all(tasks, deadline)
        return outcomes


def _outgrows(entry: Entry, gpu: torch.device) -> bool:
    """The tuner weighs only a call's arguments, and a GEMM's result can be far larger."""
    try:
        return calls.gemm_of(entry).nbytes > machine.memory_bytes(gpu)
    except ValueError:  # the tuner says what is wrong with the call
        return False


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def _precision(tf32: bool) -> Iterator[None]:
    """PyTorch has an old and a new switch, and TunableOp raises if they disagree."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        if tf32 != _allows_tf32():
            for backend in (matmul, torch.backends.mkldnn.matmul):
                undo.callback(_put_back, backend, backend.fp32_precision)  # type: ignore[attr-defined]
            try:
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                matmul.allow_tf32 = tf32
            except RuntimeError:  # they disagree already
                matmul.fp32_precision = "tf32" if tf32 else "ieee"
        yield


def _put_back(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # it may have been inherited, and then should be again
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
