"""What is kept for each channel: parameters, the table and partial results. `c` is a row vector of channels."""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, quotient


@triton.jit
def load(vector: Pointer, c: tl.tensor, channels: int, DEFAULT: tl.constexpr = 0) -> tl.tensor:
    if vector is None:
        values = tl.full(c.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(vector + c, c < channels, other=DEFAULT).to(tl.float32)
    return values


@triton.jit
def store(vectors: Pointer, values: tl.tuple, c: tl.tensor, channels: int) -> None:
    """Writes each of `values` as a row of `channels`."""
    if vectors is not None:
        for row in tl.static_range(len(values)):
            tl.store(vectors + row * channels + c, values[row], c < channels)


@triton.jit
def load_table(table: Pointer, c: tl.tensor, channels: int) -> tl.tuple:
    return (
        load(table, c, channels),
        load(table + channels, c, channels),
        load(table + 2 * channels, c, channels),
        load(table + 3 * channels, c, channels),
    )


@triton.jit
def store_partials(partials: Pointer, first: tl.tensor, second: tl.tensor, column: tl.tensor, width: int) -> None:
    """Writes this program's split of a [splits, 2, width] array."""
    store(partials + 2 * tl.program_id(1) * width, (first, second), column, width)


@triton.jit
def load_partials(
    partials: Pointer, skipped: int, c: tl.tensor, extent: tl.tuple, splits: int, S: tl.constexpr
) -> tl.tuple:
    """Two tiles with a row for each of a channel's partial results, and the split that each came from."""
    _, width, channels, run = extent
    split, column = skipped + tl.arange(0, S.splits)[:, None], c
    if S.view == "folded":
        each = width // channels
        which = split % each
        split, column = quotient(split, each), quotient(which, run) * (channels - 1) * run + c * run + which
    at, inside = partials + 2 * split * width + column, (split < splits) & (c < channels)
    return tl.load(at, inside, other=0), tl.load(at + width, inside, other=0), split
