"""The arithmetic of each kind of pooling. `WHOLE` is Lp's power where that is a small whole number, and otherwise 0."""

import triton
import triton.language as tl


@triton.jit
def beats(value: tl.tensor, best: tl.tensor) -> tl.tensor:
    """The first of equals wins, but the last NaN."""
    return (value > best) | (value != value)


@triton.jit
def covered(start: tl.tensor, taps: int, size: int, margin: int) -> tl.tensor:
    """How many of a window's taps a mean counts along one axis. At least one, for windows that do not exist."""
    return tl.maximum(tl.minimum(start + taps, size + margin) - tl.maximum(start, -margin), 1)


@triton.jit
def divided(value: tl.tensor, divisor: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounded correctly where `DTYPE` would show the difference, so that the mean of equal values is that value."""
    if tl.float32 == DTYPE:
        return tl.div_rn(value, divisor)
    else:
        return value * (1 / divisor)


@triton.jit
def raised(x: tl.tensor, power: float, WHOLE: tl.constexpr) -> tl.tensor:
    if WHOLE:
        result = x
        for _ in tl.static_range(1, WHOLE):
            result *= x
    else:
        below_zero = tl.where(tl.floor(power) != power, float("nan"), tl.where(tl.floor(power / 2) * 2 == power, 1, -1))
        result = tl.exp2(power * tl.log2(tl.abs(x))) * tl.where(x < 0, below_zero, 1.0)
    return result


@triton.jit
def norm_and_slope(total: tl.tensor, divisor: tl.tensor, power: float, WHOLE: tl.constexpr) -> tl.tuple:
    """The root of a sum of powers, and `power` times its derivative, which PyTorch takes to be 0 at 0."""
    scaled = tl.div_rn(total, divisor)
    if WHOLE == 1:
        norm = scaled
    elif WHOLE == 2:
        norm = tl.sqrt_rn(scaled)
    else:
        norm = raised(scaled, tl.div_rn(1.0, power), 0)
    return norm, tl.where(total == 0, 0.0, 1 / divisor if WHOLE == 1 else norm / total)


@triton.jit
def through_power(grad: tl.tensor, x: tl.tensor, power: float, WHOLE: tl.constexpr) -> tl.tensor:
    """The last step of Lp's backward. Its factor `power` is in the slope."""
    if WHOLE != 1:
        grad *= raised(x.to(tl.float32), power - 1, WHOLE - 1 if WHOLE else 0)
    return grad
