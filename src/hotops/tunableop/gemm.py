"""A GEMM in PyTorch's terms, and the two fields that name it in TunableOp's files.

Those fields are BLAS's, which is column-major: it computes `a @ b` as `b.T @ a.T`, so they give n before m,
and b before a.
"""

import re
from dataclasses import dataclass

import torch
from torch.torch_version import TorchVersion

from hotops.runtime.layouts import Shape

MAX_SIZE = 2**31 - 1
"""BLAS takes sizes as ints."""
MAX_BYTES = 1 << 40

PLAIN = "GemmTunableOp"
WITH_BIAS = "GemmAndBiasTunableOp"
BATCHED = "GemmStridedBatchedTunableOp"
SCALED = "ScaledGemmTunableOp"

TYPE_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.complex64: "c10::complex<float>",
    torch.complex128: "c10::complex<double>",
    torch.float8_e4m3fn: "Float8_e4m3fn",
    torch.float8_e5m2: "Float8_e5m2",
    torch.float8_e4m3fnuz: "Float8_e4m3fnuz",
    torch.float8_e5m2fnuz: "Float8_e5m2fnuz",
}
_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()} | {"tf32": torch.float32, "Float": torch.float32}

_SIZES = r"(?P<layout>[ntc]{2})_(?P<n>-?\d+)_(?P<m>-?\d+)_(?P<k>-?\d+)"
_LEADS = r"(?:_ld_(?P<ldb>\d+)_(?P<lda>\d+)_(?P<ldc>\d+))?"  # absent in PyTorch 2.5 and before
_SCALING = r"(?:_rw_(?P<rw>[01]))?"
_CUDA_SCALING = (
    r"_a_(?P<type_b>\w{1,32}?)_b_(?P<type_a>\w{1,32}?)_c_(?P<type_c>\w{1,32}?)_as_\w{1,32}?_bs_\w{1,32}?"
    r"_ast_(?P<scaling_b>\d)_bst_(?P<scaling_a>\d)_dscale_(?P<dscale>[01])_fast_(?P<fast>[01])"
)
"""From 2.15, PyTorch for CUDA writes and reads only this form, and PyTorch for ROCm only the other."""
_PARAMS = {
    PLAIN: (_SIZES + _LEADS, "tn_M_N_K_ld_A_B_C"),
    WITH_BIAS: (_SIZES + _LEADS, "tn_M_N_K_ld_A_B_C"),
    BATCHED: (_SIZES + r"_B_(?P<batch>-?\d+)" + _LEADS, "tn_M_N_K_B_BATCH_ld_A_B_C"),
    SCALED: (
        rf"{_SIZES}{_LEADS}(?:{_SCALING}|{_CUDA_SCALING})(?:_bias_(?P<bias>\w+))?",
        "tn_M_N_K_ld_A_B_C_rw_0_bias_None",
    ),
}


@dataclass(frozen=True)
class Matrix:
    """It lies in memory as `lines` runs of `width` elements, which start `lead` apart."""

    dtype: torch.dtype
    rows: int
    columns: int
    transposed: bool
    lead: int

    @classmethod
    def lying(cls, dtype: torch.dtype, rows: int, columns: int, transposed: bool, lead: int | None = None) -> "Matrix":
        return cls(dtype, rows, columns, transposed, (rows if transposed else columns) if lead is None else lead)

    @property
    def lines(self) -> int:
        return self.columns if self.transposed else self.rows

    @property
    def width(self) -> int:
        return self.rows if self.transposed else self.columns

    def strides(self, batch: int | None) -> Shape:
        """The files have no stride for the batch. Where all its members fit between two lines, that is where they
        came from, as the heads of attention do; one after another, they could take hundreds of GB."""
        inner = (1, self.lead) if self.transposed else (self.lead, 1)
        if batch is None:
            return inner
        if self.lines == 1:
            return (self.width, *inner)
        is_interleaved = self.lead >= batch * self.width
        return (self.lead // batch if is_interleaved else self.lines * self.lead, *inner)

    def nbytes(self, batch: int | None) -> int:
        last_member = (batch - 1) * self.strides(batch)[0] if batch else 0
        return (last_member + (self.lines - 1) * self.lead + self.width) * self.dtype.itemsize


@dataclass(frozen=True)
class Gemm:
    """`c = a @ b`, of m rows and n columns."""

    kind: str
    a: Matrix
    b: Matrix
    c: Matrix
    batch: int | None = None
    bias: torch.dtype | None = None
    tf32: bool = False
    rowwise: bool = False
    fast_accum: bool = False

    @classmethod
    def parse(cls, op: str, params: str) -> "Gemm":
        """Raises ValueError with the cause."""
        kind, names, layout = _parse_op(op)
        pattern, example = _PARAMS[kind]
        if not (found := re.fullmatch(pattern, params, re.ASCII)):
            raise ValueError(f"its parameters {shortened(params)} are not of the form {example}")
        fields = found.groupdict()
        if fields["layout"].replace("c", "t").upper() != layout:  # c is the conjugate transpose
            raise ValueError(f"its operator has the layout {layout}, and its parameters {fields['layout']}")
        m, n, k = (_size(fields[name], least=1) for name in "mnk")
        lda, ldb, ldc = (_size(fields[name], least=0) if fields[name] else None for name in ("lda", "ldb", "ldc"))
        if fields.get("type_a"):
            names = [fields[f"type_{matrix}"] for matrix in "abc"]
            if fields["dscale"] == "1" or fields["scaling_a"] + fields["scaling_b"] not in ("00", "11"):
                raise ValueError("it is not scaled by one factor for each operand, or for each of their rows")
        a, b, c = map(_dtype, names if kind == SCALED else names * 3)
        bias = names[0] if kind == WITH_BIAS else fields.get("bias") or "None"
        gemm = cls(
            kind,
            Matrix.lying(a, m, k, layout[1] == "T", lda),
            Matrix.lying(b, k, n, layout[0] == "T", ldb),
            Matrix.lying(c, m, n, False, ldc),
            batch=_size(fields["batch"], least=1) if kind == BATCHED else None,
            bias=None if bias == "None" else _dtype(bias),
            tf32=names[0] == "tf32",
            rowwise="1" in (fields.get("rw"), fields.get("scaling_a")),
            fast_accum=fields.get("fast") == "1",
        )
        gemm.require_possible()
        return gemm

    def require_possible(self) -> None:
        for matrix in (self.a, self.b, self.c):
            if matrix.lines > 1 and matrix.lead < matrix.width:
                raise ValueError(f"a leading dimension of {matrix.lead} is less than its matrix's {matrix.width}")
        if self.nbytes > MAX_BYTES:
            raise ValueError(f"it is too large: its matrices would take {self.nbytes / 2**40:.3g} TiB")

    @property
    def sizes(self) -> dict[str, int]:
        return {"m": self.a.rows, "n": self.b.columns, "k": self.a.columns}

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes(self.batch) for matrix in (self.a, self.b, self.c))

    @property
    def fields(self) -> tuple[str, str]:
        """The operator and the parameters, as the running PyTorch has them."""
        layout = "".join("t" if matrix.transposed else "n" for matrix in (self.b, self.a))
        matrices = (self.a, self.b, self.c) if self.kind == SCALED else (self.a,)
        types = "tf32" if self.tf32 else "_".join(TYPE_NAMES[matrix.dtype] for matrix in matrices)
        params = "{}_{n}_{m}_{k}".format(layout, **self.sizes) + f"_B_{self.batch}" * (self.kind == BATCHED)
        params += f"_ld_{self.b.lead}_{self.a.lead}_{self.c.lead}"
        if self.kind == SCALED:
            params += f"{self._scaling}_bias_{_scalar_name(self.bias)}"
        return f"{self.kind}_{types}_{layout.upper()}", params

    @property
    def _scaling(self) -> str:
        if not _has_cuda_scaling():
            return f"_rw_{self.rowwise:d}"
        types = "_a_{}_b_{}_c_{}".format(*(_scalar_name(matrix.dtype) for matrix in (self.b, self.a, self.c)))
        return f"{types}_as_Float_bs_Float_ast_{self.rowwise:d}_bst_{self.rowwise:d}_dscale_0_fast_{self.fast_accum:d}"


def _has_cuda_scaling() -> bool:
    return not torch.version.hip and TorchVersion(torch.__version__) >= "2.15.dev0"


def _scalar_name(dtype: torch.dtype | None) -> str:
    return "None" if dtype is None else "Float" if dtype is torch.float32 else TYPE_NAMES[dtype]


def shortened(text: str) -> str:
    """Quoted for a message."""
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def _parse_op(op: str) -> tuple[str, list[str], str]:
    kind, *parts = re.findall(r"Float\d_[^_]+(?:_x2)?|[^_]+", op) or [""]
    if kind not in _PARAMS:
        raise ValueError(f"{shortened(op)} is not one of TunableOp's operators")
    types = 3 if kind == SCALED else 1
    if len(parts) != types + 1 or not re.fullmatch("[NT]{2}", parts[-1]):
        raise ValueError(f"its operator {shortened(op)} is not of the form {kind}{'_TYPE' * types}_TN")
    return kind, parts[:-1], parts[-1]


def _dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise ValueError(f"its type {shortened(name)} is unknown")
    return _DTYPES[name]


def _size(digits: str, least: int) -> int:
    if len(digits) > 20 or int(digits) > MAX_SIZE:
        raise ValueError(f"its size {shortened(digits)} is too large: the most is {MAX_SIZE}")
    if int(digits) < least:
        raise ValueError(f"its size {digits} is not positive")
    return int(digits)
