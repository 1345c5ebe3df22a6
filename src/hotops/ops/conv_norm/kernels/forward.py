"""The convolution, with the norm, the residual and the activation in its epilogue.

With no stats, each program works out its part from the norm's tensors, as a cached scale and shift could go stale.
"""

import triton
import triton.language as tl

from hotops.ops.conv_norm.kernels import tiles
from hotops.ops.core.kernels import activated, is_cut
from hotops.ops.dense.kernels import epilogue, patches
from hotops.ops.norm.kernels import channels
from hotops.ops.norm.kernels.tiles import last_tile_first
from hotops.runtime.jit import Pointer, await_previous_kernel, kernel


@kernel
def stream_normalized(
    x: Pointer, w: Pointer, residual: Pointer, stats: Pointer, y: Pointer, bits: Pointer,
    conv_bias: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    eps: float, slope: float, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """For a 1 x 1 filter and few inputs. A program keeps its channels' weights, and the rows stream past them.

    That nearly halves the time of a program for each tile, which has one step and nothing to overlap its loads with.
    """
    M, N, K = tiles.extent_of(sizes)
    first = tl.program_id(0) * S.columns
    n, k = tiles.across(first, S.columns), tiles.down(0, S.depth)
    weights = tl.load(w + (n * K + k), (n < N) & (k < K), other=0)
    scale, shift = _affine(stats, conv_bias, weight, bias, running_mean, running_var, eps, n, N)
    count = tl.cdiv(M, S.rows)
    for turn in tl.range(tl.program_id(1), count, tl.num_programs(1), num_stages=S.stages):
        row = tiles.down((count - 1 - turn) * S.rows, S.rows)  # the last rows are the likeliest to be in L2
        values = tiles.load_input(x, row, tiles.across(0, S.depth), sizes, S)
        z = tl.fma(tiles.product(values, weights, tl.zeros((S.rows, S.columns), tl.float32), S), scale, shift)
        if residual is not None:
            z += tiles.load(residual, row, n, M, N).to(tl.float32)
        _store(y, bits, z, slope, row, first, M, N, S)


@kernel
def convolve_normalized(
    x: Pointer, w: Pointer, residual: Pointer, stats: Pointer, y: Pointer, bits: Pointer,
    conv_bias: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    eps: float, slope: float, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """For any filter. A program makes one tile."""
    M, N, _ = tiles.extent_of(sizes)
    first_row, block = last_tile_first(N, S)
    row, n = tiles.down(first_row, S.rows), tiles.across(block * S.columns, S.columns)
    if residual is not None:  # it arrives while the product is made
        shortcut = tiles.load(residual, row, n, M, N)
    z = tiles.convolved(x, w, row, n, sizes, S)
    scale, shift = _affine(stats, conv_bias, weight, bias, running_mean, running_var, eps, n, N)
    z = tl.fma(z, scale, shift)
    if residual is not None:
        z += shortcut.to(tl.float32)
    _store(y, bits, z, slope, row, block * S.columns, M, N, S)


@kernel
def convolve_dense_normalized(
    x: Pointer, w: Pointer, residual: Pointer, y: Pointer,
    conv_bias: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    eps: float, slope: float, sizes: tl.tuple, routes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """For running statistics. `sizes`, `routes` and `S` are dense convolution's."""
    n, outputs = patches.outputs_of(sizes, S)
    if S.splits > 1:  # so short a program would wait for these, and it has registers to spare
        await_previous_kernel(S.overlap)
        scale, shift = _affine(None, conv_bias, weight, bias, running_mean, running_var, eps, n, outputs)
    totals, pixels = patches.convolved(x, w, sizes[1], sizes, routes, S)
    if S.splits == 1:
        scale, shift = _affine(None, conv_bias, weight, bias, running_mean, running_var, eps, n, outputs)
    z = tl.fma(totals[0], scale, shift)
    z = epilogue.finished(z, None, residual, None, sizes[2], slope, 1, pixels[0], n, outputs, S)
    epilogue.store(y, sizes[2], z, pixels[0], n, outputs, S)


@triton.jit
def _affine(
    stats: Pointer, conv_bias: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    eps: float, n: tl.tensor, N: int,
) -> tl.tuple:  # fmt: skip
    """The norm as a scale and a shift. A third vector, for the mean, would cost 32 registers."""
    if stats is None:
        state = channels.load_state(weight, bias, running_mean, running_var, n, N)
        entries = channels.stats_rows(state, state[2] - channels.load(conv_bias, n, N), state[3], eps)
    else:
        entries = channels.load_stats(stats, n, N)
    return entries[2], entries[3] - entries[0] * entries[2]


@triton.jit
def _store(
    y: Pointer, bits: Pointer, z: tl.tensor, slope: float, row: tl.tensor, first: int, M: int, N: int, S: tl.constexpr
) -> None:
    if bits is not None:
        tiles.store_bits(bits, is_cut(z, S), row, first, M, N)
    tiles.store(y, activated(z, slope, S), row, tiles.across(first, S.columns), M, N)
