"""The backward of one part of a recording: replayed where it can be, and otherwise run eagerly."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotops.rewrite.replay.bridge import Gradients, Link
from hotops.rewrite.replay.copies import Copier, buffer_like
from hotops.rewrite.replay.parts import Part
from hotops.rewrite.replay.segment import NO_ROOM
from hotops.runtime import memory
from hotops.runtime.modes import backward_needs_pytorch, direct_apply

if TYPE_CHECKING:
    from hotops.rewrite.replay.recording import Recording

MAX_GRAPHS = 4
"""There is one for each set of outputs that has been differentiated."""

Given = tuple[bool, ...]


class Backward:
    def __init__(self, part: Part, watched: list[int]) -> None:
        """The inputs at `watched` are saved, so changing one before backward is an error, as it would be."""
        self._part, self._watched = part, watched
        self._results = list(part.outputs.values())
        self._leaves = [*part.inputs.values(), *part.earlier_outputs.values()]
        self._seeds = [buffer_like(each)() for each in self._results]
        self._pending: Callable[[], Link | None] = lambda: None
        self._warmed: set[Given] = set()
        self._graphs: dict[Given, tuple[Callable[[], None], Copier]] = {}

    @property
    def is_pending(self) -> bool:
        return self._pending() is not None

    def attach(self, recording: "Recording", inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        """Gives this part's copies among the `outputs` their history."""
        part = self._part
        originals = [*[inputs[i] for i in part.inputs], *[outputs[i] for i in part.earlier_outputs]]
        link = Link(self._results, self._leaves, originals, owner=(self, recording))
        self._pending = weakref.ref(link)
        copies = tuple([outputs[i] for i in part.outputs])
        attached = _apply((link, copies, [inputs[i] for i in self._watched]), *originals)
        for i, output in zip(part.outputs, attached, strict=True):
            outputs[i] = output

    def gradients(self, recording: "Recording", link: Link, grads: Gradients) -> Gradients:
        is_unusual = any(grad is not None and backward_needs_pytorch(grad) for grad in grads)
        if is_unusual or recording.has_lost_memory or torch.is_anomaly_enabled():
            return link.gradients(grads)

        given = tuple([grad is not None for grad in grads])
        seeds = [None if grad is None else seed.copy_(grad) for seed, grad in zip(self._seeds, grads, strict=True)]
        is_due = given in self._warmed and given not in self._graphs
        if is_due and (captured := recording.capture_backward(lambda: link.gradients(seeds))):
            self._graphs[given] = captured[0], Copier(captured[1])
        if given in self._graphs:
            replay, hand_out = self._graphs[given]
            replay()
            return hand_out()
        found = link.gradients(seeds)
        if len(self._warmed) < MAX_GRAPHS:  # libraries search and allocate on a first call, so that one is eager
            self._warmed.add(given)
        return Copier(found)()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Link, tuple[Tensor, ...], list[Tensor]], *_originals: Tensor) -> Any:
        link, copies, watched = call
        link.save(ctx, *watched)
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        link = Link.saved_in(ctx)
        backward, recording = link.owner
        try:
            return None, *backward.gradients(recording, link, grads)
        except RuntimeError as error:
            if memory.ran_out(error):  # a plain step frees its activations as it goes, and may fit
                recording.failure = NO_ROOM
            raise


_apply = direct_apply(_Replayed)
