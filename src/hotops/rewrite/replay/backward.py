"""Captures the backward that a usage predicts, stage by stage. It frees activations as a plain one does."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotops.rewrite.replay.bridge import differentiate
from hotops.rewrite.replay.copies import Inlet, Outlets, fills_its_storage
from hotops.rewrite.replay.forward import Forward, Stage
from hotops.rewrite.replay.segment import require
from hotops.rewrite.replay.usage import Usage
from hotops.runtime import arenas, graphs, modes
from hotops.runtime.memory import Buffer, borrowed


class Backward(NamedTuple):
    """One stage's. It may overwrite what the stages before it in the backward have saved."""

    stage: int
    seeds: list[Inlet | None]
    """For each export, where its gradient goes, if one comes from the program."""
    wanted: tuple[bool, ...]
    steps: list[graphs.Step]
    outlets: Outlets
    """A gradient or None for each use. Those of values that the program never sees stay in the arena."""
    pending: dict[int, Tensor]
    """Where they lie, once this stage has run."""
    lendable: list[int]
    """The uses whose gradients nothing reads or overwrites later."""


def capture_all(
    forward: Forward,
    usage: Usage,
    results: list[Any],
    visible: Collection[int],
    in_place: Collection[int],
    capture: graphs.Capture,
    arena: arenas.Arena,
) -> list[Backward]:
    """In the order in which they must run. The program holds the `visible` values, and has had `in_place` on loan."""
    nodes = _prune(forward.stages)
    strides = {results[i]: each for i, each in usage.strides.items()}
    wanted = {value for value in visible if value not in forward.forms} if usage.wanted is None else set(usage.wanted)
    for stage in forward.stages:
        if any(value in wanted for value, _ in stage.uses):
            wanted.update(stage.exports)

    def after_each_node(*_: object) -> None:
        arena.note_memory()
        if not usage.keeps_graph:
            forward.saver.free_what_was_read()

    def seed(value: int) -> Inlet:
        shape, dtype = forward.forms[value]
        pending[value] = Buffer(shape, strides[value], dtype, arena.device)()
        return Inlet(pending[value])

    backwards, reached, pending = [], set(strides), dict[int, Tensor]()
    returned = {} if usage.keeps_graph else in_place  # another backward would overwrite their gradients
    reserved: list[object] = []
    autocast = torch.autocast(arena.device.type, usage.autocast, bool(usage.autocast), cache_enabled=False)
    with autocast, torch.no_grad(), ExitStack() as hooks:
        for node in nodes:
            hooks.callback(node.register_hook(after_each_node).remove)
        for index, stage in reversed(list(enumerate(forward.stages))):
            if not wanted.isdisjoint(reached & stage.exports.keys()):
                reached.update(value for value, _ in stage.uses)
                seeds = [seed(value) if value in strides else None for value in stage.exports]
                capture.take()  # a debugging mode fills new memory, which would overwrite the seeds
                is_wanted = tuple(value in wanted for value, _ in stage.uses)
                found = _differentiate(stage, is_wanted, pending, visible.__contains__)
                outlets, loans = Outlets(found), _lendable(stage, found, returned, pending.values())
                reserved += loans.values()
                del found
                modes.wait_for_autograd(arena.device)
                left = {value: borrowed(grad) for value, grad in pending.items()}
                backwards.append(Backward(index, seeds, is_wanted, capture.take(), outlets, left, list(loans)))
    # Operators keep a bias, say, to differentiate twice. It must keep its history, but not its place in the arena.
    for node in (each for each in nodes if hasattr(each, "kept")):
        node.kept = tuple(map(_without_its_memory, node.kept))
    return backwards


def _without_its_memory(kept: Any) -> Any:
    if not modes.is_plain(kept) or isinstance(kept, nn.Parameter):
        return kept
    with torch.enable_grad():
        return _Borrow.apply(kept)


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return borrowed(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _differentiate(
    stage: Stage, wanted: tuple[bool, ...], pending: dict[int, Tensor], is_visible: Callable[[int], bool]
) -> list[Tensor | None]:
    grads = [pending.pop(value, None) for value in stage.exports]
    found = differentiate(list(stage.exports.values()), grads, [edge for _, edge in stage.uses], wanted)
    require(all(each is None or modes.is_plain(each) for each in found), "a gradient is sparse")
    for i, ((value, _), grad) in enumerate(zip(stage.uses, found, strict=True)):
        if grad is not None and not is_visible(value):
            pending[value], found[i] = pending[value] + grad if value in pending else grad, None
    return found


def _lendable(
    stage: Stage, grads: list[Tensor | None], values: Collection[int], pending: Iterable[Tensor]
) -> dict[int, object]:
    """Storages, by use. Autograd may add to a gradient in place, so no later stage may read it."""
    read_later = {each.untyped_storage() for each in pending}
    uses = {i: grads[i] for i, (value, _) in enumerate(stage.uses) if value in values}
    whole = {i: grad.untyped_storage() for i, grad in uses.items() if grad is not None and fills_its_storage(grad)}
    return {i: storage for i, storage in whole.items() if storage not in read_later}


def _prune(stages: list[Stage]) -> set[Any]:
    """Drops the uses that no gradient reaches. Returns autograd's nodes."""
    everywhere: set[Any] = set()
    for stage in stages:
        ends = {edge.node for _, edge in stage.uses}
        nodes, frontier = set[Any](), list[Any](edge.node for edge in stage.exports.values())
        while frontier:
            if (node := frontier.pop()) is not None and node not in nodes:
                nodes.add(node)
                if node not in ends:
                    require(node.next_functions and node not in everywhere, "its outputs' histories are entangled")
                    frontier += [earlier for earlier, _ in node.next_functions]
        stage.uses = [(value, edge) for value, edge in stage.uses if edge.node in nodes]
        everywhere |= nodes - ends
    return everywhere
