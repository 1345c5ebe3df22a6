"""The candidates for one product: the vendor's libraries, the same on padded copies, and the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.gemm.plan import (
    KernelConfig,
    Layout,
    Matrix,
    Problem,
    Tile,
    kernel_obstacle,
    offered_tiles,
    scaling_of,
    transposed,
)
from hotops.runtime import blas, device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, contiguous_strides, next_power_of_two, vector_width
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer
from hotops.tuner.arguments import Candidate
from hotops.tuner.signature import ALIGNMENT

PADDED = "triton-padded"
COPY_TILE, MAX_COPY_COLUMNS = 2048, 256
COMBINE_BLOCK = 512


def reference_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if a.dim() == 3:
        return torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def libraries() -> dict[str, Candidate]:
    classic, light = ("rocblas", "hipblaslt") if torch.version.hip else ("cublas", "cublaslt")
    return {
        f"torch-{classic}": partial(blas.through, blas.CLASSIC, _without_epilogue),
        f"torch-{light}": partial(blas.through, blas.LIGHT, reference_product),
    }


def _without_epilogue(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch gives a bias that is a vector to the light library, whichever is preferred."""
    return reference_product(a, b, bias if bias is None else bias.expand(a.shape[-2], -1))


def reference_scaled_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, fast: bool
) -> Tensor:
    if a.is_cpu and scaling_of(a, b, scale_a, scale_b) == "row-wise":  # which PyTorch 2.11 lacks there
        return dequantized_product(a, b, scale_a, scale_b, bias).to(out_dtype)
    return blas.scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast)


def dequantized_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, *_: object
) -> Tensor:
    """In the scales' dtype."""
    z = (a.to(scale_a.dtype) * scale_a.reshape(-1, 1)) @ (b.to(scale_b.dtype) * scale_b.reshape(1, -1))
    return z if bias is None else z + bias


@dataclass(frozen=True)
class Resize:
    """Makes dense copies of a matrix, cut short or padded. A copy passes unchanged, so products can share one."""

    source: Matrix
    shape: Shape
    strides: Shape
    device: torch.device

    @classmethod
    def of(cls, matrix: Matrix, shape: Shape, device: torch.device) -> "Resize":
        rows, columns = shape[-2:]
        strides = rows * columns, *((1, rows) if matrix.order == "columns" else (columns, 1))
        return cls(matrix, shape, strides[-len(shape) :], device)

    def transposed(self) -> "Resize":
        return Resize(self.source.transposed(), transposed(self.shape), transposed(self.strides), self.device)

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.shape == self.shape and tensor.stride() == self.strides:
            return tensor
        new_target, launch = self._copy
        target = new_target()
        launch((tensor, target))
        return target

    @cached_property
    def _copy(self) -> tuple[Buffer, Launch]:
        from hotops.ops.gemm.kernels import copy_resized

        source, (rows, columns) = self.source, self.shape[-2:]
        if self.strides[-1] != 1:
            source, rows, columns = source.transposed(), columns, rows
        across = min(next_power_of_two(columns), MAX_COPY_COLUMNS)
        programs = source.shape[0] * ceil_div(rows, COPY_TILE // across) * ceil_div(columns, across)
        launch = Launch(
            copy_resized, self.device, (programs,), warps=4, registers=255,
            batch_step=source.strides[0], row_step=source.strides[1], column_step=source.strides[2],
            source_rows=source.shape[1], source_columns=source.shape[2], rows=rows, columns=columns,
            SOURCE=Layout("rows", source.vector) if source.order == "rows" else Layout("scattered", 1),
            VECTOR=vector_width(columns), ROWS=COPY_TILE // across, COLUMNS=across,
        )  # fmt: skip
        return Buffer(self.shape, self.strides, source.dtype, self.device), launch


class Padded:
    """The vendor's product on copies padded with zeros, as its fast kernels need rows that are multiples of 16 bytes.

    Only a size along which some matrix is contiguous is padded, and only the operands that must be are copied.
    """

    def __init__(self, problem: Problem) -> None:
        a, b, (batch, m, n, k) = problem.a, problem.b, problem.sizes
        step = ALIGNMENT // a.dtype.itemsize

        def rounded(size: int, is_a_run: bool) -> int:
            return ceil_div(size, step) * step if is_a_run else size

        rows, columns = rounded(m, a.order == "columns"), rounded(n, True)
        depth = rounded(k, a.order != "columns" or b.order == "columns")
        outer, place = (batch,) * problem.is_batched, problem.device

        def pad(matrix: Matrix, *sizes: int) -> Resize | None:
            is_ready = matrix.is_aligned and matrix.shape[1:] == sizes
            return None if is_ready else Resize.of(matrix, (*outer, *sizes), place)

        self.pads = pad(a, rows, depth), pad(b, depth, columns)
        self._shape, self._added_columns = problem.out_shape, columns - n
        out = Matrix((batch, rows, columns), (rows * columns, columns, 1), a.dtype)
        self.cut = Resize.of(out, self._shape, place) if columns > n or (rows > m and batch > 1) else None

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        pad_a, pad_b = self.pads
        if bias is not None and self._added_columns:
            bias = F.pad(bias, (0, self._added_columns))
        out = reference_product(pad_a(a) if pad_a else a, pad_b(b) if pad_b else b, bias)
        return self.cut(out) if self.cut else resized(out, self._shape)


def resized(out: Tensor, shape: Shape) -> Tensor:
    """A contiguous result's first elements. A view would cost autograd a node, or forbid writing to it."""
    return out if out.shape == shape else out.resize_(shape)


def kernel_candidates(problem: Problem) -> dict[str, Candidate]:
    offered = [] if kernel_obstacle(problem) else offered_tiles(problem)
    return {tile.name: kernel_candidate(problem, tile) for tile in offered}


def kernel_candidate(problem: Problem, tile: Tile) -> Candidate:
    kernel = _Kernel(problem, tile)
    return kernel.scaled_product if problem.scaling else kernel.product


class _Kernel:
    """Most are offered and never run, so it builds its launches at its first call."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        self._problem, self._tile, self._is_built = problem, tile, False

    def product(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        return self._run((a, b, None, None), bias)

    def scaled_product(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, *_: object
    ) -> Tensor:
        return self._run((a, b, scale_a.contiguous(), scale_b.contiguous()), bias)

    def _run(self, factors: tuple[Tensor | None, ...], bias: Tensor | None) -> Tensor:
        """`factors` are the operands and their scales."""
        if not self._is_built:
            self._build([None if each is None else each.dtype for each in (*factors, bias)])
        out, bias = self._new_out(), bias if bias is None else bias.contiguous()
        if self._combine:
            parts = self._new_parts()
            self._multiply((*factors, None, parts))
            self._combine((parts, bias, out))
        else:
            self._multiply((*factors, bias, out))
        return out

    def _build(self, dtypes: Sequence[torch.dtype | None]) -> None:
        from hotops.ops.gemm.kernels import combine_splits, multiply

        problem, tile = self._problem, self._tile
        sizes, place, shape = problem.sizes, problem.device, problem.out_shape
        config, steps = KernelConfig.of(problem, tile), ceil_div(sizes[3], tile.depth)
        wanted = tile.splits(sizes, device.facts(place).processors) if tile.schedule == "split" else 1
        stretch = ceil_div(steps, wanted)
        splits = ceil_div(steps, stretch)
        jobs = splits * tile.count(sizes)

        names = "a_batch", "a_row", "a_column", "b_batch", "b_row", "b_column", "batch", "m", "n", "k"
        fixed: dict[str, Any] = dict(zip(names, (*problem.a.strides, *problem.b.strides, *sizes), strict=True))
        fixed |= {"stretch": stretch, "jobs": jobs, "S": config}

        def launch(programs: int) -> Launch:
            return Launch(multiply, place, (programs,), warps=tile.warps, stages=tile.stages, **fixed)

        product, combine = launch(jobs), None
        self._new_out = Buffer(shape, contiguous_strides(shape), problem.out_dtype, place)
        if tile.schedule == "persistent":
            product = launch(min(jobs, product.slots([*dtypes, problem.out_dtype])))
        elif tile.schedule == "split":
            size = math.prod(shape)
            self._new_parts = Buffer.flat(splits * size, torch.float32, place)
            combine = Launch(
                combine_splits, place, (ceil_div(size, COMBINE_BLOCK),), warps=4,
                size=size, n=sizes[2], splits=splits, BLOCK=COMBINE_BLOCK, S=config,
            )  # fmt: skip
        self._multiply, self._combine, self._is_built = product, combine, True
