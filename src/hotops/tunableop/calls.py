"""Between TunableOp's GEMMs and the calls that hotops' entries record, in both directions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from hotops.ops.gemm.passes import GEMM, SCALED_GEMM
from hotops.runtime.layouts import contiguous_strides
from hotops.tunableop.gemm import BATCHED, PLAIN, SCALED, TYPE_NAMES, WITH_BIAS, Gemm, Matrix
from hotops.tunableop.reading import Row, TunableOpFile
from hotops.tuner.entry import UNTUNED, Entry
from hotops.tuner.log import by_cause
from hotops.tuner.results_file import ResultsFile
from hotops.tuner.revision import OURS
from hotops.tuner.signature import Signature, TensorSpec

TF32 = "tf32"
SMALL_PRODUCTS, SMALL_BYTES = 1 << 24, 1 << 26
"""The most that is tuned without a GPU. No budget can stop a call, and a large one would take a CPU hours."""

_ONLINE = "; PyTorch can tune it only as the program runs"


def operator_name(gemm: Gemm) -> str:
    return (SCALED_GEMM if gemm.kind == SCALED else GEMM).name


def is_gemm(entry: Entry) -> bool:
    """A user's operator may have the same name."""
    return entry.operator in (GEMM.name, SCALED_GEMM.name) and entry.revision.startswith(OURS)


def names_dtype(entry: Entry, name: str) -> bool:
    return name in entry.problem.replace(",", " ").split()


def entry_for(gemm: Gemm, has_gpu: bool) -> Entry:
    """The entry that hotops would have recorded for it."""
    products = math.prod(gemm.sizes.values()) * (gemm.batch or 1)
    cpu = not has_gpu and products <= SMALL_PRODUCTS and gemm.nbytes <= SMALL_BYTES

    def operand(matrix: Matrix) -> TensorSpec:
        shape = (*filter(None, [gemm.batch]), matrix.rows, matrix.columns)
        return TensorSpec(matrix.dtype, shape, matrix.strides(gemm.batch), cpu=cpu)

    def dense(dtype: torch.dtype, *shape: int) -> TensorSpec:
        return TensorSpec(dtype, shape, contiguous_strides(shape), cpu=cpu)

    m, n = gemm.c.rows, gemm.c.columns
    named: dict[str, Any] = {"a": operand(gemm.a), "b": operand(gemm.b), "bias": gemm.bias and dense(gemm.bias, n)}
    if gemm.kind == SCALED:
        scales = [dense(torch.float32, *shape) for shape in ([(m, 1), (1, n)] if gemm.rowwise else [(), ()])]
        named |= {"scale_a": scales[0], "scale_b": scales[1], "out_dtype": gemm.c.dtype}
        named |= {"use_fast_accum": gemm.fast_accum}
    call = Signature(tuple(named.values()), names=tuple(named))
    problem = ", ".join(gemm.fields) + f", {TF32}" * gemm.tf32
    return Entry(operator_name(gemm), problem, "", "", OURS, UNTUNED, call.text())


def gemm_of(entry: Entry) -> Gemm:
    """What PyTorch would hand to BLAS for the entry's call. Raises ValueError if that is no GEMM."""
    signature = Signature.parse(entry.call).bound((GEMM if entry.operator == GEMM.name else SCALED_GEMM).Args)
    named = dict(zip(signature.names, signature.args, strict=False))
    a, b, bias, out_dtype = map(named.get, ("a", "b", "bias", "out_dtype"))
    scales = [named[name] for name in ("scale_a", "scale_b") if name in named]
    if not (
        isinstance(a, TensorSpec)
        and isinstance(b, TensorSpec)
        and isinstance(bias, TensorSpec | None)
        and isinstance(out_dtype, torch.dtype | None)
        and all(isinstance(scale, TensorSpec) for scale in scales)
    ):
        raise ValueError("these are not the arguments of a GEMM")
    gemm = _product(a, b, out_dtype or a.dtype)
    if scales:
        rowwise, fast_accum = max(scale.span for scale in scales) > 1, bool(named.get("use_fast_accum"))
        return replace(gemm, kind=SCALED, bias=bias.dtype if bias else None, rowwise=rowwise, fast_accum=fast_accum)
    gemm = replace(gemm, tf32=a.dtype is torch.float32 and names_dtype(entry, TF32))
    # Otherwise PyTorch copies the bias into the result, and has a plain GEMM add to that.
    is_fused = gemm.kind == PLAIN and min(gemm.b.rows, gemm.b.columns) > 1
    return replace(gemm, kind=WITH_BIAS, bias=bias.dtype) if bias and is_fused else gemm


def _product(a: TensorSpec, b: TensorSpec, dtype: torch.dtype) -> Gemm:
    if not (2 <= len(a.shape) == len(b.shape) <= 3 and a.shape[-1] == b.shape[-2] and all(a.shape + b.shape)):
        raise ValueError(f"tensors of shapes {list(a.shape)} and {list(b.shape)} make no GEMM")
    batch = a.shape[0] if len(a.shape) == 3 else None
    result = Matrix.lying(dtype, a.shape[-2], b.shape[-1], transposed=False)
    return Gemm(BATCHED if batch else PLAIN, _matrix(a), _matrix(b), result, batch)


def _matrix(spec: TensorSpec) -> Matrix:
    (rows, columns), (down, across) = spec.shape[-2:], spec.strides[-2:]
    is_contiguous = (columns == 1 or across == 1) and (rows == 1 or down == columns)
    if not is_contiguous and down == 1 and across >= rows:
        return Matrix(spec.dtype, rows, columns, True, across)
    is_in_place = is_contiguous or (across == 1 and down >= columns)  # PyTorch copies any other
    return Matrix(spec.dtype, rows, columns, False, down if is_in_place else columns)


def exported(files: Iterable[ResultsFile | TunableOpFile]) -> tuple[list[Row], list[str]]:
    """A row for each GEMM, and why any are left out. One that `tune_gemm_in_file` raises on would end its run."""
    rows: dict[tuple[str, str], Row] = {}
    notes = []
    for file in files:
        left_out = []
        for name, source in _sources(file):
            try:
                gemm = gemm_of(source) if isinstance(source, Entry) else source
                _require_tunable(gemm)
            except ValueError as reason:
                left_out.append((name, str(reason)))
            else:
                rows.setdefault(gemm.fields, Row(len(rows) + 1, *gemm.fields))
        notes += [f"{file.path}: left out {each}" for each in by_cause(dict.fromkeys(left_out), "GEMMs")]
    return list(rows.values()), list(dict.fromkeys(notes))


def _sources(file: ResultsFile | TunableOpFile) -> Sequence[tuple[str, Gemm | Entry]]:
    if isinstance(file, TunableOpFile):
        return [(f"line {row.number}", gemm) for row, gemm in file.gemms.items()]
    return [(f"{entry.operator}({entry.call})", entry) for entry in file.index if is_gemm(entry)]


def _require_tunable(gemm: Gemm) -> None:
    """Raises ValueError if PyTorch would raise on the line, skip it, or tune another GEMM for it."""
    gemm.require_possible()
    a, b, c = gemm.a, gemm.b, gemm.c
    if any(dtype not in TYPE_NAMES for dtype in (a.dtype, b.dtype, c.dtype, gemm.bias or c.dtype)):
        raise ValueError("TunableOp has no name for its dtype")
    if (gemm.kind == SCALED) != all(matrix.dtype.itemsize == 1 for matrix in (a, b)):
        raise ValueError("TunableOp's scaled GEMMs, and no others, take fp8")
    if gemm.kind == SCALED and (a.transposed or not b.transposed):
        raise ValueError(f"it is scaled, and not of a row-major by a column-major matrix{_ONLINE}")
    if gemm.kind == WITH_BIAS and a.transposed == b.transposed:
        raise ValueError(f"it has a bias, and both or neither of its operands are transposed{_ONLINE}")
    if 1 in gemm.sizes.values():
        is_served = c.columns == 1 if a.transposed else not b.transposed
        if gemm.kind == BATCHED or (gemm.kind == PLAIN and not is_served):
            raise ValueError(f"it has a size of 1{_ONLINE}")
    if any(matrix.lead != matrix.width for matrix in (a, b, c)):
        # PyTorch slices both operands out of matrices of this many lines, and of one dtype.
        lines = max(c.lead, a.columns)
        fits = all(matrix.lines <= lines and matrix.width <= matrix.lead for matrix in (a, b))
        if not fits or c.lead != c.width or a.dtype != b.dtype:
            raise ValueError(f"it is padded in a way that tune_gemm_in_file does not rebuild{_ONLINE}")
