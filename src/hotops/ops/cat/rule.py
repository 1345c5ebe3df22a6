"""When PyTorch is the default. The figures are an H200's, with the host time of a quick machine."""

import math
from collections.abc import Sequence

from torch import Tensor

from hotops.ops.cat.plans import STRIDED_TILE, Plan, strided_axes
from hotops.runtime import device
from hotops.runtime.layouts import contiguous_strides

MIN_BYTES = 1 << 20
"""Of the first and last inputs together."""
MAX_INPUTS = 128

SAVING_A_BYTE = 0.67e-6
"""Microseconds, as are the costs: what the kernels gain on the device where PyTorch is far from the floor."""
CALL_COST, INPUT_COST, LAUNCH_COST, AUTOGRAD_COST = 6, 1.5, 10, 25
"""What Python adds on the host."""
PYTORCH_LAUNCH_COST = 8
BATCHED_RANK = 4
"""Above it, or with mixed dtypes, PyTorch launches a copy for each input."""


def is_hopeless(tensors: Sequence[Tensor]) -> bool:
    return tensors[0].nbytes + tensors[-1].nbytes < MIN_BYTES or len(tensors) > MAX_INPUTS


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

    saved = SAVING_A_BYTE * problem.nbytes + PYTORCH_LAUNCH_COST * (inputs - 1) * launches_each
    spent = CALL_COST + INPUT_COST * inputs + LAUNCH_COST * plan.blocks.count(None)
    spent += AUTOGRAD_COST * problem.differentiable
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
