"""Where the windows lie along one axis, and how axes are simplified."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hotops.runtime.layouts import ceil_div


class Axis(NamedTuple):
    size: int
    windows: int
    kernel: int
    """For an adaptive axis, the most taps that a window has."""
    stride: int
    padding: int = 0
    dilation: int = 1
    adaptive: bool = False

    @classmethod
    def sliding(
        cls, size: int, kernel: int, stride: int, padding: int = 0, dilation: int = 1, ceil_mode: bool = False
    ) -> "Axis":
        room = size + 2 * padding - dilation * (kernel - 1) - 1
        last = ceil_div(room, stride) if ceil_mode else room // stride
        starts_past_the_image = ceil_mode and last * stride >= size + padding
        windows = last if starts_past_the_image else last + 1
        stride = size if (kernel, padding, windows) == (size, 0, 1) else stride  # see `is_whole`
        return cls(size, windows, kernel, stride, padding, dilation if kernel > 1 else 1)

    @classmethod
    def adapted(cls, size: int, windows: int) -> "Axis":
        if size % windows == 0:
            return cls(size, windows, size // windows, size // windows)
        # A window starts at most this far into its first pixel, in units of 1 / windows.
        late = windows - math.gcd(size, windows)
        return cls(size, windows, ceil_div(size + late, windows), 1, adaptive=True)

    @classmethod
    def untouched(cls, size: int) -> "Axis":
        return cls(size, size, 1, 1)

    @property
    def is_untouched(self) -> bool:
        return self == Axis.untouched(self.size)

    @property
    def is_whole(self) -> bool:
        """Whether one window is the whole axis."""
        return self == Axis(self.size, 1, self.size, self.size)

    @property
    def has_empty_window(self) -> bool:
        """Dilation can step over a small image altogether."""
        starts = range(-self.padding, min(0, self.windows * self.stride - self.padding), self.stride)
        return any(start % self.dilation >= self.size for start in starts)

    @property
    def reach(self) -> int:
        """The most windows whose spans cover one pixel."""
        if self.adaptive:
            return ceil_div(self.windows, self.size) + 1
        return (self.kernel - 1) * self.dilation // self.stride + 1

    def is_cut_short(self, count_padding: bool) -> bool:
        """Whether a mean counts fewer than `kernel` taps in some window."""
        end = (self.windows - 1) * self.stride + self.kernel
        return self.adaptive or end > self.size + 2 * self.padding or (self.padding > 0 and not count_padding)

    def scaled(self, factor: int, divisor: int = 1) -> "Axis":
        """The same windows, measured in another unit."""
        size, kernel, stride, padding = (
            length * factor // divisor for length in (self.size, self.kernel, self.stride, self.padding)
        )
        return Axis(size, self.windows, kernel, stride, padding, self.dilation, self.adaptive)


def merged(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The fewest axes with the same windows, taps and indices. Global pooling of any rank has one."""
    inner_first = [axes[-1]]
    for outer in reversed(axes[:-1]):
        inner = inner_first[-1]
        if inner == Axis.untouched(1):
            inner_first[-1] = outer
        elif inner.is_untouched and outer.is_untouched:
            inner_first[-1] = Axis.untouched(outer.size * inner.size)
        elif inner.is_whole and outer.dilation == 1 and not outer.adaptive:
            inner_first[-1] = outer.scaled(inner.size)
        elif outer != Axis.untouched(1):
            inner_first.append(outer)
    return tuple(reversed(inner_first))
