"""Where a program's lanes lie, and how they read and write their strips. `S` is always the `Scheme`.

A channels-last tile has a row for each lane and a column for each channel. A planar one is flat, with a thread for
each pair. A *unit* is a program's share of the target's channels.
"""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, factor, revealed, within


@triton.jit
def shapes(source: tl.tuple, target: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Reveals them, rounded so that the compiler sees what divides their channels and widths."""
    return revealed_shape(source, S.source.vector, S.source.run), revealed_shape(target, S.target.vector, S.target.run)


@triton.jit
def revealed_shape(hidden: tl.tuple, VECTOR: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    shape = (revealed(hidden[0]).to(tl.int32), revealed(hidden[1]).to(tl.int32) // VECTOR * VECTOR)
    for axis in tl.static_range(2, len(hidden) - 1):
        shape += (revealed(hidden[axis]).to(tl.int32),)
    return shape + (revealed(hidden[len(hidden) - 1]).to(tl.int32) // RUN * RUN,)


@triton.jit
def lanes(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, S.target.tile * S.lanes) % S.lanes if S.planar else tl.arange(0, S.lanes)[:, None]
    return tile * S.lanes + lane


@triton.jit
def source_channels(unit: tl.tensor, chunk: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The channels, and which of them exist."""
    return _channels(unit, chunk, shape, S.source, S)


@triton.jit
def target_channels(unit: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> tl.tuple:
    return _channels(unit, unit % S.splits, shape, S.target, S)


@triton.jit
def _channels(unit: tl.tensor, part: tl.tensor, shape: tl.tuple, SIDE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    if S.matrix:
        column = tl.arange(0, S.blocks * SIDE.tile)[None, :]
        inner = part * SIDE.tile + column % SIDE.tile
        channel = (unit // S.splits * S.blocks + column // SIDE.tile) * SIDE.width + inner
        exists = (channel < shape[1]) & (inner < SIDE.width)
    else:
        if S.planar:
            channel = unit * SIDE.tile + tl.arange(0, SIDE.tile * S.lanes) // S.lanes
        else:
            channel = unit * SIDE.tile + tl.arange(0, SIDE.tile)[None, :]
        if SIDE.width != S.target.width:
            channel = channel // S.target.width * SIDE.width + part
        exists = channel < shape[1]
    return channel, exists


@triton.jit
def plane(tensor: Pointer, shape: tl.tuple, image: tl.tensor, channel: tl.tensor, S: tl.constexpr) -> Pointer:
    """Points at the first pixel. Offsets from there are 32-bit."""
    pixels = shape[2]
    for axis in tl.static_range(3, len(shape)):
        pixels *= shape[axis]
    if S.planar:
        tensor += (image * shape[1] + channel).to(tl.int64) * pixels
    else:
        tensor += image.to(tl.int64) * (pixels * shape[1]) + channel
    return tensor


@triton.jit
def read_source(
    first: Pointer, shape: tl.tuple, row: tl.tensor, strip: tl.tensor, inside: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """What feeds a strip, as it is loaded, with zeros for padding. `row` counts through all the outer axes."""
    return _read(first, shape, row, strip * S.columns.sources, inside, S.source, S)


@triton.jit
def read_target(
    first: Pointer, shape: tl.tuple, row: tl.tensor, strip: tl.tensor, inside: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    return _read(first, shape, row, strip * S.columns.targets, inside, S.target, S)


@triton.jit
def _read(
    first: Pointer, shape: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor,
    SIDE: tl.constexpr, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    width, pitch = shape[len(shape) - 1], 1 if S.planar else shape[1]
    first = first + column * pitch + row * width * pitch
    loaded = ()
    for i in tl.static_range(SIDE.accesses):
        pointer, mask = first + SIDE.start(i) * pitch, inside & within(column + SIDE.start(i), width)
        if SIDE.length(i) > 1:
            pointer, mask = pointer[:, None] + tl.arange(0, SIDE.length(i))[None, :], mask[:, None]
        loaded += (tl.load(pointer, mask, other=0),)
    return loaded


@triton.jit
def write(
    first: Pointer, shape: tl.tuple, row: tl.tensor, strip: tl.tensor, inside: tl.tensor, totals: tl.tuple,
    S: tl.constexpr,
) -> None:  # fmt: skip
    RUN: tl.constexpr = S.target.run
    column = strip * S.columns.targets
    width, pitch = shape[len(shape) - 1], 1 if S.planar else shape[1]
    first = first + column * pitch + row * width * pitch
    for i in tl.static_range(0, S.columns.targets, RUN):
        pointer, mask = first + i * pitch, inside & (column + i < width)
        value = joined(totals, i, RUN, 1).to(first.dtype.element_ty)
        if RUN > 1:
            pointer, mask = pointer[:, None] + tl.arange(0, RUN)[None, :], mask[:, None]
            value = value.reshape(pointer.shape)
        elif S.blocks > 1:
            value = value.permute(1, 0, 2).reshape(pointer.shape)
        tl.store(pointer, value, mask)


@triton.jit
def operands(loaded: tl.tuple, SIDE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """A strip as it was loaded, as one factor for each column."""
    values = ()
    for i in tl.static_range(len(loaded)):
        if S.matrix:
            values += (_by_block(factor(loaded[i], S), S),)
        elif SIDE.length(i) > 1:
            values += _separated(loaded[i].to(tl.float32))
        else:
            values += (loaded[i].to(tl.float32),)
    return values


@triton.jit
def _by_block(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Several blocks are read side by side, in whole cache lines, and multiplied as a batch, each by its own warp."""
    if S.blocks > 1:
        tile = tile.reshape(tile.shape[0], S.blocks, tile.shape[1] // S.blocks).permute(1, 0, 2)
    return tile


@triton.jit
def _separated(run: tl.tensor) -> tl.tuple:
    """A thread holds its whole run, so this and `joined` only rename registers."""
    if run.shape[1] == 2:
        even, odd = run.split()
        columns = (even, odd)
    else:
        even, odd = run.reshape(run.shape[0], run.shape[1] // 2, 2).split()
        evens, odds, columns = _separated(even), _separated(odd), ()
        for i in tl.static_range(len(evens)):
            columns += (evens[i], odds[i])
    return columns


@triton.jit
def joined(columns: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    if COUNT == 1:
        run = columns[FIRST]
    else:
        run = tl.join(joined(columns, FIRST, COUNT // 2, 2 * STEP), joined(columns, FIRST + STEP, COUNT // 2, 2 * STEP))
    return run
