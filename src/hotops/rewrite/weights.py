"""Casts convolutions' parameters a batch at a time: as autocast would, and to channels-last where that is wanted.

One by one, their launches and autograd nodes make a contiguous ResNet's step 15% longer on a slow host. Gradients then
arrive a batch at a time too, so batches are about the size of DistributedDataParallel's buckets.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from hotops.rewrite import effects, nodes
from hotops.runtime import device
from hotops.runtime.dynamo import example, is_module_state, is_size, needs_grad
from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.layouts import channels_last_strides, exactly_strided, is_dense, lies_as
from hotops.runtime.memory import Buffer, copy_each
from hotops.runtime.modes import ORDINARY, backward_needs_pytorch, direct_apply
from hotops.tuner.settings import current_backend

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


class Casts:
    """From tensors like `sources` to tensors like `targets`. Gradients return with the sources' very strides."""

    def __init__(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        self.__name__ = "casts"  # what an FX graph prints for a call to it
        self.sources, self.targets = sources, targets

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if current_backend() == "torch" or not all(type(each) in ORDINARY for each in tensors):
            return tensors
        return _apply(self, *tensors)


def _converted(tensors: Sequence[Tensor | None], sources: Sequence[Buffer], targets: Sequence[Buffer]) -> list[Any]:
    """Those that keep their strides share one launch. Where the dtype stays too, nothing is copied."""
    results: list[Any] = []
    alike: tuple[list[Tensor], list[Tensor]] = [], []
    others: tuple[list[Tensor], list[Tensor]] = [], []
    for tensor, source, target in zip(tensors, sources, targets, strict=True):
        keeps_strides = source.strides == target.strides
        if tensor is None:
            results.append(None)
        elif keeps_strides and source.dtype is target.dtype:
            results.append(exactly_strided(tensor.detach(), target.strides))
        else:
            results.append(target())
            batch = alike if keeps_strides else others
            batch[0].append(results[-1])
            batch[1].append(tensor)
    for batch in (alike, others):
        if batch[0]:
            copy_each(*batch)
    return results


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, casts: Casts, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.casts = casts
        ctx.set_materialize_grads(False)
        return tuple(_converted(tensors, casts.sources, casts.targets))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        casts, given = ctx.casts, next((grad for grad in grads if grad is not None), None)
        if given is None or not backward_needs_pytorch(given) or is_rehearsing():
            return None, *_converted(grads, casts.targets, casts.sources)
        pairs = zip(grads, casts.sources, strict=True)
        return None, *(grad if grad is None else _laid_as(grad.to(source.dtype), source) for grad, source in pairs)


def _laid_as(grad: Tensor, source: Buffer) -> Tensor:
    order = sorted(range(grad.dim()), key=lambda axis: -source.strides[axis])
    permuted = grad.permute(order)
    return permuted.reshape(-1).view(permuted.shape).permute([order.index(axis) for axis in range(grad.dim())])


_apply = direct_apply(_Cast)
