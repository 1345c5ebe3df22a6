"""Convolution's conformance cases and benchmark workloads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hotops.ops.conv import CONV1D, CONV2D, CONV3D
from hotops.ops.conv.fused import FUSED_CONV, Args
from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import BF16, FP16, FP32, Case, Maker, Suite, convolution_flops, product_traffic
from hotops.tuner.arguments import Arguments

Sizes = int | tuple[int, ...]


def _case(
    name: str,
    shape: Sequence[int],
    kernel: Sizes,
    stride: Sizes = 1,
    padding: Sizes | str | None = None,
    dilation: Sizes = 1,
    *,
    group: tuple[int, int] = (1, 1),
    bias: bool = False,
    contiguous: bool = False,
    dtypes: Sequence[torch.dtype] = BF16,
    cross_compile: bool = False,
) -> Case:
    """`group` has a group's input and output channels. The padding is half the filter unless given."""
    taps = kernel if isinstance(kernel, tuple) else (kernel,) * (len(shape) - 2)
    groups = shape[1] // group[0]

    def build(make: Maker) -> Arguments:
        x, weight = (
            make.images(*shape, contiguous=contiguous),
            make.filters(groups * group[1], group[0], *taps, contiguous=contiguous),
        )
        offsets = make.normal(len(weight)).requires_grad_() if bias else None
        ends = tuple(count // 2 for count in taps) if padding is None else padding
        return x.requires_grad_(), weight.requires_grad_(), offsets, stride, ends, dilation, groups

    return Case(f"{name} {'contiguous' if contiguous else 'channels-last'}", build, dtypes, cross_compile)


def _layer(
    shape: Sequence[int], kernel: Sizes, stride: int = 1, width: int = 1, *,
    model: str = "", multiplier: int = 1, bias: bool = False, contiguous: bool = False,
) -> Case:  # fmt: skip
    taps = "x".join(map(str, kernel)) if isinstance(kernel, tuple) else kernel
    words = model, f"k{taps} s{stride} g{shape[1] // width}", f"x{multiplier}" * (multiplier > 1), "bias" * bias
    group = width, width * multiplier
    return _case(" ".join(filter(None, words)), shape, kernel, stride, group=group, bias=bias, contiguous=contiguous)


def fused(case: Case, activation: str, vectors: int = 4, narrow: bool = False, **fields: Any) -> Case:
    """With that many of a norm's mean, variance, weight and bias. They are float32, unless `narrow`."""

    def build(make: Maker) -> Arguments:
        x, weight, bias, *settings = (each.detach() if torch.is_tensor(each) else each for each in case.build(make))
        mean, spread, *affine = (make.normal(len(weight), dtype=None if narrow else torch.float32) for _ in range(4))
        norm = [each if i < vectors else None for i, each in enumerate([mean, spread.abs() + 0.5, *affine])]
        plain: Arguments = x, weight, bias, *norm, *settings
        return tuple(Args(*plain)._replace(activation=activation, eps=1e-3, **fields))

    return replace(case, name=" ".join(filter(None, [case.name, "norm" * bool(vectors), activation])), build=build)


_CASES_1D = [
    _case("depthwise", (2, 4, 24), 31, bias=True, contiguous=True, dtypes=FP32, cross_compile=True),
    _case("banded", (3, 2, 90), 51, padding=3, contiguous=True, dtypes=FP16),
    _case("long filter", (1, 2, 70), 65, 3, 1, contiguous=True),
    _case("grouped", (2, 24, 13), 3, 2, 1, 2, group=(12, 8), bias=True, contiguous=True, dtypes=FP16),
]
_CASES_2D = [
    _case("depthwise", (2, 12, 7, 9), 3, bias=True, dtypes=FLOATS, cross_compile=True),
    _case("depthwise", (2, 3, 7, 16), 3, bias=True, contiguous=True, dtypes=FLOATS, cross_compile=True),
    _case("depthwise strided", (2, 6, 8, 9), 5, 2),
    _case("depthwise strided", (2, 2, 9, 8), 3, 2, contiguous=True),
    _case("depthwise 7x7", (1, 5, 5, 6), 7),
    _case("depthwise uneven", (2, 4, 7, 10), (2, 3), (3, 2), (2, 0), 2, bias=True, dtypes=FP32),
    _case("depthwise overpadded", (1, 2, 3, 4), 2, padding=(3, 4), bias=True, contiguous=True),
    _case("depthwise same", (2, 3, 5, 6), (2, 4), padding="same", bias=True, contiguous=True, dtypes=FP16),
    _case("depthwise large", (1, 4, 6, 9), (3, 13), dilation=(18, 1), padding=(18, 6), cross_compile=True),
    _case("banded", (2, 2, 6, 40), (5, 7), bias=True, contiguous=True, cross_compile=True),
    _case("banded narrow", (3, 2, 5, 7), (3, 13), padding=(0, 5), dtypes=FP16, cross_compile=True),
    _case("multiplier", (2, 3, 6, 5), 3, (2, 1), group=(1, 2), bias=True, cross_compile=True),
    _case("multiplier", (2, 2, 4, 6), 2, group=(1, 3), contiguous=True, dtypes=FP32),
    _case("4 a group", (2, 24, 5, 6), 3, group=(4, 4), bias=True, dtypes=FLOATS, cross_compile=True),
    _case("3 to 5 a group", (1, 9, 7, 6), (3, 2), 2, group=(3, 5), dtypes=FP16),
    _case("24 a group", (2, 48, 5, 4), 3, 2, group=(24, 24), bias=True, cross_compile=True),
    _case("8 a group", (2, 16, 4, 5), 3, group=(8, 8), contiguous=True, cross_compile=True),
    _case("56 a group", (1, 112, 3, 4), (1, 3), group=(56, 56), cross_compile=True),
    _case("72 to 130 a group", (1, 144, 3, 3), (2, 1), group=(72, 130), bias=True, cross_compile=True),
]
_CASES_3D = [
    _case("depthwise", (1, 3, 4, 3, 8), (3, 2, 5), (2, 1, 1), bias=True, contiguous=True, cross_compile=True),
    _case("depthwise", (1, 4, 3, 4, 5), (2, 3, 3), (1, 2, 2), dtypes=FP32),
    _case("grouped", (1, 16, 3, 4, 3), (2, 2, 1), (1, 2, 1), group=(8, 4), bias=True),
]
_FUSED = [
    fused(_case("depthwise", (2, 12, 7, 9), 3, bias=True, dtypes=FLOATS, cross_compile=True), "silu"),
    fused(_case("depthwise", (2, 3, 5, 8), 3, contiguous=True, dtypes=FP16), "relu6", narrow=True),
    fused(_case("depthwise strided", (2, 6, 6, 5), 5, 2, bias=True, dtypes=FP16), "hardswish", vectors=0),
    fused(_case("banded", (1, 2, 4, 20), (3, 9), bias=True, dtypes=FP16, cross_compile=True), "gelu"),
    fused(_case("multiplier", (2, 2, 11), 3, group=(1, 3), contiguous=True, dtypes=FP32), "", vectors=2),
    fused(_case("4 a group", (1, 24, 4, 5), 3, group=(4, 4), bias=True, cross_compile=True), "relu"),
    fused(_case("24 a group", (1, 48, 3, 4), 3, 2, group=(24, 24), dtypes=FP16), "leaky_relu", slope=0.2),
    fused(_case("frozen", (1, 8, 3, 4), 2, group=(4, 4), contiguous=True, dtypes=FP32), "relu", frozen="promoted"),
    fused(_case("volume", (1, 4, 3, 2, 4), (2, 1, 3), dtypes=FP16), "gelu_tanh", vectors=3),
]

_GROUPED = [
    _layer((128, 128, 56, 56), 3, width=4),
    _layer((128, 256, 28, 28), 3, width=8),
    _layer((128, 512, 14, 14), 3, width=16),
    _layer((128, 1024, 7, 7), 3, width=32),
    _layer((128, 256, 56, 56), 3, 2, width=8),
    _layer((128, 216, 28, 28), 3, width=24),
]
_DEPTHWISE = [
    _layer((128, 144, 56, 56), 3),
    _layer((128, 96, 112, 112), 3, 2),
    _layer((128, 672, 14, 14), 5),
    _layer((128, 96, 56, 56), 7),
    _layer((128, 384, 14, 14), 7),
    _layer((128, 144, 56, 56), 3, contiguous=True),
    _layer((128, 96, 56, 56), 7, contiguous=True),
]
_TIMM = [
    _layer((128, 560, 14, 14), 3, width=40, model="regnetx_040"),
    _layer((128, 160, 28, 28), 3, 2, width=16, model="regnetx_004"),
    _layer((128, 120, 56, 56), 3, 2, width=24, model="regnety_016"),
    _layer((128, 448, 28, 28), 3, width=56, model="regnety_080"),
    _layer((128, 384, 32, 32), 3, width=16, model="regnetz_c16"),
    _layer((128, 1024, 14, 14), 3, width=32, model="resnext101_32x8d"),
    _layer((128, 32, 56, 56), 3, width=4, model="res2next50"),
    _layer((128, 384, 14, 14), 3, width=64, bias=True, model="nfnet_l0"),
    _layer((128, 32, 112, 112), 3, model="efficientnet_b0"),
    _layer((128, 192, 80, 80), 5, 2, model="efficientnet_b4"),
    _layer((128, 960, 20, 20), 5, model="efficientnet_b4"),
    _layer((128, 960, 19, 19), 3, model="tf_efficientnetv2_s"),
    _layer((128, 120, 28, 28), 5, model="mobilenetv3_large_100"),
    _layer((128, 48, 56, 56), 9, 2, model="mixnet_m"),
    _layer((128, 256, 28, 28), 7, bias=True, model="convnext_base"),
    _layer((128, 640, 7, 7), 7, bias=True, model="convnextv2_nano"),
    _layer((128, 1024, 16, 16), 9, bias=True, model="convmixer_1024_20_ks9_p14"),
    _layer((128, 12, 56, 56), (1, 11), bias=True, model="inception_next_tiny"),
    _layer((128, 728, 19, 19), 3, model="xception41"),
    _layer((128, 48, 64, 64), 7, 2, multiplier=2, model="fastvit_t8"),
]

_suite = partial(Suite, traffic=product_traffic, flops=convolution_flops, compiles=False)
SUITES = [
    _suite(CONV1D, _CASES_1D, []),
    _suite(CONV2D, _CASES_2D, _GROUPED, table="grouped"),
    _suite(CONV2D, [], _DEPTHWISE, table="depthwise"),
    _suite(CONV2D, [], [_layer((32, 128, 56, 56), 31, contiguous=True)], table="large-kernels"),
    _suite(CONV3D, _CASES_3D, [_layer((2, 64, 64, 64, 64), 5, contiguous=True)], table="large-kernels"),
    _suite(CONV2D, [], _TIMM, table="timm-layers"),
    _suite(FUSED_CONV, _FUSED, []),
]
