"""What a candidate's samples say, and how surely."""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from hotops.tuner.timers import Sample

DEVICE_NOISE = 0.01
HOST_NOISE = 0.1
"""The relative spreads to assume until there are samples enough to tell. Two or three can agree by chance."""
PRIOR_SAMPLES = 2

INTERRUPTED = 1.25
INTERRUPTION_SECONDS = 2e-4
"""A device time this many times the least, and this much above it, includes another process's turn on the GPU."""


class Estimate(NamedTuple):
    median: float
    error: float
    """The standard error of the median."""

    def __str__(self) -> str:
        low, high = (1e6 * max(0.0, self.median + side * 1.96 * self.error) for side in (-1, 1))
        return f"median {1e6 * self.median:.1f} (95% interval {low:.1f} to {high:.1f})"


def estimate(values: Sequence[float], prior_spread: float) -> Estimate:
    """By the median and its absolute deviation, which an outlier does not move."""
    count, median = len(values), statistics.median(values)
    spread = 1.4826 * statistics.median(abs(value - median) for value in values)
    variance = ((count - 1) * spread**2 + PRIOR_SAMPLES * prior_spread**2) / (count - 1 + PRIOR_SAMPLES)
    return Estimate(median, 1.2533 * math.sqrt(variance / count))


class Evidence:
    """One candidate's samples, by the round in which each was taken."""

    def __init__(self, samples: dict[int, Sample]) -> None:
        self.samples = samples
        times = [sample.device for sample in samples.values()]
        ceiling = max(INTERRUPTED * min(times), min(times) + INTERRUPTION_SECONDS)
        undisturbed = [each for each in times if each <= ceiling]
        self.shortest_interruption = min((each - min(times) for each in times if each > ceiling), default=math.inf)
        self.replayable = all(sample.gapless for sample in samples.values())
        self.device = estimate(undisturbed, (DEVICE_NOISE if self.replayable else HOST_NOISE) * min(times))

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def host(self) -> Estimate:
        times = [sample.host for sample in self.samples.values()]
        return estimate(times, HOST_NOISE * min(times))

    @cached_property
    def seconds(self) -> float:
        return sum(max(sample.device, sample.host) for sample in self.samples.values())

    def cost(self, replay: bool) -> float:
        """A model may be bound by either the host or the device, so an eager call costs the time of both."""
        return self.device.median + (0.0 if replay else self.host.median)

    def least(self, replay: bool) -> float:
        return min(sample.device + (0.0 if replay else sample.host) for sample in self.samples.values())

    def excess_over(self, other: "Evidence", replay: bool) -> Estimate:
        """Host times are compared round by round, as the host's speed drifts. The device's holds."""
        gap, error = self.device.median - other.device.median, math.hypot(self.device.error, other.device.error)
        if replay:
            return Estimate(gap, error)
        paired = [sample.host - other.samples[i].host for i, sample in self.samples.items() if i in other.samples]
        prior = HOST_NOISE * math.hypot(self.host.median, other.host.median)
        host = estimate(paired or [self.host.median - other.host.median], prior)
        return Estimate(gap + host.median, math.hypot(error, host.error))

    def __str__(self) -> str:
        parts = [f"{len(self)} calls"]
        for clock in ("device", "host"):
            times = [1e6 * getattr(sample, clock) for sample in self.samples.values()]
            if any(times):
                parts.append(
                    f"{clock} us: {getattr(self, clock)}, min {min(times):.1f}, max {max(times):.1f}, "
                    f"mean {statistics.fmean(times):.1f}, standard deviation {statistics.pstdev(times):.1f}"
                )
        return "; ".join(parts)
