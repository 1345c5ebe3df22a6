"""Two ways to time a call. Both keep the host's time apart from the device's."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from hotops.runtime import pacing

HEAD_START = 1.6
"""How far the GPU is kept behind the host, in units of the host time that a call is expected to take."""
BACKLOG = 4


class Sample(NamedTuple):
    """Seconds for one call."""

    device: float
    host: float
    gapless: bool = False
    """Whether the GPU never waited for the host, so that `device` is what a graph replay would take."""
    cold: bool = False
    """Whether it was the first after a wait, when the host takes up to twice as long."""


class BlockingTimer:
    """Waits for the device around each call. It serves the CPU, and calls that wait for the GPU themselves.

    Its device time is what is left when the call returns, so that the two times add up to the whole.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def time(self, call: Callable[[], object]) -> Sample:
        self._wait()
        start = time.perf_counter()
        call()
        returned = time.perf_counter()
        if self._device.type != "cuda":
            return Sample(0.0, returned - start)
        self._wait()
        return Sample(time.perf_counter() - returned, returned - start)

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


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

    def time(self, call: Callable[[], object], expected: Sample) -> None:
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
        """As when another process has the GPU. A stall would then only waste this one's next turn."""
        return len(self._queued) >= BACKLOG and not self._queued[-BACKLOG][0].query()

    def _event(self) -> torch.cuda.Event:
        return self._idle.pop() if self._idle else torch.cuda.Event(enable_timing=True)
