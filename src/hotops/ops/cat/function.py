"""The public `cat` and `stack`."""

from collections.abc import Sequence

from torch import Tensor

from hotops.ops.cat.operators import CAT, STACK


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.cat`."""
    return CAT(tensors, dim, out)


def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.stack`."""
    return STACK(tensors, dim, out)
