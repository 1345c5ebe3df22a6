"""Batch norm, with the count before it and the residual add and the activation after it."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm.reference import Call
from hotops.ops.norm.sync import SYNC_BATCH_NORM
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import fusing
from hotops.runtime.collectives import Peers
from hotops.runtime.dynamo import CUMULATIVE, example, example_geometry, is_size, needs_grad, sync_batch_norm

TARGETS = {F.batch_norm, torch.batch_norm_stats, torch.Tensor.rsqrt}
"""`nn.SyncBatchNorm` begins with the second where it synchronises, and a frozen norm calls the third."""


def apply(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if nodes.calls(node, (F.batch_norm, sync_batch_norm)):
            _retarget(node)
    uncertain = fusing.of_uncertain_dtype(graph)
    for norm in norms(graph):
        if (add := nodes.only_user(norm)) and add not in uncertain and _is_residual_add(add, norm):
            norm = _absorb(norm, add, residual=next(arg for arg in add.args if arg is not norm))
        if (user := nodes.only_user(norm)) and (activation := fusing.activation_of(user, norm)):
            norm = _absorb(norm, user, **activation)
        if _is_only_narrowed(norm):
            fusing.update(norm, frozen="narrowed")


def norms(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if nodes.calls(node, (BATCH_NORM, SYNC_BATCH_NORM))]


def _retarget(norm: fx.Node) -> None:
    named = nodes.arguments(norm, norm.target)  # type: ignore[arg-type]
    peers = Peers(named.pop("group_id"), named.pop("size")) if norm.target is sync_batch_norm else None
    count = _count_before(norm) if named["training"] is True else None
    if isinstance(named["momentum"], float) and named["momentum"] == CUMULATIVE:
        assert count is not None
        named["momentum"] = None
    batches: Any = count and count.args[0]
    call = Call(*named.values(), activation="", residual=None, batches=batches, fork=False)  # type: ignore[misc]
    if peers:
        nodes.retarget(norm, SYNC_BATCH_NORM, call._asdict() | {"peers": peers})
    else:
        nodes.retarget(norm, BATCH_NORM, call._asdict())
    if count:
        norm.graph.erase_node(count)


def _count_before(norm: fx.Node) -> fx.Node | None:
    """The `num_batches_tracked.add_(1)` that nn.BatchNorm makes just before a training call."""
    count = norm.prev
    while is_size(count):  # a momentum or eps that has changed is read here
        count = count.prev
    if not nodes.calls(count, {"add_"}) or count.args[1:] != (1,) or count.kwargs or count.users:
        return None
    counter = example(count.args[0])
    return count if counter is not None and counter.dtype is torch.int64 and counter.dim() == 0 else None


def _absorb(norm: fx.Node, user: fx.Node, **fields: Any) -> fx.Node:
    """The norm's only user becomes the norm, unless something between them would notice. Returns whichever is."""
    if not effects.can_wait_for(norm, user) or _would_show_other_strides(user, fields):
        return norm
    fusing.update(fusing.take_over(norm, user), **fields)
    return user


def _would_show_other_strides(user: fx.Node, fields: dict[str, Any]) -> bool:
    """With one channel or one pixel, a call in place keeps channels-last strides, and any other drops them.

    The operator's strides are those of a ReLU in place, and of the rest not in place.
    """
    value = example(user)
    if value is None or effects.is_in_place(user) == (fields.get("activation") == "relu"):
        return False
    shape = example_geometry(value)[0]
    is_ambiguous = len(shape) > 3 and 1 in (shape[1], math.prod(shape[2:]))
    return is_ambiguous and not effects.Writes().is_final(user, user.graph.output_node())


def _is_residual_add(add: fx.Node, norm: fx.Node) -> bool:
    """Whether `add` gives just what `norm + residual` gives."""
    if not nodes.calls(add, nodes.ADD | nodes.ADD_IN_PLACE) or add.kwargs or len(add.args) != 2:
        return False
    left, right = map(example, add.args)
    if left is None or right is None or add.args[0] is add.args[1] or left.dtype != right.dtype:
        return False
    left_geometry, right_geometry = example_geometry(left), example_geometry(right)
    if add.args[0] is norm:
        return left_geometry[0] == right_geometry[0]
    # A sum takes its first operand's layout, and in place it overwrites that operand.
    return (nodes.calls(add, nodes.ADD) or _is_spent_norm(add.args[0])) and left_geometry == right_geometry


def _is_spent_norm(node: Any) -> bool:
    """A synchronised norm cannot wait for its shortcut's, which takes the sum instead. Nothing else sees its output."""
    return node.target is SYNC_BATCH_NORM and len(node.users) == 1


def _is_only_narrowed(norm: fx.Node) -> bool:
    """Whether a frozen norm's wide output goes to one convolution, for which autocast would narrow it again."""
    call, user = fusing.call_of(norm), nodes.only_user(norm)
    if not (call.frozen and call.residual is None and user and nodes.calls(user, effects.CONVOLUTIONS)):
        return False
    x, y, convolved = map(example, (call.x, norm, user))
    return x is not None and y is not None and convolved is not None and convolved.dtype == x.dtype != y.dtype


def fork(graph: fx.Graph) -> None:
    """A norm with several users returns its output twice, so that its backward kernel adds their gradients."""
    for norm in list(filter(_can_fork, norms(graph))):
        last = max(norm.users)
        fusing.update(norm, fork=True)
        both = nodes.followed_by(norm, operator.getitem, 0)
        with graph.inserting_after(both):
            last.replace_input_with(norm, graph.call_function(operator.getitem, (both, 1)))


def _can_fork(norm: fx.Node) -> bool:
    """Whether two handles on one memory may stand for it: no user writes it, views it or lets it out."""
    is_only_read = all(effects.writes(user) is not None and effects.viewed(user) is not norm for user in norm.users)
    return len(norm.users) > 1 and is_only_read and needs_grad(norm)


def _vector(name: str) -> tuple[Any, ...]:
    return "reshape", name, 1, -1, 1, 1


# A tuple is a call and its arguments. A string among the arguments names whatever stands there.
_SCALE = operator.mul, _vector("weight"), ("rsqrt", (operator.add, _vector("running_var"), "eps"))
_SHIFT = operator.sub, _vector("bias"), (operator.mul, _vector("running_mean"), _SCALE)
_OUTPUT = operator.add, (operator.mul, "x", _SCALE), _SHIFT


def gather_frozen(graph: fx.Graph) -> None:
    """torchvision's FrozenBatchNorm2d and its copies, which a graph has as eleven small operations."""
    for node in list(graph.nodes):
        named: dict[str, Any] = {}
        members: set[fx.Node] = set()
        if _matches(node, _OUTPUT, named, members) and _is_frozen_norm(node, named) and _stand_alone(sorted(members)):
            fixed: Any = {"training": False, "momentum": 0.0, "activation": "", "residual": None, "batches": None}
            nodes.retarget(node, BATCH_NORM, Call(**named, **fixed, fork=False, frozen="promoted")._asdict())
            for member in sorted(members - {node}, reverse=True):
                graph.erase_node(member)


def _matches(value: Any, pattern: Any, named: dict[str, Any], members: set[fx.Node]) -> bool:
    if isinstance(pattern, str):
        return named.setdefault(pattern, value) is value
    if not isinstance(pattern, tuple):
        return type(value) is int and value == pattern
    target, *arguments = pattern
    if not nodes.calls(value, [target]) or value.kwargs or len(value.args) != len(arguments):
        return False
    members.add(value)
    return all(_matches(*pair, named, members) for pair in zip(value.args, arguments, strict=True))


def _is_frozen_norm(output: fx.Node, named: dict[str, Any]) -> bool:
    x, *vectors = (example(named[name]) for name in ("x", "weight", "bias", "running_mean", "running_var"))
    constant = all(each is not None and each.dim() == 1 and not each.requires_grad for each in vectors)
    # Autocast takes the root in float32, which widens the output even where all of these have 16 bits.
    y = example(output)
    is_promoted = y is not None and any(each is not None and each.dtype == y.dtype for each in (x, *vectors))
    return constant and is_promoted and x is not None and x.dim() == 4 and isinstance(named["eps"], int | float)


def _stand_alone(members: list[fx.Node]) -> bool:
    """Whether nothing else runs among them, or reads any but the last."""
    return all(node.next in members and set(node.users) <= set(members) for node in members[:-1])
