"""The Dynamo backend: applies every pattern, and runs the graph with no compiler behind it."""

from collections.abc import Callable
from typing import Any

from torch import fx

from hotops.rewrite import checkpoints, effects, layout
from hotops.rewrite.patterns import (
    batch_norm,
    cat,
    chains,
    conv,
    conv_norm,
    forks,
    frozen,
    gemm,
    layer_norm,
    pool,
    stem,
)
from hotops.rewrite.replay.segment import Segment
from hotops.rewrite.replay.shelf import replayable
from hotops.rewrite.subclasses import dispatching_once

PATTERNS: tuple[Callable[[fx.Graph], None], ...] = (
    effects.follow_writes, layer_norm.find, frozen.apply, batch_norm.apply, chains.apply, conv_norm.pair, stem.find,
    layout.apply, forks.apply, conv_norm.fuse, stem.apply, layer_norm.apply, pool.apply, cat.apply, conv.apply,
    gemm.apply,
)  # fmt: skip
"""In this order: those from `conv_norm.fuse` on put operators in PyTorch's place that the others would not know."""
_TARGETS = {*frozen.TARGETS, *batch_norm.TARGETS, *layer_norm.TARGETS, *pool.TARGETS, *cat.TARGETS, *gemm.TARGETS}


def may_rewrite(function: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """A model that makes no such call has nothing to rewrite."""
    return function in _TARGETS or (function in conv.TARGETS and conv.is_grouped(args, keywords))


def backend(module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return dispatching_once(replayable(Segment(rewrite(module))), example_inputs)


def rewrite(module: fx.GraphModule) -> fx.GraphModule:
    """Rewrites a graph, and the checkpointed graphs inside it."""
    for body in checkpoints.bodies(module):
        rewrite(body)
    checkpoints.make_real(module)
    for step in PATTERNS:
        step(module.graph)
    module.graph.lint()
    module.recompile()
    return module
