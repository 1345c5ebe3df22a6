"""Outputs that are views of an input, or of another output, are made after the replay, from the program's tensors.

They then share memory and history as they should.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from hotops.rewrite import nodes
from hotops.runtime import dynamo, switches


def memory(node: object) -> object:
    """Equal for nodes whose values shared memory in the traced call. None if that is unknown."""
    tensor = dynamo.example(node, or_first=True)
    return tensor.untyped_storage() if tensor is not None and tensor.layout is torch.strided else None


def is_view(node: fx.Node) -> bool:
    """Of its first argument. An operator that works in place, or does nothing, returns that very tensor instead."""
    source = next(iter(node.all_input_nodes), None)
    is_same = dynamo.example(node) is dynamo.example(source) is not None
    return not is_same and memory(node) is memory(source) is not None


def split_off(module: fx.GraphModule) -> Callable[..., Any] | None:
    """The function that makes the graph's outputs, from its inputs and what it returns now. None if nothing moved."""
    graph, output = module.graph, module.graph.output_node()
    inputs, late = graph.find_nodes(op="placeholder"), _late_views(graph)
    if not late:
        return None
    sources = dict.fromkeys(each for node in (*late, output) for each in node.all_input_nodes)
    results = [each for each in sources if each not in late and each.op != "placeholder"]
    views = fx.Graph()
    copies = {node: views.placeholder(f"value_{i}") for i, node in enumerate([*inputs, *results])}
    for node in (*sorted(late), output):
        copies[node] = views.node_copy(node, copies.__getitem__)
    output.args = (tuple(results),)
    for node in sorted(late, reverse=True):
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return fx.GraphModule(module, views).forward


def _late_views(graph: fx.Graph) -> set[fx.Node]:
    """Those that share memory, that nothing in the graph uses, and that would be the same if made at its end."""
    output = graph.output_node()
    holders = Counter(map(memory, {*graph.find_nodes(op="placeholder"), *output.all_input_nodes}))
    barriers = [node for node in graph.nodes if nodes.calls(node, {switches.GRAD_MODE})]

    def can_wait(node: fx.Node) -> bool:
        return is_view(node) and not (barriers and node < barriers[-1])

    late: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.users and node.users.keys() <= {output, *late} and can_wait(node) and holders[memory(node)] > 1:
            source = node.all_input_nodes[0]
            if dynamo.example(source) is not None:
                late.add(node)
            elif can_wait(source):  # one of a `split`'s pieces. The graph may keep the others
                late |= {node, source}
    return late
