"""Which tensors cross a graph break without a copy.

The graph before the break *lends* its result: the program gets an ordinary tensor, which is a part of the arena. The
graph after it reads that in place, and lends the gradient back. A loan that the program keeps is never overwritten, but
it pins the whole arena. So only those results are lent that, on a plain call, went into a later graph and then died.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from hotops.runtime import modes

MAX_MISHAPS = 3


@dataclass
class Crossings:
    """What is known of one kind of call."""

    passed_on: dict[int, "weakref.ref[UntypedStorage]"] = field(default_factory=dict)
    """The last plain call's results that a later graph took."""
    is_repeated: bool = False
    """Whether it comes up twice in a call of the model, which would take a recording for each address."""


class Breaks:
    """A model's."""

    def __init__(self) -> None:
        self._made = weakref.WeakKeyDictionary[UntypedStorage, tuple[Crossings, int]]()
        self._mishaps, self._has_ended = set[int](), False

    def begin_call(self) -> None:
        self._made.clear()

    def note_results(self, crossings: Crossings, results: Sequence[Any]) -> None:
        crossings.passed_on.clear()
        for i, each in enumerate(results):
            if isinstance(each, Tensor) and modes.is_plain(each):
                self._made[each.untyped_storage()] = crossings, i

    def note_inputs(self, inputs: Sequence[Any], places: Iterable[int]) -> None:
        if self._made:
            for storage in (inputs[i].untyped_storage() for i in places if modes.is_plain(inputs[i])):
                if maker := self._made.get(storage):
                    maker[0].passed_on[maker[1]] = weakref.ref(storage)

    def note_mishap(self, clock: int) -> None:
        """A recording that relied on a loan was soon lost. One cause can take many in a call."""
        self._mishaps.add(clock)
        if len(self._mishaps) > MAX_MISHAPS:
            self.end()

    def end(self) -> None:
        """Later recordings copy."""
        self._has_ended = True
        self._mishaps.clear()

    def to_lend(self, crossings: Crossings) -> list[int] | None:
        """The results that a new recording may lend. None if it must not read in place either."""
        if self._has_ended or crossings.is_repeated:
            return None
        return [i for i, storage in crossings.passed_on.items() if storage() is None]
