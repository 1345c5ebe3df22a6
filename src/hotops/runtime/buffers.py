"""Allocation at a fraction of `torch.empty`'s host cost, by the route that Inductor's wrappers take."""

from collections.abc import Sequence

import torch
from torch import Tensor

_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)

copy_each = torch._foreach_copy_
"""One launch, if each target lies as its source does."""


class Buffer:
    """Makes uninitialised tensors of one shape, layout, dtype and device."""

    __slots__ = ("_gpu", "device", "dtype", "shape", "strides")

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.strides, self.dtype, self.device = tuple(shape), tuple(strides), dtype, device
        self._gpu = device.type == "cuda" and _empty_on_current_gpu is not None

    @classmethod
    def flat(cls, size: int, dtype: torch.dtype, device: torch.device) -> "Buffer":
        return cls((size,), (1,), dtype, device)

    def __call__(self) -> Tensor:
        if self._gpu and self.device.index == torch._C._cuda_getDevice():
            return _empty_on_current_gpu(self.shape, self.strides, self.dtype)  # type: ignore[misc]
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
