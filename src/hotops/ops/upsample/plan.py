"""A call's arguments, which calls the kernels serve, and where PyTorch places an output pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.checks import FLOATS, is_list, require, require_floats, require_kernels, tried, wanted_gradients
from hotops.ops.core.tiling import Images
from hotops.runtime import hollow
from hotops.runtime.layouts import Shape, dense_strides, suggests_channels_last

LINEAR = "linear", "bilinear", "trilinear"
NEAREST = "nearest", "nearest-exact"
MAX_SIDE = 2**21
"""Up to here float32 places a pixel to within one."""


class Call(NamedTuple):
    """`cat([*before, interpolate(x, ...), *after], 1)`."""

    x: Tensor
    size: Any
    scale_factor: Any
    mode: str
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None
    before: Sequence[Tensor] = ()
    after: Sequence[Tensor] = ()
    dtype: torch.dtype | None = None
    """If given, the result is rounded to this, as autocast would round it for a convolution."""

    @property
    def pieces(self) -> list[Tensor]:
        return [*self.before, self.x, *self.after]

    def result(self) -> Tensor:
        y = F.interpolate(*self[:6])
        y = torch.cat([*self.before, y, *self.after], 1) if self.before or self.after else y
        return y.to(self.dtype) if self.dtype else y


@dataclass(frozen=True)
class Problem:
    pieces: tuple[Images, ...]
    needs_grad: tuple[bool, ...]
    resized: int
    """The index of the piece that is resized."""
    output: Images
    mode: str
    align_corners: bool
    scales: tuple[float | None, ...]

    @property
    def taps(self) -> int:
        """Along one axis."""
        return 1 + (self.mode in LINEAR)

    @property
    def ratios(self) -> tuple[float, ...]:
        """The step in the input from one output pixel to the next."""
        axes = zip(self.pieces[self.resized].shape[2:], self.output.shape[2:], self.scales, strict=True)
        if self.align_corners:
            return tuple((size - 1) / (length - 1) if length > 1 else 0.0 for size, length, _ in axes)
        return tuple(1 / scale if scale else size / length for size, length, scale in axes)

    @property
    def offsets(self) -> tuple[float, float]:
        """Added to an output pixel's index before that step, and taken off afterwards."""
        is_centred = self.mode != "nearest" and not self.align_corners
        return 0.5 * is_centred, 0.5 * (is_centred and self.mode in LINEAR)


def problem_of(call: Call) -> Problem:
    x, pieces = call.x, call.pieces
    for piece in pieces:
        require_floats(piece)
    require_kernels(x.device)
    require(3 <= x.dim() <= 5, f"there is no kernel for {x.dim()}-dimensional input")
    require(call.mode in (*NEAREST, LINEAR[x.dim() - 3]), f"there is no kernel for the mode {call.mode!r}")
    require(call.dtype is None or call.dtype in FLOATS, f"there is no kernel for {call.dtype}")
    sizes, scales = _resized(call)
    shapes = [(len(x), piece.shape[1] if piece.dim() == x.dim() else 0, *sizes) for piece in pieces]
    shapes[len(call.before)] = tuple(x.shape)
    is_channels_last = suggests_channels_last(x)
    for piece, shape in zip(pieces, shapes, strict=True):
        require((piece.shape, piece.device) == (shape, x.device), "the inputs differ in shape or device")
        require(suggests_channels_last(piece) == is_channels_last, "the inputs differ in layout")

    trial = _trial(call, is_channels_last)
    require(suggests_channels_last(trial) == is_channels_last, "PyTorch's output would have another layout")
    shape = len(x), sum(each[1] for each in shapes), *sizes
    return Problem(
        pieces=tuple(Images(tuple(each.shape), is_channels_last, each.dtype, x.device).checked() for each in pieces),
        needs_grad=wanted_gradients(*pieces),
        resized=len(call.before),
        output=Images(shape, is_channels_last, trial.dtype, x.device).checked(),
        mode=call.mode,
        align_corners=bool(call.align_corners),
        scales=scales,
    )


def _resized(call: Call) -> tuple[Shape, tuple[float | None, ...]]:
    """The output's sizes, and the scales that PyTorch goes by, if not by those."""
    sides, is_sized = call.x.shape[2:], call.size is not None
    given = call.size if is_sized else call.scale_factor
    values = tuple(given) if is_list(given) else (given,) * len(sides)
    is_usual = all(type(each) in ((int,) if is_sized else (int, float)) and 0 < each <= MAX_SIDE for each in values)
    is_clear = not is_sized or (call.scale_factor is None and not call.recompute_scale_factor)
    require(is_usual and is_clear and len(values) == len(sides), "the size or the scale is unusual")
    sizes = values if is_sized else tuple(math.floor(side * scale) for side, scale in zip(sides, values, strict=True))
    require(all(0 < each <= MAX_SIDE for each in (*sides, *sizes)), "a side is empty, or too long")
    if is_sized or call.recompute_scale_factor:
        return sizes, (None,) * len(sides)
    # Some of PyTorch's kernels ignore the scale where a side stays or doubles.
    axes = zip(sides, sizes, values, strict=True)
    require(all(size == side * scale or size not in (side, 2 * side) for side, size, scale in axes), "the scale is odd")
    return sizes, tuple(map(float, values))


def _trial(call: Call, is_channels_last: bool) -> Tensor:
    """A small call. The dtype and the layout depend on autocast, the device and, up to 16, the count of channels."""

    def small(piece: Tensor, side: int) -> Tensor:
        shape = 1, min(piece.shape[1], 16), *[side] * (piece.dim() - 2)
        return piece.new_empty_strided(shape, dense_strides(shape, not is_channels_last))

    with hollow.for_real():  # fake tensors drop channels-last below 16 channels, which CUDA's kernels keep
        before, after = ([small(each, 3) for each in pieces] for pieces in (call.before, call.after))
        trial = Call(small(call.x, 2), 3, None, call.mode, call.align_corners, None, before, after, call.dtype)
        return tried(trial.result)
