"""What a graph node computes, however it is spelled, and what it writes."""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from hotops.runtime.dynamo import example, is_module_state

# A string is a tensor method.
RELU = {F.relu, torch.relu, "relu"}
RELU_IN_PLACE = {torch.relu_, "relu_"}
ADD = {operator.add, torch.add, "add"}
ADD_IN_PLACE = {operator.iadd, "add_"}
CAT = {torch.cat, torch.concat, torch.concatenate}
POOL_NAMES = [
    f"{kind}_pool{rank}d" for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg") for rank in (1, 2, 3)
]

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}

# These return new tensors and do nothing else. Of any call not named in this file, assume the worst.
_PURE = {
    *RELU, *ADD, *CAT, torch.stack, operator.mul, torch.mul, "mul", torch.mean, "mean", torch.amax, "amax",
    torch.conv1d, torch.conv2d, torch.conv3d, F.pad, torch.max_pool2d, *(getattr(F, name) for name in POOL_NAMES),
}  # fmt: skip


def calls(node: object, targets: Iterable[object]) -> bool:
    return isinstance(node, fx.Node) and node.op in ("call_function", "call_method") and node.target in targets


def arguments(node: fx.Node, function: Callable[..., Any]) -> dict[str, Any]:
    """The node's arguments by the names in `function`'s signature, in its order, with its defaults."""
    return _bound(function, node.args, node.kwargs)


def arguments_if_known(node: fx.Node, function: Callable[..., Any]) -> dict[str, Any] | None:
    """As `arguments`, with NumPy's spellings too. None for an overload that `function` has not."""
    keywords = {_NUMPY_NAMES.get(name, name): value for name, value in node.kwargs.items()}
    try:
        return _bound(function, node.args, keywords)
    except TypeError:
        return None


def retarget(node: fx.Node, function: Callable[..., Any], named: dict[str, Any]) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, tuple(named.values()), {}


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def writes(node: fx.Node) -> list[Any] | None:
    """The inputs that a node overwrites; None if that is unknown, or it may return a view or have other effects."""
    if node.op in ("placeholder", "get_attr"):
        return []
    if calls(node, {F.batch_norm}):
        named = arguments(node, F.batch_norm)
        return [named["running_mean"], named["running_var"]] if named["training"] else []
    if calls(node, RELU_IN_PLACE | ADD_IN_PLACE) or (calls(node, {F.relu}) and arguments(node, F.relu)["inplace"]):
        return node.all_input_nodes[:1]
    return [] if calls(node, _PURE) and "out" not in node.kwargs else None


def independent(first: fx.Node, second: fx.Node) -> bool:
    """Whether the two may run in either order: neither writes memory that the other uses."""
    # Inputs that are apart in the traced call may share memory in the next.
    inputs = _storages(node for node in first.graph.find_nodes(op="placeholder") if not is_module_state(node))
    for writer, other in ((first, second), (second, first)):
        written = writes(writer)
        if written is None:
            return False
        changed, used = _storages(written), _storages(other.all_input_nodes)
        if changed & used or (changed & inputs and used & inputs):
            return False
    return True


def _bound(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **keywords)
    bound.apply_defaults()
    return bound.arguments


def _storages(nodes: Iterable[object]) -> set[object]:
    tensors = (each for each in map(example, nodes) if each is not None and each.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in tensors}
