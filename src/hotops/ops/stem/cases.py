"""The stem's conformance cases and benchmark workloads."""

from collections.abc import Sequence
from typing import Any

import torch

from hotops.ops.core.suites import BF16, FP16, Case, Maker, Suite, convolution_flops, product_traffic
from hotops.ops.stem import STEM_CONV
from hotops.tuner.arguments import Arguments

Pair = tuple[int, int]


def arguments(
    make: Maker, shape: Sequence[int], outputs: int, taps: Pair, stride: Pair, padding: Pair, *,
    bias: bool = False, needs_grad: bool = True, contiguous: str = "", activation: str = "",
) -> Arguments:  # fmt: skip
    """`contiguous` names the operand that is contiguous, if one is."""
    x = make.images(*shape, contiguous=contiguous == "input")
    weight = make.filters(outputs, shape[1], *taps, contiguous=contiguous == "weight").requires_grad_(needs_grad)
    call = x, weight, make.normal(outputs).requires_grad_(needs_grad) if bias else None, stride, padding, (1, 1)
    return (*call, activation) if activation else call


def _case(name: str, dtypes: Sequence[torch.dtype], *form: Any, cross_compile: bool = False, **options: Any) -> Case:
    return Case(name, lambda make: arguments(make, *form, **options), dtypes, cross_compile)


def _layer(outputs: int, taps: int, stride: int, padding: int, batch: int = 256, bias: bool = False) -> Case:
    window = (taps, taps), (stride, stride), (padding, padding)
    return _case(f"k{taps} s{stride} to {outputs}", BF16, (batch, 3, 224, 224), outputs, *window, bias=bias)


_CASES = [
    _case("7x7", BF16 + FP16, (2, 3, 19, 22), 72, (7, 7), (2, 2), (3, 3), cross_compile=True),
    _case("3x3", BF16, (3, 3, 5, 11), 24, (3, 3), (1, 1), (1, 1), bias=True, contiguous="input", cross_compile=True),
    _case("patches", FP16, (2, 4, 9, 14), 8, (4, 4), (4, 4), (0, 0), bias=True, contiguous="weight"),
    _case("uneven", FP16, (1, 2, 6, 5), 16, (2, 5), (3, 1), (3, 4)),
    _case("inference", BF16, (2, 3, 7, 9), 16, (1, 1), (2, 3), (0, 1), bias=True, needs_grad=False),
    _case("activated", FP16, (1, 3, 9, 7), 16, (3, 3), (2, 2), (1, 1), needs_grad=False, activation="silu"),
]
_WORKLOADS = [
    _layer(64, 7, 2, 3),  # resnet50
    _layer(32, 3, 2, 1),  # mobilenet_v2
    _layer(96, 4, 4, 0, bias=True),  # convnext_tiny
    _layer(64, 3, 1, 1, batch=64, bias=True),  # vgg16
]


SUITES = [Suite(STEM_CONV, _CASES, _WORKLOADS, product_traffic, table="stem", compiles=False, flops=convolution_flops)]
