"""Pooling of the activation's output, which is never stored.

A row of the matrix is a pixel. `images` is the input's height and width, and then the output's. A maximum's notes are
the taps that won.
"""

import triton
import triton.language as tl

from hotops.ops.norm.kernels import tiles
from hotops.ops.norm.kernels.activations import activated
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
def unpooled(
    grad: Pointer, pitch: int, notes: Pointer, tile: tl.tuple, images: tl.tuple, extent: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """The gradient at a tile of the activation's output, gathered from the windows that cover it."""
    out_height, out_width = tiles.size(images[2]), tiles.size(images[3])
    image, h, w = _pixel(tile[0], tiles.size(images[0]), tiles.size(images[1]))
    h, w = h + S.padding[0], w + S.padding[1]
    last_h, last_w = quotient(h, S.strides[0]), quotient(w, S.strides[1])
    last = (image * out_height + last_h) * out_width + last_w

    g = tl.zeros(tile[2].shape, tl.float32)
    for up in tl.static_range((S.taps[0] - 1) // S.strides[0] + 1):
        for back in tl.static_range((S.taps[1] - 1) // S.strides[1] + 1):
            i, j = h - (last_h - up) * S.strides[0], w - (last_w - back) * S.strides[1]
            covers = (i < S.taps[0]) & (j < S.taps[1]) & within(last_h - up, out_height)
            window = last - up * out_width - back, tile[1], tile[2] & covers & within(last_w - back, out_width)
            share = tiles.load(grad, window, extent, S, pitch)
            if S.pool == "max":
                winner = tl.load(notes + (window[0].to(tl.int64) * extent[1] + tile[1]), window[2], other=0)
                g = tl.where(winner.to(tl.int32) == i * S.taps[1] + j, g + share, g)
            else:
                g += share * (1 / (S.taps[0] * S.taps[1]))
    return g
