"""Activation checkpointing. Dynamo only tags the region, for a compiler to act on, and there is none here."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from hotops.runtime import dynamo, modes
from hotops.tuner.settings import keeping_backend


def bodies(module: fx.GraphModule) -> list[Any]:
    """The graphs that are tagged."""
    names = (node.args[0].target for node in filter(dynamo.is_checkpoint, module.graph.nodes))
    return list(map(module.get_submodule, dict.fromkeys(names)))


def make_real(module: fx.GraphModule) -> None:
    """Turns each tag into a call to `checkpoint`."""
    for node in filter(dynamo.is_checkpoint, module.graph.nodes):
        attribute, *inputs = node.args
        body = module.get_submodule(attribute.target)
        state = {i for i, each in enumerate(inputs) if dynamo.is_module_state(each)}
        node.target = _checkpointed(state, dynamo.checkpoint_options(node, body))
        node.kwargs = {}


def is_real(node: fx.Node) -> bool:
    return getattr(node.target, "__module__", None) == __name__


def _checkpointed(state: set[int], options: dict[str, Any]) -> Callable[..., Any]:
    """Closes over the inputs at the positions `state`, as the model's own function did.

    Passed to `checkpoint`, they would be saved for backward, where a moved buffer is an error.
    """

    def checkpointed(body: fx.GraphModule, *inputs: Any) -> Any:
        held = [each if i in state else None for i, each in enumerate(inputs)]
        overrides = nullcontext if modes.function_overrides_apply() else modes.no_function_overrides

        @keeping_backend
        def run(*passed: Any) -> Any:
            with overrides():  # a recomputation comes after `dispatching_once` has returned
                return body.forward(*(held[i] if i in state else each for i, each in enumerate(passed)))

        return checkpoint(run, *(None if i in state else each for i, each in enumerate(inputs)), **options)

    return checkpointed
