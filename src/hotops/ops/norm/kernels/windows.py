"""Pooling of the activation's output, which is never stored.

A row of the matrix is a pixel. `images` is the input's height and width, and then the output's. A maximum's notes are
the taps that won.
"""

import triton
import triton.language as tl

from hotops.ops.norm.kernels import tiles
from hotops.ops.norm.kernels.activations import activated, through
from hotops.runtime.jit import Pointer, quotient, within


@triton.jit
def _pixel(row: tl.tensor, height: int, width: int) -> tl.tuple:
    line = quotient(row, width)
    image = quotient(line, height)
    return image, line - image * height, row - line * width


@triton.jit
def pooled(
    source: tl.tuple, entries: tl.tuple, tile: tl.tuple, images: tl.tuple, slope: float, extent: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of the output, and its notes."""
    height, width = tiles.size(images[0]), tiles.size(images[1])
    image, top, left = _pixel(tile[0], tiles.size(images[2]), tiles.size(images[3]))
    top, left = top * S.strides[0] - S.padding[0], left * S.strides[1] - S.padding[1]
    corner = (image * height + top) * width + left

    folded = tl.full(tile[2].shape, float("-inf") if S.pool == "max" else 0.0, tl.float32)
    # Padding is never chosen: where all is -inf, the first tap on the image wins.
    winner = tl.maximum(-top, 0) * S.taps[1] + tl.maximum(-left, 0) + tl.zeros(tile[2].shape, tl.int32)
    for i in tl.static_range(S.taps[0]):
        for j in tl.static_range(S.taps[1]):
            exists = tile[2] & within(top + i, height) & within(left + j, width)
            value = tiles.load_input(source, (corner + i * width + j, tile[1], exists), extent, S)
            value = tl.fma(value - entries[0], entries[2], entries[3])
            if not S.activates_last:
                value = activated(value, slope, S)
            if S.pool == "max":
                wins = exists & ((value > folded) | (value != value))
                folded, winner = tl.where(wins, value, folded), tl.where(wins, i * S.taps[1] + j, winner)
            else:
                folded += value * (1 / (S.taps[0] * S.taps[1]))
    return activated(folded, slope, S) if S.activates_last else folded, winner


@triton.jit
def cells(
    source: tl.tuple, grad: Pointer, pitch: int, notes: Pointer, entries: tl.tuple, tile: tl.tuple, images: tl.tuple,
    slope: float, extent: tl.tuple, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each place in a tile of cells: the input's tile there, `x - mean` and the gradient before the activation.

    A *cell* is one stride down and across, so which windows reach its pixels, and with which taps, is known.
    """
    height, width = tiles.size(images[0]), tiles.size(images[1])
    out_height, out_width = tiles.size(images[2]), tiles.size(images[3])
    image, h, w = _pixel(tile[0], tl.cdiv(height, S.strides[0]), tl.cdiv(width, S.strides[1]))

    windows: tl.tuple = ()
    for down in tl.static_range(-S.before[0], S.after[0]):
        for across in tl.static_range(-S.before[1], S.after[1]):
            row = (image * out_height + h) * out_width + w + (down * out_width + across)
            exists = tile[2] & within(h + down, out_height) & within(w + across, out_width)
            share, winner = tiles.load(grad, (row, tile[1], exists), extent, S, pitch), 0
            if S.pool == "max":
                winner = tl.load(notes + (row.to(tl.int64) * extent[1] + tile[1]), exists, other=0).to(tl.int32)
            windows += ((share, winner),)

    found: tl.tuple = ()
    top, left = h * S.strides[0], w * S.strides[1]
    for a in tl.static_range(S.strides[0]):
        for b in tl.static_range(S.strides[1]):
            exists = tile[2] & (top + a < height) & (left + b < width)
            pixel = (image * height + top) * width + left + (a * width + b), tile[1], exists
            centred = tiles.load_input(source, pixel, extent, S) - entries[0]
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
