"""Tunes one problem: races its candidates, and checks whichever would win."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from hotops.runtime import compiling, device, memory, signals
from hotops.tuner import log, scratch, state
from hotops.tuner.arguments import Arguments, differentiable, map_tensors
from hotops.tuner.checking import CannotCheck
from hotops.tuner.entry import BRIEF, FULL, Entry
from hotops.tuner.limits import OUT_OF_MEMORY, OUT_OF_TIME, Deadline, Limits, OutOfTime
from hotops.tuner.search import Race
from hotops.tuner.task import Task, is_kernel
from hotops.tuner.timing import Disqualified, Stopwatch

GRACE_SECONDS = 0.5
"""Past the deadline, to check the leader of a race that was cut short."""
QUICK_SECONDS = 0.02
SHORT_SECONDS = 150e-6
LAUNCH_GAPS = 3e-6
"""How much of a difference in device time a graph replay may undo."""

T = TypeVar("T")


class NotTuned(Exception):
    """The message says why."""


@contextmanager
def trial(task: Task, limits: Limits) -> Iterator["Trial"]:
    """Whatever goes wrong inside, short of the deadline or an interrupt, comes out as `NotTuned`."""
    start = time.perf_counter()
    with signals.deferred():
        try:
            with scratch.isolated(task.signature, task.device), task.operator.sandbox(task.device):
                yield Trial(task, limits)
        except NotTuned:
            raise
        except Exception as error:
            if memory.ran_out(error):
                state.postpone(time.perf_counter() - start)
                raise NotTuned(OUT_OF_MEMORY) from memory.unpinned(error)
            reason = f"the reference raised {error}" if isinstance(error, CannotCheck) else log.one_line(error)
            raise NotTuned(reason) from error


def compile_jobs(task: Task, names: Sequence[str], jobs: compiling.Jobs) -> None:
    """Adds the kernels that those candidates would compile. The trial reports any that fail."""
    if not task.operator.ours or device.interpreting():
        return
    fresh = task.operator.candidates(task.problem)
    with (
        suppress(Exception),
        scratch.isolated(task.signature, task.device),
        torch.autograd.set_multithreading_enabled(False),
        compiling.dry_run(jobs),
    ):
        args = task.operands()
        for name in set(names) - {task.operator.baseline}:
            outputs = list(differentiable(fresh[name](*args)).values())
            if outputs:
                torch.autograd.grad(outputs, list(differentiable(args).values()), [y.detach() for y in outputs])


def waves(
    items: Sequence[T], add_jobs: Callable[[T, compiling.Jobs], None], size: int
) -> Iterator[tuple[list[T], compiling.Jobs]]:
    """Runs of items with `size` kernels to compile between them, so that no timing shares the host with a compiler."""
    wave: list[T] = []
    jobs: compiling.Jobs = {}
    for count, item in enumerate(items, 1):
        wave.append(item)
        add_jobs(item, jobs)
        if not 0 < len(jobs) < size or count == len(items):
            yield wave, jobs
            wave, jobs = [], {}


class Trial:
    def __init__(self, task: Task, limits: Limits) -> None:
        self.task, self.limits = task, limits
        self.candidates = {name: task.operator.on_scratch(run) for name, run in task.candidates.items()}
        self.args = task.operands()
        self.grads = self._incoming_gradients(self.args)
        self.hindrance = OUT_OF_TIME
        """Why a full search has ended as a brief one, if it has."""
        self._overtime: Deadline | None = None
        self._checked = set() if task.operator.ours else {task.operator.baseline}

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.candidates, self.args, self.grads, self.task.device, self.limits)

    def race(self, names: Sequence[str], stopwatch: Stopwatch) -> Race:
        return Race(names, stopwatch.measure, self.limits, self.task.host_seconds)

    def fault(self, name: str, deadline: Deadline) -> str | None:
        task = self.task
        checker = task.operator.checker(task.problem, self.candidates[task.operator.baseline], task.device)
        fault = checker.fault(self.candidates[name], self.args, self.grads, deadline, self.limits.bound)
        if not fault:
            self._checked.add(name)
        return fault

    def tune(self, names: Sequence[str], search: str, deadline: Deadline) -> Entry:
        """`names` begins with the incumbent."""
        stopwatch = self.stopwatch()
        race = self.race(names, stopwatch)
        while True:
            try:
                try:
                    self._warm_up(race, stopwatch, deadline)
                    choice, replay = self.winners(race, stopwatch, deadline)
                except OutOfTime:
                    search, deadline = BRIEF, self._grace(race, deadline)
                    choice, replay = race.winner(replay=False), race.winner(replay=True)
                if choice is None:
                    raise NotTuned("; ".join(f"{name} {reason}" for name, reason in race.skipped.items()))
                for name in {choice, replay or choice} - self._checked:
                    if fault := self.fault(name, deadline):
                        raise Disqualified(name, fault)
                self.task.operator.proven |= set(map(self.task.proof, self._checked))
                return self._entry(race, search, choice, replay or choice)
            except Disqualified as fault:
                if memory.ran_out(fault):
                    # A user's candidate may never fit, and must not keep the others from being tuned.
                    if self.task.operator.ours or fault.name == self.task.operator.baseline:
                        raise
                    search, self.hindrance = BRIEF, OUT_OF_MEMORY
                log.say(2, f"{self.task}: skipped {fault.name}, which {fault.reason}")
                if fault.name == self.task.operator.baseline and not self.task.operator.ours:
                    raise NotTuned(f"its first candidate {fault.reason}") from None
                race.disqualify(fault)

    def winners(self, race: Race, stopwatch: Stopwatch, deadline: Deadline) -> tuple[str | None, str | None]:
        """Races candidates that are warm: for eager use, and for graph replay."""
        race.screen(race.names, deadline)
        race.run(deadline, partial(self._too_close_to_call, race))
        choice, replay = race.winner(replay=False), race.winner(replay=True)
        if close := self._too_close_to_call(race):
            close.sort(key=lambda name: name != choice)
            replays = Race(close, stopwatch.captured(close), self.limits)
            replays.screen(close, deadline)
            replays.run(deadline)
            replay = replays.winner(replay=True)
        return choice, replay

    def _too_close_to_call(self, race: Race) -> list[str]:
        """A launch costs the GPU half a microsecond less in a graph than on a stream, which can decide a short call."""
        close, operator = race.close_under_replay(LAUNCH_GAPS), self.task.operator
        capturable = self.limits.may_capture and operator.ours and all(map(is_kernel, close))
        return close if capturable and len(close) > 1 and race.evidence[close[0]].device.median < SHORT_SECONDS else []

    def _warm_up(self, race: Race, stopwatch: Stopwatch, deadline: Deadline) -> None:
        """Quick candidates are left to be screened together. A slow one is screened with the deadline in view."""
        for name in race.names:
            if name not in race.first_calls:
                deadline.require()
                race.first_calls[name] = stopwatch.warm_up(name, deadline)
            if race.first_calls[name] > QUICK_SECONDS:
                race.screen([name], deadline)

    def _grace(self, race: Race, deadline: Deadline) -> Deadline:
        """Raises `OutOfTime` unless a little more time would give a result."""
        self._overtime = self._overtime or Deadline(max(deadline.left, 0) + GRACE_SECONDS)
        quick = [name for name in race.names if race.first_calls.get(name, math.inf) <= QUICK_SECONDS]
        race.screen(quick, self._overtime)
        baseline = race.evidence.get(self.task.operator.baseline)
        if baseline is None or len(race.evidence) < 2:
            raise OutOfTime
        self._overtime.require(4 * baseline.elapsed)  # about what a check takes
        return self._overtime

    def _entry(self, race: Race, search: str, choice: str, replay: str) -> Entry:
        for name in race.names:
            log.say(3, f"{self.task}: {name}: {race.evidence.get(name) or 'not reached'}")
        best = race.evidence[choice]
        # Host times from different rounds do not compare, so each is given by its distance from the winner's.
        hosts = {name: best.host.median + each.host_excess_over(best).median for name, each in race.evidence.items()}
        times = {
            name: [round(1e6 * each.device.median, 1), round(1e6 * max(hosts[name], 0), 1)]
            for name, each in race.evidence.items()
        }
        log.say(
            2,
            f"{self.task}: chose {choice}, device us: {best.device}, host us: {best.host}"
            + f"; under graph replay, {replay}" * (replay != choice)
            + " (a brief race)" * (search != FULL),
        )
        return self.task.entry(search, choice=choice, replay=replay, microseconds=times, skipped=race.skipped)

    def _incoming_gradients(self, args: Arguments) -> list[Tensor]:
        if not (torch.is_grad_enabled() and differentiable(args)):
            return []
        baseline = self.candidates[self.task.operator.baseline]
        return scratch.gradients_for(differentiable(baseline(*map_tensors(scratch.copy, args))))
