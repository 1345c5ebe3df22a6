"""The calls that the layout pass puts into a graph. Each may return its argument's memory."""

import math

import torch
from torch import Tensor

from hotops.runtime import layouts
from hotops.tuner.settings import current_backend

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def turned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Channels-last and cast as autocast would, in at most one launch. Its gradient returns contiguous."""
    if current_backend() == "torch":
        return tensor
    if tensor.is_contiguous():
        outer, channels, *sizes = tensor.shape
        if channels == 1 or math.prod(sizes) == 1:  # it lies right already
            return tensor.view(outer, *sizes, channels).movedim(-1, 1).to(dtype)
        if tensor.requires_grad:
            tensor = layouts.contiguous_view(tensor)
    if tensor.dim() == 3:
        return tensor.unsqueeze(2).to(dtype, memory_format=torch.channels_last).squeeze(2)
    return tensor.to(dtype, memory_format=_CHANNELS_LAST[tensor.dim()])


def turned_back(tensor: Tensor) -> Tensor:
    is_exact = tensor.stride() == layouts.contiguous_strides(tensor.shape)
    return tensor if is_exact else tensor.clone(memory_format=torch.contiguous_format)


def as_image(sequence: Tensor, axis: int) -> Tensor:
    """A view with that axis of size 1. A turned sequence gets the very strides of a channels-last image."""
    return sequence.mT.unsqueeze(axis - 1).movedim(-1, 1)
