"""Depthwise tiles: the fewest instructions that fit the registers. The figures come from searches on an H200."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from hotops.ops.conv.geometry import Geometry, Pass
from hotops.ops.conv.work import Tile, Work
from hotops.runtime import device
from hotops.runtime.layouts import ceil_div, vector_width

LIGHT_TAPS = 9
"""Up to this many, a pass waits for memory and wants many warps. Above it, it wants long strips."""
MAX_UNROLLED = 64
"""Taps along the columns."""
MAX_STEP, MAX_TURN = 400, 900
"""A thread's products in a walk's step, and in a sweep's turn. More gain little, and take many seconds to compile."""
THREE_WARPS = 168
"""The most registers with which that many share a scheduler."""


class _Estimate(NamedTuple):
    tile: Tile
    vector: int
    """Channels that a thread holds."""
    registers: int
    instructions: float
    """For one channel of one row, idle columns included."""


def _estimates(geometry: Geometry, which: Pass, tiles: Iterable[Tile]) -> list[_Estimate]:
    # Only the runs that its width allows make a kernel depend on the image, so most of this is remembered.
    *outer, columns = geometry.axes
    stand_in = columns._replace(size=columns.size % (8 * columns.stride) + 8 * columns.stride * 2**20)
    alike = replace(geometry, batch=1, axes=(*(axis._replace(size=2**20) for axis in outer), stand_in))
    width, strips = columns.size if which == "input_grad" else columns.out, _strips(alike, which, tuple(tiles))
    return [each._replace(instructions=each.instructions * ceil_div(width, targets)) for each, targets in strips]


@lru_cache(1024)
def _strips(geometry: Geometry, which: Pass, tiles: tuple[Tile, ...]) -> list[tuple[_Estimate, int]]:
    """For one strip, with its length."""
    found = []
    for tile in tiles:
        scheme = Work(geometry, which, tile).scheme
        source, rows, columns = scheme.source, scheme.rows, scheme.columns
        vector = tile.lanes * tile.channels // (tile.warps * device.facts(geometry.device).lanes)
        words = sum(ceil_div(source.length(i) * vector * geometry.dtype.itemsize, 4) for i in range(source.accesses))
        products, reads = vector * tile.columns * columns.taps, 4 * source.accesses + vector * len(source.columns)
        if tile.walks:
            written = rows.targets * columns.targets
            registers = vector * (scheme.taps + rows.held * columns.targets) + rows.sources * words + 30
            registers += (vector * written + 24) * (which == "weight_grad")
            writes = (4 / scheme.target.run + vector / 2) * written
            instructions = products * rows.taps + (reads * rows.sources + writes + 30) / tile.rows
        else:
            registers = vector * (columns.targets + columns.taps) + words
            instructions = products + reads + 3 * columns.taps + 30
        found.append((_Estimate(tile, vector, registers, instructions / vector), columns.targets))
    return found


def sweeps_faster(geometry: Geometry, which: Pass) -> bool:
    """A planar sweep moves through memory in order, where a walk takes a row of each plane."""
    is_in_order = which == "forward" or (which == "input_grad" and not geometry.is_strided)
    return geometry.planar and is_in_order and geometry.taps <= LIGHT_TAPS and geometry.axes[1].size % 2 == 0


def walks(geometry: Geometry, which: Pass) -> list[Tile]:
    """The best two."""
    if geometry.axes[1].taps > MAX_UNROLLED or (which == "input_grad" and geometry.group_out > 1):
        return []
    is_light, is_weight = geometry.taps <= LIGHT_TAPS, which == "weight_grad"
    rows = 1 + (geometry.planar and is_light)
    shapes = _shapes(geometry, which, True, _walk_widths(geometry, which))
    limit = (144 if is_weight else 130) if is_light else (240 if is_weight else 200)
    if device.facts(geometry.device).lanes == 64 and geometry.taps > 25 and not (is_weight or geometry.planar):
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

    return list(map(finished, sorted(fitting, key=cost)[:2]))


def _walk_widths(geometry: Geometry, which: Pass) -> set[int]:
    columns = geometry.axes[1]
    if not geometry.planar:
        return {1, 2, 4} if columns.stride > 1 else {1, 2, 4, 7, 8 if columns.out % 7 else 7}
    # A strip of more than one run writes each sector in pieces, which only arithmetic can repay.
    run = math.gcd(columns.out, 4 if which == "input_grad" and columns.stride > 1 else 8)
    if which == "weight_grad":
        return {run, max(run, 2), max(run, 4 if columns.out > 8 else 2)}
    return {run} if geometry.taps <= LIGHT_TAPS else {run, min(2 * run, 8)}


def _stages(geometry: Geometry, which: Pass, vector: int) -> int:
    """Triton's pipeline needs copies of four bytes, and every row that the loop carries to change in each step."""
    is_light = geometry.taps <= LIGHT_TAPS
    if geometry.planar or which == "weight_grad" or geometry.axes[0].dilation > 1:
        return 0
    if which == "forward" and geometry.is_strided and not is_light:
        return 1
    return 3 if (is_light or geometry.is_strided) and vector * geometry.dtype.itemsize >= 4 else 0


def sweep(geometry: Geometry, which: Pass) -> Tile:
    columns = geometry.axes[-1]
    if columns.taps > MAX_UNROLLED:
        return next(_shapes(geometry, which, False, [0]))
    widths = [1, 2, 4, 7, 8, 14, 16]
    if geometry.planar:  # a strip is whole runs, or a whole row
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


def _shapes(geometry: Geometry, which: Pass, walks: bool, widths: Iterable[int]) -> Iterator[Tile]:
    """The widest vectors first."""
    warp = device.facts(geometry.device).lanes
    if geometry.planar:
        pixels = geometry.batch * math.prod(axis.out for axis in geometry.axes[walks:])
        for columns in sorted(widths):
            strips = pixels // (columns or 1)
            lanes = 4 * warp if strips >= 16 * warp else warp if strips >= warp else 8
            yield Tile(walks, 4, lanes, 4 * warp // lanes, columns)
        return
    widest = min(vector_width(geometry.groups), 8 // geometry.dtype.itemsize) if geometry.group_out == 1 else 1
    for vector, columns in product((each for each in (4, 2, 1) if each <= widest), sorted(widths)):
        if which == "weight_grad":  # one warp, whose lanes are summed without a barrier
            yield Tile(walks, 1, warp * vector // 32, 32, columns)
        else:
            yield Tile(walks, 2, 2 * warp, vector, columns)
