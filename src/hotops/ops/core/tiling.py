"""Cuts each sample of a batch into tiles, for kernels that treat each channel alike. `tiles` is the device's side.

A sample is a matrix, with a row for each pixel and a column for each channel. Two cases keep accesses at 16 bytes:

    folded   channels-last, with an awkward count of channels: a row is several pixels
    ragged   contiguous, with an odd count of pixels: tiles cover a plane's aligned body, and its edges go one by one
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import MAX_PIXELS, require
from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, dense_strides, next_power_of_two, vector_width
from hotops.runtime.memory import Buffer

LINE = 64
"""Elements in a cache line, at 16 bits."""
MIN_RUN = 32
MIN_RAGGED = 32
MIN_FOLDED_ROWS = 32
MAX_CHANNELS = 2**20
MAX_SPLITS = 512
MAX_WASTE = 1.15
INTERPRETED_SIDE = 64
"""The interpreter pays by the program, so its tiles are wide; it adds rows one by one, so they are not tall."""


def lies_channels_last(x: Tensor) -> bool:
    """In any rank, with or without gaps. Where both layouts fit, it counts as contiguous."""
    return x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1 and math.prod(x.shape[2:]) > 1


@dataclass(frozen=True)
class Images:
    """A dense batch."""

    shape: Shape
    channels_last: bool
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, x: Tensor) -> "Images":
        return cls(tuple(x.shape), lies_channels_last(x), x.dtype, x.device).checked()

    def checked(self) -> "Images":
        require(self.pixels <= MAX_PIXELS, "a sample has 2^31 pixels or more")
        require(self.channels <= MAX_CHANNELS, "there are more than 2^20 channels")
        require(self.samples * self.channels <= MAX_PIXELS, "there are 2^31 planes or more")
        return self

    @property
    def samples(self) -> int:
        return self.shape[0]

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def strides(self) -> Shape:
        return dense_strides(self.shape, not self.channels_last)

    def buffer(self, dtype: torch.dtype | None = None) -> Buffer:
        return Buffer(self.shape, self.strides, dtype or self.dtype, self.device)


class Tile(NamedTuple):
    """What a program holds at a time. The last two are for kernels that loop."""

    run: int
    """Its longest run of neighbours in memory."""
    warps: int
    loads: int
    """How many loads of 16 bytes a lane makes."""
    stages: int = 1
    programs: int = 0
    """How many to launch for each processor, where several may share a column."""


@dataclass(frozen=True)
class Config:
    """What is compiled into a kernel."""

    rows: int
    columns: int
    contiguous: bool = False
    ragged: bool = False
    folded: bool = False
    vector: int = 1
    """How many elements one aligned access may take."""
    stages: int = 1
    admits: bool = False
    """Whether it lets the next launch start early."""
    overlap: bool = False
    """Whether it starts early itself. That is safe only behind a kernel of ours that does not write its first reads."""
    activation: str = ""
    precise: bool = False
    """Whether the results are float32, which shows their last bits."""
    grouping: str = ""
    """A program has whole groups of channels: "one", "several", or one for "each" channel."""


class Tiling:
    """A program takes a *strip* of a sample's columns, and one tile of its rows or a *split's* share of them."""

    def __init__(self, images: Images, tile: Tile, group: int = 0, pitch: int = 0) -> None:
        """Given a `group` of channels, a strip holds whole ones.

        A `pitch`, the channels of a wider tensor, is for kernels that gather pixels. Nothing is then folded or ragged.
        """
        self.images, self.tile = images, tile
        facts, pixels, channels = device.facts(images.device), images.pixels, images.channels
        self.contiguous = not images.channels_last and (pixels > 1 or pitch > 0)
        self.fold = 1 if self.contiguous or group or pitch else fold_for(pixels, channels)
        self.height, self.width = pixels // self.fold, channels * self.fold
        length, per_load = self.height if self.contiguous else self.width, 16 // images.dtype.itemsize
        self.ragged = self.contiguous and length % per_load > 0 and length >= MIN_RAGGED and not pitch
        self.vector = 8 if self.ragged else vector_width(math.gcd(length, pitch))
        if self.contiguous and pitch:  # a lane has one pixel of several channels, which share its arithmetic
            self.vector = 1
        # NVIDIA's 16-byte loads can wait in shared memory. All others hold registers while in flight.
        self._deep = facts.nvidia and self.vector >= per_load

        loads = tile.loads if self._deep else min(tile.loads, 2)
        size = tile.warps * facts.lanes * loads * max(4, min(self.vector, per_load))
        run = _fitting(length, tile.run, MIN_RUN)
        if device.interpreting():
            columns = min(INTERPRETED_SIDE, next_power_of_two(self.width))
        else:
            columns = _fitting(self.width, min(size // run, LINE), 1) if self.contiguous else run
        unit = math.lcm(group or 1, 1 if self.contiguous else self.vector)
        self.span = min(max(columns // unit, 1) * unit, self.width) if group else columns
        self.columns = next_power_of_two(self.span)
        self.rows = INTERPRETED_SIDE if device.interpreting() else max(size // self.columns, 8)

        self.strips = images.samples * ceil_div(self.width, self.span)
        self.down = ceil_div((self.height - 7) // 8 * 8 if self.ragged else self.height, self.rows)
        programs = facts.processors * tile.programs * (1 if self._deep else 4)
        self.splits = max(1, min(programs // self.strips, self.down, MAX_SPLITS))

    @property
    def turns(self) -> int:
        """The iterations of a program's loop."""
        return ceil_div(self.down, self.splits)

    @property
    def parts(self) -> int:
        """How many partial results a channel of a sample has."""
        return self.splits * self.fold

    def partials(self, terms: int) -> Buffer:
        """[samples, terms, parts, channels]"""
        return Buffer.flat(self.images.samples * terms * self.splits * self.width, torch.float32, self.images.device)

    def elementwise(self, kernel: Any, fixed: dict[str, Any], **features: Any) -> Launch:
        """A program for each tile."""
        return self._launch(kernel, (self.strips * self.down,), fixed, features)

    def loop(self, kernel: Any, fixed: dict[str, Any], **features: Any) -> Launch:
        """A program for each split of each strip."""
        stages = self.tile.stages if self._deep else 2
        return self._launch(kernel, (self.strips, self.splits), fixed, features | {"stages": stages})

    def _launch(self, kernel: Any, grid: tuple[int, ...], fixed: dict[str, Any], features: dict[str, Any]) -> Launch:
        config = Config(self.rows, self.columns, self.contiguous, self.ragged, self.fold > 1, self.vector, **features)
        sizes = {"height": self.height, "width": self.width, "span": self.span, "channels": self.images.channels}
        return launch_of(kernel, self.images.device, grid, self.tile.warps, config, sizes | fixed)


def launch_of(
    kernel: Any, place: torch.device, grid: tuple[int, ...], warps: int, config: Config, offered: dict[str, Any]
) -> Launch:
    """The kernel takes what it needs of `offered`."""
    taken = {name: value for name, value in offered.items() if name in kernel.arg_names}
    return Launch(kernel, place, grid, warps=warps, overlap=config.overlap, S=config, **taken)


def column_sums(images: Images, count: int, pitch: int, apart: int) -> Launch:
    """See `tiles.combine_columns`."""
    from hotops.ops.core.tiles import combine_columns

    rows, columns = (INTERPRETED_SIDE,) * 2 if device.interpreting() else (128, 8)
    config = Config(rows, columns, overlap=device.facts(images.device).overlaps_launches)
    sizes = {"count": count, "pitch": pitch, "apart": apart, "channels": images.channels}
    return launch_of(combine_columns, images.device, (ceil_div(images.channels, columns),), 4, config, sizes)


def _fitting(length: int, most: int, least: int) -> int:
    """A power of two whose multiples cover `length` with few idle lanes."""
    side = min(most, next_power_of_two(length))
    while side > least and ceil_div(length, side) * side > MAX_WASTE * length:
        side //= 2
    return side


def fold_for(pixels: int, channels: int) -> int:
    """The fewest pixels to a row that make it aligned, and fill its tiles."""

    def fault(fold: int) -> tuple[int, bool]:
        width = channels * fold
        run = _fitting(width, LINE, MIN_RUN)
        return -vector_width(width), ceil_div(width, run) * run > MAX_WASTE * width

    folds = (fold for fold in (1, 2, 4, 8, 16, 32) if pixels % fold == 0 and pixels // fold >= MIN_FOLDED_ROWS)
    return min(folds, key=fault, default=1)
