"""The device functions that several families' kernels call. Importing this imports Triton.

`z` is an activation's input, and `g` the gradient at its output. *Moments* are a count, a mean and the squared
deviations.
"""

import triton
import triton.language as tl

from hotops.runtime.jit import revealed

LOG2_E = tl.constexpr(1.4426950408889634)
ROOT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
"""GELU's tanh form is `z * sigmoid(GELU_LINEAR * z + GELU_CUBIC * z^3)`."""


@triton.jit
def size_of(hidden: tl.tensor, MULTIPLE: tl.constexpr = 1) -> tl.tensor:
    """A `hidden` size in 32 bits. Rounding changes nothing, but tells the compiler how wide an access may be."""
    return revealed(hidden).to(tl.int32) // MULTIPLE * MULTIPLE


@triton.jit
def activated(z: tl.tensor, slope: float, S: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    if S.activation == "relu":
        z = tl.where(z <= 0, 0.0, z)
    elif S.activation == "relu6":
        z = _clamped(z)
    elif S.activation == "leaky_relu":
        z = tl.where(z > 0, z, z * slope)
    elif S.activation == "silu":
        z *= sigmoid(z, S.precise)
    elif S.activation == "gelu":
        z *= _normal_share(z)
    elif S.activation == "gelu_tanh":
        z *= sigmoid(z * (GELU_LINEAR + GELU_CUBIC * z * z), S.precise)
    elif S.activation == "hardswish":
        z *= _clamped(z + 3) * (1 / 6)
    return z


@triton.jit
def is_cut(z: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """For the ReLUs, whose derivative is 1 wherever they are not cut."""
    if S.activation == "leaky_relu":
        return ~(z > 0)
    elif S.activation == "relu6":
        return (z <= 0) | (z >= 6)
    else:
        return z <= 0


@triton.jit
def through_cut(g: tl.tensor, cut: tl.tensor, slope: float, S: tl.constexpr) -> tl.tensor:
    return tl.where(cut, g * slope if S.activation == "leaky_relu" else 0.0, g)


@triton.jit
def through(g: tl.tensor, z: tl.tensor, slope: float, S: tl.constexpr) -> tl.tensor:
    """The gradient at `z`."""
    if S.activation == "silu":
        g *= _gated_slope(z, z, S)
    elif S.activation == "gelu":
        g *= _normal_share(z) + z * NORMAL_PEAK * tl.exp(-0.5 * z * z)
    elif S.activation == "gelu_tanh":
        g *= _gated_slope(z * (GELU_LINEAR + GELU_CUBIC * z * z), z * (GELU_LINEAR + 3 * GELU_CUBIC * z * z), S)
    elif S.activation == "hardswish":
        g = tl.where(z <= -3, 0.0, tl.where(z < 3, g * (z * (1 / 3) + 0.5), g))
    elif S.activation != "":
        g = through_cut(g, is_cut(z, S), slope, S)
    return g


@triton.jit
def _clamped(z: tl.tensor) -> tl.tensor:
    return tl.where(z <= 0, 0.0, tl.where(z >= 6, 6.0, z))


@triton.jit
def sigmoid(z: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    total = 1 + tl.exp2(z * -LOG2_E)
    if PRECISE:
        return 1 / total
    else:  # two instructions, where a division is seven
        return tl.rsqrt(total) * tl.rsqrt(total)


@triton.jit
def _gated_slope(u: tl.tensor, growth: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The derivative of `z * sigmoid(u)`, where `growth` is `z * du / dz`."""
    gate = sigmoid(u, S.precise)
    return gate * (1 + growth * (sigmoid(-u, S.precise) if S.precise else 1 - gate))


@triton.jit
def _normal_share(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * ROOT_HALF)


@triton.jit
def pool_moments(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Chan's update. Either may be of nothing."""
    count, gap = a[0] + b[0], b[1] - a[1]
    step = gap * (b[0] / tl.maximum(count, 1.0))
    return count, a[1] + step, a[2] + b[2] + gap * (step * a[0])


@triton.jit
def merge_moments(total: tl.tensor, count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Pools the moments of a group in each row. An empty group must hold zeros."""
    estimate = tl.sum(count * mean, 0, keep_dims=True) / total
    gap = mean - estimate
    # Summing the small gaps recovers what rounding took from the estimate.
    correction = tl.sum(count * gap, 0, keep_dims=True) / total
    squares = tl.sum(squares + count * gap * gap, 0, keep_dims=True) - total * correction * correction
    return total, estimate + correction, tl.where(squares < 0, 0.0, squares)
