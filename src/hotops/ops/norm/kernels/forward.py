"""Batch norm's forward kernels."""

import triton
import triton.language as tl

from hotops.ops.norm.kernels import channels, moments, tiles
from hotops.ops.norm.kernels.activations import activated, is_cut
from hotops.ops.norm.kernels.windows import pooled
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel


@triton.jit
def _finish_tile(
    value: tl.tensor, entries: tl.tuple, residual: Pointer, y: Pointer, notes: Pointer,
    first_row: int, block: int, slope: float, extent: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    tile = tiles.tile_at(first_row, tiles.columns(block, S), extent[0], extent[1], S)
    z = tl.fma(value - entries[0], entries[2], entries[3])
    if residual is not None:
        z += tiles.load(residual, tile, extent, S)
    if S.notes == "bits":
        tiles.store_bits(notes, first_row, block, is_cut(z, S), extent, S)
    elif S.notes == "values":
        tiles.store(notes, tile, z, extent, S)
    tiles.store(y, tile, activated(z, slope, S), extent, S)


@kernel
def partial_moments(
    x: Pointer, batches: Pointer, partials: Pointer, pieces: tl.tuple,
    starts: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    extent, column = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    source = tiles.source_of(x, pieces, starts, column, extent, S)
    origin = moments.origin_of(source, column, extent, S)
    moments.store(partials, moments.of_share(source, origin, column, extent, S), origin, column, extent, S)
    moments.count_batch(batches)


@kernel
def combine_moments(
    partials: Pointer, earlier: Pointer,
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, batches: Pointer, table: Pointer,
    momentum: float, eps: float, unbiasing: float, splits: int, known: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    state = moments.load_state(weight, bias, running_mean, running_var, c, extent[2])

    await_previous_kernel(S.overlap)
    mean, variance = moments.of_pieces(partials, earlier, known, c, extent, splits, S)
    entries = moments.table_rows(state, mean, variance, eps)
    channels.store(table, entries, c, extent[2])
    moments.track(running_mean, running_var, batches, state, entries, momentum, unbiasing, c, extent[2], S)


@kernel
def normalize(
    x: Pointer, residual: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    table: Pointer, y: Pointer, notes: Pointer, pieces: tl.tuple,
    eps: float, slope: float, starts: tl.tuple, images: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """Sweeps the output. Given running statistics, every program works out its part of the table for itself."""
    extent = tiles.extent_of(sizes, S)
    first_row, block = tiles.last_tile_first(extent[1], S)
    column = tiles.columns(block, S)
    c, tile = tiles.channels_of(column, extent, S), tiles.tile_at(first_row, column, extent[0], extent[1], S)
    source = tiles.source_of(x, pieces, starts, column, extent, S)
    if S.pool == "":
        value = tiles.load_input(source, tile, extent, S)

    await_previous_kernel(S.overlap)
    if running_mean is None:
        entries = channels.load_table(table, c, extent[2])
    else:
        state = moments.load_state(weight, bias, running_mean, running_var, c, extent[2])
        entries = moments.table_rows(state, state[2], state[3], eps)

    if S.pool == "":
        _finish_tile(value, entries, residual, y, notes, first_row, block, slope, extent, S)
    else:
        output, winner = pooled(source, entries, tile, images, slope, extent, S)
        tiles.store(y, tile, output, extent, S)
        tiles.store(notes, tile, winner, extent, S)
    if running_mean is not None:
        if first_row == 0:
            channels.store(table, entries, c, extent[2])


@kernel
def forward_by_columns(
    x: Pointer, residual: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    batches: Pointer, table: Pointer, y: Pointer, notes: Pointer, partials: Pointer, earlier: Pointer,
    momentum: float, pieces: tl.tuple,
    eps: float, unbiasing: float, slope: float, splits: int, known: tl.tuple, starts: tl.tuple, sizes: tl.tuple,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Each program combines its columns' `partials`, or reduces the columns itself, then sweeps its share."""
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    source = tiles.source_of(x, pieces, starts, c, extent, S)
    state = moments.load_state(weight, bias, running_mean, running_var, c, extent[2])

    await_previous_kernel(S.overlap)
    if S.splits == 1:
        origin = moments.origin_of(source, c, extent, S)
        count, mean, squares = moments.of_share(source, origin, c, extent, S)
        mean, variance = origin + mean, squares / count
    else:
        mean, variance = moments.of_pieces(partials, earlier, known, c, extent, splits, S)
    entries = moments.table_rows(state, mean, variance, eps)
    if tl.program_id(1) == 0:
        channels.store(table, entries, c, extent[2])
        moments.track(running_mean, running_var, batches, state, entries, momentum, unbiasing, c, extent[2], S)

    last_row = tiles.last_row_of_share(extent[0], S)
    for back in tl.range(0, last_row + 1, tl.num_programs(1) * S.rows, num_stages=S.stages):
        value = tiles.load_input(source, tiles.tile_at(last_row - back, c, extent[0], extent[1], S), extent, S)
        _finish_tile(value, entries, residual, y, notes, last_row - back, tl.program_id(0), slope, extent, S)
