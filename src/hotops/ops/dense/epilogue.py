"""The epilogue and its gradient, as launches of their own. With no steps, the epilogue is a copy between pitches."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.tiling import Images, column_sums
from hotops.ops.dense.pixels import Pixels
from hotops.ops.dense.plan import Epilogue
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, vector_width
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


def _tiling(pixels: Pixels) -> tuple[int, int, int]:
    """A tile's channels, and how many tiles there are across the channels and down the pixels."""
    width = 16 if pixels.channels <= 16 else 32 if pixels.channels % 64 in range(1, 33) else 64
    return width, ceil_div(pixels.channels, width), ceil_div(pixels.count, TILE // width)


def _launch(kernel: Any, pixels: Pixels, epilogue: Epilogue, shares: int) -> Launch:
    """The tiles of each block of channels are divided among `shares` programs."""
    (width, blocks, _), place = _tiling(pixels), pixels.new.device
    config = Config(
        TILE // width, width, vector_width(pixels.channels), device.facts(place).overlaps_launches,
        pixels.new.dtype is torch.float32, epilogue.activation, adds_last=epilogue.gain is not None,
    )  # fmt: skip
    return Launch(
        kernel, place, (shares * blocks,), warps=4, overlap=config.overlap,
        **numbers_of(epilogue), count=pixels.count, channels=pixels.channels, S=config,
    )  # fmt: skip


def numbers_of(epilogue: Epilogue) -> dict[str, Any]:
    return {"slope": float(epilogue.slope), "gain": 1.0 if epilogue.gain is None else float(epilogue.gain)}


class EpilogueLaunch:
    """Applies an epilogue to the vendor's output."""

    def __init__(self, pixels: Pixels, epilogue: Epilogue) -> None:
        from hotops.ops.dense.kernels.epilogue import apply_epilogue

        *_, tiles = _tiling(pixels)
        self._pixels, self._launch = pixels, _launch(apply_epilogue, pixels, epilogue, tiles)

    def __call__(
        self, z: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor, before: Tensor | None
    ) -> Tensor:
        (z, pitch), (residual, residual_pitch) = self._pixels.read(z), self._pixels.read(residual)
        pitches = hidden((pitch, residual_pitch, self._pixels.pitch_of(y)))
        self._launch((z, bias if bias is None else bias.contiguous(), residual, y, before), pitches)
        return y


def copy_pixels(source: Tensor, target: Tensor) -> Tensor:
    return _copier(source.shape, source.dtype, source.device)(source, None, None, target, None)


def without_gaps(pixels: Pixels, tensor: Tensor) -> Tensor:
    """For the vendor's library. PyTorch would copy a slice of channels at a third of the speed."""
    return copy_pixels(tensor, pixels.new()) if pixels.pitch_of(tensor) > pixels.channels else tensor


@lru_cache(MAX_CHOICES)
def _copier(shape: Shape, dtype: torch.dtype, place: torch.device) -> EpilogueLaunch:
    return EpilogueLaunch(Pixels(shape, dtype, place), Epilogue())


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
        _, blocks, tiles = _tiling(pixels)
        shares = min(tiles, ceil_div(PROGRAMS_A_PROCESSOR * device.facts(new.device).processors, blocks))
        return (
            _launch(differentiate_epilogue, pixels, self._epilogue, shares),
            Buffer.flat(shares * channels, torch.float32, new.device),
            column_sums(Images(new.shape, True, new.dtype, new.device), shares, channels, 0),
            Buffer.flat(channels, new.dtype, new.device),
        )
