"""Batch norm, with the count before it and the residual add and ReLU after it."""

import operator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import fx

from hotops.ops.norm.function import BATCH_NORM
from hotops.rewrite import nodes
from hotops.runtime.dynamo import example, example_geometry

TARGETS = {F.batch_norm}


@dataclass
class _Match:
    members: list[fx.Node]
    """In graph order. Each result but the last is seen by the next member alone."""
    norm: fx.Node
    batches: fx.Node | None = None
    add: fx.Node | None = None
    relu: bool = False
    fork: bool = False


def apply(graph: fx.Graph) -> None:
    # Match on the untouched graph, whose every node `nodes` can judge, and only then change it.
    claimed: set[fx.Node] = set()
    matches = []
    for node in graph.nodes:
        if nodes.calls(node, TARGETS):
            matches.append(_match(node, claimed))
            claimed.update(matches[-1].members)
    forks = [_replace(graph, match) for match in matches]
    for first, second in filter(None, forks):
        last_user = max(first.users)
        last_user.replace_input_with(first, second)


def _match(norm: fx.Node, claimed: set[fx.Node]) -> _Match:
    match = _Match([norm], norm)
    if count := _count_before(norm):
        match.members.insert(0, count)
        match.batches = count.all_input_nodes[0]

    add = nodes.only_user(norm)
    if add and add not in claimed and _is_residual_add(add, norm) and _can_wait_for(match.members, add):
        match.members.append(add)
        match.add = add

    relu = nodes.only_user(match.members[-1])
    if relu and nodes.calls(relu, nodes.RELU | nodes.RELU_IN_PLACE) and _can_wait_for(match.members, relu):
        match.members.append(relu)
        match.relu = True

    match.fork = _can_fork(match.members[-1])
    return match


def _count_before(norm: fx.Node) -> fx.Node | None:
    """The `num_batches_tracked.add_(1)` that nn.BatchNorm makes just before a training call."""
    count = norm.prev
    if not nodes.calls(count, {"add_"}) or count.args[1:] != (1,) or count.kwargs or count.users:
        return None
    counter = example(count.args[0])
    is_counter = counter is not None and counter.dtype is torch.int64 and counter.dim() == 0
    return count if is_counter and nodes.arguments(norm, F.batch_norm)["training"] is True else None


def _is_residual_add(add: fx.Node, norm: fx.Node) -> bool:
    """Whether `add` gives just what `norm + residual` gives."""
    if not nodes.calls(add, nodes.ADD | nodes.ADD_IN_PLACE) or add.kwargs or len(add.args) != 2:
        return False
    left, right = map(example, add.args)
    if left is None or right is None or add.args[0] is add.args[1] or left.dtype != right.dtype:
        return False
    left_geometry, right_geometry = example_geometry(left), example_geometry(right)
    if add.args[0] is norm:
        return left.dim() == right.dim() and left_geometry[: left.dim()] == right_geometry[: right.dim()]
    # A sum takes its first operand's layout, and in place it overwrites that operand.
    return nodes.calls(add, nodes.ADD) and left_geometry == right_geometry


def _can_wait_for(members: list[fx.Node], target: fx.Node) -> bool:
    """Whether nothing would notice the members running as late as `target`."""
    between = members[-1].next
    while between is not target:
        if not all(nodes.independent(member, between) for member in members):
            return False
        between = between.next
    return True


def _can_fork(output: fx.Node) -> bool:
    """Whether two handles on one memory may stand for `output`: no user writes it, views it or lets it out."""
    written = [nodes.writes(user) for user in output.users]
    harmless = all(each is not None and output not in each for each in written)
    value = example(output)
    return len(output.users) > 1 and harmless and value is not None and value.requires_grad


def _replace(graph: fx.Graph, match: _Match) -> tuple[fx.Node, fx.Node] | None:
    """Puts one call in the members' place. If it forks, returns its two handles, the second still unused."""
    last = match.members[-1]
    residual = next(arg for arg in match.add.args if arg is not match.norm) if match.add else None
    args = *nodes.arguments(match.norm, F.batch_norm).values(), match.relu, residual, match.batches, match.fork
    with graph.inserting_before(last):
        fused = output = graph.call_function(BATCH_NORM, args)
        fused.meta = {**match.norm.meta}
        handles = None
        if match.fork:
            output, second = (graph.call_function(operator.getitem, (fused, i)) for i in range(2))
            handles = output, second
    last.replace_all_uses_with(output)
    for member in reversed(match.members):
        graph.erase_node(member)
    return handles
