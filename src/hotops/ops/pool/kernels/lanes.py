"""From a program to its pixels, and from a pixel to its address."""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, quotient, within


@triton.jit
def corner(channels: int, PIXELS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's first lane and first channel."""
    across = (channels + COLUMNS - 1) // COLUMNS
    block = quotient(tl.program_id(0), across)
    return block * PIXELS, (tl.program_id(0) - block * across) * COLUMNS


@triton.jit
def unravel(i: tl.tensor, depth: int, height: int, width: int) -> tl.tuple:
    """The image, slice, row and column that `i` counts to."""
    line = quotient(i, width)
    sheet = quotient(line, height)
    image = quotient(sheet, depth)
    return image, sheet - image * depth, line - sheet * height, i - line * width


@triton.jit
def plane(
    tensor: Pointer, image: tl.tensor, c: tl.tensor, pixels: int, channels: int, PLANAR: tl.constexpr
) -> tl.tuple:
    """Where a channel of an image begins, and the step from one of its pixels to the next."""
    if PLANAR:
        return tensor + image.to(tl.int64) * channels * pixels + c.to(tl.int64) * pixels, tl.cast(1, tl.int64)
    else:
        return tensor + image.to(tl.int64) * pixels * channels + c, tl.cast(channels, tl.int64)


@triton.jit
def load_row(
    row: Pointer,
    step: int,
    column: tl.tensor,
    width: int,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    RUN: tl.constexpr,
    OUTSIDE: tl.constexpr,
) -> tl.tuple:
    """The values from `column + FIRST` to before `column + END`. `RUN` divides `column` and `width`."""
    values: tl.tuple = ()
    first = row + column * step
    for at in tl.static_range(FIRST - FIRST % RUN, END, RUN):
        on_image = exists & within(column + at, width)
        run: tl.tuple = (tl.load(first + at * step + tl.arange(0, RUN)[None, :], on_image, OUTSIDE),)
        for level in tl.static_range(1, 4):  # halving moves nothing between threads
            if RUN >> level:
                evens: tl.tuple = ()
                odds: tl.tuple = ()
                for i in tl.static_range(len(run)):
                    even, odd = run[i].reshape(column.shape[0], RUN >> level, 2).split()
                    evens, odds = evens + (even,), odds + (odd,)
                run = evens + odds
        for i in tl.static_range(RUN):
            if at + i >= FIRST and at + i < END:
                values += (run[i],)
    return values


@triton.jit
def store_row(
    row: Pointer, step: int, column: tl.tensor, width: int, exists: tl.tensor, values: tl.tuple, PLANAR: tl.constexpr
) -> None:
    """A planar row goes in pieces of up to 8, aligned or not: Triton then spreads a narrow store's lanes along it."""
    PIECE: tl.constexpr = min(triton.next_power_of_2(len(values)), 8) if PLANAR else 1
    for at in tl.static_range(0, len(values), PIECE):
        piece: tl.tuple = ()
        for i in tl.static_range(PIECE):
            piece += (values[min(at + i, len(values) - 1)].to(row.dtype.element_ty),)
        for level in tl.static_range(1, 4):
            if PIECE >> level:
                pairs: tl.tuple = ()
                for i in tl.static_range(PIECE >> level):
                    pairs += (tl.join(piece[i], piece[i + (PIECE >> level)]).reshape(column.shape[0], 1 << level),)
                piece = pairs
        along = at + tl.arange(0, PIECE)[None, :]
        inside = exists & (column + along < width)
        if at + PIECE > len(values):
            inside &= along < len(values)
        tl.store(row + (column + along) * step, piece[0], inside)
