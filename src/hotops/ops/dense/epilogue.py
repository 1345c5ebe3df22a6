"""Images as the kernels read them, and the epilogue and its gradient as launches of their own."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.checks import MAX_PIXELS
from hotops.ops.core.convolution.auxiliary import Relayout
from hotops.ops.core.tiling import Images, column_sums
from hotops.ops.dense.plan import Epilogue
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, channel_pitch, vector_width
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer
from hotops.tuner.dispatch import MAX_CHOICES

TILE = 4096
PROGRAMS_A_PROCESSOR = 4


@dataclass(frozen=True)
class Config:
    pixels: int
    outputs: int
    target_vector: int
    overlap: bool
    precise: bool
    activation: str
    adds_last: bool


class Pixels:
    """Channels-last images of one shape. They may be some of a wider tensor's channels, whose count is the *pitch*."""

    def __init__(self, shape: Shape, dtype: torch.dtype, place: torch.device) -> None:
        self.dense = Relayout(shape, False, dtype, place)
        self.new, self.channels, self.count = self.dense.new, shape[1], math.prod(shape) // shape[1]
        self._width = 16 if self.channels <= 16 else 32 if self.channels % 64 in range(1, 33) else 64
        self.blocks, self.tiles = ceil_div(self.channels, self._width), ceil_div(self.count, TILE // self._width)

    def pitch_of(self, tensor: Tensor) -> int:
        """0 if the kernels cannot address it where it lies."""
        if tensor.stride() == self.new.strides:
            return self.channels
        pitch = channel_pitch(tensor)
        return pitch if pitch % vector_width(self.channels) == 0 and pitch * self.count <= MAX_PIXELS else 0

    def read(self, tensor: Tensor | None) -> tuple[Any, int]:
        """The tensor or a dense copy, and its pitch."""
        if tensor is None:
            return None, 0
        pitch = self.pitch_of(tensor)
        return (tensor, pitch) if pitch else (self.dense(tensor), self.channels)

    def without_gaps(self, tensor: Tensor) -> Tensor:
        """For the vendor's library. PyTorch would close them at a third of the speed."""
        return copy_pixels(tensor, self.new()) if self.pitch_of(tensor) > self.channels else tensor

    def launch(self, kernel: Any, epilogue: Epilogue, shares: int) -> Launch:
        """So many programs share the tiles of each block of channels."""
        place, is_precise = self.new.device, self.new.dtype is torch.float32
        config = Config(
            TILE // self._width, self._width, vector_width(self.channels), device.facts(place).overlaps_launches,
            is_precise, epilogue.activation, adds_last=epilogue.gain is not None,
        )  # fmt: skip
        return Launch(
            kernel, place, (shares * self.blocks,), warps=4, overlap=config.overlap,
            **numbers_of(epilogue), count=self.count, channels=self.channels, S=config,
        )  # fmt: skip


def numbers_of(epilogue: Epilogue) -> dict[str, Any]:
    return {"slope": float(epilogue.slope), "gain": 1.0 if epilogue.gain is None else float(epilogue.gain)}


class Finish:
    """Applies an epilogue to the vendor's output."""

    def __init__(self, pixels: Pixels, epilogue: Epilogue) -> None:
        from hotops.ops.dense.kernels.epilogue import apply_epilogue

        self._pixels, self._launch = pixels, pixels.launch(apply_epilogue, epilogue, pixels.tiles)

    def __call__(
        self, z: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor, before: Tensor | None
    ) -> Tensor:
        (z, pitch), (residual, residual_pitch) = self._pixels.read(z), self._pixels.read(residual)
        pitches = hidden((pitch, residual_pitch, self._pixels.pitch_of(y)))
        self._launch((z, bias if bias is None else bias.contiguous(), residual, y, before), pitches)
        return y


def copy_pixels(source: Tensor, target: Tensor) -> Tensor:
    return _copier(source.shape, source.dtype, source.device)(source, None, None, target, None)


@lru_cache(MAX_CHOICES)
def _copier(shape: Shape, dtype: torch.dtype, place: torch.device) -> Finish:
    return Finish(Pixels(shape, dtype, place), Epilogue())


class Tally:
    """From the moments of each tile of a convolution's output to a batch norm's `stats`."""

    def __init__(self, tiles: int, channels: int, place: torch.device) -> None:
        from hotops.ops.dense.kernels.epilogue import merge_tile_moments

        self.new_moments = Buffer.flat((1 + 2 * channels) * tiles, torch.float32, place)
        self._new_stats, overlap = (
            Buffer.flat(5 * channels, torch.float32, place),
            device.facts(place).overlaps_launches,
        )
        self._merge = Launch(
            merge_tile_moments, place, (channels,), warps=8, overlap=overlap, tiles=tiles, BLOCK=TILE, OVERLAP=overlap
        )

    def __call__(self, moments: Tensor | None) -> Tensor:
        stats = self._new_stats()
        self._merge((moments, stats))
        return stats


class EpilogueGradient:
    """From the gradient of the output to that of the sum of products. The bias's is summed on the way."""

    def __init__(self, pixels: Pixels, epilogue: Epilogue, sums: bool) -> None:
        self._pixels, self._epilogue, self._sums = pixels, epilogue, sums
        self._changes = bool(epilogue.activation) or epilogue.gain not in (None, 1)

    def __call__(self, grad: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`y` is the activation's output."""
        if not (self._changes or self._sums):
            return grad, None
        launch, new_partials, combine, new_sums = self._built
        (grad, pitch), (y, y_pitch) = self._pixels.read(grad), self._pixels.read(y)
        z_grad = self._pixels.new() if self._changes else None
        partials, sums = (new_partials(), new_sums()) if self._sums else (None, None)
        launch((grad, y, z_grad, partials), hidden((pitch, y_pitch)))
        if self._sums:
            combine((partials, sums, None, None))
        return grad if z_grad is None else z_grad, sums

    @cached_property
    def _built(self) -> tuple[Launch, Buffer, Launch, Buffer]:
        from hotops.ops.dense.kernels.epilogue import differentiate_epilogue

        pixels, new, channels = self._pixels, self._pixels.new, self._pixels.channels
        shares = min(pixels.tiles, ceil_div(PROGRAMS_A_PROCESSOR * device.facts(new.device).processors, pixels.blocks))
        return (
            pixels.launch(differentiate_epilogue, self._epilogue, shares),
            Buffer.flat(shares * channels, torch.float32, new.device),
            column_sums(Images(new.shape, True, new.dtype, new.device), shares, channels, 0),
            Buffer.flat(channels, new.dtype, new.device),
        )
