"""Channels-last max pooling. A lane owns one pixel, and its channels lie along the other tile axis.

Forward saves only `taps`: which tap of its window won, counted row by row. Backward gathers, so it
needs no zero fill and no atomics.

Names ending in `_h` and `_w` are the window's geometry: size `k`, stride `s`, padding `p` and dilation
`d`. A plan passes them as `tl.constexpr` for small windows, whose loops then unroll, and as run-time
values for large ones, which may follow the size of the image.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, kernel

Extent: TypeAlias = tl.tensor
"""An integer, or a constant. Not `int`, under which `kernel` would treat a constant as a run-time value."""


@triton.jit
def _lanes(
    pixels: int, height: int, width: int, channels: int, PIXELS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's image, row, column and channel in a grid of `pixels`, and which lanes exist.

    Lanes past the end repeat the last pixel, so that their addresses are valid.
    """
    across = tl.cdiv(channels, COLUMNS)
    c = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pixel = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)[:, None]
    inside = (pixel < pixels) & (c < channels)
    pixel = tl.minimum(pixel, pixels - 1)
    line = _divide(pixel, width)
    image = _divide(line, height)
    return image, line - image * height, pixel - line * width, c, inside


@triton.jit
def _divide(a: tl.tensor, b: int) -> tl.tensor:
    """`a // b` for values that are not negative, which takes fewer instructions."""
    return (a.to(tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def _offset(
    image: tl.tensor, h: tl.tensor, w: tl.tensor, c: tl.tensor, height: int, width: int, channels: int
) -> tl.tensor:
    return ((image * height + h) * width + w).to(tl.int64) * channels + c


@triton.jit
def _taps_on_image(start: tl.tensor, size: int, k: int, d: int) -> tl.tuple:
    """The first and last tap, along one axis, that miss the padding."""
    return _divide(tl.maximum(-start, 0) + d - 1, d), tl.minimum(_divide(size - 1 - start, d), k - 1)


@kernel
def max_forward(
    x: Pointer,
    y: Pointer,
    taps: Pointer,
    indices: Pointer,
    pixels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    vectors: int,
    k_h: Extent, k_w: Extent, s_h: Extent, s_w: Extent,
    p_h: Extent, p_w: Extent, d_h: Extent, d_w: Extent,
    UNROLL_H: tl.constexpr,
    UNROLL_W: tl.constexpr,
    STAGES: tl.constexpr,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * VECTOR
    image, out_h, out_w, c, inside = _lanes(pixels, out_height, out_width, channels, PIXELS, COLUMNS)
    top, left = out_h * s_h - p_h, out_w * s_w - p_w
    first_i, last_i = _taps_on_image(top, height, k_h, d_h)
    first_j, last_j = _taps_on_image(left, width, k_w, d_w)

    best = tl.full((PIXELS, COLUMNS), float("-inf"), tl.float32)
    winner = tl.broadcast_to(first_i * k_w + first_j, (PIXELS, COLUMNS))
    # A tap in the padding reads the nearest one on the image again, which changes nothing.
    for row in tl.range(k_h, loop_unroll_factor=UNROLL_H):
        i = tl.minimum(tl.maximum(first_i, row), last_i)
        line = x + _offset(image, top + i * d_h, left, c, height, width, channels)
        for column in tl.range(k_w, loop_unroll_factor=UNROLL_W, num_stages=STAGES):
            j = tl.minimum(tl.maximum(first_j, column), last_j)
            value = tl.load(line + (j * d_w).to(tl.int64) * channels, c < channels).to(tl.float32)
            wins = (value > best) | (value != value)  # the first of equals, but the last NaN
            winner = tl.where(wins, i * k_w + j, winner)
            # Unlike a select on `wins`, this compiles to one instruction for two 16-bit channels.
            best = tl.maximum(value, best, tl.PropagateNan.ALL)

    at = _offset(image, out_h, out_w, c, out_height, out_width, channels)
    tl.store(y + at, best, inside)
    if taps is not None:
        tl.store(taps + at, winner, inside)
    if indices is not None:
        tl.store(indices + at, (top + winner // k_w * d_h) * width + left + winner % k_w * d_w, inside)


@kernel
def max_backward_by_cell(
    grad: Pointer,
    taps: Pointer,
    x_grad: Pointer,
    pixels: int,
    cells_down: int,
    cells_across: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    vectors: int,
    k_h: tl.constexpr, k_w: tl.constexpr, s_h: tl.constexpr, s_w: tl.constexpr,
    p_h: tl.constexpr, p_w: tl.constexpr,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For small windows without dilation. A lane owns one stride-by-stride cell of the padded input.

    Which windows reach a cell, and with which taps, is then known when compiling, and each is read once.
    """
    channels = vectors * VECTOR
    image, cell_h, cell_w, c, inside = _lanes(pixels, cells_down, cells_across, channels, PIXELS, COLUMNS)
    REACH_H: tl.constexpr = (k_h + s_h - 1) // s_h
    REACH_W: tl.constexpr = (k_w + s_w - 1) // s_w

    grads: tl.tuple = ()
    winners: tl.tuple = ()
    for window in tl.static_range(REACH_H * REACH_W):
        out_h, out_w = cell_h - window // REACH_W, cell_w - window % REACH_W
        exists = inside & (out_h >= 0) & (out_h < out_height) & (out_w >= 0) & (out_w < out_width)
        at = _offset(image, out_h, out_w, c, out_height, out_width, channels)
        grads += (tl.load(grad + at, exists, other=0).to(tl.float32),)
        winners += (tl.load(taps + at, exists),)

    for a in tl.static_range(s_h):
        for b in tl.static_range(s_w):
            total = tl.zeros((PIXELS, COLUMNS), tl.float32)
            for i in tl.static_range(a, k_h, s_h):
                for j in tl.static_range(b, k_w, s_w):
                    won = winners[i // s_h * REACH_W + j // s_w] == i * k_w + j
                    total = tl.where(won, total + grads[i // s_h * REACH_W + j // s_w], total)
            h, w = cell_h * s_h + a - p_h, cell_w * s_w + b - p_w
            on_image = inside & (h >= 0) & (h < height) & (w >= 0) & (w < width)
            tl.store(x_grad + _offset(image, h, w, c, height, width, channels), total, on_image)


@kernel
def max_backward_by_pixel(
    grad: Pointer,
    taps: Pointer,
    x_grad: Pointer,
    pixels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    vectors: int,
    k_h: Extent, k_w: Extent, s_h: Extent, s_w: Extent,
    p_h: Extent, p_w: Extent, d_h: Extent, d_w: Extent,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For any window. A lane owns one input pixel, and visits each window whose span covers it."""
    channels = vectors * VECTOR
    image, h, w, c, inside = _lanes(pixels, height, width, channels, PIXELS, COLUMNS)
    last_h, last_w = _divide(h + p_h, s_h), _divide(w + p_w, s_w)

    total = tl.zeros((PIXELS, COLUMNS), tl.float32)
    for up in range((k_h - 1) * d_h // s_h + 1):
        out_h = last_h - up
        i, row_hit = _tap_at(h + p_h, out_h, out_height, k_h, s_h, d_h)
        for back in range((k_w - 1) * d_w // s_w + 1):
            out_w = last_w - back
            j, column_hit = _tap_at(w + p_w, out_w, out_width, k_w, s_w, d_w)
            hit = inside & row_hit & column_hit
            at = _offset(image, out_h, out_w, c, out_height, out_width, channels)
            g = tl.load(grad + at, hit, other=0).to(tl.float32)
            total = tl.where(tl.load(taps + at, hit) == i * k_w + j, total + g, total)
    tl.store(x_grad + _offset(image, h, w, c, height, width, channels), total, inside)


@triton.jit
def _tap_at(position: tl.tensor, window: tl.tensor, windows: int, k: int, s: int, d: int) -> tl.tuple:
    """The tap of `window` that lies on a padded `position`, along one axis, and whether there is one."""
    distance = position - window * s
    tap = _divide(distance, d)
    return tap, (window >= 0) & (window < windows) & (tap * d == distance) & (tap < k)
