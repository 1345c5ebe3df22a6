"""Between the layouts, for the matrix units' kernels, which need channels-last."""

import triton.language as tl

from hotops.runtime.jit import Pointer, digits, kernel


@kernel
def transpose(
    source: Pointer, target: Pointer, rows: int, columns: int,
    ROW_VECTOR: tl.constexpr, COLUMN_VECTOR: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A batch of matrices. The vectors divide their sizes."""
    rows, columns = rows // ROW_VECTOR * ROW_VECTOR, columns // COLUMN_VECTOR * COLUMN_VECTOR
    matrix, down, across = digits(tl.program_id(0), (tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)))
    row, column = down * TILE + tl.arange(0, TILE)[:, None], across * TILE + tl.arange(0, TILE)[None, :]
    first, inside = matrix.to(tl.int64) * (rows * columns), (row < rows) & (column < columns)
    tl.store(target + first + (column * rows + row), tl.load(source + first + (row * columns + column), inside), inside)
