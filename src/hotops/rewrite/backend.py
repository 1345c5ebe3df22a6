"""The Dynamo backend: applies every pattern, and runs the graph with no compiler behind it."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import fx

from hotops.rewrite import effects, layout
from hotops.rewrite.patterns import (
    batch_norm,
    bias,
    chains,
    conv,
    dense,
    group_norm,
    grouped_epilogue,
    layer_norm,
    one_for_one,
    pointwise,
    slots,
    splits,
    upsample,
)
from hotops.rewrite.precompile import precompiling
from hotops.rewrite.replay.cache import replayable
from hotops.rewrite.replay.segment import Segment
from hotops.rewrite.subclasses import dispatching_once

PATTERNS: tuple[Callable[[fx.Graph], None], ...] = (
    effects.skip_idle_dropouts,
    effects.follow_writes,
    layer_norm.find,
    group_norm.replace,
    batch_norm.gather_frozen,
    batch_norm.apply,
    chains.apply,
    conv.pair_with_norms,
    conv.find_stems,
    dense.find,
    bias.apply,
    group_norm.fuse,
    upsample.find,
    layout.apply,
    dense.apply,
    slots.apply,
    dense.fork,
    dense.fuse_statistics,
    conv.activate_stems,
    splits.find,
    pointwise.apply,
    batch_norm.fork,
    # From here on, steps put operators in PyTorch's place that those above would not know.
    conv.fuse_with_norms,
    conv.replace_stems,
    layer_norm.apply,
    upsample.apply,
    splits.apply,
    one_for_one.replace_pools,
    one_for_one.replace_joins,
    conv.replace_grouped,
    grouped_epilogue.apply,
    one_for_one.replace_products,
)
_TARGETS = {target for step in PATTERNS for target in getattr(inspect.getmodule(step), "TARGETS", ())}


def may_rewrite(function: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """A model that makes no such call has nothing to rewrite."""
    return function in _TARGETS or conv.is_grouped(function, args, keywords)


def backend(module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return dispatching_once(precompiling(replayable(Segment(rewrite(module))), module), example_inputs)


def rewrite(module: fx.GraphModule) -> fx.GraphModule:
    for step in PATTERNS:
        step(module.graph)
    module.graph.lint()
    module.recompile()
    return module
