"""Large depthwise filters on the matrix units, for contiguous images. `B` is a `bands.BandedConfig`.

Such a filter is bound by multiply-adds. As a banded matrix it is mostly zeros, but the matrix units are 15 times as
fast. A product covers several rows of output, so that each row of input is read fewer times.

Shapes have five axes, and a *place* is an image, a slice, a row and a column.
"""

import triton
import triton.language as tl

from hotops.ops.conv.kernels import revealed_shape
from hotops.ops.conv.kernels.epilogue import affine_of, finished
from hotops.ops.conv.kernels.nonfinite import saw_nan
from hotops.runtime.jit import Pointer, digits, factor, kernel, within


@kernel
def spread_filters(weight: Pointer, bands: Pointer, B: tl.constexpr) -> None:
    """Makes a matrix of each row of each filter: a patch's columns by its field's."""
    channel, row = tl.program_id(0) // B.filter_rows, tl.program_id(0) % B.filter_rows
    column, term = tl.arange(0, B.patch[2])[:, None], tl.arange(0, B.field[2])[None, :]
    tap = term - B.lead + B.padding[2] - column
    values = tl.load(_tap(weight, channel, row * B.taps[2] + tap, B), within(tap, B.taps[2]), 0.0)
    tl.store(bands + tl.program_id(0).to(tl.int64) * (B.patch[2] * B.field[2]) + (column * B.field[2] + term), values)


@kernel
def convolve_banded(
    source: Pointer, weight: Pointer, bands: Pointer, bias: Pointer, target: Pointer,
    mean: Pointer, variance: Pointer, gain: Pointer, shift: Pointer,
    source_shape: tl.tuple, target_shape: tl.tuple, boxes: int, B: tl.constexpr,
) -> None:  # fmt: skip
    source_shape, target_shape = _shapes(source_shape, target_shape, B)
    channel, box = digits(tl.program_id(0), (boxes,))
    corner = _corners(box, tl.arange(0, B.patches)[:, None], target_shape, B)
    output = _unravelled(tl.arange(0, B.outputs)[None, :], B.patch)
    bands += channel.to(tl.int64) * (B.filter_rows * B.patch[2] * B.field[2])
    start = 0.0 if bias is None else tl.load(bias + channel).to(tl.float32)
    affine = ()
    if mean is not None:
        affine = affine_of(None, mean, variance, gain, shift, channel, target_shape[1], B.epilogue)

    total = tl.zeros((B.patches, B.outputs), tl.float32)
    for step in range(B.steps):
        term = step * B.terms + tl.arange(0, B.terms)
        fields = _read_fields(source, source_shape, channel, corner, term[None, :], B)
        depth, row, column = _unravelled(term[:, None], B.field)
        depth, row = depth - output[0], row - output[1]
        entry = ((depth * B.taps[1] + row) * B.patch[2] + output[2]) * B.field[2] + column
        band = tl.load(bands + entry, within(depth, B.taps[0]) & within(row, B.taps[1]), 0.0)
        total = tl.dot(fields, factor(band, B), total)
    offset, inside = _locate(target_shape, channel, corner, output)
    tl.store(target + offset, finished(total + start, affine, B.epilogue), inside)

    if saw_nan(total):  # perhaps from a zero, beside the band, times an input that is not finite
        _recompute(source, weight, start, affine, target, source_shape, target_shape, channel, corner, B)


@kernel
def correlate_banded(
    source: Pointer, grad: Pointer, partial: Pointer,
    source_shape: tl.tuple, target_shape: tl.tuple, boxes: int, shares: int, size: int, B: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of the bands, whose diagonals add up to the filter's. Each row of a patch leaves a part of it."""
    source_shape, target_shape = _shapes(source_shape, target_shape, B)
    channel, share, step = digits(tl.program_id(0), (shares, B.steps))
    term = step * B.terms + tl.arange(0, B.terms)[None, :]
    output = _unravelled(tl.arange(0, B.outputs)[None, :], B.patch)

    total = tl.zeros((B.terms, B.outputs), tl.float32)
    for box in range(share, boxes, shares):
        corner = _corners(box, tl.arange(0, B.patches)[:, None], target_shape, B)
        fields = _read_fields(source, source_shape, channel, corner, term, B)
        offset, inside = _locate(target_shape, channel, corner, output)
        total = tl.dot(fields.T, factor(tl.load(grad + offset, inside, 0.0), B), total)

    LINES: tl.constexpr = B.terms // B.field[2]
    PARTS: tl.constexpr = B.patch[0] * B.patch[1]
    diagonal = tl.arange(0, B.field[2])[None, :, None]
    along = diagonal + output[2][None]
    skewed = tl.gather(
        tl.reshape(total, (LINES, B.field[2], B.outputs)),
        tl.broadcast_to(along % B.field[2], (LINES, B.field[2], B.outputs)),
        1,
    )
    part = tl.arange(0, PARTS)[None, None, :]
    line = step * LINES + tl.arange(0, LINES)[:, None, None]
    depth, row = line // B.field[1] - part // B.patch[1], line % B.field[1] - part % B.patch[1]
    partial += (share * PARTS + part).to(tl.int64) * size
    partial += (channel * B.filter_rows + depth * B.taps[1] + row) * B.taps[2]
    # Only where a patch is as wide as its field are there bands below the main diagonal. They have wrapped around.
    for wraps in tl.static_range(2 if B.lead < B.padding[2] else 1):
        sums = tl.reshape(tl.where(along // B.field[2] == wraps, skewed, 0.0), (LINES, B.field[2], PARTS, B.patch[2]))
        tap = diagonal - wraps * B.field[2] - B.lead + B.padding[2]
        exists = within(depth, B.taps[0]) & within(row, B.taps[1]) & within(tap, B.taps[2])
        tl.store(partial + tap, tl.sum(sums, 3), exists)


@triton.jit
def _recompute(
    source: Pointer, weight: Pointer, start: tl.tensor, affine: tl.tuple, target: Pointer, source_shape: tl.tuple,
    target_shape: tl.tuple, channel: tl.tensor, corner: tl.tuple, B: tl.constexpr,
) -> None:  # fmt: skip
    """The program's patches again, a tap at a time."""
    for first in range(0, B.outputs, 8):
        output = _unravelled(first + tl.arange(0, 8)[None, :], B.patch)
        total = tl.zeros((B.patches, 8), tl.float32) + start
        for tap in tl.range(B.filter_rows * B.taps[2], num_stages=1):
            at, shift = _unravelled(tap, B.taps), ()
            for axis in tl.static_range(3):
                shift += (output[axis] + at[axis] - B.padding[axis],)
            offset, inside = _locate(source_shape, channel, corner, shift)
            gain = tl.load(_tap(weight, channel, tap, B)).to(tl.float32)
            total += tl.where(inside, tl.load(source + offset, inside).to(tl.float32) * gain, 0.0)
        offset, inside = _locate(target_shape, channel, corner, output)
        tl.store(target + offset, finished(total, affine, B.epilogue), inside)


@triton.jit
def _read_fields(
    source: Pointer, shape: tl.tuple, channel: tl.tensor, corner: tl.tuple, term: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    depth, row, column = _unravelled(term, B.field)
    offset, inside = _locate(shape, channel, corner, (depth - B.padding[0], row - B.padding[1], column - B.lead))
    return factor(tl.load(source + offset, inside & (depth < B.field[0]), 0.0), B)


@triton.jit
def _corners(box: tl.tensor, patch: tl.tensor, shape: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """The first place of each patch of a box."""
    counts = ()
    for axis in tl.static_range(3):
        counts += (tl.cdiv(shape[2 + axis], B.box[1 + axis] * B.patch[axis]),)
    outer, inner = digits(box, counts), digits(patch, (B.box[1], B.box[2], B.box[3]))
    corner = (outer[0] * B.box[0] + inner[0],)
    for axis in tl.static_range(3):
        corner += ((outer[1 + axis] * B.box[1 + axis] + inner[1 + axis]) * B.patch[axis],)
    return corner


@triton.jit
def _locate(shape: tl.tuple, channel: tl.tensor, corner: tl.tuple, shift: tl.tuple) -> tl.tuple:
    """The offsets of the places that far from the corners, and which of them exist."""
    first, inside = corner[0] * shape[1] + channel, corner[0] < shape[0]
    further = 0
    for axis in tl.static_range(3):
        first, further = first * shape[2 + axis] + corner[1 + axis], further * shape[2 + axis] + shift[axis]
        inside &= within(corner[1 + axis] + shift[axis], shape[2 + axis])
    return first + further, inside


@triton.jit
def _unravelled(i: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Unlike `digits`, it lets the compiler see that the last runs in whole vectors."""
    return i // (SIZES[1] * SIZES[2]), i // SIZES[2] % SIZES[1], i % SIZES[2]


@triton.jit
def _tap(weight: Pointer, channel: tl.tensor, tap: tl.tensor, B: tl.constexpr) -> Pointer:
    TAPS: tl.constexpr = B.filter_rows * B.taps[2]
    return weight + channel * TAPS + (TAPS - 1 - tap if B.flipped else tap)


@triton.jit
def _shapes(source: tl.tuple, target: tl.tuple, B: tl.constexpr) -> tl.tuple:
    return revealed_shape(source, 1, B.source_vector), revealed_shape(target, 1, B.target_vector)
