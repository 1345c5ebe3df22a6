"""Takes the bias out of a dense convolution, for a group norm or a pointwise region to add on its way.

The vendors' libraries leave it to PyTorch, which spends a pass on adding it and another on its gradient.
"""

from typing import Any

from torch import Tensor, fx

from hotops.ops.pointwise.operators import biased
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import conv, fusing
from hotops.runtime.dynamo import example

TARGETS = effects.CONVOLUTIONS

MIN_ELEMENTS = 2**14
"""A smaller output's pass takes no longer than its launch."""


def apply(graph: fx.Graph) -> None:
    for node in list(filter(_is_worth_splitting, graph.nodes)):
        bias: Any = node.args[2]
        node.update_arg(2, None)
        node.meta = dict(nodes.followed_by(node, biased, bias, 1).meta)


def _is_worth_splitting(node: fx.Node) -> bool:
    """Grouped convolutions, and the others that have kernels here, add their own."""
    if not nodes.calls(node, effects.CONVOLUTIONS) or len(node.args) < 3 or conv.has_a_kernel(node):
        return False
    shape, output = fusing.shape_of(node), example(node)
    is_batched = len(shape) == len(fusing.shape_of(node.args[1])) and len(fusing.shape_of(node.args[2])) == 1
    is_large = fusing.has_a_layout(node) and fusing.has_at_least(MIN_ELEMENTS, node)
    return is_batched and is_large and output is not None and _adds_its_bias_apart(output)


def _adds_its_bias_apart(output: Tensor) -> bool:
    return output.is_cuda
