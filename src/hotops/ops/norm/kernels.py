"""Batch norm over a matrix with a row for each pixel and a column for each channel.

Each direction is three kernels. The first reduces the rows to a few partial results a channel, the
second combines those in a fixed order, and the third sweeps the matrix again, last rows first,
because those are still in L2.

    forward    partial_moments        combine_moments        normalize
    backward   partial_gradient_sums  combine_gradient_sums  input_gradient

`table` is four float32 rows of `channels`: mean, 1 / deviation, scale and bias. Backward reads it in
place of the parameters, so that it recomputes exactly the ReLU mask that forward applied.

The channel count arrives as `vectors * VECTOR`: one kernel serves every width, and the compiler
still knows how wide an access may be. A pointer that is None leaves its feature out of the kernel.
"""

import triton
import triton.language as tl

from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel


@triton.jit
def _tile(first_row: int, rows: int, c: tl.tensor, channels: int, ROWS: tl.constexpr) -> tl.tuple:
    """Element offsets of `ROWS` rows of the columns `c`, and which of them exist."""
    r = tl.arange(0, ROWS)[:, None]
    return first_row.to(tl.int64) * channels + (r * channels + c), (r < rows - first_row) & (c < channels)


@triton.jit
def _last_tile_first(rows: int, channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, REV: tl.constexpr) -> tl.tuple:
    """This program's first row and first column, in a sweep from the end of the matrix."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    if REV:
        tile = tl.program_id(0)
    across = tl.cdiv(channels, COLUMNS)
    return tile // across * ROWS, tile % across * COLUMNS


@triton.jit
def _mask_tile(
    first_row: int, rows: int, first_column: int, channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """As `_tile`, in the ReLU mask, which packs eight channels into a byte."""
    return _tile(first_row, rows, first_column // 8 + tl.arange(0, COLUMNS // 8)[None, :], tl.cdiv(channels, 8), ROWS)


@triton.jit
def _load_channels(values: Pointer, c: tl.tensor, channels: int) -> tl.tensor:
    return tl.load(values + c, c < channels, other=0).to(tl.float32)


@triton.jit
def _load_affine(weight: Pointer, bias: Pointer, c: tl.tensor, channels: int) -> tl.tuple:
    gain, shift = tl.full(c.shape, 1, tl.float32), tl.zeros(c.shape, tl.float32)
    if weight is not None:
        gain = _load_channels(weight, c, channels)
    if bias is not None:
        shift = _load_channels(bias, c, channels)
    return gain, shift


@triton.jit
def _store_table(table: Pointer, entries: tl.tuple, c: tl.tensor, channels: int) -> None:
    for row in tl.static_range(len(entries)):
        tl.store(table + row * channels + c, entries[row], c < channels)


@triton.jit
def _merge_moments(count: tl.tensor, mean: tl.tensor, squares: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Pools groups' means and sums of squared deviations. An empty group must hold zeros."""
    total = tl.sum(count, AXIS, keep_dims=True)
    estimate = tl.sum(count * mean, AXIS, keep_dims=True) / total
    gap = mean - estimate
    # Summing the small gaps recovers what rounding took from the estimate.
    correction = tl.sum(count * gap, AXIS, keep_dims=True) / total
    squares = tl.sum(squares + count * gap * gap, AXIS, keep_dims=True) - total * correction * correction
    return total, estimate + correction, tl.where(squares < 0, 0.0, squares)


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
    EVICT: tl.constexpr,
    REV: tl.constexpr,
) -> None:
    """Writes each split's means and squared deviations, as [2, channels, splits], then its row count."""
    admit_next_kernel(OVERLAP)
    channels = vectors * VECTOR
    c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    split, splits = tl.program_id(1), tl.num_programs(1)

    # Welford's update in every lane: no sum grows large, wherever the mean lies.
    count = tl.zeros((ROWS, 1), tl.float32)
    mean = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    step = 0.0
    for fr in tl.range(split * ROWS, rows, splits * ROWS, num_stages=STAGES):
        first_row = fr
        if REV:
            first_row = (rows - 1) // ROWS * ROWS - fr
        at, inside = _tile(first_row, rows, c, channels, ROWS)
        value = tl.load(x + at, inside, eviction_policy=EVICT).to(tl.float32)
        step += 1
        count += (tl.arange(0, ROWS)[:, None] < rows - first_row).to(tl.float32)
        delta = tl.where(inside, value - mean, 0.0)
        mean += delta * (1 / step)
        squares += delta * delta * (1 - 1 / step)

    count, mean, squares = _merge_moments(count, mean, squares, 0)
    tl.store(partials + c * splits + split, mean, c < channels)
    tl.store(partials + (channels + c) * splits + split, squares, c < channels)
    tl.store(partials + 2 * channels * splits + split + c, count, c == 0)


@triton.jit
def _load_partials(partials: Pointer, c: tl.tensor, channels: int, splits: int, SPLITS: tl.constexpr) -> tl.tuple:
    s = tl.arange(0, SPLITS)[None, :]
    inside = (c < channels) & (s < splits)
    first = tl.load(partials + c * splits + s, inside, other=0)
    return first, tl.load(partials + (channels + c) * splits + s, inside, other=0)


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
    """Fills the table from the batch's statistics, moves the running ones, and counts the batch."""
    admit_next_kernel(OVERLAP)
    c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    gain, shift = _load_affine(weight, bias, c, channels)
    if running_mean is not None:
        kept_mean = (1 - momentum) * _load_channels(running_mean, c, channels)
        kept_variance = (1 - momentum) * _load_channels(running_var, c, channels)
    if batches is not None:
        tl.atomic_add(batches, 1, mask=tl.program_id(0) == 0, sem="relaxed")

    await_previous_kernel(OVERLAP)
    s = tl.arange(0, SPLITS)[None, :]
    count = tl.load(partials + 2 * channels * splits + s, s < splits, other=0)
    mean, squares = _load_partials(partials, c, channels, splits, SPLITS)
    count, mean, squares = _merge_moments(count, mean, squares, 1)

    inverse_deviation = tl.rsqrt(squares / count + eps)
    _store_table(table, (mean, inverse_deviation, gain * inverse_deviation, shift), c, channels)
    if running_mean is not None:
        tl.debug_barrier()  # several threads have read what one of them now overwrites
        tl.store(running_mean + c, kept_mean + momentum * mean, c < channels)
        tl.store(running_var + c, kept_variance + momentum * (squares / (count - 1)), c < channels)


@kernel
def normalize(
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
    OVERLAP: tl.constexpr,
    EVICT: tl.constexpr,
    REV: tl.constexpr,
) -> None:
    """Reads the table; or, given running statistics, uses those and fills the table for backward."""
    channels = vectors * VECTOR
    first_row, first_column = _last_tile_first(rows, channels, ROWS, COLUMNS, REV)
    c = first_column + tl.arange(0, COLUMNS)[None, :]
    at, inside = _tile(first_row, rows, c, channels, ROWS)
    value = tl.load(x + at, inside, eviction_policy=EVICT).to(tl.float32)
    if residual is not None:
        shortcut = tl.load(residual + at, inside, eviction_policy=EVICT).to(tl.float32)

    await_previous_kernel(OVERLAP)
    if running_mean is None:
        mean = _load_channels(table, c, channels)
        scale = _load_channels(table + 2 * channels, c, channels)
        shift = _load_channels(table + 3 * channels, c, channels)
    else:
        mean = _load_channels(running_mean, c, channels)
        inverse_deviation = tl.rsqrt(_load_channels(running_var, c, channels) + eps)
        gain, shift = _load_affine(weight, bias, c, channels)
        scale = gain * inverse_deviation
        if table is not None:
            if first_row == 0:
                _store_table(table, (mean, inverse_deviation, scale, shift), c, channels)

    value = tl.fma(value - mean, scale, shift)
    if residual is not None:
        value += shortcut
    if RELU:
        cut = value <= 0  # NaN is kept, and so is its gradient
        value = tl.where(cut, 0.0, value)
        if mask is not None:
            bits = tl.reshape(cut, (ROWS, COLUMNS // 8, 8)).to(tl.int32) << tl.arange(0, 8)
            byte_at, byte_inside = _mask_tile(first_row, rows, first_column, channels, ROWS, COLUMNS)
            tl.store(mask + byte_at, tl.sum(bits, 2), byte_inside)
    tl.store(y + at, value, inside)


@triton.jit
def _gradient_before_relu(
    grad: Pointer,
    other_grad: Pointer,
    mask: Pointer,
    relu_input: tl.tensor,
    first_row: int,
    rows: int,
    first_column: int,
    channels: int,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """Adds the output's two gradients, and zeroes what ReLU cut: by `mask` if any, else by `relu_input`."""
    c = first_column + tl.arange(0, COLUMNS)[None, :]
    at, inside = _tile(first_row, rows, c, channels, ROWS)
    g = tl.load(grad + at, inside, other=0, eviction_policy=EVICT).to(tl.float32)
    if other_grad is not None:
        g += tl.load(other_grad + at, inside, other=0, eviction_policy=EVICT).to(tl.float32)
    if mask is not None:
        byte_at, byte_inside = _mask_tile(first_row, rows, first_column, channels, ROWS, COLUMNS)
        bits = tl.load(mask + byte_at, byte_inside).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))
        g = tl.where(tl.reshape(bits, (ROWS, COLUMNS)) != 0, 0.0, g)
    elif RELU:
        g = tl.where(relu_input <= 0, 0.0, g)
    return g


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
    EVICT: tl.constexpr,
    REV: tl.constexpr,
) -> None:
    """Writes each split's sums of g and of g * (x - mean), as [2, channels, splits]."""
    admit_next_kernel(OVERLAP)
    channels = vectors * VECTOR
    first_column = tl.program_id(0) * COLUMNS
    c = first_column + tl.arange(0, COLUMNS)[None, :]
    split, splits = tl.program_id(1), tl.num_programs(1)
    mean = _load_channels(table, c, channels)
    scale = _load_channels(table + 2 * channels, c, channels)
    shift = _load_channels(table + 3 * channels, c, channels)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    moment = tl.zeros((ROWS, COLUMNS), tl.float32)
    for fr in tl.range(split * ROWS, rows, splits * ROWS, num_stages=STAGES):
        first_row = fr
        if REV:
            first_row = (rows - 1) // ROWS * ROWS - fr
        at, inside = _tile(first_row, rows, c, channels, ROWS)
        centred = tl.load(x + at, inside, other=0, eviction_policy=EVICT).to(tl.float32) - mean
        g = _gradient_before_relu(
            grad, other_grad, mask, tl.fma(centred, scale, shift),
            first_row, rows, first_column, channels, RELU, ROWS, COLUMNS, EVICT,
        )  # fmt: skip
        if residual_grad is not None:
            tl.store(residual_grad + at, g, inside)
        total += g
        moment += g * centred

    tl.store(partials + c * splits + split, tl.sum(total, 0, keep_dims=True), c < channels)
    tl.store(partials + (channels + c) * splits + split, tl.sum(moment, 0, keep_dims=True), c < channels)


@kernel
def combine_gradient_sums(
    partials: Pointer,
    table: Pointer,
    weight_grad: Pointer,
    bias_grad: Pointer,
    projection: Pointer,
    rows: int,
    channels: int,
    splits: int,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes the parameters' gradients, and the line that fits g to x - mean, as [2, channels]."""
    admit_next_kernel(OVERLAP)
    c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    inverse_deviation = _load_channels(table + channels, c, channels)
    await_previous_kernel(OVERLAP)
    total, moment = _load_partials(partials, c, channels, splits, SPLITS)
    total = tl.sum(total, 1, keep_dims=True)
    moment = tl.sum(moment, 1, keep_dims=True) * inverse_deviation
    if weight_grad is not None:
        tl.store(weight_grad + c, moment, c < channels)
    if bias_grad is not None:
        tl.store(bias_grad + c, total, c < channels)
    if projection is not None:
        _store_table(projection, (total / rows, moment * inverse_deviation / rows), c, channels)


@kernel
def input_gradient(
    x: Pointer,
    grad: Pointer,
    other_grad: Pointer,
    mask: Pointer,
    table: Pointer,
    projection: Pointer,
    residual_grad: Pointer,
    x_grad: Pointer,
    rows: int,
    vectors: int,
    RELU: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
    EVICT: tl.constexpr,
    REV: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Scales g, less the part that only moves the batch's statistics. Running ones have no such part."""
    channels = vectors * VECTOR
    first_row, first_column = _last_tile_first(rows, channels, ROWS, COLUMNS, REV)
    c = first_column + tl.arange(0, COLUMNS)[None, :]
    at, inside = _tile(first_row, rows, c, channels, ROWS)
    centred = tl.load(x + at, inside, eviction_policy=EVICT).to(tl.float32) - _load_channels(table, c, channels)
    scale = _load_channels(table + 2 * channels, c, channels)
    shift = _load_channels(table + 3 * channels, c, channels)

    if not EARLY:
        await_previous_kernel(OVERLAP)
    g = _gradient_before_relu(
        grad, other_grad, mask, tl.fma(centred, scale, shift),
        first_row, rows, first_column, channels, RELU, ROWS, COLUMNS, EVICT,
    )  # fmt: skip
    if EARLY:
        await_previous_kernel(OVERLAP)
    if residual_grad is not None:
        tl.store(residual_grad + at, g, inside)
    if projection is not None:
        g -= _load_channels(projection, c, channels) + centred * _load_channels(projection + channels, c, channels)
    if x_grad is not None:
        tl.store(x_grad + at, g * scale, inside)
