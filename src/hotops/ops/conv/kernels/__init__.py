"""Convolution's device code: two pairs of kernels serve every call, and a third is faster for large filters.

    walks      two dimensions and a small filter. Each pixel is read once for all the rows that it feeds
    sweeps     anything else, a row of taps at a time
    bands      a large depthwise filter, as a banded matrix on the matrix units
    products   multiply-adds for a depthwise convolution, and matrix products for a grouped one
    strips     from a program to its pixels and channels, and their loads and stores
    isolation  keeps a NaN out of the groups that share its matrix
    weights    adds up the weight's gradient, of which each program leaves a part
    transpose  brings contiguous images to the matrix units and back

All but `bands` are written in the terms of `scheme`.
"""

from hotops.ops.conv.kernels.bands import convolve_banded, correlate_banded, spread_filters
from hotops.ops.conv.kernels.sweeps import sweep, sweep_weights
from hotops.ops.conv.kernels.transpose import transpose
from hotops.ops.conv.kernels.walks import walk, walk_weights
from hotops.ops.conv.kernels.weights import combine_weights

__all__ = [
    "combine_weights", "convolve_banded", "correlate_banded", "spread_filters", "sweep", "sweep_weights", "transpose",
    "walk", "walk_weights",
]  # fmt: skip
