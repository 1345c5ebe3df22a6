"""Group norm's conformance cases and benchmark workloads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import BF16, FP16, FP32, Case, Maker, Suite
from hotops.ops.group_norm import GROUP_NORM
from hotops.ops.group_norm.plan import OPERANDS, Call
from hotops.tuner.arguments import Arguments, differentiable
from hotops.tuner.scratch import spread_channels

EVERYTHING = " ".join(OPERANDS)


def arguments(
    make: Maker, shape: Sequence[int], groups: int | None, activation: str = "", *, contiguous: bool = False,
    has: str = "weight bias", needs_grad: str = EVERYTHING, to: torch.dtype | None = None, mean: float = 0.0,
) -> Arguments:  # fmt: skip
    """With `to`, the parameters are float32, as under autocast."""
    x = make.images(*shape, contiguous=contiguous)
    spread_channels([x], None)
    given: dict[str, Any] = {"x": x.add_(mean), "weight": None, "bias": None}
    for name in has.split():
        if name == "residual":
            given[name] = make.like(x)
        elif name in ("input_shift", "scale", "shift"):
            given[name] = make.normal(*x.shape[:2], *[1] * (x.dim() - 2))
        else:
            given[name] = make.normal(x.shape[1], dtype=torch.float32 if to else None)
    for name in needs_grad.split():
        if given.get(name) is not None:
            given[name].requires_grad_()
    return Call(groups=groups, eps=1e-5, activation=activation, slope=0.2, dtype=to, **given)


def _case(name: str, dtypes: Sequence[torch.dtype], *args: Any, cross_compile: bool = False, **options: Any) -> Case:
    return Case(name, lambda make: arguments(make, *args, **options), dtypes, cross_compile)


_ALL = "weight bias residual input_bias input_shift scale shift"
_CASES = [
    _case("all fused", FLOATS, (2, 24, 9, 9), 4, "silu", has=_ALL, cross_compile=True),
    _case("groups of 10", BF16, (1, 80, 5, 15), 8, "silu", has="weight bias input_bias", to=torch.bfloat16),
    _case("folded", FP16, (1, 12, 16, 17), 3, "gelu", has="weight input_shift", cross_compile=True),
    _case("one wide group", FP32, (2, 70, 3, 3), 1, has="weight residual scale"),
    _case("to float32", FP16, (2, 16, 20), 2, "hardswish", to=torch.float32),
    _case("contiguous", BF16, (2, 6, 12, 12), 2, "silu", contiguous=True, has="weight bias scale shift"),
    _case("ragged", FP16, (2, 9, 131), 3, "silu", contiguous=True, has="weight residual", cross_compile=True),
    _case("tiny planes", FP32, (3, 10, 3, 3), 5, "relu6", contiguous=True, has="", cross_compile=True),
    _case("rows", FP32, (5, 12), 3),
    _case("a far mean", FP32, (1, 8, 20, 10), 2, mean=1000.0),
    _case("instance, volumes", FP32, (2, 8, 4, 5, 6), None, "leaky_relu", has="weight bias residual input_bias"),
    _case("instance, tracked", FP32, (3, 5, 37), None, "relu", contiguous=True, has="running_mean running_var"),
    _case("only the bias learns", FP16, (1, 16, 6, 6), 4, "silu", needs_grad="bias"),
    _case("inference", BF16, (1, 32, 12, 12), 32, "silu", has="weight bias input_bias", needs_grad=""),
]
_WORKLOADS = [
    _case("group_norm+silu", BF16, (1, 128, 1024, 1024), 32, "silu"),
    _case("group_norm+silu", BF16, (32, 256, 32, 32), 32, "silu"),
    _case("group_norm+silu", BF16, (96, 256, 56, 56), 32, "silu"),
    _case("group_norm+silu", BF16, (2, 32, 128, 128, 128), 32, "silu"),
    _case("group_norm+silu contiguous", BF16, (8, 320, 64, 64), 32, "silu", contiguous=True),
    _case("group_norm+silu", BF16, (8, 960, 64, 64), 32, "silu"),
    _case("instance_norm+relu contiguous", BF16, (16, 128, 127, 127), None, "relu", contiguous=True),
]


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    """Each direction reads its inputs twice, as a batch norm does."""
    call = Call(*args)
    x, residual = call.x.nbytes, 0 if call.residual is None else call.residual.nbytes
    backward = 2 * (x + output.nbytes) + x * call.x.requires_grad + 2 * residual * bool(call.activation)
    return 2 * x + residual + output.nbytes, backward * bool(differentiable(args))


SUITES = [Suite(GROUP_NORM, _CASES, _WORKLOADS, _traffic, table="group_norm")]
