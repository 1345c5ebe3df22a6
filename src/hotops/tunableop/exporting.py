"""GEMMs as an untuned file for `torch.cuda.tunable.tune_gemm_in_file`, whose whole run ends at a line it raises on."""

from collections.abc import Iterable

from hotops.tunableop import calls
from hotops.tunableop.gemm import BATCHED, PLAIN, SCALED, TYPE_NAMES, WITH_BIAS, Gemm
from hotops.tunableop.reading import Row, TunableOpFile
from hotops.tuner.results_file import ResultsFile

_ONLINE = "; PyTorch can tune it only as the program runs"


def exported(files: Iterable[ResultsFile | TunableOpFile]) -> tuple[list[Row], list[str]]:
    """A row for each GEMM, and why any are left out."""
    rows: dict[tuple[str, str], Row] = {}
    notes = []
    for file in files:
        sources = file.rows if isinstance(file, TunableOpFile) else filter(calls.is_gemm, file.index)
        for source in sources:
            try:
                gemm = source.gemm if isinstance(source, Row) else calls.gemm_of(source)
                _require_tunable(gemm)
            except ValueError as reason:
                name = f"line {source.number}" if isinstance(source, Row) else f"{source.operator}({source.call})"
                notes.append(f"{file.path}: left out {name}: {reason}")
            else:
                rows.setdefault(gemm.fields, Row(len(rows) + 1, *gemm.fields, gemm))
    return list(rows.values()), list(dict.fromkeys(notes))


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
