"""The running statistics and counters of all a graph's norms, updated together at its end.

It is for a compiler, which would launch two tiny kernels for each norm. The norms are given blank statistics and a
momentum of 1, and so leave the batch's own there.
"""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from hotops.ops.norm import BATCH_NORM, CHAIN
from hotops.ops.norm.reference import Call
from hotops.rewrite.patterns.batch_norm import norms
from hotops.rewrite.patterns.fusing import call_of
from hotops.runtime.dynamo import example, example_geometry, is_ordinary, needs_grad

_MAY_WAIT = "hotops_tracking_may_wait"


def find(graph: fx.Graph) -> None:
    """Comes while the norms' inputs still have Dynamo's examples."""
    inputs = {node: value for node in graph.find_nodes(op="placeholder") if (value := example(node)) is not None}
    if not all(is_ordinary(value) and value.layout is torch.strided for value in inputs.values()):
        return
    storages = {node: value.untyped_storage() for node, value in inputs.items()}
    views = Counter(storages.values())

    def is_private(node: fx.Node) -> bool:
        return node in inputs and len(node.users) == views[storages[node]] == 1 and not needs_grad(node)

    for norm in norms(graph):
        call = call_of(norm)
        x, state = example(call.x), (call.running_mean, call.running_var, call.batches)
        if norm.target is BATCH_NORM and call.training is True and isinstance(call.momentum, float) and x is not None:
            norm.meta[_MAY_WAIT] = (
                all(map(is_private, state))
                and state[0] is not state[1]
                and all(inputs[each].dtype is torch.float32 for each in state[:2])
                and all(example_geometry(x)[0])  # an empty batch moves no statistics
            )


def apply(graph: fx.Graph) -> None:
    by_momentum = defaultdict(list)
    for norm in list(graph.nodes):
        if norm.meta.get(_MAY_WAIT):
            start = int(norm.target is CHAIN)  # its pooling stands where a `Call` has `x`
            end = start + len(Call._fields)
            call: Any = Call(*norm.args[start:end])
            running = call.running_mean, call.running_var
            with graph.inserting_before(norm):
                mean, variance = found = [graph.call_function(torch.zeros_like, (each,)) for each in running]
            blank = call._replace(running_mean=mean, running_var=variance, momentum=1.0, batches=None)
            norm.args = *norm.args[:start], *blank, *norm.args[end:]
            by_momentum[call.momentum].append((*running, *found, call.batches))
    with graph.inserting_before(graph.output_node()):
        for momentum, rows in by_momentum.items():
            means, variances, found_means, found_variances, counters = zip(*rows, strict=True)
            graph.call_function(_track, (means + variances, found_means + found_variances, counters, momentum))


def _track(
    running: tuple[Tensor, ...], found: tuple[Tensor, ...], counters: tuple[Tensor, ...], momentum: float
) -> None:
    torch._foreach_mul_(running, 1 - momentum)
    torch._foreach_add_(running, found, alpha=momentum)
    torch._foreach_add_(counters, 1)
