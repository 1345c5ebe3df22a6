"""What the families of convolutions share. This file reads a call's arguments as PyTorch does.

| Module | Job |
|---|---|
| `reference` | The three passes in PyTorch's operators |
| `per_pass` | The base of the operators that tune each pass alone |
| `stencil` | Which pixels a filter's taps join |
| `auxiliary`, `kernels` | The launches before and after a pass's own |
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.checks import each_axis, require
from hotops.runtime import device
from hotops.runtime.layouts import Shape
from hotops.runtime.modes import convolutions_may_use_tf32

MAX_WEIGHTS = 2**26
"""They are counted in 32 bits, even when padded to 16 by 16, and so are a wave's partial gradients."""
HOPPER_SHARED = 227 << 10


class Axis(NamedTuple):
    size: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def out(self) -> int:
        return (self.size + 2 * self.padding - self.dilation * (self.taps - 1) - 1) // self.stride + 1


class Settings(NamedTuple):
    """A call's arguments after its tensors. A problem's have a number for each axis."""

    stride: Any
    padding: Any
    dilation: Any
    groups: int


def window_of(x: Tensor, weight: Tensor, settings: Settings) -> tuple[tuple[Axis, ...], Settings]:
    """The axes of a batched call, and its settings with a number for each."""
    stride, padding, dilation = (each_axis(settings[i], x.dim() - 2, least) for i, least in enumerate((1, 0, 1)))
    axes = tuple(map(Axis, x.shape[2:], weight.shape[2:], stride, padding, dilation))
    require(all(axis.out > 0 for axis in axes), "the filter does not fit")
    return axes, Settings(stride, padding, dilation, settings.groups)


class Preparation(NamedTuple):
    """What PyTorch does before its own operator. Backward must save the same copies, as the originals may change."""

    autocast: torch.dtype | None
    is_batched: bool
    ends: Shape
    """For `F.pad`, where "same" pads the end of an axis more than its start."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        if dtype := self.autocast:
            x, weight = x if x.dtype is dtype else x.to(dtype), weight.to(dtype)
            bias = bias if bias is None else bias.to(dtype)
        if not self.is_batched:
            x = x.unsqueeze(0)
        return F.pad(x, self.ends) if self.ends else x, weight, bias


def padding_of(settings: Settings, taps: Shape) -> tuple[Any, Shape]:
    """Padding for both ends of each axis, and `Preparation.ends`."""
    if not isinstance(name := settings.padding, str):
        return name, ()
    stride, dilation = each_axis(settings.stride, len(taps), 1), each_axis(settings.dilation, len(taps), 1)
    require(name == "valid" or (name == "same" and max(stride) == 1), "the padding is unusual")
    totals = [step * (count - 1) * (name == "same") for step, count in zip(dilation, taps, strict=True)]
    ends = tuple(end for total in reversed(totals) for end in (0, total % 2))
    return [total // 2 for total in totals], ends if any(ends) else ()


def may_use_tf32(dtype: torch.dtype, place: torch.device) -> bool:
    return dtype is torch.float32 and device.facts(place).nvidia and convolutions_may_use_tf32()


def is_like_hopper(place: torch.device) -> bool:
    """As the GPUs that tiles were timed on: it multiplies straight from shared memory, and has as much of that."""
    facts = device.facts(place)
    return facts.multiplies_from_shared and facts.shared >= HOPPER_SHARED
