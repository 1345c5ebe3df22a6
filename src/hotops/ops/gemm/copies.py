"""The launch that pads a matrix, or cuts its padding off. Importing this imports Triton."""

import torch
from torch import Tensor

from hotops.ops.gemm import kernels
from hotops.ops.gemm.launches import Layout
from hotops.ops.gemm.problem import Matrix
from hotops.runtime.buffers import Buffer
from hotops.runtime.jit import constants
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two, vector_width

TILE, MAX_COLUMNS = 2048, 256


class Copy:
    def __init__(self, source: Matrix, shape: Shape, strides: Shape, place: torch.device) -> None:
        self._new_target = Buffer(shape, strides, source.dtype, place)
        rows, columns = shape[-2:]
        if strides[-1] != 1:
            source, rows, columns = source.transposed(), columns, rows
        across = min(next_power_of_two(columns), MAX_COLUMNS)
        programs = source.shape[0] * ceil_div(rows, TILE // across) * ceil_div(columns, across)
        self._launch = Launch(
            kernels.copy_resized, place, (programs,), warps=4, registers=255,
            batch_step=source.strides[0], row_step=source.strides[1], column_step=source.strides[2],
            source_rows=source.shape[1], source_columns=source.shape[2], rows=rows, columns=columns,
            SOURCE=constants(Layout("rows", source.vector) if source.order == "rows" else Layout("scattered", 1)),
            VECTOR=vector_width(columns), ROWS=TILE // across, COLUMNS=across,
        )  # fmt: skip

    def __call__(self, source: Tensor) -> Tensor:
        target = self._new_target()
        self._launch((source, target))
        return target
