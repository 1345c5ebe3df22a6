"""All that a convolution kernel is compiled for. No image size, batch size or count of channels is among it.

The forward pass and the input gradient are one computation, from a *source* to a *target*: the gradient is the
transposed one. A *lane* owns a strip of neighbouring target columns. The methods here run as the kernel is traced.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from hotops.runtime.layouts import next_power_of_two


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

    # A walk takes one stretch of sources at a step, and holds every target that they feed.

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

    # A sweep takes every `period`-th tap, as a transposed stride leaves each target only those.

    @property
    def period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation) if self.transposed else 1

    @property
    def hop(self) -> int:
        """From one such tap's source to the next's."""
        return -self.dilation * self.period // self.stride if self.transposed else self.dilation

    @property
    def inverse(self) -> int:
        return pow(-self.hop, -1, self.period)


@dataclass(frozen=True)
class Side:
    """How a kernel sees its source or its target."""

    width: int
    """Channels in a block: one group's, or on the matrix units those of several narrow groups."""
    padded: int
    """The same, with the zeros that make whole tiles."""
    tile: int
    """Channels that a program takes at once, of each of its blocks on the matrix units."""
    vector: int
    """Divides the count of channels."""
    run: int
    """Columns that one access may take. It is 1 unless the layout is planar."""
    offsets: tuple[int, ...]
    """The columns that a lane reads or writes, from its first."""

    @cached_property
    def _accesses(self) -> list[range]:
        """The narrowest aligned ones that cover the offsets."""
        found = []
        for _, group in groupby(self.offsets, lambda offset: offset // self.run):
            inside = list(group)
            length = next_power_of_two((inside[0] ^ inside[-1]) + 1)
            start = inside[0] // length * length
            found.append(range(start, start + length))
        return found

    @property
    def accesses(self) -> int:
        return len(self._accesses)

    def start(self, access: int) -> int:
        return self._accesses[access].start

    def length(self, access: int) -> int:
        return len(self._accesses[access])

    @cached_property
    def columns(self) -> list[int]:
        return [column for access in self._accesses for column in access]


@dataclass(frozen=True)
class Filters:
    """How the weights lie. A group's inputs are adjacent."""

    outputs: int
    """Of a group, as are the inputs."""
    inputs: int
    output_step: int
    tap_step: int
    """0 stands for the count of output channels."""


@dataclass(frozen=True)
class Scheme:
    axes: tuple[Stencil, ...]
    """The last is the columns', whose taps are unrolled."""
    source: Side
    target: Side
    planar: bool
    precision: str
    """Of the matrix products, as `tl.dot` names it. Empty for a depthwise kernel, which has none."""
    exact: bool
    """Whether the images are float32, and so is every product."""
    groups: int
    """In a block."""
    blocks: int
    """In a program, on the matrix units. For the weight's gradient, one is fastest."""
    lanes: int
    """In a program."""
    mixed: bool
    """Whether a tile's rows run through channels first, so that no thread idles at any count of them."""
    stages: int
    overlap: bool
    widens: bool
    """Whether factors become float32: off the matrix units, and in the interpreter, whose bfloat16 is wrong."""
    filters: Filters | None = None

    @property
    def matrix(self) -> bool:
        return bool(self.precision)

    @property
    def rows(self) -> Stencil:
        return self.axes[0]

    @property
    def columns(self) -> Stencil:
        return self.axes[-1]

    @property
    def outer(self) -> int:
        return len(self.axes) - 1

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def phases(self) -> int:
        return math.prod(axis.targets for axis in self.axes[:-1])

    @property
    def chunks(self) -> int:
        """Turns that it takes to read a block's source channels."""
        return self.source.padded // self.source.tile if self.matrix else self.source.width

    @property
    def splits(self) -> int:
        """Programs that share a block's target channels."""
        return self.target.padded // self.target.tile if self.matrix else 1

    def feeder(self, column: int, tap: int) -> int:
        """Where among the source columns that a lane has read is the one for this tap, or -1."""
        source = self.columns.source(column, tap)
        return -1 if source is None else self.source.columns.index(source)
