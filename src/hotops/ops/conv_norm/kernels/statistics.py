"""From X to the statistics and the running statistics.

`moments` is K + 2 rows of K. With d for X less its *pivot*, they are the sums of d'd, the sums of d, and the pivot.
"""

import triton
import triton.language as tl

from hotops.ops.conv_norm.kernels import tiles
from hotops.ops.norm.kernels import channels
from hotops.runtime.jit import Pointer, kernel

SAMPLE = tl.constexpr(32)
SCATTER = tl.constexpr(2654435761)
"""A prime, so that the sampled rows are not the same pixel of each image."""
FAR = tl.constexpr(4.0)
"""Deviations between zero and a mean, from which it is subtracted first."""
CANCELLATION = tl.constexpr(1 / 64)
"""The least share of its terms' size that a variance may have. Backward's rounding grows with the inverse root."""
OFFSET_WEIGHT = tl.constexpr(1 / 8)
"""What is left of a mean harms only the sums in float32, and not backward's 16-bit matrices."""
PIVOT_WEIGHT = tl.constexpr(4.0)
"""Subtracting a pivot rounds the rare values that are far from it."""
RANGE_WEIGHT = tl.constexpr(2.0**-16)
"""Where inputs differ in scale by thousands, and weights make up for it, backward's matrices outrun float16."""
LARGEST = tl.constexpr(3.4e38)

MEAN, VARIANCE, SQUARES, TERMS, SPREADS, ESTIMATES = map(tl.constexpr, range(6))
"""Of a channel: its mean and variance; the sums of its squared weights, of those times their inputs' spreads, and of
the spreads alone."""


@triton.jit
def _pivot(x: Pointer, k: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Zero, or a value of the input's dtype close to a far mean. Either is subtracted without rounding, as a rule."""
    row = ((tiles.down(1, SAMPLE).to(tl.int64) * SCATTER) % tiles.extent_of(sizes)[0]).to(tl.int32)
    sample = tiles.load_input(x, row, k, sizes, S).to(tl.float32)
    mean = tl.sum(sample, 0, keep_dims=True) / SAMPLE
    variance = tl.sum((sample - mean) * (sample - mean), 0, keep_dims=True) / SAMPLE
    return tl.where(mean * mean > variance * FAR * FAR, mean.to(x.dtype.element_ty).to(tl.float32), 0.0)


@triton.jit
def less_pivot(
    x: Pointer, row: tl.tensor, k: tl.tensor, pivot: tl.tensor, sizes: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """With None for a pivot, the values can go straight from memory to the matrix units."""
    pointers, inside = tiles.of_input(x, row, k, sizes, S)
    values = tl.load(pointers, inside, other=0)
    if pivot is not None:
        values = tl.where(inside, values.to(tl.float32) - pivot, 0.0).to(x.dtype.element_ty)
    return values


@kernel
def partial_covariances(x: Pointer, partials: Pointer, sizes: tl.tuple, S: tl.constexpr) -> None:
    K = tiles.extent_of(sizes)[2]
    blocks, split = tl.cdiv(K, S.depth), tl.program_id(1)
    first_j, k = tl.program_id(0) // blocks * S.depth, tiles.across(tl.program_id(0) % blocks * S.depth, S.depth)
    j, pivot = tiles.across(first_j, S.depth), _pivot(x, k, sizes, S)
    other_pivot = pivot if S.is_one_block else _pivot(x, j, sizes, S)
    if tl.max(((pivot != 0) | (other_pivot != 0)).to(tl.int32)) == 0:
        products, totals = _sum_moments(x, j, k, None, None, sizes, S)
    else:
        products, totals = _sum_moments(x, j, k, other_pivot, pivot, sizes, S)

    partials += split * (K + 2) * K
    tiles.store(partials, products, tiles.down(first_j, S.depth), k, K, K)
    if first_j == 0:
        channels.store(partials + K * K, (totals, tl.where(split == 0, pivot, 0.0)), k, K)


@triton.jit
def _sum_moments(
    x: Pointer, j: tl.tensor, k: tl.tensor, other_pivot: tl.tensor, pivot: tl.tensor, sizes: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    M = tiles.extent_of(sizes)[0]
    products, totals = tl.zeros((S.depth, S.depth), tl.float32), tl.zeros((S.rows, S.depth), tl.float32)
    for first in tl.range(tl.program_id(1) * S.rows, M, tl.num_programs(1) * S.rows, num_stages=S.stages):
        row = tiles.down(first, S.rows)
        d = less_pivot(x, row, k, pivot, sizes, S)
        other = d if S.is_one_block else less_pivot(x, row, j, other_pivot, sizes, S)
        products = tiles.long_product(other, d, products, S)
        totals += d.to(tl.float32)
    return products, tl.sum(totals, 0, keep_dims=True)


@triton.jit
def offset_of(moments: Pointer, k: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """The mean, measured from the pivot."""
    M, _, K = tiles.extent_of(sizes)
    return channels.load(moments + K * K, k, K) / M


@triton.jit
def pivot_of(moments: Pointer, k: tl.tensor, K: int) -> tl.tensor:
    return channels.load(moments + (K + 1) * K, k, K)


@kernel
def project_covariances(
    w: Pointer, moments: Pointer, covariances: Pointer, shares: Pointer, sizes: tl.tuple, S: tl.constexpr
) -> None:
    """`covariances` is W cov(X), which backward needs. `shares` gets these inputs' share of the estimates."""
    M, N, K = tiles.extent_of(sizes)
    n, k = tiles.down(tl.program_id(0) * S.columns, S.columns), tiles.across(tl.program_id(1) * S.depth, S.depth)
    offset, total = offset_of(moments, k, sizes), tl.zeros((S.columns, S.depth), tl.float32)
    for first in tl.range(0, K, S.depth, num_stages=S.stages):
        j = tiles.down(first, S.depth)
        covariance = tiles.load(moments, j, k, K, K) / M - offset_of(moments, j, sizes) * offset
        weights = tiles.load(w, n, tiles.across(first, S.depth), N, K).to(tl.float32)
        total = tl.dot(weights, covariance, total, input_precision=S.precision)
    tiles.store(covariances, total, n, k, N, K)

    weights, pivot = tiles.load(w, n, k, N, K).to(tl.float32), pivot_of(moments, k, K)
    spread = tl.load(moments + k * (K + 1), k < K, other=0) / M - offset * offset * (1 - OFFSET_WEIGHT)
    spread, squares = tl.where(pivot == 0, spread, spread * PIVOT_WEIGHT), weights * weights
    means = weights.to(tl.float64) * (pivot.to(tl.float64) + offset)  # far ones may cancel
    terms = means, weights * total, squares, squares * spread, spread.broadcast_to(squares.shape)
    for i in tl.static_range(ESTIMATES):
        tl.store(shares + (i * tl.num_programs(1) + tl.program_id(1)) * N + n, tl.sum(terms[i], 1)[:, None], n < N)


@triton.jit
def _estimate(shares: Pointer, which: tl.constexpr, n: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """One that overflowed is zero, as a place to measure from."""
    _, N, K = tiles.extent_of(sizes)
    total = tiles.of_shares(shares + which * tl.cdiv(K, S.share_depth) * N, n, N, K, S)
    return tl.where(tl.abs(total) < LARGEST, total, 0.0) if which == MEAN else total


@kernel
def recheck_statistics(
    x: Pointer, w: Pointer, shares: Pointer, rechecks: Pointer, stats: Pointer,
    eps: float, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """Decides which groups are ill-conditioned."""
    N, n = tiles.extent_of(sizes)[1], tiles.across(tl.program_id(0) * S.columns, S.columns)
    variance, squares = _estimate(shares, VARIANCE, n, sizes, S), _estimate(shares, SQUARES, n, sizes, S)
    terms = _estimate(shares, TERMS, n, sizes, S) + squares * _estimate(shares, SPREADS, n, sizes, S) * RANGE_WEIGHT
    is_sound = (variance + eps >= terms * CANCELLATION) & (variance + terms < LARGEST)  # and so not NaN
    flag = 1 - tl.min(is_sound.to(tl.float32))
    if tl.program_id(1) == 0:
        channels.store(stats + N * tiles.SQUARES_ROW, (squares, flag.broadcast_to(n.shape)), n, N)
    if flag != 0:
        tiles.recheck(x, w, None, rechecks, _estimate(shares, MEAN, n, sizes, S), n, sizes, S)


@kernel
def finish_statistics(
    shares: Pointer, rechecks: Pointer,
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, batches: Pointer, stats: Pointer,
    momentum: float, eps: float, unbiasing: float, recheck_splits: int, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    N, n = tiles.extent_of(sizes)[1], tiles.across(tl.program_id(0) * S.columns, S.columns)
    state = channels.load_state(weight, bias, running_mean, running_var, n, N)
    mean, variance = _estimate(shares, MEAN, n, sizes, S), _estimate(shares, VARIANCE, n, sizes, S)
    if tiles.is_ill_conditioned(stats, tl.program_id(0) * S.columns, N):
        offset, moment = tiles.rechecked(rechecks, n, recheck_splits, sizes)
        mean, variance = mean + offset, moment - offset * offset
    entries = channels.stats_rows(state, mean, tl.where(variance < 0, 0.0, variance), eps)
    channels.store(stats, entries, n, N)
    channels.track(running_mean, running_var, batches, state, entries, momentum, unbiasing, n, N, S)
