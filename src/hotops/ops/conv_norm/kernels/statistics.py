"""From X to the table and the running statistics.

`moments` is K + 2 rows of K. With d for X less its *pivot*, they are the sums of d'd, the sums of d, and the pivot.
"""

import triton
import triton.language as tl

from hotops.ops.conv_norm.kernels import sums, tiles
from hotops.ops.norm.kernels import channels
from hotops.ops.norm.kernels import moments as norm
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
LARGEST = tl.constexpr(3.4e38)


@triton.jit
def _pivot(x: Pointer, k: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Zero, or a value of the input's dtype close to a far mean. Either is subtracted without rounding, as a rule."""
    row = ((tiles.down(1, SAMPLE).to(tl.int64) * SCATTER) % tiles.extent_of(sizes)[0]).to(tl.int32)
    sample = tiles.load_input(x, row, k, sizes, S).to(tl.float32)
    mean = tl.sum(sample, 0, keep_dims=True) / SAMPLE
    variance = tl.sum((sample - mean) * (sample - mean), 0, keep_dims=True) / SAMPLE
    return tl.where(mean * mean > FAR * FAR * variance, mean.to(x.dtype.element_ty).to(tl.float32), 0.0)


@triton.jit
def _less_pivot(
    x: Pointer, row: tl.tensor, k: tl.tensor, pivot: tl.tensor, sizes: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    pointers, inside = tiles.of_input(x, row, k, sizes, S)
    return tl.where(inside, tl.load(pointers, inside, other=0).to(tl.float32) - pivot, 0.0)


@kernel
def partial_covariances(x: Pointer, partials: Pointer, sizes: tl.tuple, S: tl.constexpr) -> None:
    M, _, K = tiles.extent_of(sizes)
    blocks, split = tl.cdiv(K, S.depth), tl.program_id(1)
    first_j, k = tl.program_id(0) // blocks * S.depth, tiles.across(tl.program_id(0) % blocks * S.depth, S.depth)
    pivot = _pivot(x, k, sizes, S)
    if not S.is_one_block:
        other_pivot = _pivot(x, tiles.across(first_j, S.depth), sizes, S)

    products, totals = tl.zeros((S.depth, S.depth), tl.float32), tl.zeros((S.rows, S.depth), tl.float32)
    for first in tl.range(split * S.rows, M, tl.num_programs(1) * S.rows, num_stages=S.stages):
        row = tiles.down(first, S.rows)
        d = _less_pivot(x, row, k, pivot, sizes, S)
        other = d if S.is_one_block else _less_pivot(x, row, tiles.across(first_j, S.depth), other_pivot, sizes, S)
        products = tiles.long_product(other.to(x.dtype.element_ty), d.to(x.dtype.element_ty), products, S)
        totals += d

    partials += split * (K + 2) * K
    tiles.store(partials, products, tiles.down(first_j, S.depth), k, K, K)
    if first_j == 0:
        channels.store(partials + K * K, (tl.sum(totals, 0, keep_dims=True), tl.where(split == 0, pivot, 0.0)), k, K)


@triton.jit
def offset_of(moments: Pointer, k: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """The mean, measured from the pivot."""
    M, _, K = tiles.extent_of(sizes)
    return channels.load(moments + K * K, k, K) / M


@triton.jit
def mean_of(moments: Pointer, k: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    K = tiles.extent_of(sizes)[2]
    return channels.load(moments + (K + 1) * K, k, K) + offset_of(moments, k, sizes)


@kernel
def project_covariances(
    w: Pointer, moments: Pointer, covariances: Pointer, shares: Pointer, sizes: tl.tuple, S: tl.constexpr
) -> None:
    """`covariances` is W cov(X), which backward needs. `shares` gets these inputs' share of each `_estimate`."""
    M, N, K = tiles.extent_of(sizes)
    n, k = tiles.down(tl.program_id(0) * S.columns, S.columns), tiles.across(tl.program_id(1) * S.depth, S.depth)
    offset, total = offset_of(moments, k, sizes), tl.zeros((S.columns, S.depth), tl.float32)
    for first in tl.range(0, K, S.depth, num_stages=S.stages):
        j = tiles.down(first, S.depth)
        covariance = tiles.load(moments, j, k, K, K) / M - offset_of(moments, j, sizes) * offset
        weights = tiles.load(w, n, tiles.across(first, S.depth), N, K).to(tl.float32)
        total = tl.dot(weights, covariance, total, input_precision=S.precision)
    tiles.store(covariances, total, n, k, N, K)

    weights = tiles.load(w, n, k, N, K).to(tl.float32)
    spread = tl.load(moments + k * (K + 1), k < K, other=0) / M - (1 - OFFSET_WEIGHT) * offset * offset
    terms = weights * mean_of(moments, k, sizes), weights * total, weights * weights * spread, weights * weights
    for i in tl.static_range(4):
        tl.store(
            shares + (i * tl.num_programs(1) + tl.program_id(1)) * N + n, tl.sum(terms[i], 1, keep_dims=True), n < N
        )


@triton.jit
def _estimate(shares: Pointer, n: tl.tensor, eps: float, sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """A group's means, variances and squared lengths of weights, and whether it is doubtful."""
    _, N, K = tiles.extent_of(sizes)
    kind = tl.cdiv(K, S.share_depth) * N
    mean, variance = sums.of_shares(shares, n, N, K, S), sums.of_shares(shares + kind, n, N, K, S)
    terms, squares = sums.of_shares(shares + 2 * kind, n, N, K, S), sums.of_shares(shares + 3 * kind, n, N, K, S)
    is_sound = (variance + eps >= CANCELLATION * terms) & (variance + terms < LARGEST)  # and so not NaN
    return tl.where(tl.abs(mean) < LARGEST, mean, 0.0), variance, squares, tl.min(is_sound.to(tl.int32)) == 0


@kernel
def recheck_statistics(
    x: Pointer, w: Pointer, shares: Pointer, rechecks: Pointer, eps: float, sizes: tl.tuple, S: tl.constexpr
) -> None:
    n = tiles.across(tl.program_id(0) * S.columns, S.columns)
    mean, _, _, is_doubtful = _estimate(shares, n, eps, sizes, S)
    if is_doubtful:
        sums.recheck(x, w, None, rechecks, mean, n, sizes, S)


@kernel
def finish_statistics(
    shares: Pointer, rechecks: Pointer,
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, batches: Pointer, table: Pointer,
    momentum: float, eps: float, unbiasing: float, splits: int, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    N, n = tiles.extent_of(sizes)[1], tiles.across(tl.program_id(0) * S.columns, S.columns)
    state = norm.load_state(weight, bias, running_mean, running_var, n, N)
    mean, variance, squares, is_doubtful = _estimate(shares, n, eps, sizes, S)
    if is_doubtful:
        offset, moment = sums.rechecked(rechecks, n, splits, sizes)
        mean, variance = mean + offset, moment - offset * offset
    entries = norm.table_rows(state, mean, tl.where(variance < 0, 0.0, variance), eps)
    channels.store(table, entries + (squares, tl.zeros_like(mean) + is_doubtful.to(tl.float32)), n, N)
    norm.track(running_mean, running_var, batches, state, entries, momentum, unbiasing, n, N, S)
