"""A model's recordings: when to make one, which to replay, and when to drop them. It counts, and reads no clock."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from hotops.rewrite.replay import playback, usage
from hotops.rewrite.replay.breaks import Breaks, Crossings
from hotops.rewrite.replay.headroom import Ledger
from hotops.rewrite.replay.recording import Recording
from hotops.rewrite.replay.segment import GPU_BOUND, Failed, Key, NoRoom, Segment, Unrecordable
from hotops.runtime import arenas, graphs, memory, modes
from hotops.tuner import host_cost, log, state

MAX_RECORDINGS = 32
"""For a segment, over all sizes."""
MAX_AT_ONCE = 8
"""Forwards of one kind that wait for their backward."""
MAX_KINDS = 256
SOON = 4
"""A kind is *steady* while it comes up again within so many calls of the model. Others are *occasional*."""
MAX_WARM_UPS = 8
RECORDING_COST, ALLOWANCE, REPLAY_GAIN = 10.0, 0.02, 0.25
"""In calls of the model. Occasional kinds are recorded from an allowance for each call, and from what they gain."""
MEMORY = 1000
"""What has not come up for so many calls of the model is forgotten."""
SHORT_LIFE, FIRST_PAUSE = 20, 8
"""A recording that is lost within so many replays begins a pause, which doubles each time, up to `MEMORY` calls."""
MAX_FAILURES = 3

NO_ROOM = str(NoRoom())
CHANGING = "its sizes, its numbers or its parameters keep changing"
IRREGULAR = "it is differentiated twice, or under other settings"
SURPRISING = "its backward keeps changing"
RELEASED = "its memory keeps being released, as by torch.cuda.empty_cache"
FULL = "it has as many recordings as it may"
NESTED = "a checkpoint or a hook needs to see what it saves, or the program is capturing it"
THREADS = "on ROCm, a capture may break other threads"

_current: ContextVar["GraphCache | None"] = ContextVar("hotops.graph_cache", default=None)


@dataclass
class _Kind:
    """Calls with one key."""

    static: list["weakref.ref[torch.UntypedStorage]"]
    """Not the tensors themselves: `torch.utils.swap_tensors` refuses one that has a weak reference."""
    why_not_worthwhile: str | None
    last_call: int = 0
    plain_calls: int = 0
    streak: int = -1
    """How often in a row it has come up again soon."""
    threads: set[int] = field(default_factory=set)
    """Of the plain calls. Libraries search for their kernels once in each, which they cannot do in a capture."""
    usage: "usage.Usage | None" = None
    crossings: Crossings = field(default_factory=Crossings)
    recordings: list[Recording] = field(default_factory=list)


@dataclass
class _History:
    """One segment's."""

    kinds: dict[Key, _Kind] = field(default_factory=dict)
    reason: str | None = None
    """Why its last plain call was one."""
    resumes_at: float = 0
    pause: int = 0
    failures: int = 0

    def recordings(self) -> list[Recording]:
        return [each for kind in self.kinds.values() for each in kind.recordings]


class GraphCache:
    def __init__(self, insists: bool) -> None:
        """If it `insists`, it also records where that is not expected to pay."""
        self.insists = insists
        self.calls = self.replays = 0
        """Of segments."""
        self._clock = self._refused_at = 0
        self._credit = 0.0
        self._said: set[str] = set()
        self._lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._epoch = state.epoch
            self._histories: weakref.WeakKeyDictionary[Segment, _History] = weakref.WeakKeyDictionary()
            self._ledger, self._breaks = Ledger(), Breaks()

    def recordings(self) -> list[Recording]:
        return [each for history in self._histories.values() for each in history.recordings()]

    def reasons(self) -> list[str]:
        """Why calls have run plainly, other than to warm up."""
        with self._lock:
            return [history.reason for history in self._histories.values() if history.reason]

    def tick(self) -> None:
        """For each call of the model. Autograd's thread takes no lock, as a recording that holds it may need it."""
        if modes.in_backward():
            return
        self._clock, self._credit = self._clock + 1, self._credit + ALLOWANCE
        if self._epoch != state.epoch:  # the tuner may have other winners now
            self.clear()
        elif self._clock % (MEMORY // 10) == 0:
            self.tidy()
        if self._clock in (self._refused_at + 1, self._refused_at + MEMORY // 10) and not _is_nested():
            arenas.end_trials()
        if not modes.capturing():
            with self._lock:
                self._ledger.begin_call()
                self._breaks.begin_call()
                lenders = self._ledger.lenders()
                if any(each.is_pinned for each in lenders):
                    self._breaks.end()
                    self._give_up(lenders, reason=None)
                if (torch.is_grad_enabled() or lenders) and (lost := self._ledger.crowded_out()):
                    self._give_up(lost)

    def tidy(self) -> None:
        """Forgets the calls that have not come up lately, or whose parameters have moved."""
        with self._lock:
            self._drop(lambda each: each.is_stale, CHANGING)
            for history in self._histories.values():
                kinds = history.kinds.items()
                history.kinds = {key: kind for key, kind in kinds if self._clock - kind.last_call < MEMORY}
            self._ledger.keep_only({each.arena for each in self.recordings()})

    def recover(self, error: BaseException) -> None:
        """From a call of the model that raised. It has warmed nothing up."""
        with self._lock:
            if memory.ran_out(error):
                self._give_up(self._ledger.all())
            for kind in (each for history in self._histories.values() for each in history.kinds.values()):
                if kind.last_call == self._clock:
                    kind.threads.discard(threading.get_ident())

    def run(self, segment: Segment, inputs: Sequence[Any]) -> Any:
        self.calls += 1
        if obstacle := segment.obstacle or (NESTED if _is_nested() else None):
            self._say_once(obstacle)
            return segment.run(*inputs)
        with self._lock:
            self._breaks.note_inputs(inputs, segment.copied)
            history = self._histories.get(segment) or self._histories.setdefault(segment, _History())
            try:
                key = segment.key(inputs)
            except Unrecordable as reason:
                history.reason, key = str(reason), None
            kind = key and (history.kinds.get(key) or self._new_kind(segment, history, key, inputs))
            if key and kind:
                kind.streak = kind.streak + 1 if self._clock - kind.last_call <= SOON else 0
                kind.crossings.is_repeated |= kind.last_call == self._clock and kind.plain_calls > 0
                kind.last_call = self._clock
                results = None if modes.why_plain_calls() else self._replay(segment, history, key, kind, inputs)
                if results is not None:
                    self.replays += 1
                    self._credit += 0 if kind.streak else REPLAY_GAIN
                    return segment.finish(inputs, results)
                if self._refused_at == self._clock:  # the plain call needs what the capture took
                    arenas.end_trials()
        self._say_once(modes.why_plain_calls() or history.reason)
        return self._run_plainly(segment, history, kind, inputs) if kind else segment.run(*inputs)

    def _say_once(self, reason: str | None) -> None:
        if reason and reason not in self._said:
            self._said.add(reason)
            log.say(1, f"a graph runs plainly: {reason}")

    def _new_kind(self, segment: Segment, history: _History, key: Key, inputs: Sequence[Any]) -> _Kind:
        recorded = {other: kind.recordings for other, kind in history.kinds.items() if kind.recordings}
        if any(other.addresses != key.addresses for other in recorded):
            self._drop(lambda each: each.is_stale, CHANGING)
        # New tensors on the same memory, as a `functional_call` with detached parameters brings each time.
        for other in (each for each in recorded if each.addresses == key.addresses and each.owners != key.owners):
            self._drop(recorded[other].__contains__, CHANGING)
        if len(history.kinds) > 2 and next(reversed(history.kinds.values())).plain_calls == 1:
            history.reason = CHANGING
        if len(history.kinds) >= MAX_KINDS:
            history.kinds = {other: kind for other, kind in history.kinds.items() if kind.recordings}
        static = [weakref.ref(inputs[i].untyped_storage()) for i in segment.static]
        history.kinds[key] = _Kind(static, None if self.insists else segment.why_not_worthwhile(inputs), self._clock)
        return history.kinds[key]

    def _run_plainly(self, segment: Segment, history: _History, kind: _Kind, inputs: Sequence[Any]) -> Any:
        """A call that may be replayed one day computes the same bits today, so that a resumed run does."""
        is_hopeless = kind.why_not_worthwhile or history.resumes_at == float("inf")
        is_expected = not is_hopeless and (self._is_steady(history, kind, 2) or self._is_affordable(history, kind, 1))
        with ExitStack() as like_a_replay:
            if is_expected or kind.why_not_worthwhile == GPU_BOUND or modes.is_deterministic():
                like_a_replay.enter_context(host_cost.replayed())
                like_a_replay.enter_context(modes.no_autocast_cache())
            results = segment.run_body(inputs)
        kind.plain_calls += 1
        kind.threads.add(threading.get_ident())
        if is_expected:
            usage.watch(inputs, results, _reporting_to(weakref.ref(kind)))
            with self._lock:
                self._breaks.note_results(kind.crossings, results)
        return segment.finish(inputs, results)

    def _replay(
        self, segment: Segment, history: _History, key: Key, kind: _Kind, inputs: Sequence[Any]
    ) -> list[Any] | None:
        recording = next((each for each in kind.recordings if each.arena.is_free), None)
        if recording and not recording.finds(inputs):
            self._drop(lambda each: each is recording)
            return self._replay(segment, history, key, kind, inputs)
        if recording and recording.surprises > 1 + recording.replays / 4:
            self._drop(lambda each: each is recording, SURPRISING)
            kind.usage = recording = None
        if recording and (results := self._play(recording, inputs)) is not None:
            return results
        if any(each.arena.is_free for each in kind.recordings) or not self._is_due(history, kind):
            return None
        if not (self.insists or self._is_steady(history, kind)):
            self._credit -= RECORDING_COST
        try:
            recording = self._record(segment, key, kind, inputs)
        except arenas.Busy as reason:
            history.reason, history.resumes_at, self._refused_at = str(reason), self._clock + 2, self._clock
            return None
        except Unrecordable as reason:
            if not isinstance(reason, NoRoom):
                history.failures += 1 if isinstance(reason, Failed) else MAX_FAILURES
            self._refused_at = self._clock
            self._pause(history, str(reason), at_least=FIRST_PAUSE)
            return None
        kind.recordings.append(recording)
        history.reason, history.failures = None, 0
        return self._play(recording, inputs)

    def _play(self, recording: Recording, inputs: Sequence[Any]) -> list[Any] | None:
        arena = recording.arena
        # A capture in another thread must know of every backward that is to come.
        if recording.would_miss_writes_to(inputs) or (recording.learns and not graphs.lock.acquire(blocking=False)):
            return None
        try:
            lease, loans = arena.lend(list(recording.loans.values()))
            copies, claim = recording.outlets.allocate(), recording.learns and arenas.Claim()
        except torch.OutOfMemoryError:
            self._give_up([arena])
            return None
        finally:
            if recording.learns:
                graphs.lock.release()
        if arena.generation != recording.generation:
            self._drop(lambda each: each.arena is arena, RELEASED)
            return None
        return playback.play(recording, lease, claim, inputs, copies, loans)

    def _is_steady(self, history: _History, kind: _Kind, calls_ahead: int = 0) -> bool:
        """The more kinds have come and gone, the longer a streak it takes."""
        gone = sum(self._clock - each.last_call > SOON for each in history.kinds.values())
        return kind.streak + calls_ahead > min(gone, MAX_WARM_UPS)

    def _is_affordable(self, history: _History, kind: _Kind, calls_ahead: int = 0) -> bool:
        if self.insists:
            return kind.plain_calls + calls_ahead >= min(len(history.kinds), 2)
        return bool(kind.recordings) or (
            kind.plain_calls + calls_ahead >= MAX_WARM_UPS and self._credit >= RECORDING_COST
        )

    def _is_due(self, history: _History, kind: _Kind) -> bool:
        if self._clock < history.resumes_at:
            return False
        if any(each() is None for each in kind.static):  # new parameters have taken the old ones' ids and addresses
            history.kinds = {key: other for key, other in history.kinds.items() if other is not kind}
            history.reason = CHANGING
            return False
        if reason := self._why_not_now(history, kind):
            history.reason = reason
            return False
        return kind.usage is not None and threading.get_ident() in kind.threads

    def _why_not_now(self, history: _History, kind: _Kind) -> str | None:
        if kind.why_not_worthwhile:
            return kind.why_not_worthwhile
        if kind.plain_calls and not (self._is_steady(history, kind) or self._is_affordable(history, kind)):
            return CHANGING
        if kind.usage and not kind.usage.is_regular:
            return IRREGULAR
        if len(kind.recordings) >= MAX_AT_ONCE or len(history.recordings()) >= MAX_RECORDINGS:
            return FULL
        return THREADS if torch.version.hip and not self.insists and threading.active_count() > 1 else None

    def _record(self, segment: Segment, key: Key, kind: _Kind, inputs: Sequence[Any]) -> Recording:
        assert kind.usage
        # Calls with no backward take turns in one arena. So do the sizes of one that has a backward.
        arena = self._ledger.arena_for(segment.device, (key.stream, key.owners if segment.learns else None))
        size = arena.nbytes
        try:
            to_lend = self._breaks.to_lend(kind.crossings)
            recording = Recording(segment, inputs, kind.usage, arena, to_lend)
            excess = arena.nbytes - recording.saved_bytes if arena.nbytes != size else None
            if recording.learns and not self._ledger.admits(arena, excess):
                raise NoRoom
            if (to_lend or recording.in_place) and self._ledger.can_lend(segment.device):
                recording.lend(segment)
            if recording.loans:
                self._ledger.note_loans(arena)
        except Unrecordable:
            if arena.nbytes != size or not size:
                self._give_up([arena], reason=None)
            raise
        finally:
            self._drop(lambda each: each.arena is arena and each.generation != arena.generation)
        return recording

    def _give_up(self, lost: list[arenas.Arena], reason: str | None = NO_ROOM) -> None:
        self._drop(lambda each: each.arena in lost, reason, at_least=FIRST_PAUSE)
        self._ledger.keep_only({*self._ledger.all()} - {*lost})
        for arena in lost:
            arena.release()

    def _drop(self, is_lost: Callable[[Recording], bool], reason: str | None = None, at_least: int = 0) -> None:
        for history in self._histories.values():
            if lost := list(filter(is_lost, history.recordings())):
                for kind in history.kinds.values():
                    kind.recordings = [each for each in kind.recordings if each not in lost]
                if any((each.loans or each.in_place) and each.replays < SHORT_LIFE for each in lost):
                    self._breaks.note_mishap(self._clock)
                if reason:
                    if sum(each.replays - 4 * each.surprises for each in lost) >= SHORT_LIFE:
                        history.pause = 0
                    self._pause(history, reason, at_least)

    def _pause(self, history: _History, reason: str, at_least: int) -> None:
        self._say_once(reason)
        calls = max(history.pause, at_least)
        history.reason, history.pause = reason, min(max(2 * calls, FIRST_PAUSE), MEMORY)
        history.resumes_at = self._clock + calls if history.failures < MAX_FAILURES else float("inf")


def _reporting_to(reference: "weakref.ref[_Kind]") -> Callable[[usage.Usage], None]:
    def report(seen: usage.Usage) -> None:
        if (kind := reference()) and (kind.usage is None or modes.in_backward()):
            kind.usage = seen

    return report


def _is_nested() -> bool:
    """A checkpoint must see what is saved, and save the same again. The program's own capture needs no help."""
    return modes.in_backward() or modes.has_saved_tensor_hooks() or modes.capturing()


def has_replay_kernels(segment: Segment, inputs: Sequence[Any], insists: bool) -> bool:
    """Whether a call that repeats has its kernels chosen by the GPU's time alone."""
    return not segment.obstacle and (insists or segment.why_not_worthwhile(inputs) in (None, GPU_BOUND))


def why_not_recorded(segment: Segment, inputs: Sequence[Any], insists: bool) -> str | None:
    """Tries a forward, for a call that has just run plainly."""
    if reason := segment.obstacle or (not insists and segment.why_not_worthwhile(inputs)):
        return reason
    if _is_nested():
        return NESTED
    if reason := modes.why_plain_calls():
        return reason
    arena = arenas.Arena(segment.device)
    try:
        Recording(segment, inputs, usage.Usage(), arena, None)
    except (Unrecordable, arenas.Busy) as failure:
        return str(failure)
    finally:
        arena.release()
    return None


@contextmanager
def replaying_from(cache: GraphCache | None) -> Iterator[None]:
    if cache:
        cache.tick()
    token = _current.set(cache)
    try:
        yield
    except BaseException as error:
        if cache and not modes.in_backward():
            cache.recover(error)
        raise
    finally:
        _current.reset(token)


def replayable(segment: Segment) -> Callable[..., Any]:
    """Runs the segment, through the cache of the model that is being called, if that has one."""

    def run(*inputs: Any) -> Any:
        cache = _current.get()
        return cache.run(segment, inputs) if cache else segment.run(*inputs)

    return run
