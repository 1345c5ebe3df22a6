"""Regions that networks have, and awkward ones, as conformance cases and benchmark workloads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import BF16, FP16, FP32, Case, Maker, Suite
from hotops.ops.pointwise import POINTWISE
from hotops.ops.pointwise.program import Args
from hotops.tuner.arguments import Arguments, differentiable


def excitation(make: Maker, n: int, c: int, *sizes: int, contiguous: bool = False) -> Args:
    inputs = make.images(n, c, *sizes, contiguous=contiguous), make.images(n, c, *[1] * len(sizes))
    return Args(inputs, "t0 = sigmoid(x1); t1 = mul(x0, t0); return t1")


def squeeze(make: Maker, *shape: int, contiguous: bool = False) -> Args:
    return Args([make.images(*shape, contiguous=contiguous)], "t0 = pool(x0); return t0, x0")


def layer_scale(make: Maker, n: int, c: int, *sizes: int) -> Args:
    """With the linear layer's bias before it, drop path and the residual after it, and the next convolution's cast."""
    bias, scale = make.normal(c, dtype=torch.float32), make.normal(c, 1, 1, dtype=torch.float32)
    x, residual, mask = make.images(n, c, *sizes), make.images(n, c, *sizes).float(), make.images(n, 1, 1, 1).float()
    steps = "t0 = bias(x0, x1, 1); t1 = mul(x2, t0); t2 = mul(t1, x3); t3 = add_(t2, x4); t4 = bfloat16(t3)"
    return Args([x, bias, scale, mask, residual], f"{steps}; return t3, t4", volatile=("x1", "x2"))


def response(make: Maker, n: int, c: int, *sizes: int) -> Args:
    """The first half of a global response norm."""
    x, steps = make.images(n, c, *sizes).movedim(1, -1), "t0 = bias(x0, x1, 3); t1 = gelu(t0)"
    return Args([x, make.normal(c)], f"{steps}; t2 = norm(t1, (1, 2), True); return t1, t2", volatile=("x1",))


def recalibration(make: Maker, n: int, c: int, *sizes: int) -> Args:
    """The second half."""
    x = make.images(n, c, *sizes).movedim(1, -1)
    norms, means = (make.normal(len(x), 1, 1, width, dtype=torch.float32).abs() + 1 for width in (c, 1))
    vectors = [make.normal(1, 1, 1, c, dtype=torch.float32) for _ in range(2)]
    steps = "t0 = add(x2, k0); t1 = div(x1, t0); t2 = mul(x0, t1); t3 = addcmul(x3, x4, t2); t4 = add(x0, t3)"
    return Args([x, norms, means, *vectors], f"{steps}; t5 = bfloat16(t4); return t5", (1e-6,))


def residual(make: Maker, *shape: int, contiguous: bool = False) -> Args:
    x, other = (make.images(*shape, contiguous=contiguous) for _ in range(2))
    steps = "t0 = bias(x0, x1, 1); t1 = mul(k0, t0); t2 = add(x2, t1); t3 = leaky_relu(t2, k1)"
    return Args([x, make.normal(shape[1]), other], f"{steps}; return t2, t2, t3", (0.2, 0.1))


def activation(make: Maker, *shape: int, name: str) -> Args:
    return Args([make.images(*shape), make.normal(shape[1])], f"t0 = bias(x0, x1, 1); t1 = {name}(t0); return t1")


def snake(make: Maker, n: int, c: int, length: int) -> Args:
    """A vocoder's activation, with the convolution's bias before it."""
    vectors = make.normal(c), make.normal(1, c, 1), make.normal(1, c, 1)
    steps = "t0 = bias(x0, x1, 1); t1 = mul(x2, t0); t2 = sin(t1); t3 = square(t2); t4 = mul(x3, t3); t5 = add(t0, t4)"
    return Args([make.images(n, c, length), *vectors], f"{steps}; return t5")


def learnt_slope(make: Maker, *shape: int, slopes: int) -> Args:
    return Args([make.images(*shape), make.normal(slopes)], "t0 = prelu(x0, x1, 1); return t0")


def exponential(make: Maker, *shape: int) -> Args:
    return Args([make.images(*shape) for _ in range(2)], "t0 = add(x0, x1); t1 = elu(t0, k0); return t1", (1.0,))


def piece(make: Maker, n: int, c: int, *sizes: int) -> Args:
    """Half of the channels, for a convolution and two other users."""
    return Args([make.images(n, 2 * c, *sizes)[:, c:]], "t0 = clone(x0); return t0, x0, x0")


def transposed(make: Maker, *shape: int) -> Args:
    inputs = make.images(*shape), make.images(*shape, contiguous=True), make.images(shape[0], 1, *shape[2:])
    return Args(inputs, "t0 = sub(x0, x1); t1 = tanh(t0); t2 = hardswish(x2); t3 = mul(t1, t2); return t3")


def loss(make: Maker, *shape: int) -> Args:
    steps = "t0 = add(x0, x1); t1 = silu(t0); t2 = square(t1); t3 = mean(t2, (0, 1, 2), False)"
    return Args([make.images(*shape, contiguous=True) for _ in range(2)], f"{steps}; return t3")


def _case(
    name: str, dtypes: Sequence[torch.dtype], region: Callable[..., Args], *shape: int, cross_compile: bool = False,
    fixed: Sequence[int] = (), **options: Any,
) -> Case:  # fmt: skip
    """All but the `fixed` inputs take a gradient."""

    def build(make: Maker) -> Arguments:
        args = region(make, *shape, **options)
        return args._replace(inputs=[x.detach().requires_grad_(i not in fixed) for i, x in enumerate(args.inputs)])

    return Case(name, build, dtypes, cross_compile)


_gelu, _silu = (partial(activation, name=name) for name in ("gelu", "silu"))
_CASES = [
    _case("scaled residual", FLOATS, residual, 2, 24, 5, 15, cross_compile=True),
    _case("excitation", FP16, excitation, 2, 72, 3, 4, 3),
    _case("folded excitation", BF16, excitation, 2, 3, 16, 17, cross_compile=True),
    _case("folded response", FP32, response, 2, 6, 12, 12),
    _case("contiguous excitation", FP32, excitation, 2, 5, 9, 9, contiguous=True),
    _case("squeeze", BF16, squeeze, 1, 8, 12, 12),
    _case("layer scale", BF16, layer_scale, 2, 16, 3, 5, fixed=[3]),
    _case("response", BF16, response, 2, 8, 9, 9, cross_compile=True),
    _case("recalibration", BF16, recalibration, 2, 16, 4, 3),
    _case("snake", FLOATS, snake, 2, 16, 21),
    _case("a slope for each channel", BF16, learnt_slope, 2, 16, 3, 5, slopes=16),
    _case("one slope", FP32, learnt_slope, 2, 4, 3, 2, 5, slopes=1),
    _case("sum and ELU", FP32, exponential, 2, 8, 19),
    _case("piece", FP16, piece, 2, 8, 3, 5),
    _case("transposed", FP32, transposed, 2, 6, 5, 7),
    _case("loss", FP32, loss, 3, 5, 8),
    _case("inference", BF16, _silu, 1, 3, 6, 7, fixed=[0, 1]),
]
_WORKLOADS = [
    _case("excitation", BF16, excitation, 128, 144, 56, 56),
    _case("squeeze", BF16, squeeze, 128, 672, 14, 14),
    _case("layer scale, drop path and residual", BF16, layer_scale, 128, 192, 28, 28, fixed=[3]),
    _case("bias, GELU and norm", BF16, response, 64, 1536, 14, 14),
    _case("global response", BF16, recalibration, 64, 1536, 14, 14),
    _case("scaled residual", BF16, residual, 16, 64, 128, 128),
    _case("bias and GELU", BF16, _gelu, 64, 768, 28, 28),
    _case("bias and snake", BF16, snake, 16, 96, 16384),
    _case("PReLU", BF16, learnt_slope, 4, 16, 96, 96, 96, slopes=1),
]


def _traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    """Backward's is without what it saved, which depends on the candidate."""
    inputs, outputs = args[0], POINTWISE.reference(*POINTWISE.made_realistic(args))
    results = {id(each): each.nbytes for each in (*inputs, *outputs)}
    return sum(results.values()), sum(each.nbytes for each in differentiable([inputs, outputs]).values())


SUITES = [Suite(POINTWISE, _CASES, _WORKLOADS, _traffic, table="pointwise")]
