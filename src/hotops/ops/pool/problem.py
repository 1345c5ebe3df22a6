"""What a pooling call asks for, in the terms that the kernels have."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hotops.ops.pool.windows import Axis, merged
from hotops.ops.support import MAX_PIXELS, require, tried
from hotops.runtime import layouts
from hotops.runtime.layouts import Shape, channels_last_strides, contiguous_strides, lies_as
from hotops.runtime.modes import any_autocast, no_saved_tensor_hooks
from hotops.tuner.arguments import Arguments

Fold = Literal["max", "amax", "mean", "lp"]


class Windows(NamedTuple):
    """A call's arguments, whatever its operator."""

    fold: Fold
    axes: tuple[Axis, ...]
    divisor: int | None = None
    """A mean's, in place of its count of taps."""
    count_padding: bool = True
    power: float = 1.0
    return_indices: bool = False
    keeps_axes: bool = True
    dtype: torch.dtype | None = None
    """The output's, where the call names one."""
    form: Literal["sliding", "adaptive", "reduction"] = "sliding"
    """Which of PyTorch's implementations the call would get."""


@dataclass(frozen=True)
class Pass:
    """Pooling of a dense tensor, as one launch each way does it."""

    fold: Fold
    axes: tuple[Axis, ...]
    batch: int
    channels: int
    planar: bool
    out_planar: bool
    dtype: torch.dtype
    out_dtype: torch.dtype
    device: torch.device
    divisor: float
    counted: bool
    """Whether the divisor is further multiplied by each window's count of taps."""
    count_padding: bool
    power: float

    @property
    def pixels(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def out_pixels(self) -> int:
        return math.prod(axis.windows for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def reach(self) -> int:
        return math.prod(axis.reach for axis in self.axes)

    @property
    def elements(self) -> int:
        return self.batch * self.channels * self.pixels


class Layout(NamedTuple):
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Problem:
    windows: Windows
    whole: Pass
    input: Layout
    """Dense. An input that lies otherwise is copied."""
    output: Layout
    is_contiguous: bool
    """Whether the input as given is plainly so."""
    differentiable: bool
    stock: Callable[[Tensor], Any] = field(compare=False)
    """The call in PyTorch's operators, on another input."""

    @property
    def is_batched(self) -> bool:
        return len(self.input.shape) == len(self.windows.axes) + 2


def problem_of(windows: Windows, stock: Callable[..., Any], args: Arguments) -> Problem:
    """Raises `NoKernel` for a call that is not for the kernels."""
    x, rest, axes = args[0], copy.deepcopy(args[1:]), windows.axes
    planes = tuple(x.shape[: -len(axes)])
    batch, channels = (1, *planes)[-2:]
    padded = math.prod(max(axis.size + 2 * axis.padding + _overhang(axis), axis.windows) for axis in axes)
    require(max(batch * padded, batch * channels) <= MAX_PIXELS, "the padded input has 2^31 pixels or more")
    fractions = [(axis.size + 1) * (axis.windows + 1) for axis in axes if axis.adaptive]
    require(max(fractions, default=0) <= MAX_PIXELS, "an adaptive axis is too long for 32-bit arithmetic")

    def on(input: Tensor) -> Any:
        return stock(input, *rest)

    shape = (*planes, *(axis.windows for axis in axes if windows.keeps_axes))
    strides, out_dtype = _output_form(x, shape, len(planes), on)
    out = torch.empty_strided(shape, strides, device="meta")
    out_planar, out_interleaved = _lies(out, len(planes))
    require(out_planar or out_interleaved, "PyTorch's output would be neither contiguous nor channels-last")

    # An input that may be either, or has to be copied, follows the output.
    planar, interleaved = _lies(x, len(planes))
    if not (planar or interleaved):
        interleaved = x.stride(len(planes) - 1) == 1
    planar = channels == 1 or (out_planar and not interleaved)
    dense = contiguous_strides(x.shape) if planar else _interleaved_strides(x.shape, len(planes))

    taps = math.prod(axis.kernel for axis in axes)
    counted = windows.divisor is None and any(axis.is_cut_short(windows.count_padding) for axis in axes)
    # Lp pooling multiplies its mean by the taps of a full window.
    divisor = (1 if counted else windows.divisor or taps) / (taps if windows.fold == "lp" else 1)
    whole = Pass(
        fold=windows.fold,
        axes=merged(axes),
        batch=batch,
        channels=channels,
        planar=planar,
        out_planar=planar or not out_interleaved,
        dtype=x.dtype,
        out_dtype=windows.dtype or out_dtype,
        device=x.device,
        divisor=divisor,
        counted=counted and windows.fold in ("mean", "lp"),
        count_padding=windows.count_padding or not counted,
        power=windows.power,
    )
    given = Layout(tuple(x.shape), x.stride() if lies_as(x, dense) else dense)
    differentiable = torch.is_grad_enabled() and x.requires_grad
    return Problem(windows, whole, given, Layout(shape, strides), layouts.is_plainly_contiguous(x), differentiable, on)


def _overhang(axis: Axis) -> int:
    """How far the last window passes the padded input."""
    end = (axis.windows - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
    return 0 if axis.adaptive else max(0, end - axis.size - 2 * axis.padding)


def _interleaved_strides(shape: Shape, leading: int) -> Shape:
    """Channels-last, batched or not."""
    return channels_last_strides(shape) if leading == 2 else channels_last_strides((1, *shape))[1:]


def _lies(tensor: Tensor, leading: int) -> tuple[bool, bool]:
    """Whether it is contiguous, and whether it is channels-last."""
    return tensor.is_contiguous(), lies_as(tensor, _interleaved_strides(tensor.shape, leading))


def _output_form(x: Tensor, shape: Shape, leading: int, stock: Callable[[Tensor], Any]) -> tuple[Shape, torch.dtype]:
    """The strides and dtype of PyTorch's output.

    Beyond contiguous input, its rule varies by operator, device, release and autocast, so it is run to see: on two
    images of two channels, where that tells.
    """
    is_contiguous = layouts.is_plainly_contiguous(x)
    if is_contiguous and not any_autocast():
        return contiguous_strides(shape), x.dtype
    if is_contiguous or (leading == 2 and layouts.is_plainly_channels_last(x)):
        few = (*(min(size, 2) for size in x.shape[:leading]), *x.shape[leading:])
        strides = layouts.dense_strides(few, planar=is_contiguous)
        output = _sample(stock, x.new_empty_strided(few, strides), x)
        for rule in (contiguous_strides, channels_last_strides)[:leading]:
            if output.stride() == rule(output.shape):
                return rule(shape), output.dtype
    output = _sample(stock, x.detach(), x)
    return output.stride(), output.dtype


def _sample(stock: Callable[[Tensor], Any], input: Tensor, like: Tensor) -> Tensor:
    with no_saved_tensor_hooks():
        outputs = tried(lambda: stock(input.requires_grad_(like.requires_grad and torch.is_grad_enabled())))
    return outputs if isinstance(outputs, Tensor) else outputs[0]
