"""What the patterns share that take a call's neighbours into an operator."""

import math
from typing import Any

import torch.nn.functional as F
from torch import fx

from hotops.ops.core.activations import RELUS
from hotops.rewrite import effects, nodes
from hotops.runtime import device
from hotops.runtime.dynamo import example, example_geometry, inherit, is_ordinary, needs_grad
from hotops.runtime.modes import is_deterministic

USUAL_BATCH, USUAL_PIXELS = 16, 2**14

_ACTIVATIONS = {
    spelling: name
    for name in ("relu", "relu6", "hardtanh", "leaky_relu", "silu", "gelu", "hardswish")
    for spelling in nodes.spellings(name, f"{name}_")
}


def call_of(node: Any) -> Any:
    """The operator's `Args`, with nodes for its tensors."""
    return node.target.Args(*node.args)


def update(node: fx.Node, **fields: Any) -> None:
    node.args = tuple(call_of(node)._replace(**fields))


def take_over(node: fx.Node, user: fx.Node) -> fx.Node:
    """The node's only user becomes the node."""
    inherit(node, user)
    user.op, user.target, user.args, user.kwargs, user.meta = node.op, node.target, node.args, {}, node.meta
    node.graph.erase_node(node)
    return user


def absorb(node: fx.Node, user: fx.Node, **fields: Any) -> fx.Node:
    """As `take_over`, with these fields, unless something between them would notice. Returns whichever is the node."""
    if not (effects.can_wait_for(node, user) and looks_alike(node, user)):
        return node
    update(take_over(node, user), **fields)
    return user


def absorb_activation(node: fx.Node, keeps_output: bool) -> fx.Node:
    """`keeps_output` is for an operator whose backward reads a ReLU's output. PyTorch's does only for some."""
    user = nodes.only_user(node)
    if not (user and (fields := activation_of(user, node))):
        return node
    name = fields["activation"]
    is_saved_anyway = name == "relu" or (name == "leaky_relu" and effects.is_in_place(user))
    is_at_risk = keeps_output and name in RELUS and needs_grad(user) and not is_saved_anyway
    return node if is_at_risk and not effects.Writes().is_final(user, user.next) else absorb(node, user, **fields)


def activation_of(node: fx.Node, input: fx.Node) -> dict[str, Any] | None:
    """The fields of an operator's `Args` that would stand for it."""
    if not nodes.calls(node, _ACTIVATIONS) or node.all_input_nodes != [input]:
        return None
    match name := _ACTIVATIONS[node.target]:
        case "hardtanh":
            bounds = nodes.argument(node, 1, "min_val"), nodes.argument(node, 2, "max_val")
            return {"activation": "relu6"} if bounds == (0, 6) else None
        case "leaky_relu":
            slope = nodes.argument(node, 1, "negative_slope", 0.01)
            return {"activation": name, "slope": slope} if slope >= 0 else None
        case "gelu":
            return {"activation": "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name}
    return {"activation": name}


def other_operand(node: fx.Node | None, operand: fx.Node, name: str) -> Any:
    """If `node` is a plain "add", "mul" or so of `operand` and something else, which it does not overwrite: that."""
    if node is None or node.kwargs or len(node.args) != 2 or node.args[0] is node.args[1]:
        return None
    is_first = node.args[0] is operand
    spellings = nodes.spellings(name, f"i{name}", f"{name}_") if is_first else nodes.spellings(name)
    return node.args[is_first] if nodes.calls(node, spellings) else None


def looks_alike(a: object, b: object) -> bool:
    """Whether two values have one dtype, shape and layout."""
    first, second = example(a), example(b)
    if first is None or second is None or not is_ordinary(second) or first.dtype != second.dtype:
        return False
    (shape, strides), (other_shape, other_strides) = example_geometry(first), example_geometry(second)
    return shape == other_shape and all(n == 1 or p == q for n, p, q in zip(shape, strides, other_strides, strict=True))


def shape_of(node: object) -> tuple[int, ...]:
    """Empty for all but an ordinary tensor on a device that has kernels."""
    value = example(node)
    is_usable = value is not None and is_ordinary(value) and not device.obstacle(value.device)
    return example_geometry(value)[0] if is_usable else ()  # type: ignore[arg-type]


def usual_shape(node: object) -> tuple[int, ...]:
    """For estimates of what pays. A graph also serves sizes that it was not traced at, and a resumed run traces at
    others. So under deterministic algorithms, which promise it the same bits, sizes have no say."""
    shape = shape_of(node)
    if not (is_deterministic() and shape):
        return shape
    side = round(USUAL_PIXELS ** (1 / max(len(shape) - 2, 1)))
    return USUAL_BATCH, *shape[1:2], *(1 if size == 1 else side for size in shape[2:])


def has_at_least(elements: int, node: object) -> bool:
    shape = shape_of(node)
    return math.prod(shape[2:]) > 1 if is_deterministic() else math.prod(shape) >= elements


def has_a_layout(node: object) -> bool:
    """With one channel or one pixel, strides follow rules that differ from one of PyTorch's operators to the next."""
    shape = shape_of(node)
    return len(shape) > 2 and min(shape[1], math.prod(shape[2:])) > 1


def of_uncertain_dtype(graph: fx.Graph) -> set[fx.Node]:
    """Autocast resizes images in float32, which Dynamo's examples do not show. The next convolution settles it."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        value = example(node)
        resizes = nodes.calls(node, {F.interpolate}) and value is not None and value.dtype.itemsize == 2
        if resizes or not (found.isdisjoint(node.all_input_nodes) or nodes.calls(node, effects.CONVOLUTIONS)):
            found.add(node)
    return found
