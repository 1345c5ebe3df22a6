"""The three ways in which the kernels see a tensor as a matrix.

    view     a row is                  a column is               for
    pixels   a pixel                   a channel                 channels-last tensors
    planes   a pixel                   a channel, in runs        contiguous tensors: a run is one image's plane
    folded   a few pixels, or images   a place within the row    either, where a pixel or a plane is not aligned

A folded matrix is the memory as it lies, cut into aligned rows. Column `i` belongs to channel `i // run % channels`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.ops.norm.problem import Problem
from hotops.runtime.layouts import ceil_div, vector_width

FOLDED_LINE = 64
"""Short folded rows are whole cache lines, and so whole tiles."""
MIN_FOLDED_ROWS = 32
"""Each column has partial results, which must stay small beside it."""
MAX_FOLDED_WIDTH = 2**24


class Matrix(NamedTuple):
    view: str
    rows: int
    width: int
    channels: int
    run: int
    """How many neighbours in memory belong to one channel."""
    vector: int
    """How many one aligned access may take."""

    @property
    def pitch(self) -> int:
        return self.width * self.run if self.view == "planes" else self.width

    @property
    def bit_bytes(self) -> int:
        lines, length = (self.width, self.rows) if self.view == "planes" else (self.rows, self.width)
        return lines * ceil_div(length, 8)

    def unpacked(self, bits: Tensor, problem: Problem) -> Tensor:
        """The flags that forward noted, in the input's shape."""
        flags = (bits[:, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1).bool()
        batch, channels, *sizes = problem.shape
        if self.view == "planes":
            return flags.view(channels, -1)[:, : self.rows].reshape(channels, batch, *sizes).transpose(0, 1)
        return flags.view(self.rows, -1)[:, : self.width].contiguous().as_strided(problem.shape, problem.strides)


def natural(problem: Problem) -> Matrix:
    values, channels = problem.values, problem.channels
    if problem.is_in_planes:
        run = values if channels == 1 else values // problem.shape[0]
        return Matrix("planes", values, channels, channels, run, vector_width(run))
    return Matrix("pixels", values, channels, channels, 1, vector_width(math.gcd(channels, *problem.widths)))


def pooled(problem: Problem) -> Matrix:
    """With a row for each window."""
    return natural(problem)._replace(rows=math.prod(problem.out_shape) // problem.channels)


def cells(problem: Problem) -> Matrix:
    """With a row for each stride down and across."""
    assert problem.pooling is not None
    sides = map(ceil_div, problem.shape[2:], problem.pooling.strides)
    return natural(problem)._replace(rows=problem.shape[0] * math.prod(sides))


def folded(problem: Problem) -> Matrix | None:
    """None where that cannot be done, or would align nothing."""
    plain = natural(problem)
    is_aligned = (plain.run if plain.view == "planes" else plain.width) % FOLDED_LINE == 0
    if is_aligned or problem.channels == 1 or len(problem.widths) > 1 or problem.pooling:
        return None
    rows, width = plain.rows // plain.run, plain.channels * plain.run
    line = FOLDED_LINE if width < 16 * FOLDED_LINE else 8
    fold = math.gcd(rows, line // math.gcd(width, line))
    rows, width = rows // fold, width * fold
    if width % 8 or width > MAX_FOLDED_WIDTH or rows < MIN_FOLDED_ROWS or width == plain.width:
        return None
    return Matrix("folded", rows, width, plain.channels, plain.run, 8)
