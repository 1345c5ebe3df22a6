"""Dynamo's graphs, and what the rest of hotops asks of its tracing. Importing this does not load Dynamo."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import fx

from hotops.runtime.compilers import at_trace_time
from hotops.runtime.layouts import in_a_memory_format
from hotops.runtime.scopes import setting

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

ANNOUNCEMENTS = torch._assert, torch._C._log_api_usage_once
"""Calls that a graph keeps, although they touch no tensor."""

DEFERRED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
"""Code that runs after its call has returned. Dynamo would assemble it wrongly."""
CUMULATIVE = -(2.0**100)
"""The momentum that a graph has for a batch norm whose own is None. Reading its counter would break the graph."""
weight_setters: "WeakSet[fx.Graph]" = WeakSet()
"""The graphs that return weights for layers to keep, as the hook of `torch.nn.utils.weight_norm` makes them."""


class Break(NamedTuple):
    file: str
    line: int
    code: str
    cause: str


breaks: ContextVar[list[Break] | None] = ContextVar("hotops.breaks", default=None)
is_tracing = ContextVar("hotops.tracing", default=False)
interruption: ContextVar[Callable[[], None]] = ContextVar("hotops.interruption", default=lambda: None)


def forward_of(module: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo's graphs make theirs on the first call, in a wrapper that prints each error and cuts its traceback."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    _LazyGraphModule.force_recompile(module)
    return module.forward


def interruptible(interrupt: Callable[[], None]) -> AbstractContextManager[object]:
    """Tracing calls `interrupt` before each instruction. It may raise a BaseException to give up."""
    enclosing = interruption.get()

    def both() -> None:
        enclosing()
        interrupt()

    return setting(interruption, both)


@contextmanager
def noting_breaks() -> Iterator[list[Break]]:
    """Of what is traced inside it. Each function that leads to a break notes it."""
    found: list[Break] = []
    with setting(breaks, found):
        yield found


def sync_batch_norm(
    input: torch.Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any,
    training: bool, momentum: float, eps: float, group_id: int, size: int,
) -> torch.Tensor:  # fmt: skip
    """What a graph has for a synchronised norm until it is rewritten. It only gives fake tensors the output's form."""
    output = in_a_memory_format(input).clone()
    for vector in (running_mean, running_var, weight, bias):
        if vector is not None:
            output += vector.view(input.shape[1], *[1] * (input.dim() - 2))
    return output


def seconds_to_load() -> float:
    """About how long the first capture spends importing, which nothing can interrupt."""
    return 0.0 if "torch._dynamo" in sys.modules else 2.0


@at_trace_time
def traces_for_hotops() -> bool:
    """For code that Dynamo is tracing: whether `accelerate` asked for that, and not the user's own compiler."""
    return is_tracing.get()


@torch._disable_dynamo
def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Breaks the graph, and calls `function` as written."""
    return function(*args)


def example(node: object, or_first: bool = False) -> torch.Tensor | None:
    """The fake tensor that Dynamo computed for a node, if its value is a tensor, `or_first` of several."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    value = value[0] if or_first and isinstance(value, tuple | list) and value else value
    return value if isinstance(value, torch.Tensor) else None


def is_ordinary(fake: torch.Tensor) -> bool:
    """False for a subclass that wraps other tensors, which Dynamo's example does too."""
    return type(fake) is torch._subclasses.FakeTensor


def example_geometry(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A fake tensor's sizes and strides in the call being traced. Reading them adds no guard."""

    def hints(values: Any) -> tuple[int, ...]:
        return tuple(n if isinstance(n, int) else n.node.hint or 0 for n in values)

    return hints(tensor.shape), hints(tensor.stride() if tensor.layout is torch.strided else ())


def has_a_backward(graph: fx.Graph) -> bool:
    return any(needs_grad(node) for node in graph.nodes if node.op != "placeholder")


def needs_grad(node: fx.Node) -> bool:
    value = example(node)
    return value is not None and value.requires_grad


def is_size(node: fx.Node) -> bool:
    """Whether a node's value is a size, or arithmetic on sizes."""
    return isinstance(node.meta.get("example_value"), int | torch.Size | torch.SymInt | torch.SymFloat | torch.SymBool)


def inherit(node: fx.Node, value_of: fx.Node) -> None:
    """Gives a node the example of another, whose value it now computes."""
    node.meta["example_value"] = value_of.meta.get("example_value")


def enclose(graph: fx.Graph, layer: torch.nn.Module) -> None:
    """Dynamo lists only the layers that the traced function calls, and not its own."""
    for node in graph.nodes:
        node.meta["nn_module_stack"] = {str(id(layer)): ("", type(layer)), **node.meta.get("nn_module_stack", {})}


def module_ids(node: fx.Node) -> list[str]:
    """`str(id(module))` for the modules whose calls enclose a node, outermost first."""
    return [key.partition("@")[0] for key in node.meta.get("nn_module_stack", ())]


def is_module_state(node: object) -> bool:
    """Whether a node is a parameter or a buffer, here or in the enclosing graph."""
    return (
        isinstance(node, fx.Node)
        and node.op == "placeholder"
        and any(part in node.name for part in ("_parameters_", "_buffers_"))
    )


def checkpointed_graphs(module: fx.GraphModule) -> list[Any]:
    """Those that `torch.compile` has tagged for recomputation. `accelerate` leaves checkpoints to Python."""
    tags = (node for node in module.graph.nodes if getattr(node.target, "__name__", "") == "tag_activation_checkpoint")
    return list(map(module.get_submodule, dict.fromkeys(node.args[0].target for node in tags)))
