"""Layer norm's conformance cases and benchmark workloads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import BF16, FP16, FP32, Case, Maker, Suite
from hotops.ops.layer_norm import LAYER_NORM
from hotops.ops.layer_norm.plan import MAX_WIDTH
from hotops.tuner.arguments import Arguments


def arguments(
    make: Maker, shape: Sequence[int], *, axes: int = 1, to: torch.dtype | None = None,
    has: str = "weight bias", needs_grad: str = "input weight bias", transposed: bool = False,
) -> Arguments:  # fmt: skip
    """With `to`, the parameters are float32, as under autocast."""
    x = make.images(*shape, contiguous=True).mul_(3).add_(2)
    x = x.mT.contiguous().mT if transposed else x
    normalized, dtype = tuple(shape[-axes:]), torch.float32 if to else None
    weight, bias = (
        make.normal(*normalized, dtype=dtype).requires_grad_(name in needs_grad) if name in has else None
        for name in ("weight", "bias")
    )
    return x.requires_grad_("input" in needs_grad), normalized, weight, bias, 1e-6, to


def _case(name: str, dtypes: Sequence[torch.dtype], *shape: int, cross_compile: bool = False, **options: Any) -> Case:
    return Case(name, lambda make: arguments(make, shape, **options), dtypes, cross_compile)


_CASES = [
    _case("three parts", FLOATS, 3, 53, 96, cross_compile=True),
    _case("two parts", BF16, 19, 200, to=torch.bfloat16),
    _case("odd", FP16, 2, 7, 5, 15, axes=2, to=torch.float32, cross_compile=True),
    _case("narrow", FP32, 300, 5, has="", transposed=True),
    _case("frozen", FP32, 9, 40, to=torch.float16, has="weight", needs_grad="input"),
    _case("only the bias learns", FP16, 130, needs_grad="bias"),
    _case("widest", FP32, 5, MAX_WIDTH, cross_compile=True),
    _case("wide and odd", BF16, 3, 6001, cross_compile=True),
    _case("inference", BF16, 11, 768, has="bias", needs_grad=""),
]
_WORKLOADS = [
    _case("convnext stem, to float32", BF16, 256, 56, 56, 96, to=torch.float32),
    _case("convnext stage 1", BF16, 256, 56, 56, 96, to=torch.bfloat16),
    _case("convnext stage 2", BF16, 256, 28, 28, 192, to=torch.bfloat16),
    _case("convnext stage 3", BF16, 256, 14, 14, 384, to=torch.bfloat16),
    _case("convnext stage 4", BF16, 256, 7, 7, 768, to=torch.bfloat16),
    _case("vit-b, from float32", FP32, 256, 197, 768, to=torch.bfloat16),
    _case("vit-l, all bfloat16", BF16, 128, 197, 1024),
]


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    x, _, weight, bias, *_ = args
    operands = [each for each in (x, weight, bias) if each is not None]
    written = sum(each.nbytes for each in operands if each.requires_grad)
    reads_input = x.requires_grad or (weight is not None and weight.requires_grad)
    backward = written + output.nbytes + x.nbytes * reads_input if written else 0
    return sum(each.nbytes for each in operands) + output.nbytes, backward


SUITES = [Suite(LAYER_NORM, _CASES, _WORKLOADS, _traffic, table="layer_norm")]
