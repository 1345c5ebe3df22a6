"""The stem's device code.

`pack_image` pads the images and gives each pixel four channels. A row of a window is then one aligned run of memory,
and the convolution a matrix product for each row of the filter. The other two kernels take *patches* of output pixels
in turn, and keep the filter, or its gradient, throughout.

`sizes` are the batch, the packed height and width, and the output's channels, height and width. `S` is the config.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import activated
from hotops.runtime.jit import Pointer, factor, kernel, quotient, revealed, revealed_sizes, within


@kernel
def pack_image(
    x: Pointer, packed: Pointer, image: tl.tuple, strides: tl.tuple, sizes: tl.tuple,
    BLOCK: tl.constexpr, INPUTS: tl.constexpr, TOP: tl.constexpr, LEFT: tl.constexpr,
) -> None:  # fmt: skip
    """`image` is the input's height and width, and `TOP` and `LEFT` its padding. A packed pixel is one word."""
    batch, height, width, _, _, _ = _revealed(sizes)
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    line = quotient(pixel, width)
    item = quotient(line, height)
    i, j = line - item * height - TOP, pixel - line * width - LEFT
    inside = (item < batch) & within(i, revealed(image[0])) & within(j, revealed(image[1]))
    x += item * revealed(strides[0]) + i * revealed(strides[2]) + j * revealed(strides[3])
    word = tl.zeros((BLOCK,), tl.uint64)
    for c in tl.static_range(INPUTS):
        value = tl.load(x + c * revealed(strides[1]), inside, other=0).to(packed.dtype.element_ty)
        word |= value.to(tl.uint16, bitcast=True).to(tl.uint64) << 16 * c
    tl.store(packed.to(tl.pointer_type(tl.uint64)) + pixel, word, item < batch)


@kernel
def convolve_packed(
    packed: Pointer, w: Pointer, bias: Pointer, y: Pointer, slope: float, strides: tl.tuple, sizes: tl.tuple,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """A lane has `S.cells` pixels, one above the other, which share the rows of their windows."""
    _, _, width, outputs, _, _ = _revealed(sizes)
    n, k = tl.program_id(0) * S.columns + tl.arange(0, S.columns)[None, :], tl.arange(0, S.depth)
    filters = ()
    for i in tl.static_range(S.taps[0]):
        at, exists = _of_weight(n, i, k[:, None], strides, outputs, S)
        filters += (factor(tl.load(w + at, exists, other=0), S),)
    start = tl.zeros((S.cells * S.lanes, S.columns), tl.float32)
    if bias is not None:
        start += tl.load(bias + n, n < outputs, other=0).to(tl.float32)

    lane, row = tl.arange(0, S.lanes)[:, None], tl.arange(0, S.cells * S.lanes)[:, None]
    is_tap = k[None, :] < 4 * S.taps[1]  # a weight of zero would not hide a pixel that is NaN
    for patch in tl.range(tl.program_id(1), _patches(sizes, S), tl.num_programs(1), num_stages=S.stages):
        windows, lines = _place(patch, lane, 0, packed, y, sizes, S)[0], ()
        for i in tl.static_range((S.cells - 1) * S.stride[0] + S.taps[0]):
            cell = tl.maximum(i - S.taps[0] + S.stride[0], 0) // S.stride[0]  # the first that reads it
            inside = _place(patch, lane, cell, packed, y, sizes, S)[2]
            lines += (factor(tl.load(windows + (4 * i * width + k[None, :]), inside & is_tap, other=0), S),)
        z = start
        for i in tl.static_range(S.taps[0]):
            z = tl.dot(_stacked(lines, i, S.cells, S), filters[i], z)
        pixels, inside = _place(patch, row % S.lanes, row // S.lanes, packed, y, sizes, S)[1:]
        tl.store(pixels + n, activated(z, slope, S), inside & (n < outputs))


@kernel
def correlate_packed(
    packed: Pointer, grad: Pointer, partials: Pointer, strides: tl.tuple, sizes: tl.tuple, S: tl.constexpr
) -> None:
    """`partials` gets this program's share of the weight's gradient, with the weight's strides."""
    _, _, width, outputs, _, _ = _revealed(sizes)
    n, term = tl.program_id(0) * S.columns + tl.arange(0, S.columns), tl.arange(0, S.slots * S.depth)[None, :]
    i, k = term // S.depth, term % S.depth
    total = tl.zeros((S.columns, S.slots * S.depth), tl.float32)
    for patch in tl.range(tl.program_id(1), _patches(sizes, S), tl.num_programs(1), num_stages=S.stages):
        windows, pixels, inside = _place(patch, tl.arange(0, S.lanes)[:, None], 0, packed, grad, sizes, S)
        g = factor(tl.load(pixels + n[None, :], inside & (n[None, :] < outputs), other=0), S).T
        total = tl.dot(g, factor(tl.load(windows + (4 * i * width + k), inside & (i < S.taps[0]), other=0), S), total)

    partials += tl.program_id(1).to(tl.int64) * (outputs * S.inputs * S.taps[0] * S.taps[1])
    at, exists = _of_weight(n[:, None], i, k, strides, outputs, S)
    tl.store(partials + at, total, exists & (i < S.taps[0]))


@triton.jit
def _stacked(lines: tl.tuple, FIRST: tl.constexpr, CELLS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """One row of each cell's window, one above the other."""
    if CELLS == 1:
        return lines[FIRST]
    else:
        upper = _stacked(lines, FIRST, CELLS // 2, S)
        lower = _stacked(lines, FIRST + CELLS // 2 * S.stride[0], CELLS // 2, S)
        return tl.join(upper, lower).permute(2, 0, 1).reshape(CELLS * S.lanes, S.depth)


@triton.jit
def _revealed(sizes: tl.tuple) -> tl.tuple:
    """The sizes, rounded so that the compiler sees their divisibility and vectorises."""
    batch, height, width, outputs, out_height, out_width = revealed_sizes(sizes)
    return batch, height, width // 2 * 2, outputs // 8 * 8, out_height, out_width


@triton.jit
def _patches(sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    batch, _, _, _, out_height, out_width = _revealed(sizes)
    return batch * tl.cdiv(out_height, S.height) * tl.cdiv(out_width, S.across)


@triton.jit
def _place(
    patch: tl.tensor, lane: tl.tensor, cell: tl.tensor, packed: Pointer, out: Pointer, sizes: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """For each of a patch's pixels: where its window starts, where it lies in `out`, and whether it exists."""
    _, height, width, outputs, out_height, out_width = _revealed(sizes)
    down, across = tl.cdiv(out_height, S.height), tl.cdiv(out_width, S.across)
    band = quotient(patch, across)
    item = quotient(band, down)
    i = (band - item * down) * S.height + lane // S.across * S.cells + cell
    j = (patch - band * across) * S.across + lane % S.across
    packed += item.to(tl.int64) * (4 * height * width)
    out += item.to(tl.int64) * (out_height * out_width * outputs)
    windows = packed + (i * (4 * S.stride[0] * width) + j * (4 * S.stride[1]))
    return windows, out + (i * out_width + j) * outputs, (i < out_height) & (j < out_width)


@triton.jit
def _of_weight(
    n: tl.tensor, i: tl.tensor, k: tl.tensor, strides: tl.tuple, outputs: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Where the weights for those outputs and packed values lie, and which exist."""
    index, offset = (n, k % 4, i, k // 4), 0
    for axis in tl.static_range(4):
        offset += index[axis] * revealed(strides[axis]).to(tl.int32)
    return offset, (n < outputs) & (k % 4 < S.inputs) & (k // 4 < S.taps[1])
