"""The race between one problem's candidates. It sees only names and samples, so recorded ones can be replayed.

One set of samples settles two questions: what is cheapest in eager use, and what under graph replay.
"""

import itertools
from collections.abc import Callable, Sequence

from hotops.tuner.evidence import Evidence
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.timers import Sample

MARGIN = 0.01
"""A challenger must be cheaper by this share, and by the standard error on top."""
SURE = 3.0
"""Standard errors that end a question."""
TRADE = 3.0
"""An eager call costs its device time plus its host time. But a model is bound by just one of the two, and which is
not known here. So the incumbent is traded for more of one only where it saves this many times as much of the other."""

HOPELESS = 3.0
LONGEST_INTERRUPTION = {True: 0.005, False: 0.05}
"""Seconds, for gapless samples and for others. A call that is slower by more, as its warm-up was, is no accident."""
FAR_BEHIND = 1.15

HOST_SAMPLES = 64
"""Shared among problems. More would resolve less than the host's speed changes from one second to the next."""

BATCH_SECONDS = 0.008
"""The most to queue before looking at the samples, unless two laps take longer."""

Measure = Callable[[Sequence[str]], Sequence[Sample | None]]
HostTimes = dict[str, dict[int, float]]
"""By candidate and round."""

_rounds = itertools.count(1)


class Disqualified(Exception):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name, self.reason = name, reason


class Race:
    """Earlier names are incumbents to later ones.

    Queueing a call for a GPU costs the host the same at any size, and is far noisier to measure than the
    call itself. So problems that differ only in size can be given the same `host_times`, which each adds to.
    """

    def __init__(
        self, names: Sequence[str], measure: Measure, limits: Limits, host_times: HostTimes | None = None
    ) -> None:
        self.names = list(names)
        self.evidence: dict[str, Evidence] = {}
        self.skipped: dict[str, str] = {}
        self.first_calls: dict[str, float] = {}
        """Seconds for each candidate's warm-up call, where known."""
        self._measure, self._limits = measure, limits
        self._shared = {} if host_times is None else host_times
        self._earlier = dict(self._shared)
        self._batches = itertools.count(1)

    def disqualify(self, fault: Disqualified) -> None:
        self.names.remove(fault.name)
        self.evidence.pop(fault.name, None)
        self.skipped[fault.name] = fault.reason

    def screen(self, names: Sequence[str], deadline: Deadline) -> None:
        """Takes a first sample of each."""
        while missing := [name for name in names if name not in self.evidence]:
            deadline.require()
            turn = next(_rounds)
            self._take([(turn, name) for name in missing])

    def run(self, deadline: Deadline, replayed_later: Callable[[], Sequence[str]] = tuple) -> None:
        """Races the screened candidates until the order is settled, or a limit is reached.

        The order under replay among `replayed_later()` is left open.
        """
        while field := self._field(replayed_later()):
            lap = sum(self.evidence[name].cost() for name in field)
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
            self._take([(i, name) for order, i in zip(orders, _rounds, strict=False) for name in order])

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
            self.evidence[name] = evidence = Evidence(samples[name], self._earlier.get(name, {}))
            if evidence.replayable:
                self._shared[name] = dict(list(evidence.host_times.items())[-2 * HOST_SAMPLES :])

    def _laps(self, field: list[str], lap: float) -> int:
        """For the next batch. Batches grow, as each costs a wait for the GPU and a cold start."""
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
        least, best = evidence.least(host_weight=not replay), self.evidence[leader].cost(host_weight=not replay)
        twice = min(least, self.first_calls.get(name, least))
        if twice > HOPELESS * best and twice - best > LONGEST_INTERRUPTION[evidence.replayable]:
            return 1
        if evidence.least(host_weight=0) > min(each.shortest_interruption for each in self.evidence.values()):
            return 6
        return 2 if least > FAR_BEHIND * best else 4

    def _is_settled(self, contenders: list[str], replay: bool) -> bool:
        """Whether the first of them is sure to keep its place, or more samples would not tell."""
        for name in contenders[1:]:
            first, challenger = self.evidence[contenders[0]], self.evidence[name]
            if min(len(first), len(challenger)) < self._samples_needed(name, contenders[0], replay):
                return False
            shared_rounds = first.host_times.keys() & challenger.host_times.keys()
            exhausted = not replay and challenger.replayable and len(shared_rounds) >= HOST_SAMPLES
            if self._is_behind(contenders[0], name, replay, errors=-SURE) and not exhausted:
                return False
        return True

    def _leader(self, names: list[str], replay: bool) -> str:
        """By direct comparisons, as candidates that ran in different rounds met a host of different speed."""
        leader = names[0]
        for name in names[1:]:
            if self.evidence[leader].excess_over(self.evidence[name], host_weight=not replay).median > 0:
                leader = name
        return leader

    def _is_behind(self, name: str, rival: str, replay: bool, errors: float) -> bool:
        """By more than the margin and that many standard errors."""
        ours, theirs = self.evidence[name], self.evidence[rival]
        weights = [0.0 if replay else 1.0]
        if not replay and name == self.names[0] and ours.replayable and theirs.replayable:
            # Other layers' kernels can hide any host time. Device time hides only in a model of calls like this one.
            weights += [1 / TRADE, TRADE] if ours.host.median > ours.device.median else [1 / TRADE]
        excesses = ((ours.excess_over(theirs, weight), theirs.cost(weight)) for weight in weights)
        return name != rival and all(gap.median - errors * gap.error > MARGIN * cost for gap, cost in excesses)
