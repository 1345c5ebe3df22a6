"""The kernel candidates for a problem. Each is a chain of passes, and most have one."""

from dataclasses import replace
from functools import cached_property

import torch

from hotops.ops.pool import tiles
from hotops.ops.pool.problem import Layout, Pass, Problem
from hotops.ops.pool.windows import Axis, merged
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div, dense_strides

SEPARABLE_REACH = 9
"""Where more windows than this cover a pixel, a pass for each axis is the default."""
MIN_PIECE = 256
"""The fewest taps worth a window of their own, when a long one is split."""
BYTES_A_PROGRAM = 1 << 15
IDLE_PIECES = 6
"""A second launch pays where each window would be split into this many."""


class Stage:
    """A pass with its buffers and launches. The launches are built when first needed, as that imports Triton."""

    def __init__(self, job: Pass, unrolled: bool, input: Layout | None = None, output: Layout | None = None) -> None:
        self.job = job
        self._tile = tiles.patch if unrolled and tiles.fits_patches(job) else tiles.sweep
        flat_input, flat_output = _flat(job, job.pixels, job.planar), _flat(job, job.out_pixels, job.out_planar)
        self.new_input = Buffer(*(input or flat_input), job.dtype, job.device)
        self.new_output = Buffer(*(output or flat_output), job.out_dtype, job.device)
        self.new_notes = None if job.fold == "mean" else Buffer(*flat_output, _note_dtype(job), job.device)

    @cached_property
    def forward(self) -> Launch:
        from hotops.ops.pool import launches

        return launches.forward(self.job, self._tile(self.job, backward=False))

    @cached_property
    def backward(self) -> Launch:
        from hotops.ops.pool import launches

        return launches.backward(self.job, self._tile(self.job, backward=True))


class Plan:
    def __init__(self, problem: Problem, jobs: list[Pass], unrolled: bool = True) -> None:
        self.problem = problem
        self.stages = [
            Stage(job, unrolled, problem.input if job is jobs[0] else None, problem.output if job is jobs[-1] else None)
            for job in jobs
        ]
        wanted = problem.windows.return_indices
        self.new_indices = Buffer(*problem.output, torch.int64, problem.whole.device) if wanted else None


def plans(problem: Problem) -> dict[str, Plan]:
    """By candidate name, the default first."""
    whole = problem.whole
    found = {"triton": Plan(problem, [whole])}
    if tiles.fits_patches(whole):
        found["triton-loops"] = Plan(problem, [whole], unrolled=False)
    # Indices, ties and roots do not compose from one pass to the next.
    if whole.fold not in ("max", "mean") or problem.windows.return_indices:
        return found
    if whole.reach > 4 and len(jobs := _separated(whole)) > 1:
        separable = {"triton-separable": Plan(problem, jobs)}
        return separable | found if whole.reach > SEPARABLE_REACH else found | separable
    if jobs := _split(whole):
        split = {"triton-split": Plan(problem, jobs)}
        return split | found if leaves_the_gpu_idle(whole) else found | split
    return found


def leaves_the_gpu_idle(job: Pass) -> bool:
    """Whether the windows are so few and so long that a program for each would not draw the memory's bandwidth."""
    return _pieces(job) >= IDLE_PIECES


def _pieces(job: Pass) -> int:
    programs = job.batch * job.out_pixels * (job.channels if job.planar else ceil_div(job.channels, 64))
    wanted = min(4 * device.facts(job.device).processors, job.elements * job.dtype.itemsize // BYTES_A_PROGRAM)
    return min(wanted // programs, job.taps // MIN_PIECE)


def _separated(whole: Pass) -> list[Pass]:
    """The innermost axis goes first, so that the first of equal maxima still wins."""
    steps = []
    for i, axis in reversed(list(enumerate(whole.axes))):
        if not axis.is_untouched:
            before = (Axis.untouched(each.size) for each in whole.axes[:i])
            after = (Axis.untouched(each.windows) for each in whole.axes[i + 1 :])
            steps.append(merged([*before, axis, *after]))
    return _chained(whole, steps)


def _split(whole: Pass) -> list[Pass]:
    """Global pooling as pooling of pieces, and then of their results."""
    (axis, *others), pieces = whole.axes, _pieces(whole)
    if others or not axis.is_whole or pieces < 2:
        return []
    length = ceil_div(axis.size, pieces * 8) * 8
    first = Axis.sliding(axis.size, length, length, ceil_mode=True)
    return _chained(whole, [(first,), (Axis.adapted(first.windows, 1),)])


def _chained(whole: Pass, steps: list[tuple[Axis, ...]]) -> list[Pass]:
    """Sums pass from one to the next in float32, and only the last divides by the fixed divisor."""
    between = whole.dtype if whole.fold == "max" else torch.float32
    jobs = [
        replace(whole, axes=axes, dtype=between, out_dtype=between, out_planar=whole.planar, divisor=1.0)
        for axes in steps
    ]
    jobs[0] = replace(jobs[0], dtype=whole.dtype)
    jobs[-1] = replace(jobs[-1], out_dtype=whole.out_dtype, out_planar=whole.out_planar, divisor=whole.divisor)
    return jobs


def _flat(job: Pass, pixels: int, planar: bool) -> Layout:
    shape = job.batch, job.channels, pixels
    return Layout(shape, dense_strides(shape, planar))


def _note_dtype(job: Pass) -> torch.dtype:
    if job.fold == "lp":
        return torch.float32
    most = job.taps - 1 if job.fold == "max" else job.taps
    return next(dtype for dtype in (torch.uint8, torch.int16, torch.int32) if most <= torch.iinfo(dtype).max)
