"""Spending a budget: on a list of problems, the costliest first, or on problems as they are met."""

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hotops.runtime import compiling, machine
from hotops.runtime.randomness import is_only_thread
from hotops.tuner import log, ranks, state
from hotops.tuner.entry import FULL, Entry, Key
from hotops.tuner.limits import OUT_OF_MEMORY, OUT_OF_TIME, Deadline, Limits, OutOfTime
from hotops.tuner.results import Results, users_results
from hotops.tuner.settings import check_settings, mode
from hotops.tuner.task import Task
from hotops.tuner.trial import GRACE_SECONDS, NotTuned, compile_jobs, trial, waves

DETERMINISTIC = "nothing is tuned in deterministic mode, as a race can end either way"

_rounds = itertools.count(1)


class Outcome(NamedTuple):
    task: Task
    entry: Entry | None
    status: str


def checked_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"the budget must be a number of seconds, not {budget!r}")
    if not float(budget) >= 0:
        raise ValueError(f"the budget must be zero or more seconds, not {budget!r}")
    return float(budget)


class Session:
    """Tunes problems, or takes them from the results file or from another rank. Each result is saved at once."""

    def __init__(self, results: Results, round: int | None = None) -> None:
        check_settings()
        self._results, self._limits = results, Limits.from_environment()
        self._round = next(_rounds) if round is None else round

    def tune_all(self, tasks: Sequence[Task], deadline: Deadline) -> list[Outcome]:
        """In the order given, which is the costliest first."""
        outcomes: list[Outcome | None] = []
        self._limits = replace(self._limits, may_capture=is_only_thread())  # and no training step is under way
        with state.turn_to_measure() as may_measure, _progress(len(tasks)) as bar:
            if not may_measure:
                return [Outcome(task, None, "nothing is tuned during graph capture or other tuning") for task in tasks]
            try:
                for task in self._compiled(tasks, deadline):
                    bar.set_postfix_str(task.operator.name, refresh=False)
                    outcomes.append(self._attempt(task, deadline))
                    bar.update()
                late = Deadline(deadline.left + GRACE_SECONDS)
                return [each or self._adopt(task, late) for task, each in zip(tasks, outcomes, strict=True)]
            finally:
                self._results.flush(deadline)
                state.reconsider_choices()
                torch.cuda.empty_cache()

    def _compiled(self, tasks: Sequence[Task], deadline: Deadline) -> Iterator[Task]:
        def add_jobs(task: Task, jobs: compiling.Jobs) -> None:
            if deadline.left > 0 and not self._results.find(task, FULL):
                compile_jobs(task, task.order, jobs)

        for wave, jobs in waves(tasks, add_jobs, machine.cores()):
            compiling.compile_all(jobs, None if deadline.left == math.inf else deadline.left)
            yield from wave

    def _attempt(self, task: Task, deadline: Deadline) -> Outcome | None:
        """None if another rank has taken the problem."""
        if not ranks.claim(task, self._round, self._results):
            return None
        entry = None
        try:
            outcome = self._solve(task, deadline)
            if entry := outcome.entry:
                self._results.save(entry, deadline)
        finally:
            ranks.publish(task, self._round, entry)
        return outcome

    def _solve(self, task: Task, deadline: Deadline) -> Outcome:
        if entry := self._results.find(task, FULL):
            return Outcome(task, entry, "known")
        if torch.are_deterministic_algorithms_enabled():
            log.warn_once(DETERMINISTIC)
            return Outcome(task, None, DETERMINISTIC)
        try:
            deadline.require()
            (task,) = self._compiled([task], deadline)
            deadline.require()
            log.say(2, f"{task}: searching {', '.join(task.order)}")
            with trial(task, self._limits) as under_way:
                entry = under_way.tune(task.order, FULL, deadline)
        except (NotTuned, OutOfTime) as failure:
            log.say(2, f"{task}: not tuned: {failure}")
            return Outcome(task, None, str(failure))
        return Outcome(task, entry, "tuned" if entry.search == FULL else f"tuned in part: {under_way.hindrance}")

    def _adopt(self, task: Task, deadline: Deadline) -> Outcome:
        answer = ranks.collect(task.key, deadline.left)
        if answer and answer.entry:
            return Outcome(task, answer.entry, "from another rank")
        return Outcome(task, None, "another rank took it, and has no result" + " yet" * (answer is None))


class OnlineSession(Session):
    """Tunes each problem as it is first met. Only time spent on that counts against the budget."""

    def __init__(self, budget: float, round: int | None = None) -> None:
        super().__init__(users_results(), round)
        self._left = budget
        self._met: set[Key] = set()
        self._bar: Any = None

    @contextmanager
    def spending(self) -> Iterator[Deadline]:
        deadline = Deadline(self._left)
        try:
            yield deadline
        finally:
            self._left = deadline.left

    def meet(self, task: Task) -> bool:
        """False if it may not measure just now. If another rank has the problem, this one goes on to the next."""
        if task.key in self._met:
            return True
        with state.turn_to_measure() as may_measure:
            if may_measure and task.key not in self._met:
                with self.spending() as deadline:
                    outcome = self._attempt(task, deadline)
                if not (outcome and outcome.status == OUT_OF_MEMORY):
                    self._met.add(task.key)
                if outcome:
                    self._show(outcome)
        return may_measure

    def finish(self) -> None:
        with self.spending() as deadline:
            ranks.collect_all(deadline.left + GRACE_SECONDS)
            self._results.flush(deadline)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, outcome: Outcome) -> None:
        if outcome.status.startswith("tuned"):
            self._bar = _progress(None) if self._bar is None else self._bar
            self._bar.update()
        elif outcome.status == OUT_OF_TIME:
            log.say(1, f"{outcome.task}: {OUT_OF_TIME}")
        elif outcome.entry is None and outcome.status != DETERMINISTIC:
            log.warn_once(f"{outcome.task.operator.name} is not tuned: {outcome.status}")


_online: list[OnlineSession] = []
_unbounded: dict[Results, OnlineSession] = {}


@contextmanager
def tuning(budget: float = 60) -> Iterator[None]:
    """Tunes the problems that any thread meets inside the `with`, for at most `budget` seconds in all.

    Your own code's time does not count. Among ranks, one runs the default while another tunes, and takes a late answer
    on its next call. A race that runs out of memory is tried again after 50 times as long as it took. A choice that was
    made inside a checkpoint, or recorded in a graph, stays until you next tune.
    """
    session = OnlineSession(checked_budget(budget))
    users_results().require_acceptable()
    _online.append(session)
    state.reconsider_choices()
    try:
        yield
        session.finish()
    finally:
        _online.remove(session)
        session.close()
        state.reconsider_choices()


def online_session() -> OnlineSession | None:
    if session := next(reversed(_online), None):
        return session
    if mode() != "tune":
        return None
    if users_results() not in _unbounded:
        _unbounded[users_results()] = OnlineSession(math.inf, round=0)
    return _unbounded[users_results()]


def _progress(total: int | None) -> Any:
    return log.progress(total, is_wanted=not ranks.rank(), desc="hotops: tuning", unit=" problems")
