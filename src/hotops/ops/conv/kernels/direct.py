"""Direct convolution, for any rank and filter. It takes a row of taps at a time, and leaves reuse to the cache.

Where a row of taps is not unrolled, the columns' axis is a dummy. On the matrix units that is an implicit GEMM.
"""

import triton
import triton.language as tl

from hotops.ops.conv.kernels import (
    add_to_bias,
    convolved,
    correlated,
    first_pixel,
    initial_totals,
    lane_numbers,
    load_weights,
    operands,
    read_source,
    read_target,
    revealed_shapes,
    source_channels,
    store_bias_partial,
    store_partial,
    target_channels,
    tile_affine,
    write_strip,
    zero_bias_gradient,
    zero_gradients,
)
from hotops.ops.conv.kernels.nonfinite import nan_witness, recompute_strip, saw_nan
from hotops.runtime.jit import Pointer, admit_next_kernel, digits, kernel, within


@kernel
def convolve_direct(
    source: Pointer, weight: Pointer, bias: Pointer, target: Pointer,
    mean: Pointer, variance: Pointer, gain: Pointer, shift: Pointer,
    source_shape: tl.tuple, target_shape: tl.tuple, units: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """A lane finishes one strip. Under a transposed stride a program's lanes share a *phase*, and so their taps."""
    source_shape, target_shape = revealed_shapes(source_shape, target_shape, S)
    if S.mixed:
        tile, phases = digits(tl.program_id(0), (S.phases,))
        lane, unit = digits(lane_numbers(tile, S), (units,))
    else:
        tile, phases, unit = digits(tl.program_id(0), (S.phases, units))
        lane = lane_numbers(tile, S)
    place = digits(lane, _stretches(target_shape, S))
    image, strip = place[0], place[1 + S.outer]
    out_channel, writable = target_channels(unit, target_shape, S)

    position, reaches, turns, inside = (), (), S.chunks, image < source_shape[0]
    for axis in tl.static_range(S.outer - 1, -1, -1):
        phase, phases = phases % S.axes[axis].targets, phases // S.axes[axis].targets
        position = (place[1 + axis] * S.axes[axis].targets + phase,) + position
        reaches = (_reach(place[1 + axis], phase, S.axes[axis]),) + reaches
        turns *= reaches[0][0]
        inside &= position[0] < target_shape[2 + axis]
    writable &= inside

    totals = initial_totals(bias if mean is None else None, unit, target_shape, writable, S)
    for turn in tl.range(turns, num_stages=max(S.stages, 1)):
        chunk = turn % S.chunks
        channel, readable = source_channels(unit, chunk, source_shape, S)
        row, tap, reached = _turn(turn // S.chunks, reaches, source_shape, S)
        origin = first_pixel(source, source_shape, image, channel, S)
        loaded = read_source(origin, source_shape, row, strip, readable & inside & reached, S)
        weights = load_weights(weight, unit, chunk, tap, source_shape, target_shape, writable, S)
        totals = convolved(totals, operands(loaded, S.source, S), weights, S)

    affine = tile_affine(bias, mean, variance, gain, shift, unit, target_shape, S) if mean is not None else ()
    out_origin = first_pixel(target, target_shape, image, out_channel, S)
    write_strip(out_origin, target_shape, _row(position, target_shape), strip, writable, totals, affine, S)
    if S.groups > 1:
        if saw_nan(nan_witness(totals[0], totals, S)):
            recompute_strip(
                source, weight, bias, target, mean, variance, gain, shift, source_shape, target_shape,
                unit, image, position, strip, S,
            )  # fmt: skip


@kernel
def correlate_direct(
    x: Pointer, grad: Pointer, partial: Pointer, bias_partial: Pointer,
    source_shape: tl.tuple, target_shape: tl.tuple, units: int, tiles: int, shares: int, size: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one row of taps' gradients over every `shares`-th tile."""
    CHUNKS: tl.constexpr = S.chunks if S.matrix else 1
    source_shape, target_shape = revealed_shapes(source_shape, target_shape, S)
    share, unit, taps, chunk = digits(tl.program_id(0), (units, S.taps // S.columns.taps, CHUNKS))
    channel, exists = source_channels(unit, chunk, source_shape, S)
    out_channel, out_exists = target_channels(unit, target_shape, S)
    stretches = _stretches(target_shape, S)
    place, leap = digits(lane_numbers(share, S), stretches), digits(shares * S.lanes, stretches)
    totals, bias_total = zero_gradients(S), zero_bias_gradient(S)
    admit_next_kernel(S.overlap)

    for _ in tl.range(share, tiles, shares, num_stages=max(S.stages, 1)):
        image, strip, position, reaches = place[0], place[1 + S.outer], (), ()
        for axis in tl.static_range(S.outer):
            position += (place[1 + axis],)
            reaches += (_reach(place[1 + axis], 0, S.axes[axis]),)
        row, _tap, reached = _turn(taps, reaches, source_shape, S)
        inside = image < source_shape[0]
        origin = first_pixel(x, source_shape, image, channel, S)
        loaded = read_source(origin, source_shape, row, strip, exists & inside & reached, S)
        origin, row = first_pixel(grad, target_shape, image, out_channel, S), _row(position, target_shape)
        grads = read_target(origin, target_shape, row, strip, out_exists & inside, S)
        totals = correlated(totals, operands(loaded, S.source, S), operands(grads, S.target, S), S)
        if bias_partial is not None:
            bias_total = add_to_bias(bias_total, grads, S)
        place = _added(place, leap, stretches)

    partial += share.to(tl.int64) * (size // 16 * 16)
    store_partial(partial, totals, unit, chunk, taps * S.columns.taps, target_shape[1], S)
    if bias_partial is not None:
        if taps + chunk == 0:
            store_bias_partial(bias_partial + share * target_shape[1], bias_total, unit, target_shape, S)


@triton.jit
def _stretches(shape: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """How many lanes an image has along each axis."""
    counts = ()
    for axis in tl.static_range(S.outer + 1):
        counts += (tl.cdiv(shape[2 + axis], S.axes[axis].targets),)
    return counts


@triton.jit
def _reach(stretch: tl.tensor, phase: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """How many taps feed a target along one axis, the first of them, and that one's source."""
    if AXIS.targets == 1:
        count, tap, source = AXIS.taps, 0, stretch * AXIS.sources + AXIS.source(0, 0)
    else:
        # Solves tap * dilation = ahead, modulo the stride.
        ahead, common = phase + AXIS.padding, AXIS.stride // AXIS.period
        tap = ahead // common * AXIS.inverse % AXIS.period
        count = tl.where(ahead % common == 0, (AXIS.taps - tap + AXIS.period - 1) // AXIS.period, 0)
        source = stretch + (ahead - tap * AXIS.dilation) // AXIS.stride
    return count, tap, source


@triton.jit
def _turn(turn: tl.tensor, reaches: tl.tuple, shape: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The source row of one turn, the first tap of its row of taps, and whether that row is in the image."""
    row, rows, tap, taps, reached = 0, 1, 0, S.columns.taps, True
    for axis in tl.static_range(S.outer - 1, -1, -1):
        own, turn = (turn % reaches[axis][0], turn // reaches[axis][0]) if axis else (turn, turn)
        index = reaches[axis][2] + own * S.axes[axis].hop
        reached &= within(index, shape[2 + axis])
        row, rows = row + index * rows, rows * shape[2 + axis]
        tap, taps = tap + (reaches[axis][1] + own * S.axes[axis].period) * taps, taps * S.axes[axis].taps
    return row, tap, reached


@triton.jit
def _row(position: tl.tuple, shape: tl.tuple) -> tl.tensor:
    row = 0
    for axis in tl.static_range(len(position)):
        row = row * shape[2 + axis] + position[axis]
    return row


@triton.jit
def _added(a: tl.tuple, b: tl.tuple, bases: tl.tuple) -> tl.tuple:
    """The sum of two numbers in `digits`, which saves a division for each axis."""
    total, carry = (), 0
    for i in tl.static_range(len(bases), 0, -1):
        digit = a[i] + b[i] + carry
        carry = (digit >= bases[i - 1]).to(tl.int32)
        total = (digit - carry * bases[i - 1],) + total
    return (a[0] + b[0] + carry,) + total
