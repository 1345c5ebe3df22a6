"""From a pass to its two launches: which pair of kernels, and with what tiles. Importing this imports Triton."""

import math
from typing import Any

from hotops.ops.pool.kernels import loops, patches
from hotops.ops.pool.problem import Pass
from hotops.ops.pool.tiles import Patch, Sweep
from hotops.ops.pool.windows import Axis
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import ceil_div, vector_width

MAX_WHOLE_POWER = 6
MAX_UNROLLED_REACH = 2
"""Adaptive pooling's, unless it has more outputs than inputs."""


def forward(job: Pass, tile: Patch | Sweep) -> Launch:
    if isinstance(tile, Patch):
        return _patches(patches.patch_forward, job, tile, [axis.windows for axis in _three(job)])
    return _loops(loops.loop_forward, job, tile, job.batch * job.out_pixels, TAPS=tile.taps, UNROLL=tile.unroll)


def backward(job: Pass, tile: Patch | Sweep) -> Launch:
    depth, height, width = _three(job)
    if isinstance(tile, Patch):
        cells = [depth.size, ceil_div(height.size, height.stride), ceil_div(width.size, width.stride)]
        return _patches(patches.patch_backward, job, tile, cells)
    reaches = {f"reach_{name}": min(axis.reach, axis.windows) for name, axis in zip("dhw", _three(job), strict=True)}
    lanes = job.batch * job.pixels // tile.run
    most = max(reaches.values())
    return _loops(loops.loop_backward, job, tile, lanes, **reaches, REACH=most if most <= MAX_UNROLLED_REACH else 0)


def _patches(kernel: Any, job: Pass, tile: Patch, grid: list[int]) -> Launch:
    depth, height, width = axes = _three(job)
    images, channels = (job.batch * job.channels, 1) if job.planar else (job.batch, job.channels)
    lanes = images * grid[0] * ceil_div(grid[1], tile.down) * ceil_div(grid[2], tile.across)
    out_run = math.gcd(width.windows, tile.across, 16 // job.out_dtype.itemsize) if job.planar else 1
    window = {
        f"{letter}_{suffix}": value
        for suffix, axis in zip("dhw", axes, strict=True)
        for letter, value in zip("ksp", (axis.kernel, axis.stride, axis.padding), strict=True)
    }
    return _launch(
        kernel, job, tile, lanes, channels, **window,
        depth=depth.size, height=height.size, runs=width.size // tile.run,
        out_depth=depth.windows, out_height=height.windows, out_runs=width.windows // out_run,
        RANK=max(2, len(job.axes)), DOWN=tile.down, ACROSS=tile.across, OUT_RUN=out_run,
    )  # fmt: skip


def _loops(kernel: Any, job: Pass, tile: Sweep, lanes: int, **fixed: Any) -> Launch:
    in_runs = *job.axes[:-1], job.axes[-1].scaled(1, tile.run)
    depth, height, width = (None, None, *(hidden(axis[:6]) for axis in in_runs))[-3:]
    return _launch(
        kernel, job, tile, lanes, job.channels, **fixed, depth=depth, height=height, width=width,
        ADAPTIVE=sum(axis.adaptive << bit for bit, axis in enumerate(reversed(job.axes))),
        DILATED=any(axis.dilation > 1 for axis in job.axes),
    )  # fmt: skip


def _launch(kernel: Any, job: Pass, tile: Patch | Sweep, lanes: int, channels: int, **fixed: Any) -> Launch:
    vector = math.gcd(channels, tile.columns) if job.planar else vector_width(channels)
    is_whole = job.fold == "lp" and job.power in range(1, MAX_WHOLE_POWER + 1)
    return Launch(
        kernel, job.device, (ceil_div(lanes, tile.pixels) * ceil_div(channels, tile.columns),), warps=tile.warps,
        lanes=lanes, vectors=channels // vector, divisor=job.divisor, power=job.power,
        FOLD=job.fold, WHOLE=int(job.power) if is_whole else 0,
        COUNTED=job.counted, COUNT_PADDING=int(job.count_padding),
        PLANAR=job.planar, OUT_PLANAR=job.out_planar,
        RUN=tile.run, VECTOR=vector, PIXELS=tile.pixels, COLUMNS=tile.columns, **fixed,
    )  # fmt: skip


def _three(job: Pass) -> tuple[Axis, ...]:
    return (Axis.untouched(1), Axis.untouched(1), *job.axes)[-3:]
