"""Blocks of the caching allocator on a stream that nothing else allocates on, where addresses can be foreseen."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

SMALL = 1 << 20
"""The allocator keeps blocks up to this size in segments of their own, and splits off no remainder so small."""
GRAIN = 512


class Lease:
    """Memory that is allocated for as long as this object lives."""

    __slots__ = ("__weakref__", "_process", "address", "others")

    def __init__(self, stream: torch.cuda.Stream, nbytes: int) -> None:
        self._process, self.others = 0, list[Lease]()
        with torch.cuda._DeviceGuard(stream.device_index):
            self.address: int = torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream.cuda_stream)
        self._process = os.getpid()

    def __del__(self, process: Any = os.getpid, library: Any = torch._C) -> None:
        if self._process == process():
            library._cuda_cudaCachingAllocator_raw_delete(self.address)


def separable(span: range, tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those within a free block that the allocator could split off exactly, in the order of their addresses."""
    found, reached = list[Tensor](), span.start
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        before, after = tensor.data_ptr() - reached, span.stop - _end(tensor)
        if tensor.nbytes > SMALL and (before > SMALL or (found and not before)) and (after > SMALL or not after):
            found, reached = [*found, tensor], _end(tensor)
    return found


def divide(stream: torch.cuda.Stream, span: range, places: Sequence[Tensor]) -> tuple[Lease, list[Tensor]] | None:
    """Allocates a free block from its front: an ordinary tensor at each of the places, and a lease of the rest.

    None if the allocator puts anything elsewhere.
    """
    gaps, tensors, reached = [], [], span.start
    with torch.cuda.stream(stream):
        for place in (*places, None):
            if gap := (span.stop if place is None else place.data_ptr()) - reached:
                gaps.append(Lease(stream, gap))
                if gaps[-1].address != reached:
                    return None
            if place is not None:
                storage = torch.UntypedStorage(place.nbytes, device=place.device)  # `empty` may fill, on that stream
                if storage.data_ptr() != place.data_ptr():
                    return None
                tensors.append(place.new_empty(0).set_(storage, 0, place.shape, place.stride()))
                reached = _end(place)
    gaps[0].others = gaps[1:]
    return gaps[0], tensors


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() - (-tensor.nbytes // GRAIN) * GRAIN
