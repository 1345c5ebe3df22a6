"""A dense convolution for which a kernel wins in some pass, with the activation, the factor and the sum after it."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from hotops.ops.convolutions import conv2d
from hotops.ops.core.activations import RELUS
from hotops.ops.core.convolution import may_use_tf32
from hotops.ops.dense import FIELDS, MODELS_DENSE_CONV, rule
from hotops.ops.dense.plan import Call, Epilogue, Problem, geometry_of
from hotops.ops.group_norm.plan import KnownMoments
from hotops.ops.norm import BATCH_NORM, CHAIN
from hotops.ops.norm.candidates import Link
from hotops.rewrite import effects, nodes, weights
from hotops.rewrite.patterns import conv, fusing, group_norm
from hotops.rewrite.turning import as_image
from hotops.runtime.dynamo import example, example_geometry, inherit, needs_grad
from hotops.runtime.layouts import channels_last_strides
from hotops.tuner.operator import NoKernel

TARGETS = effects.CONVOLUTIONS

LEAST_SAVING = 5
"""Microseconds, in training. Less would not repay the host, nor the compilations."""

_TRANSPOSED = {torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d}


class _Finding(NamedTuple):
    output: Tensor
    """Dynamo's example. The layout pass may take a node's own."""
    has_a_layout: bool
    forks: bool
    """Whether the input's gradient is a kernel's, which can add another."""
    fuses_statistics: bool
    """Whether the output is a kernel's, which should find a norm's statistics too."""


def _conv_transpose(
    input: Any, weight: Any, bias: Any = None,
    stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: Any = 1, dilation: Any = 1,
) -> None:  # fmt: skip
    """PyTorch's signature."""


def find(graph: fx.Graph) -> None:
    """Comes before the steps that give convolutions operands of which Dynamo has no example."""
    for node in graph.nodes:
        call = _call_of(node) if nodes.calls(node, effects.CONVOLUTIONS) and not conv.has_a_kernel(node) else None
        output = example(node)
        if call is None or output is None or not (problem := _problem_of(call, output)):
            continue
        wants_x, wants_weight = (needs_grad(node) and needs_grad(each) for each in call[:2])
        # Another user's gradient is added at no cost by a norm's or a region's backward, but not by a cat's.
        backward = problem.of_input_gradient(adds=nodes.calls(call.x, nodes.CAT))
        forward, input_grad = rule.convolving(problem), rule.convolving(backward) if wants_x else 0
        savings = forward, input_grad, rule.correlating(problem) if wants_weight else 0
        if max(savings) > LEAST_SAVING * needs_grad(node) or _is_activated(node, call):
            fuses_statistics = forward > 0 and rule.fuses_statistics(problem)
            node.meta[conv.DENSE] = _Finding(output, fusing.has_a_layout(node), input_grad > 0, fuses_statistics)


def apply(graph: fx.Graph) -> None:
    """Comes after the layout pass, which must see convolutions as such."""
    uncertain = fusing.of_uncertain_dtype(graph)
    for node in list(graph.nodes):
        if node.meta.get(conv.DENSE) and (call := _call_of(node)):
            nodes.retarget(node, MODELS_DENSE_CONV, call._asdict())
            if node.meta[conv.DENSE].has_a_layout:
                _take_epilogue(node, uncertain)


def fork(graph: fx.Graph) -> None:
    """The later users of a convolution's input get it from the convolution, whose backward then adds their gradient."""
    reached, writes = weights.outputs_reached(graph), effects.Writes()
    forking = [node for node in convolutions(graph) if _may_fork(node, writes) and not effects.is_under_no_grad(node)]
    for node in forking:
        x: Any = node.args[0]
        readers = [user for user in x.users if user > node and _only_reads(user, x)]
        later = [user for user in readers if not reached[user] & ~reached[node]]
        if not later:
            continue
        node.update_arg(Call._fields.index("fork"), True)
        both = nodes.followed_by(node, operator.getitem, 0)
        with graph.inserting_after(both):
            again = graph.call_function(operator.getitem, (both, 1))
        inherit(node, both)
        inherit(again, x)
        both.meta["example_value"], reached[both] = (example(node), example(x)), reached[node]
        for user in later:
            user.replace_input_with(x, again)


def fuse_statistics(graph: fx.Graph) -> None:
    """A convolution leaves its output's statistics for the norm after it: in a `Link`, or in `KnownMoments`."""
    for node in convolutions(graph):
        call = Call._make(node.args[:FIELDS])
        output = next(each for each in node.users if each.args[1] == 0) if call.fork else node
        if not node.meta[conv.DENSE].fuses_statistics or len(node.args) > FIELDS or call.keeps:
            continue
        if (norm := nodes.only_user(output)) and _may_know(norm, output):
            with graph.inserting_before(node):
                node.args = *node.args, (link := graph.call_function(Link))
            with graph.inserting_before(norm):
                norm.target, norm.args = CHAIN, ([output], None, *norm.args[1:], graph.call_function(Link, (link,)))
        elif (norm := group_norm.first_to_reduce(output)) and _is_untouched(node, norm):
            with graph.inserting_before(node):
                known = graph.call_function(KnownMoments)
            node.args, norm.args = (*node.args, known), (*norm.args, known)


def convolutions(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target is MODELS_DENSE_CONV]


def _call_of(node: fx.Node) -> Any:
    """A `Call` with nodes for its tensors, or None if there are groups."""
    named = nodes.arguments_if_known(node, _conv_transpose if node.target in _TRANSPOSED else conv2d)
    if named is None or named.pop("groups") != 1:
        return None
    fields: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in named.items()}
    return Call(x=fields.pop("input"), residual=None, **fields)


def _problem_of(call: Any, output: Tensor) -> Problem | None:
    shape, weight_shape = fusing.usual_shape(call.x), fusing.shape_of(call.weight)
    padding = tuple(taps // 2 for taps in weight_shape[2:]) if isinstance(call.padding, str) else call.padding
    settings = call.stride, padding, call.dilation, call.output_padding
    try:
        geometry = geometry_of(shape, weight_shape, settings, output.dtype, output.device)
    except NoKernel:
        return None
    return Problem(geometry, Epilogue(call.bias is not None), False, may_use_tf32(output.dtype, output.device), ())


def _take_epilogue(node: fx.Node, uncertain: set[fx.Node]) -> None:
    """Takes `activation(z + residual)` or `activation(z) * gain + residual`, or as much of either as there is."""
    user = nodes.only_user(node)
    axis = user.args[1] if user and user.target is torch.squeeze and example(node) is None else None
    tail = user if user and axis else node  # a sequence is convolved as an image
    tail.meta["example_value"] = node.meta[conv.DENSE].output

    def take(taken: list[fx.Node], **fields: Any) -> None:
        if axis and "residual" in fields:
            with node.graph.inserting_before(node):
                fields["residual"] = node.graph.call_function(as_image, (fields["residual"], axis))
        fusing.update(node, **fields)
        inherit(tail, taken[-1])
        taken[-1].replace_all_uses_with(tail)
        for each in reversed(taken):
            node.graph.erase_node(each)

    if (add := _next_step(tail)) and add not in uncertain and (residual := _residual_of(add, tail, node)):
        take([add], residual=residual)
    if (user := _next_step(tail)) and (fields := fusing.activation_of(user, tail)) and _may_activate(user, fields):
        take([user], **fields)
    call = fusing.call_of(node)
    if call.residual is None and not (call.activation and needs_grad(tail)) and (user := _next_step(tail)):
        gain = fusing.other_operand(user, tail, "mul")
        scales = [user] if type(gain) in (int, float) and abs(gain) < 2**30 else []
        add = _next_step(user) if scales else user
        if add and add not in uncertain and (residual := _residual_of(add, (*scales, tail)[0], node)):
            take([*scales, add], residual=residual, gain=gain if scales else 1)
    if not (needs_grad(tail) or fusing.call_of(node).activation or fusing.call_of(node).gain is not None):
        _keep_both(node, tail, axis)


def _keep_both(node: fx.Node, tail: fx.Node, axis: Any) -> None:
    """Where an activation is one of the output's users, the kernel writes its result as well."""
    user = min(tail.users, default=tail)
    fields = fusing.activation_of(user, tail) if len(tail.users) > 1 and not effects.is_in_place(user) else None
    if not fields or not _could_run_at_once(user, tail) or needs_grad(user):
        return
    fusing.update(node, keeps=True, **fields)
    meta = dict(node.meta)
    both = nodes.followed_by(node, operator.getitem, 1)
    node.meta["example_value"] = meta.get("example_value")
    both.meta["example_value"] = example(user), example(tail)
    with node.graph.inserting_before(node):
        activated = node.graph.call_function(operator.getitem, (both, 0))
        activated = node.graph.call_function(torch.squeeze, (activated, axis)) if axis else activated
    inherit(activated, user)
    user.replace_all_uses_with(activated)
    node.graph.erase_node(user)


def _next_step(value: fx.Node) -> fx.Node | None:
    """Its only user, if that gives a like tensor, and could as well run at once."""
    user = nodes.only_user(value)
    return user if user and _could_run_at_once(user, value) else None


def _could_run_at_once(user: fx.Node, value: fx.Node) -> bool:
    return fusing.looks_alike(value, user) and all(effects.writes(each) == [] for each in effects.between(value, user))


def _residual_of(add: fx.Node, term: fx.Node, convolution: fx.Node) -> fx.Node | None:
    other = fusing.other_operand(add, term, "add")
    own, others = example(term), example(other)
    is_alike = own is not None and others is not None and own.dtype == others.dtype
    return other if is_alike and fusing.shape_of(other) == fusing.shape_of(term) and other < convolution else None


def _may_activate(activation: fx.Node, fields: dict[str, Any]) -> bool:
    """Backward reads the slope from the output, which the program may overwrite unless PyTorch saves it too."""
    name = fields["activation"]
    if not needs_grad(activation) or name == "relu" or (name == "leaky_relu" and effects.is_in_place(activation)):
        return True
    return name in RELUS and effects.Writes().is_final(activation, activation.next)


def _is_activated(node: fx.Node, call: Any) -> bool:
    """Whether inference follows it with a pass anyway, which can then write into a `cat`."""
    user, output = nodes.only_user(node), example(node)
    if output is None or needs_grad(node) or call.bias is None or not (user and fusing.activation_of(user, node)):
        return False
    shape, strides = example_geometry(output)
    return len(shape) > 3 and fusing.has_at_least(rule.LEAST, node) and strides == channels_last_strides(shape)


def _may_know(norm: fx.Node, output: fx.Node) -> bool:
    """Whether it is a batch norm that may become a chain, which neither adds a residual nor forks."""
    call = fusing.call_of(norm) if norm.target is BATCH_NORM else None
    if call is None or call.training is not True or call.residual is not None or len(norm.users) > 1:
        return False
    return call.x is output and all(effects.writes(each) is not None for each in effects.between(output, norm))


def _is_untouched(convolution: fx.Node, reader: fx.Node) -> bool:
    written = map(effects.writes, effects.between(convolution, reader))
    return all(each is not None and convolution not in map(effects.origin, each) for each in written)


def _may_fork(node: fx.Node, writes: effects.Writes) -> bool:
    x, y = node.args[0], example(node)
    value = example(x)
    is_as_read = value is not None and y is not None and value.dtype == y.dtype and value.dim() == y.dim()
    return node.meta[conv.DENSE].forks and is_as_read and isinstance(x, fx.Node) and writes.is_final(x, node)


def _only_reads(user: fx.Node, value: fx.Node) -> bool:
    written = effects.writes(user)
    return written is not None and value not in written and effects.viewed(user) is not value and needs_grad(user)
