"""The Dynamo backend: applies every pattern, and runs the graph with no compiler behind it."""

from collections.abc import Callable
from typing import Any

from torch import fx

from hotops.rewrite import checkpoints
from hotops.rewrite.patterns import batch_norm, cat, conv, pool

PATTERNS: tuple[Callable[[fx.Graph], None], ...] = (batch_norm.apply, pool.apply, cat.apply, conv.apply)
_TARGETS = {*batch_norm.TARGETS, *pool.TARGETS, *cat.TARGETS}


def may_rewrite(function: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """A model that makes no such call has nothing to rewrite."""
    return function in _TARGETS or (function in conv.TARGETS and conv.is_grouped(args, keywords))


def backend(module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return rewrite(module).forward


def rewrite(module: fx.GraphModule, *further: Callable[[fx.Graph], None]) -> fx.GraphModule:
    """Rewrites a graph and the checkpointed graphs inside it, with the patterns and then `further`."""
    for body in checkpoints.make_real(module):
        rewrite(body, *further)
    for step in (*PATTERNS, *further):
        step(module.graph)
    module.graph.lint()
    module.recompile()
    return module
