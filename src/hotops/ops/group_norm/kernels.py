"""Group norm's device code. Each direction reduces every channel, combines the channels of a group, and maps.

    forward    partial_channel_moments   combine_group_moments   normalize_tiles       or normalize_groups for all three
    backward   partial_channel_sums      combine_group_sums      differentiate_tiles   or differentiate_groups

What is added before the norm is the same for all of a channel's pixels, and so is what scales and shifts it afterwards.
So those only touch the combination, gradients included, and the map is always

    z = (x - centre) * gain + offset          dx = g * gain - level - slope * (x - centre)

`stats` is [samples, 8, channels]: centre, gain, offset, the group's variance, the channel's mean less its centre, the
weight, the bias and the scale. `fit` is [samples, 2, channels]: level and slope. `terms` is [samples, 3, channels]:
each sample's share of the gradients of the weight, the bias and the input's bias.
"""

import triton
import triton.language as tl

from hotops.ops.core import tiles
from hotops.ops.core.kernels import activated, merge_moments, pool_moments, through
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel, quotient


@kernel
def partial_channel_moments(x: Pointer, partials: Pointer, height: int, width: int, S: tl.constexpr) -> None:
    admit_next_kernel(S.admits)
    strip = tiles.own_strip(height, width, S.columns, S)
    tiles.store_partials(partials, strip, _moments_of_share(x, strip, S))


@kernel
def combine_group_moments(
    partials: Pointer, weight: Pointer, bias: Pointer, input_bias: Pointer, input_shift: Pointer, scale: Pointer,
    shift: Pointer, stats: Pointer, eps: float, parts: int, channels: int, span: int, group: int, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    strip = tiles.own_strip(parts, channels, span, S)
    parameters = _parameters(weight, bias, input_bias, input_shift, scale, shift, strip)

    await_previous_kernel(S.overlap)
    moments = _load_partials(partials, strip, 0, 3, S)
    for first in range(S.rows, parts, S.rows):
        moments = pool_moments(moments, _load_partials(partials, strip, first, 3, S))
    moments = _merged(moments[0], moments[1], moments[2])
    _derive_stats(stats, moments, parameters, strip, eps, group, S)


@kernel
def normalize_tiles(
    x: Pointer, residual: Pointer, stats: Pointer, y: Pointer,
    slope: float, height: int, width: int, channels: int, S: tl.constexpr,
) -> None:  # fmt: skip
    strip, first_row = tiles.own_tile(height, width, S)
    tile = tiles.tile_at(strip, first_row, S)
    values = tiles.load(x, tile)

    await_previous_kernel(S.overlap)
    line = _load_rows(stats, strip, 8, 3, channels, S)
    _normalize(values, residual, y, line, tile, slope, S)
    if S.ragged:
        if first_row == 0:
            edges = tiles.edges_of(strip)
            _normalize(tiles.load(x, edges), residual, y, line, edges, slope, S)


@kernel
def normalize_groups(
    x: Pointer, residual: Pointer, weight: Pointer, bias: Pointer, input_bias: Pointer, input_shift: Pointer,
    scale: Pointer, shift: Pointer, stats: Pointer, y: Pointer,
    eps: float, slope: float, height: int, width: int, span: int, group: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program has whole groups, and reads them twice: the second time backwards, and from L2."""
    strip = tiles.own_strip(height, width, span, S)
    parameters = _parameters(weight, bias, input_bias, input_shift, scale, shift, strip)
    line = _derive_stats(stats, _moments_of_share(x, strip, S), parameters, strip, eps, group, S)

    last_row = tiles.last_row_of_share(strip, S)
    for back in tl.range(0, last_row + 1, S.rows, num_stages=S.stages):
        tile = tiles.tile_at(strip, last_row - back, S)
        _normalize(tiles.load(x, tile), residual, y, line, tile, slope, S)
    if S.ragged:
        edges = tiles.edges_of(strip)
        _normalize(tiles.load(x, edges), residual, y, line, edges, slope, S)


@kernel
def partial_channel_sums(
    x: Pointer, grad: Pointer, residual: Pointer, y: Pointer, stats: Pointer, partials: Pointer,
    slope: float, height: int, width: int, channels: int, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    strip = tiles.own_strip(height, width, S.columns, S)
    line = _load_rows(stats, strip, 8, 3, channels, S)
    tiles.store_partials(partials, strip, _sums_of_share(x, grad, residual, y, line, strip, slope, S))


@kernel
def combine_group_sums(
    partials: Pointer, stats: Pointer, fit: Pointer, terms: Pointer,
    input_shift_grad: Pointer, scale_grad: Pointer, shift_grad: Pointer,
    eps: float, parts: int, pixels: int, channels: int, span: int, group: int, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    strip = tiles.own_strip(parts, channels, span, S)
    saved = _load_rows(stats, strip, 8, 8, channels, S)

    await_previous_kernel(S.overlap)
    sums = _load_partials(partials, strip, 0, 2, S)
    for first in range(S.rows, parts, S.rows):
        more = _load_partials(partials, strip, first, 2, S)
        sums = sums[0] + more[0], sums[1] + more[1]
    sums = _total(sums[0]), _total(sums[1])
    line = _derive_gradients(terms, input_shift_grad, scale_grad, shift_grad, sums, saved, strip, eps, pixels, group, S)
    _store_rows(fit, strip, 2, line)


@kernel
def differentiate_tiles(
    x: Pointer, grad: Pointer, residual: Pointer, y: Pointer, stats: Pointer, fit: Pointer,
    x_grad: Pointer, residual_grad: Pointer, slope: float, height: int, width: int, channels: int, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    strip, first_row = tiles.own_tile(height, width, S)
    tile, line = tiles.tile_at(strip, first_row, S), _load_rows(stats, strip, 8, 3, channels, S)
    found = _before_activation(x, grad, residual, y, line, tile, slope, S)

    await_previous_kernel(S.overlap)
    fitted = _load_rows(fit, strip, 2, 2, channels, S)
    _differentiate(found, x_grad, residual_grad, line, fitted, tile)
    if S.ragged:
        if first_row == 0:
            edges = tiles.edges_of(strip)
            at_edges = _before_activation(x, grad, residual, y, line, edges, slope, S)
            _differentiate(at_edges, x_grad, residual_grad, line, fitted, edges)


@kernel
def differentiate_groups(
    x: Pointer, grad: Pointer, residual: Pointer, y: Pointer, stats: Pointer, terms: Pointer,
    input_shift_grad: Pointer, scale_grad: Pointer, shift_grad: Pointer, x_grad: Pointer, residual_grad: Pointer,
    eps: float, slope: float, height: int, width: int, span: int, group: int, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    strip = tiles.own_strip(height, width, span, S)
    line = _load_rows(stats, strip, 8, 3, width, S)
    sums = _sums_of_share(x, grad, residual, y, line, strip, slope, S)
    own = _load_rows(stats, strip, 8, 8, width, S)
    fitted = _derive_gradients(terms, input_shift_grad, scale_grad, shift_grad, sums, own, strip, eps, height, group, S)

    last_row = tiles.last_row_of_share(strip, S)
    for back in tl.range(0, last_row + 1, S.rows, num_stages=S.stages):
        tile = tiles.tile_at(strip, last_row - back, S)
        found = _before_activation(x, grad, residual, y, line, tile, slope, S)
        _differentiate(found, x_grad, residual_grad, line, fitted, tile)
    if S.ragged:
        edges = tiles.edges_of(strip)
        at_edges = _before_activation(x, grad, residual, y, line, edges, slope, S)
        _differentiate(at_edges, x_grad, residual_grad, line, fitted, edges)


@triton.jit
def _moments_of_share(x: Pointer, strip: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Each column's count, mean and squared deviations. With Welford's update in every lane, no sum grows large."""
    mean = tl.zeros((S.rows, S.columns), tl.float32)
    squares = tl.zeros((S.rows, S.columns), tl.float32)
    turn = 0.0
    rows = tiles.rows_of(strip, S)
    for first_row in tl.range(tl.program_id(1) * S.rows, rows, tl.num_programs(1) * S.rows, num_stages=S.stages):
        values = tiles.load(x, tiles.tile_at(strip, first_row, S))
        delta = tl.where(tiles.has_rows(strip, first_row, S), values - mean, 0.0)
        turn += 1
        mean += delta * (1 / turn)
        squares += delta * (delta * (1 - 1 / turn))
    count = tl.where(tiles.has_rows(strip, tiles.last_row_of_share(strip, S), S), turn, turn - 1)
    moments = _merged(count, mean, squares)
    if S.ragged:
        edges = tiles.edges_of(strip)
        moments = pool_moments(moments, _merged(edges[1].to(tl.float32), tiles.load(x, edges), 0.0))
    return moments


@triton.jit
def _merged(count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """The moments of all rows together, which may be of nothing."""
    total = _total(count)
    _, mean, squares = merge_moments(tl.maximum(total, 1.0), count, mean, squares)
    return tl.broadcast_to(total, mean.shape), mean, squares


@triton.jit
def _parameters(
    weight: Pointer, bias: Pointer, input_bias: Pointer, input_shift: Pointer, scale: Pointer, shift: Pointer,
    strip: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """What is added to the input, and the last four."""
    shared, own = (strip[1], strip[2]), _entry(strip, 1, 0)
    added = tiles.load(input_bias, shared) + tiles.load(input_shift, own)
    affine = tiles.load(weight, shared, 1.0), tiles.load(bias, shared)
    return added, affine[0], affine[1], tiles.load(scale, own, 1.0), tiles.load(shift, own)


@triton.jit
def _derive_stats(
    stats: Pointer, moments: tl.tuple, parameters: tl.tuple, strip: tl.tuple,
    eps: float, group: int, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Stores them, and returns the centre, the gain and the offset."""
    count, mean, squares = moments
    added, weight, bias, scale, shift = parameters
    centre = mean
    if S.grouping != "each":
        estimate = _group_mean(mean + added, strip, group, S)
        correction = _group_mean(mean - estimate + added, strip, group, S)  # what rounding took from it
        centre = estimate - added + correction
    gap = mean - centre
    variance = _group_mean(squares / tl.maximum(count, 1.0) + gap * gap, strip, group, S)
    gain, offset = tl.rsqrt(variance + eps) * weight * scale, bias * scale + shift
    _store_rows(stats, strip, 8, (centre, gain, offset, variance, gap, weight, bias, scale))
    return centre, gain, offset


@triton.jit
def _normalize(
    values: tl.tensor, residual: Pointer, y: Pointer, line: tl.tuple, tile: tl.tuple, slope: float, S: tl.constexpr
) -> None:
    z = tl.fma(values - line[0], line[1], line[2])
    if residual is not None:
        z += tiles.load(residual, tile)
    tiles.store(y, tile, activated(z, slope, S))


@triton.jit
def _before_activation(
    x: Pointer, grad: Pointer, residual: Pointer, y: Pointer, line: tl.tuple, tile: tl.tuple, slope: float,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The gradient there, and `x - centre`. A ReLU's output `y` tells as much as its input."""
    centred = tiles.load(x, tile) - line[0]
    z = tl.fma(centred, line[1], line[2]) if y is None else tiles.load(y, tile)
    if residual is not None:
        z += tiles.load(residual, tile)
    g = through(tiles.load(grad, tile), z, slope, S)
    return g, centred


@triton.jit
def _sums_of_share(
    x: Pointer, grad: Pointer, residual: Pointer, y: Pointer, line: tl.tuple, strip: tl.tuple, slope: float,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each column's sums of `g` and of `g * (x - centre)`."""
    plain = tl.zeros((S.rows, S.columns), tl.float32)
    weighted = tl.zeros((S.rows, S.columns), tl.float32)
    rows = tiles.rows_of(strip, S)
    for first_row in tl.range(tl.program_id(1) * S.rows, rows, tl.num_programs(1) * S.rows, num_stages=S.stages):
        g, centred = _before_activation(x, grad, residual, y, line, tiles.tile_at(strip, first_row, S), slope, S)
        plain, weighted = plain + g, weighted + g * centred
    sums = _total(plain), _total(weighted)
    if S.ragged:
        at_edges = _before_activation(x, grad, residual, y, line, tiles.edges_of(strip), slope, S)
        sums = sums[0] + _total(at_edges[0]), sums[1] + _total(at_edges[0] * at_edges[1])
    return sums


@triton.jit
def _derive_gradients(
    terms: Pointer, input_shift_grad: Pointer, scale_grad: Pointer, shift_grad: Pointer,
    sums: tl.tuple, saved: tl.tuple, strip: tl.tuple, eps: float, pixels: int, group: int, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Stores all but the input's, and returns the level and the slope."""
    _, gain, _, variance, gap, weight, bias, scale = saved
    inverse_deviation = tl.rsqrt(tl.where(strip[2], variance, 1.0) + eps)
    plain, normalized, own = sums[0], sums[1] * inverse_deviation, _entry(strip, 1, 0)
    level = _group_mean(gain * plain, strip, group, S)
    slope = _group_mean(gain * normalized, strip, group, S) * inverse_deviation
    # The sum of dx. A norm of single channels removes whatever was added to them.
    added = tl.zeros(gain.shape, tl.float32) if S.grouping == "each" else gain * plain - level - slope * gap
    _store_rows(terms, strip, 3, (normalized * scale, plain * scale, added))
    tiles.store(input_shift_grad, own, added)
    tiles.store(scale_grad, own, normalized * weight + plain * bias)
    tiles.store(shift_grad, own, plain)
    return level / pixels, slope / pixels


@triton.jit
def _differentiate(
    found: tl.tuple, x_grad: Pointer, residual_grad: Pointer, line: tl.tuple, fitted: tl.tuple, tile: tl.tuple
) -> None:
    g, centred = found
    tiles.store(x_grad, tile, g * line[1] - tl.fma(centred, fitted[1], fitted[0]))
    tiles.store(residual_grad, tile, g)


@triton.jit
def _group_mean(values: tl.tensor, strip: tl.tuple, group: int, S: tl.constexpr) -> tl.tensor:
    """For each column, the mean over the columns of its group."""
    if S.grouping == "one":
        total = tl.sum(tl.where(strip[2], values, 0.0), 1, keep_dims=True)
        values = tl.broadcast_to(total / group, values.shape)
    elif S.grouping == "several":
        index = quotient(tl.arange(0, S.columns), group)
        values = _total(tl.where(index[:, None] == index[None, :], tl.trans(values), 0.0)) / group
    return values


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def _entry(strip: tl.tuple, ROWS: tl.constexpr, ROW: tl.constexpr) -> tl.tuple:
    """The strip's tile of one row of a [samples, ROWS, channels] array."""
    return (strip[0] * ROWS + ROW) * strip[4] + strip[1], strip[2]


@triton.jit
def _store_rows(array: Pointer, strip: tl.tuple, ROWS: tl.constexpr, values: tl.tuple) -> None:
    for i in tl.static_range(len(values)):
        tiles.store(array, _entry(strip, ROWS, i), values[i])


@triton.jit
def _load_rows(
    array: Pointer, strip: tl.tuple, ROWS: tl.constexpr, COUNT: tl.constexpr, channels: int, S: tl.constexpr
) -> tl.tuple:
    """The first few."""
    if S.folded:
        strip = strip[0], tiles.channels_of(strip, channels, S), strip[2], strip[3], channels
    rows: tl.tuple = ()
    for i in tl.static_range(COUNT):
        rows += (tiles.load(array, _entry(strip, ROWS, i)),)
    return rows


@triton.jit
def _load_partials(partials: Pointer, strip: tl.tuple, first: int, TERMS: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The strip's height is the count of parts."""
    sample, c, live, parts, channels = strip
    terms: tl.tuple = ()
    for i in tl.static_range(TERMS):
        terms += (tiles.load(partials, tiles.tile_at((sample * TERMS + i, c, live, parts, channels), first, S)),)
    return terms
