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
MAX_PRODUCTS = 392
"""For a thread in a step of a depthwise walk. More gain nothing, and take many seconds to compile."""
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
    if _sweeps_faster(geometry, which):
        return {"triton": sweep, "triton-walk": walks[0]}
    return dict(zip(("triton", "triton-other"), walks, strict=False)) | {"triton-sweep": sweep}


def _sweeps_faster(geometry: Geometry, which: Pass) -> bool:
    """A planar sweep moves through memory in order, where a walk takes a row of each plane."""
    if geometry.runs_planar:
        return which != "weight_grad" and geometry.taps <= LIGHT_TAPS and geometry.axes[1].size % 2 == 0
    return which == "forward" and geometry.group_in > 32 and geometry.is_strided


def _can_walk(geometry: Geometry, which: Pass) -> bool:
    if len(geometry.axes) != 2 or (which == "input_grad" and geometry.is_depthwise and geometry.group_out > 1):
        return False
    rows = geometry.axes[0]
    return max(rows.taps * rows.dilation, rows.padding) <= MAX_SPAN and geometry.axes[1].taps <= MAX_UNROLLED


def _depthwise_walks(geometry: Geometry, which: Pass) -> list[Tile]:
    if not _can_walk(geometry, which):
        return []
    is_light, is_weight = geometry.taps <= LIGHT_TAPS, which == "weight_grad"
    width = geometry.axes[1].out
    if geometry.planar:  # strips of more than a run would write each sector in pieces
        run = math.gcd(width, 8 // geometry.axes[1].stride if which == "input_grad" else 8) or 1
        widths = {run, max(run, 2), max(run, 4)} if is_weight else {run} if is_light else {run, 2 * run}
        rows, stages = 1 + is_light, 0
    else:
        widths, rows = {1, 2, 4, 7, 8 if width % 7 else 7}, 1
        waits = not is_weight and geometry.axes[0].dilation == 1 and (is_light or geometry.is_strided)
        stages = 0 if not waits else 3 if is_light or which == "input_grad" else 1
    shapes = _depthwise_shapes(geometry, which, True, sorted(each for each in widths if each <= 8))
    works = {}
    for tile in shapes:
        vector = _vector(geometry, tile)
        if vector * tile.columns * geometry.taps <= MAX_PRODUCTS:
            can_copy_ahead = vector * geometry.dtype.itemsize >= 4
            tile = tile._replace(rows=rows, stages=stages if can_copy_ahead or stages < 3 else 0)
            works[tile] = Work(geometry, which, tile)
    limit = 140 if is_light and is_weight else 130 if is_light else 235 if is_weight else 200
    fitting = [tile for tile, work in works.items() if _walk_registers(geometry, work, tile, is_weight) <= limit]

    def cost(tile: Tile) -> float:
        is_crowded = _walk_registers(geometry, works[tile], tile, is_weight) > 168
        return _instructions(geometry, works[tile], tile) * (1.1 if is_crowded else 1)

    return sorted(fitting, key=cost)[:2]


def _depthwise_sweep(geometry: Geometry, which: Pass) -> Tile:
    width, taps = geometry.axes[-1].out, geometry.axes[-1].taps
    if taps > MAX_UNROLLED:
        return next(_depthwise_shapes(geometry, which, False, [0]))
    if geometry.planar:  # a strip is whole runs, or a whole row
        widths = [each for each in (1, 2, 4, 7, 8, 14, 16, 28) if each >= width or each % math.gcd(width, 4) == 0]
        is_scattered = which == "input_grad" and geometry.axes[-1].stride > 1 and geometry.taps <= LIGHT_TAPS
        widths = [each for each in widths if each <= (4 if is_scattered else 16 if taps <= 2 * LIGHT_TAPS else 28)]
        widths = [each for each in widths if each % 8 == 0 or width % 8 or taps > 2 * LIGHT_TAPS or is_scattered]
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
    entering = scheme.rows.targets * scheme.columns.targets * vector + 20 if is_weight else 0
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
    rows, is_plain = geometry.axes[0], geometry.axes[0].dilation == 1 and not geometry.tf32
    if which != "weight_grad":
        shape = Tile(True, blocks, 16, 16, blocks=blocks) if width == MATRIX else Tile(True, width // 16, 16, width)
        widths = (4, 2) if width == 32 and is_plain and not geometry.is_strided else (2, 1)
        options = [shape._replace(columns=columns, stages=3 * (rows.dilation == 1)) for columns in widths]
    else:
        # Triton pipelines a loop only if every row that it carries is new in each step.
        shape = Tile(True, width // 16, 16, min(width, 32))
        piped = shape._replace(columns=2 if width == MATRIX else 1, rows=max(1, 2 // rows.stride), stages=3)
        plain = shape._replace(columns=2 if width == MATRIX else 1, stages=0)
        options = [piped, plain] if is_plain and (width > MATRIX or not geometry.is_strided) else [plain]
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
