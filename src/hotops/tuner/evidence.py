"""What a candidate's samples say, and how surely."""

import math
import statistics
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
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
    """One candidate's samples, by the round in which each was taken, and its host times from other problems."""

    def __init__(self, samples: dict[int, Sample], earlier_host_times: Mapping[int, float]) -> None:
        self.samples = samples
        warm = {turn: sample.host for turn, sample in samples.items() if not sample.cold}
        self.host_times = {**earlier_host_times, **warm} or {turn: sample.host for turn, sample in samples.items()}
        self._host_excesses: MutableMapping[Evidence, Estimate] = weakref.WeakKeyDictionary()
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
        times = list(self.host_times.values())
        return estimate(times, HOST_NOISE * min(times))

    @cached_property
    def seconds(self) -> float:
        return sum(max(sample.device, sample.host) for sample in self.samples.values())

    def cost(self, host_weight: float = 1.0) -> float:
        return self.device.median + host_weight * self.host.median

    def least(self, host_weight: float) -> float:
        return min(sample.device + host_weight * sample.host for sample in self.samples.values())

    def excess_over(self, other: "Evidence", host_weight: float) -> Estimate:
        host = self.host_excess_over(other) if host_weight else Estimate(0.0, 0.0)
        return Estimate(
            self.device.median - other.device.median + host_weight * host.median,
            math.hypot(self.device.error, other.device.error, host_weight * host.error),
        )

    def host_excess_over(self, other: "Evidence") -> Estimate:
        """The host's speed drifts, so its times are compared round by round and scaled to its usual speed."""
        if other not in self._host_excesses:
            pairs = [(ours, other.host_times[i]) for i, ours in self.host_times.items() if i in other.host_times]
            pairs = pairs or [(self.host.median, other.host.median)]
            usual = statistics.median(map(sum, pairs))
            gaps = [(ours - theirs) * usual / (ours + theirs or 1.0) for ours, theirs in pairs]
            self._host_excesses[other] = estimate(gaps, HOST_NOISE * math.hypot(self.host.median, other.host.median))
        return self._host_excesses[other]

    def __str__(self) -> str:
        parts = [f"{len(self)} calls"]
        clocks = {"device": [sample.device for sample in self.samples.values()], "host": self.host_times.values()}
        for clock, seconds in clocks.items():
            times = [1e6 * each for each in seconds]
            if any(times):
                parts.append(
                    f"{clock} us: {getattr(self, clock)}, min {min(times):.1f}, max {max(times):.1f}, "
                    f"mean {statistics.fmean(times):.1f}, standard deviation {statistics.pstdev(times):.1f}"
                )
        return "; ".join(parts)
