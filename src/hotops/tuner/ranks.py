"""Divides problems among the ranks of a job, through the store behind torch.distributed.

There is no collective, so ranks may meet different problems, in any order, and a rank may tune alone. Each
problem has one value in the store, changed only by compare-and-set: a rank's claim, and then the answer that
every rank takes. An answer short of a full result holds only for the round of tuning that gave it.
"""

import atexit
import time
from typing import Any, NamedTuple

import torch

from hotops.runtime.modes import process_group_store
from hotops.tuner.entry import FULL, Entry, Key
from hotops.tuner.limits import Deadline
from hotops.tuner.results import Results
from hotops.tuner.task import Task

CLAIM = "rank "
POLL_SECONDS = 0.01
MAX_WAIT_SECONDS = 300
"""A rank that has been silent for this long is not waited for, whatever the budget."""

_awaited: dict[Key, Results] = {}
"""Problems that another rank has claimed, and where their results are to go."""


class Answer(NamedTuple):
    round: int
    entry: Entry | None


def rank() -> int:
    return torch.distributed.get_rank() if process_group_store() else 0


def claim(task: Task, round: int, results: Results) -> bool:
    """Whether the problem is this rank's, as it always is with no others. If not, `collect` gets the answer."""
    found = _swap(task.key, "", _claim())
    answer = _answer(found)
    is_open = answer and not (answer.entry and answer.entry.search == FULL)
    if answer and is_open and (answer.round < round or results.find(task, FULL)):
        found = _swap(task.key, found, _claim())
    if found == _claim():
        _awaited.pop(task.key, None)
        return True
    _awaited[task.key] = results
    return False


def publish(task: Task, round: int, entry: Entry | None) -> None:
    _swap(task.key, _claim(), f"{round} {entry.line if entry else ''}")


def is_awaited(key: Key) -> bool:
    return key in _awaited


def collect(key: Key, seconds: float) -> Answer | None:
    """Saves another rank's answer. None if it has not come in that time; it is then still awaited."""
    deadline = Deadline(min(seconds, MAX_WAIT_SECONDS))
    while not (answer := _answer(_swap(key, "", "0 "))):
        if deadline.left <= 0:
            return None
        time.sleep(POLL_SECONDS)
    results = _awaited.pop(key, None)
    if results and answer.entry:
        results.save(answer.entry, deadline)
    return answer


@atexit.register
def collect_all(seconds: float = 0.0) -> None:
    deadline = Deadline(seconds)
    for key in list(_awaited):
        collect(key, deadline.left)


def _claim() -> str:
    return f"{CLAIM}{rank()}"


def _swap(key: Key, expected: str, desired: str) -> str:
    """The value that the store has afterwards."""
    store: Any = process_group_store()
    try:
        return store.compare_set("/".join(("hotops", *key)), expected, desired).decode() if store else desired
    except RuntimeError:  # the process that served the store has ended
        return desired


def _answer(value: str) -> Answer | None:
    round, _, line = value.partition(" ")
    return None if value.startswith(CLAIM) else Answer(int(round), Entry.parse(line) if line else None)
