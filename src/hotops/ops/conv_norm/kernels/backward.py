"""The gradients, from G'X.

The gradient of Z is `scale * (g - mean(g) - slope * (z - mean))`, as for any batch norm. Its product with W, and its
transpose's with X, multiply out into terms that need no Z:

    A = diag(scale) W        B = -W' diag(slope) A        c = -mean(G) A - mean(X) B

These terms cancel, and a matrix's rounding is the same in every row, so it would add up in the layers before. Hence B
and c are made from A as it was rounded, and B is kept as two matrices: itself rounded, and what that leaves.

`products` is G'(X - pivot), and then the sums of G. `fit` is three rows of channels: scale, slope and mean(g).
"""

import triton
import triton.language as tl

from hotops.ops.conv_norm.kernels import tiles
from hotops.ops.conv_norm.kernels.statistics import LARGEST, less_pivot, offset_of, pivot_of
from hotops.ops.core.kernels import through_cut
from hotops.ops.norm.kernels import channels
from hotops.ops.norm.kernels.tiles import last_tile_first
from hotops.runtime.jit import Pointer, kernel

CEILING = tl.constexpr(2.0**14)
"""A and B are each stored in a unit that puts them just below this, as float16 has little range."""
TINY = tl.constexpr(1e-25)
WIDE = tl.constexpr(1024)
SHALLOW = tl.constexpr(16)
"""A depth at which the rare loop takes no registers from the usual ones."""
UNITS = tl.constexpr(8)
"""Room for `_units`, which keeps what follows aligned."""


@triton.jit
def _block_of_weights(K: int, S: tl.constexpr) -> tl.tuple:
    """This program's block of channels and first input. Those that read the same tile of G are neighbours."""
    blocks = tl.cdiv(K, S.depth)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * S.depth


@kernel
def partial_gradient_products(
    x: Pointer, moments: Pointer, grad: Pointer, other_grad: Pointer, bits: Pointer, g: Pointer, partials: Pointer,
    leak: float, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores G, unless that is `grad` itself."""
    _, N, K = tiles.extent_of(sizes)
    block, first_k = _block_of_weights(K, S)
    n, k = tiles.across(block * S.columns, S.columns), tiles.across(first_k, S.depth)
    pivot = pivot_of(moments, k, K)
    if S.depth <= 64:  # it gains nothing by a second loop
        products, totals = _sum_products(x, pivot, grad, other_grad, bits, g, leak, S.stages, sizes, S)
    elif tl.max((pivot != 0).to(tl.int32)) == 0:
        products, totals = _sum_products(x, None, grad, other_grad, bits, g, leak, S.stages, sizes, S)
    else:  # with more stages, this rare loop would spill
        products, totals = _sum_products(x, pivot, grad, other_grad, bits, g, leak, 2, sizes, S)

    partials += tl.program_id(1) * (K + 1) * N
    tiles.store(partials, products, tiles.down(block * S.columns, S.columns), k, N, K)
    if first_k == 0:
        tl.store(partials + K * N + n, totals, n < N)


@triton.jit
def _sum_products(
    x: Pointer, pivot: tl.tensor, grad: Pointer, other_grad: Pointer, bits: Pointer, g: Pointer,
    leak: float, STAGES: tl.constexpr, sizes: tl.tuple, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    M, N, K = tiles.extent_of(sizes)
    block, first_k = _block_of_weights(K, S)
    n, k = tiles.across(block * S.columns, S.columns), tiles.across(first_k, S.depth)
    products, totals = tl.zeros((S.columns, S.depth), tl.float32), tl.zeros((S.rows, S.columns), tl.float32)
    for first in tl.range(tl.program_id(1) * S.rows, M, tl.num_programs(1) * S.rows, num_stages=STAGES):
        row = tiles.down(first, S.rows)
        values = tiles.load(grad, row, n, M, N).to(tl.float32)
        if other_grad is not None:
            values += tiles.load(other_grad, row, n, M, N).to(tl.float32)
        if bits is not None:
            values = through_cut(values, tiles.load_bits(bits, row, block * S.columns, M, N, S.columns), leak, S)
        rounded = values.to(grad.dtype.element_ty)
        tiles.store(g, rounded, row, n, tl.where(first_k == 0, M, 0), N)
        products = tiles.long_product(rounded, less_pivot(x, row, k, pivot, sizes, S), products, S)
        totals += rounded.to(tl.float32)  # the very same values, or a far mean would not cancel
    return products, tl.sum(totals, 0, keep_dims=True)


@kernel
def recheck_slopes(
    x: Pointer, w: Pointer, g: Pointer, stats: Pointer, rechecks: Pointer, sizes: tl.tuple, S: tl.constexpr
) -> None:
    N, first = tiles.extent_of(sizes)[1], tl.program_id(0) * S.columns
    if tiles.is_ill_conditioned(stats, first, N):
        n = tiles.across(first, S.columns)
        tiles.recheck(x, w, g, rechecks, channels.load(stats, n, N), n, sizes, S)


@kernel
def exact_gradients(
    x: Pointer, w: Pointer, g: Pointer, stats: Pointer, moments: Pointer, products: Pointer, rechecks: Pointer,
    z_grad: Pointer, w_partials: Pointer, recheck_splits: int, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """An ill-conditioned group's gradient of Z, and this split's share of its weights' gradient."""
    M, N, K = tiles.extent_of(sizes)
    block, first_k = _block_of_weights(K, S)
    if tiles.is_ill_conditioned(stats, block * S.columns, N):
        n, k = tiles.across(block * S.columns, S.columns), tiles.across(first_k, S.depth)
        mean, inverse_deviation, scale, _ = channels.load_stats(stats, n, N)
        g_mean = channels.load(products + K * N, n, N) / M
        offset, moment = tiles.rechecked(rechecks, n, recheck_splits, sizes)
        slope = (moment - g_mean * offset) * inverse_deviation * inverse_deviation
        total, excess = tl.zeros((S.columns, S.depth), tl.float32), tl.zeros((S.columns,), tl.float32)
        for first in range(tl.program_id(1) * S.rows, M, tl.num_programs(1) * S.rows):
            row = tiles.down(first, S.rows)
            fit = g_mean + slope * (tiles.convolved(x, w, row, n, sizes, S) - mean - offset)
            values = tl.where(row < M, scale * (tiles.load(g, row, n, M, N).to(tl.float32) - fit), 0.0)
            values = values.to(g.dtype.element_ty)
            tiles.store(z_grad, values, row, n, tl.where(first_k == 0, M, 0), N)
            total = tiles.long_product(values, tiles.load_input(x, row, k, sizes, S), total, S)
            excess += tl.sum(values.to(tl.float32), 0)
        # But for rounding, the gradient of Z would sum to zero, and X's mean would cancel.
        x_mean = pivot_of(moments, k, K) + offset_of(moments, k, sizes)
        total -= excess[:, None] * tl.where(tl.abs(x_mean) < LARGEST, x_mean, 0.0)
        tiles.store(w_partials + tl.program_id(1) * K * N, total, tiles.down(block * S.columns, S.columns), k, N, K)


@triton.jit
def _centred(
    products: Pointer, moments: Pointer, g_total: tl.tensor, n: tl.tensor, k: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """G'(X - mean(X))."""
    _, N, K = tiles.extent_of(sizes)
    return tiles.load(products, n, k, N, K) - g_total * offset_of(moments, k, sizes)


@kernel
def parameter_gradients(
    w: Pointer, stats: Pointer, moments: Pointer, covariances: Pointer, products: Pointer,
    rechecks: Pointer, w_partials: Pointer, w_grad: Pointer, weight_grad: Pointer, bias_grad: Pointer, fit: Pointer,
    recheck_splits: int, splits: int, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    M, N, K = tiles.extent_of(sizes)
    n = tiles.down(tl.program_id(0) * S.columns, S.columns)
    _, inverse_deviation, scale, _ = channels.load_stats(stats, n, N)
    g_total, moment = channels.load(products + K * N, n, N), tl.zeros(n.shape, tl.float32)
    if tiles.is_ill_conditioned(stats, tl.program_id(0) * S.columns, N):
        offset, mean_moment = tiles.rechecked(rechecks, n, recheck_splits, sizes)
        moment = mean_moment * M - g_total * offset
        scale = tl.zeros_like(scale)  # which leaves the group out of A, B and c
        for first in range(0, K, S.depth):
            total = tl.zeros((S.columns, S.depth), tl.float32)
            for split in range(splits):
                total += tiles.load(w_partials + split * K * N, n, tiles.across(first, S.depth), N, K)
            tiles.store(w_grad, total, n, tiles.across(first, S.depth), N, K)
    else:
        for first in range(0, K, S.depth):
            k = tiles.across(first, S.depth)
            weights = tiles.load(w, n, k, N, K).to(tl.float32)
            moment += tl.sum(_centred(products, moments, g_total, n, k, sizes) * weights, 1, keep_dims=True)
        for first in range(0, K, S.depth):
            k = tiles.across(first, S.depth)
            explained = moment * inverse_deviation * inverse_deviation * tiles.load(covariances, n, k, N, K)
            tiles.store(w_grad, scale * (_centred(products, moments, g_total, n, k, sizes) - explained), n, k, N, K)
    channels.store(weight_grad, (moment * inverse_deviation,), n, N)
    channels.store(bias_grad, (g_total,), n, N)
    channels.store(fit, (scale, moment * inverse_deviation / M * inverse_deviation, g_total / M), n, N)


@triton.jit
def _units(stats: Pointer, fit: Pointer, N: int) -> tl.tuple:
    """The units of A and B, from bounds on their entries, and the count of ill-conditioned channels."""
    a, b, flagged = tl.zeros((WIDE,), tl.float32), tl.zeros((WIDE,), tl.float32), tl.zeros((WIDE,), tl.float32)
    for first in range(0, N, WIDE):
        n = first + tl.arange(0, WIDE)
        scale, squares = tl.abs(channels.load(fit, n, N)), channels.load(stats + N * tiles.SQUARES_ROW, n, N)
        a = tl.maximum(a, scale * tl.sqrt(squares))
        b += scale * tl.abs(channels.load(fit + N, n, N)) * squares
        flagged += channels.load(stats + N * tiles.FLAG_ROW, n, N)
    return tl.maximum(tl.max(a), TINY) / CEILING, tl.maximum(tl.sum(b), TINY) / CEILING, tl.sum(flagged)


@triton.jit
def _rounded(values: tl.tensor, matrix: Pointer) -> tl.tensor:
    return values.to(matrix.dtype.element_ty).to(tl.float32)


@kernel
def fold_weights(
    w: Pointer, stats: Pointer, moments: Pointer, fit: Pointer, folded: Pointer, shifts: Pointer,
    sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """`folded` is B's two matrices above A. `shifts` has `_units`, and then each block of B's rows' share of c."""
    _, N, K = tiles.extent_of(sizes)
    first_j, k = tl.program_id(1) * S.depth, tiles.across(tl.program_id(0) * S.depth, S.depth)
    a_unit, b_unit, flagged = _units(stats, fit, N)
    b, shift = tl.zeros((S.depth, S.depth), tl.float32), tl.zeros((S.columns, S.depth), tl.float32)
    for first in tl.range(0, N, S.columns, num_stages=S.stages):
        n = tiles.down(first, S.columns)
        a = _rounded(tiles.load(w, n, k, N, K).to(tl.float32) * (channels.load(fit, n, N) / a_unit), folded)
        tiles.store(folded + 2 * K * K, a, n, k, tl.where(first_j == 0, N, 0), K)
        weights = tiles.load(w, n, tiles.across(first_j, S.depth), N, K).to(tl.float32)
        b = tl.dot((weights * channels.load(fit + N, n, N)).T, a, b, input_precision=S.precision)
        shift += a * channels.load(fit + 2 * N, n, N)

    j, b = tiles.down(first_j, S.depth), b * (a_unit / -b_unit)
    coarse = _rounded(b, folded)
    fine = _rounded(b - coarse, folded)
    tiles.store(folded, coarse, j, k, K, K)
    tiles.store(folded + K * K, fine, j, k, K, K)
    # If the mean overflowed, all channels are ill-conditioned and B is zero.
    mean = pivot_of(moments, j, K) + offset_of(moments, j, sizes)
    share = tl.sum(tl.where(b == 0, 0.0, (coarse + fine) * mean), 0, keep_dims=True) * b_unit
    share += tl.where(first_j == 0, tl.sum(shift, 0, keep_dims=True) * a_unit, 0.0)
    tl.store(shifts + UNITS + tl.program_id(1) * K + k, -share, k < K)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(shifts, a_unit)
        tl.store(shifts + 1, b_unit)
        tl.store(shifts + 2, flagged)


@kernel
def folded_input_gradient(
    x: Pointer, g: Pointer, folded: Pointer, shifts: Pointer, w: Pointer, stats: Pointer, z_grad: Pointer,
    x_grad: Pointer, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    M, N, K = tiles.extent_of(sizes)
    first_row, block = last_tile_first(K, S)
    row, k = tiles.down(first_row, S.rows), tiles.across(block * S.columns, S.columns)
    a_unit, b_unit, flagged = tl.load(shifts), tl.load(shifts + 1), tl.load(shifts + 2)
    shift = tiles.of_shares(shifts + UNITS, k, K, K, S)

    total = tl.zeros((S.rows, S.columns), tl.float32)
    for first in tl.range(0, K, S.depth, num_stages=S.stages):
        values = tiles.load_input(x, row, tiles.across(first, S.depth), sizes, S)
        total = tiles.product(values, tiles.load(folded, tiles.down(first, S.depth), k, K, K), total, S)
        total = tiles.product(values, tiles.load(folded + K * K, tiles.down(first, S.depth), k, K, K), total, S)
    total = tl.fma(total, b_unit / a_unit, shift / a_unit)
    for first in tl.range(0, N, S.depth, num_stages=S.stages):
        values = tiles.load(g, row, tiles.across(first, S.depth), M, N)
        total = tiles.product(values, tiles.load(folded + 2 * K * K, tiles.down(first, S.depth), k, N, K), total, S)
    total *= a_unit

    for first in range(0, tl.where(flagged == 0, 0, N), SHALLOW):
        if tiles.is_ill_conditioned(stats, first, N):
            values = tiles.load(z_grad, row, tiles.across(first, SHALLOW), M, N)
            total = tiles.product(values, tiles.load(w, tiles.down(first, SHALLOW), k, N, K), total, S)
    pointers, inside = tiles.of_input(x_grad, row, k, sizes, S)
    tl.store(pointers, total, inside)
