"""The tiles that a pass is offered. The figures come from searches on an H200."""

import math
from collections.abc import Iterator
from itertools import product

import torch

from hotops.ops.conv.geometry import MATRIX, Geometry, Pass, padded
from hotops.ops.conv.work import Tile, Work
from hotops.runtime import device
from hotops.runtime.layouts import ceil_div, next_power_of_two, vector_width

MAX_UNROLLED = 64
"""Taps along the columns."""
MAX_SPAN = 16
"""Of a walk's filter or padding, down the image."""
LIGHT_TAPS = 9
"""Up to this many, a depthwise pass waits for memory and wants many warps. Above it, it wants long strips."""


def tiles(geometry: Geometry, which: Pass) -> dict[str, Tile]:
    """By candidate name, the default first."""
    if geometry.is_depthwise:
        walks, sweep = _depthwise_walks(geometry, which), _depthwise_sweep(geometry, which)
    else:
        walks, sweep = _matrix_walks(geometry, which), _matrix_sweep(geometry, which)
    if not walks:
        return {"triton": sweep}
    return dict(zip(("triton", "triton-other"), walks, strict=False)) | {"triton-sweep": sweep}


def _can_walk(geometry: Geometry, which: Pass) -> bool:
    if len(geometry.axes) != 2 or (which == "input_grad" and geometry.is_depthwise and geometry.group_out > 1):
        return False
    rows = geometry.axes[0]
    return max(rows.taps * rows.dilation, rows.padding) <= MAX_SPAN and geometry.axes[1].taps <= MAX_UNROLLED


def _depthwise_walks(geometry: Geometry, which: Pass) -> list[Tile]:
    if not _can_walk(geometry, which):
        return []
    is_light, is_weight = geometry.taps <= LIGHT_TAPS, which == "weight_grad"
    if geometry.planar:
        run = math.gcd(geometry.axes[1].out, 8)
        widths, rows, stages = {run} if is_light else {run, max(run, 2), 8 if run > 2 else run}, 1 + is_light, 0
    else:
        waits = not is_weight and (is_light or geometry.axes[0].stride > 1)
        widths, rows, stages = {1, 2, 4, 7, 8}, 1, 3 if waits else 0
    shapes = _depthwise_shapes(geometry, which, True, sorted(widths))
    works = {tile: Work(geometry, which, tile) for tile in (each._replace(rows=rows, stages=stages) for each in shapes)}
    limit = 130 if is_light else 235 if is_weight else 200
    fitting = [tile for tile, work in works.items() if _walk_registers(geometry, work, tile, is_weight) <= limit]

    def cost(tile: Tile) -> float:
        is_crowded = _walk_registers(geometry, works[tile], tile, is_weight) > 168
        return _instructions(geometry, works[tile], tile) * (1.1 if is_crowded else 1)

    return sorted(fitting, key=cost)[:2]


def _depthwise_sweep(geometry: Geometry, which: Pass) -> Tile:
    if geometry.axes[-1].taps > MAX_UNROLLED:
        return next(_depthwise_shapes(geometry, which, False, [0]))
    width = geometry.axes[-1].out
    if geometry.planar:  # a strip is whole runs, or a whole row
        widths = [each for each in (1, 2, 4, 7, 8, 14, 16, 28) if each >= width or each % math.gcd(width, 8) == 0]
        widths = [each for each in widths if each <= 16 or geometry.axes[-1].taps > 2 * LIGHT_TAPS]
    else:
        widths = [1, 2, 4, 7, 8, 14, 16]
    works = {tile: Work(geometry, which, tile) for tile in _depthwise_shapes(geometry, which, False, widths)}

    def rank(tile: Tile) -> tuple[int, float]:
        scheme, vector = works[tile].scheme, _vector(geometry, tile)
        registers = vector * (scheme.columns.targets + scheme.columns.taps) + _words(geometry, works[tile], tile)
        return max(registers, 140), _instructions(geometry, works[tile], tile)

    return min(works, key=rank)


def _depthwise_shapes(geometry: Geometry, which: Pass, walks: bool, widths: list[int]) -> Iterator[Tile]:
    """The widest vectors first."""
    threads, channels = device.facts(geometry.device).lanes, geometry.output_shape[1]
    if geometry.planar:
        for columns in widths:
            sizes = [axis.out for axis in geometry.axes[walks:]]
            lanes = geometry.batch * math.prod(sizes) // (columns or 1)
            lanes = 4 * threads if lanes >= 16 * threads else threads if lanes >= threads else 8
            yield Tile(walks, 4, lanes, 4 * threads // lanes, columns)
        return
    widest = min(vector_width(channels), 8 // geometry.dtype.itemsize) if geometry.group_out == 1 else 1
    for vector, columns in product((each for each in (4, 2, 1) if each <= widest), widths):
        if which == "weight_grad":  # one warp, whose lanes are summed without a barrier
            yield Tile(walks, 1, threads * vector // 32, 32, columns)
        else:
            yield Tile(walks, 2, 2 * threads, vector, columns)


def _vector(geometry: Geometry, tile: Tile) -> int:
    """Channels that a thread holds."""
    return tile.lanes * tile.channels // (tile.warps * device.facts(geometry.device).lanes)


def _words(geometry: Geometry, work: Work, tile: Tile) -> int:
    """Registers for a source strip as it is loaded."""
    source, size = work.scheme.source, _vector(geometry, tile) * geometry.dtype.itemsize
    return sum(ceil_div(source.length(i) * size, 4) for i in range(source.accesses))


def _walk_registers(geometry: Geometry, work: Work, tile: Tile, is_weight: bool) -> int:
    scheme, vector = work.scheme, _vector(geometry, tile)
    held = vector * (scheme.taps + scheme.rows.held * scheme.columns.targets)
    entering = scheme.rows.targets * scheme.columns.targets * vector + 10 if is_weight else 0
    return held + scheme.rows.sources * _words(geometry, work, tile) + entering + 30


def _instructions(geometry: Geometry, work: Work, tile: Tile) -> float:
    """For one channel of one source row, idle columns included."""
    scheme, vector = work.scheme, _vector(geometry, tile)
    products = vector * tile.columns * scheme.columns.taps
    reads = 4 * scheme.source.accesses + vector * len(scheme.source.columns)
    if tile.walks:
        writes = (4 / scheme.target.run + vector / 2) * scheme.columns.targets * scheme.rows.targets
        each = products * scheme.rows.taps + (reads * scheme.rows.sources + writes + 30) / tile.rows
    else:
        each = products + reads + 3 * scheme.columns.taps + 30
    return each * ceil_div(work.target_shape[-1], scheme.columns.targets) / vector


def _matrix_walks(geometry: Geometry, which: Pass) -> list[Tile]:
    width = padded(geometry.block_groups * max(geometry.group_in, geometry.group_out))
    is_exact = geometry.dtype is torch.float32 and not geometry.tf32
    if not _can_walk(geometry, which) or geometry.taps > LIGHT_TAPS or width > 64 or is_exact:
        return []
    blocks = min(4, next_power_of_two(ceil_div(geometry.groups, geometry.block_groups)))
    if which == "weight_grad":
        shape = {16: Tile(True, 1, 16, 16), 32: Tile(True, 2, 32, 16), 64: Tile(True, 4, 16, 32)}[width]
        options = [
            shape._replace(columns=columns, stages=0)
            for columns in (4, 2, 1)[width > 16 or geometry.axes[1].stride > 1 :]
        ]
    else:
        shape = Tile(True, blocks, 16, 16, blocks=blocks) if width == MATRIX else Tile(True, width // 16, 16, width)
        options = [shape._replace(columns=columns, stages=3) for columns in (2, 1)]
    return [tile for tile in options if _fits(geometry, which, tile)][:2]


def _fits(geometry: Geometry, which: Pass, tile: Tile) -> bool:
    scheme, facts = Work(geometry, which, tile).scheme, device.facts(geometry.device)
    rows, columns, source, target = scheme.rows, scheme.columns, scheme.source, scheme.target
    strips = rows.sources * source.accesses * tile.lanes * source.tile
    weights = 0 if which == "weight_grad" else scheme.taps * source.tile * target.tile
    shared = tile.blocks * (weights + max(tile.stages, 1) * strips) * geometry.dtype.itemsize
    totals = tile.blocks * rows.held * columns.targets * tile.lanes * target.tile // (tile.warps * facts.lanes)
    return shared <= facts.shared and totals <= 128


def _matrix_sweep(geometry: Geometry, which: Pass) -> Tile:
    widths = [padded(geometry.block_groups * each) for each in (geometry.group_in, geometry.group_out)]
    target = widths[which != "input_grad"]
    if geometry.dtype is torch.float32:
        return Tile(False, 4, 32 if which == "weight_grad" else 64, 32, 0, depth=32 if geometry.tf32 else 16, stages=2)
    if which == "weight_grad":
        return Tile(False, min(4, target // 16), 64 if target > 32 else 32, 64, 0, stages=3)
    return Tile(False, 8, 128, 128, 0, stages=3) if target % 128 == 0 else Tile(False, 4, 128, 64, 0, stages=3)
