"""The kernel candidate for `cat` and `stack`, and its launches, each of which fills part of the output."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from hotops.ops.cat.plan import Block, Matrix, Piece, Plan, Problem, strided_axes
from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import ceil_div, next_power_of_two
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer
from hotops.tuner.signature import dtype_name

INPUTS_A_LAUNCH = 32
"""Every thread compares its columns with each."""
STRIDED_TILE = 1024
WARPS = 4
WIDEST = 16
"""Bytes in one access."""
BYTES_A_THREAD = 64
TILE_WIDTHS = 64, 16
"""Counted in accesses. There are few, as each is a compilation."""
MAX_WASTE = 1.25


class Join(Implementation):
    def __init__(self, plan: Plan) -> None:
        self._plan, problem = plan, plan.problem
        self.differentiable = problem.differentiable
        self._new_output = Buffer(problem.shape, problem.strides, problem.dtype, problem.device)

    def __call__(self, tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Tensor:
        if out is None:
            return self.apply(*tensors) if self.differentiable else self._fill(tensors, self._new_output())

        problem, memory = self._plan.problem, out.untyped_storage()
        if any(each.untyped_storage() is memory for each in tensors):  # PyTorch judges which overlaps are errors
            return (torch.stack if problem.stacks else torch.cat)(list(tensors), dim, out=out)
        if out.shape != problem.shape:
            out.resize_(problem.shape).as_strided_(problem.shape, problem.strides)
        torch.autograd.graph.increment_version(out)
        return self._fill(tensors, out)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensors]:
        return self._fill(tensors, self._new_output()), ()

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        problem = self._plan.problem
        parts = grad.unbind(problem.dim) if problem.stacks else grad.split_with_sizes(self._lengths, problem.dim)
        return self._as_inputs(parts)

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        """A view at a time: autograd forbids changing in place the views that one call returns together."""
        problem, starts = self._plan.problem, accumulate(self._lengths, initial=0)
        parts = list(map(partial(grad.narrow, problem.dim), starts, self._lengths))
        return self._as_inputs([part.squeeze(problem.dim) for part in parts] if problem.stacks else parts)

    def _as_inputs(self, grads: Sequence[Tensor]) -> Tensors:
        """A real input gets the real part, and one of the shape (0,) gets that shape."""
        problem = self._plan.problem
        if problem.dtype.is_complex:
            grads = [grad if dtype.is_complex else grad.real for grad, dtype in zip(grads, problem.dtypes, strict=True)]
        if None in problem.lengths:
            grads = [grad.reshape(0) if n is None else grad for grad, n in zip(grads, problem.lengths, strict=True)]
        return grads

    def _fill(self, tensors: Sequence[Tensor], out: Tensor) -> Tensor:
        if self._plan.conversions:
            tensors = list(tensors)
            for position, new in self._plan.conversions:
                converted = new()
                tensors[position] = converted.copy_(tensors[position].reshape(converted.shape))
        for launch in self._launches:
            launch(tensors, out)
        return out

    @cached_property
    def _lengths(self) -> list[int]:
        return [length or 0 for length in self._plan.problem.lengths]

    @cached_property
    def _launches(self) -> "list[_JoinLaunch | _StridedLaunch]":
        return list(_launches(self._plan))


def _launches(plan: Plan) -> "Iterator[_JoinLaunch | _StridedLaunch]":
    pairs = zip(plan.pieces, plan.blocks, strict=True)
    for dtype, group in groupby(pairs, lambda pair: pair[1] and pair[0].dtype):
        pieces, blocks = zip(*group, strict=True)
        if dtype is None or plan.matrix is None:
            yield from (_StridedLaunch(plan.problem, piece) for piece in pieces)
        else:
            for first in range(0, len(blocks), INPUTS_A_LAUNCH):
                yield _JoinLaunch(plan.problem, plan.matrix, blocks[first : first + INPUTS_A_LAUNCH], dtype)


class _JoinLaunch:
    """Neighbouring inputs of one dtype, in one launch."""

    def __init__(self, problem: Problem, matrix: Matrix, blocks: Sequence[Block], dtype: torch.dtype) -> None:
        self._problem, self._matrix, self._dtype = problem, matrix, dtype
        self._first, self._width = blocks[0].start, sum(block.width for block in blocks)
        # The last input fills the spare slots, so that few counts of them are ever compiled.
        slots = max(2, next_power_of_two(len(blocks)))
        self._blocks = [*blocks, *[blocks[-1]] * (slots - len(blocks))]
        self._spare = slots - len(blocks)
        biases = hidden((self._first - block.start) * dtype.itemsize for block in blocks)
        self._slots = [(block.position, bias) for block, bias in zip(blocks, biases, strict=True)]
        (self._out_bias,) = hidden([self._first * problem.dtype.itemsize])
        self._launches: dict[int, Launch] = {}

    def __call__(self, tensors: Sequence[Tensor], out: Tensor) -> None:
        all_bits = out.data_ptr()
        origins = [2 * all_bits + self._out_bias]  # encoded as `hidden` would, without its call
        for position, bias in self._slots:
            address = tensors[position].data_ptr()
            all_bits |= address
            origins.append(2 * address + bias)
        misalignment = all_bits % WIDEST
        if (launch := self._launches.get(misalignment)) is None:
            launch = self._launches[misalignment] = self._launch(math.gcd(misalignment, WIDEST))
        launch((), tuple(origins + origins[-1:] * self._spare))

    def _launch(self, alignment: int) -> Launch:
        from hotops.ops.cat.kernels import join_columns

        problem, (rows, _, out_pitch), size = self._problem, self._matrix, self._dtype.itemsize
        bounds = math.gcd(self._first, self._width, out_pitch)
        common = math.gcd(bounds, *(each for block in self._blocks for each in (block.start, block.pitch)))
        access = math.gcd(common * size, alignment)
        source, target = _word_types(self._dtype, problem.dtype, access)
        word, out_word = source.primitive_bitwidth // 8, target.primitive_bitwidth // 8

        def words(elements: int) -> int:
            return elements * size // word

        out_vector = math.gcd(words(bounds), max(1, alignment // out_word))
        vector = min(access // word, out_vector)
        threads = WARPS * device.facts(problem.device).lanes
        # With few inputs to search and full vectors, there is little index arithmetic to amortise over a larger tile.
        is_light = len(self._blocks) <= 8 and vector * word == WIDEST
        tile = threads * min(BYTES_A_THREAD // (1 + is_light) // out_word, 32)
        width = words(self._width)
        columns = _tile_width(rows, width, out_vector, tile)
        across = ceil_div(width, columns)
        pitches = [words(block.pitch) for block in self._blocks]
        return Launch(
            join_columns, problem.device, (ceil_div(rows, tile // columns) * across,), warps=WARPS,
            starts=hidden(words(block.start - self._first) for block in self._blocks), pitches=hidden(pitches),
            matrix=hidden((rows, width // out_vector, words(out_pitch) // out_vector)), across=across,
            SOURCE=source, TARGET=target, INDEX=_integer(4 if max(width + tile, *pitches) < 2**31 else 8),
            VECTOR=vector, OUT_VECTOR=out_vector, ROWS=tile // columns, COLUMNS=columns,
        )  # fmt: skip


def _tile_width(rows: int, width: int, vector: int, tile: int) -> int:
    """The whole of a narrow row, or else the widest that leaves few lanes idle."""
    if width <= TILE_WIDTHS[0] * vector:
        return next_power_of_two(width)

    def waste(columns: int) -> float:
        return ceil_div(width, columns) * ceil_div(rows, tile // columns) * tile / (rows * width)

    choices = [tile, *(accesses * vector for accesses in TILE_WIDTHS if accesses * vector < tile)]
    least = min(map(waste, choices))
    return next(columns for columns in choices if waste(columns) <= MAX_WASTE * least)


class _StridedLaunch:
    """One input that is no block of columns."""

    def __init__(self, problem: Problem, piece: Piece) -> None:
        self._problem, self._piece = problem, piece
        self._first = piece.start * problem.strides[problem.dim] * problem.dtype.itemsize
        self._launches: dict[int, Launch] = {}

    def __call__(self, tensors: Sequence[Tensor], out: Tensor) -> None:
        source, target = tensors[self._piece.position].data_ptr(), out.data_ptr() + self._first
        alignment = math.gcd(source, target, 8)
        if (launch := self._launches.get(alignment)) is None:
            launch = self._launches[alignment] = self._launch(alignment)
        launch((), hidden((source, target)))

    def _launch(self, alignment: int) -> Launch:
        from hotops.ops.cat.kernels import copy_strided

        problem, dtype = self._problem, self._piece.dtype
        (length, *innermost), *others = axes = strided_axes(problem, self._piece)
        word = min(dtype.itemsize, 8)
        if dtype == problem.dtype and innermost == [1, 1]:  # as in a crop of channels-last images
            packed = math.gcd(length, alignment // word, *(step for _, *steps in others for step in steps))
            axes = [(length // packed, 1, 1), *((size, a // packed, b // packed) for size, a, b in others)]
            word *= packed
        source, target = _word_types(dtype, problem.dtype, word)

        sizes, own, outs = zip(*axes, strict=True)
        columns = next((each for each in (4, 16, 32) if sizes[0] <= each), 32 if sizes[1] > 4 else 256)
        rows = STRIDED_TILE // columns
        programs = ceil_div(sizes[0], columns) * ceil_div(sizes[1], rows) * math.prod(sizes[2:])
        return Launch(
            copy_strided, problem.device, (programs,), warps=WARPS,
            sizes=hidden(sizes), steps=hidden(own), out_steps=hidden(outs),
            SOURCE=source, TARGET=target, ADJACENT=own.index(1) if 1 in own[:2] else -1, OUT_ADJACENT=outs[0] == 1,
            ROWS=rows, COLUMNS=columns,
        )  # fmt: skip


def _word_types(source: torch.dtype, target: torch.dtype, alignment: int) -> tuple[Any, ...]:
    if source == target:
        return (_integer(min(alignment, 8)),) * 2
    return tuple(_triton_type("uint8" if each is torch.bool else dtype_name(each)) for each in (source, target))


def _integer(size: int) -> Any:
    return _triton_type(f"int{8 * size}")


def _triton_type(name: str) -> Any:
    import triton.language as tl

    return getattr(tl, name)
