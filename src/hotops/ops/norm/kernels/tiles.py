"""Addressing that both directions share.

A *tile* is its rows, its columns and which of its elements exist. `extent` is the matrix's rows, width, channels and
run, as in `Matrix`. A *pitch* is the step from one row to the next, or in planes from one image to the next.
"""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, quotient, revealed


@triton.jit
def size(hidden: tl.tensor, MULTIPLE: tl.constexpr = 1) -> tl.tensor:
    """Rounding changes nothing, but tells the compiler how wide an access may be."""
    return revealed(hidden).to(tl.int32) // MULTIPLE * MULTIPLE


@triton.jit
def extent_of(sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    ALONG: tl.constexpr = S.vector if S.view == "planes" else 1
    width = size(sizes[1], S.vector // ALONG)
    return size(sizes[0], ALONG), width, size(sizes[2]) if S.view == "folded" else width, size(sizes[3], ALONG)


@triton.jit
def columns(block: int, S: tl.constexpr) -> tl.tensor:
    return block * S.columns + tl.arange(0, S.columns)[None, :]


@triton.jit
def channels_of(column: tl.tensor, extent: tl.tuple, S: tl.constexpr) -> tl.tensor:
    if S.view == "folded":
        column = quotient(column, extent[3]) % extent[2]
    return column


@triton.jit
def tile_at(first_row: int, column: tl.tensor, rows: int, width: int, S: tl.constexpr) -> tl.tuple:
    row = first_row + tl.arange(0, S.rows)[:, None]
    return row, column, (row < rows) & (column < width)


@triton.jit
def last_tile_first(width: int, S: tl.constexpr) -> tl.tuple:
    """This program's first row and its block of columns, in a sweep from the end of the matrix."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    across = tl.cdiv(width, S.columns)
    return index // across * S.rows, index % across


@triton.jit
def last_row_of_share(rows: int, S: tl.constexpr) -> tl.tensor:
    """Where this program's last tile starts. Splits take tiles in turn, so together they stream in order."""
    first, step = tl.program_id(1) * S.rows, tl.num_programs(1) * S.rows
    return first + (rows - 1 - first) // step * step


@triton.jit
def pitch_of(width: int, extent: tl.tuple, S: tl.constexpr) -> tl.tensor:
    return width * extent[3] if S.view == "planes" else width


@triton.jit
def _offsets(row: tl.tensor, column: tl.tensor, pitch: int, run: int, S: tl.constexpr) -> tl.tensor:
    if S.view == "planes":
        return quotient(row, run).to(tl.int64) * (pitch - run) + row + column * run
    else:
        return row.to(tl.int64) * pitch + column


@triton.jit
def load(matrix: Pointer, tile: tl.tuple, extent: tl.tuple, S: tl.constexpr, pitch: int | None = None) -> tl.tensor:
    step = pitch_of(extent[1], extent, S) if pitch is None else pitch // S.vector * S.vector
    return tl.load(matrix + _offsets(tile[0], tile[1], step, extent[3], S), tile[2], other=0).to(tl.float32)


@triton.jit
def store(matrix: Pointer, tile: tl.tuple, values: tl.tensor, extent: tl.tuple, S: tl.constexpr) -> None:
    if matrix is not None:
        tl.store(matrix + _offsets(tile[0], tile[1], pitch_of(extent[1], extent, S), extent[3], S), values, tile[2])


@triton.jit
def source_of(
    x: Pointer, pieces: tl.tuple, starts: tl.tuple, column: tl.tensor, extent: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """For each column of the input: the tensor that has it, its column there, and that tensor's pitch.

    The input is `x`, or the concatenation of the tensors at the addresses `pieces`, of which `x` is the first.
    """
    if pieces is None:
        return x, column, pitch_of(extent[1], extent, S)
    else:
        address = tl.full(column.shape, 0, tl.int64) + revealed(pieces[0])
        start = tl.full(column.shape, 0, tl.int32)
        end = start + size(starts[1])
        ACROSS: tl.constexpr = 1 if S.view == "planes" else S.vector
        for i in tl.static_range(1, len(pieces)):
            reached = column & -ACROSS >= size(starts[i])
            address = tl.where(reached, revealed(pieces[i]), address)
            start, end = tl.where(reached, size(starts[i]), start), tl.where(reached, size(starts[i + 1]), end)
        return address.to(x.dtype), column - start, pitch_of(end - start, extent, S)


@triton.jit
def load_input(source: tl.tuple, tile: tl.tuple, extent: tl.tuple, S: tl.constexpr) -> tl.tensor:
    tensor, column, pitch = source
    pointers = tensor + _offsets(tile[0], column, pitch, extent[3], S)
    if S.joined:
        BYTES: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth // 8
        DOWN: tl.constexpr = S.vector if S.view == "planes" else 1
        pointers = tl.multiple_of(pointers, [min(DOWN * BYTES, 16), min(S.vector // DOWN * BYTES, 16)])
        pointers = tl.max_contiguous(pointers, [DOWN, S.vector // DOWN])
    return tl.load(pointers, tile[2], other=0).to(tl.float32)


@triton.jit
def load_row(source: tl.tuple, row: int, exists: tl.tensor, extent: tl.tuple, S: tl.constexpr) -> tl.tensor:
    tensor, column, pitch = source
    return tl.load(tensor + _offsets(tl.cast(row, tl.int32), column, pitch, extent[3], S), exists, other=0).to(
        tl.float32
    )


@triton.jit
def _bytes_at(first_row: int, block: int, extent: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Where a tile's bits are, at eight neighbours in memory a byte, and which of those bytes exist."""
    if S.view == "planes":
        line, lines = columns(block, S), extent[1]
        byte, length = first_row // 8 + tl.arange(0, S.rows // 8)[:, None], tl.cdiv(extent[0], 8)
    else:
        line, lines = first_row + tl.arange(0, S.rows)[:, None], extent[0]
        byte, length = block * (S.columns // 8) + tl.arange(0, S.columns // 8)[None, :], tl.cdiv(extent[1], 8)
    return line.to(tl.int64) * length + byte, (line < lines) & (byte < length)


@triton.jit
def load_bits(bits: Pointer, first_row: int, block: int, extent: tl.tuple, S: tl.constexpr) -> tl.tensor:
    at, inside = _bytes_at(first_row, block, extent, S)
    packed, bit = tl.load(bits + at, inside).to(tl.int32), 1 << tl.arange(0, 8)
    flags = packed[:, None, :] & bit[:, None] if S.view == "planes" else packed[:, :, None] & bit
    return tl.reshape(flags, (S.rows, S.columns)) != 0


@triton.jit
def store_bits(bits: Pointer, first_row: int, block: int, flags: tl.tensor, extent: tl.tuple, S: tl.constexpr) -> None:
    at, inside = _bytes_at(first_row, block, extent, S)
    if S.view == "planes":
        packed = tl.sum(tl.reshape(flags, (S.rows // 8, 8, S.columns)).to(tl.int32) << tl.arange(0, 8)[:, None], 1)
    else:
        packed = tl.sum(tl.reshape(flags, (S.rows, S.columns // 8, 8)).to(tl.int32) << tl.arange(0, 8), 2)
    tl.store(bits + at, packed, inside)
