"""Divides problems among the ranks of a job, through the store behind torch.distributed.

There is no collective, so ranks may meet different problems, in any order, and a rank may tune alone. Each
problem has one value in the store, changed only by compare-and-set: a rank's claim, and then the answer that
every rank takes. An answer may be empty, and holds for the round of tuning that gave it.
"""

import time
from typing import Any, NamedTuple

import torch

from hotops.runtime.modes import process_group_store
from hotops.tuner.entry import Entry
from hotops.tuner.limits import Deadline
from hotops.tuner.task import Task

CLAIM = "rank "
POLL_SECONDS = 0.01
MAX_WAIT_SECONDS = 300
"""A rank that has been silent for this long is not waited for, whatever the budget."""


class Answer(NamedTuple):
    entry: Entry | None


class Ranks:
    """With no other ranks, or no store left to reach, every claim succeeds."""

    def __init__(self, round: int) -> None:
        self._round = round

    def claim(self, task: Task) -> bool:
        found = self._swap(task, "", self._claim())
        if not found.startswith(CLAIM) and int(found.partition(" ")[0]) < self._round:
            found = self._swap(task, found, self._claim())
        return found == self._claim()

    def publish(self, task: Task, entry: Entry | None) -> Entry | None:
        """Ends this rank's claim. Returns what all ranks take, which is None if one has stopped waiting."""
        answer = _answer(self._swap(task, self._claim(), f"{self._round} {entry.line if entry else ''}"))
        return answer.entry if answer else None

    def poll(self, task: Task) -> Answer | None:
        """For a problem that another rank has claimed."""
        return _answer(self._swap(task, "", f"{self._round} "))

    def wait(self, task: Task, deadline: Deadline) -> Answer:
        deadline = Deadline(min(deadline.left, MAX_WAIT_SECONDS))
        while not (answer := _answer(found := self._swap(task, "", f"{self._round} "))):
            if deadline.left > 0:
                time.sleep(POLL_SECONDS)
            else:
                self._swap(task, found, f"{self._round} ")
        return answer

    def _claim(self) -> str:
        return f"{CLAIM}{rank()}"

    def _swap(self, task: Task, expected: str, desired: str) -> str:
        """The value that the store has afterwards."""
        store: Any = process_group_store()
        try:
            return store.compare_set("/".join(("hotops", *task.key)), expected, desired).decode() if store else desired
        except RuntimeError:  # the process that served the store has ended
            return desired


def rank() -> int:
    return torch.distributed.get_rank() if process_group_store() else 0


def _answer(value: str) -> Answer | None:
    line = value.partition(" ")[2]
    return None if value.startswith(CLAIM) else Answer(Entry.parse(line) if line else None)
