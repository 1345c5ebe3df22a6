"""hotops' operators, under PyTorch's names and signatures."""

from hotops.ops.norm.function import batch_norm, batch_norm_act
from hotops.ops.pool.function import max_pool2d

__all__ = ["batch_norm", "batch_norm_act", "max_pool2d"]
