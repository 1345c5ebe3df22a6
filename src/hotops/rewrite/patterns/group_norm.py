"""Group and instance norm, with the bias and the shift before it, and the scale, the sums and the activation after it.

The operator keeps its input's layout, where PyTorch's may not. So it reads `x.contiguous()`, which the layout pass
takes out again wherever nothing can tell.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from hotops.ops.core.activations import RELUS
from hotops.ops.core.tiling import Images
from hotops.ops.group_norm import MODELS_GROUP_NORM, suits_batch_norm
from hotops.ops.group_norm.candidates import ThreeLaunches, schedules_for
from hotops.ops.group_norm.plan import Call
from hotops.ops.pointwise.operators import biased
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import fusing
from hotops.rewrite.patterns.fusing import call_of
from hotops.rewrite.patterns.layer_norm import rounded_to
from hotops.runtime import layouts
from hotops.runtime.dynamo import example, example_geometry, inherit, needs_grad
from hotops.runtime.modes import apart

TARGETS = {F.group_norm, F.instance_norm}

_CONTIGUOUS = "hotops_contiguous"


def replace(graph: fx.Graph) -> None:
    """With running statistics, instance norm is batch norm, whose pattern comes next."""
    for node in graph.nodes:
        if not (nodes.calls(node, TARGETS) and fusing.has_a_layout(node)):
            continue
        named = nodes.arguments(node, node.target)  # type: ignore[arg-type]
        x = named.pop("input")
        if node.target is F.group_norm:
            if (is_contiguous := _gives_contiguous(x)) is not None:
                node.meta[_CONTIGUOUS] = is_contiguous
                nodes.retarget(node, MODELS_GROUP_NORM, Call(x, named.pop("num_groups"), **named)._asdict())
        elif (uses_input := named.pop("use_input_stats")) is True:
            node.meta[_CONTIGUOUS] = True
            nodes.retarget(node, MODELS_GROUP_NORM, Call(x, None, **named)._asdict())
        elif uses_input is False and not needs_grad(node) and suits_batch_norm(named["eps"]):
            named |= {"input": _copied(x, "contiguous", node), "training": False}
            nodes.retarget(
                node, F.batch_norm, {name: named[name] for name in inspect.signature(F.batch_norm).parameters}
            )


def fuse(graph: fx.Graph) -> None:
    uncertain = fusing.of_uncertain_dtype(graph)
    for norm in [node for node in graph.nodes if node.target is MODELS_GROUP_NORM]:
        is_cast = not _same_dtype(norm, call_of(norm).x)
        if call_of(norm).running_mean is None:
            _absorb_inputs(norm, uncertain)
        for field, name in (("scale", "mul"), ("shift", "add")):
            user = nodes.only_user(norm)
            factor = fusing.other_operand(user, norm, name)
            if user and user not in uncertain and _is_per_sample(factor, norm) and _keeps_dtype(norm, factor):
                norm = fusing.absorb(norm, user, **{field: factor})
        _finish(_absorb_outputs(norm, uncertain), is_cast)


def first_to_reduce(x: fx.Node) -> fx.Node | None:
    """The first norm of these values that would by default spend a launch on their moments."""
    forms = x, *(user for user in x.users if nodes.calls(user, {"contiguous"}))
    norms = (user for form in forms for user in form.users if user.target is MODELS_GROUP_NORM and user.args[0] is form)
    return min((norm for norm in norms if _reduces_apart(norm, x)), default=None)


def _reduces_apart(norm: fx.Node, x: fx.Node) -> bool:
    groups, value, shape = norm.args[1], example(x), fusing.usual_shape(x)
    if value is None or not shape or isinstance(groups, fx.Node):
        return False
    images = Images(shape, norm.args[0] is x, value.dtype, value.device)
    return schedules_for(images, shape[1] // groups if isinstance(groups, int) else 1)[0] is ThreeLaunches


def _absorb_inputs(norm: fx.Node, uncertain: set[fx.Node]) -> None:
    add = call_of(norm).x
    if nodes.calls(add, nodes.ADD | nodes.ADD_IN_PLACE) and len(add.users) == 1 and add not in uncertain:
        for x in add.all_input_nodes:
            shift = fusing.other_operand(add, x, "add")
            is_shift = _is_per_sample(shift, norm) and _same_dtype(shift, x) and fusing.looks_alike(x, add)
            if is_shift and _may_be_saved_for(x, add) and effects.can_wait_for(add, norm):
                fusing.update(norm, x=x, input_shift=shift)
                norm.graph.erase_node(add)
                break
    x = call_of(norm).x
    if x.target is biased and len(x.users) == 1 and effects.can_wait_for(x, norm):
        fusing.update(norm, x=x.args[0], input_bias=x.args[1])
        norm.graph.erase_node(x)


def _may_be_saved_for(x: fx.Node, add: fx.Node) -> bool:
    """Whether backward may keep `x` in the sum's place."""
    if effects.is_in_place(add):
        return effects.is_fresh(x) and len(x.users) == 1
    return effects.Writes().is_final(x, add)


def _absorb_outputs(norm: fx.Node, uncertain: set[fx.Node]) -> fx.Node:
    add = nodes.only_user(norm)
    residual = fusing.other_operand(add, norm, "add")
    is_residual = fusing.shape_of(residual) == fusing.shape_of(norm) and _keeps_dtype(norm, residual)
    if add and add not in uncertain and is_residual:
        norm = fusing.absorb(norm, add, residual=residual)
    residual, user = call_of(norm).residual, nodes.only_user(norm)
    fields = user and fusing.activation_of(user, norm)
    keeps_residual = fields and residual and needs_grad(norm) and fields["activation"] not in RELUS
    if keeps_residual and not effects.Writes().is_final(residual, norm):
        return norm
    return fusing.absorb_activation(norm, keeps_output=residual is not None)


def _finish(norm: fx.Node, is_cast: bool) -> None:
    call, output = call_of(norm), example(norm)
    assert output is not None
    if output.dtype is torch.float32 and call.running_mean is None:
        narrow = rounded_to(norm) if call.residual is None else None
        fusing.update(norm, dtype=narrow or (torch.float32 if is_cast else None))
    x = call.x
    # PyTorch's backward keeps autocast's copy, so the model is free to overwrite the input.
    if is_cast and needs_grad(norm) and not effects.Writes().is_final(x, norm):
        x = _copied(x, "clone", norm, like=x)
    fusing.update(norm, x=_copied(x, "contiguous", norm) if norm.meta[_CONTIGUOUS] else x)


def _copied(x: fx.Node, method: str, norm: fx.Node, like: fx.Node | None = None) -> fx.Node:
    with norm.graph.inserting_before(norm):
        copy = norm.graph.call_method(method, (x,))
    inherit(copy, like or norm)
    return copy


def _is_per_sample(operand: Any, norm: fx.Node) -> bool:
    shape = fusing.shape_of(norm)
    return fusing.shape_of(operand) == (*shape[:2], *[1] * len(shape[2:]))


def _same_dtype(a: object, b: object) -> bool:
    first, second = example(a), example(b)
    return first is not None and second is not None and first.dtype == second.dtype


def _keeps_dtype(norm: fx.Node, operand: object) -> bool:
    """The operator would promote, where `+=` and `*=` do not."""
    own, other = example(norm), example(operand)
    return own is not None and other is not None and torch.promote_types(own.dtype, other.dtype) == own.dtype


def _gives_contiguous(x: fx.Node) -> bool | None:
    """Whether PyTorch's group norm does whatever the input's strides. None if they leave its layout in doubt."""
    value = example(x)
    assert value is not None
    if not _keeps_channels_last(value.dim(), value.device):
        return True
    shape, strides = example_geometry(value)
    return False if strides in (layouts.contiguous_strides(shape), layouts.channels_last_strides(shape)) else None


@functools.cache
def _keeps_channels_last(rank: int, device: torch.device) -> bool:
    """That depends on the device and on the release."""

    def trial() -> bool:
        shape = (2,) * rank
        x = torch.empty_strided(shape, layouts.channels_last_strides(shape), dtype=torch.float32, device=device)
        return not F.group_norm(x, 1).is_contiguous()

    return apart(trial)
