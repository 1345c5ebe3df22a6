"""Batch norm's backward kernels.

With `g` the gradient at ReLU's input, the input's gradient is `scale * (g - fit)`, where `fit` is the
least-squares line through `g` against `x - mean`: that part of `g` would only move the batch's
statistics. Running statistics do not move, so in eval mode there is no fit.
"""

import triton
import triton.language as tl

from hotops.ops.norm.kernels import tiles
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel


@triton.jit
def _before_relu(
    grad: Pointer,
    other_grad: Pointer,
    mask: Pointer,
    centred: tl.tensor,
    entries: tl.tuple,
    tile: tl.tuple,
    RELU: tl.constexpr,
) -> tl.tensor:
    """Adds the output's two gradients, and zeroes what ReLU cut: by `mask`, or under `RELU` by recomputing."""
    g = tiles.load(grad, tile)
    if other_grad is not None:
        g += tiles.load(other_grad, tile)
    if mask is not None:
        g = tl.where(tiles.load_mask(mask, tile), 0.0, g)
    if RELU:
        _, _, scale, shift = entries
        g = tl.where(tl.fma(centred, scale, shift) <= 0, 0.0, g)
    return g


@triton.jit
def _sums(
    x: Pointer,
    grad: Pointer,
    other_grad: Pointer,
    mask: Pointer,
    residual_grad: Pointer,
    entries: tl.tuple,
    rows: int,
    channels: int,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """The sums of `g` and of `g * (x - mean)` over this program's share of the rows."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    moment = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in tl.range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS, num_stages=STAGES):
        tile = tiles.tile_at(first_row, rows, tl.program_id(0) * COLUMNS, channels, ROWS, COLUMNS)
        centred = tiles.load(x, tile) - entries[0]
        g = _before_relu(grad, other_grad, mask, centred, entries, tile, RELU)
        tiles.store(residual_grad, tile, g)
        total += g
        moment += g * centred
    return tl.sum(total, 0, keep_dims=True), tl.sum(moment, 0, keep_dims=True)


@triton.jit
def _add_partials(partials: Pointer, c: tl.tensor, channels: int, splits: int, SPLITS: tl.constexpr) -> tl.tuple:
    total, moment = tiles.load_partials(partials, c, channels, splits, SPLITS)
    return tl.sum(total, 0, keep_dims=True), tl.sum(moment, 0, keep_dims=True)


@triton.jit
def _finish(
    total: tl.tensor,
    moment: tl.tensor,
    entries: tl.tuple,
    weight_grad: Pointer,
    bias_grad: Pointer,
    rows: int,
    c: tl.tensor,
    channels: int,
) -> tl.tuple:
    """Writes the parameters' gradients, and returns the fit's intercept and slope."""
    _, inverse_deviation, _, _ = entries
    moment *= inverse_deviation
    tiles.store_channels(weight_grad, (moment,), c, channels)
    tiles.store_channels(bias_grad, (total,), c, channels)
    return total / rows, moment * inverse_deviation / rows


@kernel
def partial_gradient_sums(
    x: Pointer,
    grad: Pointer,
    other_grad: Pointer,
    mask: Pointer,
    table: Pointer,
    residual_grad: Pointer,
    partials: Pointer,
    rows: int,
    vectors: int,
    RELU: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    admit_next_kernel(OVERLAP)
    channels = vectors * VECTOR
    c = tiles.columns(tl.program_id(0) * COLUMNS, COLUMNS)
    entries = tiles.load_table(table, c, channels)
    total, moment = _sums(
        x, grad, other_grad, mask, residual_grad, entries, rows, channels, RELU, ROWS, COLUMNS, STAGES
    )
    tiles.store_partials(partials, total, moment, c, channels)


@kernel
def combine_gradient_sums(
    partials: Pointer,
    table: Pointer,
    weight_grad: Pointer,
    bias_grad: Pointer,
    fit: Pointer,
    rows: int,
    channels: int,
    splits: int,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    admit_next_kernel(OVERLAP)
    c = tiles.columns(tl.program_id(0) * COLUMNS, COLUMNS)
    entries = tiles.load_table(table, c, channels)

    await_previous_kernel(OVERLAP)
    total, moment = _add_partials(partials, c, channels, splits, SPLITS)
    tiles.store_channels(fit, _finish(total, moment, entries, weight_grad, bias_grad, rows, c, channels), c, channels)


@kernel
def input_gradient(
    x: Pointer,
    grad: Pointer,
    other_grad: Pointer,
    mask: Pointer,
    table: Pointer,
    fit: Pointer,
    residual_grad: Pointer,
    x_grad: Pointer,
    rows: int,
    vectors: int,
    RELU: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    channels = vectors * VECTOR
    first_row, first_column = tiles.last_tile_first(channels, ROWS, COLUMNS)
    c = tiles.columns(first_column, COLUMNS)
    tile = tiles.tile_at(first_row, rows, first_column, channels, ROWS, COLUMNS)
    value = tiles.load(x, tile)

    await_previous_kernel(OVERLAP)
    entries = tiles.load_table(table, c, channels)
    centred = value - entries[0]
    g = _before_relu(grad, other_grad, mask, centred, entries, tile, RELU)
    if fit is not None:
        fitted = tiles.load_channels(fit, c, channels) + centred * tiles.load_channels(fit + channels, c, channels)
    else:
        fitted = 0.0
    tiles.store(residual_grad, tile, g)
    tiles.store(x_grad, tile, (g - fitted) * entries[2])


@kernel
def backward_by_columns(
    x: Pointer,
    grad: Pointer,
    other_grad: Pointer,
    mask: Pointer,
    table: Pointer,
    x_grad: Pointer,
    weight_grad: Pointer,
    bias_grad: Pointer,
    residual_grad: Pointer,
    partials: Pointer,
    rows: int,
    vectors: int,
    TRAINING: tl.constexpr,
    RELU: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program combines its columns' `partials`, or reduces the columns itself, then sweeps its share."""
    channels = vectors * VECTOR
    first_column, splits = tl.program_id(0) * COLUMNS, tl.num_programs(1)
    c = tiles.columns(first_column, COLUMNS)
    entries = tiles.load_table(table, c, channels)

    await_previous_kernel(OVERLAP)
    if partials is None:
        total, moment = _sums(
            x, grad, other_grad, mask, residual_grad, entries, rows, channels, RELU, ROWS, COLUMNS, STAGES
        )
    else:
        total, moment = _add_partials(partials, c, channels, splits, SPLITS)
    owned = tl.where(tl.program_id(1) == 0, channels, 0)  # one split writes the parameters' gradients
    intercept, slope = _finish(total, moment, entries, weight_grad, bias_grad, rows, c, owned)

    if x_grad is not None:
        last_row = tiles.last_row_of_share(rows, ROWS)
        for back in tl.range(0, last_row + 1, splits * ROWS, num_stages=STAGES):
            tile = tiles.tile_at(last_row - back, rows, first_column, channels, ROWS, COLUMNS)
            centred = tiles.load(x, tile) - entries[0]
            g = _before_relu(grad, other_grad, mask, centred, entries, tile, RELU)
            if TRAINING:
                g -= intercept + centred * slope
            tiles.store(x_grad, tile, g * entries[2])
