"""How the kernels see a tensor as a matrix, cut that into tiles, and share the tiles among programs.

    view     a row is                  a column is               for
    pixels   a pixel                   a channel                 channels-last tensors
    planes   a pixel                   a channel, in runs        contiguous tensors: a run is one image's plane
    folded   a few pixels, or images   a place within the row    either, where a pixel or a plane is not aligned

A folded matrix is the memory as it lies, cut into aligned rows. Column `i` belongs to channel `i // run % channels`.
That keeps every access at 16 bytes. Long planes can do without, as *ragged* ones: the matrix is their aligned "bodies",
and their "edges" are a second one, whose elements are loaded one by one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.activations import RELUS
from hotops.ops.core.tiling import INTERPRETED_SIDE
from hotops.ops.norm.plan import Problem
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import ceil_div, elements_per_load, next_power_of_two, vector_width
from hotops.runtime.memory import Buffer

FOLDED_LINE = 64
"""Short folded rows are whole cache lines, and so whole tiles."""
MIN_FOLDED_ROWS = 32
"""Each column has partial results, which must stay small beside it."""
MAX_FOLDED_WIDTH = 2**24
MIN_RAGGED_BODY = 256
PARTIALS = 64, 512
"""How many of a channel's partial results are combined at a time. Only a folded matrix can have more."""
MAX_WASTE = 1.15
MIN_SLOTS = 4


class Matrix(NamedTuple):
    view: str
    rows: int
    width: int
    channels: int
    run: int
    """How many neighbours in memory belong to one channel."""
    vector: int
    """How many one aligned access may take."""
    ragged: bool = False

    @property
    def pitch(self) -> int:
        return self.width * self.run if self.view == "planes" else self.width

    @property
    def bit_bytes(self) -> int:
        lines, length = (self.width, self.rows) if self.view == "planes" else (self.rows, self.width)
        return lines * ceil_div(length, 8)

    def unpacked(self, bits: Tensor, problem: Problem) -> Tensor:
        """The flags that forward saved, in the input's shape."""
        flags = (bits[:, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1).bool()
        batch, channels, *sizes = problem.shape
        if self.view == "planes":
            return flags.view(channels, -1)[:, : self.rows].reshape(channels, batch, *sizes).transpose(0, 1)
        return flags.view(self.rows, -1)[:, : self.width].contiguous().as_strided(problem.shape, problem.strides)


def natural(problem: Problem) -> Matrix:
    values, channels = problem.values, problem.channels
    if problem.is_in_planes:
        run = values if channels == 1 else values // problem.shape[0]
        return Matrix("planes", values, channels, channels, run, vector_width(run))
    return Matrix("pixels", values, channels, channels, 1, vector_width(math.gcd(channels, *problem.widths)))


def pooled(problem: Problem) -> Matrix:
    """The matrix of the pooled output, with a row for each window."""
    return natural(problem)._replace(rows=math.prod(problem.out_shape) // problem.channels)


def cells(problem: Problem) -> Matrix:
    """The matrix of the input's *cells*, with a row for each block of pixels one stride tall and wide."""
    assert problem.pooling is not None
    sides = map(ceil_div, problem.shape[2:], problem.pooling.strides)
    return natural(problem)._replace(rows=problem.shape[0] * math.prod(sides))


def folded(problem: Problem) -> Matrix | None:
    """None where that cannot be done, or would align nothing."""
    plain = natural(problem)
    is_aligned = (plain.run if plain.view == "planes" else plain.width) % FOLDED_LINE == 0
    if is_aligned or problem.channels == 1 or len(problem.widths) > 1 or problem.pooling:
        return None
    rows, width = plain.rows // plain.run, plain.channels * plain.run
    line = FOLDED_LINE if width < 16 * FOLDED_LINE else 8
    fold = math.gcd(rows, line // math.gcd(width, line))
    rows, width = rows // fold, width * fold
    if width % 8 or width > MAX_FOLDED_WIDTH or rows < MIN_FOLDED_ROWS or width == plain.width:
        return None
    return Matrix("folded", rows, width, plain.channels, plain.run, 8)


def ragged(problem: Problem) -> Matrix | None:
    """None where planes are aligned already, or short. Bits have no place for edges."""
    plain = natural(problem)
    body = (plain.run - 7) // 8 * 8
    is_narrow = plain.view == "planes" and plain.vector * problem.dtype.itemsize < 16
    if not is_narrow or body < MIN_RAGGED_BODY or problem.widths or problem.aux == "bits":
        return None
    return plain._replace(rows=plain.rows // plain.run * body, vector=8, ragged=True)


class Tile(NamedTuple):
    """What one program holds at a time. The rest is for kernels that loop."""

    columns: int
    """At most. Planes have several only where their elements are loaded one by one, to share that arithmetic."""
    warps: int
    loads: int
    """How many a lane makes."""
    max_splits: int = 1
    """How many programs may share a column. It is compiled into the kernel that combines their results."""
    programs: int = 2
    """How many to launch for each processor. A pipeline hides the latency, and more add partial results."""


@dataclass(frozen=True)
class Config:
    """What is compiled into a kernel."""

    view: str
    vector: int = 1
    rows: int = 1
    columns: int = 1
    splits: int = 1
    stages: int = 1
    admits: bool = False
    """Whether it lets the next launch start early."""
    overlap: bool = False
    """Whether it starts early itself. That is safe only behind a kernel of ours that does not write its first reads."""
    joined: bool = False
    ragged: str = ""
    training: bool = False
    cumulative: bool = False
    activation: str = ""
    precise: bool = False
    """Whether the input is float32, whose results show their last bits."""
    aux: str = ""
    pool: str = ""
    taps: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()

    @property
    def edges(self) -> "Config":
        """The config of a tile that holds the edges of all the ragged planes that can start in one of these tiles."""
        return replace(self, ragged="edges", rows=16 * ceil_div(self.rows, MIN_RAGGED_BODY), stages=1)

    @property
    def activates_last(self) -> bool:
        """The maximum of the activations is then the activation of the maximum."""
        return self.pool == "max" and self.activation in RELUS

    @property
    def before(self) -> tuple[int, ...]:
        """Along each axis, how many windows before a cell's own reach it."""
        return tuple(
            (taps - 1 - pad) // stride for taps, stride, pad in zip(self.taps, self.strides, self.padding, strict=True)
        )

    @property
    def after(self) -> tuple[int, ...]:
        """Along each axis, how many windows reach a cell, from its own on."""
        return tuple((stride - 1 + pad) // stride + 1 for stride, pad in zip(self.strides, self.padding, strict=True))

    def window(self, a: int, b: int, i: int, j: int) -> int:
        """Which of those windows has its tap `i, j` at a cell's pixel `a, b`."""
        down, across = (
            (int(pixel) + pad - int(tap)) // stride + before
            for pixel, tap, pad, stride, before in zip(
                (a, b), (i, j), self.padding, self.strides, self.before, strict=True
            )
        )
        return down * (self.before[1] + self.after[1]) + across


def features(problem: Problem) -> dict[str, Any]:
    """The part of a `Config` that says what follows the norm."""
    found = {"activation": problem.activation, "aux": problem.aux}
    if pooling := problem.pooling:
        return found | {
            "pool": pooling.reduction,
            "taps": pooling.taps,
            "strides": pooling.strides,
            "padding": pooling.padding,
        }
    return found


def addresses(pieces: Sequence[Tensor]) -> tuple[int, ...] | None:
    """The kernels' argument `pieces`."""
    return hidden(_in_slots([piece.data_ptr() for piece in pieces])) if len(pieces) > 1 else None


def _in_slots(values: list[int]) -> list[int]:
    """The first piece fills the spare slots, so that few counts of them are ever compiled."""
    return values[:1] * (max(MIN_SLOTS, next_power_of_two(len(values))) - len(values)) + values


class Tiling:
    def __init__(self, problem: Problem, matrix: Matrix, tile: Tile) -> None:
        self.problem, self.matrix, self.tile = problem, matrix, tile
        facts = device.facts(problem.device)
        # NVIDIA's 16-byte loads can wait in shared memory. All others hold registers while in flight.
        self._deep = facts.nvidia and matrix.vector * problem.dtype.itemsize >= 16
        self._precise = problem.dtype is torch.float32

        fills_bytes = problem.aux == "bits" and matrix.view != "planes"
        widest = max(next_power_of_two(matrix.width), 8 if fills_bytes else 1)
        loads = tile.loads if self._deep else min(tile.loads, 2)
        self.columns = min(tile.columns if matrix.view != "planes" or matrix.vector == 1 else 1, widest)
        while self.columns > 32 and ceil_div(matrix.width, self.columns) * self.columns > MAX_WASTE * matrix.width:
            self.columns //= 2
        self.rows = (
            tile.warps * facts.lanes * loads * elements_per_load(matrix.vector, problem.out_dtype) // self.columns
        )
        if device.interpreting():
            self.rows, self.columns = INTERPRETED_SIDE, min(INTERPRETED_SIDE, widest)

        self.across, self.down = ceil_div(matrix.width, self.columns), ceil_div(matrix.rows, self.rows)
        programs = facts.processors * tile.programs * (1 if self._deep else 4)
        self.splits = max(1, min(programs // self.across, self.down, tile.max_splits))

    @property
    def turns(self) -> int:
        """The iterations of a program's loop."""
        return ceil_div(self.down, self.splits)

    def partials(self) -> Buffer:
        """Room for two results a column and a count from each split, and for each channel's origin."""
        size = (2 * self.matrix.width + 1) * self.splits + self.matrix.channels
        return Buffer.flat(size, torch.float32, self.problem.device)

    def elementwise(self, kernel: Any, **config: Any) -> Launch:
        """A program for each tile."""
        return self._launch(kernel, (self.across * self.down,), self.tile.warps, self._config(**config))

    def loop(self, kernel: Any, stages: int, fixed: dict[str, Any] | None = None, **config: Any) -> Launch:
        """One wave of programs, each looping over its share of the rows with `stages` tiles in flight."""
        built = self._config(stages=stages if self._deep else 2, **config)
        return self._launch(kernel, (self.across, self.splits), self.tile.warps, built, **fixed or {})

    def combination(self, kernel: Any, fixed: dict[str, Any] | None = None, **config: Any) -> Launch:
        """A program for each channel. One warp needs no shared memory."""
        matrix, columns = self.matrix, INTERPRETED_SIDE if device.interpreting() else 1
        fixed = {"splits": self.splits} | (fixed or {})
        results = fixed["splits"] * (matrix.width // matrix.channels)
        splits = PARTIALS[results > PARTIALS[0] and not device.interpreting()]
        view = "folded" if matrix.view == "folded" else "pixels"
        built = Config(view, columns=columns, splits=splits, precise=self._precise, **config)
        warps = 4 if view == "folded" and splits > PARTIALS[0] else 1
        return self._launch(kernel, (ceil_div(matrix.channels, columns),), warps, built, **fixed)

    def _config(self, **config: Any) -> Config:
        matrix, joined = self.matrix, len(self.problem.widths) > 1
        config |= {"joined": joined, "ragged": "bodies" * matrix.ragged, "precise": self._precise}
        return Config(matrix.view, matrix.vector, self.rows, self.columns, **config)

    def _launch(self, kernel: Any, grid: tuple[int, ...], warps: int, config: Config, **fixed: Any) -> Launch:
        """Each kernel takes what it needs of the problem's sizes and settings."""
        problem, values = self.problem, self.problem.values
        starts = [*_in_slots([0, *accumulate(problem.widths[:-1])]), problem.channels]
        offered: dict[str, Any] = {
            "eps": problem.eps,
            "slope": problem.slope,
            "unbiasing": values / (values - 1) if values > 1 else math.inf,
            "values": values,
            "splits": self.splits,
            "starts": hidden(starts) if config.joined else None,
            "images": hidden((*problem.shape[2:], *problem.out_shape[2:])) if config.pool else None,
            "sizes": hidden(self.matrix[1:5]),
            "S": config,
        } | fixed
        # Left alone, the assembler spills these to reach the next occupancy.
        spills = (config.joined and config.stages > 1) or (config.view, kernel.__name__) == ("folded", "normalize")
        registers = 255 * spills
        taken = {name: value for name, value in offered.items() if name in kernel.arg_names}
        return Launch(kernel, problem.device, grid, warps=warps, overlap=config.overlap, registers=registers, **taken)
