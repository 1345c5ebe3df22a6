"""Batch norm's forward kernels."""

import triton
import triton.language as tl

from hotops.ops.norm.kernels import tiles
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel


@triton.jit
def _moments(
    x: Pointer, rows: int, channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """The count, mean and sum of squared deviations of this program's share of the rows."""
    # Welford's update in every lane: no sum grows large, wherever the mean lies.
    count = tl.zeros((ROWS, 1), tl.float32)
    mean = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    step = 0.0
    for first_row in tl.range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS, num_stages=STAGES):
        tile = tiles.tile_at(first_row, rows, tl.program_id(0) * COLUMNS, channels, ROWS, COLUMNS)
        exists = tl.arange(0, ROWS)[:, None] < rows - first_row
        delta = tl.where(exists, tiles.load(x, tile) - mean, 0.0)
        step += 1
        count += exists.to(tl.float32)
        mean += delta * (1 / step)
        squares += delta * (delta * (1 - 1 / step))
    return _merge(count, mean, squares)


@triton.jit
def _merge(count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Pools the moments of a group in each row. An empty group must hold zeros."""
    total = tl.sum(count, 0, keep_dims=True)
    estimate = tl.sum(count * mean, 0, keep_dims=True) / total
    gap = mean - estimate
    # Summing the small gaps recovers what rounding took from the estimate.
    correction = tl.sum(count * gap, 0, keep_dims=True) / total
    squares = tl.sum(squares + count * gap * gap, 0, keep_dims=True) - total * correction * correction
    return total, estimate + correction, tl.where(squares < 0, 0.0, squares)


@triton.jit
def _merge_partials(partials: Pointer, c: tl.tensor, channels: int, splits: int, SPLITS: tl.constexpr) -> tl.tuple:
    s = tl.arange(0, SPLITS)[:, None]
    count = tl.load(partials + 2 * channels * splits + s, s < splits, other=0)
    mean, squares = tiles.load_partials(partials, c, channels, splits, SPLITS)
    return _merge(count, mean, squares)


@triton.jit
def _load_state(
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, c: tl.tensor, channels: int
) -> tl.tuple:
    return (
        tiles.load_channels(weight, c, channels, 1),
        tiles.load_channels(bias, c, channels),
        tiles.load_channels(running_mean, c, channels),
        tiles.load_channels(running_var, c, channels, 1),
    )


@triton.jit
def _table_rows(state: tl.tuple, mean: tl.tensor, variance: tl.tensor, eps: float) -> tl.tuple:
    inverse_deviation = tl.rsqrt(variance + eps)
    return mean, inverse_deviation, state[0] * inverse_deviation, state[1]


@triton.jit
def _track(
    running_mean: Pointer,
    running_var: Pointer,
    batches: Pointer,
    state: tl.tuple,
    moments: tl.tuple,
    momentum: float,
    c: tl.tensor,
    channels: int,
) -> None:
    """Moves the running statistics, and counts the batch."""
    if running_mean is not None:
        count, mean, squares = moments
        tl.debug_barrier()  # several threads have read what one of them now overwrites
        tl.store(running_mean + c, (1 - momentum) * state[2] + momentum * mean, c < channels)
        tl.store(running_var + c, (1 - momentum) * state[3] + momentum * (squares / (count - 1)), c < channels)
    if batches is not None:
        tl.atomic_add(batches, 1, mask=tl.program_id(0) == 0, sem="relaxed")


@triton.jit
def _normalize_tile(
    value: tl.tensor,
    entries: tl.tuple,
    residual: Pointer,
    y: Pointer,
    mask: Pointer,
    tile: tl.tuple,
    RELU: tl.constexpr,
) -> None:
    mean, _, scale, shift = entries
    value = tl.fma(value - mean, scale, shift)
    if residual is not None:
        value += tiles.load(residual, tile)
    if RELU:
        cut = value <= 0  # NaN is kept, and so is its gradient
        value = tl.where(cut, 0.0, value)
        tiles.store_mask(mask, tile, cut)
    tiles.store(y, tile, value)


@kernel
def partial_moments(
    x: Pointer,
    partials: Pointer,
    rows: int,
    vectors: int,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes each split's means and squared deviations, and after them its count of rows."""
    admit_next_kernel(OVERLAP)
    channels = vectors * VECTOR
    c = tiles.columns(tl.program_id(0) * COLUMNS, COLUMNS)
    count, mean, squares = _moments(x, rows, channels, ROWS, COLUMNS, STAGES)
    tiles.store_partials(partials, mean, squares, c, channels)
    tl.store(partials + 2 * channels * tl.num_programs(1) + tl.program_id(1) + c, count, c == 0)


@kernel
def combine_moments(
    partials: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    batches: Pointer,
    table: Pointer,
    momentum: float,
    eps: float,
    channels: int,
    splits: int,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    admit_next_kernel(OVERLAP)
    c = tiles.columns(tl.program_id(0) * COLUMNS, COLUMNS)
    state = _load_state(weight, bias, running_mean, running_var, c, channels)

    await_previous_kernel(OVERLAP)
    count, mean, squares = _merge_partials(partials, c, channels, splits, SPLITS)
    tiles.store_channels(table, _table_rows(state, mean, squares / count, eps), c, channels)
    _track(running_mean, running_var, batches, state, (count, mean, squares), momentum, c, channels)


@kernel
def normalize(
    x: Pointer,
    residual: Pointer,
    table: Pointer,
    y: Pointer,
    mask: Pointer,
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
    tile = tiles.tile_at(first_row, rows, first_column, channels, ROWS, COLUMNS)
    value = tiles.load(x, tile)

    await_previous_kernel(OVERLAP)
    entries = tiles.load_table(table, tiles.columns(first_column, COLUMNS), channels)
    _normalize_tile(value, entries, residual, y, mask, tile, RELU)


@kernel
def normalize_by_running(
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    table: Pointer,
    y: Pointer,
    mask: Pointer,
    eps: float,
    rows: int,
    vectors: int,
    RELU: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Eval mode, in one launch: every program works out its columns of the table for itself."""
    channels = vectors * VECTOR
    first_row, first_column = tiles.last_tile_first(channels, ROWS, COLUMNS)
    c = tiles.columns(first_column, COLUMNS)
    tile = tiles.tile_at(first_row, rows, first_column, channels, ROWS, COLUMNS)
    value = tiles.load(x, tile)
    state = _load_state(weight, bias, running_mean, running_var, c, channels)
    entries = _table_rows(state, state[2], state[3], eps)
    _normalize_tile(value, entries, residual, y, mask, tile, RELU)
    if first_row == 0:
        tiles.store_channels(table, entries, c, channels)


@kernel
def forward_by_columns(
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    batches: Pointer,
    table: Pointer,
    y: Pointer,
    mask: Pointer,
    partials: Pointer,
    momentum: float,
    eps: float,
    rows: int,
    vectors: int,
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
    state = _load_state(weight, bias, running_mean, running_var, c, channels)

    await_previous_kernel(OVERLAP)
    if partials is None:
        count, mean, squares = _moments(x, rows, channels, ROWS, COLUMNS, STAGES)
    else:
        count, mean, squares = _merge_partials(partials, c, channels, splits, SPLITS)
    entries = _table_rows(state, mean, squares / count, eps)
    if tl.program_id(1) == 0:
        tiles.store_channels(table, entries, c, channels)
        _track(running_mean, running_var, batches, state, (count, mean, squares), momentum, c, channels)

    last_row = tiles.last_row_of_share(rows, ROWS)
    for back in tl.range(0, last_row + 1, splits * ROWS, num_stages=STAGES):
        tile = tiles.tile_at(last_row - back, rows, first_column, channels, ROWS, COLUMNS)
        _normalize_tile(tiles.load(x, tile), entries, residual, y, mask, tile, RELU)
