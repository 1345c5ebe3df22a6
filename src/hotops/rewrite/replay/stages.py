"""Divides a graph into stages, each of which becomes one node of the program's autograd.

All of a stage's calls lead to the same outputs. So a backward reaches the parameters that it would reach without
hotops and no others, and all that flows through an output passes the tensor that the program holds. A stage also ends
after about a bucket's worth of parameters, so that DistributedDataParallel can send their gradients meanwhile.

Stages are runs of consecutive calls, so gradients are added up in the same order as on a plain step.
"""

import operator
from collections.abc import Iterator

from torch import fx

from hotops.rewrite import effects, nodes
from hotops.rewrite.replay.segment import example_bytes, require
from hotops.runtime import dynamo

BUCKET_BYTES = 25 << 20
MAX_BUCKETS = 16
MAX_STAGES = 96

_UNPACKS = {operator.getitem, getattr}


def of(graph: fx.Graph, in_buckets: bool) -> dict[fx.Node, int]:
    """The stage of each call."""
    reached, stages = _outputs_reached(graph), dict[fx.Node, int]()
    weights = {node: example_bytes(node) for node in graph.nodes if dynamo.is_module_state(node) and reached[node]}
    bucket = max(BUCKET_BYTES, sum(weights.values()) // MAX_BUCKETS)
    stage = outputs = filled = 0
    for node, may_cut in _calls(graph):
        if _unpacks(node) and (whole := node.args[0]) in stages:
            stages[node] = stages[whole]  # type: ignore[index]
            continue
        more = sum(weights.pop(each, 0) for each in node.all_input_nodes)
        is_full = in_buckets and may_cut and filled and filled + more > bucket
        if reached[node] and outputs and (reached[node] != outputs or is_full):
            stage, filled = stage + 1, 0
        stages[node], outputs, filled = stage, reached[node] or outputs, filled + more
    require(stage < MAX_STAGES, "its outputs' histories are too entangled")
    return stages


def _unpacks(node: fx.Node) -> bool:
    """Whether it takes one of the several results of a call. Autograd has one node for them all."""
    if not nodes.calls(node, _UNPACKS) or not isinstance(whole := node.args[0], fx.Node):
        return False
    return dynamo.example(whole) is None or dynamo.example(node) is None


def _outputs_reached(graph: fx.Graph) -> dict[fx.Node, int]:
    """A bit for each output whose gradient passes through a node."""
    reached = dict.fromkeys(graph.nodes, 0)
    reached |= {node: 1 << i for i, node in enumerate(graph.output_node().all_input_nodes)}
    for node in reversed(graph.nodes):
        value = dynamo.example(node)
        if dynamo.is_size(node) or (value is not None and not value.requires_grad):
            reached[node] = 0
        elif _overwrites(node):  # its gradient comes through later users of what it wrote
            reached[node] |= reached[node.all_input_nodes[0]]
        for source in node.all_input_nodes:
            reached[source] |= reached[node]
    return reached


def _overwrites(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    is_named_so = name == "setitem" or (name.endswith("_") and not name.endswith("__"))
    return bool(node.all_input_nodes) and (is_named_so or effects.is_in_place(node))


def _calls(graph: fx.Graph) -> Iterator[tuple[fx.Node, bool]]:
    """With each, whether a stage may begin there: no value that it would cut is overwritten, or hides tensors."""
    places = {node: i for i, node in enumerate(graph.nodes)}
    last_writes = {effects.origin(node.all_input_nodes[0]): places[node] for node in graph.nodes if _overwrites(node)}
    blocked_until = -1
    for node, place in places.items():
        if node.op in ("placeholder", "output"):
            continue
        yield node, place > blocked_until
        blocked_until = max(blocked_until, last_writes.get(node, -1))
        if isinstance(node.target, type):
            blocked_until = max([blocked_until, *map(places.__getitem__, node.users)])
