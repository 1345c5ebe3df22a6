"""What is kept for each channel: parameters, partial results, `stats` and the running statistics.

`c` is a row vector of channels. *Moments* are a count, a mean and the squared deviations.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import merge_moments, size_of
from hotops.ops.norm.kernels import tiles
from hotops.runtime.jit import Pointer, quotient


@triton.jit
def load(vector: Pointer, c: tl.tensor, channels: int, DEFAULT: tl.constexpr = 0) -> tl.tensor:
    if vector is None:
        values = tl.full(c.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(vector + c, c < channels, other=DEFAULT).to(tl.float32)
    return values


@triton.jit
def store(vectors: Pointer, values: tl.tuple, c: tl.tensor, channels: int) -> None:
    """Writes each of `values` as a row of `channels`."""
    if vectors is not None:
        for row in tl.static_range(len(values)):
            tl.store(vectors + row * channels + c, values[row], c < channels)


@triton.jit
def load_stats(stats: Pointer, c: tl.tensor, channels: int) -> tl.tuple:
    return (
        load(stats, c, channels),
        load(stats + channels, c, channels),
        load(stats + 2 * channels, c, channels),
        load(stats + 3 * channels, c, channels),
    )


@triton.jit
def store_partials(partials: Pointer, first: tl.tensor, second: tl.tensor, column: tl.tensor, width: int) -> None:
    """Writes this program's split of a [splits, 2, width] array."""
    store(partials + 2 * tl.program_id(1) * width, (first, second), column, width)


@triton.jit
def load_partials(
    partials: Pointer, skipped: int, c: tl.tensor, extent: tl.tuple, splits: int, S: tl.constexpr
) -> tl.tuple:
    """Two tiles with a row for each of a channel's partial results, and the split that each came from."""
    _, width, channels, run = extent
    split, column = skipped + tl.arange(0, S.splits)[:, None], c
    if S.view == "folded":
        each = width // channels
        which = split % each
        split, column = quotient(split, each), quotient(which, run) * (channels - 1) * run + c * run + which
    at, inside = partials + 2 * split * width + column, (split < splits) & (c < channels)
    return tl.load(at, inside, other=0), tl.load(at + width, inside, other=0), split


@triton.jit
def origin_of(source: tl.tuple, column: tl.tensor, extent: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """What means are measured from. Float32 input can lie so far from zero that their rounding would show.

    It is the median of three of the channel's values, so that one outlier does not drag it away.
    """
    if S.precise:
        if S.view == "folded":
            source = source[0], tiles.channels_of(column, extent, S) * extent[3], source[2]
        a = tiles.load_row(source, 0, column < extent[1], extent, S)
        b = tiles.load_row(source, extent[0] // 2, column < extent[1], extent, S)
        c = tiles.load_row(source, extent[0] - 1, column < extent[1], extent, S)
        return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
    else:
        return tl.zeros(column.shape, tl.float32)


@triton.jit
def moments_of_share(
    source: tl.tuple, origin: tl.tensor, column: tl.tensor, extent: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """The moments of this program's share of the rows."""
    rows, first, step = extent[0], tl.program_id(1) * S.rows, tl.num_programs(1) * S.rows
    # Welford's update in every lane: no sum grows large, wherever the mean lies.
    mean = tl.zeros((S.rows, S.columns), tl.float32)
    squares = tl.zeros((S.rows, S.columns), tl.float32)
    turn = 0.0
    for first_row in tl.range(first, rows, step, num_stages=S.stages):
        tile = tiles.tile_at(first_row, column, rows, extent[1], S)
        delta = tl.where(tile[0] < rows, tiles.load_input(source, tile, extent, S) - origin - mean, 0.0)
        turn += 1
        mean += delta * (1 / turn)
        squares += delta * (delta * (1 - 1 / turn))
    in_last_tile = tl.minimum(rows - tiles.last_row_of_share(rows, S), S.rows)
    count = tl.where(tl.arange(0, S.rows)[:, None] < in_last_tile, turn, turn - 1)
    return merge_moments((turn - 1) * S.rows + in_last_tile, count, mean, squares)


@triton.jit
def store_moments(
    partials: Pointer, found: tl.tuple, origin: tl.tensor, column: tl.tensor, extent: tl.tuple, S: tl.constexpr
) -> None:
    """Writes this split's means and squared deviations. After all those come the counts, and then the origins."""
    store_partials(partials, found[1], found[2], column, extent[1])
    counts = partials + 2 * extent[1] * tl.num_programs(1)
    tl.store(counts + tl.program_id(1) + column, found[0], column == 0)
    if S.precise:
        tl.store(counts + tl.num_programs(1) + tiles.channels_of(column, extent, S), origin, column < extent[1])


@triton.jit
def _load_moments(
    partials: Pointer, skipped: int, c: tl.tensor, extent: tl.tuple, splits: int, S: tl.constexpr
) -> tl.tuple:
    mean, squares, split = load_partials(partials, skipped, c, extent, splits, S)
    return tl.load(partials + 2 * extent[1] * splits + split, split < splits, other=0), mean, squares


@triton.jit
def moments_of_partials(partials: Pointer, c: tl.tensor, extent: tl.tuple, splits: int, S: tl.constexpr) -> tl.tuple:
    """The mean and the variance."""
    count, mean, squares = _load_moments(partials, 0, c, extent, splits, S)
    if S.view == "folded":
        for skipped in range(S.splits, splits * (extent[1] // extent[2]), S.splits):
            more, more_mean, more_squares = _load_moments(partials, skipped, c, extent, splits, S)
            share, gap = more / (count + more), tl.where(more > 0, more_mean - mean, 0.0)
            count, mean, squares = count + more, mean + gap * share, squares + more_squares + gap * gap * share * count
    count, mean, squares = merge_moments(tl.sum(count, 0, keep_dims=True), count, mean, squares)
    if S.precise:
        mean += load(partials + (2 * extent[1] + 1) * splits, c, extent[2])
    return mean, squares / count


@triton.jit
def moments_of_pieces(
    partials: Pointer, earlier: Pointer, known: tl.tuple, c: tl.tensor, extent: tl.tuple, splits: int, S: tl.constexpr
) -> tl.tuple:
    """As `moments_of_partials`, but a `known` stretch of the channels is in `earlier`, and not in `partials`."""
    if earlier is None:
        return moments_of_partials(partials, c, extent, splits, S)
    else:
        first, count = size_of(known[0]), size_of(known[1])
        is_known = (c >= first) & (c < first + count)
        mean = tl.load(earlier + c - first, is_known, other=0)
        variance = tl.load(earlier + 4 * count + c - first, is_known, other=1)
        if partials is not None:
            fresh = extent[2] - count
            own = tl.where(is_known, fresh, tl.where(c < first, c, c - count))
            found = moments_of_partials(partials, own, (extent[0], fresh, fresh, extent[3]), splits, S)
            mean, variance = tl.where(is_known, mean, found[0]), tl.where(is_known, variance, found[1])
        return mean, variance


@triton.jit
def load_state(
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, c: tl.tensor, count: int
) -> tl.tuple:
    return (
        load(weight, c, count, 1),
        load(bias, c, count),
        load(running_mean, c, count),
        load(running_var, c, count, 1),
    )


@triton.jit
def stats_rows(state: tl.tuple, mean: tl.tensor, variance: tl.tensor, eps: float) -> tl.tuple:
    inverse_deviation = tl.rsqrt(variance + eps)
    return mean, inverse_deviation, state[0] * inverse_deviation, state[1], variance


@triton.jit
def count_batch(batches: Pointer) -> None:
    if batches is not None:
        tl.atomic_add(batches, 1, mask=tl.program_id(0) + tl.program_id(1) == 0, sem="relaxed")


@triton.jit
def track(
    running_mean: Pointer, running_var: Pointer, batches: Pointer, state: tl.tuple, entries: tl.tuple,
    momentum: float, unbiasing: float, c: tl.tensor, count: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """Moves the running statistics, and counts the batch. For a cumulative average, the kernel before has counted."""
    if S.cumulative:
        momentum = 1 / tl.load(batches).to(tl.float32)
    else:
        count_batch(batches)
    if running_mean is not None:
        tl.debug_barrier()  # several threads have read what one of them now overwrites
        tl.store(running_mean + c, (1 - momentum) * state[2] + momentum * entries[0], c < count)
        tl.store(running_var + c, (1 - momentum) * state[3] + momentum * (entries[4] * unbiasing), c < count)
