"""How a region's elements are cut into tiles.

Its axes are put in the order of memory, and neighbours that every tensor treats as one are folded together. That leaves
*samples*, *rows* and *columns*: channels-last, an image, a pixel and a channel. A tensor that is broadcast along one of
these has a stride of 0 there.

A program takes a *strip* of a sample's columns, and one tile of its rows. If it sums over rows, it loops over a
*split's* share of them instead. Where rows are awkwardly wide, a *fold* of several counts as one.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch

from hotops.ops.core.tiling import LINE, MAX_WASTE, MIN_RUN, Tile, fold_for
from hotops.runtime import device
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two, vector_width
from hotops.runtime.memory import Buffer

LONG_ROW = 2**13
"""If an axis is to spare, a row as long as this is cut into many."""
FEW_ROWS, MIN_LINED_ROWS, BRIEF = 16, 128, 256
INTERPRETED_TILE = 32, 64
WIDE_TILES = 1024, 256
"""Columns, where tensors have an element for each row: channels of a contiguous image."""


class Tiles(NamedTuple):
    plain: Tile
    loop: Tile
    brief: Tile
    """For a short loop with several sums, where adding up across warps would take as long as the loop."""


class Form(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    axes: Shape
    """Which of the region's axes its own are, leaving out those of size 1."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def steps(self) -> dict[int, int]:
        """Its strides, by the region's axes."""
        strides = (stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
        return dict(zip(self.axes, strides, strict=True))

    def buffer(self, place: torch.device) -> Buffer:
        return Buffer(self.shape, self.strides, self.dtype, place)


class Space(NamedTuple):
    shape: Shape
    order: Shape
    """The axes of several elements, outermost first."""

    @classmethod
    def like(cls, whole: Form, shape: Shape) -> "Space":
        return cls(shape, tuple(sorted(whole.axes, key=whole.steps.__getitem__, reverse=True)))

    def is_whole(self, form: Form) -> bool:
        return len(form.axes) == len(self.order)

    def aligned(self, form: Form) -> list[int]:
        """Its shape, with all the region's axes."""
        return [size if axis in form.axes else 1 for axis, size in enumerate(self.shape)]

    def dense(self, form: Form) -> Form:
        """That form with no gaps, and with its axes in this space's order. If it is so already, the form itself."""
        order = [axis for axis in self.order if axis in form.axes]
        steps = (math.prod(self.shape[each] for each in order[order.index(axis) + 1 :]) for axis in form.axes)
        dense = form._replace(strides=tuple(next(steps) if n > 1 else math.prod(form.shape) for n in form.shape))
        return form if dense.steps == form.steps else dense

    def folded(self, forms: Sequence[Form]) -> tuple[list[int], list[list[int]]]:
        """The fewest axes that describe all the tensors: their sizes, and each tensor's strides."""
        sizes: list[int] = []
        strides: list[list[int]] = []
        tensors = [form.steps for form in forms]
        for axis in self.order:
            size, inner = self.shape[axis], [steps.get(axis, 0) for steps in tensors]
            if strides and strides[-1] == [stride * size for stride in inner]:
                sizes[-1], strides[-1] = sizes[-1] * size, inner
            else:
                sizes, strides = [*sizes, size], [*strides, inner]
        return sizes, list(map(list, zip(*strides, strict=True)))


class Tiling:
    def __init__(self, space: Space, forms: Sequence[Form], sums: int, tiles: Tiles, place: torch.device):
        """The last `sums` of the tensors get sums."""
        (samples, height, channels), strides = _on_three_axes(*space.folded(forms), sums)
        is_plain = all((row, column) == (channels, 1) for _, row, column in strides if row)
        self.fold = fold = _fold(height, channels) if is_plain else 1
        height, width = height // fold, channels * fold
        self.strides = strides = [[sample, row * fold, column] for sample, row, column in strides]
        loops = any(not row for _, row, _ in strides[len(forms) - sums :])
        tile = (tiles.brief if sums > 1 and height <= BRIEF else tiles.loop) if loops else tiles.plain
        runs = [(sample, row) for sample, row, column in strides if column == 1 and (row or fold == 1)]
        self.vector = vector = vector_width(math.gcd(width, *chain(*runs)))
        """How many elements one aligned access may take."""
        transposed = [(sample, column) for sample, row, column in strides if row == 1 and column > 1]
        self.down = vector_width(math.gcd(height, *chain(*transposed))) if transposed else 1
        """As `vector`, for tensors whose rows are neighbours in memory."""

        facts, tallest, widest = device.facts(place), next_power_of_two(height), next_power_of_two(width)
        size = tile.warps * facts.lanes * tile.loads * max(4, vector)
        is_wide = any(row and not column for _, row, column in strides)
        choices = *(WIDE_TILES if is_wide else ()), tile.run, LINE
        fitting = (each for each in choices if each <= size and ceil_div(width, each) * each <= MAX_WASTE * width)
        columns = min(size // tallest if height <= FEW_ROWS else next(fitting, MIN_RUN), widest)
        rows = tallest if height <= FEW_ROWS else size // columns
        if device.interpreting():
            rows, columns = map(min, INTERPRETED_TILE, (tallest, widest))
        strips, splits = ceil_div(width, columns), ceil_div(height, rows)
        if loops:
            splits = ceil_div(splits, ceil_div(splits, max(1, facts.processors * tile.programs // (samples * strips))))
        # NVIDIA's 16-byte loads can wait in shared memory. All others hold registers while in flight.
        stages, admits = tile.stages if facts.nvidia and vector == 8 else 1, loops and facts.overlaps_launches
        self._sizes, self._programs = (samples, height, channels), (samples, splits, strips)
        self.grid, self.warps = (samples * splits * strips,), tile.warps
        self.arguments = (
            {"height": height, "vectors": width // vector, "channels": channels, "splits": splits, "strips": strips},
            {"ROWS": rows, "COLUMNS": columns, "VECTOR": vector, "DOWN": self.down, "STAGES": stages, "ADMITS": admits},
        )

    def partials(self, strides: Sequence[int]) -> tuple[int, int, list[int]]:
        """For a sum with these strides: how many parts it has, its size, and their strides in a [parts, size] array.

        Along an axis that is summed, they go by the program's sample, split or strip. A fold's rows are innermost.
        """
        size = math.prod(n for n, kept in zip(self._sizes, strides, strict=True) if kept)
        parts, found = self.fold if strides[2] else 1, []
        for count, stride in zip(self._programs, strides, strict=True):
            found.append(stride or parts * size)
            parts *= 1 if stride else count
        return parts, size, found


def _fold(height: int, width: int) -> int:
    """Whole cache lines are fastest. A short column would not repay the partial sums of so many rows."""
    fold = LINE // math.gcd(width, LINE)
    if height % fold == 0 and height // fold >= MIN_LINED_ROWS and width * fold <= LONG_ROW:
        return fold
    return fold_for(height, width) if width < LONG_ROW else 1


def _on_three_axes(sizes: list[int], strides: list[list[int]], sums: int) -> tuple[list[int], list[list[int]]]:
    """Cutting long rows gives most regions the same tiles, and so the same kernels whatever their shapes."""
    *outer, width = sizes
    is_over_rows = any(each[-1] and not each[0] for each in strides[len(strides) - sums :])
    if not outer or (len(outer) == 1 and width >= LONG_ROW and width % LINE == 0 and not is_over_rows):
        run = math.gcd(width, LINE)
        sizes, strides = [*outer, width // run, run], [[*each[:-1], each[-1] * run, each[-1]] for each in strides]
    if len(sizes) == 2:
        sizes, strides = [1, *sizes], [[0, *each] for each in strides]
    return sizes, strides
