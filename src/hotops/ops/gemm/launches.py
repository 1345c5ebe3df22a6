"""A product's launches, for a problem and a tile. Importing this imports Triton."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotops.ops.gemm import kernels, vendor
from hotops.ops.gemm.problem import Problem, Scaling
from hotops.ops.gemm.tiles import Schedule, Tile
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.jit import constants
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div, contiguous_strides

COMBINE_BLOCK = 512


@dataclass(frozen=True)
class Layout:
    order: str
    vector: int


@dataclass(frozen=True)
class Scheme:
    """All that the kernels are compiled for. Of sizes and strides, it has only what divides them."""

    rows: int
    columns: int
    depth: int
    schedule: Schedule
    flattens: bool
    a: Layout
    b: Layout
    m_vector: int
    n_vector: int
    k_vector: int
    precision: str
    widens: bool
    """Whether factors become float32, as the interpreter's bfloat16 is wrong."""
    narrow_terms: int | None
    """How many 8-bit products the matrix units add up before float32 takes over. None is their own choice."""
    scaling: Scaling
    activation: str
    precise: bool
    slope: float = vendor.SLOPE

    @classmethod
    def of(cls, problem: Problem, tile: Tile) -> "Scheme":
        (a, b, out), facts = problem.matrices, device.facts(problem.device)
        return cls(
            rows=tile.rows,
            columns=tile.columns,
            depth=tile.depth,
            schedule=tile.schedule,
            flattens=facts.nvidia,
            a=Layout(a.order, a.vector),
            b=Layout(b.order, b.vector),
            m_vector=a.vector if a.order == "columns" else 1,
            n_vector=max(out.vector, b.vector if b.order == "rows" else 1),
            k_vector=max(a.vector if a.order == "rows" else 1, b.vector if b.order == "columns" else 1),
            precision="tf32" if problem.tf32 and facts.nvidia else "ieee",
            widens=device.interpreting(),
            narrow_terms=tile.depth if problem.scaling and not problem.fast_sums else None,
            scaling=problem.scaling,
            activation=problem.activation,
            precise=problem.out_dtype is torch.float32,
        )


class Multiply:
    def __init__(self, problem: Problem, tile: Tile) -> None:
        sizes, place = problem.sizes, problem.device
        n, k = sizes[2:]
        processors, scheme = device.facts(place).processors, constants(Scheme.of(problem, tile))
        steps = ceil_div(k, tile.depth)
        stretch = ceil_div(steps, tile.splits(sizes, processors)) if tile.schedule == "split" else steps
        splits = ceil_div(steps, stretch)
        jobs = splits * tile.count(sizes)

        names = "a_batch", "a_row", "a_column", "b_batch", "b_row", "b_column", "batch", "m", "n", "k"
        fixed: dict[str, Any] = dict(zip(names, (*problem.a.strides, *problem.b.strides, *sizes), strict=True))

        def launch(programs: int) -> Launch:
            return Launch(
                kernels.multiply, place, (programs,), warps=tile.warps, stages=tile.stages,
                **fixed, stretch=stretch, jobs=jobs, S=scheme,
            )  # fmt: skip

        self._multiply, self._programs, self._combine = launch(jobs), launch, None
        self._is_sized, self._jobs = tile.schedule != "persistent", jobs
        shape = problem.out_shape
        self._new_out = Buffer(shape, contiguous_strides(shape), problem.out_dtype, place)
        if tile.schedule == "split":
            size = math.prod(shape)
            self._new_parts = Buffer.flat(splits * size, torch.float32, place)
            self._combine = Launch(
                kernels.combine_splits, place, (ceil_div(size, COMBINE_BLOCK),), warps=4,
                size=size, n=n, splits=splits, BLOCK=COMBINE_BLOCK, S=scheme,
            )  # fmt: skip

    def __call__(
        self, a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        out = self._new_out()
        if self._combine:
            parts = self._new_parts()
            self._multiply((a, b, scale_a, scale_b, None, parts))
            self._combine((parts, bias, out))
            return out
        tensors = a, b, scale_a, scale_b, bias, out
        if not self._is_sized:  # one wave, by the compiled kernel's own registers and shared memory
            slots = self._multiply.slots([each if each is None else each.dtype for each in tensors])
            self._multiply, self._is_sized = self._programs(min(self._jobs, slots)), True
        self._multiply(tensors)
        return out
