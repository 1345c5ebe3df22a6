"""Batch norm's backward kernels.

With `g` the gradient at the activation's input, the input's gradient is `scale * (g - fit)`, where `fit` is the
least-squares line through `g` against `x - mean`: that part of `g` would only move the batch's
statistics. Running statistics do not move, so in eval mode there is no fit.

`carried` is what later readers of the same pieces found for the input's gradient. It is added in.
Behind pooling, the matrix's rows are cells: see `windows.cells`.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import through, through_cut
from hotops.ops.norm.kernels import channels, tiles
from hotops.ops.norm.kernels.tiles import cells
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel


@triton.jit
def _before_activation(
    grad: Pointer, other_grad: Pointer, aux: Pointer, centred: tl.tensor, entries: tl.tuple,
    first_row: int, block: int, pitch: int, slope: float, extent: tl.tuple, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of `g`, from the output's one or two gradients."""
    tile = tiles.tile_at(first_row, tiles.columns(block, S), extent[0], extent[1], S)
    g = tiles.load(grad, tile, extent, S, pitch)
    if other_grad is not None:
        g += tiles.load(other_grad, tile, extent, S)
    if S.aux == "bits":
        g = through_cut(g, tiles.load_bits(aux, first_row, block, extent, S), slope, S)
    elif S.aux == "values":
        g = through(g, tiles.load(aux, tile, extent, S), slope, S)
    else:
        g = through(g, tl.fma(centred, entries[2], entries[3]), slope, S)
    return g


@triton.jit
def _sums(
    source: tl.tuple, grad: Pointer, other_grad: Pointer, aux: Pointer, residual_grad: Pointer, entries: tl.tuple,
    pitch: int, slope: float, images: tl.tuple, extent: tl.tuple, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sums of `g` and of `g * (x - mean)` over this program's share of the rows."""
    block = tl.program_id(0)
    total = tl.zeros((S.rows, S.columns), tl.float32)
    moment = tl.zeros((S.rows, S.columns), tl.float32)
    for first_row in tl.range(tl.program_id(1) * S.rows, extent[0], tl.num_programs(1) * S.rows, num_stages=S.stages):
        tile = tiles.tile_at(first_row, tiles.columns(block, S), extent[0], extent[1], S)
        if S.pool == "":
            centred = tiles.load_input(source, tile, extent, S) - entries[0]
            g = _before_activation(grad, other_grad, aux, centred, entries, first_row, block, pitch, slope, extent, S)
            tiles.store(residual_grad, tile, g, extent, S)
            total, moment = total + g, moment + g * centred
        else:
            places = cells(source, grad, pitch, aux, entries, tile, images, slope, extent, S)
            # Adding each pixel to the long sums would round them four times as often.
            cell_total, cell_moment = places[0][2], places[0][2] * places[0][1]
            for i in tl.static_range(1, len(places)):
                cell_total, cell_moment = cell_total + places[i][2], cell_moment + places[i][2] * places[i][1]
            total, moment = total + cell_total, moment + cell_moment
    return tl.sum(total, 0, keep_dims=True), tl.sum(moment, 0, keep_dims=True)


@triton.jit
def add_partials(partials: Pointer, c: tl.tensor, extent: tl.tuple, splits: int, S: tl.constexpr) -> tl.tuple:
    total, moment, _ = channels.load_partials(partials, 0, c, extent, splits, S)
    if S.view == "folded":
        for skipped in range(S.splits, splits * (extent[1] // extent[2]), S.splits):
            more = channels.load_partials(partials, skipped, c, extent, splits, S)
            total, moment = total + more[0], moment + more[1]
    return tl.sum(total, 0, keep_dims=True), tl.sum(moment, 0, keep_dims=True)


@triton.jit
def _finish(
    total: tl.tensor, moment: tl.tensor, entries: tl.tuple, weight_grad: Pointer, bias_grad: Pointer,
    values: int, c: tl.tensor, count: int,
) -> tl.tuple:  # fmt: skip
    """Writes the parameters' gradients, and returns the fit's intercept and slope. A channel has so many `values`."""
    moment *= entries[1]
    channels.store(weight_grad, (moment,), c, count)
    channels.store(bias_grad, (total,), c, count)
    return total / values, moment * entries[1] / values


@triton.jit
def _store_input_gradient(
    x_grad: Pointer, values: tl.tensor, carried: Pointer, pitch: int, tile: tl.tuple, extent: tl.tuple, S: tl.constexpr
) -> None:
    if carried is not None:
        values += tiles.load(carried, tile, extent, S, pitch)
    tiles.store(x_grad, tile, values, extent, S)


@triton.jit
def _store_gradients(
    places: tl.tuple, x_grad: Pointer, residual_grad: Pointer, fit: Pointer, scale: tl.tensor,
    carried: Pointer, carried_pitch: int, c: tl.tensor, tile: tl.tuple, extent: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """Each of `places` is a tile, `x - mean` and `g`."""
    if fit is not None:
        intercept, incline = channels.load(fit, c, extent[2]), channels.load(fit + extent[2], c, extent[2])
    tiles.store(residual_grad, tile, places[0][2], extent, S)
    for i in tl.static_range(len(places)):
        rest = places[i][2] if fit is None else places[i][2] - (intercept + places[i][1] * incline)
        _store_input_gradient(x_grad, rest * scale, carried, carried_pitch, places[i][0], extent, S)


@kernel
def partial_gradient_sums(
    x: Pointer, grad: Pointer, other_grad: Pointer, aux: Pointer, stats: Pointer, residual_grad: Pointer,
    partials: Pointer, pitch: int, pieces: tl.tuple,
    slope: float, starts: tl.tuple, images: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    extent, column = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    source = tiles.source_of(x, pieces, starts, column, extent, S)
    entries = channels.load_stats(stats, tiles.channels_of(column, extent, S), extent[2])
    total, moment = _sums(source, grad, other_grad, aux, residual_grad, entries, pitch, slope, images, extent, S)
    if S.ragged != "":
        edges = tiles.edges_before(extent[0], extent)
        more = _sums(source, grad, other_grad, aux, residual_grad, entries, pitch, slope, images, edges, S.edges)
        total, moment = total + more[0], moment + more[1]
    channels.store_partials(partials, total, moment, column, extent[1])


@kernel
def combine_gradient_sums(
    partials: Pointer, stats: Pointer, weight_grad: Pointer, bias_grad: Pointer, fit: Pointer,
    values: int, splits: int, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    entries = channels.load_stats(stats, c, extent[2])

    await_previous_kernel(S.overlap)
    total, moment = add_partials(partials, c, extent, splits, S)
    channels.store(fit, _finish(total, moment, entries, weight_grad, bias_grad, values, c, extent[2]), c, extent[2])


@kernel
def input_gradient(
    x: Pointer, grad: Pointer, other_grad: Pointer, aux: Pointer, stats: Pointer, carried: Pointer, x_grad: Pointer,
    fit: Pointer, residual_grad: Pointer, pitch: int, carried_pitch: int, pieces: tl.tuple,
    slope: float, starts: tl.tuple, images: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """A frozen norm has `aux` in place of `x`."""
    extent = tiles.extent_of(sizes, S)
    first_row, block = tiles.last_tile_first(extent[1], S)
    column = tiles.columns(block, S)
    c, tile = tiles.channels_of(column, extent, S), tiles.tile_at(first_row, column, extent[0], extent[1], S)
    value = 0.0
    if x is not None:
        source = tiles.source_of(x, pieces, starts, column, extent, S)
        if S.pool == "":
            value = tiles.load_input(source, tile, extent, S)

    await_previous_kernel(S.overlap)
    entries = channels.load_stats(stats, c, extent[2])
    if S.pool == "":
        centred = value - entries[0]
        g = _before_activation(grad, other_grad, aux, centred, entries, first_row, block, pitch, slope, extent, S)
        places = ((tile, centred, g),)
    else:
        places = cells(source, grad, pitch, aux, entries, tile, images, slope, extent, S)
    _store_gradients(places, x_grad, residual_grad, fit, entries[2], carried, carried_pitch, c, tile, extent, S)
    if S.ragged != "":
        first, edges = tiles.edges_before(first_row, extent)[0], tiles.edges_before(first_row + S.rows, extent)
        if first < edges[0]:
            ends = tiles.tile_at(first, column, edges[0], edges[1], S.edges)
            values = (0.0 if x is None else tiles.load(x, ends, edges, S.edges)) - entries[0]
            g_ends = _before_activation(
                grad, other_grad, aux, values, entries, first, block, pitch, slope, edges, S.edges
            )
            found = ((ends, values, g_ends),)
            _store_gradients(found, x_grad, residual_grad, fit, entries[2], None, 0, c, ends, edges, S.edges)


@kernel
def backward_by_columns(
    x: Pointer, grad: Pointer, other_grad: Pointer, aux: Pointer, stats: Pointer, carried: Pointer, x_grad: Pointer,
    weight_grad: Pointer, bias_grad: Pointer, residual_grad: Pointer, partials: Pointer,
    pitch: int, carried_pitch: int, pieces: tl.tuple,
    slope: float, starts: tl.tuple, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """Each program combines its columns' `partials`, or reduces the columns itself, then goes through its share."""
    block, splits = tl.program_id(0), tl.num_programs(1)
    extent, c = tiles.extent_of(sizes, S), tiles.columns(block, S)
    source = tiles.source_of(x, pieces, starts, c, extent, S)
    entries = channels.load_stats(stats, c, extent[2])

    await_previous_kernel(S.overlap)
    if partials is None:
        total, moment = _sums(source, grad, other_grad, aux, residual_grad, entries, pitch, slope, None, extent, S)
    else:
        total, moment = add_partials(partials, c, extent, splits, S)
    owned = tl.where(tl.program_id(1) == 0, extent[2], 0)  # one split writes the parameters' gradients
    intercept, incline = _finish(total, moment, entries, weight_grad, bias_grad, extent[0], c, owned)

    if x_grad is not None:
        last_row = tiles.last_row_of_share(extent[0], S)
        for back in tl.range(0, last_row + 1, splits * S.rows, num_stages=S.stages):
            tile = tiles.tile_at(last_row - back, c, extent[0], extent[1], S)
            centred = tiles.load_input(source, tile, extent, S) - entries[0]
            g = _before_activation(
                grad, other_grad, aux, centred, entries, last_row - back, block, pitch, slope, extent, S
            )
            if S.training:
                g -= intercept + centred * incline
            _store_input_gradient(x_grad, g * entries[2], carried, carried_pitch, tile, extent, S)


@kernel
def send_gradient_sums(
    partials: Pointer, stats: Pointer, weight_grad: Pointer, bias_grad: Pointer, message: Pointer,
    splits: int, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """The parameters' gradients are this rank's share alone. Adding those up is the data-parallel wrapper's job."""
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    entries = channels.load_stats(stats, c, extent[2])

    await_previous_kernel(S.overlap)
    total, moment = add_partials(partials, c, extent, splits, S)
    channels.store(weight_grad, (moment * entries[1],), c, extent[2])
    channels.store(bias_grad, (total,), c, extent[2])
    channels.store(message, (total, moment), c, extent[2])


@kernel
def receive_gradient_sums(message: Pointer, stats: Pointer, fit: Pointer, sizes: tl.tuple, S: tl.constexpr) -> None:
    admit_next_kernel(S.admits)
    width, c = tiles.extent_of(sizes, S)[2], tiles.columns(tl.program_id(0), S)
    inverse_deviation, values = channels.load_stats(stats, c, width)[1], tl.load(stats + 5 * width)
    total, moment = channels.load(message, c, width), channels.load(message + width, c, width)
    channels.store(fit, (total / values, moment * inverse_deviation * inverse_deviation / values), c, width)
