"""The tiles that a pass is offered. The figures come from searches on an H200."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch

from hotops.ops.conv.bands import MAX_WHOLE, BandedTile, BandedWork
from hotops.ops.conv.config import Tile, Work
from hotops.ops.conv.plan import MATRIX, Geometry, Pass, padded
from hotops.ops.core.checks import MAX_PIXELS
from hotops.runtime import device
from hotops.runtime.layouts import ceil_div, next_power_of_two, vector_width

MAX_SPAN = 16
"""The most rows that a sliding window's filter may span, as it holds them all."""
LIGHT_TAPS = 9
"""Up to this many, a pass waits for memory and wants many warps. Above it, it wants long strips."""
MAX_UNROLLED = 64
"""Taps along the columns."""
MAX_STEP, MAX_TURN = 400, 900
"""A thread's products in one pass of a sliding or a direct kernel's loop. More gain little, and compile slowly."""
THREE_WARPS = 168
"""The most registers with which that many share a scheduler."""
MAX_GROUPED_TAPS, MAX_GROUPED_WIDTH = 9, 64
"""For a sliding window, which holds all of a block's weights."""
MAX_TOTALS = 128
"""A thread's registers for accumulators, on the matrix units."""

BANDED = "triton-banded"
MIN_BANDED_TAPS, MAX_BANDED_COLUMNS = 25, 57
DEFAULT_BANDED_TAPS = 64
"""Up to 7 x 7, a sliding window is as fast as a banded product."""
LARGE_BANDED = {False: BandedTile(128, 128, 64, 4, 3), True: BandedTile(64, 128, 128, 4, 3)}
"""By whether the pass is the weight's gradient."""


def offered(geometry: Geometry, which: Pass) -> dict[str, Tile | BandedTile]:
    """By candidate name, the default first."""
    usual: dict[str, Tile | BandedTile] = {**strip_tiles(geometry, which)}
    if not _suits_bands(geometry):
        return usual
    banded = {BANDED: banded_tile(geometry, which)}
    return {**banded, **usual} if prefers_bands(geometry, which) else {**usual, **banded}


def strip_tiles(geometry: Geometry, which: Pass) -> dict[str, Tile]:
    """Results files store these names, in which a *walk* is a sliding window and a *sweep* a direct kernel."""
    rows, is_depthwise = geometry.axes[0], geometry.is_depthwise
    direct = (_depthwise_direct if is_depthwise else _grouped_direct)(geometry, which)
    can_slide = len(geometry.axes) == 2 and rows.padding <= (rows.taps - 1) * rows.dilation < MAX_SPAN
    sliding = (_depthwise_sliding if is_depthwise else _grouped_sliding)(geometry, which) if can_slide else []
    if not sliding:
        return {"triton": direct}
    if _is_direct_faster(geometry, which):
        return {"triton": direct, "triton-walk": sliding[0]}
    return dict(zip(("triton", "triton-other"), sliding, strict=False)) | {"triton-sweep": direct}


def _is_direct_faster(geometry: Geometry, which: Pass) -> bool:
    if not geometry.is_depthwise:
        return which == "forward" and geometry.group_in > 32 and geometry.is_strided
    # On contiguous images it moves through memory in order, where a sliding window takes a row of each plane.
    is_in_order = which == "forward" or (which == "input_grad" and not geometry.is_strided)
    return geometry.contiguous and is_in_order and geometry.taps <= LIGHT_TAPS and geometry.axes[1].size % 2 == 0


class _Estimate(NamedTuple):
    tile: Tile
    vector: int
    """Channels that a thread holds."""
    registers: int
    instructions: float
    """For one channel of one row, idle columns included."""


def _estimates(geometry: Geometry, which: Pass, tiles: Iterable[Tile]) -> list[_Estimate]:
    # A config depends on the image only through its width's alignment, so a stand-in size lets the cache serve.
    *outer, columns = geometry.axes
    stand_in = columns._replace(size=columns.size % (8 * columns.stride) + 8 * columns.stride * 2**20)
    alike = replace(geometry, batch=1, axes=(*(axis._replace(size=2**20) for axis in outer), stand_in))
    width, strips = columns.size if which == "input_grad" else columns.out, _strips(alike, which, tuple(tiles))
    return [each._replace(instructions=each.instructions * ceil_div(width, targets)) for each, targets in strips]


@lru_cache(1024)
def _strips(geometry: Geometry, which: Pass, tiles: tuple[Tile, ...]) -> list[tuple[_Estimate, int]]:
    """Each tile's estimate for one strip, and that strip's length."""
    found = []
    for tile in tiles:
        config = Work(geometry, which, tile).config
        source, rows, columns = config.source, config.rows, config.columns
        vector = tile.lanes * tile.channels // (tile.warps * device.facts(geometry.device).lanes)
        words = sum(ceil_div(source.length(i) * vector * geometry.dtype.itemsize, 4) for i in range(source.accesses))
        products, reads = vector * tile.columns * columns.taps, 4 * source.accesses + vector * len(source.columns)
        if tile.slides:
            written = rows.targets * columns.targets
            registers = vector * (config.taps + rows.held * columns.targets) + rows.sources * words + 30
            registers += (vector * written + 24) * (which == "weight_grad")
            writes = (4 / config.target.run + vector / 2) * written
            instructions = products * rows.taps + (reads * rows.sources + writes + 30) / tile.rows
        else:
            registers = vector * (columns.targets + columns.taps) + words
            instructions = products + reads + 3 * columns.taps + 30
        found.append((_Estimate(tile, vector, registers, instructions / vector), columns.targets))
    return found


def _depthwise_sliding(geometry: Geometry, which: Pass) -> list[Tile]:
    """The two with the fewest instructions that fit the registers."""
    if geometry.axes[1].taps > MAX_UNROLLED or (which == "input_grad" and geometry.group_out > 1):
        return []
    is_light, is_weight = geometry.taps <= LIGHT_TAPS, which == "weight_grad"
    rows = 1 + (geometry.contiguous and is_light)
    shapes = _shapes(geometry, which, True, _sliding_widths(geometry, which))
    limit = (144 if is_weight else 130) if is_light else (240 if is_weight else 200)
    facts = device.facts(geometry.device)
    is_uncapped = facts.lanes == 64 and geometry.taps > 25 and not (is_weight or geometry.contiguous)
    if is_uncapped:
        limit = 140  # with no cap there, loading so many weights takes 100 more, and a SIMD would hold one wave
    fitting = [
        each
        for each in _estimates(geometry, which, (tile._replace(rows=rows) for tile in shapes))
        if each.registers <= limit and each.vector * each.tile.columns * geometry.taps <= MAX_STEP
    ]

    def cost(each: _Estimate) -> float:
        is_narrow = is_light and not is_weight and each.vector * geometry.dtype.itemsize < 8
        return each.instructions * (1.1 if each.registers > THREE_WARPS else 1.2 if is_narrow else 1)

    def finished(each: _Estimate) -> Tile:
        # Left to itself, the assembler spends every register on loading the weights.
        stages = _stages(geometry, which, each.vector)
        is_capped = not (is_light or is_weight or stages) and 128 < each.registers <= THREE_WARPS
        is_full = each.registers > THREE_WARPS
        return each.tile._replace(stages=stages, registers=THREE_WARPS if is_capped else 255 * is_full)

    best = sorted(fitting, key=cost)[:2]
    if is_uncapped and facts.architecture == "gfx950":  # there, Triton 3.6 leaves the longer strip one wave even so
        best.sort(key=lambda each: each.registers)
    return list(map(finished, best))


def _sliding_widths(geometry: Geometry, which: Pass) -> set[int]:
    columns = geometry.axes[1]
    if not geometry.contiguous:
        return {1, 2, 4} if columns.stride > 1 else {1, 2, 4, 7, 8 if columns.out % 7 else 7}
    # A strip of more than one run writes each sector in pieces, which only arithmetic can repay.
    run = math.gcd(columns.out, 4 if which == "input_grad" and columns.stride > 1 else 8)
    if which == "weight_grad":
        return {run, max(run, 2), max(run, 4 if columns.out > 8 else 2)}
    return {run} if geometry.taps <= LIGHT_TAPS else {run, min(2 * run, 8)}


def _stages(geometry: Geometry, which: Pass, vector: int) -> int:
    """Triton's pipeline needs copies of four bytes, and every row that the loop carries to change in each step."""
    is_light = geometry.taps <= LIGHT_TAPS
    if geometry.contiguous or which == "weight_grad" or geometry.axes[0].dilation > 1:
        return 0
    if which == "forward" and geometry.is_strided and not is_light:
        return 1
    return 3 if (is_light or geometry.is_strided) and vector * geometry.dtype.itemsize >= 4 else 0


def _depthwise_direct(geometry: Geometry, which: Pass) -> Tile:
    columns = geometry.axes[-1]
    if columns.taps > MAX_UNROLLED:
        return next(_shapes(geometry, which, False, [0]))
    widths = [1, 2, 4, 7, 8, 14, 16]
    if geometry.contiguous:  # a strip is whole runs, or a whole row
        is_long = columns.taps > 2 * LIGHT_TAPS
        run = math.gcd(columns.out, 4 if is_long else 8)
        widths = [each for each in widths + [28] * is_long if each >= columns.out or each % run == 0]
        if which == "input_grad" and columns.stride > 1 and geometry.taps <= LIGHT_TAPS:
            widths = [min(run, 4)]
    estimates = _estimates(geometry, which, _shapes(geometry, which, False, widths))

    def rank(each: _Estimate) -> tuple[float, ...]:
        return (
            max(each.vector * each.tile.columns * columns.taps, MAX_TURN),
            max(each.registers, 140),
            each.instructions,
        )

    return min(estimates, key=rank).tile


def _shapes(geometry: Geometry, which: Pass, slides: bool, widths: Iterable[int]) -> Iterator[Tile]:
    """The widest vectors first."""
    warp = device.facts(geometry.device).lanes
    if geometry.contiguous:
        pixels = geometry.batch * math.prod(axis.out for axis in geometry.axes[slides:])
        for columns in sorted(widths):
            strips = pixels // (columns or 1)
            lanes = 4 * warp if strips >= 16 * warp else warp if strips >= warp else 8
            yield Tile(slides, 4, lanes, 4 * warp // lanes, columns)
        return
    widest = min(vector_width(geometry.groups), 8 // geometry.dtype.itemsize) if geometry.group_out == 1 else 1
    for vector, columns in product((each for each in (4, 2, 1) if each <= widest), sorted(widths)):
        if which == "weight_grad":  # one warp, whose lanes are summed without a barrier
            yield Tile(slides, 1, warp * vector // 32, 32, columns)
        else:
            yield Tile(slides, 2, 2 * warp, vector, columns)


def _grouped_sliding(geometry: Geometry, which: Pass) -> list[Tile]:
    """A warp takes 16 of a block's target channels. Larger products would waste the zeros of narrow groups."""
    width, rows = _width(geometry), geometry.axes[0]
    if (
        geometry.taps > MAX_GROUPED_TAPS
        or width > MAX_GROUPED_WIDTH
        or geometry.is_exact
        or _doubles_operands(geometry, width)
    ):
        return []
    is_plain, facts = rows.dilation == 1 and not geometry.tf32, device.facts(geometry.device)
    # Two strided columns would spill on RDNA 3, and their input gradient on any Radeon.
    is_cramped = geometry.is_strided and (facts.doubles_operands or (facts.radeon and which == "input_grad"))
    if which != "weight_grad":
        widths = (4, 2) if width == 32 and is_plain and not (geometry.is_strided or facts.radeon) else (2,)
        if is_cramped:
            widths = (1,)
        shape = _narrow(geometry, True) if width == MATRIX else Tile(True, width // MATRIX, 16, width)
        shape = shape._replace(registers=255 * (geometry.tf32 or shape.warps == 1))
        options = [shape._replace(columns=columns, stages=3 * (rows.dilation == 1)) for columns in widths]
    else:
        columns = 2 if width == MATRIX and not (geometry.tf32 or is_cramped) else 1
        shape = Tile(True, width // MATRIX, 16, min(width, 32), columns, stages=0, registers=255)
        if facts.radeon and width == 32 and geometry.is_strided:  # two warps would spill
            shape = shape._replace(warps=4)
        # Triton pipelines a loop only if every row that it carries is new in each step.
        piped = shape._replace(rows=max(1, 2 // rows.stride), stages=3)
        can_pipe = is_plain and (width > MATRIX or not geometry.is_strided)
        # On AMD, loads wait in registers. A Radeon would spill, and the others hold one wave at the greatest width.
        has_room = not facts.radeon and (facts.lanes == 32 or width < MAX_GROUPED_WIDTH)
        options = [piped if can_pipe and has_room else shape]
    return [tile for tile in options if _fits(geometry, which, tile)]


def _grouped_direct(geometry: Geometry, which: Pass) -> Tile:
    """A row of taps shares its loads where that fits. Otherwise it is a plain implicit GEMM."""
    width, columns = _width(geometry), geometry.axes[-1]
    target = padded(geometry.block_groups * (geometry.group_in if which == "input_grad" else geometry.group_out))
    if geometry.dtype is torch.float32 or _doubles_operands(geometry, width):
        depth = MATRIX if geometry.is_exact else 32
        return Tile(False, 4, 32 if which == "weight_grad" else 64, 32, 0, depth=depth, stages=2)

    strip = 7 if columns.out % 7 == 0 and not geometry.is_strided else 4
    if which == "weight_grad":
        plain = Tile(False, min(4, target // MATRIX), 64 if target > 32 else 32, 64, 0, stages=3, registers=255)
        wide = plain._replace(lanes=32 if device.facts(geometry.device).multiplies_from_shared else 16, columns=2)
        unrolled = Tile(False, 1, 16, 16, strip, stages=3) if width == MATRIX else wide
    else:
        is_aligned = width == MATRIX or math.gcd(geometry.group_in, geometry.group_out) % 8 == 0
        plain = Tile(False, 4, 128 if is_aligned else 64, 64, 0, stages=3, registers=255)
        if is_aligned and target % 128 == 0:  # two programs to a processor
            plain = plain._replace(warps=8, channels=128, registers=128)
        unrolled = _narrow(geometry, False)._replace(columns=strip, stages=3) if width == MATRIX else plain
    is_short = 1 < columns.taps <= (7 if width == MATRIX else 3) and columns.dilation == 1
    return unrolled if is_short and _fits(geometry, which, unrolled) else plain


def _width(geometry: Geometry) -> int:
    return padded(geometry.block_groups * max(geometry.group_in, geometry.group_out))


def _narrow(geometry: Geometry, slides: bool) -> Tile:
    """Four blocks side by side are a cache line."""
    blocks = min(4, next_power_of_two(ceil_div(geometry.groups, geometry.block_groups)))
    return Tile(slides, blocks, 16, MATRIX, blocks=blocks)


def _doubles_operands(geometry: Geometry, width: int) -> bool:
    """Whether two copies of each operand are too many registers at that width."""
    return width > MATRIX and device.facts(geometry.device).doubles_operands


def _fits(geometry: Geometry, which: Pass, tile: Tile) -> bool:
    config, facts = Work(geometry, which, tile).config, device.facts(geometry.device)
    columns, source, target, stages = config.columns, config.source, config.target, max(config.stages, 1)
    sources, targets, held = (config.rows.sources, config.rows.targets, config.rows.held) if tile.slides else (1, 1, 1)
    staged = stages * sources * source.accesses * tile.lanes * source.tile
    if which == "weight_grad":
        staged += stages * targets * columns.targets * tile.lanes * target.tile
    else:
        staged += (config.taps if tile.slides else stages * columns.taps) * source.tile * target.tile
    totals = tile.blocks * held * columns.targets * tile.lanes * target.tile // (tile.warps * facts.lanes)
    return tile.blocks * staged * geometry.dtype.itemsize <= facts.shared and totals <= MAX_TOTALS


def banded_tile(geometry: Geometry, which: Pass) -> BandedTile:
    """Large products need many patches, and whole vectors to feed them."""
    columns, pixels = geometry.axes[-1], math.prod(geometry.output_shape) // geometry.groups
    facts = device.facts(geometry.device)
    if not facts.multiplies_from_shared:
        if which != "weight_grad":
            return BandedTile(64, 64, 64, 4, 2)
        return BandedTile(32, 64, 64, 8 if facts.radeon else 4, 2)  # a Radeon's four would spill a wide field
    small, is_aligned = BandedTile(64, 64, 64, 4, 3), vector_width(columns.size) >= 4
    if which == "weight_grad":  # adding up a narrow image's diagonals takes twice the registers
        return LARGE_BANDED[True] if is_aligned and pixels >= 2**15 and columns.size > MAX_WHOLE else small
    return LARGE_BANDED[False] if is_aligned and pixels >= 2**13 else small


def _suits_bands(geometry: Geometry) -> bool:
    return (
        geometry.group_in == geometry.group_out == 1
        and geometry.dtype.itemsize == 2
        and all(axis.stride == axis.dilation == 1 and axis.padding < axis.taps for axis in geometry.axes)
        and geometry.taps >= MIN_BANDED_TAPS
        and geometry.axes[-1].taps <= MAX_BANDED_COLUMNS
        and max(math.prod(geometry.input_shape), math.prod(geometry.output_shape)) <= MAX_PIXELS
    )


def prefers_bands(geometry: Geometry, which: Pass) -> bool:
    """Whether the matrix units, for all the zeros that they multiply, beat a multiply-add for each tap."""
    if geometry.taps < DEFAULT_BANDED_TAPS:
        return False
    advantage = 14 if device.facts(geometry.device).multiplies_from_shared else 4
    return BandedWork(geometry, which, banded_tile(geometry, which)).products < advantage * geometry.products
