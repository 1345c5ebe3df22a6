"""From a convolution and a tile to what its kernels are compiled for, and to the sizes that they read as they run.

Kernels see three axes: slices, rows and columns. A *lane* owns a *patch* of target pixels, whose taps are unrolled so
that one load feeds several of them. The other taps are a loop. A transposed stride leaves each target only every so
many taps, those of its *phase*, and a patch's *cell* is then one pixel of each phase.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from hotops.ops.core.convolution.stencil import Stencil
from hotops.ops.dense.plan import Geometry, Problem, Span
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, vector_width
from hotops.runtime.lazy import cached_property


class Tile(NamedTuple):
    lanes: int
    rows: int
    columns: int
    """A patch's cells along each side. Along a side of 0, the taps are not unrolled."""
    terms: int
    """Pairs of a looped tap and a source channel, in one turn of the loop."""
    outputs: int
    warps: int
    stages: int
    splits: int = 1
    """Warps that share out a turn's terms, where there are too few pixels to fill the device."""
    registers: int = 0
    shifts_gradient: bool = False
    """For the weight's gradient: whether taps shift the output's gradient, and not the input."""


@dataclass(frozen=True)
class Config:
    """Its methods run as a kernel is traced. Cells, phases, taps and reads are numbered row by row."""

    rows: Stencil
    columns: Stencil
    loops_over_columns: bool
    loops_over_taps: bool
    is_volume: bool
    known: tuple[Shape, ...]
    """Each `Route`, with -1 for what is not compiled in."""
    lanes: int
    terms: int
    outputs: int
    splits: int
    run: int
    """Neighbouring terms that are neighbouring channels."""
    source_vector: int
    target_vector: int
    stages: int
    precision: str
    widens: bool
    """Whether factors become float32, as the interpreter's bfloat16 is wrong."""
    nvidia: bool
    overlap: bool
    activation: str
    adds_last: bool
    by_sample: bool
    precise: bool

    @property
    def transposed(self) -> bool:
        return self.rows.transposed

    @property
    def taps(self) -> int:
        """How many are unrolled."""
        return self.rows.taps * self.columns.taps

    @property
    def cells(self) -> int:
        return self.rows.cells * self.columns.cells

    @property
    def phases(self) -> int:
        return self.rows.period * self.columns.period

    @property
    def sums(self) -> Shape:
        """The shape of one phase's accumulator."""
        return (self.splits, self.cells * self.lanes, self.outputs)[self.splits == 1 :]

    @cached_property
    def _reads(self) -> list[tuple[int | None, ...]]:
        return list(product(self.rows.read, self.columns.read))

    @property
    def reads(self) -> int:
        return len(self._reads)

    def offset(self, read: int, axis: int) -> int | None:
        return self._reads[read][axis]

    def feeder(self, phase: int, cell: int, tap: int) -> int:
        """Which of a patch's reads this tap takes, or -1."""
        across = self.columns
        numbers = divmod(phase, across.period), divmod(cell, across.cells), divmod(tap, across.taps)
        source = tuple(
            axis.source(place * axis.period + rest, own)
            for axis, rest, place, own in zip((self.rows, across), *numbers, strict=True)
        )
        return -1 if None in source else self._reads.index(source)

    def route(self, axis: int, field: int) -> int:
        return self.known[axis][field]


class Route(NamedTuple):
    """How kernels index along one axis.

    The i-th tap of a phase takes the source `place * advance + origin + i * hop` to the target
    `place * phases + phase - skip`.
    """

    sources: int
    targets: int
    places: int
    taps: int
    advance: int
    phases: int
    origin: int
    hop: int
    skip: int

    @classmethod
    def of(cls, span: Span, transposed: bool) -> "Route":
        sources, targets, taps, stride, padding, dilation = span
        if not transposed:
            return cls(sources, targets, targets, taps, stride, 1, -padding, dilation, 0)
        origin, skip = divmod(padding, stride)
        return cls(sources, targets, ceil_div(targets + skip, stride), taps, 1, stride, origin, -dilation, skip)

    def in_patches(self, cells: int) -> "Route":
        """A dilated patch's pixels lie as far apart as the taps do, and others fill the gaps."""
        spacing = abs(self.hop)
        return self._replace(places=ceil_div(self.places, cells * spacing) * spacing, hop=spacing)

    def known(self, is_present: bool) -> Shape:
        """The fields to compile in, with -1 for the rest: ones and zeros that spare a division, and never a size."""
        plain = {"taps": 1, "phases": 1, "hop": 1} | ({"skip": 0} if self.phases == 1 else {})
        return tuple(
            value if plain.get(name) == value or not is_present else -1 for name, value in self._asdict().items()
        )


def three_axes(geometry: Geometry, unrolls: bool) -> tuple[Span, ...]:
    """Slices, rows and columns. Unless the kernel `unrolls` the rows' taps, an image's rows count as slices."""
    spans = [span for span in geometry.spans if span != Span()]
    if all(span[2:] == Span()[2:] for span in spans):
        pixels = math.prod(span.sources for span in spans)
        return Span(), Span(), Span(pixels, pixels)
    if len(spans) == 3:
        return tuple(spans)
    if unrolls:
        return (Span(), *spans, Span())[:3]
    *outer, columns = spans
    return (*outer, Span())[0], Span(), columns


class Work:
    """What a tile makes of a problem. `by_sample`, each sample starts a new tile."""

    def __init__(self, problem: Problem, tile: Tile, by_sample: bool = False) -> None:
        geometry = problem.geometry.reversed if tile.shifts_gradient else problem.geometry
        self._geometry, self._tile, facts = geometry, tile, device.facts(geometry.device)
        axes, sides = three_axes(geometry, tile.rows > 0), (0, max(tile.rows, 1), tile.columns)
        routes = [Route.of(span, geometry.transposed) for span in axes]
        looped = [route for route, side in zip(routes, sides, strict=True) if not side]
        self._routes = [route.in_patches(side) if side else route for route, side in zip(routes, sides, strict=True)]
        batch, places = geometry.batch, math.prod(route.places for route in self._routes)
        self.tiles = batch * ceil_div(places, tile.lanes) if by_sample else ceil_div(batch * places, tile.lanes)
        self.blocks = ceil_div(geometry.outputs, tile.outputs)
        self.phases, taps = math.prod(route.phases for route in looped), math.prod(route.taps for route in looped)
        self.steps = ceil_div(taps * geometry.inputs, tile.terms)
        run, stencil = math.gcd(geometry.inputs, tile.terms), partial(Stencil, transposed=geometry.transposed)
        self.config = Config(
            rows=stencil(axes[1].taps, axes[1].stride, cells=sides[1]),
            columns=stencil(axes[2].taps, axes[2].stride, cells=tile.columns) if tile.columns else stencil(),
            loops_over_columns=not tile.columns,
            loops_over_taps=taps > 1,
            is_volume=axes[0] != Span(),
            known=tuple(route.known(span != Span()) for route, span in zip(self._routes, axes, strict=True)),
            lanes=tile.lanes,
            terms=tile.terms,
            outputs=tile.outputs,
            splits=tile.splits,
            run=run,
            source_vector=vector_width(run),
            target_vector=vector_width(geometry.outputs),
            stages=facts.stages(tile.stages),
            precision="tf32" if problem.tf32 else "ieee",
            widens=device.interpreting(),
            nvidia=facts.nvidia,
            overlap=facts.overlaps_launches,
            activation=problem.epilogue.activation,
            adds_last=problem.epilogue.gain is not None,
            by_sample=by_sample,
            precise=geometry.dtype is torch.float32,
        )

    @property
    def programs(self) -> int:
        """How many the forward pass launches."""
        return self.tiles * self.phases * self.blocks

    def launch(self, kernel: Any, programs: int, **fixed: Any) -> Launch:
        geometry, tile = self._geometry, self._tile
        return Launch(
            kernel, geometry.device, (programs,),
            warps=tile.warps, registers=tile.registers, overlap=self.config.overlap, **fixed, S=self.config,
            sizes=hidden((geometry.batch, geometry.inputs, geometry.outputs)), routes=tuple(map(hidden, self._routes)),
        )  # fmt: skip
