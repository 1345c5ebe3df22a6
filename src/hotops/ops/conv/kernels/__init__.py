"""Convolution's device code: two pairs of kernels serve every pass, rank, layout and width of group.

    walks      two dimensions and a small filter. Each pixel is read once for all the rows that it feeds
    sweeps     anything else, a row of taps at a time
    products   multiply-adds for a depthwise convolution, and matrix products for a grouped one
    strips     from a program to its pixels and channels, and their loads and stores
    isolation  keeps a NaN out of the groups that share its matrix
    weights    adds up the weight's gradient, of which each program leaves a part
    transpose  brings contiguous images to the matrix units and back

All are written in the terms of `scheme`.
"""

from hotops.ops.conv.kernels.sweeps import sweep, sweep_weights
from hotops.ops.conv.kernels.transpose import transpose
from hotops.ops.conv.kernels.walks import walk, walk_weights
from hotops.ops.conv.kernels.weights import combine_weights

__all__ = ["combine_weights", "sweep", "sweep_weights", "transpose", "walk", "walk_weights"]
