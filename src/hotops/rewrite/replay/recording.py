"""One call's forward and backward, as graphs on the device.

The forward is captured with autograd on, on stand-ins for its inputs, and the autograd graph that this builds is kept.
Each replay refills the tensors that it saved. So backward can run through it in any form: captured for the usual ones,
and eagerly for the first of each, or under `create_graph`.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hotops.rewrite.replay import bridge
from hotops.rewrite.replay.segment import Segment
from hotops.runtime import graphs
from hotops.runtime.buffers import Buffer, copy_each
from hotops.runtime.layouts import contiguous_strides, is_free_of_overlap
from hotops.runtime.modes import backward_needs_pytorch, direct_apply, is_plain
from hotops.tuner.log import one_line

NO_ROOM = "its graphs would leave too little of the GPU's memory free"
MAX_BACKWARDS = 4
"""There is one for each set of outputs that has been differentiated."""

Gradients = Sequence[Tensor | None]


class Unrecordable(Exception):
    """The message says why."""


class Recording:
    """Making one runs nothing, and changes neither the inputs nor the random state. It may raise `Unrecordable`."""

    def __init__(self, segment: Segment, inputs: Sequence[Any]) -> None:
        self.failure: str | None = None
        """Why backward could not be captured. It then runs eagerly."""
        self._arena = graphs.Arena(segment.device)
        self._lease: Callable[[], bridge.Link | None] = lambda: None
        self._backwards: dict[tuple[bool, ...], Callable[[], Gradients] | None] = {}
        _require(
            all(is_plain(inputs[i]) for i in (*segment.resident, *segment.copied)), "an input is a tensor subclass"
        )
        # Holding them keeps their ids, which are in the key, from being used again.
        self._resident = [inputs[i] for i in segment.resident]
        _require(all(each.is_leaf for each in self._resident), "its parameters are computed anew for each call")

        grad_mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            stand_ins = list(inputs)
            for i in segment.resident:
                stand_ins[i] = _leaf_like(inputs[i], inputs[i].data)
            for i in segment.copied:
                _require(is_free_of_overlap(inputs[i]), "an input is expanded")
                stand_ins[i] = _leaf_like(inputs[i], _buffer_like(inputs[i])())
            self._aliases = [stand_ins[i] for i in segment.resident]
            self._inlets = {i: stand_ins[i].data for i in segment.copied}
            self._addresses = tuple(map(Tensor.data_ptr, self._aliases))
            self._record_forward(segment, stand_ins)

    def _record_forward(self, segment: Segment, stand_ins: list[Any]) -> None:
        tensors = {i: stand_ins[i] for i in (*segment.resident, *segment.copied)}
        versions, modes, saved = {i: graphs.version(each) for i, each in tensors.items()}, _modes(segment), set()

        def note(tensor: Tensor) -> Tensor:
            saved.add(is_plain(tensor) and tensor.untyped_storage())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self._replay, self._results = self._capture(lambda: segment.run(*stand_ins))
        _require(_modes(segment) == modes, "it leaves the grad mode or autocast changed")
        self._written = [i for i, each in tensors.items() if graphs.version(each) != versions[i]]
        _require(self._inlets.keys().isdisjoint(self._written), "it overwrites an input")
        _require(all(each.is_leaf for each in self._aliases), "a buffer takes part in autograd")
        self._saved = [i for i in segment.resident if stand_ins[i].untyped_storage() in saved]
        saved.clear()

        outputs = {id(each): each for each in self._results if isinstance(each, Tensor)}
        self._places = {identity: i for i, identity in enumerate(outputs)}
        self._outputs = list(outputs.values())
        _require(all(is_plain(each) and is_free_of_overlap(each) for each in self._outputs), "an output is not dense")
        memories = {each.untyped_storage() for each in self._outputs}
        is_shared = not memories.isdisjoint(each.untyped_storage() for each in tensors.values())
        _require(len(memories) == len(outputs) and not is_shared, "an output is a view of an input, or of another")
        self._hand_out = _Copier(self._outputs)

        is_differentiable = any(each.requires_grad for each in self._outputs)
        self._learners = [i for i, each in tensors.items() if is_differentiable and each.requires_grad]
        self._leaves = [stand_ins[i] for i in self._learners]
        self._seeds = {i: _buffer_like(each)() for i, each in enumerate(self._outputs) if each.requires_grad}

    def _capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        try:
            captured = self._arena.capture(work)
        except torch.OutOfMemoryError:
            raise Unrecordable(NO_ROOM) from None
        except Exception as error:
            raise Unrecordable(f"its capture failed ({one_line(error)})") from None
        _require(self._arena.leaves_room(), NO_ROOM)
        return captured

    @property
    def is_free(self) -> bool:
        """False while a backward may still need what the last forward saved."""
        return self._lease() is None

    @property
    def is_stale(self) -> bool:
        return tuple(map(Tensor.data_ptr, self._resident)) != self._addresses

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if self._learners:
            outputs = _apply((self, inputs), *[inputs[i] for i in self._learners])
        else:
            outputs = self.forward(inputs)
        return [outputs[self._places[id(each)]] if isinstance(each, Tensor) else each for each in self._results]

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        for i, inlet in self._inlets.items():
            inlet.copy_(inputs[i].detach())
        self._replay()
        if self._written:
            torch.autograd.graph.increment_version([inputs[i] for i in self._written])
        return self._hand_out()

    def lend(self, ctx: Any, inputs: Sequence[Any], learners: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Until autograd frees what `ctx` saved. A parameter that changes meanwhile is an error, as it would be."""
        link = bridge.Link(self._outputs, self._leaves, learners, owner=self)
        self._lease = weakref.ref(link)
        link.save(ctx, outputs, *[inputs[i] for i in self._saved])

    def backward(self, link: bridge.Link, grads: Gradients) -> Gradients:
        given = tuple([grad is not None for grad in grads])
        has_moved = tuple(map(Tensor.data_ptr, self._aliases)) != self._addresses  # as FSDP's weights may have
        if has_moved or torch.is_anomaly_enabled() or any(backward_needs_pytorch(g) for g in grads if g is not None):
            return link.gradients(grads)

        seeds = [None if grad is None else self._seeds[i].copy_(grad) for i, grad in enumerate(grads)]
        if given in self._backwards and not (self._backwards[given] or self.failure):
            self._backwards[given] = self._record_backward(link, seeds)
        if replay := self._backwards.get(given):
            return replay()
        if len(self._backwards) < MAX_BACKWARDS:  # libraries search and allocate on a first call, so it runs eagerly
            self._backwards[given] = None
        return _Copier(link.gradients(seeds))()

    def _record_backward(self, link: bridge.Link, seeds: Gradients) -> Callable[[], Gradients] | None:
        try:
            replay, gradients = self._capture(lambda: link.gradients(seeds))
        except Unrecordable as failure:
            self.failure = str(failure)
            return None
        hand_out = _Copier(gradients)

        def backward() -> Gradients:
            replay()
            return hand_out()

        return backward


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Recording, Sequence[Any]], *learners: Tensor) -> tuple[Tensor, ...]:
        recording, inputs = call
        outputs = recording.forward(inputs)
        recording.lend(ctx, inputs, learners, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        link = bridge.Link.saved_in(ctx)
        return None, *link.owner.backward(link, grads)


class _Copier:
    """Copies a graph's results out of its memory, which the next replay overwrites. A dtype takes one call."""

    def __init__(self, results: Gradients) -> None:
        self._buffers = [None if each is None else _buffer_like(each) for each in results]
        self._groups: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for i, each in enumerate(results):
            if each is not None:
                self._groups[each.dtype][i] = each.detach()

    def __call__(self) -> list[Any]:
        copies: list[Any] = [new and new() for new in self._buffers]
        for group in self._groups.values():
            copy_each([copies[i] for i in group], list(group.values()))
        return copies


def _buffer_like(tensor: Tensor) -> Buffer:
    strides = tensor.stride() if is_free_of_overlap(tensor) else contiguous_strides(tensor.shape)
    return Buffer(tensor.shape, strides, tensor.dtype, tensor.device)


def _leaf_like(tensor: Tensor, memory: Tensor) -> Tensor:
    """With none of its hooks or history. It keeps its type, so that operators know the call again."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(memory, tensor.requires_grad)
    return memory.requires_grad_() if tensor.requires_grad else memory


def _modes(segment: Segment) -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(segment.device.type)


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unrecordable(reason)


_apply = direct_apply(_Replay)
