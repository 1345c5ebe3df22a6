"""Times one problem's candidates, forward and backward, each with the timer that suits it."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from hotops.runtime import machine, memory
from hotops.tuner.arguments import Arguments, Candidate, differentiable
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.log import raised
from hotops.tuner.scratch import Rotation
from hotops.tuner.search import Disqualified, Measure
from hotops.tuner.timers import BlockingTimer, EventTimer, Sample

CAPTURED_CALLS = 6
FIRST_GUESS = Sample(device=0.0, host=4e-4)
MAX_HOST_SECONDS = 0.02
"""Past this, stalling the GPU costs more than it is worth."""
MAX_MISSES = 3
"""A call that the GPU overtakes this many times running, after ever longer stalls, waits for the GPU itself."""


class Stopwatch:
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
        self._blocking = BlockingTimer(device)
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
        return first.device + first.host

    def measure(self, names: Sequence[str]) -> list[Sample | None]:
        """A call to each, in that order. None stands for one that came out with gaps, and should be made again."""
        queued = [i for i, name in enumerate(names) if self._events and self._misses[name] < MAX_MISSES]
        samples = dict(zip(queued, self._queue([names[i] for i in queued]), strict=True))
        return [samples[i] if i in samples else self._block_on(name) for i, name in enumerate(names)]

    def captured(self, names: Sequence[str]) -> Measure:
        """Like `measure`, but of graph replays. The candidates must be fit for capture."""
        events, pool, graphs = EventTimer(self._device), torch.cuda.graph_pool_handle(), {}
        for name in names:
            steps = [self.step(name) for _ in range(CAPTURED_CALLS)]
            # Not `torch.cuda.graph`, which would synchronise and empty the allocator's cache.
            with torch.cuda.stream(torch.cuda.Stream(self._device)), _undisturbed():
                graphs[name] = graph = memory.new_graph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    for step in steps:
                        step()
                finally:
                    graph.capture_end()
            graph.replay()

        def measure(names: Sequence[str]) -> list[Sample | None]:
            for name in names:
                events.time(graphs[name].replay, Sample(CAPTURED_CALLS * self._expected(name).device, 1e-4))
            return [Sample(each.device / CAPTURED_CALLS, 0.0, gapless=True) for each in events.read()]

        return measure

    def step(self, name: str) -> Callable[[], None]:
        """One call, on the next operands."""
        args, grads = next(self._operands)
        return partial(_step, name, self._candidates[name], args, list(differentiable(args).values()), grads)

    def _block_on(self, name: str) -> Sample:
        with _undisturbed():
            return self._blocking.time(self.step(name))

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
            return FIRST_GUESS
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
    collects = gc.isenabled()
    try:
        gc.disable()
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        if collects:
            gc.enable()


def _step(name: str, run: Candidate, args: Arguments, leaves: list[Tensor], grads: Sequence[Tensor]) -> None:
    try:
        outputs = run(*args)
        if grads:
            torch.autograd.grad(list(differentiable(outputs).values()), leaves, grads, allow_unused=True)
    except Exception as error:
        raise Disqualified(name, raised(error)) from error
