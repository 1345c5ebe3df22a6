"""What both directions share: reading tiles, multiplying them, and adding up partial sums.

Indices of rows are column vectors, and the rest row vectors.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import size_of
from hotops.ops.norm.kernels import channels
from hotops.runtime.jit import Pointer, kernel, quotient, within

SQUARES_ROW, FLAG_ROW, STATS_ROWS = map(tl.constexpr, range(5, 8))


@triton.jit
def extent_of(sizes: tl.tuple) -> tl.tuple:
    return size_of(sizes[0]), size_of(sizes[1], 8), size_of(sizes[2], 8)


@triton.jit
def images_of(sizes: tl.tuple) -> tl.tuple:
    return size_of(sizes[3]), size_of(sizes[4]), size_of(sizes[5]), size_of(sizes[6])


@triton.jit
def down(first: int, COUNT: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, COUNT)[:, None]


@triton.jit
def across(first: int, COUNT: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, COUNT)[None, :]


@triton.jit
def load(matrix: Pointer, row: tl.tensor, column: tl.tensor, rows: int, width: int) -> tl.tensor:
    return tl.load(matrix + (row.to(tl.int64) * width + column), (row < rows) & (column < width), other=0)


@triton.jit
def store(matrix: Pointer, values: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, width: int) -> None:
    if matrix is not None:
        tl.store(matrix + (row.to(tl.int64) * width + column), values, (row < rows) & (column < width))


@triton.jit
def store_bits(bits: Pointer, flags: tl.tensor, row: tl.tensor, first: int, M: int, N: int) -> None:
    """In words of 32 channels, as Triton does not pipeline narrower loads."""
    WORDS: tl.constexpr = flags.shape[1] // 32
    words = tl.sum(flags.reshape(flags.shape[0], WORDS, 32).to(tl.int32) << tl.arange(0, 32), 2)
    store(bits, words, row, across(first // 32, WORDS), M, tl.cdiv(N, 32))


@triton.jit
def load_bits(bits: Pointer, row: tl.tensor, first: int, M: int, N: int, COUNT: tl.constexpr) -> tl.tensor:
    words = load(bits, row, across(first // 32, COUNT // 32), M, tl.cdiv(N, 32))
    return (words[:, :, None] & (1 << tl.arange(0, 32))).reshape(row.shape[0], COUNT) != 0


@triton.jit
def corner(row: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Where a row's window starts in the input: the pixel's index, and its two coordinates."""
    if S.gathers:
        height, width, out_height, out_width = images_of(sizes)
        line = quotient(row, out_width)
        image = quotient(line, out_height)
        i = (line - image * out_height) * S.stride[0] - S.padding[0]
        j = (row - line * out_width) * S.stride[1] - S.padding[1]
        return (image * height + i) * width + j, i, j
    else:
        return row, row, row


@triton.jit
def of_input(x: Pointer, row: tl.tensor, k: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The addresses of a tile of X, for a 1 x 1 convolution, and which of them exist."""
    M, _, K = extent_of(sizes)
    return x + (corner(row, sizes, S)[0].to(tl.int64) * K + k), (row < M) & (k < K)


@triton.jit
def load_input(x: Pointer, row: tl.tensor, k: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    pointers, inside = of_input(x, row, k, sizes, S)
    return tl.load(pointers, inside, other=0)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.widens:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def long_product(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`total + a'b`. The matrix units truncate as they add, which would bias a sum over all rows."""
    return tl.fma(product(a.T, b, tl.zeros_like(total), S), 1.0, total)  # Triton would fold a plain sum into the dot


@triton.jit
def convolved(x: Pointer, w: Pointer, row: tl.tensor, n: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """A tile of Z."""
    M, N, K = extent_of(sizes)
    height, width, _, _ = images_of(sizes)
    TAPS: tl.constexpr = S.taps[0] * S.taps[1]
    pixel, i, j = corner(row, sizes, S)
    x, w = x + pixel.to(tl.int64) * K, w + n * (TAPS * K)
    steps, total = tl.cdiv(K, S.depth), tl.zeros((row.shape[0], n.shape[1]), tl.float32)
    for step in tl.range(TAPS * steps, num_stages=S.stages):
        tap, skipped, inside = 0, 0, row < M
        if S.has_window:
            tap = step // steps
            di, dj = tap // S.taps[1] * S.dilation[0], tap % S.taps[1] * S.dilation[1]
            inside &= within(i + di, height) & within(j + dj, width)
            skipped = (di * width + dj) * K
        first = (step - tap * steps) * S.depth
        a = tl.load(x + (skipped + across(first, S.depth)), inside & (across(first, S.depth) < K), other=0)
        b = tl.load(w + (tap * K + down(first, S.depth)), (n < N) & (down(first, S.depth) < K), other=0)
        total = product(a, b, total, S)
    return total


@triton.jit
def is_ill_conditioned(stats: Pointer, first: int, N: int) -> tl.tensor:
    """Whether the group that has the channel `first` is ill-conditioned."""
    return tl.load(stats + N * FLAG_ROW + first) != 0


@kernel
def combine_splits(
    partials: Pointer, sums: Pointer, size: int, splits: int, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    size, i = size // 8 * 8, across(tl.program_id(0) * BLOCK, BLOCK)
    total = tl.zeros((SPLITS, BLOCK), tl.float32)
    for first in range(0, splits, SPLITS):
        total += load(partials, down(first, SPLITS), i, splits, size)
    tl.store(sums + i, tl.sum(total, 0, keep_dims=True), i < size)


@triton.jit
def of_shares(shares: Pointer, column: tl.tensor, width: int, K: int, S: tl.constexpr) -> tl.tensor:
    """Adds up a row for each block of inputs."""
    rows = load(shares, down(0, S.shares), column, tl.cdiv(K, S.share_depth), width)
    return tl.sum(rows, 0, keep_dims=True)


@triton.jit
def recheck(
    x: Pointer, w: Pointer, g: Pointer, rechecks: Pointer, mean: tl.tensor, n: tl.tensor,
    sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """Stores this split's sums of `z - mean`, and of that times `g`, or else times itself."""
    M, N, _ = extent_of(sizes)
    total, moment = tl.zeros(n.shape, tl.float32), tl.zeros(n.shape, tl.float32)
    for first in range(tl.program_id(1) * S.rows, M, tl.num_programs(1) * S.rows):
        row = down(first, S.rows)
        centred = tl.where(row < M, convolved(x, w, row, n, sizes, S) - mean, 0.0)
        factor = centred if g is None else load(g, row, n, M, N).to(tl.float32)
        total += tl.sum(centred, 0, keep_dims=True)
        moment += tl.sum(centred * factor, 0, keep_dims=True)
    channels.store_partials(rechecks, total, moment, n, N)


@triton.jit
def rechecked(rechecks: Pointer, n: tl.tensor, splits: int, sizes: tl.tuple) -> tl.tuple:
    """The means of what `recheck` summed."""
    M, N, _ = extent_of(sizes)
    total, moment = tl.zeros(n.shape, tl.float32), tl.zeros(n.shape, tl.float32)
    for split in range(splits):
        total += channels.load(rechecks + 2 * split * N, n, N)
        moment += channels.load(rechecks + (2 * split + 1) * N, n, N)
    return total / M, moment / M
