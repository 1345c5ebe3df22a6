"""The race between one problem's candidates. It sees only names and samples, so recorded ones can be replayed.

One set of samples settles two questions: what is cheapest in eager use, and what under graph replay.
"""

import itertools
from collections.abc import Callable, Sequence

from hotops.tuner.evidence import Evidence
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.log import one_line
from hotops.tuner.timers import Sample

MARGIN = 0.01
"""A challenger must be cheaper by this share, and by the standard error on top."""
SURE = 3.0
"""Standard errors that end a question."""

HOPELESS = 3.0
LONGEST_INTERRUPTION = {True: 0.005, False: 0.05}
"""Seconds, for gapless samples and for others. One call that is slower by more is no accident."""
FAR_BEHIND = 1.3

Measure = Callable[[Sequence[str]], Sequence[Sample | None]]


class Disqualified(Exception):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name, self.reason = name, reason

    @classmethod
    def by(cls, name: str, error: Exception) -> "Disqualified":
        return cls(name, f"raised {one_line(error)}"[:200])


class Race:
    """Earlier names are incumbents to later ones."""

    def __init__(self, names: Sequence[str], measure: Measure, limits: Limits) -> None:
        self.names = list(names)
        self.evidence: dict[str, Evidence] = {}
        self.skipped: dict[str, str] = {}
        self._measure, self._limits = measure, limits
        self._rounds = itertools.count(1)

    def disqualify(self, fault: Disqualified) -> None:
        self.names.remove(fault.name)
        self.evidence.pop(fault.name, None)
        self.skipped[fault.name] = fault.reason

    def screen(self, name: str, deadline: Deadline) -> None:
        """A first sample, by itself, as nothing is yet known of how long it takes."""
        while name not in self.evidence:
            deadline.require()
            self._take([(0, name)])

    def run(self, deadline: Deadline) -> None:
        """Races the screened candidates until the order is settled, or a limit is reached."""
        while field := self._field():
            seconds = [self.evidence[name].cost(replay=False) for name in field]
            # There and back again, so that no candidate always follows the same one.
            laps = 1 if min(len(self.evidence[name]) for name in field) == 1 else 2
            if not self._has_room(field, laps) or laps * sum(seconds) >= deadline.left:
                laps = 1
            if not self._has_room(field, laps):
                return
            deadline.require(laps * sum(seconds))
            orders = [field[::-1], field][:laps]
            self._take([(i, name) for order, i in zip(orders, self._rounds, strict=False) for name in order])

    def winner(self, replay: bool) -> str | None:
        """The first candidate that the cheapest does not displace."""
        contenders = self._contenders(replay)
        return next((name for name in contenders if self._lead(contenders, name, replay, errors=1) <= 0), None)

    def _take(self, turns: list[tuple[int, str]]) -> None:
        samples = {name: dict(self.evidence[name].samples) if name in self.evidence else {} for _, name in turns}
        for (turn, name), sample in zip(turns, self._measure([name for _, name in turns]), strict=True):
            if sample:
                samples[name][turn] = sample
        self.evidence |= {name: Evidence(each) for name, each in samples.items() if each}

    def _has_room(self, field: list[str], laps: int) -> bool:
        return all(
            len(each) + laps <= self._limits.calls and each.seconds * (1 + laps / len(each)) <= self._limits.seconds
            for each in (self.evidence[name] for name in field)
        )

    def _field(self) -> list[str]:
        """The contenders in every question that is still open."""
        questions = ((self._contenders(replay), replay) for replay in (False, True))
        racing = {name for names, replay in questions if not self._is_settled(names, replay) for name in names}
        return [name for name in self.names if name in racing]

    def _contenders(self, replay: bool) -> list[str]:
        """Worked out afresh from all the samples, so one that was dropped by bad luck can come back."""
        names = [name for name in self.names if name in self.evidence]
        names = [name for name in names if self.evidence[name].replayable or not replay]
        if not names:
            return []
        leader = self.evidence[self._leader(names, replay)]
        return [
            name
            for name in names
            if len(self.evidence[name]) < self._samples_needed(self.evidence[name], leader, replay)
            or self._lead(names, name, replay, errors=SURE) <= 0
        ]

    def _samples_needed(self, evidence: Evidence, leader: Evidence, replay: bool) -> int:
        """To drop a candidate. On a shared GPU, several in a row may have been interrupted."""
        least, best = evidence.least(replay), leader.cost(replay)
        if least > HOPELESS * best and least - best > LONGEST_INTERRUPTION[evidence.replayable]:
            return 1
        if any(each.was_interrupted for each in self.evidence.values()):
            return 8
        return 2 if least > FAR_BEHIND * best else 4

    def _is_settled(self, contenders: list[str], replay: bool) -> bool:
        """Whether the first of them is sure to keep its place."""
        if len(contenders) < 2:
            return True
        incumbent, *challengers = (self.evidence[name] for name in contenders)
        for challenger in challengers:
            excess = incumbent.excess_over(challenger, replay)
            if excess.median + SURE * excess.error > MARGIN * challenger.cost(replay):
                return False
            if len(challenger) < self._samples_needed(challenger, incumbent, replay):
                return False
        return True

    def _leader(self, names: list[str], replay: bool) -> str:
        return min(names, key=lambda name: self.evidence[name].cost(replay))

    def _lead(self, names: list[str], name: str, replay: bool, errors: float) -> float:
        """The cheapest's lead over `name`, less the margin and that many standard errors."""
        leader = self.evidence[self._leader(names, replay)]
        excess = self.evidence[name].excess_over(leader, replay)
        return excess.median - errors * excess.error - MARGIN * leader.cost(replay)
