"""Tunes entries offline, each under the precision that it was met with."""

from collections.abc import Sequence

import torch

from hotops.runtime import machine
from hotops.tunableop import calls
from hotops.tunableop.precision import Precision
from hotops.tuner.entry import Entry
from hotops.tuner.limits import Deadline
from hotops.tuner.offline import Obstacles, tasks_in
from hotops.tuner.session import Outcome, Session
from hotops.tuner.task import Task


class Agenda:
    """A list of tasks for each precision, as TF32 is a switch for the whole process."""

    def __init__(self, entries: Sequence[Entry], gpu: torch.device, deadline: Deadline) -> None:
        self.obstacles: Obstacles = {}
        self.tasks: dict[Precision, list[Task]] = {}
        groups: dict[Precision, list[Entry]] = {}
        for entry in entries:
            if calls.is_gemm(entry) and _outgrows(entry, gpu):
                reason = f"{entry.operator}: its operands and result take more than the device has"
                self.obstacles.setdefault(reason, []).append(entry)
            else:
                groups.setdefault(Precision.current().for_entry(entry), []).append(entry)
        for precision, group in groups.items():
            with precision.applied():
                if tasks := tasks_in(group, gpu, deadline, self.obstacles):
                    self.tasks[precision] = tasks

    def tune(self, session: Session, deadline: Deadline) -> list[Outcome]:
        outcomes = []
        for precision, tasks in sorted(self.tasks.items(), key=lambda item: -item[1][0].signature.nbytes):
            with precision.applied():
                outcomes += session.tune_all(tasks, deadline)
        return outcomes


def _outgrows(entry: Entry, gpu: torch.device) -> bool:
    """The tuner weighs only a call's arguments, and a GEMM's result can be far larger."""
    try:
        return calls.gemm_of(entry).nbytes > machine.memory_bytes(gpu)
    except ValueError:  # the tuner says what is wrong with the call
        return False
