"""A profiling run: finds the problems that some code meets and what each costs, compiling and tuning nothing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hotops.runtime.modes import process_group_store
from hotops.runtime.scopes import setting
from hotops.tuner import scratch, state
from hotops.tuner.arguments import map_tensors
from hotops.tuner.entry import Key
from hotops.tuner.limits import Deadline, OutOfTime
from hotops.tuner.task import Task
from hotops.tuner.timing import wall_time

_current: ContextVar["ProfilingRun | None"] = ContextVar("hotops.profiling_run", default=None)


@dataclass
class Hotspot:
    task: Task
    calls: int = 0
    seconds: list[float] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return self.calls * min(self.seconds, default=0.0)


class ProfilingRun:
    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._hotspots: dict[Key, Hotspot] = {}
        self.obstacles = Counter[str]()
        """Calls that leave nothing to choose, by the reason."""
        self.depth = 0
        """How many operator calls are under way."""

    def costliest_first(self) -> list[Hotspot]:
        return sorted(self._hotspots.values(), key=lambda hotspot: -hotspot.cost)

    def stop_if_late(self, needed: float = 0.0) -> None:
        # Other ranks may be waiting in a collective further on.
        if self._deadline.left <= needed and process_group_store() is None:
            raise OutOfTime

    def run(self, task: Task, *args: Any) -> Any:
        """Makes the call with the baseline, and times that."""
        self.stop_if_late()
        hotspot = self._hotspots.setdefault(task.key, Hotspot(task))
        run, outputs = task.candidates[task.operator.baseline], []
        self.depth += 1
        try:
            with task.operator.sandbox(task.device):
                if not hotspot.calls:
                    task.values = task.values and map_tensors(scratch.copy, task.values)
                    if task.device.type == "cuda":  # loading a kernel takes far longer than running it
                        task.operator.on_scratch(run)(*map_tensors(scratch.copy, args))
                sample = wall_time(lambda: outputs.append(run(*args)), task.device)
        finally:
            self.depth -= 1
        hotspot.calls += 1
        hotspot.seconds.append(sample.seconds)
        return outputs.pop()


@contextmanager
def profiling(deadline: Deadline) -> Iterator[ProfilingRun]:
    with setting(_current, profile := ProfilingRun(deadline)):
        state.reconsider_choices()
        yield profile


def current_profiling_run() -> ProfilingRun | None:
    return _current.get()
