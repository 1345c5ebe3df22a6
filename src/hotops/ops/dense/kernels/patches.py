"""Dense convolution as an implicit GEMM whose loads are shared among taps. `S` is a `config.Config`.

With few output channels, a plain implicit GEMM waits for L2, from which it reads each pixel once for every tap. Here a
lane owns a patch of pixels, and a 4 x 1 patch of a 3 x 3 filter reads each 4.5 times in place of 9.

Triton waits for a product whose sum feeds another in the same turn of a loop. So the forward pass stacks a patch's
pixels, which only renames registers, and makes one tall product for each tap.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import size_of
from hotops.ops.dense.kernels.epilogue import finished, store, store_moments
from hotops.runtime.jit import (
    Pointer,
    admit_next_kernel,
    await_previous_kernel,
    digits,
    factor,
    kernel,
    quotient,
    revealed_sizes,
    within,
)

SOURCES, TARGETS, PLACES, TAPS, ADVANCE, PHASES, ORIGIN, HOP, SKIP = map(tl.constexpr, range(9))
"""A `Route`'s fields."""


@kernel
def convolve_dense(
    source: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, target: Pointer, before: Pointer,
    moments: Pointer, pitches: tl.tuple, slope: float, gain: float, sizes: tl.tuple, routes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """`pitches` are the source's, the residual's and the target's. `before` gets the activation's input."""
    n, outputs = outputs_of(sizes, S)
    totals, pixels = convolved(source, weight, pitches[0], sizes, routes, S)
    for phase in tl.static_range(S.phases):
        y = finished(totals[phase], bias, residual, before, pitches[1], slope, gain, pixels[phase], n, outputs, S)
        store(target, pitches[2], y, pixels[phase], n, outputs, S)
        if moments is not None:
            store_moments(moments, y.to(target.dtype.element_ty), pixels[phase][1], n, outputs, phase, S)


@triton.jit
def outputs_of(sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The channels that this program of the forward pass makes, and how many there are in all."""
    outputs = _sizes(sizes, S)[2]
    return digits(tl.program_id(0), (tl.cdiv(outputs, S.outputs),))[1] * S.outputs + tl.arange(0, S.outputs)[
        None, :
    ], outputs


@triton.jit
def convolved(
    source: Pointer, weight: Pointer, pitch: tl.tensor, sizes: tl.tuple, routes: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """This program's sums for each unrolled phase, and their rows' pixels."""
    batch, inputs, outputs = _sizes(sizes, S)
    routes, pitch = _routes(routes, S), size_of(pitch, S.source_vector)
    slices, _, columns = routes
    column_phases = columns[PHASES] if S.loops_over_columns else 1
    tile, slice_phase, column_phase, block = digits(
        tl.program_id(0), (slices[PHASES], column_phases, tl.cdiv(outputs, S.outputs))
    )
    place = _place(_unpadded(tile * S.lanes + tl.arange(0, S.lanes)[:, None], tile, batch, routes, S), routes, S)
    n = block * S.outputs + tl.arange(0, S.outputs)[None, :]
    slice_taps, column_taps = _taps_of(slice_phase, slices), 1
    if S.loops_over_columns:
        column_taps = _taps_of(column_phase, columns)
    runs, taps = slice_taps * column_taps * (inputs // S.run), slices[TAPS] * S.rows.taps * columns[TAPS]
    loop = runs, tl.maximum(column_taps, 1), inputs  # a phase may have no taps

    totals = (tl.zeros(S.sums, tl.float32),) * S.phases
    await_previous_kernel(S.overlap)
    admit_next_kernel(S.overlap)
    for first in tl.range(0, tl.maximum(runs, 1), S.terms // S.run, num_stages=S.stages):
        terms = _terms(tl.arange(0, S.terms)[None, :], first, loop, S)
        values = _read_sources(source, pitch, batch, place, terms, routes, S)
        i, j, channel, exists = _terms(tl.arange(0, S.terms)[:, None], first, loop, S)
        tap = (slice_phase + i * slices[PHASES]) * S.rows.taps * columns[TAPS] + column_phase + j * column_phases
        if S.transposed:
            at, step = (channel * taps + tap) * outputs + n, outputs
        else:
            at, step = (n * taps + tap) * inputs + channel, inputs
        filters = ()
        for k in tl.static_range(S.taps):
            filters += (factor(tl.load(weight + _tap(k, routes, S) * step + at, exists & (n < outputs), other=0), S),)
        summed = ()
        for phase in tl.static_range(S.phases):
            total = totals[phase]
            for k in tl.static_range(S.taps):
                if S.feeder(phase, 0, k) >= 0:
                    total = _product(_stacked(values, phase, k, 0, S.cells, S), filters[k], total, S)
            summed += (total,)
        totals = summed

    row = tl.arange(0, S.cells * S.lanes)[:, None]
    place, sums, pixels = _place(_unpadded(tile * S.lanes + row % S.lanes, tile, batch, routes, S), routes, S), (), ()
    for phase in tl.static_range(S.phases):
        sums += (tl.sum(totals[phase], 0) if S.splits > 1 else totals[phase],)
        phases = slice_phase, phase // S.columns.period, column_phase + phase % S.columns.period
        pixels += (_target_pixel(place, row // S.lanes, phases, batch, routes, S),)
    return sums, pixels


@kernel
def correlate_dense(
    source: Pointer, target: Pointer, partials: Pointer, pitches: tl.tuple,
    tiles: int, shares: int, size: int, sizes: tl.tuple, routes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """A share of the weight's gradient, as [taps, outputs, inputs]. One of the two tensors is a gradient."""
    batch, inputs, outputs = _sizes(sizes, S)
    routes = _routes(routes, S)
    slices, _, columns = routes
    column_taps = columns[TAPS] if S.loops_over_columns else 1
    runs = slices[TAPS] * column_taps * (inputs // S.run)
    share, step, block = digits(tl.program_id(0), (tl.cdiv(runs * S.run, S.terms), tl.cdiv(outputs, S.outputs)))
    terms = _terms(tl.arange(0, S.terms)[:, None], step * (S.terms // S.run), (runs, column_taps, inputs), S)
    n = block * S.outputs + tl.arange(0, S.outputs)[None, :]
    source_pitch, target_pitch = size_of(pitches[0], S.source_vector), size_of(pitches[1], S.target_vector)

    totals = (tl.zeros((S.terms, S.outputs), tl.float32),) * S.taps
    await_previous_kernel(S.overlap)
    admit_next_kernel(S.overlap)
    for turn in tl.range(tl.maximum(quotient(tiles - share + shares - 1, shares), 1), num_stages=S.stages):
        first = (share + turn * shares) * S.lanes
        place = _place(first + tl.arange(0, S.lanes)[None, :], routes, S)
        values = _read_sources(source, source_pitch, batch, place, terms, routes, S)
        place, others = _place(first + tl.arange(0, S.lanes)[:, None], routes, S), ()
        for cell in tl.static_range(S.cells):
            pixel, inside = _target_pixel(place, cell, (0, 0, 0), batch, routes, S)
            others += (factor(tl.load(target + (pixel * target_pitch + n), inside & (n < outputs), other=0), S),)
        summed = ()
        for k in tl.static_range(S.taps):
            total = totals[k]
            for cell in tl.static_range(S.cells):
                total = _product(values[S.feeder(0, cell, k)], others[cell], total, S)
            summed += (total,)
        totals = summed

    i, j, channel, exists = terms
    partials += share.to(tl.int64) * (size // 16 * 16)
    at = channel * outputs + n if S.transposed else n * inputs + channel
    for k in tl.static_range(S.taps):
        tap = i * S.rows.taps * columns[TAPS] + j + _tap(k, routes, S)
        tl.store(partials + (tap * (inputs * outputs) + at), totals[k], exists & (n < outputs))


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.splits > 1:
        a = a.reshape(a.shape[0], S.splits, S.terms // S.splits).permute(1, 0, 2)
        b = b.reshape(S.splits, S.terms // S.splits, S.outputs)
    return tl.dot(a, b, total, input_precision=S.precision)


@triton.jit
def _stacked(
    values: tl.tuple, PHASE: tl.constexpr, TAP: tl.constexpr, FIRST: tl.constexpr, CELLS: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """What that tap takes to those cells, one above the other."""
    if CELLS == 1:
        return values[S.feeder(PHASE, FIRST, TAP)]
    else:
        upper = _stacked(values, PHASE, TAP, FIRST, CELLS // 2, S)
        lower = _stacked(values, PHASE, TAP, FIRST + CELLS // 2, CELLS // 2, S)
        return tl.join(upper, lower).permute(2, 0, 1).reshape(CELLS * S.lanes, S.terms)


@triton.jit
def _sizes(sizes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    return size_of(sizes[0]), size_of(sizes[1], S.source_vector), size_of(sizes[2], S.target_vector)


@triton.jit
def _routes(routes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    found = ()
    for axis in tl.static_range(3):
        given, route = revealed_sizes(routes[axis]), ()
        for field in tl.static_range(len(given)):
            route += (given[field] if S.route(axis, field) < 0 else tl.full((), S.route(axis, field), tl.int32),)
        found += (route,)
    return found


@triton.jit
def _taps_of(phase: tl.tensor, route: tl.tuple) -> tl.tensor:
    return quotient(route[TAPS] - phase + route[PHASES] - 1, route[PHASES])


@triton.jit
def _tap(k: tl.constexpr, routes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """How far an unrolled tap is from the first, in the filter."""
    return k // S.columns.taps * routes[2][TAPS] + k % S.columns.taps


@triton.jit
def _place(lane: tl.tensor, routes: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The image, and the place of the patch's first pixel along each axis."""
    slices, rows, columns = routes
    image, slice, row, column = digits(lane, (slices[PLACES], rows[PLACES], columns[PLACES]))
    return image, slice, _spread(row, rows[HOP], S.rows.cells), _spread(column, columns[HOP], S.columns.cells)


@triton.jit
def _unpadded(lane: tl.tensor, tile: tl.tensor, batch: tl.tensor, routes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Where each sample starts a new tile, the lanes that it leaves over go past the batch, and so do nothing."""
    if S.by_sample:
        places = routes[0][PLACES] * routes[1][PLACES] * routes[2][PLACES]
        tiles = tl.cdiv(places, S.lanes)
        image = quotient(tile, tiles)
        lane -= image * (tiles * S.lanes - places)
        lane = tl.where(lane < (image + 1) * places, lane, batch * places)
    return lane


@triton.jit
def _spread(patch: tl.tensor, spacing: tl.tensor, CELLS: tl.constexpr) -> tl.tensor:
    return patch if CELLS == 1 else patch + quotient(patch, spacing) * spacing * (CELLS - 1)


@triton.jit
def _terms(term: tl.tensor, first: tl.tensor, loop: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Each term's looped tap among the slices and the columns, its channel, and whether it exists.

    `loop` has the counts of runs, of looped column taps and of inputs.
    """
    runs, column_taps, inputs = loop
    run, i, j = first + term // S.run, 0, 0
    chunk = run
    if S.loops_over_taps:
        j, chunk = digits(run, (inputs // S.run,))
    if S.is_volume:
        i, j = digits(j, (column_taps,))
    if S.transposed:  # so that neighbouring runs are neighbours in memory
        j = column_taps - 1 - j
    return i, j, chunk * S.run + term % S.run, run < runs


@triton.jit
def _read_sources(
    source: Pointer, pitch: tl.tensor, batch: tl.tensor, place: tl.tuple, terms: tl.tuple, routes: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A matrix of lanes and terms for each pixel that feeds a patch, with zeros for padding."""
    slices, rows, columns = routes
    i, j, channel, exists = terms
    slice = place[1] * slices[ADVANCE] + slices[ORIGIN] + i * slices[HOP]
    row = place[2] * rows[ADVANCE] + rows[ORIGIN]
    column = place[3] * columns[ADVANCE] + columns[ORIGIN] + j * columns[HOP]
    inside = (place[0] < batch) & exists & within(slice, slices[SOURCES])
    at = (((place[0] * slices[SOURCES] + slice) * rows[SOURCES] + row) * columns[SOURCES] + column) * pitch + channel
    values = ()
    for read in tl.static_range(S.reads):
        down, across = S.offset(read, 0) * rows[HOP], S.offset(read, 1) * columns[HOP]
        mask = inside & within(column + across, columns[SOURCES]) & within(row + down, rows[SOURCES])
        values += (factor(tl.load(source + (at + (down * columns[SOURCES] + across) * pitch), mask, other=0), S),)
    return values


@triton.jit
def _target_pixel(
    place: tl.tuple, cell: tl.tensor, phases: tl.tuple, batch: tl.tensor, routes: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """The number of a patch's pixel, and whether it exists."""
    pixel, inside = place[0], place[0] < batch
    further = 0, cell // S.columns.cells * routes[1][HOP], cell % S.columns.cells * routes[2][HOP]
    for axis in tl.static_range(3):
        index = (place[1 + axis] + further[axis]) * routes[axis][PHASES] + phases[axis] - routes[axis][SKIP]
        pixel, inside = pixel * routes[axis][TARGETS] + index, inside & within(index, routes[axis][TARGETS])
    return pixel, inside
