"""Tiles for the matrix units. The figures come from searches on an H200.

A warp takes 16 of a block's target channels. Larger products would waste the zeros of narrow groups.
"""

import math

import torch

from hotops.ops.conv.geometry import MATRIX, Geometry, Pass, padded
from hotops.ops.conv.work import Tile, Work
from hotops.runtime import device
from hotops.runtime.layouts import ceil_div, next_power_of_two

MAX_TAPS, MAX_WIDTH = 9, 64
"""For a walk, which holds all of a block's weights."""
MAX_TOTALS = 128
"""Registers."""


def sweeps_faster(geometry: Geometry, which: Pass) -> bool:
    return which == "forward" and geometry.group_in > 32 and geometry.is_strided


def walks(geometry: Geometry, which: Pass) -> list[Tile]:
    width, rows = _width(geometry), geometry.axes[0]
    if geometry.taps > MAX_TAPS or width > MAX_WIDTH or geometry.is_exact or _doubles_operands(geometry, width):
        return []
    is_plain, facts = rows.dilation == 1 and not geometry.tf32, device.facts(geometry.device)
    if which != "weight_grad":
        widths = (4, 2) if width == 32 and is_plain and not geometry.is_strided else (2,)
        if which == "input_grad" and geometry.is_strided and facts.radeon:  # two columns' totals would spill
            widths = (1,)
        shape = _narrow(geometry, True) if width == MATRIX else Tile(True, width // MATRIX, 16, width)
        shape = shape._replace(registers=255 * (geometry.tf32 or shape.warps == 1))
        options = [shape._replace(columns=columns, stages=3 * (rows.dilation == 1)) for columns in widths]
    else:
        columns = 2 if width == MATRIX and not geometry.tf32 else 1
        shape = Tile(True, width // MATRIX, 16, min(width, 32), columns, stages=0, registers=255)
        # Triton pipelines a loop only if every row that it carries is new in each step.
        piped = shape._replace(rows=max(1, 2 // rows.stride), stages=3)
        can_pipe = is_plain and (width > MATRIX or not geometry.is_strided)
        # On AMD, loads wait in registers. A Radeon would spill, and the others hold one wave at the greatest width.
        has_room = not facts.radeon and (facts.lanes == 32 or width < MAX_WIDTH)
        options = [piped if can_pipe and has_room else shape]
    return [tile for tile in options if _fits(geometry, which, tile)]


def sweep(geometry: Geometry, which: Pass) -> Tile:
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


def _narrow(geometry: Geometry, walks: bool) -> Tile:
    """Four blocks side by side are a cache line."""
    blocks = min(4, next_power_of_two(ceil_div(geometry.groups, geometry.block_groups)))
    return Tile(walks, blocks, 16, MATRIX, blocks=blocks)


def _doubles_operands(geometry: Geometry, width: int) -> bool:
    """Whether that width is too much for a Radeon, whose matrix units keep two copies of each operand."""
    return width > MATRIX and device.facts(geometry.device).radeon


def _fits(geometry: Geometry, which: Pass, tile: Tile) -> bool:
    scheme, facts = Work(geometry, which, tile).scheme, device.facts(geometry.device)
    columns, source, target, stages = scheme.columns, scheme.source, scheme.target, max(scheme.stages, 1)
    sources, targets, held = (scheme.rows.sources, scheme.rows.targets, scheme.rows.held) if tile.walks else (1, 1, 1)
    staged = stages * sources * source.accesses * tile.lanes * source.tile
    if which == "weight_grad":
        staged += stages * targets * columns.targets * tile.lanes * target.tile
    else:
        staged += (scheme.taps if tile.walks else stages * columns.taps) * source.tile * target.tile
    totals = tile.blocks * held * columns.targets * tile.lanes * target.tile // (tile.warps * facts.lanes)
    return tile.blocks * staged * geometry.dtype.itemsize <= facts.shared and totals <= MAX_TOTALS
