"""One replayed call, and its nodes in the program's autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.rewrite.replay.backward import Backward
from hotops.rewrite.replay.bridge import Gradients, Link, handle
from hotops.rewrite.replay.forward import Saved
from hotops.rewrite.replay.recording import FORWARD, Loan, Recording, Value
from hotops.rewrite.replay.usage import backward_autocast
from hotops.runtime import arenas, graphs, modes

_TOKEN = torch.empty(0, device="cpu")
"""Saved in place of what lies in the arena, so that a second backward is the usual error."""

Evacuees = list[tuple[Saved, Tensor]]


def play(
    recording: Recording, lease: object, claim: object, inputs: Sequence[Any], copies: list[Any], lent: list[Tensor]
) -> list[Any]:
    """The body's results. `copies` are allocated already, so that running out of memory has changed nothing."""
    for i, inlet in recording.inlets.items():
        inlet.fill(inputs[i])
    recording.arena.run(recording.steps)
    loans = dict(zip(recording.loans, lent, strict=True))
    outputs = _with_loans(recording.outlets.copy_to(copies), loans, FORWARD)
    recording.arena.note_use()
    recording.replays += 1
    if recording.written:
        torch.autograd.graph.increment_version([inputs[i] for i in recording.written])

    values = [*inputs, *[None] * (len(outputs) + len(recording.proxies))]
    for value, copy in zip(recording.outputs, outputs, strict=True):
        values[value] = copy
    if recording.learns and not torch.is_inference_mode_enabled():
        with torch.enable_grad():  # the graph may have turned it on for itself
            held = lease, [inputs[i].untyped_storage() for i in recording.in_place]
            _Playback(recording, held, claim, loans).attach(values)
    return [values[each] if type(each) is Value else each for each in recording.results]


def _with_loans(copies: Sequence[Any], loans: dict[Loan, Tensor], number: int) -> Sequence[Any]:
    """Takes them out of `loans`."""
    if due := [loan for loan in loans if loan[0] == number]:
        copies = list(copies)
        for loan in due:
            copies[loan[1]] = loans.pop(loan)
    return copies


class _Playback:
    """Stages replay while the program's backward is the one that was captured. From any surprise on, they are eager."""

    def __init__(self, recording: Recording, lease: object, claim: object, loans: dict[Loan, Tensor]) -> None:
        self._recording, self._lease, self._claim, self._loans = recording, lease, claim, loans
        self._open = {i for i, stage in enumerate(recording.stages) if stage.exports}
        """The stages whose backward may yet run."""
        self._pass, self._next, self._is_as_captured = -1, 0, True
        self._pending: dict[tuple[int, int], Tensor] = {}
        """Gradients that replayed stages have left for eager ones, by pass and value."""
        self._evacuees: Evacuees = []

    def attach(self, values: list[Any]) -> None:
        recording = self._recording
        for index in sorted(self._open):
            stage, proxies, wiring = recording.stages[index], recording.proxies, recording.wirings[index]
            handles = list(sources := wiring.sources(values))
            for i in wiring.visible:
                handles[i] = handle(handles[i])
            exports = tuple([proxies[value].detach() if value in proxies else values[value] for value in stage.exports])
            saved = *wiring.watched(values), *[values[i].detach() for i in wiring.loans], *[_TOKEN] * bool(stage.saved)
            attached = _apply(*sources, (self, index, handles, exports, saved))
            for value, tensor in zip(stage.exports, attached, strict=True):
                values[value] = tensor

    def backward(self, index: int, handles: list[Tensor], grads: Gradients, wanted: Any) -> tuple[Gradients, bool]:
        """The gradients of a stage's uses, and whether that was the last that the stage can give."""
        recording, keeps_graph = self._recording, modes.backward_keeps_graph()
        if self._pass != modes.backward_id():
            self._begin_pass(keeps_graph)
        captured = self._captured(index, grads, wanted)
        found = self._replay(captured, grads) if captured else self._run_eagerly(index, handles, grads, wanted)

        is_last = not keeps_graph and (captured is not None or all(wanted))
        if is_last:
            self._open.discard(index)
        is_over = is_last and captured and self._next == len(recording.backwards)
        if is_over and self._open and recording.leftover_bytes < recording.saved_bytes / 2:
            # An unused head must not hold the whole arena.
            self._evacuees = [(each, each.tensor.clone()) for i in self._open for each in recording.stages[i].saved]
            self._open.clear()
        recording.arena.note_use()
        if not self._open:
            self._lease, self._claim = None, self._claim if self._evacuees else None
            self._loans.clear()
        return found, is_last

    def _begin_pass(self, keeps_graph: bool) -> None:
        recording, usage = self._recording, self._recording.usage
        is_intact = self._next == 0 or usage.keeps_graph
        is_expected = keeps_graph <= usage.keeps_graph and backward_autocast(recording.arena.device) == usage.autocast
        is_valid = self._lease is not None and graphs.switches() == recording.switches and not recording.has_lost_memory
        if 0 < self._next < len(recording.backwards):  # a hook may have begun this pass inside the last
            self._leave_the_graphs()
        self._pass, self._next = modes.backward_id(), 0
        if not (is_intact and is_expected and is_valid):
            self._leave_the_graphs()

    def _captured(self, index: int, grads: Gradients, wanted: Any) -> Backward | None:
        backwards = self._recording.backwards
        if not self._is_as_captured or self._next == len(backwards):
            return None
        captured = backwards[self._next]
        if captured.stage != index or captured.wanted != tuple(wanted) or torch.is_grad_enabled():
            return None
        for seed, grad in zip(captured.seeds, grads, strict=True):
            if (seed is None) != (grad is None) or (seed and not (modes.is_plain(grad) and seed.takes(grad))):  # type: ignore[arg-type]
                return None
        return None if modes.why_plain_calls() else captured

    def _replay(self, captured: Backward, grads: Any) -> Gradients:
        copies = captured.outlets.allocate()
        for seed, grad in zip(captured.seeds, grads, strict=True):
            if seed:
                seed.fill(grad)
        self._next += 1
        self._recording.arena.run(captured.steps)
        return _with_loans(captured.outlets.copy_to(copies), self._loans, self._next - 1)

    def _leave_the_graphs(self) -> None:
        if self._is_as_captured:
            if self._next and self._lease:
                left = self._recording.backwards[self._next - 1].pending
                self._pending = {(self._pass, value): grad.clone() for value, grad in left.items()}
            self._is_as_captured = False
            self._recording.surprises += 1

    def _run_eagerly(self, index: int, handles: list[Tensor], grads: Gradients, wanted: Any) -> Gradients:
        self._leave_the_graphs()
        stage, grads = self._recording.stages[index], list(grads)
        for i, value in enumerate(stage.exports):
            if (earlier := self._pending.pop((self._pass, value), None)) is not None:
                grads[i] = earlier if (grad := grads[i]) is None else earlier + grad
        ready = partial(_saved_tensors_in_place, self._evacuees, self._recording.arena, (self._lease, self._claim))
        link = Link(list(stage.exports.values()), [edge for _, edge in stage.uses], handles, ready)
        return link.gradients(grads, wanted)


@contextmanager
def _saved_tensors_in_place(evacuees: Evacuees, arena: arenas.Arena, _held: object) -> Iterator[None]:
    with graphs.turn():  # backward runs on the stream that its forward was captured on
        places = [saved.tensor for saved, _ in evacuees]
        try:
            for saved, copy in evacuees:
                saved.tensor = copy
            yield
        finally:
            for (saved, _), place in zip(evacuees, places, strict=True):
                saved.tensor = place
            arena.note_use()


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *ctx.call, exports, saved = args[-1]
        ctx.is_half_done = False
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return exports

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # A backward that wanted only some gradients has, in PyTorch, freed only what those needed.
        has_saved = ctx.is_half_done or bool(ctx.saved_tensors)
        playback, index, handles = ctx.call
        found, is_last = playback.backward(index, handles, grads, modes.gradients_in_use(ctx, True)[:-1])
        ctx.is_half_done = has_saved and not is_last and (ctx.is_half_done or not modes.backward_keeps_graph())
        if is_last and has_saved:
            ctx.call = None
        return *found, None


_apply = modes.direct_apply(_Stage)
