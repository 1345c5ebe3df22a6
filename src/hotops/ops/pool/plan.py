"""Which calls the kernels serve, and the chains of passes that can run one."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import MAX_PIXELS, require, tried
from hotops.ops.pool.windows import Axis, Reduction, Windows, merged
from hotops.runtime import device, layouts
from hotops.runtime.layouts import Shape, ceil_div, channels_last_strides, contiguous_strides, lies_as
from hotops.runtime.modes import any_autocast, no_saved_tensor_hooks
from hotops.tuner.arguments import Arguments

MAX_PATCH_TAPS = 27
MAX_PATCH_SIDE = 16
SEPARABLE_REACH = 9
"""Where more windows than this cover a pixel, a pass for each axis is the default."""
MIN_PIECE = 256
"""The fewest taps worth a window of their own, when a long one is split."""
BYTES_A_PROGRAM = 1 << 15
IDLE_PIECES = 6
"""A second launch pays where each window would be split into this many."""


@dataclass(frozen=True)
class Pass:
    """Pooling of a dense tensor, as one launch each way does it."""

    reduction: Reduction
    axes: tuple[Axis, ...]
    batch: int
    channels: int
    contiguous: bool
    out_contiguous: bool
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

    @property
    def fits_patches(self) -> bool:
        """Whether the window is regular, and small enough to compile a kernel for."""
        regular = all(axis.dilation == 1 and not axis.adaptive for axis in self.axes)
        sides = [max(axis.kernel, axis.stride) for axis in self.axes]
        small = max(sides) <= MAX_PATCH_SIDE and math.prod(sides) <= MAX_PATCH_TAPS
        # A window as large as the image would compile again for each size.
        follows_the_image = self.axes[-1].is_whole
        planes = self.batch * (self.channels if self.contiguous else 1)
        countable = planes * max(self.pixels // self.axes[-1].stride + 1, self.out_pixels) * 2 <= MAX_PIXELS
        return self.reduction != "amax" and regular and small and countable and not follows_the_image

    @property
    def aux_dtype(self) -> torch.dtype | None:
        if self.reduction in ("mean", "lp"):
            return torch.float32 if self.reduction == "lp" else None
        most = self.taps - 1 if self.reduction == "max" else self.taps
        return next(dtype for dtype in (torch.uint8, torch.int16, torch.int32) if most <= torch.iinfo(dtype).max)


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
    reference: Callable[[Tensor], Any] = field(compare=False)
    """The call in PyTorch's operators, on another input."""

    @property
    def is_batched(self) -> bool:
        return len(self.input.shape) == len(self.windows.axes) + 2


def problem_of(windows: Windows, reference: Callable[..., Any], args: Arguments) -> Problem:
    """Raises `NoKernel` for a call that is not for the kernels."""
    x, rest, axes = args[0], copy.deepcopy(args[1:]), windows.axes
    planes = tuple(x.shape[: -len(axes)])
    batch, channels = (1, *planes)[-2:]
    padded = math.prod(max(axis.size + 2 * axis.padding + _overhang(axis), axis.windows) for axis in axes)
    require(max(batch * padded, batch * channels) <= MAX_PIXELS, "the padded input has 2^31 pixels or more")
    fractions = [(axis.size + 1) * (axis.windows + 1) for axis in axes if axis.adaptive]
    require(max(fractions, default=0) <= MAX_PIXELS, "an adaptive axis is too long for 32-bit arithmetic")

    def on(input: Tensor) -> Any:
        return reference(input, *rest)

    shape = (*planes, *(axis.windows for axis in axes if windows.keeps_axes))
    strides, out_dtype = _output_form(x, shape, len(planes), on)
    out = torch.empty_strided(shape, strides, device="meta")
    out_contiguous, out_channels_last = _lies(out, len(planes))
    require(out_contiguous or out_channels_last, "PyTorch's output would be neither contiguous nor channels-last")

    # An input that may be either, or has to be copied, follows the output.
    contiguous, channels_last = _lies(x, len(planes))
    if not (contiguous or channels_last):
        channels_last = x.stride(len(planes) - 1) == 1
    contiguous = channels == 1 or (out_contiguous and not channels_last)
    dense = contiguous_strides(x.shape) if contiguous else _channels_last_strides(x.shape, len(planes))

    taps = math.prod(axis.kernel for axis in axes)
    require(windows.reduction != "max" or taps <= 2**30, "a window has more than 2^30 taps")
    counted = windows.divisor is None and any(axis.is_cut_short(windows.count_padding) for axis in axes)
    # Lp pooling multiplies its mean by the taps of a full window.
    divisor = (1 if counted else windows.divisor or taps) / (taps if windows.reduction == "lp" else 1)
    whole = Pass(
        reduction=windows.reduction,
        axes=merged(axes),
        batch=batch,
        channels=channels,
        contiguous=contiguous,
        out_contiguous=contiguous or not out_channels_last,
        dtype=x.dtype,
        out_dtype=windows.dtype or out_dtype,
        device=x.device,
        divisor=divisor,
        counted=counted and windows.reduction in ("mean", "lp"),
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


def _channels_last_strides(shape: Shape, leading: int) -> Shape:
    """For a shape that is batched or not."""
    return channels_last_strides(shape) if leading == 2 else channels_last_strides((1, *shape))[1:]


def _lies(tensor: Tensor, leading: int) -> tuple[bool, bool]:
    """Whether it is contiguous, and whether it is channels-last."""
    return tensor.is_contiguous(), lies_as(tensor, _channels_last_strides(tensor.shape, leading))


def _output_form(
    x: Tensor, shape: Shape, leading: int, reference: Callable[[Tensor], Any]
) -> tuple[Shape, torch.dtype]:
    """The strides and dtype of PyTorch's output.

    Beyond contiguous input, its rule varies by operator, device, release and autocast, so it is run to see: on two
    images of two channels, where that tells.
    """
    is_contiguous = layouts.is_plainly_contiguous(x)
    if is_contiguous and not any_autocast():
        return contiguous_strides(shape), x.dtype
    if is_contiguous or (leading == 2 and layouts.is_plainly_channels_last(x)):
        few = (*(min(size, 2) for size in x.shape[:leading]), *x.shape[leading:])
        strides = layouts.dense_strides(few, contiguous=is_contiguous)
        output = _sample(reference, x.new_empty_strided(few, strides), x)
        for rule in (contiguous_strides, channels_last_strides)[:leading]:
            if output.stride() == rule(output.shape):
                return rule(shape), output.dtype
    output = _sample(reference, x.detach(), x)
    return output.stride(), output.dtype


def _sample(reference: Callable[[Tensor], Any], input: Tensor, like: Tensor) -> Tensor:
    with no_saved_tensor_hooks():
        outputs = tried(lambda: reference(input.requires_grad_(like.requires_grad and torch.is_grad_enabled())))
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def leaves_the_gpu_idle(job: Pass) -> bool:
    """Whether the windows are so few and so long that a program for each would not draw the memory's bandwidth."""
    return _pieces(job) >= IDLE_PIECES


def _pieces(job: Pass) -> int:
    programs = job.batch * job.out_pixels * (job.channels if job.contiguous else ceil_div(job.channels, 64))
    wanted = min(4 * device.facts(job.device).processors, job.elements * job.dtype.itemsize // BYTES_A_PROGRAM)
    return min(wanted // programs, job.taps // MIN_PIECE)


def _separated(whole: Pass) -> list[Pass]:
    """The innermost axis goes first, so that the first of equal maxima still wins."""
    steps = []
    for i, axis in reversed(list(enumerate(whole.axes))):
        if not axis.is_untouched:
            before = (Axis.untouched(each.size) for each in whole.axes[:i])
            after = (Axis.untouched(each.windows) for each in whole.axes[i + 1 :])
            steps.append(merged([*before, axis, *after]))
    return _chained(whole, steps)


def _split(whole: Pass) -> list[Pass]:
    """Global pooling as pooling of pieces, and then of their results."""
    (axis, *others), pieces = whole.axes, _pieces(whole)
    if others or not axis.is_whole or pieces < 2:
        return []
    length = ceil_div(axis.size, pieces * 8) * 8
    first = Axis.sliding(axis.size, length, length, ceil_mode=True)
    return _chained(whole, [(first,), (Axis.adapted(first.windows, 1),)])


def _chained(whole: Pass, steps: list[tuple[Axis, ...]]) -> list[Pass]:
    """Sums pass from one to the next in float32, and only the last divides by the fixed divisor."""
    between = whole.dtype if whole.reduction == "max" else torch.float32
    jobs = [
        replace(whole, axes=axes, dtype=between, out_dtype=between, out_contiguous=whole.contiguous, divisor=1.0)
        for axes in steps
    ]
    jobs[0] = replace(jobs[0], dtype=whole.dtype)
    jobs[-1] = replace(jobs[-1], out_dtype=whole.out_dtype, out_contiguous=whole.out_contiguous, divisor=whole.divisor)
    return jobs


def chains(problem: Problem) -> dict[str, list[Pass]]:
    """By candidate name, the default first. Chains give separable and split pooling with no further kernel."""
    whole = problem.whole
    found = {"triton": [whole]}
    if whole.fits_patches:
        found["triton-loops"] = [whole]
    # Indices, ties and roots do not compose from one pass to the next.
    if whole.reduction not in ("max", "mean") or problem.windows.return_indices:
        return found
    if whole.reach > 4 and len(jobs := _separated(whole)) > 1:
        separable = {"triton-separable": jobs}
        return separable | found if whole.reach > SEPARABLE_REACH else found | separable
    if jobs := _split(whole):
        split = {"triton-split": jobs}
        return split | found if leaves_the_gpu_idle(whole) else found | split
    return found
