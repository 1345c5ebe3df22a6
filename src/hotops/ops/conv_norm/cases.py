"""The fused call's conformance cases and benchmark workloads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv_norm import CONV_BATCH_NORM, make_dependent
from hotops.ops.conv_norm.plan import read
from hotops.ops.core.suites import BF16, FP16, Case, Maker, Suite, convolution_flops
from hotops.ops.norm.cases import arguments as norm_arguments
from hotops.tuner.arguments import Arguments, differentiable

Pair = tuple[int, int]


def arguments(
    make: Maker,
    shape: Sequence[int],
    outputs: int,
    *,
    taps: Pair = (1, 1),
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    conv_bias: bool = False,
    grads: Sequence[str] = ("input", "conv", "weight", "bias", "residual"),
    alter: Callable[[Tensor, Tensor], object] = lambda x, weight: None,
    **options: Any,
) -> Arguments:
    """`options` are the norm's. `alter` works in place."""
    x, weight = make.images(*shape), make.filters(outputs, shape[1], *taps) / math.sqrt(shape[1] * math.prod(taps))
    alter(x, weight)
    axes = zip(shape[2:], taps, stride, padding, dilation, strict=True)
    sizes = [(size + 2 * ends - step * (count - 1) - 1) // skip + 1 for size, count, skip, ends, step in axes]
    _, *norm = norm_arguments(make, (shape[0], outputs, *sizes), grads=grads, **options)
    bias = make.normal(outputs) if conv_bias else None
    x, weight = x.requires_grad_("input" in grads), weight.requires_grad_("conv" in grads)
    return x, weight, bias, stride, padding, dilation, *norm


def _case(
    name: str, shape: Sequence[int], outputs: int, dtypes: Sequence[torch.dtype] = BF16, cross_compile: bool = False,
    **options: Any,
) -> Case:  # fmt: skip
    return Case(name, partial(arguments, shape=shape, outputs=outputs, **options), dtypes, cross_compile)


_inference = partial(_case, training=False, grads=())
_COUNTED = "statistics", "weight", "bias", "batches"

_CASES = [
    _case("residual", (2, 24, 7, 10), 72, FP16, True, residual=True, fork=True, present=_COUNTED),
    _case("strided shortcut", (3, 136, 5, 6), 80, cross_compile=True, stride=(2, 3), activation=""),
    _case("many tiles", (3, 200, 13, 17), 264, activation="leaky_relu"),
    _case("deep residual", (2, 136, 9, 7), 72, residual=True, fork=True, alter=lambda x, weight: x[:, 130].add_(60)),
    _case("far means", (2, 8, 5, 9), 16, BF16 + FP16, activation="relu6", alter=lambda x, weight: x.add_(60)),
    _case("dependent inputs", (2, 40, 6, 7), 72, BF16 + FP16, alter=make_dependent),
    _case("bare", (2, 8, 3, 4), 8, FP16, activation="leaky_relu", present=(), grads=("conv",)),
    _case("frozen weights", (2, 8, 3, 4), 8, FP16, narrow_parameters=True, grads=("input",)),
    _case("no gradients", (2, 8, 3, 4), 8, grads=()),
    _inference("inference", (2, 72, 7, 10), 72, FP16 + BF16, True, residual=True, narrow_parameters=True),
    _inference(
        "inference with a window", (2, 24, 7, 9), 16, cross_compile=True, activation="silu", conv_bias=True,
        taps=(3, 2), stride=(2, 1), padding=(2, 1), dilation=(1, 3),
    ),
    _inference("inference with many inputs", (2, 264, 9, 11), 136, activation="gelu"),
    _inference("inference with padding alone", (1, 8, 3, 4), 8, padding=(1, 0), activation=""),
]  # fmt: skip

_STAGES = (64, 56), (128, 28), (256, 14), (512, 7)
_TRAINING = [
    *(_case(f"to {4 * k} +add+relu", (256, k, side, side), 4 * k, residual=True, fork=True) for k, side in _STAGES),
    _case("to 512, stride 2", (256, 256, 56, 56), 512, stride=(2, 2), activation=""),
    _case("to 1024, stride 2", (256, 512, 28, 28), 1024, stride=(2, 2), activation=""),
    _case("to 144 +relu6", (256, 24, 56, 56), 144, activation="relu6"),
]
_INFERENCE = [
    workload
    for k, side in _STAGES
    for workload in (
        _inference(f"k1 to {k} +relu", (256, 4 * k, side, side), k),
        _inference(f"k3 to {k} +relu", (256, k, side, side), k, taps=(3, 3), padding=(1, 1)),
        _inference(f"k1 to {4 * k} +add+relu", (256, k, side, side), 4 * k, residual=True),
    )
]


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    """Each tensor once in each direction. A strided filter may skip pixels."""
    (x, weight, *_), call = read(args)
    under_filter = output.numel() // len(weight) * weight.shape[1:].numel() * x.itemsize
    operands = min(x.nbytes, under_filter) + weight.nbytes
    residual = [] if call.residual is None else [call.residual]
    gradients = sum(each.nbytes for each in (x, weight, *residual) if each.requires_grad)
    backward = operands + output.nbytes * (1 + call.fork) + gradients
    return operands + output.nbytes * (1 + len(residual)), backward * bool(differentiable(args))


_suite = partial(Suite, CONV_BATCH_NORM, traffic=_traffic, flops=convolution_flops)
SUITES = [_suite(_CASES, _TRAINING, table="conv-norm"), _suite([], _INFERENCE, table="conv-norm-inference")]
