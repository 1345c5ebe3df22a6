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

    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, matrix: Matrix, shape: Shape) -> "Pad | None":
        """None for an operand that can be used as it is."""
        rows, columns = shape[-2:]
        if matrix.is_aligned and matrix.shape[1:] == (rows, columns):
            return None
        strides = rows * columns, *((1, rows) if matrix.order == "columns" else (columns, 1))
        return cls(shape, strides[-len(shape) :])

    def transposed(self) -> "Pad":
        return Pad(*((*each[:-2], each[-1], each[-2]) for each in self))

    def __call__(self, tensor: Tensor) -> Tensor:
        given, (shape, strides) = tensor.shape, self
        if given == shape and tensor.stride() == strides:
            return tensor
        # `F.pad` would write the whole copy twice.
        copy = tensor.new_empty_strided(shape, strides)
        copy.as_strided(given, strides).copy_(tensor)
        for axis in -2, -1:
            if added := shape[axis] - given[axis]:
                copy.narrow(axis, given[axis], added).zero_()
        return copy


class Padded:
    """Only a size along which some matrix runs is padded, and only the operands that must be are copied."""

    def __init__(self, problem: Problem) -> None:
        a, b, (batch, m, n, k) = problem.a, problem.b, problem.sizes
        step = ALIGNMENT // a.dtype.itemsize

        def rounded(size: int, is_a_run: bool) -> int:
            return ceil_div(size, step) * step if is_a_run else size

        rows, columns = rounded(m, a.order == "columns"), rounded(n, True)
        depth = rounded(k, a.order != "columns" or b.order == "columns")
        outer = (batch,) * problem.is_batched
        self.pads = Pad.of(a, (*outer, rows, depth)), Pad.of(b, (*outer, depth, columns))
        self.copies_output = columns > n or (rows > m and batch > 1)
        self._shape, self._added_columns = problem.out_shape, columns - n

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        pad_a, pad_b = self.pads
        if bias is not None and self._added_columns:
            bias = F.pad(bias, (0, self._added_columns))
        out = vendor.product(pad_a(a) if pad_a else a, pad_b(b) if pad_b else b, bias, activation)
        if self.copies_output:
            return out.as_strided(self._shape, out.stride()).clone(memory_format=torch.contiguous_format)
        return resized(out, self._shape)


def resized(out: Tensor, shape: Shape) -> Tensor:
    """A contiguous result's first elements. A view would cost autograd a node, or forbid writing to it."""
    return out if out.shape == shape else out.resize_(shape)
