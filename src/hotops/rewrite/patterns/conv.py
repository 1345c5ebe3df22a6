"""Convolutions: grouped ones, a stem's, and a dense one whose only user is a batch norm.

A stem convolves images of few channels, which need no gradient. Any other dense one would only pay for a fallback.
"""

from typing import Any

import torch
from torch import fx

from hotops.ops.conv import CONV1D, CONV2D, CONV3D
from hotops.ops.conv_norm import CONV_BATCH_NORM
from hotops.ops.conv_norm.plan import may_pay
from hotops.ops.convolutions import conv2d
from hotops.ops.norm import BATCH_NORM
from hotops.ops.stem import STEM_CONV
from hotops.ops.stem.plan import suits
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import fusing
from hotops.rewrite.patterns.batch_norm import norms
from hotops.runtime import device
from hotops.runtime.dynamo import example, example_geometry, needs_grad

GROUPED = {torch.conv1d: CONV1D, torch.conv2d: CONV2D, torch.conv3d: CONV3D}
_STEM, _PAIRED, DENSE = "hotops_stem", "hotops_paired", "hotops_dense"


def replace_grouped(graph: fx.Graph) -> None:
    for node in graph.nodes:
        named = nodes.calls(node, GROUPED) and nodes.arguments_if_known(node, conv2d)
        if named and named["groups"] != 1:
            nodes.retarget(node, GROUPED[node.target], named)


def is_grouped(function: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    return function in GROUPED and bool((args[6] if len(args) > 6 else keywords.get("groups", 1)) != 1)


def has_a_kernel(convolution: fx.Node) -> bool:
    """Whether one of the steps here or in `dense` will replace it."""
    is_marked = any(convolution.meta.get(mark) for mark in (_STEM, _PAIRED, DENSE))
    return is_marked or is_grouped(convolution.target, convolution.args, convolution.kwargs)


def find_stems(graph: fx.Graph) -> None:
    """Comes before the steps that give convolutions operands of which Dynamo has no example."""
    for node in graph.nodes:
        named = nodes.calls(node, {torch.conv2d}) and nodes.arguments_if_known(node, conv2d)
        if named and named["groups"] == 1 and not needs_grad(named["input"]):
            weight, output = example(named["weight"]), example(node)
            if weight is not None and output is not None and not device.obstacle(output.device):
                node.meta[_STEM] = output.dtype.itemsize == 2 and suits(example_geometry(weight)[0])


def activate_stems(graph: fx.Graph) -> None:
    """In inference, a stem takes its activation before a pointwise region does."""
    for node in list(graph.nodes):
        user = nodes.only_user(node) if node.meta.get(_STEM) and nodes.calls(node, {torch.conv2d}) else None
        if user is not node.next or needs_grad(node) or not fusing.looks_alike(node, user):
            continue
        if fields := fusing.activation_of(user, node):
            _replace_stem(node)
            fusing.update(fusing.take_over(node, user), **fields)


def replace_stems(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.meta.get(_STEM) and nodes.calls(node, {torch.conv2d}):
            _replace_stem(node)


def _replace_stem(node: fx.Node) -> None:
    named = nodes.arguments(node, conv2d)
    del named["groups"]
    nodes.retarget(node, STEM_CONV, named)


def pair_with_norms(graph: fx.Graph) -> None:
    """Moves each convolution to its norm, while the calls between them are still ones whose effects are known."""
    for norm in norms(graph):
        convolution = fusing.call_of(norm).x
        if _may_fuse(convolution, norm) and effects.can_wait_for(convolution, norm):
            norm.prepend(convolution)
            convolution.meta[_PAIRED] = True


def fuse_with_norms(graph: fx.Graph) -> None:
    """Comes after the steps that must see convolutions and norms as such. They may have parted a pair."""
    for norm in norms(graph):
        convolution = fusing.call_of(norm).x
        if convolution.meta.get(_PAIRED):
            *operands, _ = nodes.arguments(convolution, conv2d).values()
            tensors, settings = operands[:3], [tuple(each) if isinstance(each, list) else each for each in operands[3:]]
            norm.target, norm.args = CONV_BATCH_NORM, (*tensors, *settings, *norm.args[1:])
            graph.erase_node(convolution)


def _may_fuse(convolution: fx.Node, norm: fx.Node) -> bool:
    if not (norm.target is BATCH_NORM and nodes.calls(convolution, {torch.conv2d}) and nodes.only_user(convolution)):
        return False
    named, call, z = nodes.arguments_if_known(convolution, conv2d), fusing.call_of(norm), example(convolution)
    weight = example(named["weight"]) if named and named["groups"] == 1 else None
    if weight is None or z is None or z.dtype.itemsize != 2 or device.obstacle(z.device) or call.frozen:
        return False
    if call.residual is convolution:
        return False
    return may_pay(example_geometry(weight)[0], call.training is True) and (call.training or not needs_grad(norm))
