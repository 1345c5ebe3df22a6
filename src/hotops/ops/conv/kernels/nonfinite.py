"""Noticing a NaN that a matrix's zeros may have spread, and computing that strip again without them."""

import triton
import triton.language as tl

from hotops.ops.conv.kernels import first_pixel, target_channels, weight_entry
from hotops.ops.conv.kernels.epilogue import affine_of, finished
from hotops.runtime.jit import Pointer, factor, within


@triton.jit
def nan_witness(witness: tl.tensor, totals: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """A running sum of results, which is NaN once any has been. It tells whether to `recompute_strip`."""
    if S.groups > 1:
        for i in tl.static_range(len(totals)):
            witness += totals[i]
    return witness


@triton.jit
def saw_nan(witness: tl.tensor) -> tl.tensor:
    """Also orders the program's earlier stores before its later ones."""
    tl.debug_barrier()
    return tl.max((witness != witness).to(tl.int32)) > 0


@triton.jit
def recompute_strip(
    source: Pointer, weight: Pointer, bias: Pointer, target: Pointer,
    mean: Pointer, variance: Pointer, gain: Pointer, shift: Pointer, source_shape: tl.tuple, target_shape: tl.tuple,
    unit: tl.tensor, image: tl.tensor, outer: tl.tuple, strip: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Computes a strip again, slowly, from only the products that belong to it. `outer` has its outer coordinates.

    The zeros of a block-diagonal matrix would spread a NaN or an infinity to the other groups of the block.
    """
    GROUP_IN: tl.constexpr = S.source.width // S.groups
    channel, exists = target_channels(unit, target_shape, S)
    outputs = source_shape[1] if S.columns.transposed else target_shape[1]
    block, n = channel // S.target.width, channel % S.target.width
    for offset in range(S.columns.targets):
        position = outer + (strip * S.columns.targets + offset,)
        inside, pixel = exists & (image < target_shape[0]), 0
        for axis in tl.static_range(len(position)):
            inside &= position[axis] < target_shape[2 + axis]
            pixel = pixel * target_shape[2 + axis] + position[axis]

        total = tl.zeros(inside.shape, tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, exists).to(tl.float32)
        for turn in tl.range(S.taps * GROUP_IN, num_stages=1):
            tap, k = turn // GROUP_IN, n // (S.target.width // S.groups) * GROUP_IN + turn % GROUP_IN
            place, reached = _source_pixel(position, tap, source_shape, S)
            first = first_pixel(source, source_shape, image, block * S.source.width + k, S)
            value = tl.load(first + place * source_shape[1], inside & reached, other=0)
            factors = tl.load(weight_entry(weight, block, k, n, outputs, S)[0] + tap * S.filters.tap_step, exists)
            total += tl.where(reached, factor(value, S).to(tl.float32) * factor(factors, S).to(tl.float32), 0)
        affine = ()
        if mean is not None:  # read any earlier, it would cost the whole kernel registers
            affine = affine_of(None, mean, variance, gain, shift, channel, target_shape[1], S.epilogue)
        total = finished(total, affine, S.epilogue)
        tl.store(first_pixel(target, target_shape, image, channel, S) + pixel * target_shape[1], total, inside)


@triton.jit
def _source_pixel(position: tl.tuple, tap: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> tl.tuple:
    pixel, step, reached = 0, 1, True
    for axis in tl.static_range(len(position) - 1, -1, -1):
        shift, tap = tap % S.axes[axis].taps * S.axes[axis].dilation - S.axes[axis].padding, tap // S.axes[axis].taps
        if S.columns.transposed:
            index = (position[axis] - shift) // S.axes[axis].stride
            reached &= index * S.axes[axis].stride == position[axis] - shift
        else:
            index = position[axis] * S.axes[axis].stride + shift
        reached &= within(index, shape[2 + axis])
        pixel, step = pixel + index * step, step * shape[2 + axis]
    return pixel, reached
