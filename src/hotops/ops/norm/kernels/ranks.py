"""What takes the place of *combine* when ranks share their statistics: a kernel on each side of a collective.

A `message` is what `nn.SyncBatchNorm` sends, in float32. Forward, it is a row of means, a row of inverse deviations and
the count. Backward, it is a row each for the sums of `g` and of `g * (x - mean)`. The count of all the ranks' values
follows the table's five rows, as the host never learns it.
"""

import triton.language as tl

from hotops.ops.norm.kernels import channels, moments, tiles
from hotops.ops.norm.kernels.backward import add_partials
from hotops.runtime.jit import Pointer, admit_next_kernel, await_previous_kernel, kernel


@kernel
def send_moments(
    partials: Pointer, message: Pointer, eps: float, splits: int, values: int, sizes: tl.tuple, S: tl.constexpr
) -> None:
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)

    await_previous_kernel(S.overlap)
    mean, variance = moments.of_partials(partials, c, extent, splits, S)
    channels.store(message, (mean, tl.rsqrt(variance + eps)), c, extent[2])
    tl.store(message + 2 * extent[2] + c, tl.cast(values, tl.float32), c == 0)


@kernel
def receive_moments(
    messages: Pointer,
    weight: Pointer, bias: Pointer, running_mean: Pointer, running_var: Pointer, batches: Pointer, table: Pointer,
    momentum: float, eps: float, ranks: int, sizes: tl.tuple, ROWS: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(S.admits)
    width, c = tiles.extent_of(sizes, S)[2], tiles.columns(tl.program_id(0), S)
    state = moments.load_state(weight, bias, running_mean, running_var, c, width)

    rank = tl.arange(0, ROWS)[:, None]
    message = messages + rank.to(tl.int64) * (2 * width + 1)
    count = tl.load(message + 2 * width, rank < ranks, other=0)
    counted = (count > 0) & (c < width)  # an empty rank sends zeros
    mean, deviation = tl.load(message + c, counted, other=0), 1 / tl.load(message + width + c, counted, other=1)
    total, mean, squares = moments.merge(
        tl.sum(count, 0, keep_dims=True), count, mean, count * (deviation * deviation - eps)
    )

    entries = moments.table_rows(state, mean, squares / total, eps)
    channels.store(table, entries, c, width)
    tl.store(table + 5 * width + c, total, c == 0)
    moments.track(running_mean, running_var, batches, state, entries, momentum, total / (total - 1), c, width, S)


@kernel
def send_gradient_sums(
    partials: Pointer, table: Pointer, weight_grad: Pointer, bias_grad: Pointer, message: Pointer,
    splits: int, sizes: tl.tuple, S: tl.constexpr,
) -> None:  # fmt: skip
    """The parameters' gradients are this rank's share alone. Adding those up is the data-parallel wrapper's job."""
    extent, c = tiles.extent_of(sizes, S), tiles.columns(tl.program_id(0), S)
    entries = channels.load_table(table, c, extent[2])

    await_previous_kernel(S.overlap)
    total, moment = add_partials(partials, c, extent, splits, S)
    channels.store(weight_grad, (moment * entries[1],), c, extent[2])
    channels.store(bias_grad, (total,), c, extent[2])
    channels.store(message, (total, moment), c, extent[2])


@kernel
def receive_gradient_sums(message: Pointer, table: Pointer, fit: Pointer, sizes: tl.tuple, S: tl.constexpr) -> None:
    admit_next_kernel(S.admits)
    width, c = tiles.extent_of(sizes, S)[2], tiles.columns(tl.program_id(0), S)
    inverse_deviation, values = channels.load_table(table, c, width)[1], tl.load(table + 5 * width)
    total, moment = channels.load(message, c, width), channels.load(message + width, c, width)
    channels.store(fit, (total / values, moment * inverse_deviation * inverse_deviation / values), c, width)
