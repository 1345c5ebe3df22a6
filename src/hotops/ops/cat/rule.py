"""When PyTorch is the default. The figures are an H200's, with the host time of a quick machine."""

import math

from hotops.ops.cat.plans import STRIDED_TILE, Plan, strided_axes
from hotops.runtime import device
from hotops.runtime.layouts import contiguous_strides

MIN_BYTES = 1 << 20
"""Of the first and last inputs together."""
MAX_INPUTS = 128

BYTES_A_MICROSECOND = 2.1e6
"""Of output, at the floor."""
BATCHED_RANK = 4
"""Above it, or with mixed dtypes, PyTorch launches a copy for each input."""


def reason_to_hand_over(plan: Plan) -> str | None:
    problem, inputs = plan.problem, len(plan.pieces)
    if device.interpreting():
        return None
    if plan.conversions:
        return "PyTorch converts as it copies"
    tiled = (strided_axes(problem, piece) for piece, block in zip(plan.pieces, plan.blocks, strict=True) if not block)
    if any(axes[0][0] * axes[1][0] < STRIDED_TILE for axes in tiled):
        return "a strided input's densest axes are too short to fill a tile"
    launches_each = len(problem.shape) > BATCHED_RANK or len(set(problem.dtypes)) > 1
    narrowest = min(block.width for block in plan.blocks if block) * problem.dtype.itemsize if any(plan.blocks) else 0
    is_easy = layout(plan) == "contiguous" and alignment(plan) >= 4 and (narrowest >= 32 or problem.dim == 0)
    if is_easy and not launches_each:
        return "PyTorch is near the floor here"

    saved = 1.4 * problem.nbytes / BYTES_A_MICROSECOND + (8 * (inputs - 1) if launches_each else 0)
    spent = 6 + 1.5 * inputs + 10 * plan.blocks.count(None) + (25 if problem.differentiable else 0)
    return None if saved > spent else "so small a call costs the host less in PyTorch"


def layout(plan: Plan) -> str:
    if None in plan.blocks:
        return "strided"
    if any(block and block.pitch not in (0, block.width) for block in plan.blocks):
        return "sliced"
    return "contiguous" if plan.problem.strides == contiguous_strides(plan.problem.shape) else "channels-last"


def alignment(plan: Plan) -> int:
    """In bytes, of every input's rows, if its first is aligned."""
    lengths = (length for block in plan.blocks if block for length in (block.width, block.pitch))
    return math.gcd(math.gcd(*lengths) * plan.problem.dtype.itemsize, 16)
