"""Casts products' parameters a batch at a time: as autocast would, and to channels-last where that is wanted.

One by one, their launches and autograd nodes make a contiguous ResNet's step 15% longer on a slow host. Gradients then
arrive a batch at a time too, so batches are about the size of DistributedDataParallel's buckets.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import fx

from hotops.ops.pointwise.operators import biased
from hotops.rewrite import effects, nodes
from hotops.rewrite.casts import Casts
from hotops.runtime import device
from hotops.runtime.dynamo import example, is_module_state, is_size, needs_grad
from hotops.runtime.layouts import channels_last_strides, is_dense, lies_as
from hotops.runtime.memory import Buffer

MAX_TENSORS = 32
MAX_ELEMENTS = 6 << 20

_PRODUCTS = {F.linear, biased, *effects.CONVOLUTIONS}


@dataclass
class _Batch:
    members: dict[fx.Node, tuple[Buffer, Buffer]] = field(default_factory=dict)
    """Each parameter's form, and its copy's."""
    uses: list[tuple[fx.Node, int]] = field(default_factory=list)
    """Products, and which of their arguments is a member."""

    @property
    def is_full(self) -> bool:
        elements = sum(math.prod(source.shape) for source, _ in self.members.values())
        return len(self.members) >= MAX_TENSORS or elements >= MAX_ELEMENTS


def prepare(graph: fx.Graph, turned: set[fx.Node]) -> set[fx.Node]:
    """The convolutions in `turned` get channels-last weights. Returns the nodes that stand for parameters."""
    if any(map(effects.communicates, graph.nodes)):  # late gradients would reorder this rank's collectives
        return set()
    if not any(nodes.calls(node, effects.CONVOLUTIONS) for node in graph.nodes):
        return set()  # as a recurrent cell's, which runs many times on the one copy that autocast caches
    batches: list[_Batch] = []
    filling: dict[object, _Batch] = {}
    reached = outputs_reached(graph)
    for node in graph.nodes:
        if effects.may_switch_modes(node):
            filling.clear()
        for position in (1, 2) if nodes.calls(node, _PRODUCTS) else ():
            parameter = node.args[position] if position < len(node.args) else None
            if isinstance(parameter, fx.Node) and (found := _forms(parameter, node, node in turned and position == 1)):
                source, target, learns = found
                kind = source.dtype, target.dtype, source.device, learns, node in turned, reached[node]
                if kind not in filling or (filling[kind].is_full and parameter not in filling[kind].members):
                    filling[kind] = _Batch()
                    batches.append(filling[kind])
                filling[kind].members[parameter] = source, target
                filling[kind].uses.append((node, position))
    return {handle for batch in batches for handle in _insert(graph, batch)}


def is_a_cast(value: fx.Node) -> bool:
    """Whether it is a parameter's copy in another dtype, which nothing overwrites."""
    batch, index = value.args if value.target is operator.getitem else (None, None)
    casts: Any = getattr(batch, "target", None)
    return isinstance(casts, Casts) and casts.sources[index].dtype != casts.targets[index].dtype  # type: ignore[index]


def outputs_reached(graph: fx.Graph) -> dict[fx.Node, int]:
    """A bit for each output whose gradient passes through a node.

    Calls that share a backward must agree in this, or a parameter that a loss leaves out would have its hooks called.
    """
    reached = dict.fromkeys(graph.nodes, 0)
    reached |= {node: 1 << i for i, node in enumerate(graph.output_node().all_input_nodes)}
    for node in reversed(graph.nodes):
        if needs_grad(node) or (example(node) is None and not is_size(node)):
            for source in node.all_input_nodes:
                reached[source] |= reached[node]
    return reached


def _forms(parameter: fx.Node, product: fx.Node, turns: bool) -> tuple[Buffer, Buffer, bool] | None:
    """The parameter's form, its copy's, and whether it gets a gradient. None where PyTorch should have it as it is."""
    value, output = example(parameter), example(product)
    if value is None or output is None or not is_module_state(parameter) or device.obstacle(value.device):
        return None
    is_only_read = all(nodes.calls(user, _PRODUCTS) for user in parameter.users)
    if not (is_only_read and all(type(size) is int for size in (*value.shape, *value.stride())) and is_dense(value)):
        return None
    learns = value.requires_grad and output.requires_grad
    interleaved = channels_last_strides(value.shape) if turns else value.stride()
    moves = not lies_as(value, interleaved)
    # Where there is no gradient, autocast may have the copy already.
    if not (moves or (learns and (turns or value.dtype != output.dtype))):
        return None
    target = Buffer(value.shape, interleaved if moves else value.stride(), output.dtype, value.device)
    return Buffer(value.shape, value.stride(), value.dtype, value.device), target, learns


def _insert(graph: fx.Graph, batch: _Batch) -> list[fx.Node]:
    with graph.inserting_before(batch.uses[0][0]):
        copies = graph.call_function(Casts(*zip(*batch.members.values(), strict=True)), tuple(batch.members))
        handles = {each: graph.call_function(operator.getitem, (copies, i)) for i, each in enumerate(batch.members)}
    for node, position in batch.uses:
        parameter: Any = node.args[position]
        node.update_arg(position, handles[parameter])
        if node.target in (F.linear, biased) and (value := example(parameter)) is not None:  # later steps ask for it
            cast = value.detach().to(batch.members[parameter][1].dtype)
            handles[parameter].meta["example_value"] = cast.requires_grad_()
    return list(handles.values())
