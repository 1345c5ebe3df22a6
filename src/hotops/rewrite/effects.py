"""What a graph node does besides giving its value.

hotops' operators declare that. Of any other call that is not named here, assume the worst.
"""

import operator
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import fx

from hotops.ops.core.contract import Op
from hotops.ops.dense.slots import CatBuffer, Slot, join
from hotops.ops.group_norm.plan import KnownMoments
from hotops.ops.norm.candidates import Link
from hotops.ops.pointwise.operators import biased
from hotops.rewrite.casts import Casts
from hotops.rewrite.nodes import CAT, POOL_NAMES, argument, calls, spellings
from hotops.rewrite.turning import as_image, turned, turned_back
from hotops.runtime import compilers
from hotops.runtime.dynamo import ANNOUNCEMENTS, example, is_module_state, is_size, needs_grad
from hotops.runtime.layouts import contiguous_view
from hotops.runtime.switches import GRAD_MODE

_ARITHMETIC = (
    "add", "sub", "mul", "div", "truediv", "neg", "pow", "abs", "exp", "log", "sqrt", "rsqrt", "reciprocal", "clamp",
    "sin", "cos", "tanh",
)  # fmt: skip
_INPLACE_AT = {
    "relu": 1, "relu6": 1, "silu": 1, "hardswish": 1, "hardsigmoid": 1, "mish": 1, "selu": 1,
    "leaky_relu": 2, "elu": 2, "celu": 2, "hardtanh": 3, "dropout": 3, "dropout2d": 3, "dropout3d": 3,
}  # fmt: skip
_SWITCHED = {spelling: position for name, position in _INPLACE_AT.items() for spelling in spellings(name)}
_ELEMENTWISE_NAMES = *_ARITHMETIC, *(name for name in _INPLACE_AT if "dropout" not in name), "sigmoid", "gelu"

# These four groups return new tensors and do nothing else, unless they are told `inplace`.
ELEMENTWISE = spellings(*_ELEMENTWISE_NAMES, "softplus", "prelu", "maximum", "minimum", "square", "addcmul", "clone")
ELEMENTWISE |= {biased}
CONVOLUTIONS = spellings(*(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)))
SPATIAL = {*CAT, *spellings(*POOL_NAMES, "interpolate", "pad", "mean", "sum", "amax")}
CONTIGUOUS = spellings("linear", "layer_norm", "new_empty", "new_zeros", "new_ones", "new_full")
"""Their results are contiguous, whatever they are given."""
_FRESH = {*ELEMENTWISE, *CONVOLUTIONS, *SPATIAL, *CONTIGUOUS, join, torch.stack, torch.linalg.vector_norm}
_FRESH |= spellings("norm", "empty", "rand", "floor", "matmul", "bmm", "softmax", "scaled_dot_product_attention")
_FRESH |= spellings("_weight_norm")

DRAWS_IN_PLACE = spellings("bernoulli_")
_IN_PLACE = spellings(*(f"{name}_" for name in _ELEMENTWISE_NAMES), "floor_", "iadd", "isub", "imul", "itruediv")
_IN_PLACE |= DRAWS_IN_PLACE
_PLAIN = {
    getattr(operator, f"i{name.strip('_')}"): getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor")
}
DROPOUT = spellings("dropout")
_CHANNEL_DROPOUTS = {3: F.dropout1d, 4: F.dropout2d, 5: F.dropout3d}
"""By the rank of a batch. Given another, they reshape it or warn."""
VIEWS = {*DROPOUT, *spellings("permute", "transpose", "chunk", "split", "getitem", "dropout2d", "dropout3d")}
"""They may return their first argument's memory, and whether they do does not depend on its strides."""
VIEWS |= {"to", "float", "type_as", "expand_as"}
RESHAPES = spellings("view", "reshape", "flatten", "contiguous")
"""They may too, depending on its strides."""
_ALIASING = VIEWS | RESHAPES | spellings("squeeze", "unsqueeze", "half", "bfloat16")
_ALIASING |= {turned, turned_back, as_image, contiguous_view}
_INERT = {Link, KnownMoments, CatBuffer, Slot, *ANNOUNCEMENTS}
_LAYOUT_KEEPERS = ELEMENTWISE | SPATIAL

_STATISTICS_NAMES = (
    "batch_norm", "instance_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_impl_index",
    "_batch_norm_with_update", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats",
    "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts",
)  # fmt: skip
_TRACKS_STATISTICS = spellings(*_STATISTICS_NAMES) | compilers.aten_overloads(*_STATISTICS_NAMES)
_STREAMS = {
    torch.Stream, torch.cuda.Stream, torch.cuda.stream, torch.cuda.set_stream, torch.cuda.current_stream,
    torch.cuda.default_stream, torch.accelerator.set_stream, torch.accelerator.current_stream,
    "wait_stream", "record_stream", "wait_event", "record_event",
}  # fmt: skip

_input_storages: "WeakKeyDictionary[fx.Graph, set[object]]" = WeakKeyDictionary()


def is_in_place(node: fx.Node) -> bool:
    """Whether it overwrites its first argument, and returns that."""
    return calls(node, _IN_PLACE) or (
        calls(node, _SWITCHED) and bool(argument(node, _SWITCHED[node.target], "inplace"))
    )


def drops_nothing(node: fx.Node) -> bool:
    """Whether it is a dropout that returns its input."""
    value = example(node)
    is_dropout = calls(node, DROPOUT) or (value is not None and node.target is _CHANNEL_DROPOUTS.get(value.dim()))
    rate = argument(node, 1, "p", 0.5)
    is_valid = is_dropout and (isinstance(rate, fx.Node) or 0 <= rate <= 1)
    return is_valid and (not argument(node, 2, "training", True) or rate == 0)


def is_fresh(node: fx.Node) -> bool:
    """Whether it returns memory of its own."""
    if isinstance(node.target, Op):
        return "out" not in node.target.mutates or not writes(node)
    return calls(node, _FRESH) and not is_in_place(node) and "out" not in node.kwargs


def keeps_layout(node: fx.Node) -> bool:
    """Whether it gives the same values for channels-last input, in a new channels-last tensor."""
    is_keeper = node.target.keeps_layout if isinstance(node.target, Op) else calls(node, _LAYOUT_KEEPERS)
    return is_keeper and is_fresh(node)


def writes(node: fx.Node) -> list[Any] | None:
    """The inputs that a node overwrites; None if that is unknown, or it may have other effects."""
    if node.op in ("placeholder", "get_attr") or calls(node, _INERT) or (is_size(node) and node.target != "item"):
        return []
    if isinstance(node.target, Op):
        return node.target.written(node.args)
    if isinstance(node.target, Casts):
        return []
    if is_in_place(node):
        return node.all_input_nodes[:1]
    return [] if is_fresh(node) or calls(node, _ALIASING) else None


def viewed(node: fx.Node) -> fx.Node | None:
    """The input whose memory a known node may return."""
    is_view = calls(node, _ALIASING) and not is_size(node)
    return node.all_input_nodes[0] if is_view or is_in_place(node) else None


def origin(value: fx.Node) -> fx.Node:
    """The first node whose memory it may be."""
    while (source := viewed(value)) is not None:
        value = source
    return value


def aliases(root: fx.Node) -> Iterator[fx.Node]:
    """A value, and all that known nodes make of it that may share its memory."""
    yield root
    for user in root.users:
        if viewed(user) is root:
            yield from aliases(user)


def is_private(value: fx.Node) -> bool:
    """Whether its memory is reached through its only user alone."""
    while len(value.users) == 1 and (source := viewed(value)) is not None:
        value = source
    return len(value.users) == 1 and is_fresh(value) and value.target is not join  # whose pieces lie in it


class Writes:
    """When values are overwritten. It caches what it finds, so no node that writes may come, go or move meanwhile."""

    def __init__(self) -> None:
        self._last_writer, self._changed = cache(_last_writer), cache(_changed_between)

    def is_final(self, value: fx.Node, since: fx.Node, may_leave: bool = False) -> bool:
        """Whether nothing can change a value from that node on, in the graph or, unless it `may_leave`, after it."""
        is_known, writer = self._last_writer(value, value if may_leave else None)
        return is_known and (writer is None or writer < since)

    def may_change(self, value: fx.Node, first: fx.Node, last: fx.Node) -> bool:
        """Whether something between two nodes could overwrite a value."""
        return not self.is_final(value, first) and _reaches(self._changed(first, last), [value], value.graph)


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first


def can_wait_for(node: fx.Node, target: fx.Node) -> bool:
    """Whether nothing would notice `node` running just before `target`, which is its only user."""
    if communicates(node) and _may_feed_a_bucket(target):
        return False
    return not any(_cannot_pass(node, other) or _cannot_pass(other, node) for other in between(node, target))


def communicates(node: fx.Node) -> bool:
    return node.target.communicates if isinstance(node.target, Op) else compilers.is_collective(node.target)


def may_switch_modes(node: fx.Node) -> bool:
    """Such as the grad mode, or the stream."""
    return writes(node) is None and example(node) is None and not is_size(node)


def may_be_unrecorded(node: fx.Node) -> bool:
    """Whether it may run under `no_grad`, and still need a gradient because it returns its argument."""
    source = origin(node)
    return source is not node and needs_grad(node) and any(map(may_switch_modes, between(source, node)))


def is_under_no_grad(node: fx.Node) -> bool:
    """Its example may need a gradient all the same: a later `+=` changes that too."""
    switches = node.graph.find_nodes(op="call_function", target=GRAD_MODE)
    latest = max((each for each in switches if each < node), default=None)
    # Dynamo records only the switches that change the mode.
    return not latest.args[0] if latest else bool(switches and switches[0].args[0])


def uses_streams(node: fx.Node) -> bool:
    return calls(node, _STREAMS) or compilers.is_stream_operator(node.target)


def may_write_unseen(node: fx.Node, value: fx.Node) -> bool:
    """Whether it may write that input and leave its version alone: as running statistics, or through `.data`."""
    if isinstance(node.target, Op):
        return value in node.target.written(node.args)
    tensor = example(value)
    is_statistic = tensor is not None and tensor.dim() <= 1 and not tensor.requires_grad
    return calls(node, {compilers.DATA_ATTRIBUTE}) or (is_statistic and calls(node, _TRACKS_STATISTICS))


def skip_idle_dropouts(graph: fx.Graph) -> None:
    """MONAI puts one between each norm and its activation."""
    for node in graph.nodes:
        if drops_nothing(node) and len(node.all_input_nodes) == 1:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def follow_writes(graph: fx.Graph) -> None:
    """After `y.relu_()`, later users of `y` take that call's result, so that each value has one meaning."""
    successors: dict[fx.Node, fx.Node] = {}

    def latest(value: fx.Node) -> fx.Node:
        newest = value
        while newest in successors:
            newest = successors[value] = successors[newest]
        return newest

    for node in graph.nodes:
        if not successors.keys().isdisjoint(node.all_input_nodes):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), latest)
        # As written, `size *= y` would rebind the size for the rest of the graph.
        if calls(node, _PLAIN) and isinstance(node.args[0], fx.Node) and is_size(node.args[0]):
            node.target = _PLAIN[node.target]
        if is_in_place(node) and example(node) is not None and node.all_input_nodes[0].op != "placeholder":
            successors[node.all_input_nodes[0]] = node


def _last_writer(value: fx.Node, leaving: fx.Node | None) -> tuple[bool, fx.Node | None]:
    """Whether all that could write a value's memory is known, and the last node that does."""
    value = origin(value)
    family = set(aliases(value))
    uses = ((member, user) for member in family for user in member.users)
    written = {user: writes(user) for member, user in uses if not (member is leaving and user.op == "output")}
    writers = [user for user, targets in written.items() if targets and not family.isdisjoint(targets)]
    return is_fresh(value) and None not in written.values(), max(writers, default=None)


def _cannot_pass(node: fx.Node, other: fx.Node) -> bool:
    """Collectives keep the program's order, forward and backward, as another rank may be running it as written."""
    keeps_order = communicates(node) and (communicates(other) or _may_feed_a_bucket(other))
    return keeps_order or _reaches(_changed_by([node]), other.all_input_nodes, node.graph)


def _may_feed_a_bucket(node: fx.Node) -> bool:
    """DistributedDataParallel starts a collective as soon as a bucket's last parameter has its gradient."""
    return any(is_module_state(each) and needs_grad(each) for each in node.all_input_nodes)


def _changed_between(first: fx.Node, last: fx.Node) -> set[object] | None:
    return _changed_by(between(first, last))


def _changed_by(nodes: Iterable[fx.Node]) -> set[object] | None:
    """The storages that they write; None if that is unknown."""
    written = list(map(writes, nodes))
    return None if None in written else _storages(each for targets in written for each in targets or ())


def _reaches(changed: set[object] | None, values: list[fx.Node], graph: fx.Graph) -> bool:
    if not changed:
        return changed is None
    if graph not in _input_storages:
        _input_storages[graph] = _storages(n for n in graph.find_nodes(op="placeholder") if not is_module_state(n))
    # Inputs that are apart in the traced call may share memory in the next.
    inputs, used = _input_storages[graph], _storages(values)
    return bool(changed & used or (changed & inputs and used & inputs))


def _storages(nodes: Iterable[object]) -> set[object]:
    """With their origins': a call may return its input although its example is a copy, as `contiguous` can."""
    values = (example(each) for node in nodes if isinstance(node, fx.Node) for each in (node, origin(node)))
    tensors = (each for each in values if each is not None and each.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in tensors}
