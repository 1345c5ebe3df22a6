"""The race between one problem's candidates. It sees only names and samples, so recorded ones can be replayed.

One set of samples settles two questions: what is cheapest in eager use (device plus host time), and what under graph
replay (device time).
"""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.timing import Disqualified, Measure, Sample

MARGIN = 0.005
"""A challenger must be cheaper by this share, and by the standard error on top.

The way of timing alone can move a gap by 1%, so a wider margin would keep choices that are over 2% from the best.
"""
TIE = 0.01
"""A race ends when its incumbent is sure to be within this share. Telling more would take four times the samples."""
SURE = 3.0
"""Standard errors that end a question."""

HOPELESS = 3.0
LONGEST_INTERRUPTION = {True: 0.005, False: 0.05}
"""Seconds, for gapless samples and for others. A call that is slower by more, as its warm-up was, is no accident."""
FAR_BEHIND = 1.15

BATCH_SECONDS = 0.008
"""The most to queue before looking at the samples, unless two laps take longer."""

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
    """One candidate's samples, by the round in which each was taken, and its host time by the host-cost rule."""

    def __init__(self, samples: dict[int, Sample], host_cost: float | None = None) -> None:
        self.samples = samples
        warm = {turn: sample.host for turn, sample in samples.items() if not sample.cold}
        self.host_times = warm or {turn: sample.host for turn, sample in samples.items()}
        self.host = estimate(list(self.host_times.values()), HOST_NOISE * min(self.host_times.values()))
        times = [sample.device for sample in samples.values()]
        ceiling = max(INTERRUPTED * min(times), min(times) + INTERRUPTION_SECONDS)
        undisturbed = [each for each in times if each <= ceiling]
        self.shortest_interruption = min((each - min(times) for each in times if each > ceiling), default=math.inf)
        self.replayable = all(sample.gapless for sample in samples.values())
        self.device = estimate(undisturbed, (DEVICE_NOISE if self.replayable else HOST_NOISE) * min(times))
        self.seconds = sum(max(sample.device, sample.host) for sample in samples.values())
        # Where the host does the work or waits for it, as on a CPU, only the clock can tell.
        self._host_cost = host_cost if self.replayable else None

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def elapsed(self) -> float:
        """What one more sample will take."""
        return self.device.median + self.host.median

    def cost(self, replay: bool) -> float:
        return self.device.median + self._charged(self.host.median, replay)

    def least(self, replay: bool) -> float:
        return min(sample.device + self._charged(sample.host, replay) for sample in self.samples.values())

    def _charged(self, clocked: float, replay: bool) -> float:
        return 0.0 if replay else clocked if self._host_cost is None else self._host_cost

    def excess_over(self, other: "Evidence", replay: bool) -> Estimate:
        host = Estimate(0.0, 0.0) if replay else self.host_excess_over(other)
        gap = self.device.median - other.device.median + host.median
        return Estimate(gap, math.hypot(self.device.error, other.device.error, host.error))

    def host_excess_over(self, other: "Evidence") -> Estimate:
        """The host's speed drifts, so clocked times are compared round by round and scaled to its usual speed."""
        if self._host_cost is not None and other._host_cost is not None:
            return Estimate(self._host_cost - other._host_cost, 0.0)
        pairs = [(ours, other.host_times[i]) for i, ours in self.host_times.items() if i in other.host_times]
        pairs = pairs or [(self.host.median, other.host.median)]
        usual = statistics.median(map(sum, pairs))
        gaps = [(ours - theirs) * usual / (ours + theirs or 1.0) for ours, theirs in pairs]
        return estimate(gaps, HOST_NOISE * math.hypot(self.host.median, other.host.median))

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


class Race:
    """Earlier names are incumbents to later ones.

    Queueing a call is far noisier to measure than the call itself. So `host_costs` has the seconds that the host-cost
    rule gives each candidate. A user's candidates have no rule, and their host time is clocked.
    """

    def __init__(
        self, names: Sequence[str], measure: Measure, limits: Limits, host_costs: Mapping[str, float] | None = None
    ) -> None:
        self.names = list(names)
        self.evidence: dict[str, Evidence] = {}
        self.skipped: dict[str, str] = {}
        self.first_calls: dict[str, float] = {}
        """Seconds for each candidate's warm-up call, where known."""
        self._measure, self._limits = measure, limits
        self._host_costs = host_costs or {}
        self._rounds, self._batches = itertools.count(1), itertools.count(1)

    def disqualify(self, fault: Disqualified) -> None:
        self.names.remove(fault.name)
        self.evidence.pop(fault.name, None)
        self.skipped[fault.name] = fault.reason

    def screen(self, names: Sequence[str], deadline: Deadline) -> None:
        """Takes a first sample of each."""
        while missing := [name for name in names if name not in self.evidence]:
            deadline.require()
            turn = next(self._rounds)
            self._take([(turn, name) for name in missing])

    def run(self, deadline: Deadline, replayed_later: Callable[[], Sequence[str]] = tuple) -> None:
        """Races the screened candidates until the order is settled, or a limit is reached.

        The order under replay among `replayed_later()` is left open.
        """
        while field := self._field(replayed_later()):
            lap = sum(self.evidence[name].elapsed for name in field)
            laps = self._laps(field, lap)
            if laps < 1:
                return
            deadline.require(lap)
            laps = max(1, int(min(laps, deadline.left / lap / 2))) if lap else laps
            # A batch's first call finds the caches cold, so each candidate takes its turn at that.
            start = next(self._batches) % len(field)
            order = field[start:] + field[:start]
            # There and back again, so that a drift falls on all alike.
            orders = itertools.islice(itertools.cycle([order, order[::-1]]), laps)
            self._take([(i, name) for order, i in zip(orders, self._rounds, strict=False) for name in order])

    def go_round(self, laps: int) -> None:
        """Samples every candidate that many times more, whoever leads."""
        self._take([(turn, name) for turn in itertools.islice(self._rounds, laps) for name in self.names])

    def winner(self, replay: bool) -> str | None:
        """The first candidate that the cheapest does not displace. For replay, the eager winner comes first."""
        contenders = self._contenders(replay)
        if not contenders:
            return None
        leader, favourite = self._leader(contenders, replay), self.winner(replay=False) if replay else None
        contenders.sort(key=lambda name: name != favourite)
        return next(name for name in contenders if not self._is_behind(name, leader, replay, errors=1))

    def close_under_replay(self, seconds: float) -> list[str]:
        """The candidates whose device time is within that of the least."""
        times = {name: each.device.median for name, each in self.evidence.items() if each.replayable}
        return [name for name in self.names if name in times and times[name] <= min(times.values()) + seconds]

    def _take(self, turns: list[tuple[int, str]]) -> None:
        samples = {name: dict(self.evidence[name].samples) if name in self.evidence else {} for _, name in turns}
        for (turn, name), sample in zip(turns, self._measure([name for _, name in turns]), strict=True):
            if sample:
                samples[name][turn] = sample
        for name in filter(samples.get, samples):
            self.evidence[name] = Evidence(samples[name], self._host_costs.get(name))

    def _laps(self, field: list[str], lap: float) -> int:
        """How many the next batch has. Batches grow, as each costs a wait for the GPU and a cold start."""
        racing = [self.evidence[name] for name in field]
        taken = min(map(len, racing))
        wanted = 1 if taken == 1 else 2 * max(1, int(min(taken, BATCH_SECONDS / max(lap, 1e-9)) / 2))
        calls_left = self._limits.calls - max(map(len, racing))
        time_left = min((self._limits.seconds / max(each.seconds, 1e-9) - 1) * len(each) for each in racing)
        return int(min(wanted, calls_left, time_left))

    def _field(self, replayed_later: Sequence[str]) -> list[str]:
        """The contenders in every question that is still open."""
        questions = [(self._contenders(replay), replay) for replay in (False, True)]
        if set(questions[-1][0]) <= set(replayed_later):
            questions.pop()
        racing = {name for names, replay in questions if not self._is_settled(names, replay) for name in names}
        return [name for name in self.names if name in racing]

    def _contenders(self, replay: bool) -> list[str]:
        """Worked out afresh from all the samples, so one that was dropped by bad luck can come back."""
        names = [name for name in self.names if name in self.evidence]
        names = [name for name in names if self.evidence[name].replayable or not replay]
        if not names:
            return []
        leader = self._leader(names, replay)
        return [
            name
            for name in names
            if len(self.evidence[name]) < self._samples_needed(name, leader, replay)
            or not self._is_behind(name, leader, replay, errors=SURE)
        ]

    def _samples_needed(self, name: str, leader: str, replay: bool) -> int:
        """To drop a candidate. On a shared GPU, several long calls in a row may have been interrupted."""
        evidence = self.evidence[name]
        least, best = evidence.least(replay), self.evidence[leader].cost(replay)
        twice = min(least, self.first_calls.get(name, least))
        if twice > HOPELESS * best and twice - best > LONGEST_INTERRUPTION[evidence.replayable]:
            return 1
        if evidence.least(replay=True) > min(each.shortest_interruption for each in self.evidence.values()):
            return 6
        return 2 if least > FAR_BEHIND * best else 4

    def _is_settled(self, contenders: list[str], replay: bool) -> bool:
        """Whether the first of them is sure to keep its place, or more samples would not tell."""
        for name in contenders[1:]:
            first, challenger = self.evidence[contenders[0]], self.evidence[name]
            if min(len(first), len(challenger)) < self._samples_needed(name, contenders[0], replay):
                return False
            if self._is_behind(contenders[0], name, replay, errors=-SURE, margin=TIE):
                return False
        return True

    def _leader(self, names: list[str], replay: bool) -> str:
        """By direct comparisons, as candidates that ran in different rounds met a host of different speed."""
        leader = names[0]
        for name in names[1:]:
            if self.evidence[leader].excess_over(self.evidence[name], replay).median > 0:
                leader = name
        return leader

    def _is_behind(self, name: str, rival: str, replay: bool, errors: float, margin: float = MARGIN) -> bool:
        """By more than the margin and that many standard errors."""
        gap = self.evidence[name].excess_over(self.evidence[rival], replay)
        return name != rival and gap.median - errors * gap.error > margin * self.evidence[rival].cost(replay)
