"""What follows a forward kernel's sums. `E` is a `plan.Epilogue`.

A norm's vectors are its `mean`, `variance`, `gain` and `shift`. An *affine* is the factor and the term that they come
to. It is empty where there is no norm, or none left to apply.
"""

import triton
import triton.language as tl

from hotops.ops.core.kernels import activated
from hotops.ops.norm.kernels.channels import load, load_state, stats_rows
from hotops.runtime.jit import Pointer


@triton.jit
def affine_of(
    bias: Pointer, mean: Pointer, variance: Pointer, gain: Pointer, shift: Pointer, channel: tl.tensor,
    count: tl.tensor, E: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """It takes in the convolution's bias, which would cost registers of its own."""
    state = load_state(gain, shift, mean, variance, channel, count)
    entries = stats_rows(state, state[2] - load(bias, channel, count), state[3], E.eps)
    return entries[2], entries[3] - entries[0] * entries[2]


@triton.jit
def finished(total: tl.tensor, affine: tl.tuple, E: tl.constexpr) -> tl.tensor:
    if len(affine) > 0:
        total = total * affine[0] + affine[1]
    return activated(total, E.slope, E)
