"""The device's side of `tiling`. Importing this imports Triton.

A *strip* is a sample, some columns, which of those exist, and the matrix's height and width. A *tile* is its
elements' offsets, and which of those exist. `S` is a `Config`.
"""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, await_previous_kernel, kernel, quotient


@triton.jit
def own_strip(height: int, width: int, span: int, S: tl.constexpr) -> tl.tuple:
    """This program's strip, in a grid of strips."""
    across = tl.cdiv(width, span)
    sample = quotient(tl.program_id(0), across)
    return _strip(sample, tl.program_id(0) - sample * across, height, width, span, S)


@triton.jit
def own_tile(height: int, width: int, S: tl.constexpr) -> tl.tuple:
    """For a grid of tiles: the strip and the first row. The end of the tensor comes first, as it is still in L2."""
    index, across = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(width, S.columns)
    down = tl.cdiv(_body(height) if S.ragged else height, S.rows)
    sample = quotient(index, across * down)
    index -= sample * across * down
    if S.contiguous:
        block = quotient(index, down)
        step = index - block * down
    else:
        step = quotient(index, across)
        block = index - step * across
    return _strip(sample, block, height, width, S.columns, S), step * S.rows


@triton.jit
def _strip(sample: tl.tensor, block: int, height: int, width: int, span: int, S: tl.constexpr) -> tl.tuple:
    """Rounding changes nothing, but tells the compiler how wide an access may be."""
    if not S.contiguous:
        width, span = width // S.vector * S.vector, span // S.vector * S.vector
    elif not S.ragged:
        height = height // S.vector * S.vector
    column = block * span + tl.arange(0, S.columns)[None, :]
    return sample.to(tl.int64), column, column < tl.minimum((block + 1) * span, width), height, width


@triton.jit
def pitched(strip: tl.tuple, pitch: int, S: tl.constexpr) -> tl.tuple:
    """That strip, in a tensor of `pitch` columns."""
    return strip[0], strip[1], strip[2], strip[3], pitch if S.contiguous else pitch // S.vector * S.vector


@triton.jit
def channels_of(strip: tl.tuple, channels: int, S: tl.constexpr) -> tl.tensor:
    return strip[1] - quotient(strip[1], channels) * channels if S.folded else strip[1]


@triton.jit
def rows_of(strip: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """How many rows the tiles cover: all, or a ragged plane's body."""
    return _body(strip[3]) if S.ragged else strip[3]


@triton.jit
def _body(height: int) -> tl.tensor:
    """The length of a ragged plane's body. It starts at the first aligned element, and fits wherever that is."""
    return (height - 7) // 8 * 8


@triton.jit
def last_row_of_share(strip: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Where this program's last tile starts. Splits take tiles in turn, so together they stream in order."""
    first, step = tl.program_id(1) * S.rows, tl.num_programs(1) * S.rows
    return first + (rows_of(strip, S) - 1 - first) // step * step


@triton.jit
def has_rows(strip: tl.tuple, first_row: int, S: tl.constexpr) -> tl.tensor:
    return first_row + tl.arange(0, S.rows)[:, None] < rows_of(strip, S)


@triton.jit
def tile_at(strip: tl.tuple, first_row: int, S: tl.constexpr) -> tl.tuple:
    sample, column, live, height, width = strip
    row = first_row + tl.arange(0, S.rows)[:, None]
    if S.ragged:
        offsets = (((sample * width + column) * height + 7) >> 3) * 8 + row
    elif S.contiguous:
        offsets = (sample * width + column) * height + row
    else:
        offsets = (sample * height + row) * width + column
    return offsets, has_rows(strip, first_row, S) & live


@triton.jit
def edges_of(strip: tl.tuple) -> tl.tuple:
    """The tile of what lies on either side of each ragged plane's body. It is the first split's."""
    sample, column, live, height, width = strip
    start, i = (sample * width + column) * height, tl.arange(0, 16)[:, None]
    count = tl.where(tl.program_id(1) == 0, height - _body(height), 0)
    return start + tl.where(i < (-start & 7), i, i + _body(height)), (i < count) & live


@triton.jit
def load(tensor: Pointer, tile: tl.tuple, DEFAULT: tl.constexpr = 0.0) -> tl.tensor:
    """In float32. Where an element does not exist, or the tensor is None, it is `DEFAULT`."""
    if tensor is None:
        return tl.full(tile[0].shape, DEFAULT, tl.float32)
    else:
        return tl.load(tensor + tile[0], tile[1], other=DEFAULT).to(tl.float32)


@triton.jit
def store(tensor: Pointer, tile: tl.tuple, values: tl.tensor) -> None:
    if tensor is not None:
        tl.store(tensor + tile[0], values, tile[1])


@triton.jit
def store_partials(partials: Pointer, strip: tl.tuple, terms: tl.tuple) -> None:
    """Writes this split's part of a [samples, terms, splits, width] array."""
    sample, column, live, _, width = strip
    for i in tl.static_range(len(terms)):
        row = (sample * len(terms) + i) * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials + row * width + column, terms[i], live)


@kernel
def combine_columns(
    terms: Pointer, first: Pointer, second: Pointer, third: Pointer,
    count: int, pitch: int, apart: int, channels: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """Each vector gets the sum of `count` rows of `terms`. A vector's rows start `apart` from the one before's."""
    c = tl.program_id(0) * S.columns + tl.arange(0, S.columns)[None, :]
    sums = [tl.zeros((S.rows, S.columns), tl.float32) for _ in (0, 1, 2)]
    await_previous_kernel(S.overlap)
    for first_row in range(0, count, S.rows):
        row = first_row + tl.arange(0, S.rows)[:, None]
        tile = row.to(tl.int64) * pitch + c, (row < count) & (c < channels)
        sums = [sums[i] + load(terms + i * apart, tile) for i in (0, 1, 2)]
    store(first, (c, c < channels), tl.sum(sums[0], 0, keep_dims=True))
    store(second, (c, c < channels), tl.sum(sums[1], 0, keep_dims=True))
    store(third, (c, c < channels), tl.sum(sums[2], 0, keep_dims=True))
