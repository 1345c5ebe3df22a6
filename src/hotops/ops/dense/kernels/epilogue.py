"""What follows a convolution's sums: inside its kernel, or after the vendor's.

`n` is a row vector of channels, and `pixels` are a column vector and which of those exist.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import activated, merge_moments, pool_moments, size_of, through
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, digits, kernel, quotient


@kernel
def apply_epilogue(
    source: Pointer, bias: Pointer, residual: Pointer, target: Pointer, before: Pointer, pitches: tl.tuple,
    slope: float, gain: float, count: int, channels: int, S: tl.constexpr,
) -> None:  # fmt: skip
    channels = channels // S.target_vector * S.target_vector
    tile, block = digits(tl.program_id(0), (tl.cdiv(channels, S.outputs),))
    pixel, n = tile * S.pixels + tl.arange(0, S.pixels)[:, None], block * S.outputs + tl.arange(0, S.outputs)[None, :]
    pixels = pixel, pixel < count
    await_previous_kernel(S.overlap)
    z = load(source, pitches[0], pixels, n, channels, S)
    y = finished(z, bias, residual, before, pitches[1], slope, gain, pixels, n, channels, S)
    store(target, pitches[2], y, pixels, n, channels, S)


@kernel
def differentiate_epilogue(
    grad: Pointer, y: Pointer, z_grad: Pointer, partials: Pointer, pitches: tl.tuple,
    slope: float, gain: float, count: int, channels: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """A ReLU's output is cut where its input is. `partials` gets this program's share of the bias's gradient."""
    channels = channels // S.target_vector * S.target_vector
    blocks = tl.cdiv(channels, S.outputs)
    share, block = digits(tl.program_id(0), (blocks,))
    n, total = block * S.outputs + tl.arange(0, S.outputs)[None, :], tl.zeros((S.pixels, S.outputs), tl.float32)
    await_previous_kernel(S.overlap)
    admit_next_kernel(S.overlap)
    for first in range(share * S.pixels, count, quotient(tl.num_programs(0), blocks) * S.pixels):
        pixel = first + tl.arange(0, S.pixels)[:, None]
        pixels = pixel, pixel < count
        g = load(grad, pitches[0], pixels, n, channels, S) * gain
        if y is not None:
            g = through(g, load(y, pitches[1], pixels, n, channels, S), slope, S)
        if z_grad is not None:
            tl.store(z_grad + (pixel * channels + n), g, (pixel < count) & (n < channels))
        total += g
    if partials is not None:
        tl.store(partials + (share * channels + n), tl.sum(total, 0, keep_dims=True), n < channels)


@kernel
def merge_tile_moments(
    moments: Pointer, stats: Pointer, tiles: int, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """A program for each channel. Of a batch norm's `stats`, it writes the mean and the variance."""
    channel, channels = tl.program_id(0) + tl.arange(0, 1), tl.num_programs(0)
    count, mean, squares = _merged(moments, channel, tiles, tiles, BLOCK, OVERLAP)
    tl.store(stats + channel, mean)
    tl.store(stats + 4 * channels + channel, squares / count)


@kernel
def merge_sample_moments(
    moments: Pointer, merged: Pointer, tiles: int, channels: int, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """A program for each channel of each sample, which has that many `tiles`. `merged` is [samples, 3, channels]."""
    sample, channel = digits(tl.program_id(0) + tl.arange(0, 1), (channels,))
    pitch = quotient(tl.num_programs(0), channels) * tiles
    found = _merged(moments + sample * tiles, channel, tiles, pitch, BLOCK, OVERLAP)
    for i in tl.static_range(3):
        tl.store(merged + ((3 * sample + i) * channels + channel), found[i])


@triton.jit
def _merged(
    moments: Pointer, channel: tl.tensor, tiles: int, pitch: int, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> tl.tuple:
    """A channel's moments over the first `tiles` of `pitch` columns."""
    zeros = tl.zeros((BLOCK,), tl.float32)
    pooled = zeros, zeros, zeros
    await_previous_kernel(OVERLAP)
    for first in range(0, tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)
        means = moments + (1 + 2 * channel) * pitch + tile
        count = tl.load(moments + tile, tile < tiles, other=0)
        found = count, tl.load(means, tile < tiles, other=0), tl.load(means + pitch, tile < tiles, other=0)
        pooled = pool_moments(pooled, found)
    return merge_moments(tl.sum(pooled[0], 0, keep_dims=True), pooled[0], pooled[1], pooled[2])


@triton.jit
def store_moments(
    moments: Pointer, y: tl.tensor, inside: tl.tensor, n: tl.tensor, channels: tl.tensor, PHASE: tl.constexpr,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """`moments` has a column for each phase of each tile: a count, and each channel's mean and squared deviations."""
    blocks = tl.cdiv(channels, S.outputs)
    tile, tiles = quotient(tl.program_id(0), blocks), quotient(tl.num_programs(0), blocks)
    tile, tiles = tile * S.phases + PHASE, tiles * S.phases
    count, y = tl.sum(inside.to(tl.float32)), _widened(y, S)
    if count == y.shape[0]:  # most tiles, which then spend nothing on masks
        mean = tl.sum(y, 0, keep_dims=True) * (1 / y.shape[0])
        deviations = y - mean
        squares = tl.sum(deviations * deviations, 0, keep_dims=True)
    else:
        y = tl.where(inside, y, 0.0)
        mean = tl.sum(y, 0, keep_dims=True) / tl.maximum(count, 1.0)
        deviations = tl.fma(inside.to(tl.float32), -mean, y)
        squares = tl.sum(deviations * deviations, 0, keep_dims=True)
    means = moments + (1 + 2 * n) * tiles + tile
    tl.store(moments + tile + n, count, n == 0)
    tl.store(means, mean, n < channels)
    tl.store(means + tiles, squares, n < channels)


@triton.jit
def _widened(y: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Left to itself, NVIDIA's compiler would round to bfloat16 one by one, at a fraction of the speed of pairs."""
    if S.nvidia and y.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", [y], tl.float32, is_pure=True, pack=2
        )
    else:
        return y.to(tl.float32)


@triton.jit
def finished(
    z: tl.tensor, bias: Pointer, residual: Pointer, before: Pointer, pitch: tl.tensor, slope: float, gain: float,
    pixels: tl.tuple, n: tl.tensor, channels: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if bias is not None:
        z += tl.load(bias + n, n < channels).to(tl.float32)
    if residual is not None and not S.adds_last:
        z += load(residual, pitch, pixels, n, channels, S)
    if before is not None:
        tl.store(before + (pixels[0] * channels + n), z, pixels[1] & (n < channels))
    z = activated(z, slope, S)
    if S.adds_last:
        z = z * gain + load(residual, pitch, pixels, n, channels, S)
    return z


@triton.jit
def load(
    images: Pointer, pitch: tl.tensor, pixels: tl.tuple, n: tl.tensor, channels: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    at = pixels[0] * size_of(pitch, S.target_vector) + n
    return tl.load(images + at, pixels[1] & (n < channels), other=0).to(tl.float32)


@triton.jit
def store(
    images: Pointer, pitch: tl.tensor, y: tl.tensor, pixels: tl.tuple, n: tl.tensor, channels: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(images + (pixels[0] * size_of(pitch, S.target_vector) + n), y, pixels[1] & (n < channels))
