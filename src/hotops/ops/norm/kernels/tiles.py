"""Addressing that both directions share. `c` is a row vector of channels."""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer


@triton.jit
def columns(first_column: int, COLUMNS: tl.constexpr) -> tl.tensor:
    return first_column + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _offsets(first_row: int, rows: int, c: tl.tensor, width: int, ROWS: tl.constexpr) -> tl.tuple:
    r = tl.arange(0, ROWS)[:, None]
    return tl.cast(first_row, tl.int64) * width + (r * width + c), (r < rows - first_row) & (c < width)


@triton.jit
def tile_at(
    first_row: int, rows: int, first_column: int, channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A tile's offsets and which of them exist; then the same in the ReLU mask, at eight channels a byte."""
    at, inside = _offsets(first_row, rows, columns(first_column, COLUMNS), channels, ROWS)
    byte_at, byte_inside = _offsets(
        first_row, rows, columns(first_column // 8, (COLUMNS + 7) // 8), tl.cdiv(channels, 8), ROWS
    )
    return at, inside, byte_at, byte_inside


@triton.jit
def last_tile_first(channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's first row and first column, in a sweep from the end of the matrix."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    across = tl.cdiv(channels, COLUMNS)
    return index // across * ROWS, index % across * COLUMNS


@triton.jit
def last_row_of_share(rows: int, ROWS: tl.constexpr) -> tl.tensor:
    """Where this program's last tile starts. Splits take tiles in turn, so together they stream in order."""
    first, step = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    return first + (rows - 1 - first) // step * step


@triton.jit
def load(matrix: Pointer, tile: tl.tuple) -> tl.tensor:
    return tl.load(matrix + tile[0], tile[1], other=0).to(tl.float32)


@triton.jit
def store(matrix: Pointer, tile: tl.tuple, values: tl.tensor) -> None:
    if matrix is not None:
        tl.store(matrix + tile[0], values, tile[1])


@triton.jit
def load_mask(mask: Pointer, tile: tl.tuple) -> tl.tensor:
    bits = tl.load(mask + tile[2], tile[3]).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))
    return tl.reshape(bits, tile[0].shape) != 0


@triton.jit
def store_mask(mask: Pointer, tile: tl.tuple, flags: tl.tensor) -> None:
    if mask is not None:
        bits = tl.reshape(flags, (flags.shape[0], flags.shape[1] // 8, 8)).to(tl.int32) << tl.arange(0, 8)
        tl.store(mask + tile[2], tl.sum(bits, 2), tile[3])


@triton.jit
def load_channels(vector: Pointer, c: tl.tensor, channels: int, DEFAULT: tl.constexpr = 0) -> tl.tensor:
    if vector is None:
        values = tl.full(c.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(vector + c, c < channels, other=DEFAULT).to(tl.float32)
    return values


@triton.jit
def store_channels(vectors: Pointer, values: tl.tuple, c: tl.tensor, channels: int) -> None:
    """Writes each of `values` as a row of `channels`."""
    if vectors is not None:
        for row in tl.static_range(len(values)):
            tl.store(vectors + row * channels + c, values[row], c < channels)


@triton.jit
def load_table(table: Pointer, c: tl.tensor, channels: int) -> tl.tuple:
    return (
        load_channels(table, c, channels),
        load_channels(table + channels, c, channels),
        load_channels(table + 2 * channels, c, channels),
        load_channels(table + 3 * channels, c, channels),
    )


@triton.jit
def store_partials(partials: Pointer, first: tl.tensor, second: tl.tensor, c: tl.tensor, channels: int) -> None:
    """Writes this program's split of a [splits, 2, channels] array."""
    store_channels(partials + 2 * tl.program_id(1) * channels, (first, second), c, channels)


@triton.jit
def load_partials(partials: Pointer, c: tl.tensor, channels: int, splits: int, SPLITS: tl.constexpr) -> tl.tuple:
    """Reads two tiles with a row for each split."""
    at, inside = _offsets(0, splits, c, 2 * channels, SPLITS)
    inside &= c < channels
    return tl.load(partials + at, inside, other=0), tl.load(partials + channels + at, inside, other=0)
