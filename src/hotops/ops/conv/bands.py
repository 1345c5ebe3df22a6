"""How the banded kernels cut a pass up, and what they are compiled for."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from hotops.ops.conv.plan import MATRIX, NO_EPILOGUE, Epilogue, Geometry, Pass
from hotops.ops.core.convolution import Axis
from hotops.runtime import device
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two, vector_width

MAX_WHOLE = 2 * MATRIX
"""Images up to this wide are one patch wide, whose field needs no room for the padding."""


class BandedTile(NamedTuple):
    patches: int
    """How many one matrix product takes."""
    outputs: int
    """The most in a patch."""
    terms: int
    """How many of a field's pixels one matrix product takes."""
    warps: int
    stages: int


@dataclass(frozen=True)
class BandedConfig:
    """A large depthwise filter as a matrix product, for each channel. The tuples are for slices, rows and columns.

    The output is cut into *patches*. A patch is a row of the result, and its receptive *field* is a row of the left
    factor. The right factor holds the filter in bands, among zeros. Calls of a lower rank get leading axes of size 1.
    """

    taps: Shape
    padding: Shape
    flipped: bool
    patch: Shape
    field: Shape
    lead: int
    """How many columns before its patch a field begins, so that its rows are aligned."""
    box: Shape
    """The patches of one product: images first, then along each axis."""
    terms: int
    source_vector: int
    target_vector: int
    widens: bool
    """Whether factors become float32, as the interpreter's bfloat16 is wrong."""
    precision: str = "ieee"
    epilogue: Epilogue = NO_EPILOGUE

    @property
    def patches(self) -> int:
        return math.prod(self.box)

    @property
    def outputs(self) -> int:
        return math.prod(self.patch)

    @property
    def steps(self) -> int:
        """Products that cover a field."""
        return ceil_div(math.prod(self.field), self.terms)

    @property
    def filter_rows(self) -> int:
        return self.taps[0] * self.taps[1]


class BandedWork:
    """How a pass is cut up. The input's gradient is the forward pass from the other side, with the filter flipped."""

    def __init__(self, geometry: Geometry, which: Pass, tile: BandedTile) -> None:
        axes = (*[Axis(1)] * (3 - len(geometry.axes)), *geometry.axes)
        if which == "input_grad":
            axes = tuple(Axis(axis.out, axis.taps, padding=axis.taps - 1 - axis.padding) for axis in axes)
        self.source_shape = geometry.batch, geometry.groups, *(axis.size for axis in axes)
        self.target_shape = geometry.batch, geometry.groups, *(axis.out for axis in axes)

        width, span, lead = _columns(axes[2])
        patch = *_outer_patch(axes[0], axes[1], max(1, tile.outputs // width)), width
        counts = geometry.batch, *(ceil_div(axis.out, size) for axis, size in zip(axes, patch, strict=True))
        box = _box(counts, tile.patches)
        self.boxes = math.prod(map(ceil_div, counts, box))
        self.config = BandedConfig(
            taps=tuple(axis.taps for axis in axes),
            padding=tuple(axis.padding for axis in axes),
            flipped=which == "input_grad",
            patch=patch,
            field=(patch[0] + axes[0].taps - 1, patch[1] + axes[1].taps - 1, span),
            lead=lead,
            box=box,
            terms=max(tile.terms, span),
            source_vector=vector_width(axes[2].size),
            target_vector=vector_width(axes[2].out),
            widens=device.interpreting(),
        )

    @property
    def products(self) -> int:
        """Multiplications, those by zero included."""
        config = self.config
        return self.source_shape[1] * self.boxes * config.patches * config.outputs * config.steps * config.terms


def _columns(axis: Axis) -> tuple[int, int, int]:
    """A patch's width, its field's, and the lead."""
    vector = vector_width(axis.size)
    lead = ceil_div(axis.padding, vector) * vector
    overhang = lead + axis.taps - 1 - axis.padding
    width = max(MATRIX, next_power_of_two(overhang))
    whole = max(MATRIX, next_power_of_two(max(axis.size, axis.out, axis.padding + 1, axis.taps - axis.padding)))
    return (whole, whole, 0) if whole <= MAX_WHOLE else (width, 2 * width, lead)


def _outer_patch(slices: Axis, rows: Axis, most: int) -> Shape:
    """The slices and rows that make the fewest reads. An axis with one tap gains nothing from more than one."""

    def reads(sizes: Shape) -> int:
        pairs = zip((slices, rows), sizes, strict=True)
        return math.prod(ceil_div(axis.out, size) * (size + axis.taps - 1) for axis, size in pairs)

    return min((each for each in product(_powers(most), repeat=2) if math.prod(each) <= most), key=reads)


def _box(counts: Shape, patches: int) -> Shape:
    """The one with the fewest idle patches and, among those, the most of one image, whose fields overlap."""
    boxes = ((patches // math.prod(each), *each) for each in product(_powers(patches), repeat=3))
    return min((box for box in boxes if box[0]), key=lambda box: (math.prod(map(ceil_div, counts, box)), box))


def _powers(most: int) -> list[int]:
    return [1 << i for i in range(most.bit_length())]
