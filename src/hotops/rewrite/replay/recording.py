"""One call's forward as a graph on the device.

It is captured with autograd on, on stand-ins for its inputs, and the autograd graph that this builds is kept. Each
replay refills the tensors that it saved, so backward can run through it in any form.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hotops.rewrite.replay import parts
from hotops.rewrite.replay.backward import Backward
from hotops.rewrite.replay.copies import Copier, buffer_like
from hotops.rewrite.replay.segment import NO_ROOM, Segment, Unrecordable, require
from hotops.runtime import graphs, memory
from hotops.runtime.layouts import is_free_of_overlap
from hotops.runtime.modes import is_plain
from hotops.runtime.switches import put_back_afterwards
from hotops.tuner.log import one_line


class Recording:
    """Making one runs nothing, and changes neither the inputs nor the random state. It may raise `Unrecordable`."""

    def __init__(self, segment: Segment, inputs: Sequence[Any]) -> None:
        self.failure: str | None = None
        """Why it is to be dropped. Until then, a backward that has no graph runs eagerly."""
        require(all(is_plain(inputs[i]) for i in (*segment.resident, *segment.copied)), "an input is of a subclass")
        require(all(is_free_of_overlap(inputs[i]) for i in segment.copied), "an input is expanded")
        # Holding them keeps their ids, which are in the key, from being used again.
        self._resident = [inputs[i] for i in segment.resident]
        require(all(each.is_leaf for each in self._resident), "its parameters are computed anew for each call")
        self._addresses = _addresses(self._resident)

        grad_mode = torch.is_grad_enabled()
        with _any_error_as_reason(), torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            self._arena = graphs.Arena(segment.device)
            stand_ins = {i: _leaf_like(inputs[i], inputs[i].data) for i in segment.resident}
            self._aliases = list(stand_ins.values())
            stand_ins |= {i: _leaf_like(inputs[i], buffer_like(inputs[i])()) for i in segment.copied}
            self._inlets = {i: stand_ins[i].data for i in segment.copied}
            self._record(segment, inputs, stand_ins)

    def _record(self, segment: Segment, inputs: Sequence[Any], stand_ins: dict[int, Tensor]) -> None:
        versions = {i: graphs.version(each) for i, each in stand_ins.items()}
        addresses, run = _addresses(stand_ins.values()), parts.Cutting(segment.module)
        with put_back_afterwards() as has_changed_modes, _noting_saved() as saved:
            self._replay, results = self._capture(
                lambda: run.run(*(stand_ins.get(*each) for each in enumerate(inputs)))
            )
            require(not has_changed_modes(), "it leaves the grad mode or autocast changed")
        self._written = [i for i, each in stand_ins.items() if graphs.version(each) != versions[i]]
        require(self._inlets.keys().isdisjoint(self._written), "it overwrites an input")
        require(_addresses(stand_ins.values()) == addresses, "it gives an input, a parameter or a buffer other memory")
        require(all(each.is_leaf for each in self._aliases), "a buffer takes part in autograd")

        outputs = list({id(each): each for each in results if isinstance(each, Tensor)}.values())
        places = {id(each): _Place(i) for i, each in enumerate(outputs)}
        self._results = [places.get(id(each), each) for each in results]
        require(all(is_plain(each) and is_free_of_overlap(each) for each in outputs), "an output is not dense")
        memories = {each.untyped_storage() for each in outputs}
        is_shared = not memories.isdisjoint(each.untyped_storage() for each in stand_ins.values())
        require(len(memories) == len(outputs) and not is_shared, "an output is a view of an input, or of another")
        self._hand_out = Copier(outputs)

        watched = [i for i in segment.resident if stand_ins[i].untyped_storage() in saved]
        frozen = {i for i in watched if not stand_ins[i].requires_grad}
        self._backwards = [
            Backward(part, watched=[*frozen.union(part.inputs).intersection(watched)])
            for part in parts.of(outputs, stand_ins, run.cuts)
        ]

    def _capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        with _any_error_as_reason():
            captured = self._arena.capture(work)
        require(self._arena.leaves_room(), NO_ROOM)
        return captured

    def capture_backward(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any] | None:
        try:
            return None if self.failure else self._capture(work)
        except Unrecordable as reason:
            self.failure = str(reason)
            return None

    @property
    def is_free(self) -> bool:
        """False while a backward may still need what the last forward saved."""
        return not any(each.is_pending for each in self._backwards)

    @property
    def is_stale(self) -> bool:
        """Whether the program has given a parameter or a buffer other memory."""
        return _addresses(self._resident) != self._addresses

    @property
    def has_lost_memory(self) -> bool:
        """Whether memory that the graphs point to has been freed, as FSDP frees its weights'."""
        return _addresses(self._aliases) != self._addresses

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        for i, inlet in self._inlets.items():
            inlet.copy_(inputs[i].detach())
        self._replay()
        if self._written:
            torch.autograd.graph.increment_version([inputs[i] for i in self._written])
        outputs = self._hand_out()
        if self._backwards and not torch.is_inference_mode_enabled():
            with torch.enable_grad():  # the graph may have turned it on for itself
                for backward in self._backwards:
                    backward.attach(self, inputs, outputs)
        return [outputs[each] if type(each) is _Place else each for each in self._results]


class _Place(int):
    """Stands for a tensor among a graph's results."""


def _addresses(tensors: Any) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, tensors))


def _leaf_like(tensor: Tensor, data: Tensor) -> Tensor:
    """With none of its hooks or history. It keeps its type, so that operators know the call again."""
    learns = tensor.requires_grad and not data.is_inference()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(data, learns)
    return data.requires_grad_() if learns else data


@contextmanager
def _noting_saved() -> Iterator[set[object]]:
    """Gives the storages that autograd saves. It then checks no versions, so parameters may go on changing."""
    found: set[object] = set()

    def note(tensor: Tensor) -> Tensor:
        found.add(is_plain(tensor) and tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield found


@contextmanager
def _any_error_as_reason() -> Iterator[None]:
    """The call has run plainly before, so it can again."""
    try:
        yield
    except Unrecordable:
        raise
    except Exception as error:
        reason = NO_ROOM if memory.ran_out(error) else f"its capture failed ({one_line(error)})"
        raise Unrecordable(reason) from memory.unpinned(error)
