"""Max pooling, one node for one."""

import torch.nn.functional as F
from torch import fx

from hotops.ops.pool.function import MAX_POOL2D, max_pool2d
from hotops.rewrite import nodes

TARGETS = nodes.MAX_POOL2D | {F.max_pool2d_with_indices}


def apply(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if nodes.calls(node, TARGETS):
            named = nodes.arguments(node, max_pool2d)
            if node.target is F.max_pool2d_with_indices:
                named["return_indices"] = True
            node.target, node.args, node.kwargs = MAX_POOL2D, tuple(named.values()), {}
