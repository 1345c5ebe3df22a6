"""How much work a lane and a program get."""

import math
from typing import NamedTuple

from hotops.ops.pool.problem import Pass
from hotops.ops.support import MAX_PIXELS
from hotops.runtime import device
from hotops.runtime.layouts import elements_per_load, next_power_of_two

WARPS = 4
MAX_PATCH_TAPS = 27
MAX_PATCH_SIDE = 16


class Patch(NamedTuple):
    down: int
    across: int
    run: int
    pixels: int
    columns: int
    warps: int = WARPS


class Sweep(NamedTuple):
    taps: int
    run: int
    pixels: int
    columns: int
    warps: int = WARPS


def fits_patches(job: Pass) -> bool:
    """Whether the window is regular, and small enough to compile a kernel for."""
    regular = all(axis.dilation == 1 and not axis.adaptive for axis in job.axes)
    longest = max(max(axis.kernel, axis.stride) for axis in job.axes)
    largest = math.prod(max(axis.kernel, axis.stride) for axis in job.axes)
    # A window as large as the image would compile again for each size.
    follows_the_image = job.axes[-1].windows == 1
    lanes = job.batch * job.channels * max(job.pixels, job.out_pixels) // 4
    small = longest <= MAX_PATCH_SIDE and largest <= MAX_PATCH_TAPS and (not job.planar or lanes <= MAX_PIXELS)
    return job.fold != "amax" and regular and small and not follows_the_image


def patch(
    job: Pass, backward: bool, down: int = 2, across: int = 1, share: int = 0, warps: int = 4, columns: int = 64
) -> Patch:
    threads = warps * device.facts(job.device).lanes
    width = job.axes[-1]
    if len(job.axes) == 1:
        down = 1
    if job.planar:
        run = math.gcd(width.size, 16 // job.dtype.itemsize, across * width.stride)
        return Patch(down, across, run, threads, 1, warps)
    columns = min(columns, next_power_of_two(job.channels))
    share = share or elements_per_load(job.channels, job.dtype)
    return Patch(down, across, 1, threads * share // columns, columns, warps)


def longest_run(job: Pass) -> int:
    width = job.axes[-1]
    if not job.planar or width.dilation > 1 or any(axis.adaptive for axis in job.axes):
        return 1
    return math.gcd(width.size, width.kernel, width.stride, width.padding, 16 // job.dtype.itemsize)


def sweep(job: Pass, backward: bool) -> Sweep:
    run = longest_run(job)
    if job.planar:
        return Sweep(1 if backward else 8, run, 128 if backward else 16, 4)
    columns = min(64, next_power_of_two(job.channels))
    return Sweep(1 if backward else 4, 1, 1024 // columns, columns)
