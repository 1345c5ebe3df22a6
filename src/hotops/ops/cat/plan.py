"""Which calls the kernels serve, and where each input goes in the output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import require, require_kernels, require_plain, wanted_gradients
from hotops.runtime import device, layouts
from hotops.runtime.layouts import Shape, ceil_div
from hotops.runtime.memory import Buffer
from hotops.runtime.modes import is_lazy
from hotops.tuner.operator import NoKernel, NoWork

_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_WIDENINGS = {
    (torch.float16, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float64),
    *((narrow, wide) for narrow in _INTEGERS for wide in _INTEGERS if narrow.itemsize < wide.itemsize),
}
"""The conversions that the kernels make. They are exact, so they cannot differ from PyTorch's."""


class Piece(NamedTuple):
    """An input that is not empty. `stack`'s have their new axis."""

    position: int
    start: int
    """Along the joined axis of the output."""
    shape: Shape
    strides: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Problem:
    pieces: tuple[Piece, ...]
    lengths: tuple[int | None, ...]
    """Each input's along the joined axis. None for the shape (0,), which joins anything."""
    dtypes: tuple[torch.dtype, ...]
    dim: int
    stacks: bool
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    has_out: bool
    differentiable: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def problem_of(tensors: Any, dim: Any, out: Any, stacks: bool) -> Problem:
    """Raises `NoKernel` for a call that is not for the kernels, the invalid ones included."""
    require(isinstance(tensors, tuple | list) and tensors and type(dim) is int, "the arguments are unusual")
    everything = [*tensors, *([] if out is None else [out])]
    for each in everything:
        if isinstance(each, Tensor) and is_lazy(each):
            raise NoWork("a tensor's memory does not hold its values")
        require_plain(each)
        require(not each.is_quantized, "a tensor is quantized")
        require(each.device == tensors[0].device, "the tensors are on different devices")
    if not any(each.numel() for each in tensors):
        raise NoWork("the inputs are empty")
    require_kernels(tensors[0].device)
    require(tensors[0].is_cpu or not device.interpreting(), "the interpreter cannot read a GPU's addresses")
    differentiable = any(wanted_gradients(*everything))

    joined = {i: each for i, each in enumerate(tensors) if stacks or each.shape != (0,)}
    rank = next(iter(joined.values())).dim() + stacks
    require(-rank <= dim < rank, "dim is out of range")
    dim %= rank
    views = {i: (each.shape, each.stride()) for i, each in joined.items()}
    if stacks:
        views = {i: (_inserted(shape, dim, 1), _inserted(strides, dim, 0)) for i, (shape, strides) in views.items()}
    others = {(len(shape), *shape[:dim], *shape[dim + 1 :]) for shape, _ in views.values()}
    require(len(others) == 1 and (not stacks or len({each.shape for each in tensors}) == 1), "the shapes differ")

    lengths = [views[i][0][dim] if i in views else None for i in range(len(tensors))]
    *starts, total = accumulate((length or 0 for length in lengths), initial=0)
    shape = _inserted(others.pop()[1:], dim, total)
    strides, dtype = _strides(tensors, shape, dim, stacks), _promoted(tensors)
    if out is not None:
        require(not differentiable, "out= takes no gradient")
        require(torch.can_cast(dtype, out.dtype), "the inputs cannot be cast to out's dtype")
        require(not out.is_inference() or torch.is_inference_mode_enabled(), "out is an inference tensor")
        if out.numel():
            if out.shape != shape or not layouts.is_free_of_overlap(out):
                raise NoWork("out has another shape, or its elements may overlap")
            strides = out.stride()
        elif out.requires_grad:
            raise NoWork("only PyTorch can resize an out that requires gradients")
        elif stacks and dim < rank - 1:
            strides = layouts.contiguous_strides(shape)
        dtype = out.dtype
    pieces = tuple(
        Piece(i, starts[i], tuple(shape), strides, tensors[i].dtype)
        for i, (shape, strides) in views.items()
        if shape[dim]
    )
    return Problem(
        pieces=pieces,
        lengths=tuple(lengths),
        dtypes=tuple(each.dtype for each in tensors),
        dim=dim,
        stacks=stacks,
        shape=shape,
        strides=strides,
        dtype=dtype,
        device=tensors[0].device,
        has_out=out is not None,
        differentiable=differentiable,
    )


def _promoted(tensors: Sequence[Tensor]) -> torch.dtype:
    try:
        return reduce(torch.promote_types, (each.dtype for each in tensors))
    except RuntimeError as error:
        raise NoKernel("the dtypes have no common one") from error


def _strides(tensors: Sequence[Tensor], shape: Shape, dim: int, stacks: bool) -> Shape:
    """PyTorch's: channels-last if every input suggests it. `stack` is a view of `cat`, except along a new last axis."""
    if stacks and dim < len(shape) - 1:
        flat = (*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :])
        return torch.empty_strided(flat, _strides(tensors, flat, dim, False), device="meta").view(shape).stride()
    suggested = (
        layouts.suggests_channels_last(each.unsqueeze(-1) if stacks else each) for each in map(Tensor.detach, tensors)
    )
    return layouts.channels_last_strides(shape) if all(suggested) else layouts.contiguous_strides(shape)


def _inserted(values: Sequence[int], position: int, value: int) -> Shape:
    return *values[:position], value, *values[position:]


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
    """How the kernels read each input: as a block of the output's columns or, with None for its block, by strides."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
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

    @property
    def layout(self) -> str:
        if None in self.blocks:
            return "strided"
        if any(block and block.pitch not in (0, block.width) for block in self.blocks):
            return "sliced"
        is_contiguous = self.problem.strides == layouts.contiguous_strides(self.problem.shape)
        return "contiguous" if is_contiguous else "channels-last"

    @property
    def alignment(self) -> int:
        """The bytes to which every input's rows are aligned, if its first row is."""
        lengths = (length for block in self.blocks if block for length in (block.width, block.pitch))
        return math.gcd(math.gcd(*lengths) * self.problem.dtype.itemsize, 16)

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
