"""A pass's launches, for a problem and a tile. Importing this imports Triton."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv import kernels
from hotops.ops.conv.geometry import Packing
from hotops.ops.conv.problem import Problem
from hotops.ops.conv.scheme import Filters
from hotops.ops.conv.work import Banding, Tile, Work
from hotops.runtime.buffers import Buffer
from hotops.runtime.jit import constants
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, vector_width

COMBINE_TILE = 2048
TRANSPOSE_TILE = 64

_WHOLE = Banding(1, 1)


def convolution(problem: Problem, tile: Tile, transposed: bool, weight_strides: Shape) -> Launch:
    """The forward pass or, transposed, the input's gradient. It takes a source, weights, a bias and a target."""
    geometry, (output_step, _, tap_step) = problem.geometry, _steps(weight_strides)
    is_by_tap = output_step == 1 and geometry.group_in * geometry.taps > 1
    filters = Filters(geometry.group_out, geometry.group_in, output_step, 0 if is_by_tap else tap_step)
    work = Work(geometry, "input_grad" if transposed else "forward", tile)
    common = _common(work, tile, filters)
    if not tile.walks:
        return Launch(kernels.sweep, geometry.device, (work.programs * work.scheme.phases,), **common)

    def walk(banding: Banding) -> Launch:
        return Launch(kernels.walk, geometry.device, (work.programs * banding.bands,), **banding._asdict(), **common)

    dtypes = geometry.dtype, geometry.dtype, geometry.dtype if problem.has_bias else None, geometry.dtype
    return walk(work.banding(walk(_WHOLE).slots(dtypes)))


class Correlate:
    """The gradients of the weight and the bias."""

    def __init__(self, problem: Problem, tile: Tile) -> None:
        geometry, place, has_bias = problem.geometry, problem.geometry.device, problem.has_bias
        work, packing = Work(geometry, "weight_grad", tile), Packing.of(geometry)
        size, overlap = packing.size, work.scheme.overlap

        def launch(shares: int, banding: Banding) -> Launch:
            kernel, walking = (kernels.walk_weights, banding._asdict()) if tile.walks else (kernels.sweep_weights, {})
            return Launch(
                kernel, place, (shares * work.programs_a_share,),
                tiles=work.tiles, shares=shares, size=size, **walking, **_common(work, tile),
            )  # fmt: skip

        slots = launch(1, _WHOLE).slots((geometry.dtype,) * 2 + (torch.float32, torch.float32 if has_bias else None))
        banding = work.weight_banding(slots) if tile.walks else _WHOLE
        shares = work.shares(banding.bands, slots)
        self._correlate = launch(shares, banding)
        self._new_partial = Buffer.flat(shares * size, torch.float32, place)
        self._new_bias_partial = Buffer.flat(shares * packing.channels, torch.float32, place) if has_bias else None

        self._combine = combination(problem, packing, shares, has_bias, overlap)

    def __call__(self, x: Tensor, grad: Tensor, weight_grad: Tensor, bias_grad: Tensor | None) -> None:
        sums, bias_sums = self._new_partial(), self._new_bias_partial() if self._new_bias_partial else None
        self._correlate((x, grad, sums, bias_sums))
        self._combine((sums, bias_sums, weight_grad, bias_grad))


def combination(problem: Problem, packing: Packing, shares: int, has_bias: bool, overlap: bool) -> Launch:
    """Takes the partial gradients of the weight and the bias, and then the whole ones."""
    at_once = 4 if shares <= 16 else 64
    block = COMBINE_TILE // at_once
    programs = ceil_div(packing.size, block) + has_bias * ceil_div(packing.channels, block)
    return Launch(
        kernels.combine_weights, problem.geometry.device, (programs,), warps=4, overlap=overlap,
        packing=hidden(packing), strides=hidden(_steps(problem.weight_strides)), size=packing.size, shares=shares,
        SHARES=at_once, BLOCK=block, OVERLAP=overlap,
    )  # fmt: skip


def _common(work: Work, tile: Tile, filters: Filters | None = None) -> dict[str, Any]:
    scheme = replace(work.scheme, filters=filters)
    shapes = {"source_shape": hidden(work.source_shape), "target_shape": hidden(work.target_shape)}
    return shapes | {"warps": tile.warps, "registers": tile.registers, "units": work.units, "S": constants(scheme)}


def _steps(strides: Shape) -> Shape:
    """A weight's, for an output, an input and a tap."""
    return *strides[:2], strides[-1]


def transposition(shape: Shape, to_planar: bool, place: torch.device) -> Launch:
    batch, channels, pixels = *shape[:2], math.prod(shape[2:])
    rows, columns = (pixels, channels) if to_planar else (channels, pixels)
    programs = batch * ceil_div(rows, TRANSPOSE_TILE) * ceil_div(columns, TRANSPOSE_TILE)
    return Launch(
        kernels.transpose, place, (programs,), warps=4, rows=rows, columns=columns,
        ROW_VECTOR=vector_width(rows), COLUMN_VECTOR=vector_width(columns), TILE=TRANSPOSE_TILE,
    )  # fmt: skip
