"""One timer of each kind (wall clock, events, graph replay), and the stopwatch that applies them to candidates."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.runtime import graphs, machine, pacing
from hotops.tuner.arguments import Arguments, Candidate, differentiable
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.log import raised
from hotops.tuner.scratch import Rotation

HEAD_START = 1.6
"""How far the GPU is kept behind the host, in units of the host time that a call is expected to take."""
BACKLOG = 4
CAPTURED_CALLS = 6
MAX_HOST_SECONDS = 0.02
"""Past this, stalling the GPU costs more than it is worth."""
MAX_MISSES = 3
"""A call that the GPU overtakes this many times running, after ever longer stalls, synchronises with the GPU."""


class Sample(NamedTuple):
    """Seconds for one call."""

    device: float
    host: float
    gapless: bool = False
    """Whether the GPU never waited for the host, so that `device` is what a graph replay would take."""
    cold: bool = False
    """Whether it was the first after a wait, when the host takes up to twice as long."""

    @property
    def seconds(self) -> float:
        return self.device + self.host


Call = Callable[[], object]
Timer = Callable[[], float]
"""Takes one measurement, in seconds a call."""
Measure = Callable[[Sequence[str]], Sequence[Sample | None]]


class Disqualified(Exception):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name, self.reason = name, reason


def wall_time(call: Call, device: torch.device) -> Sample:
    """Synchronises around the call. The device's time is what is left when it returns, so the two add up."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    if stream is not None:
        stream.synchronize()
    start = time.perf_counter()
    call()
    returned = time.perf_counter()
    if stream is None:
        return Sample(0.0, returned - start)
    stream.synchronize()
    return Sample(time.perf_counter() - returned, returned - start)


def wall_timer(calls: Sequence[Call], device: torch.device) -> Timer:
    """Times `calls` in an eager loop, host included."""
    return lambda: wall_time(partial(_call_each, calls), device).seconds / len(calls)


class EventTimer:
    """Puts each call between two events on the current stream, and synchronises only in `read`.

    A GPU that is ahead of the host idles between a call's launches, and the events would time that. So
    it is stalled until the whole call is queued, and the first event tells whether that worked.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)
        self._flush = pacing.instruction_cache_flush(device)
        self._idle: list[torch.cuda.Event] = []
        self._queued: list[tuple[torch.cuda.Event, torch.cuda.Event, float, bool]] = []
        self._busy_until = 0.0
        pacing.cycles_a_second(device)

    def time(self, call: Call, expected: Sample) -> None:
        start, end = self._event(), self._event()
        now = time.perf_counter()
        # The host is at its slowest just after a wait.
        due = now + (HEAD_START if self._queued else 2 * HEAD_START) * expected.host + 5e-5
        if due > self._busy_until and not self._is_far_behind():
            pacing.stall(self._device, due - max(now, self._busy_until))
        if self._flush:
            self._flush()
        start.record(self._stream)
        began = time.perf_counter()
        call()
        host = time.perf_counter() - began
        end.record(self._stream)
        gapless = not start.query()
        self._queued.append((start, end, host, gapless))
        self._busy_until = max(due, self._busy_until) + expected.device if gapless else 0.0

    def read(self) -> list[Sample]:
        queued, self._queued, self._busy_until = self._queued, [], 0.0
        if queued:
            queued[-1][1].synchronize()
        self._idle += [event for start, end, _, _ in queued for event in (start, end)]
        return [
            Sample(start.elapsed_time(end) / 1e3, host, gapless, cold=i == 0)
            for i, (start, end, host, gapless) in enumerate(queued)
        ]

    def _is_far_behind(self) -> bool:
        """Whether the GPU has a backlog, as when another process is using it. A stall would then only waste time."""
        return len(self._queued) >= BACKLOG and not self._queued[-BACKLOG][0].query()

    def _event(self) -> torch.cuda.Event:
        return self._idle.pop() if self._idle else torch.cuda.Event(enable_timing=True)


def event_timer(call: Call, count: int, device: torch.device) -> Timer:
    """Times the device alone, over a `call` that queues `count` calls at little cost to the host."""
    events = EventTimer(device)

    def measure() -> float:
        events.time(call, Sample(0.0, 1e-4))
        return events.read()[0].device / count

    return measure


def graph_timer(calls: Sequence[Call], pool: graphs.Pool) -> Timer:
    """Times a graph replay of `calls`, each of which has run before."""
    replay, _ = pool.capture(partial(_call_each, calls))
    replay()
    # The graph reads the memory of their operands, but does not keep it alive.
    return event_timer(lambda: (replay(), calls), len(calls), pool.device)


def medians(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """The timers take turns, so that drift falls on all alike."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


class Stopwatch:
    """Times one problem's candidates, forward and backward, each with the timer that suits it."""

    def __init__(
        self,
        candidates: Mapping[str, Candidate],
        args: Arguments,
        grads: Sequence[Tensor],
        device: torch.device,
        limits: Limits,
    ) -> None:
        self._candidates, self._device, self._limits = candidates, device, limits
        rotated = machine.cache_bytes(device) if limits.rotated_bytes is None else limits.rotated_bytes
        self._operands = Rotation((args, tuple(grads)), rotated)
        self._events = EventTimer(device) if device.type == "cuda" else None
        self._recent: dict[str, list[Sample]] = {name: [] for name in candidates}
        self._misses = dict.fromkeys(candidates, 0.0)

    def warm_up(self, name: str, deadline: Deadline) -> float:
        """The first call compiles, loads and allocates. Returns its seconds, which later calls will not exceed."""
        first = self._block_on(name)
        calls, end = 0, time.perf_counter() + self._limits.warmup_seconds
        while calls < self._limits.warmup_calls and time.perf_counter() < end:
            deadline.require()
            self._block_on(name)
            calls += 1
        return first.seconds

    def measure(self, names: Sequence[str]) -> list[Sample | None]:
        """A call to each, in that order. None stands for one that came out with gaps, and should be made again."""
        queued = [i for i, name in enumerate(names) if self._events and self._misses[name] < MAX_MISSES]
        samples = dict(zip(queued, self._queue([names[i] for i in queued]), strict=True))
        return [samples[i] if i in samples else self._block_on(name) for i, name in enumerate(names)]

    def captured(self, names: Sequence[str]) -> Measure:
        """Like `measure`, but of graph replays. The candidates must be fit for capture."""
        pool = graphs.Pool(self._device)
        with _undisturbed():
            timers = {name: graph_timer([self.step(name) for _ in range(CAPTURED_CALLS)], pool) for name in names}
        return lambda names: [Sample(timers[name](), 0.0, gapless=True) for name in names]

    def step(self, name: str) -> Call:
        """One call, on the next operands."""
        args, grads = next(self._operands)
        return partial(_step, name, self._candidates[name], args, list(differentiable(args).values()), grads)

    def _block_on(self, name: str) -> Sample:
        with _undisturbed():
            return wall_time(self.step(name), self._device)

    def _queue(self, names: Sequence[str]) -> list[Sample | None]:
        if self._events is None:
            return []
        expected = {name: self._expected(name) for name in set(names)}
        steps = [(self.step(name), expected[name]) for name in names]
        try:
            with _undisturbed():
                for step in steps:
                    self._events.time(*step)
        finally:
            samples = self._events.read()
        return [self._accepted(name, sample) for name, sample in zip(names, samples, strict=True)]

    def _expected(self, name: str) -> Sample:
        recent = self._recent[name][-5:]
        if not recent:
            return Sample(0.0, 4e-4)
        device = min((sample.device for sample in recent if sample.gapless), default=0.0)
        host = max(statistics.median(sample.host for sample in recent), recent[-1].host * bool(self._misses[name]))
        return Sample(device, min(host, MAX_HOST_SECONDS))

    def _accepted(self, name: str, sample: Sample) -> Sample | None:
        self._recent[name].append(sample)
        was_queued = any(each.gapless for each in self._recent[name])
        if not was_queued and sample.host > MAX_HOST_SECONDS:
            self._misses[name] = MAX_MISSES
            return Sample(max(0.0, sample.device - sample.host), sample.host)
        # For a call that has been queued whole before, a miss is more likely the host's hiccup.
        self._misses[name] = 0 if sample.gapless else self._misses[name] + (0.1 if was_queued else 1)
        return sample if sample.gapless else None


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Waking autograd's thread takes longer than most backwards, and a garbage collection far longer."""
    with graphs.no_collection(), torch.autograd.set_multithreading_enabled(False):
        yield


def _call_each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _step(name: str, run: Candidate, args: Arguments, leaves: list[Tensor], grads: Sequence[Tensor]) -> None:
    try:
        outputs = run(*args)
        if grads:
            torch.autograd.grad(list(differentiable(outputs).values()), leaves, grads, allow_unused=True)
    except Exception as error:
        raise Disqualified(name, raised(error)) from error
