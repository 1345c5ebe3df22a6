"""The Dynamo backend: applies every pattern, and runs the graph with no compiler behind it."""

from collections.abc import Callable
from typing import Any

from torch import fx

from hotops.rewrite import checkpoints
from hotops.rewrite.patterns import batch_norm, cat, pool

PATTERNS: tuple[Callable[[fx.Graph], None], ...] = (batch_norm.apply, pool.apply, cat.apply)
TARGETS = {*batch_norm.TARGETS, *pool.TARGETS, *cat.TARGETS}
"""A model that calls none of these has nothing to rewrite."""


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
