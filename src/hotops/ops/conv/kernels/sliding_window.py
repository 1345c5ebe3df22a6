"""Two-dimensional kernels whose lanes slide down the image, with every weight or weight gradient on the chip.

A step reads a source row once and feeds all the target rows that it reaches. The topmost is then complete. The
weights are read where they lie: a launch to repack them would cost the host more than it saves the device.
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
def convolve_sliding(
    source: Pointer, weight: Pointer, bias: Pointer, target: Pointer,
    mean: Pointer, variance: Pointer, gain: Pointer, shift: Pointer,
    source_shape: tl.tuple, target_shape: tl.tuple, units: int, segments: int, steps: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program finishes the target rows of `steps` steps: one of the image's `segments`."""
    ROWS: tl.constexpr = S.rows
    source_shape, target_shape = revealed_shapes(source_shape, target_shape, S)
    if S.mixed:
        tile, segment = digits(tl.program_id(0), (segments,))
        image, strip, unit = digits(lane_numbers(tile, S), (tl.cdiv(target_shape[3], S.columns.targets), units))
    else:
        tile, segment, unit = digits(tl.program_id(0), (segments, units))
        image, strip = digits(lane_numbers(tile, S), (tl.cdiv(target_shape[3], S.columns.targets),))
    channel, readable = source_channels(unit, 0, source_shape, S)
    out_channel, writable = target_channels(unit, target_shape, S)
    readable, writable = readable & (image < source_shape[0]), writable & (image < source_shape[0])
    origin = first_pixel(source, source_shape, image, channel, S)
    out_origin = first_pixel(target, target_shape, image, out_channel, S)

    top = segment * steps * ROWS.targets
    bottom = tl.minimum(top + steps * ROWS.targets, target_shape[2])
    first = tl.maximum(segment * steps - (ROWS.lowest + ROWS.held - 1) // ROWS.targets, 0)
    last = (bottom - 1 - ROWS.lowest) // ROWS.targets + 1
    stop = tl.maximum(tl.minimum(last, tl.cdiv(source_shape[2], ROWS.sources)), first)

    if S.stages == 0:
        ahead = _read_step(origin, source_shape, first, strip, readable, S)
    weights = ()
    for tap in tl.static_range(ROWS.taps):
        weights += (load_weights(weight, unit, 0, tap * S.columns.taps, source_shape, target_shape, writable, S),)
    fresh = initial_totals(bias if mean is None else None, unit, target_shape, writable, S)
    affine = tile_affine(bias, mean, variance, gain, shift, unit, target_shape, S) if mean is not None else ()
    if mean is not None and not S.matrix:
        # These weights are float32, so they can take the norm in, and the loop is spared its registers.
        weights, fresh = _scaled(weights, affine[0]), (fresh[0] + affine[1],) * len(fresh)
        affine = ()
    held, witness = (fresh,) * (ROWS.held - ROWS.targets), fresh[0]

    for step in tl.range(first, stop, num_stages=max(S.stages, 1)):
        if S.stages == 0:
            loaded, ahead = ahead, _read_step(origin, source_shape, step + 1, strip, readable & (step + 1 < stop), S)
        else:
            loaded = _read_step(origin, source_shape, step, strip, readable, S)
        values, totals = _operands_by_row(loaded, S.source, S), ()
        for slot in tl.static_range(ROWS.held):
            total = held[slot] if slot < len(held) else fresh
            for tap in tl.static_range(ROWS.taps):
                if ROWS.feeder(slot, tap) >= 0:
                    total = convolved(total, values[ROWS.feeder(slot, tap)], weights[tap], S)
            totals += (total,)
        held, witness = _finish_step(
            out_origin, target_shape, step, top, bottom, strip, writable, totals, affine, witness, S
        )

    # Below the image there is nothing to add.
    for step in tl.range(stop, last, num_stages=1):
        totals = held + (fresh,) * ROWS.targets
        held, witness = _finish_step(
            out_origin, target_shape, step, top, bottom, strip, writable, totals, affine, witness, S
        )

    if S.groups > 1:
        if saw_nan(witness):
            for row in range(top, bottom):
                recompute_strip(
                    source, weight, bias, target, mean, variance, gain, shift, source_shape, target_shape,
                    unit, image, (row,), strip, S,
                )  # fmt: skip


@kernel
def correlate_sliding(
    x: Pointer, grad: Pointer, partial: Pointer, bias_partial: Pointer,
    source_shape: tl.tuple, target_shape: tl.tuple, units: int, segments: int, steps: int, tiles: int, shares: int,
    size: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """The weight's gradient. Its window holds rows of `grad`, and a program sums every `shares`-th segment."""
    ROWS: tl.constexpr = S.rows
    KEPT: tl.constexpr = ROWS.held - ROWS.targets
    source_shape, target_shape = revealed_shapes(source_shape, target_shape, S)
    share, unit = digits(tl.program_id(0), (units,))
    channel, exists = source_channels(unit, 0, source_shape, S)
    out_channel, out_exists = target_channels(unit, target_shape, S)
    totals, bias_total = (zero_gradients(S),) * ROWS.taps, zero_bias_gradient(S)
    admit_next_kernel(S.overlap)

    # Hoisting invariants out of this loop would cost more in registers than it saves.
    for turn in tl.range(share, tiles * segments, shares, num_stages=1, disable_licm=True):
        tile, segment = digits(turn, (segments,))
        image, strip = digits(lane_numbers(tile, S), (tl.cdiv(target_shape[3], S.columns.targets),))
        readable, out_readable = exists & (image < source_shape[0]), out_exists & (image < source_shape[0])
        origin = first_pixel(x, source_shape, image, channel, S)
        out_origin = first_pixel(grad, target_shape, image, out_channel, S)
        first = segment * steps
        stop = tl.minimum(first + steps, _last_step(source_shape, target_shape, S))

        if S.stages == 0:
            ahead = _read_step(origin, source_shape, first, strip, readable, S)
            grads_ahead = _read_grads(out_origin, target_shape, first, strip, out_readable, KEPT, ROWS.held, S)
        grads = _read_grads(out_origin, target_shape, first, strip, out_readable, 0, KEPT, S)
        if bias_partial is not None:
            if segment == 0:  # the rows of other segments have entered during a step
                bias_total = _summed_rows(bias_total, grads, S)
        held = _operands_by_row(grads, S.target, S)

        for step in tl.range(first, stop, num_stages=max(S.stages, 1)):
            if S.stages == 0:
                loaded, entering, more = ahead, grads_ahead, step + 1 < stop
                ahead = _read_step(origin, source_shape, step + 1, strip, readable & more, S)
                grads_ahead = _read_grads(
                    out_origin, target_shape, step + 1, strip, out_readable & more, KEPT, ROWS.held, S
                )
            else:
                loaded = _read_step(origin, source_shape, step, strip, readable, S)
                entering = _read_grads(out_origin, target_shape, step, strip, out_readable, KEPT, ROWS.held, S)
            if bias_partial is not None:
                bias_total = _summed_rows(bias_total, entering, S)
            values, sums = _operands_by_row(loaded, S.source, S), ()
            rows = held + _operands_by_row(entering, S.target, S)
            for tap in tl.static_range(ROWS.taps):
                total = totals[tap]
                for slot in tl.static_range(ROWS.held):
                    if ROWS.feeder(slot, tap) >= 0:
                        total = correlated(total, values[ROWS.feeder(slot, tap)], rows[slot], S)
                sums += (total,)
            totals, held = sums, rows[ROWS.targets :]

    partial += share.to(tl.int64) * (size // 16 * 16)
    for tap in tl.static_range(ROWS.taps):
        store_partial(partial, totals[tap], unit, 0, tap * S.columns.taps, target_shape[1], S)
    if bias_partial is not None:
        store_bias_partial(bias_partial + share * target_shape[1], bias_total, unit, target_shape, S)


@triton.jit
def _last_step(source_shape: tl.tuple, target_shape: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """By then every row of the input, and of the output's gradient, has been read."""
    unread = target_shape[2] - (S.rows.lowest + S.rows.held - S.rows.targets)
    return tl.maximum(tl.cdiv(source_shape[2], S.rows.sources), tl.cdiv(unread, S.rows.targets))


@triton.jit
def _read_step(
    origin: Pointer, shape: tl.tuple, step: tl.tensor, strip: tl.tensor, inside: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    rows = ()
    for i in tl.static_range(S.rows.sources):
        row = step * S.rows.sources + i
        rows += (read_source(origin, shape, row, strip, inside & (row < shape[2]), S),)
    return rows


@triton.jit
def _read_grads(
    origin: Pointer, shape: tl.tuple, step: tl.tensor, strip: tl.tensor, inside: tl.tensor,
    FIRST: tl.constexpr, STOP: tl.constexpr, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    rows = ()
    for slot in tl.static_range(FIRST, STOP):
        row = step * S.rows.targets + S.rows.lowest + slot
        exists = inside & within(row, shape[2])
        rows += (read_target(origin, shape, row, strip, exists, S),)
    return rows


@triton.jit
def _finish_step(
    origin: Pointer, shape: tl.tuple, step: tl.tensor, top: tl.tensor, bottom: tl.tensor, strip: tl.tensor,
    inside: tl.tensor, totals: tl.tuple, affine: tl.tuple, witness: tl.tensor, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Writes the complete rows, and returns the others."""
    for slot in tl.static_range(S.rows.targets):
        row = step * S.rows.targets + S.rows.lowest + slot
        is_ours = inside & (row >= top) & (row < bottom)
        write_strip(origin, shape, row, strip, is_ours, totals[slot], affine, S)
        witness = nan_witness(witness, totals[slot], S)
    return totals[S.rows.targets :], witness


@triton.jit
def _scaled(weights: tl.tuple, scale: tl.tensor) -> tl.tuple:
    rows = ()
    for i in tl.static_range(len(weights)):
        row = ()
        for tap in tl.static_range(len(weights[i])):
            row += (weights[i][tap] * scale,)
        rows += (row,)
    return rows


@triton.jit
def _operands_by_row(rows: tl.tuple, SIDE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Triton 3.6 takes calls whose tuples only nest differently for the same call. `SIDE` tells these apart."""
    values = ()
    for i in tl.static_range(len(rows)):
        values += (operands(rows[i], SIDE, S),)
    return values


@triton.jit
def _summed_rows(total: tl.tensor, rows: tl.tuple, S: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(len(rows)):
        total = add_to_bias(total, rows[i], S)
    return total
