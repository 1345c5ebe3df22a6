"""Which pixels a filter's taps join along one axis. Kernels unroll their loops from this as they are traced."""

import math
from dataclasses import dataclass

from hotops.runtime.layouts import next_power_of_two
from hotops.runtime.lazy import cached_property


@dataclass(frozen=True)
class Stencil:
    """Which source feeds which target along one axis, for a stretch of `cells` output pixels."""

    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    transposed: bool = False
    cells: int = 1

    @property
    def sources(self) -> int:
        """From one stretch to the next."""
        return self.cells * (1 if self.transposed else self.stride)

    @property
    def targets(self) -> int:
        return self.cells * (self.stride if self.transposed else 1)

    @property
    def slots(self) -> int:
        """The taps, as the length of a tile."""
        return next_power_of_two(self.taps)

    def source(self, target: int, tap: int) -> int | None:
        if not self.transposed:
            return target * self.stride + tap * self.dilation - self.padding
        source, remainder = divmod(target + self.padding - tap * self.dilation, self.stride)
        return None if remainder else source

    @property
    def read(self) -> list[int]:
        """The sources that feed one stretch."""
        sources = (self.source(target, tap) for target in range(self.targets) for tap in range(self.taps))
        return sorted({source for source in sources if source is not None})

    # A sliding window takes one stretch of sources at a step, and holds every target that they feed.

    @cached_property
    def _fed(self) -> list[int]:
        span = self.taps * self.dilation + self.padding + self.targets
        pairs = ((target, tap) for target in range(-span, span) for tap in range(self.taps))
        return [0, *(target for target, tap in pairs if self.source(target, tap) in range(self.sources))]

    @property
    def lowest(self) -> int:
        return min(self._fed)

    @property
    def held(self) -> int:
        return max(max(self._fed) - self.lowest + 1, self.targets)

    def feeder(self, slot: int, tap: int) -> int:
        """The step's source for a held target, or -1."""
        source = self.source(self.lowest + slot, tap)
        return source if source is not None and 0 <= source < self.sources else -1

    # A direct kernel takes every `period`-th tap, as a transposed stride leaves each target only those.

    @property
    def period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation) if self.transposed else 1

    @property
    def hop(self) -> int:
        """The step in the source from one such tap to the next."""
        return -self.dilation * self.period // self.stride if self.transposed else self.dilation

    @property
    def inverse(self) -> int:
        return pow(-self.hop, -1, self.period)
