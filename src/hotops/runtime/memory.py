"""Allocating memory, and running out of it."""

from collections.abc import Callable, Sequence
from itertools import starmap

import torch
from torch import Tensor

from hotops.runtime.hollow import is_rehearsing

_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)

copy_each = torch._foreach_copy_
"""One launch, if each target lies as its source does."""


class Buffer:
    """Makes uninitialised tensors of one shape, layout, dtype and device.

    It takes the route of Inductor's wrappers, at a fraction of `torch.empty`'s host cost.
    """

    __slots__ = ("_gpu", "device", "dtype", "shape", "strides")

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.strides, self.dtype, self.device = tuple(shape), tuple(strides), dtype, device
        self._gpu = device.type == "cuda" and _empty_on_current_gpu is not None

    @classmethod
    def flat(cls, size: int, dtype: torch.dtype, device: torch.device) -> "Buffer":
        return cls((size,), (1,), dtype, device)

    def __call__(self) -> Tensor:
        if self._gpu and self.device.index == torch._C._cuda_getDevice() and not is_rehearsing():
            return _empty_on_current_gpu(self.shape, self.strides, self.dtype)  # type: ignore[misc]
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Buffers:
    """Makes a tensor for each of many buffers on one device, with no Python in between."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers, self._forms = buffers, [(each.shape, each.strides, each.dtype) for each in buffers]
        self._gpu = buffers[0].device.index if buffers and all(each._gpu for each in buffers) else None

    def __call__(self) -> list[Tensor]:
        if self._gpu is not None and self._gpu == torch._C._cuda_getDevice() and not is_rehearsing():
            return list(starmap(_empty_on_current_gpu, self._forms))  # type: ignore[arg-type]
        return [new() for new in self._buffers]


def borrowed(tensor: Tensor) -> Tensor:
    """A view of its memory that does not keep that allocated."""
    storage = tensor.untyped_storage()
    with torch._C._DisableTorchDispatch():
        unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


def write_detector(tensor: Tensor) -> Callable[[], bool]:
    """Tells whether the tensor has been written since, and does not keep its memory."""
    with torch._C._DisableTorchDispatch():
        probe = tensor.detach()
        probe.data = tensor.new_empty(0)
    return lambda before=probe._version: probe._version != before  # type: ignore[misc]


_SIGNS = "out of memory", "_STATUS_ALLOC_FAILED", "can't allocate memory"
"""From a GPU's driver, from its libraries, and from PyTorch's allocator for the CPU."""


def ran_out(error: BaseException | None) -> bool:
    """Whether it is, or was raised from, such an error. It then says nothing about the work that failed."""
    if error is None:
        return False
    is_told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_told or isinstance(error, torch.OutOfMemoryError) or ran_out(error.__cause__)


def unpinned(error: BaseException) -> BaseException:
    """Drops its traceback, and the tensors in it. In Python 3.12, a context manager that raises another keeps them."""
    return error.with_traceback(None)
