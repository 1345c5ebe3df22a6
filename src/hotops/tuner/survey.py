"""Finds the problems that some code meets and what each costs, compiling and tuning nothing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hotops.runtime.modes import process_group_store
from hotops.tuner import scratch, state
from hotops.tuner.arguments import map_tensors
from hotops.tuner.entry import Key
from hotops.tuner.limits import Deadline, OutOfTime
from hotops.tuner.task import Task
from hotops.tuner.timers import BlockingTimer

_current: ContextVar["Survey | None"] = ContextVar("hotops.survey", default=None)


@dataclass
class Sighting:
    task: Task
    calls: int = 0
    seconds: list[float] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return self.calls * min(self.seconds, default=0.0)


class Survey:
    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._sightings: dict[Key, Sighting] = {}
        self.obstacles = Counter[str]()
        """Calls that leave nothing to choose, by the reason."""
        self.depth = 0
        """How many operator calls are under way."""

    def costliest_first(self) -> list[Sighting]:
        return sorted(self._sightings.values(), key=lambda sighting: -sighting.cost)

    def stop_if_late(self, needed: float = 0.0) -> None:
        # Other ranks may be waiting in a collective further on.
        if self._deadline.left <= needed and process_group_store() is None:
            raise OutOfTime

    def run(self, task: Task, *args: Any) -> Any:
        """Makes the call with the baseline, and times that."""
        self.stop_if_late()
        sighting = self._sightings.setdefault(task.key, Sighting(task))
        run, outputs = task.candidates[task.operator.baseline], []
        self.depth += 1
        try:
            with task.operator.sandbox(task.device):
                if not sighting.calls:
                    task.values = task.values and map_tensors(scratch.copy, task.values)
                    if task.device.type == "cuda":  # loading a kernel takes far longer than running it
                        task.operator.on_scratch(run)(*map_tensors(scratch.copy, args))
                sample = BlockingTimer(task.device).time(lambda: outputs.append(run(*args)))
        finally:
            self.depth -= 1
        sighting.calls += 1
        sighting.seconds.append(sample.device + sample.host)
        return outputs.pop()


@contextmanager
def surveying(deadline: Deadline) -> Iterator[Survey]:
    survey = Survey(deadline)
    token = _current.set(survey)
    state.reconsider_choices()
    try:
        yield survey
    finally:
        _current.reset(token)


def current_survey() -> Survey | None:
    return _current.get()
