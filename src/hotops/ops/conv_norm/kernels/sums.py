"""Sums over the rows. *Splits* take tiles in turn, and their partial results are added in a fixed order."""

import triton
import triton.language as tl

from hotops.ops.conv_norm.kernels import tiles
from hotops.ops.norm.kernels import channels
from hotops.runtime.jit import Pointer, kernel


@kernel
def combine_splits(
    partials: Pointer, sums: Pointer, size: int, splits: int, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    size, i = size // 8 * 8, tiles.across(tl.program_id(0) * BLOCK, BLOCK)
    total = tl.zeros((SPLITS, BLOCK), tl.float32)
    for first in range(0, splits, SPLITS):
        total += tiles.load(partials, tiles.down(first, SPLITS), i, splits, size)
    tl.store(sums + i, tl.sum(total, 0, keep_dims=True), i < size)


@triton.jit
def of_shares(shares: Pointer, column: tl.tensor, width: int, K: int, S: tl.constexpr) -> tl.tensor:
    """Adds up a row for each block of inputs."""
    rows = tiles.load(shares, tiles.down(0, S.shares), column, tl.cdiv(K, S.share_depth), width)
    return tl.sum(rows, 0, keep_dims=True)


@triton.jit
def recheck(
    x: Pointer, w: Pointer, g: Pointer, rechecks: Pointer, mean: tl.tensor, n: tl.tensor,
    sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """Stores this split's sums of `z - mean`, and of that times `g`, or else times itself."""
    M, N, _ = tiles.extent_of(sizes)
    total, moment = tl.zeros(n.shape, tl.float32), tl.zeros(n.shape, tl.float32)
    for first in range(tl.program_id(1) * S.rows, M, tl.num_programs(1) * S.rows):
        row = tiles.down(first, S.rows)
        centred = tl.where(row < M, tiles.convolved(x, w, row, n, sizes, S) - mean, 0.0)
        factor = centred if g is None else tiles.load(g, row, n, M, N).to(tl.float32)
        total += tl.sum(centred, 0, keep_dims=True)
        moment += tl.sum(centred * factor, 0, keep_dims=True)
    channels.store_partials(rechecks, total, moment, n, N)


@triton.jit
def rechecked(rechecks: Pointer, n: tl.tensor, splits: int, sizes: tl.tuple) -> tl.tuple:
    """The means of what `recheck` summed."""
    M, N, _ = tiles.extent_of(sizes)
    total, moment = tl.zeros(n.shape, tl.float32), tl.zeros(n.shape, tl.float32)
    for split in range(splits):
        total += channels.load(rechecks + 2 * split * N, n, N)
        moment += channels.load(rechecks + (2 * split + 1) * N, n, N)
    return total / M, moment / M
