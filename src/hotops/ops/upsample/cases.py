"""Resizing's conformance cases and benchmark workloads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import BF16, FP16, FP32, Case, Maker, Suite
from hotops.ops.upsample import UPSAMPLE
from hotops.ops.upsample.plan import Call
from hotops.tuner.arguments import Arguments


def arguments(
    make: Maker, shape: Sequence[int], mode: str, to: float | tuple[int, ...], *, contiguous: bool = False,
    before: Sequence[int] = (), after: Sequence[int] = (), needs_grad: bool = True, **options: Any,
) -> Arguments:  # fmt: skip
    """`to` is a scale or the sizes. `before` and `after` are the channels of what is concatenated."""
    sizes = to if isinstance(to, tuple) else [int(side * to) for side in shape[2:]]

    def images(*shape: int) -> Tensor:
        return make.images(*shape, contiguous=contiguous).requires_grad_(needs_grad)

    others = ([images(shape[0], width, *sizes) for width in widths] for widths in (before, after))
    size, scale = (to, None) if isinstance(to, tuple) else (None, to)
    return Call(images(*shape), size, scale, mode, before=next(others), after=next(others), **options)


def _case(name: str, dtypes: Sequence[torch.dtype], *args: Any, cross_compile: bool = False, **options: Any) -> Case:
    return Case(name, lambda make: arguments(make, *args, **options), dtypes, cross_compile)


_CASES = [
    _case("bilinear, in a cat", FLOATS, (2, 8, 3, 5), "bilinear", 2.0, before=[16], after=[8], cross_compile=True),
    _case("nearest", BF16, (1, 70, 4, 3), "nearest", 2.0, after=[3]),
    _case("nearest, odd", FP32, (1, 3, 5, 7), "nearest", (13, 4), contiguous=True, before=[2], cross_compile=True),
    _case("nearest-exact", FP16, (1, 4, 2, 3, 5), "nearest-exact", (3, 3, 8)),
    _case("corners", FP32, (1, 5, 4, 6), "bilinear", (9, 1), align_corners=True),
    _case("from one pixel", FP32, (2, 6, 1, 1), "bilinear", (3, 5), contiguous=True),
    _case("trilinear", FP16, (1, 8, 2, 2, 3), "trilinear", 1.5, cross_compile=True),
    _case("sequences", FP32, (2, 3, 37), "linear", 2.3, contiguous=True, align_corners=False),
    _case("narrowed", FP32, (1, 16, 5, 5), "bilinear", 0.7, dtype=torch.float16, needs_grad=False),
]
_WORKLOADS = [
    _case("nearest x2", BF16, (1, 256, 512, 512), "nearest", 2.0),
    _case("nearest x2, cat with 64", BF16, (16, 128, 64, 64), "nearest", 2.0, after=[64]),
    _case("bilinear x2, cat with 64", BF16, (16, 64, 128, 128), "bilinear", 2.0, before=[64]),
    _case("trilinear x2", BF16, (2, 32, 64, 64, 64), "trilinear", 2.0),
    _case("bilinear x8 contiguous", BF16, (16, 21, 64, 64), "bilinear", 8.0, contiguous=True),
]


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    call = Call(*args)
    resized = output.nbytes * call.x.shape[1] // output.shape[1]
    return sum(each.nbytes for each in call.pieces) + output.nbytes, (resized + call.x.nbytes) * call.x.requires_grad


SUITES = [Suite(UPSAMPLE, _CASES, _WORKLOADS, _traffic, table="upsample")]
