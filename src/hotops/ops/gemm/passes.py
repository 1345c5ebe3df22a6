"""The two operators that are tuned: one product each, whose result is contiguous and has no gradient.

No kernel is a default, since on aligned problems the vendor's win or tie. Padding may be. Times are in microseconds,
and the rates come from PyTorch's own calls on an H200, in bfloat16.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import tried
from hotops.ops.core.contract import Op
from hotops.ops.gemm.candidates import (
    PADDED,
    Padded,
    dequantized_product,
    kernel_candidates,
    libraries,
    reference_product,
    reference_scaled_product,
)
from hotops.ops.gemm.plan import Problem, kernel_obstacle, problem_of, scaled_problem_of
from hotops.runtime import blas, device
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import any_autocast, autocast_dtype
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.host_cost import BYTES_A_MICROSECOND, Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near

ALIGNED_FLOPS, ODD_FLOPS = 700e6, 120e6
"""Large products reached 780 TFLOP/s, and those with an odd size 80 to 120."""
EVEN_FLOPS = 220e6
"""For sizes that are even but not aligned. They reached 180 to 220."""
DENSE_COPY_BYTES, STRIDED_COPY_BYTES = 2.8e6, 1.8e6
"""Read and written."""
COPY_LAUNCH = 2

UNTUNED = "the vendor's library is the default until the problem is tuned"


class GemmArgs(NamedTuple):
    """[m, k] by [k, n], or a batch of both, with any strides. The bias is [n]."""

    a: Tensor
    b: Tensor
    bias: Tensor | None


class ScaledGemmArgs(NamedTuple):
    """As for `torch._scaled_mm`."""

    a: Tensor
    b: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None
    out_dtype: torch.dtype
    use_fast_accum: bool


def switches(a: torch.Tensor) -> tuple[Any, ...]:
    """The settings that a product depends on."""
    return torch.is_grad_enabled(), any_autocast() and autocast_dtype(a), blas.may_use_tf32(), blas.may_split_sums()


class _Product(Op[Problem]):
    version, is_pass, takes_images = 1, True, False

    def kernel_obstacle(self, problem: Problem) -> str | None:
        return kernel_obstacle(problem)

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        a, b, out = problem.matrices
        kind = ["tf32" if problem.tf32 else " to ".join(dict.fromkeys(dtype_name(each.dtype) for each in (a, out)))]
        if problem.scaling:
            kind += [f"by {dtype_name(b.dtype)}", problem.scaling, "fast sums" * problem.fast_sums]
        kind += [f"{a.order} by {b.order}", f"aligned to {a.vector} {b.vector} {out.vector}"]
        kind += ["batched" * problem.is_batched, "bias" * problem.has_bias]
        sizes = [f"{name} ~{near(size)}" for name, size in zip(("batch", "m", "n", "k"), problem.sizes, strict=True)]
        return kind + sizes[not problem.is_batched :]


class _Gemm(_Product):
    name, Args = "gemm", GemmArgs
    reference = staticmethod(reference_product)

    def key(self, *args: Any) -> tuple[Any, ...]:
        return fingerprints(*args), switches(args[0])

    def problem(self, *args: Any) -> Problem:
        return problem_of(*args)

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        offered = kernel_candidates(problem) | {PYTORCH: self.reference}
        if problem.device.type == "cuda":
            offered |= libraries()
        if not (problem.is_aligned or kernel_obstacle(problem)):
            offered[PADDED] = Padded(problem)
        return offered

    def prefers_pytorch(self, problem: Problem) -> str:
        return "the vendor's fast kernels need aligned sizes" if _padding_saves(problem) > 0 else UNTUNED

    def composition(self, problem: Problem) -> str:
        return PADDED if not kernel_obstacle(problem) and _padding_saves(problem) > 0 else PYTORCH

    def saving(self, problem: Problem) -> float:
        return _padding_saves(problem)

    def host_work(self, problem: Problem, candidate: str) -> Work:
        """Padding copies both operands and the result."""
        return Work(launches=3 * (candidate == PADDED), calls=0)


class _ScaledGemm(_Product):
    name, Args = "scaled_gemm", ScaledGemmArgs
    reference = staticmethod(reference_scaled_product)

    def exact(self, *args: Any) -> Any:
        return dequantized_product(*args)

    def key(self, *args: Any) -> tuple[Any, ...]:
        return fingerprints(*args[:5]), repr(args[5:]), torch.is_grad_enabled()

    def problem(self, *args: Any) -> Problem:
        """Which formats, biases and outputs go together varies by GPU and release, so PyTorch tries a corner."""
        problem = scaled_problem_of(*args)
        a, b, scale_a, scale_b, bias, *settings = args
        scales = (scale_a[:16], scale_b[:, :16]) if problem.scaling == "row-wise" else (scale_a, scale_b)
        tried(lambda: self.reference(a[:16], b[:, :16], *scales, bias if bias is None else bias[:16], *settings))
        return problem

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return kernel_candidates(problem) | {PYTORCH: self.reference}

    def prefers_pytorch(self, problem: Problem) -> str:
        return UNTUNED

    def made_realistic(self, args: Arguments) -> Arguments:
        for scale in args[2:4]:
            scale.abs_().add_(0.25).div_(4)
        return args


def _padding_saves(problem: Problem) -> float:
    """A low estimate, for the GPUs and dtypes that the rates hold for."""
    if problem.is_aligned or problem.a.dtype.itemsize != 2 or not device.facts(problem.device).multiplies_from_shared:
        return 0
    if any(each.order == "scattered" for each in problem.matrices) or 1 in problem.sizes[1:]:
        return 0  # PyTorch copies such an operand itself, and has other kernels for vectors
    padded = Padded(problem)
    copies = [(problem.out.nbytes, False)] * (padded.cut is not None)
    for matrix, pad in zip(problem.matrices, padded.pads, strict=False):
        copies += [(matrix.nbytes, matrix.is_aligned)] * (pad is not None)
    cost = sum(COPY_LAUNCH + 2 * size / (DENSE_COPY_BYTES if dense else STRIDED_COPY_BYTES) for size, dense in copies)
    rate = ODD_FLOPS if any(each.vector == 1 for each in problem.matrices) else EVEN_FLOPS
    return least_time(problem, rate) - least_time(problem) - cost


def least_time(problem: Problem, flops: float = ALIGNED_FLOPS) -> float:
    traffic = sum(each.nbytes for each in problem.matrices)
    return max(2 * math.prod(problem.sizes) / flops, traffic / BYTES_A_MICROSECOND)


GEMM, SCALED_GEMM = _Gemm(), _ScaledGemm()
