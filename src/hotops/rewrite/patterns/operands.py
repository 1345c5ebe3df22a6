"""Readies a graph for `pointwise`: repeated calls go, and the copies that a region could make are spelled out."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from hotops.ops.dense import MODELS_DENSE_CONV
from hotops.rewrite import effects, nodes, weights
from hotops.rewrite.patterns import conv, fusing
from hotops.rewrite.patterns.terms import dtype_of, is_a_slice, is_large, is_small, term_of
from hotops.runtime.dynamo import example, inherit, is_size, needs_grad

_SOFTMAX, _MATMUL = nodes.spellings("softmax"), nodes.spellings("matmul", "bmm")


def prepare(graph: fx.Graph) -> None:
    _merge_like_activations(graph)
    _spell_out_copies(graph)
    for node in graph.nodes:
        if nodes.calls(node, _SOFTMAX) and is_large(node) and dtype_of(node) is torch.float32:
            _spell_out_casts(node)


def _merge_like_activations(graph: fx.Graph) -> None:
    """As of an embedding that every block reads. In inference, keeping a large result would take more memory."""
    writes, first, merged = effects.Writes(), dict[object, fx.Node](), dict[fx.Node, fx.Node]()
    reached = weights.outputs_reached(graph)
    for node in graph.nodes:
        if effects.uses_streams(node):
            first.clear()
        x: Any = next(iter(node.all_input_nodes), None)
        fields = fusing.activation_of(node, x)
        if fields and fusing.shape_of(node) and not effects.is_in_place(node) and (needs_grad(node) or is_small(node)):
            twin = first.setdefault((x, *fields.values(), needs_grad(node), reached[node], dtype_of(node)), node)
            if twin is not node and all(writes.is_final(each, twin) for each in (x, twin, node)):
                merged[node] = twin
    for node, twin in merged.items():
        node.replace_all_uses_with(twin)
        graph.erase_node(node)


def _spell_out_copies(graph: fx.Graph) -> None:
    """Spells out the copies that products would make of their input, so that a region can make them on its way."""
    writes = effects.Writes()
    products = {F.linear, MODELS_DENSE_CONV, *effects.CONVOLUTIONS}
    wanted: list[tuple[fx.Node, list[fx.Node], tuple[Any, ...]]] = []
    for node in filter(is_large, graph.nodes):
        users = [user for user in sorted(node.users) if nodes.calls(user, products) and user.args[:1] == (node,)]
        dtypes = {result.dtype if (result := example(user)) is not None else None for user in users}
        if len(dtypes) != 1 or (len(users) > 1 and not _may_share_a_copy(node, users, writes)):
            continue
        is_narrowed = dtype_of(node) is torch.float32 and dtypes < {torch.float16, torch.bfloat16}
        has_company = term_of(node) or (needs_grad(node) and sum(not is_size(each) for each in node.users) > len(users))
        # Several products' gradients would be added in 16 bits, where PyTorch adds them in 32.
        if is_narrowed and has_company and not (len(users) > 1 and needs_grad(node)):
            wanted.append((node, users, ("to", *dtypes)))
        elif dtypes == {dtype_of(node)} and is_a_slice(node) and all(map(_is_pytorchs_convolution, users)):
            wanted.append((node, users, ("clone",)))
    for node, users, (method, *arguments) in wanted:
        with graph.inserting_before(users[0]):
            copy = graph.call_method(method, (node, *arguments))
        inherit(copy, node)
        for user in users:
            user.update_arg(0, copy)


def _spell_out_casts(softmax: fx.Node) -> None:
    """Those that autocast makes in attention. PyTorch widens slowly, and would leave a transposed gradient so."""
    scores = softmax.all_input_nodes[0]
    casts = [(scores, softmax)] * (dtype_of(scores) is torch.bfloat16)  # its kernel reads float16 as it is
    for value in effects.aliases(softmax):
        user = nodes.only_user(value)
        if user and nodes.calls(user, _MATMUL) and len(user.all_input_nodes) == 2 and dtype_of(value) is torch.float32:
            casts.append((value, user))
    for value, user in casts:
        given, dtype = example(value), dtype_of(user)
        if given is not None and dtype and dtype is not given.dtype:
            with user.graph.inserting_before(user):
                cast = user.graph.call_method("to", (value, dtype))
            cast.meta["example_value"] = given.detach().to(dtype).requires_grad_(needs_grad(value) and needs_grad(user))
            user.replace_input_with(value, cast)


def _may_share_a_copy(value: fx.Node, users: list[fx.Node], writes: effects.Writes) -> bool:
    """An unknown call between them could change the grad mode, or the stream."""
    is_known = all(effects.writes(node) is not None for node in effects.between(users[0], users[-1]))
    return is_known and writes.is_final(value, value.next)


def _is_pytorchs_convolution(node: fx.Node) -> bool:
    return nodes.calls(node, effects.CONVOLUTIONS) and not conv.has_a_kernel(node)
