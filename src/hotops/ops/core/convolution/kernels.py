"""The launches around a pass's own: transposition to the layout that it needs, and the last step of each gradient.

Past the edge of the output's gradient, a pass reads zeros, and zero times a NaN or an infinity is NaN. A check inside
the pass would lengthen its loop by up to a sixth. So the last step looks for that, and then computes term by term.
Each of its `axes` is an `Axis` and the count of its outputs, and `strides` are a weight's: output, input and tap.
"""

import triton
import triton.language as tl

from hotops.runtime.jit import (
    Pointer,
    await_previous_kernel,
    digits,
    kernel,
    quotient,
    revealed,
    revealed_sizes,
    within,
)

SIZE, TAPS, OUTPUTS = map(tl.constexpr, (0, 1, 5))


@kernel
def transpose(
    source: Pointer, target: Pointer, rows: int, columns: int,
    ROW_VECTOR: tl.constexpr, COLUMN_VECTOR: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A batch of matrices. The vectors divide their sizes."""
    rows, columns = rows // ROW_VECTOR * ROW_VECTOR, columns // COLUMN_VECTOR * COLUMN_VECTOR
    matrix, down, across = digits(tl.program_id(0), (tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)))
    row, column = down * TILE + tl.arange(0, TILE)[:, None], across * TILE + tl.arange(0, TILE)[None, :]
    first, inside = matrix.to(tl.int64) * (rows * columns), (row < rows) & (column < columns)
    tl.store(target + first + (column * rows + row), tl.load(source + first + (row * columns + column), inside), inside)


@kernel
def combine_weights(
    partial: Pointer, bias_partial: Pointer, weight_grad: Pointer, bias_grad: Pointer, x: Pointer, grad: Pointer,
    pitches: tl.tuple, packing: tl.tuple, strides: tl.tuple, axes: tl.tuple, batch: int, groups: int, size: int,
    shares: int, SHARES: tl.constexpr, BLOCK: tl.constexpr, CONTIGUOUS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the shares' sums, always in the same order. The programs after the weight's do the bias.

    `packing` is a `Packing`. `pitches` are the channels of `x` and `grad`, or of the tensors that they are slices of.
    """
    size = size // 16 * 16
    first, programs = tl.program_id(0) * BLOCK, tl.cdiv(size, BLOCK)
    channels, taps, rows, columns, block_out, group_out, group_in = revealed_sizes(packing)
    await_previous_kernel(OVERLAP)
    if first < size:
        entry = first + tl.arange(0, BLOCK)
        block, tap, n, k = digits(entry, (taps, rows, columns))
        output, input = block * block_out + n, k - quotient(n, group_out) * group_in
        exists = (entry < size) & (n < block_out) & (output < channels) & within(input, group_in)
        offset = output * revealed(strides[0]) + input * revealed(strides[1]) + tap * revealed(strides[2])
        total = _total(partial, entry, size, shares, SHARES)
        tl.store(weight_grad + offset, total, exists)

        is_nan = exists & (total != total)
        if tl.max(is_nan.to(tl.int32)) > 0:
            x_pitch, grad_pitch = revealed_sizes(pitches)
            inputs = x, (output // (channels // groups) * group_in + input)[None, :], x_pitch
            exact = _correlated(inputs, (grad, output[None, :], grad_pitch), tap, is_nan, axes, batch, CONTIGUOUS)
            tl.store(weight_grad + offset, exact, is_nan)
    elif bias_grad is not None:
        channel = first - programs * BLOCK + tl.arange(0, BLOCK)
        tl.store(bias_grad + channel, _total(bias_partial, channel, channels, shares, SHARES), channel < channels)


@kernel
def mend_input_gradient(
    grad: Pointer, weight: Pointer, x_grad: Pointer, strides: tl.tuple, axes: tl.tuple, batch: int, group_in: int,
    group_out: int, BLOCK: tl.constexpr, CONTIGUOUS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each of the input's channels. It has nothing to do if that channel's weights are finite."""
    channel, channels = tl.program_id(0), tl.num_programs(0)
    pixels, all_taps, out_pixels = _product(axes, SIZE), _product(axes, TAPS), _product(axes, OUTPUTS)
    output, output_step, tap_step = channel // group_in * group_out, revealed(strides[0]), revealed(strides[2])
    weight += output * output_step + channel % group_in * revealed(strides[1])
    await_previous_kernel(OVERLAP)
    finite = tl.full((BLOCK,), 1, tl.int32)
    for first in range(0, group_out * all_taps, BLOCK):
        ks, tap_of_each = digits(first + tl.arange(0, BLOCK), (all_taps,))
        gains = tl.load(weight + ks * output_step + tap_of_each * tap_step, ks < group_out, other=0).to(tl.float32)
        finite = tl.where(tl.abs(gains) < float("inf"), finite, 0)

    for first in range(0, tl.where(tl.min(finite) == 0, batch * pixels, 0), BLOCK):
        image, pixel = digits(first + tl.arange(0, BLOCK), (pixels,))
        total = tl.zeros((BLOCK,), tl.float32)
        for term in range(group_out * all_taps):
            k, tap = term // all_taps, term % all_taps
            inside, out_pixel, step, later, later_taps = image < batch, 0, 1, pixel, tap
            for axis in tl.static_range(len(axes) - 1, -1, -1):
                size, taps, stride, padding, dilation, outputs = revealed_sizes(axes[axis])
                start = later % size + padding - later_taps % taps * dilation
                inside &= (start % stride == 0) & within(start // stride, outputs)
                out_pixel, step = out_pixel + start // stride * step, step * outputs
                later, later_taps = later // size, later_taps // taps
            source = _at((grad, output + k, channels // group_in * group_out), image, out_pixel, out_pixels, CONTIGUOUS)
            gain = tl.load(weight + k * output_step + tap * tap_step).to(tl.float32)
            total += tl.where(inside, tl.load(source, inside).to(tl.float32) * gain, 0.0)
        tl.store(_at((x_grad, channel, channels), image, pixel, pixels, CONTIGUOUS), total, image < batch)


@triton.jit
def _total(partial: Pointer, entry: tl.tensor, size: tl.tensor, shares: tl.tensor, SHARES: tl.constexpr) -> tl.tensor:
    total = tl.zeros((SHARES, entry.shape[0]), tl.float32)
    for first in range(0, shares, SHARES):
        share = first + tl.arange(0, SHARES)[:, None]
        inside = (share < shares) & (entry < size)[None, :]
        total += tl.load(partial + share.to(tl.int64) * size + entry[None, :], inside, other=0)
    return tl.sum(total, 0)


@triton.jit
def _correlated(
    x: tl.tuple, grad: tl.tuple, tap: tl.tensor, wanted: tl.tensor, axes: tl.tuple, batch: int, CONTIGUOUS: tl.constexpr
) -> tl.tensor:
    """Some weights' gradients. It stops once all are NaN: images vary fastest, so one that overflowed is soon met."""
    AT_ONCE: tl.constexpr = max(1, 256 // tap.shape[0])
    pixels, out_pixels = _product(axes, SIZE), _product(axes, OUTPUTS)
    total, start, terms = tl.zeros(tap.shape, tl.float32), pixels * 0, batch * out_pixels
    while start < terms:
        sums, stop = tl.zeros((AT_ONCE, tap.shape[0]), tl.float32), tl.minimum(start + 64 * AT_ONCE, terms)
        for first in range(start, stop, AT_ONCE):
            out_pixel, image = digits(first + tl.arange(0, AT_ONCE)[:, None], (batch,))
            inside = wanted[None, :] & (out_pixel < out_pixels)
            pixel, step, later, later_taps = 0, 1, out_pixel, tap[None, :]
            for axis in tl.static_range(len(axes) - 1, -1, -1):
                size, taps, stride, padding, dilation, outputs = revealed_sizes(axes[axis])
                index = later % outputs * stride + later_taps % taps * dilation - padding
                inside, pixel, step = inside & within(index, size), pixel + index * step, step * size
                later, later_taps = later // outputs, later_taps // taps
            value = tl.load(_at(x, image, pixel, pixels, CONTIGUOUS), inside, other=0).to(tl.float32)
            sums += value * tl.load(_at(grad, image, out_pixel, out_pixels, CONTIGUOUS), inside, other=0).to(tl.float32)
        total += tl.sum(sums, 0)
        start = tl.where(tl.max((wanted & (total == total)).to(tl.int32)) > 0, stop, terms)
    return total


@triton.jit
def _at(images: tl.tuple, image: tl.tensor, pixel: tl.tensor, pixels: tl.tensor, CONTIGUOUS: tl.constexpr) -> Pointer:
    """`images` are a tensor, a channel of it, and its count of channels."""
    tensor, channel, channels = images
    offset = channel * pixels + pixel if CONTIGUOUS else pixel * channels + channel
    return tensor + (image.to(tl.int64) * (pixels * channels) + offset)


@triton.jit
def _product(axes: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    product = 1
    for axis in tl.static_range(len(axes)):
        product *= revealed(axes[axis][FIELD]).to(tl.int32)
    return product
