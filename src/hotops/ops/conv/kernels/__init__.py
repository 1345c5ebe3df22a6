"""The building blocks of convolution's kernels: addressing a strip of pixels, and its multiply-adds.

    sliding_window  two dimensions and a small filter. Each pixel is read once for all the rows that it feeds
    direct          any rank and filter, a row of taps at a time. On the matrix units, an implicit GEMM
    banded          a large depthwise filter, as a banded (Toeplitz) matrix on the matrix units
    epilogue        a batch norm with running statistics, and an activation, on the sums of any of those
    nonfinite       keeps a NaN or an infinity from the outputs that it is no term of

Transposition, and the last step of each gradient, are in `core.convolution.kernels`.

Only the arithmetic differs between a depthwise kernel and a grouped one. `S` is always a `config.KernelConfig`. A
channels-last tile has a row for each lane and a column for each channel. A contiguous one is flat, with a thread for
each pair. A *unit* is a program's share of the target's channels.
"""

import triton
import triton.language as tl

from hotops.ops.conv.kernels.epilogue import affine_of, finished
from hotops.ops.core.kernels import size_of
from hotops.runtime.jit import Pointer, factor, within


@triton.jit
def revealed_shapes(source: tl.tuple, target: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The shapes, rounded so that the compiler sees what divides their channels and widths."""
    return revealed_shape(source, S.source.vector, S.source.run), revealed_shape(target, S.target.vector, S.target.run)


@triton.jit
def revealed_shape(hidden: tl.tuple, VECTOR: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    shape = (size_of(hidden[0]), size_of(hidden[1], VECTOR))
    for axis in tl.static_range(2, len(hidden) - 1):
        shape += (size_of(hidden[axis]),)
    return shape + (size_of(hidden[len(hidden) - 1], RUN),)


@triton.jit
def lane_numbers(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, S.target.tile * S.lanes) % S.lanes if S.contiguous else tl.arange(0, S.lanes)[:, None]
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
        if S.contiguous:
            channel = unit * SIDE.tile + tl.arange(0, SIDE.tile * S.lanes) // S.lanes
        else:
            channel = unit * SIDE.tile + tl.arange(0, SIDE.tile)[None, :]
        if SIDE.width != S.target.width:
            channel = channel // S.target.width * SIDE.width + part
        exists = channel < shape[1]
    return channel, exists


@triton.jit
def first_pixel(tensor: Pointer, shape: tl.tuple, image: tl.tensor, channel: tl.tensor, S: tl.constexpr) -> Pointer:
    """Points at the first pixel. Offsets from there are 32-bit."""
    pixels = shape[2]
    for axis in tl.static_range(3, len(shape)):
        pixels *= shape[axis]
    if S.contiguous:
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
    width, pitch = shape[len(shape) - 1], 1 if S.contiguous else shape[1]
    first = first + column * pitch + row * width * pitch
    loaded = ()
    for i in tl.static_range(SIDE.accesses):
        pointer, mask = first + SIDE.start(i) * pitch, inside & within(column + SIDE.start(i), width)
        if SIDE.length(i) > 1:
            pointer, mask = pointer[:, None] + tl.arange(0, SIDE.length(i))[None, :], mask[:, None]
        loaded += (tl.load(pointer, mask, other=0),)
    return loaded


@triton.jit
def write_strip(
    first: Pointer, shape: tl.tuple, row: tl.tensor, strip: tl.tensor, inside: tl.tensor, totals: tl.tuple,
    affine: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    RUN: tl.constexpr = S.target.run
    column = strip * S.columns.targets
    width, pitch = shape[len(shape) - 1], 1 if S.contiguous else shape[1]
    first = first + column * pitch + row * width * pitch
    for i in tl.static_range(0, S.columns.targets, RUN):
        pointer, mask = first + i * pitch, inside & (column + i < width)
        results = ()
        for j in tl.static_range(RUN):
            results += (finished(totals[i + j], affine, S.epilogue),)
        value = joined(results, 0, RUN, 1).to(first.dtype.element_ty)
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


@triton.jit
def initial_totals(bias: Pointer, unit: tl.tensor, shape: tl.tuple, inside: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A strip's totals before any tap."""
    if S.blocks > 1:
        total = tl.zeros((S.blocks, S.lanes, S.target.tile), tl.float32)
    else:
        total = tl.zeros(inside.shape, tl.float32)
    if bias is not None:
        channel, exists = target_channels(unit, shape, S)
        value = tl.load(bias + channel, exists if S.matrix else inside, other=0).to(tl.float32)
        total += value.reshape(S.blocks, 1, S.target.tile) if S.blocks > 1 else value
    return (total,) * S.columns.targets


@triton.jit
def tile_affine(
    bias: Pointer, mean: Pointer, variance: Pointer, gain: Pointer, shift: Pointer, unit: tl.tensor, shape: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`affine_of` the target's channels, to go with a strip's totals."""
    affine = affine_of(bias, mean, variance, gain, shift, target_channels(unit, shape, S)[0], shape[1], S.epilogue)
    if S.blocks > 1:
        affine = affine[0].reshape(S.blocks, 1, S.target.tile), affine[1].reshape(S.blocks, 1, S.target.tile)
    return affine


@triton.jit
def load_weights(
    weight: Pointer, unit: tl.tensor, chunk: tl.tensor, first: tl.tensor, source: tl.tuple, target: tl.tuple,
    inside: tl.tensor, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights of a row of taps, from the `first`. Narrow groups come as a block-diagonal matrix."""
    outputs = source[1] if S.columns.transposed else target[1]
    if S.matrix:
        k = chunk * S.source.tile + tl.arange(0, S.source.tile)[:, None]
        n = unit % S.splits * S.target.tile + tl.arange(0, S.target.tile)[None, :]
        block = unit // S.splits * S.blocks
        if S.blocks > 1:
            k, n, block = k[None, :, :], n[None, :, :], block + tl.arange(0, S.blocks)[:, None, None]
        weight, inside = weight_entry(weight, block, k, n, outputs, S)
    elif S.columns.transposed:
        weight += source_channels(unit, chunk, source, S)[0] * S.filters.output_step
    else:
        weight += target_channels(unit, target, S)[0] * S.filters.output_step
    step, found = S.filters.tap_step if S.filters.tap_step else outputs, ()
    weight += first * step
    for tap in tl.static_range(S.columns.taps):
        if S.matrix:
            found += (factor(tl.load(weight + tap * step, inside, other=0), S),)
        else:
            found += (factor(tl.load(weight + tap * step, inside), S),)
    return found


@triton.jit
def weight_entry(
    weight: Pointer, block: tl.tensor, k: tl.tensor, n: tl.tensor, outputs: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The first tap's weight from a block's source channel `k` to its target channel `n`, and whether there is one."""
    F: tl.constexpr = S.filters
    row, column = (k, n) if S.columns.transposed else (n, k)
    output, group = block * (S.groups * F.outputs) + row, row // F.outputs
    exists = (row < S.groups * F.outputs) & (output < outputs)
    if S.groups > 1:
        exists, column = exists & (column // F.inputs == group), column - group * F.inputs
    else:
        exists &= column < F.inputs
    return weight + output * F.output_step + column, exists


@triton.jit
def convolved(totals: tl.tuple, values: tl.tuple, row: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Adds a source strip, through one `row` of weights, to a target strip."""
    sums = ()
    for column in tl.static_range(S.columns.targets):
        total = totals[column]
        for tap in tl.static_range(S.columns.taps):
            if S.feeder(column, tap) >= 0:
                if S.matrix:
                    total = tl.dot(values[S.feeder(column, tap)], row[tap], total, input_precision=S.precision)
                else:
                    total = tl.fma(values[S.feeder(column, tap)], row[tap], total)
        sums += (total,)
    return sums


@triton.jit
def zero_gradients(S: tl.constexpr) -> tl.tuple:
    """A row of taps' totals, before any pixel."""
    total = tl.zeros((S.target.tile, S.source.tile), tl.float32) if S.matrix else zero_bias_gradient(S)
    return (total,) * S.columns.taps


@triton.jit
def zero_bias_gradient(S: tl.constexpr) -> tl.tensor:
    return tl.zeros((S.target.tile * S.lanes,) if S.contiguous else (S.lanes, S.target.tile), tl.float32)


@triton.jit
def correlated(totals: tl.tuple, values: tl.tuple, grads: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Adds what a strip of the input and one of the output's gradient give to a row of taps' gradients."""
    sums = ()
    for tap in tl.static_range(S.columns.taps):
        # In float32 a strip is summed apart, as one long chain would round more than PyTorch's sums do.
        total = tl.zeros_like(totals[tap]) if S.exact else totals[tap]
        for column in tl.static_range(S.columns.targets):
            if S.matrix:
                total = tl.dot(grads[column].T, values[S.feeder(column, tap)], total, input_precision=S.precision)
            else:
                total = tl.fma(grads[column], values[S.feeder(column, tap)], total)
        sums += (tl.fma(total, 1.0, totals[tap]) if S.exact else total,)  # Triton would fold a plain sum into the dot
    return sums


@triton.jit
def add_to_bias(total: tl.tensor, loaded: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Adds a strip of the output's gradient, as it was loaded, to the bias's."""
    columns = loaded if S.matrix else operands(loaded, S.target, S)
    for i in tl.static_range(len(columns)):
        total += columns[i].to(tl.float32)
    return total


@triton.jit
def store_partial(
    partial: Pointer, totals: tl.tuple, unit: tl.tensor, chunk: tl.tensor, first: tl.tensor, count: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a row of taps' gradients as `Packing` lays them out. `count` is the output's channels."""
    if S.matrix:
        n = unit % S.splits * S.target.tile + tl.arange(0, S.target.tile)[:, None]
        k = chunk * S.source.tile + tl.arange(0, S.source.tile)[None, :]
        partial += unit // S.splits * (S.taps * S.source.padded * S.target.padded) + n * S.source.padded + k
        for tap in tl.static_range(S.columns.taps):
            tl.store(partial + (first + tap) * (S.source.padded * S.target.padded), totals[tap])
    else:
        # In one store, as Triton's time to compile grows with their number.
        SLOTS: tl.constexpr = S.columns.slots
        channel, tap = unit * S.target.tile + tl.arange(0, S.target.tile)[:, None], tl.arange(0, SLOTS)[None, :]
        row = joined(totals + (totals[0],) * (SLOTS - S.columns.taps), 0, SLOTS, 1)
        if S.contiguous:
            row, place = tl.sum(row.reshape(S.target.tile, S.lanes, SLOTS), 1), channel * S.taps + first + tap
        else:
            row, place = tl.sum(row.reshape(S.lanes, S.target.tile, SLOTS), 0), (first + tap) * count + channel
        tl.store(partial + place, row, (channel < count) & (tap < S.columns.taps))


@triton.jit
def store_bias_partial(partial: Pointer, total: tl.tensor, unit: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> None:
    if S.contiguous:
        channel = unit * S.target.tile + tl.arange(0, S.target.tile)
        tl.store(partial + channel, tl.sum(total.reshape(S.target.tile, S.lanes), 1), channel < shape[1])
    else:
        channel, exists = target_channels(unit, shape, S)
        tl.store(partial + channel, tl.sum(total, 0)[None, :], exists)
