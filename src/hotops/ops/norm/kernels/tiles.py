"""Reading and writing tiles, in both directions, directly or through pooling windows.

A *tile* is its rows, its columns and which of its elements exist. `extent` is the matrix's rows, width, channels and
run, as in `Matrix`. A *pitch* is the step from one row to the next, or in planes from one image to the next.
With pooling, `images` is the input's height and width, and then the output's.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import activated, size_of, through
from hotops.runtime.jit import Pointer, quotient, revealed, within


@triton.jit
def extent_of(sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    ALONG: tl.constexpr = S.vector if S.view == "planes" else 1
    width = size_of(sizes[1], S.vector // ALONG)
    RUN: tl.constexpr = ALONG if S.ragged == "" else 1
    return size_of(sizes[0], ALONG), width, size_of(sizes[2]) if S.view == "folded" else width, size_of(sizes[3], RUN)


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
    """This program's first row and its block of columns, counting from the end of the matrix."""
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
    if S.ragged != "":
        return _ragged_offsets(row, column, pitch, run, S)
    elif S.view == "planes":
        return quotient(row, run).to(tl.int64) * (pitch - run) + row + column * run
    else:
        return row.to(tl.int64) * pitch + column


@triton.jit
def _ragged_offsets(row: tl.tensor, column: tl.tensor, pitch: int, run: int, S: tl.constexpr) -> tl.tensor:
    """A body starts at its plane's first aligned element. It has as many vectors as fit wherever that is."""
    vectors = (run - 7) // 8
    if S.ragged == "edges":
        image = quotient(row, run - 8 * vectors)
        start, at = image.to(tl.int64) * pitch + column * run, row - image * (run - 8 * vectors)
        return start + tl.where(at < (-start & 7), at, at + 8 * vectors)
    else:
        image = quotient(row // 8, vectors)
        start = image.to(tl.int64) * pitch + column * run
        return (((start + 7) >> 3) + (row // 8 - image * vectors)) * 8 + row % 8


@triton.jit
def edges_before(row: int, extent: tl.tuple) -> tl.tuple:
    """The extent of the edges of the ragged planes whose bodies start before that row."""
    body = (extent[3] - 7) // 8 * 8
    return tl.cdiv(tl.minimum(row, extent[0]), body) * (extent[3] - body), extent[1], extent[2], extent[3]


@triton.jit
def load(matrix: Pointer, tile: tl.tuple, extent: tl.tuple, S: tl.constexpr, pitch: int | None = None) -> tl.tensor:
    step = pitch_of(extent[1], extent, S) if pitch is None or S.ragged != "" else pitch // S.vector * S.vector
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
        end = start + size_of(starts[1])
        ACROSS: tl.constexpr = 1 if S.view == "planes" else S.vector
        for i in tl.static_range(1, len(pieces)):
            reached = column & -ACROSS >= size_of(starts[i])
            address = tl.where(reached, revealed(pieces[i]), address)
            start, end = tl.where(reached, size_of(starts[i]), start), tl.where(reached, size_of(starts[i + 1]), end)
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


@triton.jit
def _pixel(row: tl.tensor, height: int, width: int) -> tl.tuple:
    line = quotient(row, width)
    image = quotient(line, height)
    return image, line - image * height, row - line * width


@triton.jit
def pool(
    source: tl.tuple, entries: tl.tuple, tile: tl.tuple, images: tl.tuple, slope: float, extent: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of the pooled output, and the taps that won. The activation's own output is never stored."""
    height, width = size_of(images[0]), size_of(images[1])
    image, top, left = _pixel(tile[0], size_of(images[2]), size_of(images[3]))
    top, left = top * S.strides[0] - S.padding[0], left * S.strides[1] - S.padding[1]
    corner = (image * height + top) * width + left

    pooled = tl.full(tile[2].shape, float("-inf") if S.pool == "max" else 0.0, tl.float32)
    # Padding is never chosen: where all is -inf, the first tap on the image wins.
    winner = tl.maximum(-top, 0) * S.taps[1] + tl.maximum(-left, 0) + tl.zeros(tile[2].shape, tl.int32)
    for i in tl.static_range(S.taps[0]):
        for j in tl.static_range(S.taps[1]):
            exists = tile[2] & within(top + i, height) & within(left + j, width)
            value = load_input(source, (corner + i * width + j, tile[1], exists), extent, S)
            value = tl.fma(value - entries[0], entries[2], entries[3])
            if not S.activates_last:
                value = activated(value, slope, S)
            if S.pool == "max":
                wins = exists & ((value > pooled) | (value != value))
                pooled, winner = tl.where(wins, value, pooled), tl.where(wins, i * S.taps[1] + j, winner)
            else:
                pooled += value * (1 / (S.taps[0] * S.taps[1]))
    return activated(pooled, slope, S) if S.activates_last else pooled, winner


@triton.jit
def pool_then_normalize(
    source: tl.tuple, entries: tl.tuple, tile: tl.tuple, images: tl.tuple, slope: float, extent: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`pool`'s maximum in half the instructions, where no winner is wanted. The norm keeps or reverses the order."""
    height, width = size_of(images[0]), size_of(images[1])
    image, top, left = _pixel(tile[0], size_of(images[2]), size_of(images[3]))
    sign = (entries[2] > 0).to(tl.float32) - (entries[2] < 0).to(tl.float32)
    best = tl.full(tile[2].shape, float("-inf"), tl.float32)
    for i in tl.static_range(S.taps[0]):
        # A tap on the padding reads its window's nearest pixel again.
        line = image * height + _nearest(top * S.strides[0] + (i - S.padding[0]), height)
        for j in tl.static_range(S.taps[1]):
            pixel = line * width + _nearest(left * S.strides[1] + (j - S.padding[1]), width)
            value = load_input(source, (pixel, tile[1], tile[2]), extent, S)
            best = tl.maximum(best, value * sign, propagate_nan=tl.PropagateNan.ALL)
    return activated(tl.fma(best * sign - entries[0], entries[2], entries[3]), slope, S)


@triton.jit
def _nearest(i: tl.tensor, size: int) -> tl.tensor:
    return tl.minimum(tl.maximum(i, 0), size - 1)


@triton.jit
def cells(
    source: tl.tuple, grad: Pointer, pitch: int, aux: Pointer, entries: tl.tuple, tile: tl.tuple, images: tl.tuple,
    slope: float, extent: tl.tuple, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each place in a tile of cells: the input's tile there, `x - mean` and the gradient before the activation.

    A *cell* is one stride down and across, so which windows reach its pixels, and with which taps, is known. A lane
    for each pixel would spend twice the instructions on finding its windows, and lose to not fusing at all.
    """
    height, width = size_of(images[0]), size_of(images[1])
    out_height, out_width = size_of(images[2]), size_of(images[3])
    image, h, w = _pixel(tile[0], tl.cdiv(height, S.strides[0]), tl.cdiv(width, S.strides[1]))

    windows: tl.tuple = ()
    for down in tl.static_range(-S.before[0], S.after[0]):
        for across in tl.static_range(-S.before[1], S.after[1]):
            row = (image * out_height + h) * out_width + w + (down * out_width + across)
            exists = tile[2] & within(h + down, out_height) & within(w + across, out_width)
            share, winner = load(grad, (row, tile[1], exists), extent, S, pitch), 0
            if S.pool == "max":
                winner = tl.load(aux + (row.to(tl.int64) * extent[1] + tile[1]), exists, other=0).to(tl.int32)
            windows += ((share, winner),)

    found: tl.tuple = ()
    top, left = h * S.strides[0], w * S.strides[1]
    for a in tl.static_range(S.strides[0]):
        for b in tl.static_range(S.strides[1]):
            exists = tile[2] & (top + a < height) & (left + b < width)
            pixel = (image * height + top) * width + left + (a * width + b), tile[1], exists
            centred = load_input(source, pixel, extent, S) - entries[0]
            g = tl.zeros(centred.shape, tl.float32)
            for i in tl.static_range((a + S.padding[0]) % S.strides[0], S.taps[0], S.strides[0]):
                for j in tl.static_range((b + S.padding[1]) % S.strides[1], S.taps[1], S.strides[1]):
                    share, winner = windows[S.window(a, b, i, j)]
                    if S.pool == "max":
                        g = tl.where(winner == i * S.taps[1] + j, g + share, g)
                    else:
                        g = share * (1 / (S.taps[0] * S.taps[1]))
            found += ((pixel, centred, through(g, tl.fma(centred, entries[2], entries[3]), slope, S)),)
    return found
