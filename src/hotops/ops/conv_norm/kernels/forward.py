"""The convolution, with the norm, the residual and the activation in its epilogue."""

import triton.language as tl

from hotops.ops.conv_norm.kernels import tiles
from hotops.ops.norm.kernels import channels, moments
from hotops.ops.norm.kernels.activations import activated, is_cut
from hotops.ops.norm.kernels.tiles import last_tile_first
from hotops.runtime.jit import Pointer, kernel


@kernel
def convolve_normalized(
    x: Pointer, w: Pointer, residual: Pointer, table: Pointer, y: Pointer, bits: Pointer,
    conv_bias: Pointer, weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer,
    eps: float, slope: float, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """With no table, each program works out its part from the norm's tensors: a fold that was kept could go stale."""
    M, N, _ = tiles.extent_of(sizes)
    first_row, block = last_tile_first(N, S)
    row, n = tiles.down(first_row, S.rows), tiles.across(block * S.columns, S.columns)
    if residual is not None:  # it arrives while the product is made
        shortcut = tiles.load(residual, row, n, M, N)
    z = tiles.convolved(x, w, row, n, sizes, S)

    if table is None:
        state = moments.load_state(weight, bias, running_mean, running_var, n, N)
        entries = moments.table_rows(state, state[2] - channels.load(conv_bias, n, N), state[3], eps)
    else:
        entries = channels.load_table(table, n, N)
    mean, scale, shift = entries[0], entries[2], entries[3]
    z = tl.fma(z, scale, shift - mean * scale)  # a third vector would cost 32 registers
    if residual is not None:
        z += shortcut.to(tl.float32)
    if bits is not None:
        tiles.store_bits(bits, is_cut(z, S), row, block * S.columns, M, N)
    tiles.store(y, activated(z, slope, S), row, n, M, N)
