"""The default: the microseconds that a kernel would save in each pass, against the vendor's library.

The figures are fitted to cuDNN 9 on an H200, whose tiles have 32 or 64 channels however few there are. On any other GPU
they only say which passes are worth a race.
"""

import math

import torch

from hotops.ops.dense import tiles
from hotops.ops.dense.plan import Geometry, Problem
from hotops.ops.dense.tiles import traffic
from hotops.runtime import device
from hotops.runtime.layouts import ceil_div

LEAST = 2**14
"""In elements. A smaller pass takes no longer than its launch."""
LEAST_FOR_STATISTICS = 2**24
"""In elements. A norm reads a smaller output from L2, which is quicker than summing it in the convolution."""
LEAST_SLIDING = 2**22


def convolving(problem: Problem, may_fuse: bool = True) -> float:
    """The vendor's convolution is followed by one pass for the epilogue, unless it `may_fuse` that and can."""
    geometry, epilogue = problem.geometry, problem.epilogue
    if not _is_measured(geometry):
        return 0
    width = 32 if geometry.outputs <= 32 else 64
    cost = 4.5 if width == 32 else 2.05 if geometry.outputs <= 64 else 1.35
    cost *= 2 if geometry.transposed and geometry.is_strided and geometry.outputs <= 64 else 1
    busy = _operations(geometry, _padded(geometry.inputs, 32), _padded(geometry.outputs, width)) * cost
    busy = max(busy, 1.15 * traffic(geometry.source_shape, geometry.target_shape))
    theirs = (4.5 if geometry.taps > 1 else 2.6) + max(busy, geometry.taps * geometry.inputs / 700)
    if epilogue.steps and not (may_fuse and vendor_fuses(problem)):
        theirs += 1.2 + (2 + epilogue.has_residual) * traffic(geometry.target_shape)
    return theirs - tiles.estimate(problem, tiles.default_tile(problem))


def correlating(problem: Problem) -> float:
    geometry = problem.geometry
    narrowest = min(geometry.inputs, geometry.outputs)
    if not _is_measured(geometry) or narrowest > (64 if geometry.taps > 1 else 16):
        return 0
    moved = traffic(geometry.source_shape, geometry.target_shape)
    inputs, outputs = (_padded(each, 16) for each in (geometry.inputs, geometry.outputs))
    ours = max(_operations(geometry, inputs, outputs) * (1.8 if narrowest > 32 else 2.6), 1.4 * moved)
    return max(_operations(geometry, _padded(inputs, 64), _padded(outputs, 64)) * 2, 2 * moved) - ours


def fusing(problem: Problem) -> float:
    """In PyTorch, each step of the epilogue would read and write the output again."""
    return 2 * traffic(problem.geometry.target_shape) * len(problem.epilogue.steps)


def fuses_statistics(problem: Problem) -> bool:
    """Whether the kernel should find a norm's statistics too."""
    return math.prod(problem.geometry.target_shape) >= LEAST_FOR_STATISTICS and not slides(problem)


def slides(problem: Problem) -> bool:
    """Whether a sliding window is faster. With 16 channels each way, it keeps all the weights in a warp's registers."""
    geometry = problem.geometry
    is_large = math.prod(geometry.source_shape) >= LEAST_SLIDING
    return geometry.inputs == geometry.outputs == 16 and is_large and problem.suits_sliding_window


def vendor_fuses(problem: Problem) -> bool:
    """Whether cuDNN adds the bias and applies the ReLU at no cost. For a 1 x 1 filter, that would rule out cuBLAS."""
    geometry, facts = problem.geometry, device.facts(problem.geometry.device)
    is_usual = len(geometry.spans) == 2 and geometry.taps > 1 and not (geometry.transposed or problem.contiguous)
    is_aligned = geometry.dtype.itemsize == 2 and geometry.inputs % 8 == geometry.outputs % 8 == 0
    has_cudnn = facts.architecture == "sm_90" and torch.backends.cudnn.enabled and geometry.device.type == "cuda"
    return (
        problem.epilogue.steps == ["bias", "relu"]
        and not problem.epilogue.keeps
        and is_usual
        and is_aligned
        and has_cudnn
    )


def _is_measured(geometry: Geometry) -> bool:
    return geometry.dtype.itemsize == 2 and max(map(math.prod, (geometry.source_shape, geometry.target_shape))) >= LEAST


def _operations(geometry: Geometry, inputs: int, outputs: int) -> float:
    """GFLOP, at those counts of channels."""
    return 2e-9 * geometry.taps * geometry.batch * math.prod(geometry.untransposed.target_shape[2:]) * inputs * outputs


def _padded(channels: int, unit: int) -> int:
    return ceil_div(channels, unit) * unit
