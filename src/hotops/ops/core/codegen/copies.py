"""Copies between layouts. PyTorch moves a slice or a transpose an element at a time, in up to 4 times as long."""

import functools

import torch
from torch import Tensor

from hotops.ops.core.checks import FLOATS, MAX_PIXELS
from hotops.ops.core.codegen import MIN_TILE, TILES, Pass, Write
from hotops.ops.core.codegen.geometry import Form, Space
from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.layouts import Shape, lies_as
from hotops.tuner.host_cost import is_replayed

MIN_ELEMENTS, MIN_REPLAYED_ELEMENTS = 2**20, 2**16
"""A smaller copy would not repay the host's time, or takes no longer than its launch."""

_Layout = tuple[Shape, torch.dtype]


def relaid(tensor: Tensor, strides: Shape) -> Tensor:
    """As `with_strides`, outside autograd."""
    if tensor.stride() == strides or lies_as(tensor, strides):
        return tensor
    target = tensor.new_empty_strided(tensor.shape, strides)
    return target if copied(target, tensor) else target.copy_(tensor)


def copied(target: Tensor, source: Tensor) -> bool:
    """Whether a kernel has filled the dense `target`, which has the same shape and may have another dtype."""
    least = MIN_REPLAYED_ELEMENTS if is_replayed() else MIN_ELEMENTS
    if not least <= source.numel() <= MAX_PIXELS or source.is_neg():
        return False
    build = _copier.__wrapped__ if is_rehearsing() else _copier
    run = build(tuple(source.shape), (source.stride(), source.dtype), (target.stride(), target.dtype), source.device)
    if run:
        run({"x0": source, "copy": target})
    return run is not None


@functools.lru_cache(1024)
def _copier(shape: Shape, old: _Layout, new: _Layout, place: torch.device) -> Pass | None:
    axes = tuple(axis for axis, size in enumerate(shape) if size > 1)
    source, target = Form(shape, *old, axes), Form(shape, *new, axes)
    space = Space.like(target, shape)
    sizes, _ = space.folded([source, target])
    fills_tiles = len(sizes) < 3 or (len(sizes) == 3 and sizes[1] * sizes[2] >= MIN_TILE)
    if not (fills_tiles and source.dtype in FLOATS and target.dtype in FLOATS):
        return None
    return Pass("region_copy", space, place, TILES["triton"], {}, {}, {"x0": source}, {"copy": Write("x0", target)})
