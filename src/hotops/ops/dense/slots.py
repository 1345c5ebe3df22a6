"""A `cat` of channels that copies only the pieces which were not written straight into its output.

The graph makes a `CatBuffer`, gives a `Slot` of it to each convolution that makes a piece, and then calls `join`. A
slot is only a hint: a convolution that falls back writes elsewhere, and `join` then copies its output. The pattern
ensures that nothing overwrites a piece or the whole, and that no user of a piece depends on its strides.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.cat import CAT
from hotops.ops.core.checks import FLOATS, MAX_PIXELS
from hotops.ops.dense.epilogue import copy_pixels
from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.layouts import channel_pitch, channels_last_strides, suggests_channels_last
from hotops.runtime.memory import Buffer
from hotops.runtime.modes import direct_apply, interception, is_plain
from hotops.tuner.settings import current_backend


class CatBuffer:
    """The output of a `cat` of that many channels, channels-last. The first piece decides its other sizes."""

    __slots__ = ("_memory", "channels")

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self._memory: Tensor | None = None

    def view_for(self, piece: Buffer, start: int) -> Tensor | None:
        """Where to write a piece of that form, from that channel on. None if it does not fit."""
        return self.part(start, piece.shape[1]) if self._admits(piece, start) else None

    def holds(self, pieces: Sequence[Tensor]) -> bool:
        """Whether they fit here in order, and PyTorch's `cat` of them would be channels-last too."""
        if not all(is_plain(each) and suggests_channels_last(each) for each in pieces):
            return False
        return all(map(self._admits, pieces, accumulate((each.shape[1] for each in pieces), initial=0)))

    def part(self, start: int, channels: int) -> Tensor:
        assert self._memory is not None
        return self._memory.narrow(1, start, channels).detach()

    def _admits(self, piece: Tensor | Buffer, start: int) -> bool:
        batch, channels, *sizes = piece.shape
        shape, dtype, place = torch.Size((batch, self.channels, *sizes)), piece.dtype, piece.device
        if self._memory is None:
            if dtype not in FLOATS or not 0 < shape.numel() <= MAX_PIXELS:
                return False
            self._memory = Buffer(shape, channels_last_strides(shape), dtype, place)()
        is_alike = (self._memory.shape, self._memory.dtype, self._memory.device) == (shape, dtype, place)
        return is_alike and start + channels <= self.channels


class Slot(NamedTuple):
    buffer: CatBuffer
    start: int
    """The first channel."""


def join(pieces: Sequence[Tensor], buffer: CatBuffer) -> Tensor:
    """`torch.cat(pieces, 1)`, as the buffer's first channels."""
    if (interception() and not is_rehearsing()) or current_backend() == "torch" or not buffer.holds(pieces):
        return CAT(pieces, 1, None)
    return _join(buffer, *pieces)


class _Join(torch.autograd.Function):
    """Not an `Implementation`: backward only takes views, and the shared Function would cost the host a tenth more."""

    @staticmethod
    def forward(ctx: Any, buffer: CatBuffer, *pieces: Tensor) -> Tensor:
        ctx.widths, start = [each.shape[1] for each in pieces], 0
        ctx.set_materialize_grads(False)
        for piece, width in zip(pieces, ctx.widths, strict=True):
            place, start = buffer.part(start, width), start + width
            if piece.data_ptr() != place.data_ptr() or channel_pitch(piece) != buffer.channels:
                copy_pixels(piece, place)
        return buffer.part(0, start)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *([None] * len(ctx.widths) if grad is None else grad.split_with_sizes(ctx.widths, 1))


_join = direct_apply(_Join)
