"""Dense convolution's conformance cases and benchmark workloads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import BF16, FP16, FP32, Case, Maker, Suite, product_traffic
from hotops.ops.dense import DENSE_CONV, FIELDS
from hotops.ops.dense.plan import Call, geometry_of
from hotops.ops.group_norm.plan import KnownMoments
from hotops.ops.norm.candidates import Link
from hotops.tuner.arguments import Arguments

Sizes = int | tuple[int, ...]


def arguments(
    make: Maker, shape: Sequence[int], outputs: int, kernel: Sizes, stride: Sizes = 1, padding: Sizes | None = None,
    dilation: Sizes = 1, output_padding: Sizes | None = None,
    *, bias: bool = False, residual: bool = False, needs_grad: bool = True, contiguous: bool = False, **fields: Any,
) -> Call:  # fmt: skip
    """The padding is half the filter unless given. `fields` are a `Call`'s."""
    taps = kernel if isinstance(kernel, tuple) else (kernel,) * (len(shape) - 2)
    channels = (outputs, shape[1]) if output_padding is None else (shape[1], outputs)
    settings = stride, tuple(count // 2 for count in taps) if padding is None else padding, dilation, output_padding
    x, weight = make.images(*shape, contiguous=contiguous), make.filters(*channels, *taps, contiguous=contiguous)
    target = geometry_of(tuple(x.shape), tuple(weight.shape), settings, x.dtype, x.device).target_shape
    tensors = x, weight, make.normal(outputs) if bias else None, make.filters(*target) if residual else None
    return Call(*(each if each is None else each.requires_grad_(needs_grad) for each in tensors), *settings, **fields)  # type: ignore[call-arg,arg-type]


def _case(
    name: str, *form: Any, dtypes: Sequence[torch.dtype] = BF16, cross_compile: bool = False, **options: Any
) -> Case:
    return Case(name, lambda make: tuple(arguments(make, *form, **options)), dtypes, cross_compile)


def _before(name: str, recipient: type, *form: Any, dtypes: Sequence[torch.dtype] = BF16) -> Case:
    return Case(name, lambda make: (*arguments(make, *form, needs_grad=False), recipient()), dtypes, cross_compile=True)


def _layer(shape: Sequence[int], outputs: int, kernel: int = 3, stride: int = 1, transposed: bool = False) -> Case:
    window = (kernel, stride, 0, 1, 0) if transposed else (kernel, stride)
    return _case(f"{'transposed ' * transposed}k{kernel} s{stride} to {outputs}", shape, outputs, *window)


def _flops(args: Arguments, output: Tensor) -> tuple[int, int]:
    call = Call(*args[:FIELDS])
    each = 2 * (output if call.output_padding is None else call.x).numel() * call.weight.shape[1:].numel()
    return each, each * (call.x.requires_grad + call.weight.requires_grad)


_CASES = [
    _case(
        "3x3", (2, 32, 7, 5), 32, 3, bias=True, activation="leaky_relu", slope=0.2, dtypes=FLOATS, cross_compile=True
    ),
    _case("few pixels", (1, 32, 3, 4), 16, 3, dtypes=FP16, cross_compile=True),
    _case("forked", (1, 64, 5, 4), 16, 3, bias=True, residual=True, gain=0.2, fork=True, cross_compile=True),
    _case("residual", (1, 16, 6, 5), 72, (3, 2), residual=True, activation="relu", dtypes=FP16, cross_compile=True),
    _case("inference", (2, 24, 3, 5), 40, 1, bias=True, residual=True, activation="silu", gain=1, needs_grad=False),
    _case("kept", (1, 16, 5, 3), 16, 3, residual=True, activation="leaky_relu", keeps=True, needs_grad=False),
    _case("strided", (1, 16, 8, 7), 24, 3, 2, dtypes=FP16, cross_compile=True),
    _before("before a norm", Link, (1, 16, 5, 6), 16, 3),
    _before("before a group norm", KnownMoments, (2, 16, 7, 9), 16, 3),
    _before("transposed, before a group norm", KnownMoments, (2, 8, 5, 21), 8, (2, 1), (2, 1), 0, 1, 0, dtypes=FP16),
    _case("sparse", (1, 8, 7, 8), 8, (1, 2), 3, (1, 0), bias=True),
    _case("dilated", (1, 8, 11, 6), 5, 3, 1, (4, 1), (3, 2), dtypes=FP32),
    _case("transposed", (1, 16, 4, 3), 8, (4, 3), (2, 3), (1, 2), 1, (1, 2), bias=True, activation="relu6"),
    _case("odd channels", (2, 3, 5, 6), 7, (5, 3), bias=True, contiguous=True, dtypes=FP16),
    _case("volume", (1, 8, 3, 5, 4), 16, (3, 3, 2), (2, 1, 1), cross_compile=True),
    _case("transposed volume", (1, 16, 2, 2, 3), 1, 2, 2, 0, 1, 0, dtypes=FP16),
    _case("sequence", (2, 16, 40), 16, 11, 1, 10, 2, bias=True, contiguous=True),
]
_NARROW = [
    _layer((16, 16, 512, 512), 16),
    _layer((16, 32, 512, 512), 16),
    _layer((16, 32, 256, 256), 32),
    _layer((16, 32, 160, 160), 32),
    _layer((16, 64, 64, 64), 32),
]
_OTHERS = [
    _layer((16, 160, 64, 64), 32),  # ESRGAN
    _layer((16, 128, 256, 256), 32),  # U-Net
    _layer((16, 64, 128, 128), 64),
    _layer((16, 32, 320, 320), 64, stride=2),  # YOLO11s
    _layer((16, 16, 160, 160), 32),
    _layer((2, 32, 128, 128, 128), 32),  # nnU-Net
    _layer((2, 32, 128, 128, 128), 64, stride=2),
    _layer((2, 64, 64, 64, 64), 32, 2, 2, transposed=True),
]

_suite = partial(Suite, DENSE_CONV, traffic=product_traffic, flops=_flops, compiles=False)
SUITES = [_suite(_CASES, _NARROW, table="narrow"), _suite([], _OTHERS, table="dense-layers")]
