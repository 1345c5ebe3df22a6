"""Batch norm's conformance cases and benchmark workloads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.activations import ACTIVATIONS, RELUS
from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import BF16, FP32, Case, Maker, Suite
from hotops.ops.norm import BATCH_NORM, CHAIN
from hotops.ops.norm.reference import Call, Pooling
from hotops.tuner.arguments import Arguments, differentiable, tensors


def arguments(
    make: Maker,
    shape: Sequence[int],
    *,
    training: bool = True,
    activation: str = "relu",
    contiguous: bool = False,
    frozen: str = "",
    momentum: float | None = 0.1,
    residual: bool = False,
    fork: bool = False,
    present: Sequence[str] = ("statistics", "weight", "bias"),
    grads: Sequence[str] = ("input", "weight", "bias", "residual"),
    narrow_parameters: bool = False,
    alter: Callable[[Tensor], Tensor] = lambda x: x,
) -> Arguments:
    x = alter(make.images(*shape, contiguous=contiguous)).detach().requires_grad_("input" in grads)

    def vector(role: str) -> Tensor | None:
        values = make.normal(x.shape[1], dtype=make.dtype if narrow_parameters else torch.float32)
        return values.requires_grad_(role in grads) if role in present else None

    shortcut = make.images(*x.shape, contiguous=contiguous) if residual else None
    if shortcut is not None:
        shortcut = (shortcut.float() if frozen else shortcut).requires_grad_("residual" in grads)
    mean, spread = vector("statistics"), vector("statistics")
    variance = None if spread is None else spread.square() + 0.5
    batches = torch.tensor(3, device=make.device) if training and "batches" in present else None
    weight, bias = vector("weight"), vector("bias")
    if weight is not None and activation in ("relu6", "hardswish"):  # so that every kink is passed
        weight.detach().mul_(4)
    return x, mean, variance, weight, bias, training, momentum, 1e-5, activation, shortcut, batches, fork, 0.2, frozen


def _chain_arguments(
    make: Maker, shape: Sequence[int], widths: Sequence[int], pooling: Pooling | None, **options: Any
) -> Arguments:
    x, *rest = arguments(make, (shape[0], sum(widths), *shape[1:]), **options)
    pieces = [
        make.images(*part.shape, contiguous=options.get("contiguous", False))
        .copy_(part)
        .requires_grad_(x.requires_grad)
        for part in x.detach().split(list(widths), 1)
    ]
    return pieces, pooling and tuple(pooling), *rest


def _case(
    name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS, cross_compile: bool = False, **options: Any
) -> Case:
    return Case(name, partial(arguments, shape=shape, **options), dtypes, cross_compile)


def _chain(
    name: str, shape: Sequence[int], widths: Sequence[int], pooling: Pooling | None = None,
    dtypes: Sequence[torch.dtype] = FP32, cross_compile: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """`shape` leaves out the channels."""
    return Case(
        name, partial(_chain_arguments, shape=shape, widths=widths, pooling=pooling, **options), dtypes, cross_compile
    )


def _pooling(reduction: str, taps: int, stride: int, padding: int = 0, ceil_mode: bool = False) -> Pooling:
    return Pooling(reduction, (taps, taps), (stride, stride), (padding, padding), ceil_mode)


def _outlier_first(x: Tensor) -> Tensor:
    x[0, :, 0, 0] = 1e4
    return x


def _one_nan(x: Tensor) -> Tensor:
    x[1, 2, 1, 1] = torch.nan
    return x


def _odd_offset(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    """A pass each way, and another in training, where sums over the batch must come first."""
    call = Call(*args)
    size, y = sum(each.nbytes for each in tensors(call.x).values()), output.nbytes
    wants_x, wants_affine, wants_residual = (bool(differentiable(each)) for each in (call.x, call[3:5], call.residual))
    forward = size * (1 + call.training) + y * (1 + (call.residual is not None))
    if not (wants_x or wants_affine or wants_residual):
        return forward, 0

    incoming, sums_first = y * (1 + call.fork), call.training and wants_x
    reads_x = sums_first or wants_affine or call.activation not in ("", *RELUS)  # a ReLU needs only a bit
    # The residual's gradient is the incoming one, unless that is masked or summed. A second pass can then read it.
    stores = wants_residual and bool(call.activation or call.fork)
    second_pass = size + (y if stores else incoming)
    return forward, incoming + size * (reads_x + wants_x) + y * stores + second_pass * sums_first


def _chain_traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    pieces, _, *rest = args
    return _traffic((pieces, *rest), output)


_COUNTED = "statistics", "weight", "bias", "batches"
_SMALL = 3, 16, 5, 7
_FROZEN: dict[str, Any] = {"training": False, "grads": ("input", "residual")}
_FORMS: dict[str, Any] = {"": {}, ", residual": {"residual": True, "fork": True}, ", frozen": _FROZEN}
_STEM, _HALVED = _pooling("max", 3, 2, 1), _pooling("avg", 2, 2)
_TABLE = (256, 256, 56, 56), (256, 512, 28, 28), (256, 256, 14, 14), (256, 2048, 7, 7)

SUITES = [
    Suite(
        BATCH_NORM,
        cases=[
            _case("plain", (3, 24, 9, 11), activation=""),
            _case("relu", (3, 24, 9, 11)),
            _case("residual, two users", (2, 72, 7, 9), cross_compile=True, residual=True, fork=True, present=_COUNTED),
            _case("residual, no relu", _SMALL, activation="", residual=True),
            _case("two users", _SMALL, FP32, fork=True),
            _case("two users, residual, no relu", _SMALL, FP32, activation="", residual=True, fork=True),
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
            _case("mean far above the spread", (4, 8, 17, 19), FP32, activation="", alter=lambda x: x + 1e4),
            _case("outlying first element", (4, 8, 17, 19), activation="", alter=_outlier_first),
            _case("constant channels", _SMALL, activation="", alter=lambda x: x.fill_(4)),
            _case("NaN", _SMALL, FP32, alter=_one_nan),
            _case("odd storage offset", _SMALL, alter=_odd_offset),
            _case("gaps", _SMALL, FP32, alter=lambda x: x[:, 2:14, 1:]),
            _case("cumulative average", _SMALL, FP32, cross_compile=True, momentum=None, present=_COUNTED),
            *(
                _case(f"{name}{form}", _SMALL, FP32 if form else FLOATS, activation=name, **options)
                for name in list(ACTIVATIONS)[1:]
                for form, options in _FORMS.items()
            ),
            _case("gelu, residual", (2, 16, 4, 4), BF16, cross_compile=True, activation="gelu", residual=True),
            _case("silu, eval", _SMALL, FP32, activation="silu", training=False),
            _case("FrozenBatchNorm2d", _SMALL, cross_compile=True, frozen="promoted", residual=True, **_FROZEN),
            _case("FrozenBatchNorm2d, narrowed", _SMALL, BF16, frozen="narrowed", **_FROZEN),
            _case(
                "contiguous",
                (3, 5, 8, 6),
                cross_compile=True,
                contiguous=True,
                residual=True,
                fork=True,
                present=_COUNTED,
            ),
            _case("contiguous, odd planes", (33, 8, 3, 3), cross_compile=True, contiguous=True, residual=True),
            _case("contiguous, odd rows", (66, 4, 5, 1), FP32, contiguous=True, activation="silu"),
            _case("contiguous, ragged", (2, 3, 15, 19), cross_compile=True, contiguous=True, activation="silu"),
            _case("contiguous, ragged, residual", (1, 5, 270), BF16, contiguous=True, activation="gelu", residual=True),
            _case("contiguous, ragged, far mean", (3, 2, 263), FP32, contiguous=True, alter=lambda x: x + 1e4),
            _case("contiguous, ragged, frozen", (1, 2, 265), FP32, contiguous=True, activation="silu", **_FROZEN),
            _case("contiguous, 70 channels", (2, 70, 3, 4), FP32, contiguous=True, residual=True),
            _case("contiguous, eval", (32, 8, 1, 3), FP32, contiguous=True, training=False),
            _case("contiguous, frozen", (32, 8, 1, 3), FP32, contiguous=True, **_FROZEN),
            _case("contiguous volume", (1, 2, 6, 7, 8), contiguous=True, activation="leaky_relu"),
            _case("contiguous, one pixel", (6, 16, 1, 1), FP32, contiguous=True, residual=True),
            _case(
                "contiguous, far mean", (40, 48, 3, 7), FP32, contiguous=True, activation="", alter=lambda x: x + 1e4
            ),
            _case("contiguous, odd storage offset", (3, 4, 4, 4), contiguous=True, alter=_odd_offset),
            _case("contiguous, gaps", _SMALL, FP32, contiguous=True, alter=lambda x: x[:, 2:14, 1:]),
            _case("sequences", (5, 6, 26), contiguous=True),
            _case("transposed sequences", (5, 6, 26), residual=True),
            _case("3 channels, many pixels", (4, 3, 24, 32), residual=True, present=_COUNTED),
        ],
        workloads=[
            *(_case("batch_norm+relu channels-last", shape, BF16) for shape in _TABLE),
            *(_case("batch_norm+relu contiguous", shape, BF16, contiguous=True) for shape in _TABLE),
            _case("batch_norm+silu channels-last", (128, 144, 56, 56), BF16, activation="silu"),
        ],
        traffic=_traffic,
    ),
    Suite(
        BATCH_NORM,
        cases=[],
        workloads=[
            _case("batch_norm+relu channels-last", (2, 3, 256, 256, 256), BF16),
            _case("batch_norm+relu contiguous", (2, 3, 256, 256, 256), BF16, contiguous=True),
            _case("batch_norm+relu contiguous", (1, 4, 255, 255, 255), BF16, contiguous=True),
            _case("batch_norm+relu contiguous", (128, 288, 35, 35), BF16, contiguous=True),
            _case("batch_norm+silu contiguous", (16, 96, 113, 113), BF16, contiguous=True, activation="silu"),
            _case("batch_norm+relu contiguous", (64, 256, 4000), BF16, contiguous=True),
            _case("batch_norm+relu channels-last", (256, 58, 28, 28), BF16),
            _case("batch_norm+relu6 channels-last", (256, 96, 56, 56), BF16, activation="relu6"),
            _case("batch_norm+hardswish channels-last", (256, 240, 28, 28), BF16, activation="hardswish"),
            _case("batch_norm+gelu channels-last", (128, 256, 56, 56), BF16, activation="gelu"),
        ],
        traffic=_traffic,
        table="norm-forms",
        compiles=False,
    ),
    Suite(
        CHAIN,
        cases=[
            _chain("dense layer", (2, 5, 7), (16, 8, 8), dtypes=FLOATS, cross_compile=True, present=_COUNTED),
            _chain("odd widths", (3, 4, 5), (3, 70, 2, 9, 4), activation="silu"),
            _chain("contiguous", (3, 4, 6), (3, 1, 4), dtypes=FLOATS[::2], cross_compile=True, contiguous=True),
            _chain("matrices", (37,), (4, 8)),
            _chain("volumes, eval", (2, 3, 2, 3), (8, 8), training=False),
            _chain("frozen", (2, 5, 7), (8, 8), activation="gelu", **_FROZEN),
            _chain("inference", (2, 5, 7), (8, 8), _STEM, training=False, grads=(), cross_compile=True),
            _chain("only the parameters' gradients", (2, 5, 7), (8, 8), grads=("weight", "bias")),
            _chain("stem", (2, 9, 12), (24,), _STEM, FLOATS, cross_compile=True, present=_COUNTED),
            _chain("stem, NaN", (2, 4, 4), (8,), _STEM, training=False, alter=_one_nan, grads=()),
            _chain("FrozenBatchNorm2d stem", (2, 6, 5), (8,), _STEM, BF16, frozen="promoted", **_FROZEN),
            _chain("transition", (2, 7, 6), (16, 8), _HALVED, FLOATS, cross_compile=True),
            _chain("last window cut short", (2, 8, 6), (5,), _pooling("max", 3, 2, ceil_mode=True), activation="silu"),
            _chain("gaps between windows", (2, 7, 8), (8,), _pooling("max", 1, 2), activation=""),
            _chain("overlapping pairs", (2, 4, 5), (8,), _pooling("max", 2, 1, 1), activation="leaky_relu"),
            _chain(
                "oblong windows", (2, 7, 9), (8,), Pooling("max", (1, 3), (2, 2), (0, 1), False), activation="relu6"
            ),
            _chain(
                "oblong means", (2, 7, 9), (8,), Pooling("avg", (1, 2), (1, 2), (0, 0), False), activation="hardswish"
            ),
        ],
        workloads=[
            _chain("batch_norm+relu+max_pool2d (256, 64, 112, 112)", (256, 112, 112), (64,), _STEM, BF16),
            _chain("cat+batch_norm+relu (256, 128 + 6 x 32, 28, 28)", (256, 28, 28), (128, *[32] * 6), None, BF16),
            _chain("cat+batch_norm+relu (256, 256 + 20 x 32, 14, 14)", (256, 14, 14), (256, *[32] * 20), None, BF16),
            _chain(
                "cat+batch_norm+relu+avg_pool2d (256, 64 + 6 x 32, 56, 56)",
                (256, 56, 56),
                (64, *[32] * 6),
                _HALVED,
                BF16,
            ),
        ],
        traffic=_chain_traffic,
        table="norm-forms",
        compiles=False,
    ),
]
