"""A model's recordings: when to make one, which to replay, and when to drop them."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from hotops.rewrite.replay.recording import Recording, Unrecordable
from hotops.rewrite.replay.segment import Segment
from hotops.runtime.modes import capturing, has_saved_tensor_hooks, in_backward, interception
from hotops.tuner import log, state

MAX_RECORDINGS = 8
"""For one segment, over all sizes, and all forwards that wait for their backward at once."""
MEMORY = 1000
"""What has not come up for so many calls is forgotten, and its memory freed."""

_current: ContextVar["Shelf | None"] = ContextVar("hotops.shelf", default=None)


@dataclass
class _Kind:
    """Calls with one key. The first runs plainly, which is all the warming up that there is."""

    segment: Segment
    residents: list["weakref.ref[torch.Tensor]"]
    seen: int
    recordings: list[Recording] = field(default_factory=list)


class Shelf:
    """Dynamo may share a segment between models, and never frees it, so a segment holds no recordings itself."""

    def __init__(self) -> None:
        self.calls = self.replays = 0
        self.refusals: dict[Segment, str] = {}
        """Why a segment gets no more recordings."""
        self._kinds: dict[Hashable, _Kind] = {}
        self._counts = Counter[Segment]()
        self._epoch = state.epoch
        self._lock = threading.RLock()

    def clear(self) -> None:
        with self._lock:
            self._kinds, self._counts, self.refusals, self._epoch = {}, Counter(), {}, state.epoch

    def tidy(self) -> None:
        """Forgets the calls that have not come up lately, or whose parameters have moved."""
        with self._lock:
            self._kinds = {
                key: kind
                for key, kind in self._kinds.items()
                if self.calls - kind.seen < MEMORY and not any(each.is_stale for each in kind.recordings)
            }
            counts = Counter(kind.segment for kind in self._kinds.values() for _ in kind.recordings)
            if self._counts - counts:  # there may be room now
                self.refusals.clear()
            self._counts = counts

    def replay(self, segment: Segment, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs, or None if the call is to run plainly."""
        with self._lock:
            self.calls += 1
            if self._epoch != state.epoch:  # the tuner may have other winners now
                self.clear()
            elif self.calls % (MEMORY // 10) == 0:
                self.tidy()
            recording = None if segment.obstacle or _passing_obstacle() else self._recording_for(segment, inputs)
            if recording is None:
                return None
            self.replays += 1
            return recording(inputs)

    def _recording_for(self, segment: Segment, inputs: Sequence[Any]) -> Recording | None:
        try:
            key = segment.key(inputs)
        except RuntimeError:
            self._refuse(segment, "an input is not a dense tensor")
            return None
        kind = self._kinds.get(key)
        if kind is None or not (kind.recordings or all(each() is not None for each in kind.residents)):
            self._kinds[key] = _Kind(segment, [weakref.ref(inputs[i]) for i in segment.resident], self.calls)
            return None

        kind.seen = self.calls
        for recording in list(kind.recordings):
            if recording.failure:
                kind.recordings.remove(recording)
                self._counts[segment] -= 1
                self._refuse(segment, recording.failure)
            elif recording.is_free:
                return recording
        if segment in self.refusals:
            return None
        if self._counts[segment] >= MAX_RECORDINGS:
            self._refuse(segment, f"it has {MAX_RECORDINGS} recordings already, for other sizes or forwards")
            return None
        try:
            kind.recordings.append(Recording(segment, inputs))
        except Unrecordable as reason:
            self._refuse(segment, str(reason))
            return None
        self._counts[segment] += 1
        return kind.recordings[-1]

    def _refuse(self, segment: Segment, reason: str) -> None:
        log.say(1, f"a graph runs plainly: {reason}")
        self.refusals[segment] = reason


def _passing_obstacle() -> str | None:
    """Why nothing may be replayed just now, or None."""
    if has_saved_tensor_hooks() or in_backward():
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
    token = _current.set(shelf)
    try:
        yield
    finally:
        _current.reset(token)


def replayable(segment: Segment) -> Callable[..., Any]:
    """Runs the segment, through the shelf of the model that is being called, if that has one."""

    def run(*inputs: Any) -> Any:
        shelf = _current.get()
        outputs = shelf and shelf.replay(segment, inputs)
        return segment.run(*inputs) if outputs is None else outputs

    return run
