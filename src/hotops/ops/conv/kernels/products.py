"""The arithmetic, which is all that differs between a depthwise kernel and one on the matrix units."""

import triton
import triton.language as tl

from hotops.ops.conv.kernels.strips import joined, operands, source_channels, target_channels
from hotops.runtime.jit import Pointer, factor


@triton.jit
def initial(bias: Pointer, unit: tl.tensor, shape: tl.tuple, inside: tl.tensor, S: tl.constexpr) -> tl.tuple:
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
def weights(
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
        weight, inside = entry(weight, block, k, n, outputs, S)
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
def entry(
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
def no_gradients(S: tl.constexpr) -> tl.tuple:
    """A row of taps' totals, before any pixel."""
    total = tl.zeros((S.target.tile, S.source.tile), tl.float32) if S.matrix else no_bias_gradient(S)
    return (total,) * S.columns.taps


@triton.jit
def no_bias_gradient(S: tl.constexpr) -> tl.tensor:
    return tl.zeros((S.target.tile * S.lanes,) if S.planar else (S.lanes, S.target.tile), tl.float32)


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
def summed(total: tl.tensor, loaded: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Adds a strip of the output's gradient, as it was loaded, to the bias's."""
    columns = loaded if S.matrix else operands(loaded, S.target, S)
    for i in tl.static_range(len(columns)):
        total += columns[i].to(tl.float32)
    return total


@triton.jit
def deposit(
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
        if S.planar:
            row, place = tl.sum(row.reshape(S.target.tile, S.lanes, SLOTS), 1), channel * S.taps + first + tap
        else:
            row, place = tl.sum(row.reshape(S.lanes, S.target.tile, SLOTS), 0), (first + tap) * count + channel
        tl.store(partial + place, row, (channel < count) & (tap < S.columns.taps))


@triton.jit
def deposit_bias(partial: Pointer, total: tl.tensor, unit: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> None:
    if S.planar:
        channel = unit * S.target.tile + tl.arange(0, S.target.tile)
        tl.store(partial + channel, tl.sum(total.reshape(S.target.tile, S.lanes), 1), channel < shape[1])
    else:
        channel, exists = target_channels(unit, shape, S)
        tl.store(partial + channel, tl.sum(total, 0)[None, :], exists)
