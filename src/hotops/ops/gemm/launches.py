"""A product's launches, for a problem and a tile. Importing this imports Triton."""

import math
from collections.abc import Sequence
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
            precision="tf32" if problem.tf32 and facts.tf32 else "ieee",
            widens=device.interpreting(),
            narrow_terms=tile.depth if problem.scaling and not problem.fast_sums else None,
            scaling=problem.scaling,
            activation=problem.activation,
            precise=problem.out_dtype is torch.float32,
        )


class Multiply:
    """`dtypes` are those of the tensors that it will be called with."""

    def __init__(self, problem: Problem, tile: Tile, dtypes: Sequence[torch.dtype | None]) -> None:
        sizes, place, shape = problem.sizes, problem.device, problem.out_shape
        scheme, steps = constants(Scheme.of(problem, tile)), ceil_div(sizes[3], tile.depth)
        wanted = tile.splits(sizes, device.facts(place).processors) if tile.schedule == "split" else 1
        stretch = ceil_div(steps, wanted)
        splits = ceil_div(steps, stretch)
        jobs = splits * tile.count(sizes)

        names = "a_batch", "a_row", "a_column", "b_batch", "b_row", "b_column", "batch", "m", "n", "k"
        fixed: dict[str, Any] = dict(zip(names, (*problem.a.strides, *problem.b.strides, *sizes), strict=True))
        fixed |= {"stretch": stretch, "jobs": jobs, "S": scheme}

        def launch(programs: int) -> Launch:
            return Launch(kernels.multiply, place, (programs,), warps=tile.warps, stages=tile.stages, **fixed)

        self._multiply, self._combine = launch(jobs), None
        self._new_out = Buffer(shape, contiguous_strides(shape), problem.out_dtype, place)
        if tile.schedule == "persistent":
            self._multiply = launch(min(jobs, self._multiply.slots([*dtypes, problem.out_dtype])))
        elif tile.schedule == "split":
            size = math.prod(shape)
            self._new_parts = Buffer.flat(splits * size, torch.float32, place)
            self._combine = Launch(
                kernels.combine_splits, place, (ceil_div(size, COMBINE_BLOCK),), warps=4,
                size=size, n=sizes[2], splits=splits, BLOCK=COMBINE_BLOCK, S=scheme,
            )  # fmt: skip

    def __call__(self, factors: Sequence[Tensor | None], bias: Tensor | None) -> Tensor:
        """`factors` are the operands and their scales."""
        out = self._new_out()
        if self._combine:
            parts = self._new_parts()
            self._multiply((*factors, None, parts))
            self._combine((parts, bias, out))
        else:
            self._multiply((*factors, bias, out))
        return out
