"""Grouped convolution, one node for one. A hand-over would only cost a dense one time."""

from typing import Any

import torch
from torch import fx

from hotops.ops.conv import function, operators
from hotops.rewrite import nodes

TARGETS = {torch.conv1d: operators.CONV1D, torch.conv2d: operators.CONV2D, torch.conv3d: operators.CONV3D}


def apply(graph: fx.Graph) -> None:
    for node in graph.nodes:
        named = nodes.calls(node, TARGETS) and nodes.arguments_if_known(node, function.conv2d)
        if named and named["groups"] != 1:
            nodes.retarget(node, TARGETS[node.target], named)


def is_grouped(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether a call to one of the targets is."""
    return bool((args[6] if len(args) > 6 else keywords.get("groups", 1)) != 1)
