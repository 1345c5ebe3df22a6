"""A model's recordings: when to make one, which to replay, and when to drop them."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from hotops.rewrite.replay.recording import Recording
from hotops.rewrite.replay.segment import NO_ROOM, Key, Segment, Unrecordable
from hotops.runtime import memory
from hotops.runtime.modes import capturing, has_saved_tensor_hooks, in_backward, interception
from hotops.tuner import log, state

MAX_RECORDINGS = 8
"""For a segment and its parameters, over all sizes, and all forwards that wait for their backward at once."""
MEMORY = 1000
"""What has not come up for so many calls of the model is forgotten, and its memory freed."""
MAX_MOVES, SHORT_LIFE = 3, 20
"""A segment is given up once its parameters have moved so often, each within so many calls of being recorded."""
FIRST_PAUSE = 8
"""Calls before a segment that found no room is recorded again. It doubles each time, up to `MEMORY`."""

FULL = f"it has {MAX_RECORDINGS} recordings already, for other sizes or for forwards that await their backward"
MOVING = "a parameter or a buffer keeps being replaced, or given other memory"

_current: ContextVar["Shelf | None"] = ContextVar("hotops.shelf", default=None)


@dataclass
class _Kind:
    """Calls with one key. The first runs plainly, which is all the warming up that there is."""

    residents: list["weakref.ref[torch.Tensor]"]
    first_seen: int
    seen: int
    recordings: dict[Recording, int] = field(default_factory=dict)
    """With when each was last used."""

    @property
    def is_gone(self) -> bool:
        return any(each() is None for each in self.residents)


class Shelf:
    """Dynamo may share a segment between models, and never frees it, so a segment holds no recordings itself."""

    def __init__(self) -> None:
        self.calls = self.replays = 0
        """Of segments."""
        self._clock = 0
        self._lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._epoch = state.epoch
            self._kinds: dict[Key, _Kind] = {}
            self._counts = Counter[object]()
            self._moves = Counter[Segment]()
            self._refusals: dict[Segment, str] = {}
            self._pauses: dict[Segment, range] = {}

    def tick(self) -> None:
        """For each call of the model."""
        self._clock += 1
        if self._epoch != state.epoch:  # the tuner may have other winners now
            self.clear()
        elif self._clock % (MEMORY // 10) == 0:
            self.tidy()

    def tidy(self) -> None:
        """Forgets the calls that have not come up lately, or whose parameters have moved."""
        with self._lock:
            for key, kind in list(self._kinds.items()):
                is_stale = any(each.is_stale for each in kind.recordings)
                self._moves[key.segment] += is_stale and kind.seen - kind.first_seen < SHORT_LIFE
                kept = {each: used for each, used in kind.recordings.items() if self._clock - used < MEMORY}
                if is_stale or len(kept) < len(kind.recordings):  # there may be room now
                    self._refusals.clear()
                kind.recordings = {each: used for each, used in kept.items() if not each.failure}
                if is_stale or self._clock - kind.seen >= MEMORY:
                    del self._kinds[key]
            self._counts = Counter(key[:2] for key, kind in self._kinds.items() for _ in kind.recordings)

    def recover(self, error: BaseException) -> None:
        """From a call of the model that raised. It has warmed nothing up, and the next may need the graphs' memory."""
        with self._lock:
            if memory.ran_out(error):
                for segment in {key.segment for key, kind in self._kinds.items() if kind.recordings}:
                    self._refuse(segment, NO_ROOM)
                self._kinds, self._counts = {}, Counter()
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind.seen < self._clock or kind.recordings}

    def reasons(self) -> list[str]:
        """Why calls have run plainly, other than to warm up."""
        with self._lock:
            unrecorded = {key: kind for key, kind in self._kinds.items() if not kind.recordings}
            places = Counter(key[:3] for key in unrecorded)
            moves = max([*places.values(), *self._moves.values(), sum(k.is_gone for k in unrecorded.values())])
            is_full = any(self._counts[key[:2]] >= MAX_RECORDINGS for key in self._kinds)
            return [*self._refusals.values(), *[MOVING] * (moves >= MAX_MOVES), *[FULL] * is_full]

    def replay(self, segment: Segment, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs, or None if the call is to run plainly."""
        with self._lock:
            self.calls += 1
            if segment.obstacle or _passing_obstacle():
                return None
            try:
                recording = self._recording_for(segment, inputs)
            except Unrecordable as reason:
                self._refuse(segment, str(reason))
                return None
            self.replays += recording is not None
            return recording(inputs) if recording else None

    def _recording_for(self, segment: Segment, inputs: Sequence[Any]) -> Recording | None:
        key, now = segment.key(inputs), self._clock
        kind = self._kinds.get(key)
        if kind is None or (not kind.recordings and kind.is_gone):
            self._kinds[key] = _Kind([weakref.ref(inputs[i]) for i in segment.resident], now, now)
            return None

        kind.seen = now
        recording = next((each for each in kind.recordings if each.is_free), None)
        if recording is None and self._may_record(key):
            self.tidy()  # a stale recording's memory may be needed
            recording = Recording(segment, inputs)
            self._counts[key[:2]] += 1
        if recording is None:
            return None
        if recording.failure:
            self.tidy()
            raise Unrecordable(recording.failure)
        kind.recordings[recording] = now
        return recording

    def _refuse(self, segment: Segment, reason: str) -> None:
        log.say(1, f"a graph runs plainly: {reason}")
        self._refusals[segment] = reason
        if reason == NO_ROOM:
            calls = min(2 * len(self._pauses.get(segment, ())), MEMORY) or FIRST_PAUSE
            self._pauses[segment] = range(self._clock, self._clock + calls)

    def _may_record(self, key: Key) -> bool:
        if self._refusals.get(key.segment) == NO_ROOM and self._clock not in self._pauses[key.segment]:
            del self._refusals[key.segment]
        is_refused = key.segment in self._refusals or self._moves[key.segment] >= MAX_MOVES
        return not is_refused and self._counts[key[:2]] < MAX_RECORDINGS


def _passing_obstacle() -> str | None:
    """Why nothing may be replayed just now, or None."""
    if in_backward():
        return "it is called during a backward pass"
    if has_saved_tensor_hooks():
        return "a checkpoint around it, or a hook, needs to see what it saves"
    if capturing():
        return "the program is capturing a graph of its own"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    return interception()


def why_not_recorded(segment: Segment, inputs: Sequence[Any]) -> str | None:
    """Tries it, for a call that has just run plainly."""
    if reason := segment.obstacle or _passing_obstacle():
        return reason
    try:
        Recording(segment, inputs)
    except Unrecordable as failure:
        return str(failure)
    return None


@contextmanager
def replaying_from(shelf: Shelf | None) -> Iterator[None]:
    if shelf:
        shelf.tick()
    token = _current.set(shelf)
    try:
        yield
    except BaseException as error:
        if shelf:
            shelf.recover(error)
        raise
    finally:
        _current.reset(token)


def replayable(segment: Segment) -> Callable[..., Any]:
    """Runs the segment, through the shelf of the model that is being called, if that has one."""

    def run(*inputs: Any) -> Any:
        shelf = _current.get()
        outputs = shelf.replay(segment, inputs) if shelf else None
        return segment.run(*inputs) if outputs is None else outputs

    return run
