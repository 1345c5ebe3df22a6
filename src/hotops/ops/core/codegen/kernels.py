"""What generated kernels call, and the kernel that finishes their sums. Importing this imports Triton."""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from hotops.ops.core.kernels import LOG2_E, sigmoid  # noqa: F401  generated kernels call it
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, digits, kernel, quotient


@functools.cache
def compiled(name: str, source: str) -> Any:
    """The kernel that the source defines. Triton reads a function's text back, as a traceback would."""
    path = f"<hotops {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    scope = dict(globals())
    exec(compile(source, path, "exec"), scope)
    return scope[name]


@kernel
def combine_parts(
    partials: Pointer, out: Pointer, parts: int, size: int, earlier: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROOT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the rows of a [parts, size] array. It runs beside the `earlier` launches that serve the same kernel."""
    column = indices(tl.program_id(0), COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if earlier == 0:
        await_previous_kernel(OVERLAP)
    admit_next_kernel(OVERLAP)
    for block in range(tl.cdiv(parts, ROWS)):
        row = indices(block, ROWS)[:, None]
        sums += tl.load(partials + row * size + column, (row < parts) & (column < size), other=0)
    total = tl.sum(sums, 0, keep_dims=True)
    tl.store(out + column, sqrt(total) if ROOT else total, column < size)
    await_previous_kernel(OVERLAP)  # so that they end in order


@triton.jit
def own_place(splits: int, strips: int) -> tl.tuple:
    """A program's sample, split and strip. The end of the tensors comes first, as it is still in L2."""
    sample, split, strip = digits(tl.num_programs(0) - 1 - tl.program_id(0), (splits, strips))
    return sample.to(tl.int64), split, strip


@triton.jit
def indices(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def unfolded(column: tl.tensor, channels: int) -> tl.tuple:
    """Which of a fold's rows a column is from, and its place there."""
    turn = quotient(column.to(tl.int32), channels)
    return turn.to(tl.int64), column - turn * channels


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@triton.jit
def clamp(a: tl.tensor, low: float, high: float) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(a < low, low, tl.where(a > high, high, a))


@triton.jit
def sign(a: tl.tensor) -> tl.tensor:
    return tl.where(a > 0, 1.0, tl.where(a < 0, -1.0, 0.0))


@triton.jit
def nonzero(a: tl.tensor) -> tl.tensor:
    """A divisor that gives 0 in place of infinity."""
    return tl.where(a == 0, float("inf"), a)


@triton.jit
def sqrt(a: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(a)


@triton.jit
def exp(a: tl.tensor) -> tl.tensor:
    return tl.exp2(a * LOG2_E)


@triton.jit
def expm1(a: tl.tensor) -> tl.tensor:
    """Near 0, where subtracting 1 cancels, it is the Taylor series."""
    series = a * (1 + a * (1 / 2 + a * (1 / 6 + a * (1 / 24 + a * (1 / 120 + a * (1 / 720 + a * (1 / 5040)))))))
    return tl.where(tl.abs(a) < 0.35, series, exp(a) - 1)


@triton.jit
def tanh(a: tl.tensor) -> tl.tensor:
    """Near 0, where the exponential's form cancels, it is a Padé approximant."""
    square, is_small = a * a, tl.abs(a) < 0.6
    above = tl.where(is_small, a * (945 + square * (105 + square)), -2.0)
    below = tl.where(is_small, 945 + square * (420 + 15 * square), 1 + tl.exp2(tl.abs(a) * (2 * LOG2_E)))
    ratio = above / below
    return tl.where(is_small, ratio, tl.where(a < 0, -1 - ratio, 1 + ratio))


@triton.jit
def normal_share(a: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The normal distribution. With `erf`, a 16-bit GELU would wait for arithmetic and not for memory."""
    if PRECISE:
        return 0.5 + 0.5 * tl.erf(a * 0.7071067811865476)
    else:  # a minimax fit of the tail's logarithm, within 3.3e-6
        t = tl.abs(a)
        high = -0.051128339 + t * (0.0066055484 + t * -0.00038289536)
        tail = tl.exp2(-1 + t * (-1.1509191 + t * (-0.46018826 + t * high)))
        return tl.where(a < 0, tail, 1 - tail)


@triton.jit
def normal_density(a: tl.tensor) -> tl.tensor:
    return 0.3989422804014327 * tl.exp2(a * a * (-0.5 * LOG2_E))
