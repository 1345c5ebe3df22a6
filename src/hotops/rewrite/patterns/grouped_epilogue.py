"""A grouped convolution that needs no gradient, with the batch norm or the activation that is its only user.

It comes after the patterns that place those, so that they keep their kernels wherever the vendor's convolution runs.
"""

import operator
from typing import Any

from torch import fx

from hotops.ops.conv.fused import FUSED_CONV, Args
from hotops.ops.core.activations import ACTIVATIONS
from hotops.ops.norm import BATCH_NORM
from hotops.ops.pointwise import POINTWISE
from hotops.ops.pointwise.program import parsed
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import conv, fusing
from hotops.rewrite.patterns.chains import ABSORBED
from hotops.runtime.dynamo import inherit, needs_grad


def apply(graph: fx.Graph) -> None:
    for node in [each for each in graph.nodes if nodes.calls(each, conv.GROUPED.values())]:
        if not (user := nodes.only_user(node)) or not (fields := _fields_of(user, node)):
            continue
        result = min(user.users) if user.target is POINTWISE else user
        is_alike = fusing.has_a_layout(node) and fusing.looks_alike(node, result)
        if not is_alike or needs_grad(node) or needs_grad(result) or not effects.can_wait_for(node, user):
            continue
        user.prepend(node)
        no_norm: Any = (None,) * 4
        nodes.retarget(node, FUSED_CONV, Args(*node.args[:3], *no_norm, *node.args[3:])._asdict() | fields)
        inherit(node, result)
        node.meta[ABSORBED] = [user]
        result.replace_all_uses_with(node)
        for each in dict.fromkeys([result, user]):
            graph.erase_node(each)


def _fields_of(user: fx.Node, convolution: fx.Node) -> dict[str, Any] | None:
    """Those of the operator's `Args` that would stand for it."""
    if user.target is BATCH_NORM:
        return _norm_of(fusing.call_of(user), convolution)
    if user.target is POINTWISE:
        return _lone_activation(user)
    return fusing.activation_of(user, convolution)


def _norm_of(call: Any, convolution: fx.Node) -> dict[str, Any] | None:
    is_plain = call.training is False and call.residual is None and not call.fork
    if not is_plain or call.x is not convolution or call.running_mean is None:
        return None
    kept = {name: getattr(call, name) for name in Args._fields[3:] if name in call._fields}
    return kept | {"norm_weight": call.weight, "norm_bias": call.bias}


def _lone_activation(region: fx.Node) -> dict[str, Any] | None:
    call = fusing.call_of(region)
    step, *others = parsed(call.program).steps or [None]
    has_one_result = [user.target for user in region.users] == [operator.getitem]
    if step is None or others or step.operands != ("x0",) or step.settings or not has_one_result:
        return None
    return {"activation": step.operator, "region": call.program} if step.operator in ACTIVATIONS else None
