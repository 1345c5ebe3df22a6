"""From a pass and a tile to what its kernel is compiled for, and to its grid. No size of a tensor is compiled in.

The forward pass and the input gradient are one computation, from a *source* to a *target*: the gradient is the
transposed one. A *lane* owns a strip of neighbouring target columns. A config's methods run as the kernel is traced.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from hotops.ops.conv.plan import NO_EPILOGUE, Epilogue, Geometry, Pass, padded
from hotops.ops.core.checks import MAX_PIXELS
from hotops.ops.core.convolution import Axis
from hotops.ops.core.convolution.stencil import Stencil
from hotops.runtime import device
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two, vector_width
from hotops.runtime.lazy import cached_property

MAX_SEGMENTS = 64


@dataclass(frozen=True)
class Side:
    """How a kernel sees its source or its target."""

    width: int
    """Channels in a block: one group's, or on the matrix units those of several narrow groups."""
    padded: int
    """`width`, with the zeros that make whole tiles."""
    tile: int
    """Channels that a program takes at once, of each of its blocks on the matrix units."""
    vector: int
    """Divides the count of channels."""
    run: int
    """Columns that one access may take. It is 1 unless the layout is contiguous."""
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
    """This and `inputs` count one group's channels."""
    inputs: int
    output_step: int
    tap_step: int
    """0 stands for the count of output channels."""


@dataclass(frozen=True)
class KernelConfig:
    axes: tuple[Stencil, ...]
    """The last is the columns', whose taps are unrolled."""
    source: Side
    target: Side
    contiguous: bool
    precision: str
    """Of the matrix products, as `tl.dot` names it. Empty for a depthwise kernel, which has none."""
    exact: bool
    """Whether the images are float32, and so is every product."""
    groups: int
    """How many share a block."""
    blocks: int
    """How many a program takes on the matrix units. For the weight's gradient, one is fastest."""
    lanes: int
    """How many a program has."""
    mixed: bool
    """Whether a tile's rows run through channels first, so that no thread idles at any count of them."""
    stages: int
    overlap: bool
    widens: bool
    """Whether factors become float32: off the matrix units, and in the interpreter, whose bfloat16 is wrong."""
    filters: Filters | None = None
    epilogue: Epilogue = NO_EPILOGUE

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


class Tile(NamedTuple):
    slides: bool
    """Whether it is for the sliding-window kernels, and not the direct ones."""
    warps: int
    lanes: int
    channels: int
    """The target channels that a program takes: on the matrix units, from each of its blocks."""
    columns: int = 1
    """Output pixels in a lane's strip. With 0, the last axis's taps are not unrolled."""
    rows: int = 1
    """Output rows in a sliding window's step."""
    blocks: int = 1
    depth: int = 64
    """The most source channels in one matrix product."""
    stages: int = 1
    """Of Triton's pipeline, through shared memory. With 0, a sliding window reads a step ahead into registers."""
    registers: int = 0
    """A thread's limit. With none, the assembler spills to reach the next occupancy, or gives up and keeps 32."""


class Segments(NamedTuple):
    """How a sliding window's way down the image is divided among programs."""

    segments: int
    steps: int


class Work:
    """What a tile makes of a pass: the config that is compiled, and how many programs run it."""

    def __init__(self, geometry: Geometry, which: Pass, tile: Tile) -> None:
        self._geometry, self._tile, facts = geometry, tile, device.facts(geometry.device)
        transposed, matrix = which == "input_grad", not geometry.is_depthwise
        direction = slice(None, None, -1 if transposed else 1)
        axes = geometry.axes if tile.columns else (*geometry.axes, Axis(1))
        cells = [tile.rows] * (len(axes) - 1) + [tile.columns or 1]
        stencils = tuple(
            Stencil(axis.taps, axis.stride, axis.padding, axis.dilation, transposed, count)
            for axis, count in zip(axes, cells, strict=True)
        )
        shapes = [(*shape, 1)[: 2 + len(axes)] for shape in (geometry.input_shape, geometry.output_shape)]
        self.source_shape, self.target_shape = shapes[direction]
        widths = [geometry.block_groups * each for each in (geometry.group_in, geometry.group_out)][direction]
        columns = stencils[-1]
        stretches = [ceil_div(size, axis.targets) for size, axis in zip(self.target_shape[2:], stencils, strict=True)]
        self._lanes = geometry.batch * math.prod(stretches[tile.slides :])
        is_countable = self._lanes * ceil_div(self.target_shape[1], tile.channels) <= MAX_PIXELS
        self.config = KernelConfig(
            axes=stencils,
            source=self._side(self.source_shape, widths[0], tile.depth, columns.sources, columns.read),
            target=self._side(self.target_shape, widths[1], tile.channels, columns.targets, range(columns.targets)),
            contiguous=geometry.runs_contiguous,
            precision="" if not matrix else "tf32" if geometry.tf32 else "ieee",
            exact=geometry.is_exact,
            groups=geometry.block_groups,
            blocks=tile.blocks,
            lanes=tile.lanes,
            mixed=not (matrix or geometry.contiguous or which == "weight_grad") and is_countable,
            stages=facts.stages(tile.stages),
            overlap=which == "weight_grad" and facts.overlaps_launches,
            widens=not matrix or device.interpreting(),
        )

    def _side(self, shape: Shape, width: int, most: int, advance: int, offsets: Sequence[int]) -> Side:
        geometry = self._geometry
        run = math.gcd(shape[-1], advance, 16 // geometry.dtype.itemsize) if geometry.runs_contiguous else 1
        vector = 1 if geometry.runs_contiguous else vector_width(shape[1])
        if geometry.is_depthwise:
            return Side(width, width, self._tile.channels, vector, run, tuple(offsets))
        return Side(width, padded(width), min(padded(width), most), vector, run, tuple(offsets))

    @property
    def units(self) -> int:
        config, channels = self.config, self.target_shape[1]
        if config.matrix:
            return ceil_div(channels, config.target.width * config.blocks) * config.splits
        return ceil_div(channels, config.target.tile)

    @property
    def tiles(self) -> int:
        return ceil_div(self._lanes * (self.units if self.config.mixed else 1), self._tile.lanes)

    @property
    def programs(self) -> int:
        """For each segment of a sliding window, or each phase of a direct kernel."""
        return self.tiles * (1 if self.config.mixed else self.units)

    @property
    def programs_a_share(self) -> int:
        """The programs that together make one partial gradient of the weight."""
        config = self.config
        if self._tile.slides:
            return self.units
        return self.units * config.taps // config.columns.taps * (config.chunks if config.matrix else 1)

    def segmenting(self, slots: int) -> Segments:
        """More segments fill the GPU's `slots` and shorten its last wave, but each reads a halo of rows again."""
        rows = self.config.rows

        def cost(each: Segments) -> float:
            repeated = (rows.held / rows.targets - 1) * (each.segments - 1) / each.segments
            return (each.steps + repeated + 3) * (max(self.programs * each.segments / slots, 0.7) + 0.3)

        return self._cheapest(ceil_div(self.target_shape[2], rows.targets), cost)

    def weight_segmenting(self, slots: int) -> Segments:
        rows = self.config.rows
        unread = self.target_shape[2] - (rows.lowest + rows.held - rows.targets)

        def cost(each: Segments) -> float:
            return self._turns(self.tiles * each.segments, slots) * (each.steps + 2)

        return self._cheapest(max(ceil_div(self.source_shape[2], rows.sources), ceil_div(unread, rows.targets)), cost)

    def shares(self, segments: int, slots: int) -> int:
        """As few as will finish in one wave, since each leaves a partial gradient.

        `slots` come from the compiled kernel, as a guess that is one warp too high costs a third.
        """
        return ceil_div(self.tiles * segments, self._turns(self.tiles * segments, slots))

    def _turns(self, jobs: int, slots: int) -> int:
        return ceil_div(jobs, max(1, slots // self.programs_a_share))

    def _cheapest(self, steps: int, cost: Callable[[Segments], float]) -> Segments:
        lengths = {ceil_div(steps, segments) for segments in range(1, MAX_SEGMENTS + 1)}
        return min((Segments(ceil_div(steps, length), length) for length in sorted(lengths, reverse=True)), key=cost)
