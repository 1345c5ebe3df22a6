"""Pooling's conformance cases and benchmark workloads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.pool.function import MAX_POOL2D
from hotops.ops.suites import Case, Maker, Suite
from hotops.ops.support import FLOATS
from hotops.tuner.arguments import Arguments

FP32, BF16 = (torch.float32,), (torch.bfloat16,)


def _arguments(
    make: Maker,
    shape: Sequence[int],
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    indices: bool = True,
    grad: bool = True,
    alter: Callable[[Tensor], Tensor] = lambda x: x,
) -> Arguments:
    x = alter(make.images(*shape)).detach().requires_grad_(grad)
    return x, kernel, stride, padding, dilation, ceil_mode, indices


def _case(
    name: str,
    shape: Sequence[int],
    window: Sequence[Any],
    dtypes: Sequence[torch.dtype] = FP32,
    cross_compile: bool = False,
    **options: Any,
) -> Case:
    return Case(name, lambda make: _arguments(make, shape, *window, **options), dtypes, cross_compile)


def _with(value: float, above: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x.masked_fill_(x > above, value)


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    each_way = args[0].nbytes + output.nbytes + output.numel()  # a byte for each winning tap
    return each_way, each_way


_SMALL = 2, 8, 7, 10

SUITE = Suite(
    MAX_POOL2D,
    cases=[
        _case("stem", (2, 72, 9, 12), (3, 2, 1), FLOATS, indices=False),
        _case("inference", _SMALL, (3, 2, 1), FLOATS, indices=False, grad=False),
        _case("indices alone", _SMALL, (3, 2, 1), grad=False),
        _case("default stride, uncovered edge", (2, 8, 7, 9), (2,), FLOATS),
        _case("overlapping", _SMALL, (5, 1, 2)),
        _case("stride past the window", _SMALL, (2, 3)),
        _case("rectangular", _SMALL, ((3, 2), (1, 3), (1, 0))),
        _case("lists", _SMALL, ([3], [], [1])),
        _case("dilated", _SMALL, (3, (2, 1), 1), FLOATS, dilation=(2, 3)),
        _case("ceil mode", (2, 8, 8, 10), (3, 2), ceil_mode=True),
        _case("ceil mode, no window starts in the padding", (2, 8, 5, 3), (2, 2, 1), ceil_mode=True),
        _case("ceil mode, window past the image", (2, 8, 2, 6), (3, 3), ceil_mode=True),
        _case("large window", (1, 8, 11, 13), ((7, 6), (3, 4), 3), BF16, cross_compile=True, ceil_mode=True),
        _case(
            "more taps than a byte counts",
            (1, 8, 17, 16),
            ((17, 16),),
            alter=lambda x: x.copy_(x.abs().cumsum(2).cumsum(3)),
        ),
        _case("3 channels", (3, 3, 21, 19), (3, 2, 1), FLOATS[:1] + BF16, cross_compile=True),
        _case("1 channel", (2, 1, 6, 7), (2, 1)),
        _case("one pixel", (2, 8, 1, 1), (3, 1, 1)),
        _case("ties", _SMALL, (3, 2, 1), FLOATS, alter=torch.round),
        _case("all -inf", (1, 2, 4, 4), (2,), alter=partial(torch.full_like, fill_value=-math.inf)),
        _case("-inf beside padding", _SMALL, (3, 2, 1), FLOATS, alter=_with(-math.inf, above=-1)),
        _case("-inf, dilated", _SMALL, (3, 1, 1), dilation=2, alter=_with(-math.inf, above=-1)),
        _case("NaN", _SMALL, (3, 2, 1), FLOATS, alter=_with(math.nan, above=0.8)),
        _case("gaps", (2, 16, 7, 10), (3, 2, 1), alter=lambda x: x[:, 3:14, 1:]),
    ],
    workloads=[
        _case(f"max_pool2d{window}", shape, window, BF16, indices=False)
        for shape, window in [
            ((256, 64, 112, 112), (3, 2, 1)),
            ((64, 128, 112, 112), (2, 2)),
            ((64, 256, 20, 20), (5, 1, 2)),
        ]
    ],
    traffic=_traffic,
    moves_data_only=True,
)
