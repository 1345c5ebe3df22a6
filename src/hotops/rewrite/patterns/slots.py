"""A `cat` whose pieces dense convolutions write in place: see `ops.dense.slots`.

In a dense block each `cat` begins with the pieces of the one before. It then takes that one in their stead, and all of
them share one buffer.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from hotops.ops.dense import FIELDS, MODELS_DENSE_CONV
from hotops.ops.dense.slots import CatBuffer, Slot, join
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import chains, fusing, upsample
from hotops.runtime.dynamo import example, needs_grad

ALIGNMENT = 8
"""Channels. A piece that began elsewhere would be read and written in narrow accesses."""

_SPLITS = nodes.spellings("chunk", "split")


@dataclass
class _Block:
    """Cats that share a buffer."""

    pieces: list[fx.Node]
    """The last one's."""
    cats: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    """Each with what it joins."""


def apply(graph: fx.Graph) -> None:
    writes, blocks = effects.Writes(), dict[fx.Node, _Block]()
    found: list[_Block] = []
    for node in graph.nodes:
        pieces = _unsplit(chains.pieces_of(node))
        if not pieces or not _may_share_memory(node, pieces, writes):
            continue
        block = blocks.get(pieces[0])
        if block and _extends(block, node, pieces, writes):
            block.cats[node], block.pieces = [max(block.cats), *pieces[len(block.pieces) :]], pieces
        else:
            found.append(_Block(pieces, {node: pieces}))
            blocks[pieces[0]] = found[-1]
    for block in found:
        _share_buffer(graph, block)


def _unsplit(pieces: list[fx.Node]) -> list[fx.Node]:
    """With a tensor in place of all its chunks, where they stand in order."""
    found, rest = list[fx.Node](), list(pieces)
    while rest:
        split: Any = rest[0].args[0] if nodes.calls(rest[0], {operator.getitem}) else None
        is_split = nodes.calls(split, _SPLITS) and nodes.argument(split, 2, "dim", 0) == 1
        count = len(split.meta.get("example_value", ())) if is_split else 0
        chunks = [(each.target, *each.args) for each in rest[:count]]
        is_whole = count and chunks == [(operator.getitem, split, i) for i in range(count)]
        if is_whole and _may_stand_for(whole := split.all_input_nodes[0], rest[:count]):
            found, rest = [*found, whole], rest[count:]
        else:
            found.append(rest.pop(0))
    return found


def _may_stand_for(whole: fx.Node, chunks: list[fx.Node]) -> bool:
    """The cat's gradient will then bypass the chunks, so the program must get hold of none."""
    uses = [(user, chunk) for chunk in chunks for user in chunk.users]
    is_hidden = all(effects.writes(user) == [] and effects.viewed(user) is not chunk for user, chunk in uses)
    is_alike = needs_grad(chunks[0]) == needs_grad(whole) and not effects.may_be_unrecorded(chunks[0])
    return is_alike and (is_hidden or not needs_grad(whole))


def _may_share_memory(cat: fx.Node, pieces: list[fx.Node], writes: effects.Writes) -> bool:
    is_image = len(fusing.shape_of(cat)) in (4, 5) and fusing.has_a_layout(cat)
    is_resized = any(nodes.calls(each, upsample.TARGETS) for each in pieces)  # whose kernel makes the whole
    return is_image and not is_resized and all(map(_is_aligned, pieces)) and writes.is_final(cat, cat)


def _is_aligned(piece: fx.Node) -> bool:
    value = example(piece)
    return value is not None and type(width := value.shape[1]) is int and width > 0 and width % ALIGNMENT == 0


def _extends(block: _Block, cat: fx.Node, pieces: list[fx.Node], writes: effects.Writes) -> bool:
    last, count = max(block.cats), len(block.pieces)
    if len(pieces) <= count or pieces[:count] != block.pieces or not _may_have_gaps(last):
        return False
    is_alike = needs_grad(last) == any(map(needs_grad, block.pieces))
    return is_alike and not any(writes.may_change(piece, last, cat) for piece in block.pieces)


def _may_have_gaps(value: fx.Node) -> bool:
    """Whether all its users read it as fast with them, and give the same results."""
    return all(
        nodes.calls(user, {MODELS_DENSE_CONV, join, *nodes.CAT})
        or (nodes.calls(user, _SPLITS) and all(_is_chunk(each) and _may_have_gaps(each) for each in user.users))
        for user in value.users
    )


def _is_chunk(node: fx.Node) -> bool:
    return nodes.calls(node, {operator.getitem}) and example(node) is not None


def _share_buffer(graph: fx.Graph, block: _Block) -> None:
    starts, channels = {}, 0
    for piece in block.pieces:
        if piece.target is MODELS_DENSE_CONV and len(piece.args) == FIELDS and _may_have_gaps(piece):
            starts[piece] = channels
        channels += fusing.shape_of(piece)[1]
    if not starts and len(block.cats) == 1:
        return
    with graph.inserting_before(min([*starts, *block.cats])):
        buffer = graph.call_function(CatBuffer, (channels,))
    for piece, start in starts.items():
        with graph.inserting_before(piece):
            piece.args = *piece.args, graph.call_function(Slot, (buffer, start))
    for cat, pieces in block.cats.items():
        nodes.retarget(cat, join, {"pieces": pieces, "buffer": buffer})
