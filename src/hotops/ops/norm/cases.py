"""Batch norm's conformance cases and benchmark workloads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm.function import BATCH_NORM
from hotops.ops.suites import Case, Maker, Suite
from hotops.ops.support import FLOATS
from hotops.tuner.arguments import Arguments

FP32, BF16 = (torch.float32,), (torch.bfloat16,)


def _arguments(
    make: Maker,
    shape: Sequence[int],
    *,
    training: bool = True,
    relu: bool = True,
    residual: bool = False,
    fork: bool = False,
    present: Sequence[str] = ("statistics", "weight", "bias"),
    grads: Sequence[str] = ("input", "weight", "bias", "residual"),
    narrow_parameters: bool = False,
    alter: Callable[[Tensor], Tensor] = lambda x: x,
) -> Arguments:
    x = alter(make.images(*shape)).detach().requires_grad_("input" in grads)

    def vector(role: str) -> Tensor | None:
        values = make.normal(x.shape[1], dtype=make.dtype if narrow_parameters else torch.float32)
        return values.requires_grad_(role in grads) if role in present else None

    shortcut = make.images(*x.shape).requires_grad_("residual" in grads) if residual else None
    mean, spread = vector("statistics"), vector("statistics")
    variance = None if spread is None else spread.square() + 0.5
    batches = torch.tensor(3, device=make.device) if training and "batches" in present else None
    return x, mean, variance, vector("weight"), vector("bias"), training, 0.1, 1e-5, relu, shortcut, batches, fork


def _case(
    name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS, cross_compile: bool = False, **options: Any
) -> Case:
    return Case(name, partial(_arguments, shape=shape, **options), dtypes, cross_compile)


def _outlier_first(x: Tensor) -> Tensor:
    x[0, :, 0, 0] = 1e4
    return x


def _one_nan(x: Tensor) -> Tensor:
    x[1, 2, 1, 1] = torch.nan
    return x


def _odd_offset(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    return 3 * output.nbytes, 5 * output.nbytes


_COUNTED = "statistics", "weight", "bias", "batches"
_SMALL = 3, 16, 5, 7

SUITES = [
    Suite(
        BATCH_NORM,
        cases=[
            _case("plain", (3, 24, 9, 11), relu=False),
            _case("relu", (3, 24, 9, 11)),
            _case("residual, two users", (2, 72, 7, 9), cross_compile=True, residual=True, fork=True, present=_COUNTED),
            _case("residual, no relu", _SMALL, relu=False, residual=True),
            _case("two users", _SMALL, FP32, fork=True),
            _case("two users, residual, no relu", _SMALL, FP32, relu=False, residual=True, fork=True),
            _case("eval", (3, 24, 9, 11), training=False),
            _case("eval, residual", (2, 20, 7, 9), BF16, cross_compile=True, training=False, residual=True),
            _case("inference", _SMALL, training=False, residual=True, grads=()),
            _case("training without gradients", _SMALL, FP32, grads=()),
            _case("frozen", _SMALL, FP32, training=False, residual=True, fork=True, grads=("input", "residual")),
            _case("only the residual's gradient", _SMALL, FP32, residual=True, grads=("residual",)),
            _case("only the parameters' gradients", _SMALL, FP32, grads=("weight", "bias")),
            _case("constant residual", _SMALL, FP32, residual=True, fork=True, grads=("input", "bias")),
            _case("no statistics", _SMALL, FP32, present=("weight", "bias")),
            _case("not affine", _SMALL, FP32, present=("statistics",)),
            _case("bias alone", _SMALL, FP32, present=("statistics", "bias"), grads=("input",)),
            _case("weight alone", _SMALL, FP32, present=("statistics", "weight")),
            _case("narrow parameters", _SMALL, FLOATS[1:], narrow_parameters=True),
            _case("1 channel", (4, 1, 9, 9), FP32, residual=True),
            _case("3 channels", (5, 3, 13, 11), BF16, cross_compile=True, residual=True),
            _case("131 channels", (2, 131, 3, 5), residual=True),
            _case("one pixel", (6, 16, 1, 1), FP32),
            _case("one image", (1, 16, 6, 5), FP32),
            _case("matrix", (37, 12), FP32),
            _case("volume", (2, 8, 3, 4, 5), FP32, residual=True),
            _case("many rows", (3, 64, 23, 19), FP32, residual=True),
            _case("mean far above the spread", (4, 8, 17, 19), FP32, relu=False, alter=lambda x: x + 1e4),
            _case("outlying first element", (4, 8, 17, 19), relu=False, alter=_outlier_first),
            _case("constant channels", _SMALL, relu=False, alter=lambda x: x.fill_(4)),
            _case("NaN", _SMALL, FP32, alter=_one_nan),
            _case("odd storage offset", _SMALL, alter=_odd_offset),
            _case("gaps", _SMALL, FP32, alter=lambda x: x[:, 2:14, 1:]),
        ],
        workloads=[
            _case("batch_norm+relu", shape, BF16)
            for shape in [(256, 256, 56, 56), (256, 512, 28, 28), (256, 256, 14, 14), (256, 2048, 7, 7)]
        ],
        traffic=_traffic,
    )
]
