"""Has convolutions' parameters readied a batch at a time: see `Casts`.

Their gradients then arrive a batch at a time too, so batches are about the size of DistributedDataParallel's buckets.
"""

import math
import operator
from dataclasses import dataclass, field

from torch import fx

from hotops.ops.casts import Casts
from hotops.rewrite import effects, nodes
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.dynamo import example, is_module_state, is_size, needs_grad
from hotops.runtime.layouts import channels_last_strides, is_dense, lies_as

MAX_TENSORS = 32
MAX_ELEMENTS = 6 << 20


@dataclass
class _Batch:
    members: dict[fx.Node, tuple[Buffer, Buffer]] = field(default_factory=dict)
    """Each parameter's form, and its copy's."""
    uses: list[tuple[fx.Node, int]] = field(default_factory=list)
    """Convolutions, and which of their arguments is a member."""

    @property
    def is_full(self) -> bool:
        elements = sum(math.prod(source.shape) for source, _ in self.members.values())
        return len(self.members) >= MAX_TENSORS or elements >= MAX_ELEMENTS


def prepare(graph: fx.Graph, turned: set[fx.Node]) -> set[fx.Node]:
    """The convolutions in `turned` get channels-last weights. Returns the nodes that stand for parameters."""
    if any(map(effects.communicates, graph.nodes)):  # late gradients would reorder this rank's collectives
        return set()
    batches: list[_Batch] = []
    filling: dict[object, _Batch] = {}
    reached = _outputs_reached(graph)
    for node in graph.nodes:
        if effects.writes(node) is None and example(node) is None and not is_size(node):
            filling.clear()  # it may change the grad mode, or the stream
        for position in (1, 2) if nodes.calls(node, effects.CONVOLUTIONS) else ():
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


def _outputs_reached(graph: fx.Graph) -> dict[fx.Node, int]:
    """A bit for each output whose gradient passes through a node.

    A batch's members must agree in this, or a parameter that a loss leaves out would have its hooks called.
    """
    reached = dict.fromkeys(graph.nodes, 0)
    reached |= {node: 1 << i for i, node in enumerate(graph.output_node().all_input_nodes)}
    for node in reversed(graph.nodes):
        if needs_grad(node) or (example(node) is None and not is_size(node)):
            for source in node.all_input_nodes:
                reached[source] |= reached[node]
    return reached


def _forms(parameter: fx.Node, convolution: fx.Node, turns: bool) -> tuple[Buffer, Buffer, bool] | None:
    """The parameter's form, its copy's, and whether it gets a gradient. None where PyTorch should have it as it is."""
    value, output = example(parameter), example(convolution)
    if value is None or output is None or not is_module_state(parameter) or device.obstacle(value.device):
        return None
    is_only_read = all(nodes.calls(user, effects.CONVOLUTIONS) for user in parameter.users)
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
        node.update_arg(position, handles[node.args[position]])  # type: ignore[index]
    return list(handles.values())
