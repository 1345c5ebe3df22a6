"""The vendor's product on copies padded with zeros, since its fast kernels need runs that are multiples of 16 bytes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.gemm import vendor
from hotops.ops.gemm.problem import Matrix, Problem
from hotops.runtime.layouts import Shape, ceil_div
from hotops.tuner.signature import ALIGNMENT

PADDED = "torch-padded"


class Pad(NamedTuple):
    """Makes dense, aligned copies of one operand. It lets such a copy through, so that products can share one."""

    rows: int
    columns: int
    by_columns: bool

    def transposed(self) -> "Pad":
        return Pad(self.columns, self.rows, not self.by_columns)

    def __call__(self, tensor: Tensor) -> Tensor:
        *batch, rows, columns = tensor.shape
        shape, strides = (*batch, self.rows, self.columns), self._strides[-tensor.dim() :]
        if tensor.shape == shape and tensor.stride() == strides:
            return tensor
        # `F.pad` would write the whole copy twice.
        copy = tensor.new_empty_strided(shape, strides)
        copy.as_strided(tensor.shape, strides).copy_(tensor)
        if rows < self.rows:
            copy.narrow(-2, rows, self.rows - rows).zero_()
        if columns < self.columns:
            copy.narrow(-1, columns, self.columns - columns).zero_()
        return copy

    @property
    def _strides(self) -> Shape:
        return self.rows * self.columns, *((1, self.rows) if self.by_columns else (self.columns, 1))


class Padded:
    """Only a size along which some matrix runs is padded, and only the operands that must be are copied."""

    def __init__(self, problem: Problem) -> None:
        a, b, (batch, m, n, k) = problem.a, problem.b, problem.sizes
        step = ALIGNMENT // a.dtype.itemsize

        def rounded(size: int, is_a_run: bool) -> int:
            return ceil_div(size, step) * step if is_a_run else size

        rows, columns = rounded(m, a.order == "columns"), rounded(n, True)
        depth = rounded(k, a.order != "columns" or b.order == "columns")
        self.pads = _pad(a, rows, depth), _pad(b, depth, columns)
        """None for an operand that is used as it is."""
        self.copies_output = columns > n or (rows > m and batch > 1)
        self._shape, self._added_columns = (batch, m, n)[not problem.is_batched :], columns - n

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        pad_a, pad_b = self.pads
        if bias is not None and self._added_columns:
            bias = F.pad(bias, (0, self._added_columns))
        out = vendor.product(pad_a(a) if pad_a else a, pad_b(b) if pad_b else b, bias, activation)
        if self.copies_output:
            return out.as_strided(self._shape, out.stride()).clone(memory_format=torch.contiguous_format)
        return out.resize_(self._shape)  # drops the last rows; autograd would not let a view be written to


def _pad(matrix: Matrix, rows: int, columns: int) -> Pad | None:
    is_fit = matrix.is_aligned and matrix.shape[1:] == (rows, columns)
    return None if is_fit else Pad(rows, columns, matrix.order == "columns")
