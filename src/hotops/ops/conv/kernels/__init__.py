"""Convolution's device code. Importing this imports Triton."""

from hotops.ops.conv.kernels.sweeps import sweep, sweep_weights
from hotops.ops.conv.kernels.transpose import transpose
from hotops.ops.conv.kernels.walks import walk, walk_weights
from hotops.ops.conv.kernels.weights import combine_weights

__all__ = ["combine_weights", "sweep", "sweep_weights", "transpose", "walk", "walk_weights"]
