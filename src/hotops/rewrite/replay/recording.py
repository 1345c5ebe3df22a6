"""One kind of call, captured: its forward, and the backward that the program is expected to ask for.

Forward is captured with autograd on, and the graph that this builds is kept. Each replay refills the memory that it
saved, so a backward that was not expected can still run through it, eagerly.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from hotops.rewrite.replay import backward, stages
from hotops.rewrite.replay.copies import Inlet, Outlets, buffer_like, fills_its_storage, picker
from hotops.rewrite.replay.forward import Forward, Stage
from hotops.rewrite.replay.segment import Failed, NoRoom, Segment, Unrecordable, require
from hotops.rewrite.replay.usage import Usage
from hotops.runtime import arenas, graphs, memory, modes, signals
from hotops.runtime.switches import put_back_afterwards
from hotops.tuner.log import one_line


class Value(int):
    """Stands for a tensor among a graph's results."""


Loan = tuple[int, int]
"""The number of a backward, or `FORWARD`, and that of its result."""
FORWARD = -1


class Wiring(NamedTuple):
    """What a stage takes from a call's values."""

    sources: Callable[[Sequence[Any]], Sequence[Tensor]]
    """One for each use."""
    visible: list[int]
    """The uses of tensors that the program may overwrite, or want freed."""
    watched: Callable[[Sequence[Any]], Sequence[Tensor]]
    """The static inputs that it saves. Changing one before backward is an error, as it would be."""
    loans: set[int]
    """Likewise, the values on loan that it saves."""


class Recording:
    """Making one runs nothing, and changes neither the inputs nor the random state."""

    outlets: Outlets
    backwards: list[backward.Backward]
    _lendable: list[int]

    def __init__(
        self, segment: Segment, inputs: Sequence[Any], usage: Usage, arena: arenas.Arena, to_lend: list[int] | None
    ) -> None:
        """Raises `Unrecordable`, or `arenas.Busy`. Unless `to_lend` is None, inputs on loan are read in place."""
        self.usage, self.arena, self.switches = usage, arena, graphs.switches()
        self.replays = self.surprises = 0
        require(all(modes.is_plain(inputs[i]) for i in (*segment.static, *segment.copied)), "an input is of a subclass")
        # Holding them keeps their ids, which are in the key, from being used again.
        self._static = [inputs[i] for i in segment.static]
        require(all(each.is_leaf for each in self._static), "its parameters are computed anew for each call")
        self._addresses = _addresses(self._static)
        on_loan = [i for i in segment.copied if to_lend is not None and inputs[i].untyped_storage() in arenas.lenders]
        self.in_place, self._to_lend = {i: inputs[i].data_ptr() for i in on_loan}, to_lend or []

        grad_mode, graph = torch.is_grad_enabled(), segment.module.graph
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode), modes.no_autocast_cache():
            in_buckets = stages.of(graph, in_buckets=True)
            try:
                self._record(segment, inputs, in_buckets)
            except Unrecordable as reason:
                whole = stages.of(graph, in_buckets=False)
                if in_buckets == whole or isinstance(reason, NoRoom):
                    raise
                self._record(segment, inputs, whole)
        self.generation = arena.generation
        self.learns = any(stage.exports for stage in self.stages)
        self.proxies = {
            value: torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=segment.device)
            for value, (shape, dtype) in self._forms.items()
            if value not in self.outputs
        }
        """What stands for the values between stages in the program's autograd."""
        self._shared = {_start(inputs[i]): i for i in self.in_place}
        """The values that the program holds and the graphs read, by their storages' addresses."""
        self.loans: dict[Loan, Tensor] = {}
        self.wirings = [self._wiring(segment, stage) for stage in self.stages]
        left = set(range(len(self.stages))) - {each.stage for each in self.backwards}
        leftovers = (each.tensor for i in left for each in self.stages[i].saved)
        self.leftover_bytes = sum(each.nbytes for each in leftovers if _start(each) not in self._shared)
        """What is still saved after the usual backward."""
        self._written_storages = {_start(inputs[i]) for i in (*self.written, *segment.written_unseen)} - {0}

    def lend(self, segment: Segment) -> None:
        """From now on, what can be lent is no longer copied out."""
        outputs = {(FORWARD, i): self.outlets.places[i] for i in self._lendable}
        grads = {(n, i): each.outlets.places[i] for n, each in enumerate(self.backwards) for i in each.lendable}
        places: dict[Loan, Any] = {**outputs, **grads}
        owners = {id(place): loan for loan, place in places.items()}
        self.loans = {owners[id(place)]: place for place in self.arena.lendable(places.values())}

        def lent_by(number: int) -> list[int]:
            return [i for n, i in self.loans if n == number]

        self.outlets = self.outlets.without(lent_by(FORWARD))
        self.backwards = [
            each._replace(outlets=each.outlets.without(lent_by(n))) for n, each in enumerate(self.backwards)
        ]
        self._shared |= {self.loans[FORWARD, i].data_ptr(): self.outputs[i] for i in lent_by(FORWARD)}
        self.wirings = [self._wiring(segment, stage) for stage in self.stages]

    def finds(self, inputs: Sequence[Any]) -> bool:
        """Whether what it reads in place lies where it did."""
        return not self.in_place or all(inputs[i].data_ptr() == address for i, address in self.in_place.items())

    @property
    def is_stale(self) -> bool:
        """Whether the program has given a parameter or a buffer other memory."""
        return _addresses(self._static) != self._addresses

    @property
    def has_lost_memory(self) -> bool:
        """Whether memory that the graphs point to has been freed, as FSDP frees its weights'."""
        return _addresses(self._aliases) != self._addresses

    def would_miss_writes_to(self, inputs: Sequence[Any]) -> bool:
        """Whether a copied input is a view of a buffer that the graph writes."""
        return bool(self._written_storages) and any(_start(inputs[i]) in self._written_storages for i in self.inlets)

    @signals.deferred()
    def _record(self, segment: Segment, inputs: Sequence[Any], stage_of: dict[fx.Node, int]) -> None:
        try:
            self.arena.record(partial(self._capture, segment, inputs, stage_of), segment.traffic(inputs))
        except arenas.Busy:
            raise
        except Exception as error:  # the call has run plainly before, so it can again
            raise _refusal(error) from None

    def _capture(
        self, segment: Segment, inputs: Sequence[Any], stage_of: dict[fx.Node, int], capture: graphs.Capture
    ) -> None:
        forward, refusals = Forward(segment.module, stage_of, capture, self.arena.note_memory), []
        self.stages, self._forms, self._constants = forward.stages, forward.forms, forward.constants
        reserved: list[object] = []
        try:
            reserved += self._capture_forward(segment, inputs, forward, capture)
            self.steps = capture.take()
            visible = {*range(len(inputs)), *self.outputs}
            self.backwards = backward.capture_all(
                forward, self.usage, self.results, visible, self.in_place, capture, self.arena
            )
        except Exception as error:  # its traceback would keep tensors of the arena's
            refusals.append(_refusal(error))
            for stage in self.stages:
                stage.exports.clear()
        finally:
            reserved.clear()
            for saved in (each for stage in self.stages for each in stage.saved):
                saved.owner = None
        if refusals:
            raise refusals.pop()

    def _capture_forward(
        self, segment: Segment, inputs: Sequence[Any], forward: Forward, capture: graphs.Capture
    ) -> list[object]:
        """Returns the storages of the outputs that may be lent, which backward must leave alone."""
        stand_ins, tensors = list(inputs), (*segment.static, *segment.copied)
        for i in segment.static:
            stand_ins[i] = _leaf_like(inputs[i], inputs[i].data)
        for i in segment.copied:
            place = memory.borrowed(inputs[i]) if i in self.in_place else buffer_like(inputs[i])()
            stand_ins[i] = _leaf_like(inputs[i], place)
            del place
        capture.take()  # a debugging mode fills new memory, which would overwrite the inputs
        self._aliases = [stand_ins[i] for i in segment.static]
        self.inlets = {i: Inlet(stand_ins[i]) for i in segment.copied if i not in self.in_place}
        detectors = {i: memory.write_detector(stand_ins[i]) for i in tensors}
        given = {StorageWeakRef(stand_ins[i].untyped_storage()) for i in tensors}
        with put_back_afterwards() as has_changed_modes:
            results = forward.start(stand_ins, segment.static, segment.device)
            require(not has_changed_modes(), "it leaves the grad mode or autocast changed")

        self.written = [i for i, was_written in detectors.items() if was_written()]
        require(set(segment.copied).isdisjoint(self.written), "it overwrites an input")
        require(not self.has_lost_memory, "it gives a parameter or a buffer other memory")
        require(all(each.is_leaf for each in self._aliases), "a buffer takes part in autograd")
        nested = tree_leaves([each for each in results if not isinstance(each, Tensor)])
        require(not any(isinstance(each, Tensor) for each in nested), "it returns a container of tensors")
        self.results = [Value(forward.value_of(each)) if isinstance(each, Tensor) else each for each in results]
        pairs = zip(self.results, results, strict=True)
        outputs = {value: each for value, each in pairs if type(value) is Value and value >= len(inputs)}
        require(all(map(modes.is_plain, outputs.values())), "an output is not dense")
        storages = {StorageWeakRef(each.untyped_storage()) for each in outputs.values()}
        require(len(storages - given) == len(outputs), "it uses a view of an input or an output, and returns it too")
        self.outputs, self.outlets = list(outputs), Outlets(list(outputs.values()))
        saved = {
            each.owner.untyped_storage() for stage in self.stages for each in stage.saved if each.owner is not None
        }
        elsewhere = {_start(inputs[i]) for i in self.in_place}
        self.saved_bytes = sum(storage.nbytes() for storage in saved if storage.data_ptr() not in elsewhere)
        wanted = {self.results[i] for i in self._to_lend}
        lendable = {i: each for i, each in enumerate(outputs.values()) if self.outputs[i] in wanted}
        self._lendable = [i for i, each in lendable.items() if fills_its_storage(each)]
        return [lendable[i].untyped_storage() for i in self._lendable]

    def _wiring(self, segment: Segment, stage: Stage) -> Wiring:
        used, lasting = [value for value, _ in stage.uses], {*segment.static, *self.proxies}
        visible = [i for i, value in enumerate(used) if value not in lasting]
        loans = {self._shared.get(_start(each.tensor), -1) for each in stage.saved} - {-1}
        return Wiring(picker(used), visible, picker(self._saved_inputs(segment, stage)), loans)

    def _saved_inputs(self, segment: Segment, stage: Stage) -> list[int]:
        """Of several parameters in one storage, those that the stage uses."""
        used = {value for value, _ in stage.uses}
        saved = {i: each.untyped_storage() for i, each in zip(segment.static, self._aliases, strict=True)}
        saved = {i: storage for i, storage in saved.items() if storage in stage.saved_static}
        covered = {saved[i] for i in used & saved.keys()}
        return [i for i, storage in saved.items() if i in used or storage not in covered]


def _refusal(error: Exception) -> Unrecordable:
    """A new error, with no traceback."""
    if isinstance(error, Unrecordable):
        return type(error)(*error.args)
    return NoRoom() if memory.ran_out(error) else Failed(f"its capture failed ({one_line(error)})")


def _addresses(tensors: Any) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, tensors))


def _start(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _leaf_like(tensor: Tensor, data: Tensor) -> Tensor:
    """With none of its hooks or history."""
    data = memory.borrowed(data) if data.is_inference() else data
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(data, tensor.requires_grad)
    return data.requires_grad_(tensor.requires_grad)
