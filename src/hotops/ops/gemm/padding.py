"""The vendor's product on copies padded with zeros, since its fast kernels need runs that are multiples of 16 bytes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.gemm import vendor
from hotops.ops.gemm.problem import Matrix, Problem, transposed
from hotops.runtime.layouts import Shape, ceil_div
from hotops.tuner.signature import ALIGNMENT

if TYPE_CHECKING:
    from hotops.ops.gemm.copies import Copy

PADDED = "triton-padded"


@dataclass(frozen=True)
class Resize:
    """Makes dense copies of a matrix, cut short or padded. It lets such a copy through, so that products share one."""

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
        return tensor if tensor.shape == self.shape and tensor.stride() == self.strides else self._copy(tensor)

    @cached_property
    def _copy(self) -> "Copy":
        from hotops.ops.gemm.copies import Copy

        return Copy(self.source, self.shape, self.strides, self.device)


class Padded:
    """Only a size along which some matrix runs is padded, and only the operands that must be are copied."""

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

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        pad_a, pad_b = self.pads
        if bias is not None and self._added_columns:
            bias = F.pad(bias, (0, self._added_columns))
        out = vendor.product(pad_a(a) if pad_a else a, pad_b(b) if pad_b else b, bias, activation)
        return self.cut(out) if self.cut else resized(out, self._shape)


def resized(out: Tensor, shape: Shape) -> Tensor:
    """A contiguous result's first elements. A view would cost autograd a node, or forbid writing to it."""
    return out if out.shape == shape else out.resize_(shape)
