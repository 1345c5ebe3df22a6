"""Batch norm's forward kernels."""

import triton
import triton.language as tl

from hotops.ops.core.kernels import activated, is_cut, pool_moments
from hotops.ops.norm.kernels import channels, tiles
from hotops.ops.norm.kernels.tiles import pool
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel


@triton.jit
def _finish_tile(
    value: tl.tensor, entries: tl.tuple, residual: Pointer, y: Pointer, aux: Pointer,
    first_row: int, block: int, slope: float, extent: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    tile = tiles.tile_at(first_row, tiles.columns(block, S), extent[0], extent[1], S)
    z = tl.fma(value - entries[0], entries[2], entries[3])
    if residual is not None:
        z += tiles.load(residual, tile, extent, S)
    if S.aux == "bits":
        tiles.store_bits(aux, first_row, block, is_cut(z, S), extent, S)
    elif S.aux == "values":
        tiles.store(aux, tile, z, extent, S)
    tiles.store(y, tile, activated(z, slope, S), extent, S)


@kernel
def partial_moments(
    x: Pointer, batches: Pointer, partials: Pointer, pieces: tl.tuple,
    starts: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    extent, column = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    source = tiles.source_of(x, pieces, starts, column, extent, S)
    origin = channels.origin_of(source, column, extent, S)
    moments = channels.moments_of_share(source, origin, column, extent, S)
    if S.ragged != "":
        edges = tiles.edges_before(extent[0], extent)
        if tl.program_id(1) * S.edges.rows < edges[0]:
            moments = pool_moments(moments, channels.moments_of_share(source, origin, column, edges, S.edges))
    channels.store_moments(partials, moments, origin, column, extent, S)
    channels.count_batch(batches)


@kernel
def combine_moments(
    partials: Pointer, earlier: Pointer,
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, batches: Pointer, stats: Pointer,
    momentum: float, eps: float, unbiasing: float, splits: int, known: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    state = channels.load_state(weight, bias, running_mean, running_var, c, extent[2])

    await_previous_kernel(S.overlap)
    mean, variance = channels.moments_of_pieces(partials, earlier, known, c, extent, splits, S)
    entries = channels.stats_rows(state, mean, variance, eps)
    channels.store(stats, entries, c, extent[2])
    channels.track(running_mean, running_var, batches, state, entries, momentum, unbiasing, c, extent[2], S)


@kernel
def normalize(
    x: Pointer, residual: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    stats: Pointer, y: Pointer, aux: Pointer, pieces: tl.tuple,
    eps: float, slope: float, starts: tl.tuple, images: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """The elementwise pass. Given running statistics, every program works out its part of `stats` for itself."""
    extent = tiles.extent_of(sizes, S)
    first_row, block = tiles.last_tile_first(extent[1], S)
    column = tiles.columns(block, S)
    c, tile = tiles.channels_of(column, extent, S), tiles.tile_at(first_row, column, extent[0], extent[1], S)
    source = tiles.source_of(x, pieces, starts, column, extent, S)
    if S.pool == "":
        value = tiles.load_input(source, tile, extent, S)

    await_previous_kernel(S.overlap)
    if running_mean is None:
        entries = channels.load_stats(stats, c, extent[2])
    else:
        state = channels.load_state(weight, bias, running_mean, running_var, c, extent[2])
        entries = channels.stats_rows(state, state[2], state[3], eps)

    if S.pool == "":
        _finish_tile(value, entries, residual, y, aux, first_row, block, slope, extent, S)
        if S.ragged != "":
            first, edges = tiles.edges_before(first_row, extent)[0], tiles.edges_before(first_row + S.rows, extent)
            if first < edges[0]:
                ends = tiles.load(x, tiles.tile_at(first, column, edges[0], edges[1], S.edges), edges, S.edges)
                _finish_tile(ends, entries, residual, y, aux, first, block, slope, edges, S.edges)
    elif S.activates_last and aux is None:
        tiles.store(y, tile, tiles.pool_then_normalize(source, entries, tile, images, slope, extent, S), extent, S)
    else:
        output, winner = pool(source, entries, tile, images, slope, extent, S)
        tiles.store(y, tile, output, extent, S)
        tiles.store(aux, tile, winner, extent, S)
    if running_mean is not None:
        if first_row == 0:
            channels.store(stats, entries, c, extent[2])


@kernel
def forward_by_columns(
    x: Pointer, residual: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    batches: Pointer, stats: Pointer, y: Pointer, aux: Pointer, partials: Pointer, earlier: Pointer,
    momentum: float, pieces: tl.tuple,
    eps: float, unbiasing: float, slope: float, splits: int, known: tl.tuple, starts: tl.tuple, sizes: tl.tuple,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Each program combines its columns' `partials`, or reduces the columns itself, then normalises its rows."""
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    source = tiles.source_of(x, pieces, starts, c, extent, S)
    state = channels.load_state(weight, bias, running_mean, running_var, c, extent[2])

    await_previous_kernel(S.overlap)
    if S.splits == 1:
        origin = channels.origin_of(source, c, extent, S)
        count, mean, squares = channels.moments_of_share(source, origin, c, extent, S)
        mean, variance = origin + mean, squares / count
    else:
        mean, variance = channels.moments_of_pieces(partials, earlier, known, c, extent, splits, S)
    entries = channels.stats_rows(state, mean, variance, eps)
    if tl.program_id(1) == 0:
        channels.store(stats, entries, c, extent[2])
        channels.track(running_mean, running_var, batches, state, entries, momentum, unbiasing, c, extent[2], S)

    last_row = tiles.last_row_of_share(extent[0], S)
    for back in tl.range(0, last_row + 1, tl.num_programs(1) * S.rows, num_stages=S.stages):
        value = tiles.load_input(source, tiles.tile_at(last_row - back, c, extent[0], extent[1], S), extent, S)
        _finish_tile(value, entries, residual, y, aux, last_row - back, tl.program_id(0), slope, extent, S)


@kernel
def send_moments(
    partials: Pointer, message: Pointer, eps: float, splits: int, values: int, sizes: tl.tuple, S: tl.constexpr
) -> None:
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)

    await_previous_kernel(S.overlap)
    mean, variance = channels.moments_of_partials(partials, c, extent, splits, S)
    channels.store(message, (mean, tl.rsqrt(variance + eps)), c, extent[2])
    tl.store(message + 2 * extent[2] + c, tl.cast(values, tl.float32), c == 0)


@kernel
def receive_moments(
    messages: Pointer,
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, batches: Pointer, stats: Pointer,
    momentum: float, eps: float, ranks: int, sizes: tl.tuple, ROWS: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    width, c = tiles.extent_of(sizes, S)[2], tiles.columns(tl.program_id(0), S)
    state = channels.load_state(weight, bias, running_mean, running_var, c, width)

    rank = tl.arange(0, ROWS)[:, None]
    message = messages + rank.to(tl.int64) * (2 * width + 1)
    count = tl.load(message + 2 * width, rank < ranks, other=0)
    counted = (count > 0) & (c < width)  # an empty rank sends zeros
    mean, deviation = tl.load(message + c, counted, other=0), 1 / tl.load(message + width + c, counted, other=1)
    total, mean, squares = channels.merge_moments(
        tl.sum(count, 0, keep_dims=True), count, mean, count * (deviation * deviation - eps)
    )

    entries = channels.stats_rows(state, mean, squares / total, eps)
    channels.store(stats, entries, c, width)
    tl.store(stats + 5 * width + c, total, c == 0)
    channels.track(running_mean, running_var, batches, state, entries, momentum, total / (total - 1), c, width, S)
