"""Divides a problem's inputs among launches."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch

from hotops.ops.cat.problem import Piece, Problem
from hotops.runtime.buffers import Buffer
from hotops.runtime.layouts import Shape, ceil_div

if TYPE_CHECKING:
    from hotops.ops.cat.launches import Join, Strided

INPUTS_A_LAUNCH = 32
"""Every thread compares its columns with each."""
STRIDED_TILE = 1024

_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_WIDENINGS = {
    (torch.float16, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float64),
    *((narrow, wide) for narrow in _INTEGERS for wide in _INTEGERS if narrow.itemsize < wide.itemsize),
}
"""The conversions that the kernels make. They are exact, so they cannot differ from PyTorch's."""


class Matrix(NamedTuple):
    """A tensor whose rows are dense and evenly spaced, in elements."""

    rows: int
    width: int
    pitch: int


class Block(NamedTuple):
    """An input that is some of the columns of the output's matrix."""

    position: int
    start: int
    width: int
    pitch: int


class Plan:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.new_output = Buffer(problem.shape, problem.strides, problem.dtype, problem.device)
        # Outermost first. Where strides tie, an axis has size 1 and its place does not matter.
        self._order = sorted(range(len(problem.shape)), key=lambda axis: -problem.strides[axis])
        self.matrix = self._matrix(problem.shape, problem.strides)
        self.pieces = [self._as_read(piece) for piece in problem.pieces]
        self.conversions = [
            (piece.position, Buffer(piece.shape, piece.strides, piece.dtype, problem.device))
            for piece, given in zip(self.pieces, problem.pieces, strict=True)
            if piece is not given
        ]
        """The inputs that PyTorch converts, into the output's layout, before the kernels read them."""
        self.blocks = [self._block(piece) for piece in self.pieces]

    @cached_property
    def steps(self) -> "list[Join | Strided]":
        """Built when first needed, as that imports Triton."""
        return list(self._steps())

    def _steps(self) -> "Iterator[Join | Strided]":
        from hotops.ops.cat.launches import Join, Strided

        pairs = zip(self.pieces, self.blocks, strict=True)
        for dtype, group in groupby(pairs, lambda pair: pair[1] and pair[0].dtype):
            pieces, blocks = zip(*group, strict=True)
            if dtype is None or self.matrix is None:
                yield from (Strided(self.problem, piece) for piece in pieces)
            else:
                for first in range(0, len(blocks), INPUTS_A_LAUNCH):
                    yield Join(self.problem, self.matrix, blocks[first : first + INPUTS_A_LAUNCH], dtype)

    def _as_read(self, piece: Piece) -> Piece:
        if piece.dtype == self.problem.dtype or (piece.dtype, self.problem.dtype) in _WIDENINGS:
            return piece
        strides, step = [0] * len(piece.shape), 1
        for axis in reversed(self._order):
            strides[axis], step = step, step * piece.shape[axis]
        return piece._replace(strides=tuple(strides), dtype=self.problem.dtype)

    def _block(self, piece: Piece) -> Block | None:
        own = self._matrix(piece.shape, piece.strides)
        if own is None or self.matrix is None:
            return None
        return Block(piece.position, piece.start * own.width // piece.shape[self.problem.dim], own.width, own.pitch)

    def _matrix(self, shape: Shape, strides: Shape) -> Matrix | None:
        split = self._order.index(self.problem.dim)
        outer, inner = (
            [(shape[axis], strides[axis]) for axis in part] for part in (self._order[:split], self._order[split:])
        )
        rows, width = (math.prod(size for size, _ in part) for part in (outer, inner))
        pitch = _even_step(outer, default=0)
        return Matrix(rows, width, pitch) if pitch is not None and _even_step(inner, default=1) == 1 else None


def strided_axes(problem: Problem, piece: Piece) -> list[tuple[int, int, int]]:
    """Sizes, with the input's and the output's steps in words: the output's densest axis, then the input's."""
    words = ceil_div(piece.dtype.itemsize, 8)
    steps = zip(piece.shape, piece.strides, problem.strides, strict=True)
    given = [(words, 1, 1), *((size, stride * words, out_stride * words) for size, stride, out_stride in steps)]
    axes: list[tuple[int, int, int]] = []
    for size, stride, out_stride in sorted((axis for axis in given if axis[0] > 1), key=lambda axis: axis[2]):
        if axes and (stride, out_stride) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = axes[-1][0] * size, *axes[-1][1:]
        else:
            axes.append((size, stride, out_stride))
    axes += [(1, 0, 0)] * (2 - len(axes))
    densest = min(range(len(axes)), key=lambda i: axes[i][1] or math.inf)
    axes.insert(1, axes.pop(densest or 1))
    return axes


def _even_step(axes: Sequence[tuple[int, int]], default: int) -> int | None:
    """The step between elements along these sizes and strides, outermost first, if it is always the same."""
    axes = [(size, stride) for size, stride in axes if size > 1]
    even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
    return None if not even else axes[-1][1] if axes else default
