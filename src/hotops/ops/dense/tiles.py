"""The tiles that a pass is offered, and what each would take. The figures come from searches on an H200."""

import math

from hotops.ops.core.convolution import HOPPER_SHARED, is_like_hopper
from hotops.ops.dense.config import Tile, Work, three_axes
from hotops.ops.dense.plan import Geometry, Problem, Span
from hotops.runtime import device
from hotops.runtime.layouts import next_power_of_two
from hotops.tuner.host_cost import BYTES_A_MICROSECOND

MAX_UNROLLED = 11
"""Taps down the rows."""
MAX_SUMS = 128
"""A thread's registers for them. Half as many where the operands take registers too."""

SMALL = Tile(64, 0, 0, 64, 32, 4, 4)
SPLIT = Tile(16, 0, 0, 256, 16, 4, 4, splits=4)
"""For so few pixels that the others would leave processors idle."""

LAUNCH = 1.8
"""Microseconds, as are all the times here."""
COST = {16: 4.2, 32: 2.0, 64: 1.6, 128: 1.6}
"""The time for one GFLOP, by a tile's output channels."""


def convolving(problem: Problem) -> dict[str, Tile]:
    """By candidate name, the default first."""
    geometry, rows = problem.geometry, three_axes(problem.geometry, unrolls=True)[1]
    has_patches = 1 < rows.taps <= MAX_UNROLLED
    found = {"triton": _patches(problem) if has_patches else _plain(problem)}
    if found["triton"].rows > 1:
        found["triton-short"] = found["triton"]._replace(rows=found["triton"].rows // 2)
    is_usual = (
        len(geometry.spans) < 3 and not (geometry.transposed and geometry.is_strided) and geometry.inputs % 8 == 0
    )
    if is_usual and _is_as_timed(geometry) and Work(problem, SMALL).programs <= 8 * _processors(geometry):
        depth = geometry.taps * geometry.inputs
        small = {"triton-small": SMALL} if depth >= SMALL.terms else {}
        found |= small | ({"triton-split": SPLIT} if depth >= SPLIT.terms else {})
    best = min((name for name in found if name != "triton-short"), key=lambda name: estimate(problem, found[name]))
    return found if device.interpreting() else {best: found[best]} | found


def default_tile(problem: Problem) -> Tile:
    return next(iter(convolving(problem).values()))


def correlating(problem: Problem) -> Tile:
    """Taps shift the tensor with fewer channels, as they read it again, unless that would leave a tile half empty."""
    geometry = problem.geometry
    slices, rows, columns = three_axes(geometry, unrolls=True)
    narrow, wide = sorted((geometry.inputs, geometry.outputs))
    may_choose = not geometry.is_strided and geometry.taps > 1
    shifts_wide = 16 < narrow <= 32 and wide % 64 == 0
    shifts_gradient = may_choose and narrow != wide and (geometry.outputs == narrow) != shifts_wide
    shifted, other = (geometry.inputs, geometry.outputs)[:: -1 if shifts_gradient else 1]
    outputs, terms = _covering(other, 64), _covering(slices.taps * columns.taps * shifted, 128)
    if not 1 < rows.taps <= MAX_UNROLLED:
        tile = Tile(64, 0, 0, _covering(geometry.taps * shifted, 64), outputs, 4, 4)
    elif shifted > 32:
        tile = Tile(16 if outputs > 32 else 32, 4, 0, 64, outputs, 4, 3)
    elif wide == narrow == 32 and rows.taps == columns.taps == 3 and may_choose and _is_as_timed(geometry):
        return Tile(16, 2, 2, 32, 32, 2, 3)  # three taps would fill only 96 of 128 terms
    else:
        tile = Tile(32, 4, 0, terms, outputs, max(terms, outputs) // 16, 3)
    tile = tile._replace(rows=min(tile.rows, 4 if rows.stride == 1 else 2), shifts_gradient=shifts_gradient)
    return _fitted(problem, tile, correlates=True)


def estimate(problem: Problem, tile: Tile) -> float:
    """The forward pass's time. With few programs that is the latency of each one's loop."""
    geometry, work = problem.geometry, Work(problem, tile)
    waves = max(work.programs / _processors(geometry), 1)
    if tile is SPLIT:
        return LAUNCH + waves * (0.55 + 0.28 * work.steps)
    if tile is SMALL:
        return LAUNCH + max(waves / 1.5, 1) * (0.4 + 0.27 * work.steps)
    config = work.config
    products = (
        work.tiles * config.cells * tile.lanes * work.blocks * tile.outputs * work.steps * tile.terms * config.taps
    )
    moved = traffic(geometry.source_shape, *[geometry.target_shape] * (1 + problem.epilogue.has_residual))
    busy = 2e-9 * products * COST[tile.outputs] + (0.85 if config.cells > 1 else 1.2) * moved
    return LAUNCH + max(busy, 0.6 + 0.6 * work.steps)


def traffic(*shapes: tuple[int, ...]) -> float:
    """The least time in which such tensors of 16 bits are read or written."""
    return 2 * sum(map(math.prod, shapes)) / BYTES_A_MICROSECOND


def _patches(problem: Problem) -> Tile:
    """The tallest that leave each processor enough programs."""
    geometry, processors = problem.geometry, _processors(problem.geometry)
    rows = three_axes(geometry, unrolls=True)[1]
    tile = Tile(
        64, 4 if rows.stride == 1 else 2, 0, _covering(geometry.inputs, 32), _covering(geometry.outputs, 64), 4, 3
    )
    work = Work(problem, tile)
    is_tall = tile.rows == 4 and rows.taps <= 3 and (rows.targets % 8 == 0 or rows.targets >= 64)
    if work.steps == 1:
        tile = tile._replace(stages=2)
    elif is_tall and tile.outputs <= tile.terms and work.programs >= 8 * processors:
        tile = tile._replace(rows=8)
    elif work.programs < processors / 2:
        tile = tile._replace(rows=2)
    elif tile.outputs == tile.terms == 32 and rows.taps == 3 and processors < work.programs <= 2 * processors:
        # This leaves no room for a third program, which would give some processors three and others one.
        tile = tile._replace(stages=4)
    return _fitted(problem, tile)


def _plain(problem: Problem) -> Tile:
    """In a shallow sum the epilogue counts, and several small programs overlap theirs."""
    geometry = problem.geometry
    depth, rows = geometry.taps * geometry.inputs, int(three_axes(geometry, unrolls=False)[1] != Span())
    tile = Tile(128, rows, 0, _covering(depth, 64 if depth > 96 else 32), _covering(geometry.outputs, 64), 4, 3)
    if depth > 256 and geometry.outputs > 64:
        tile = tile._replace(outputs=128, warps=8, registers=128)
    if Work(problem, tile).programs < 2 * _processors(geometry):
        tile = tile._replace(lanes=64, outputs=min(tile.outputs, 64), warps=4, registers=0)
    return _fitted(problem, tile)


def _processors(geometry: Geometry) -> int:
    return device.facts(geometry.device).processors


def _is_as_timed(geometry: Geometry) -> bool:
    """Whether it is 16 bits on Hopper, as when the tiles were timed. The interpreter stands in for that GPU."""
    return (is_like_hopper(geometry.device) or device.interpreting()) and geometry.dtype.itemsize == 2


def _covering(size: int, most: int) -> int:
    return min(max(next_power_of_two(size), 16), most)


def _fitted(problem: Problem, tile: Tile, correlates: bool = False) -> Tile:
    """Shrinks it until its sums fit the registers, and its stages the shared memory."""
    geometry, facts = problem.geometry, device.facts(problem.geometry.device)
    is_as_timed, itemsize = _is_as_timed(geometry), geometry.dtype.itemsize
    if not is_as_timed:
        tile = tile._replace(lanes=min(tile.lanes, 64), rows=min(tile.rows, 2), warps=4, registers=0)
        tile = tile._replace(terms=min(tile.terms, 64), outputs=min(tile.outputs, 64))
    if facts.lanes == 64 and tile.lanes * tile.terms < 8 * 4 * 64:  # or a thread would load fewer than 8 channels
        tile = tile._replace(lanes=32) if tile.lanes < 32 else tile._replace(warps=2)
    if facts.doubles_operands and geometry.is_strided:
        tile = tile._replace(rows=min(tile.rows, 1))
    if itemsize == 4 and not problem.tf32:  # each multiply-add is an instruction to compile
        tile = tile._replace(rows=min(tile.rows, 1), terms=16, outputs=min(tile.outputs, 32))
    if Work(problem, tile).config.source_vector * itemsize < 4:  # too narrow for asynchronous copies
        tile = tile._replace(stages=1 + correlates)
    most = MAX_SUMS // (2 - is_as_timed) * tile.warps * facts.lanes
    shared = HOPPER_SHARED // (1 if correlates else 2) if is_as_timed else facts.shared
    while True:
        config = Work(problem, tile).config
        if correlates:
            sums, others = config.taps * tile.terms, config.cells * tile.lanes
        else:
            sums, others = config.phases * config.cells * tile.lanes, config.taps * tile.terms
        is_stacked = is_as_timed and config.cells > 1 and not correlates  # a stage of its sources is in registers
        sources = config.reads * tile.lanes * tile.terms * max(config.stages - is_stacked, 1)
        if sums * tile.outputs > most:
            sides = ["outputs", "terms"] if correlates else ["rows", "outputs"]
        elif (sources + others * tile.outputs * config.stages) * itemsize > shared:
            sides = ["lanes", "rows", "terms", "stages"] if correlates else ["terms", "outputs", "rows", "stages"]
        else:
            sides = []
        least = {"rows": 1, "stages": 1}
        if not (side := next((each for each in sides if getattr(tile, each) > least.get(each, 16)), None)):
            return tile
        tile = tile._replace(**{side: getattr(tile, side) // 2})
