"""A batch norm that reads the pieces of a `cat` where they lie, or pools its output before storing it, or both.

Norms that read the same pieces, as a dense block's do, are linked: see `Link`.
"""

from bisect import insort
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from hotops.ops import pool as pools
from hotops.ops.cat import cat
from hotops.ops.convolutions import conv2d
from hotops.ops.core.checks import each_axis
from hotops.ops.norm import CHAIN
from hotops.ops.norm.candidates import Link
from hotops.ops.norm.plan import MAX_PIECES
from hotops.ops.norm.reference import Pooling
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns.batch_norm import norms
from hotops.rewrite.patterns.fusing import call_of
from hotops.runtime import device
from hotops.runtime.dynamo import example, example_geometry, inherit, needs_grad
from hotops.tuner.operator import NoKernel

ABSORBED = "hotops_absorbed"
"""The key under which a norm's node keeps the pooling that it took in, for `explain`."""


@dataclass(eq=False)
class _Reading:
    """A piece, for as long as it holds the same values."""

    piece: fx.Node
    latest_reader: fx.Node
    copy: fx.Node | None = None


class _Reader(NamedTuple):
    node: fx.Node
    readings: list[_Reading]
    link: fx.Node


def apply(graph: fx.Graph) -> None:
    candidates = [norm for norm in norms(graph) if _may_chain(norm)]
    poolings = {norm: _absorb_pooling(norm) for norm in candidates}
    writes = effects.Writes()
    joined = _dissolve_cats(graph, set(candidates), writes)
    read_in_pieces = {piece for pieces in joined.values() for piece in pieces}
    readings: dict[fx.Node, _Reading] = {}
    readers: dict[_Reading, list[_Reader]] = defaultdict(list)  # by their first piece, the longest last
    for norm, pooling in poolings.items():
        x, *rest = call = call_of(norm)
        if norm in joined or pooling or x in read_in_pieces:
            read = [_read(readings, piece, norm, writes) for piece in joined.get(norm, [x])]
            # Backward saves the pieces. Where PyTorch would not, the program may go on to overwrite them.
            pieces = [_safe_to_save(each, writes) for each in read] if norm in joined or call.frozen else [x]
            with graph.inserting_before(norm):
                link = graph.call_function(Link, _link_to_earlier(readers, read))
            norm.target, norm.args = CHAIN, (pieces, pooling and tuple(pooling), *rest, link)
            insort(readers[read[0]], _Reader(norm, read, link), key=_precedence)
            if nodes.calls(x, nodes.CAT) and not x.users:
                graph.erase_node(x)


def _may_chain(norm: fx.Node) -> bool:
    value = example(norm)
    is_plain = not effects.communicates(norm) and call_of(norm).residual is None
    return is_plain and value is not None and device.obstacle(value.device) is None


def _dissolve_cats(graph: fx.Graph, candidates: set[fx.Node], writes: effects.Writes) -> dict[fx.Node, list[fx.Node]]:
    """The pieces of each norm whose input need not be built. A later `cat` that reads it takes the pieces too.

    One of more pieces than the kernels take is built, and so counts as a single piece from there on.
    """
    joined: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        if not 0 < len(pieces := pieces_of(node)) <= MAX_PIECES:
            continue
        readers = {user for user in node.users if user in candidates and call_of(user).x is node}
        others = [user for user in node.users if user not in readers]
        if not readers or not all(map(pieces_of, others)) or needs_grad(node) != any(map(needs_grad, pieces)):
            continue
        last = max(node.users)
        if any(writes.may_change(piece, node, last) for piece in pieces):
            continue
        joined |= dict.fromkeys(readers, pieces)
        for other in others:
            other.args = [each for piece in pieces_of(other) for each in (pieces if piece is node else [piece])], 1
            other.kwargs = {}
    return joined


def pieces_of(node: fx.Node) -> list[fx.Node]:
    """Of a plain concatenation of channels. Any other node has none."""
    named = nodes.arguments_if_known(node, cat) if nodes.calls(node, nodes.CAT) else None
    whole = example(node)
    if not named or whole is None or named["out"] or not isinstance(named["tensors"], tuple | list):
        return []
    parts = map(example, named["tensors"])
    alike = all(each is not None and (each.dim(), each.dtype) == (whole.dim(), whole.dtype) for each in parts)
    return list(named["tensors"]) if alike and named["dim"] in (1, 1 - whole.dim()) else []


def _read(readings: dict[fx.Node, _Reading], piece: fx.Node, norm: fx.Node, writes: effects.Writes) -> _Reading:
    reading = readings.get(piece)
    if reading is None or (reading.latest_reader is not norm and writes.may_change(piece, reading.latest_reader, norm)):
        reading = readings[piece] = _Reading(piece, norm)
    reading.latest_reader = norm
    return reading


def _safe_to_save(reading: _Reading, writes: effects.Writes) -> fx.Node:
    """The piece, or one copy of it for all its readers."""
    piece, norm = reading.piece, reading.latest_reader
    if not needs_grad(norm) or writes.is_final(piece, norm):
        return piece
    if reading.copy is None:
        with norm.graph.inserting_before(norm):
            reading.copy = norm.graph.call_method("clone", (piece,))
        inherit(reading.copy, piece)
    return reading.copy


def _precedence(reader: _Reader) -> tuple[int, fx.Node]:
    return len(reader.readings), reader.node


def _link_to_earlier(readers: dict[_Reading, list[_Reader]], read: list[_Reading]) -> tuple[Any, ...]:
    """A `Link`'s arguments, for the earlier norm that has read the longest stretch of these pieces."""
    best, best_start = None, 0
    for start, first in enumerate(read):
        for earlier in reversed(readers.get(first, ())):
            if best and _precedence(earlier) <= _precedence(best):
                break
            if read[start : start + len(earlier.readings)] == earlier.readings:
                best, best_start = earlier, start
    if best is None:
        return ()
    others = [each.piece for each in read[:best_start] + read[best_start + len(best.readings) :]]
    # Only a norm that backward must pass anyway may carry the gradient.
    return best.link, best_start, _any_depends_on(others, best.node)


def _any_depends_on(values: list[fx.Node], source: fx.Node) -> bool:
    reached, frontier = set(), list(values)
    while frontier and source not in reached:
        node = frontier.pop()
        if node not in reached and node >= source and needs_grad(node):
            reached.add(node)
            frontier += node.all_input_nodes
    return source in reached


def _absorb_pooling(norm: fx.Node) -> Pooling | None:
    """Takes out the pooling that follows a norm. A mean may come after a 1 x 1 convolution, as the two commute."""
    before, pool = norm, nodes.only_user(norm)
    if pool and _is_pointwise(pool, norm) and effects.can_wait_for(norm, pool):
        before, pool = pool, nodes.only_user(pool)
    pooling = _pooling(pool) if pool else None
    if not pool or not pooling or (before is not norm and pooling.reduction != "avg"):
        return None
    if any(effects.writes(node) is None for node in effects.between(before, pool)):  # such as a change of grad mode
        return None
    inherit(before, pool)
    norm.meta[ABSORBED] = [pool]
    pool.replace_all_uses_with(before)
    norm.graph.erase_node(pool)
    return pooling


def _is_pointwise(node: fx.Node, input: fx.Node) -> bool:
    named = nodes.arguments_if_known(node, conv2d) if nodes.calls(node, {torch.conv2d}) else None
    weight = example(named["weight"]) if named and named["input"] is input else None
    if not named or weight is None:
        return False
    return (example_geometry(weight)[0][2:], _pair(named["stride"]), _pair(named["padding"])) == (
        (1, 1),
        (1, 1),
        (0, 0),
    )


def _pooling(node: fx.Node) -> Pooling | None:
    reduction = "max" if nodes.calls(node, {F.max_pool2d, torch.max_pool2d}) else "avg"
    named = nodes.arguments_if_known(node, getattr(pools, f"{reduction}_pool2d"))
    output = example(node)
    if (
        not named
        or output is None
        or output.dim() != 4
        or (reduction == "avg" and not nodes.calls(node, {F.avg_pool2d}))
    ):
        return None
    taps, strides, padding = map(
        _pair, (named["kernel_size"], named["stride"] or named["kernel_size"], named["padding"])
    )
    is_plain = _pair(named.get("dilation", 1)) == (1, 1) and named.get("divisor_override") is None
    if not (taps and strides and padding and is_plain and isinstance(named["ceil_mode"], bool)):
        return None
    pooling = Pooling(reduction, taps, strides, padding, named["ceil_mode"])
    return pooling if pooling.has_kernel else None


def _pair(value: Any) -> Any:
    """None for what is not constant."""
    try:
        return each_axis(value, 2, 0)
    except NoKernel:
        return None
