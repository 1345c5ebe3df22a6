"""A `cat` of channels that copies only the pieces which were not made in their places.

The graph makes a `Room`, gives a `Slot` of it to each convolution that makes a piece, and then calls `join`. Neither is
more than a hint: a convolution that falls back makes its output elsewhere, and `join` then copies it. The pattern sees
to it that nothing overwrites a piece or the whole, and that no user of a piece can tell that it has gaps.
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


class Room:
    """Channels-last memory for so many channels. The first piece decides its other sizes."""

    __slots__ = ("_memory", "channels")

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self._memory: Tensor | None = None

    def place_for(self, piece: Buffer, start: int) -> Tensor | None:
        return self.part(start, piece.shape[1]) if self._admits(piece, start) else None

    def holds(self, pieces: Sequence[Tensor]) -> bool:
        """Whether PyTorch's `cat` of them would look like the first channels here."""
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
    room: Room
    start: int


def join(pieces: Sequence[Tensor], room: Room) -> Tensor:
    """`torch.cat(pieces, 1)`, as the room's first channels."""
    if (interception() and not is_rehearsing()) or current_backend() == "torch" or not room.holds(pieces):
        return CAT(pieces, 1, None)
    return _join(room, *pieces)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, room: Room, *pieces: Tensor) -> Tensor:
        ctx.widths, start = [each.shape[1] for each in pieces], 0
        ctx.set_materialize_grads(False)
        for piece, width in zip(pieces, ctx.widths, strict=True):
            place, start = room.part(start, width), start + width
            if piece.data_ptr() != place.data_ptr() or channel_pitch(piece) != room.channels:
                copy_pixels(piece, place)
        return room.part(0, start)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *([None] * len(ctx.widths) if grad is None else grad.split_with_sizes(ctx.widths, 1))


_join = direct_apply(_Join)
