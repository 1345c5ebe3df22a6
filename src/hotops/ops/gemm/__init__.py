"""Matrix products. Each public call is up to three `products`, each of which is a problem for one of the `passes`."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.checks import require, require_kernels, require_plain, wanted_gradients
from hotops.ops.core.contract import PerPass, optional
from hotops.ops.gemm import products
from hotops.ops.gemm.passes import GEMM, SCALED_GEMM, ScaledGemmArgs, least_time, switches
from hotops.ops.gemm.plan import Problem
from hotops.ops.gemm.products import Multiply, Preparation, Whole, products_of
from hotops.runtime import blas
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import ORDINARY, any_autocast, autocast_dtype
from hotops.tuner import host_cost
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.dispatch import Parts
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import NoWork
from hotops.tuner.settings import current_backend
from hotops.tuner.signature import ALIGNMENT, near

P = TypeVar("P")
Number = int | float | complex

_RECIPES = {F.ScalingType.TensorWise: "TensorWise", F.ScalingType.RowWise: "RowWise"}
_UNSWIZZLED = None, F.SwizzleType.NO_SWIZZLE


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    return LINEAR(input, weight, bias)


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul`."""
    return MATMUL(input, other) if out is None else _unusual(torch.matmul, input, other, out=out)


def mm(input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """`torch.mm`."""
    if out is None and out_dtype is None:
        return MM(input, mat2)
    return _unusual(torch.mm, input, mat2, *_if_given(out_dtype), out=out)


def bmm(input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """`torch.bmm`."""
    if out is None and out_dtype is None:
        return BMM(input, mat2)
    return _unusual(torch.bmm, input, mat2, *_if_given(out_dtype), out=out)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *,
    beta: Number = 1, alpha: Number = 1, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.addmm`."""
    is_vector = isinstance(input, Tensor) and input.dim() == 1
    if is_vector and out is None and out_dtype is None and _is_one(beta) and _is_one(alpha):
        return ADDMM(mat1, mat2, input)
    return _unusual(torch.addmm, input, mat1, mat2, *_if_given(out_dtype), beta=beta, alpha=alpha, out=out)


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: F.ScalingType | list[F.ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: F.ScalingType | list[F.ScalingType],
    swizzle_a: F.SwizzleType | list[F.SwizzleType] | None = None,
    swizzle_b: F.SwizzleType | list[F.SwizzleType] | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: list[int] | tuple[int, ...] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_mm`."""
    is_plain = swizzle_a in _UNSWIZZLED and swizzle_b in _UNSWIZZLED and contraction_dim in ((), [])
    if (
        is_plain
        and isinstance(scale_recipe_a, F.ScalingType)
        and scale_recipe_a in _RECIPES
        and scale_recipe_a == scale_recipe_b
    ):
        recipe = _RECIPES[scale_recipe_a]
        return SCALED_MM(mat_a, mat_b, scale_a, scale_b, bias, output_dtype, use_fast_accum, recipe)
    scaling = scale_a, scale_recipe_a, scale_b, scale_recipe_b, swizzle_a, swizzle_b
    return _unusual(F.scaled_mm, mat_a, mat_b, *scaling, bias, output_dtype, contraction_dim, use_fast_accum)


def _unusual(function: Callable[..., Tensor], *args: Any, **keywords: Any) -> Tensor:
    """Bad arguments come first, with PyTorch's own error."""
    if torch.compiler.is_dynamo_compiling() or current_backend() != "triton":
        return function(*args, **keywords)
    function(*args, **{name: value for name, value in keywords.items() if name != "out"})
    raise NotImplementedError(
        f'the backend is "triton", but {function.__name__} has no kernel here: its options are unusual'
    )


def _is_one(factor: object) -> bool:
    return type(factor) in (int, float) and factor == 1


def _if_given(out_dtype: torch.dtype | None) -> Sequence[torch.dtype]:
    return () if out_dtype is None else (out_dtype,)


class Args(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None = None


class _Call(PerPass[P]):
    """Most calls go to PyTorch, so each has a `fast_key`. It begins with the operands' shapes and strides."""

    takes_images = False

    def __init__(self, name: str, function: Candidate) -> None:
        self.name, self.reference = name, function
        super().__init__()

    def near_key(self, fast_key: Any, args: Arguments) -> Hashable:
        return (_rounded(args[0]), _rounded(args[1]), fast_key[4:]) if blas.may_split_sums() else None


def _rounded(operand: Tensor) -> Hashable:
    """Its sizes as results round them, stacked or batched, and its order and alignment."""
    batch, matrix = math.prod(operand.shape[:-2]), operand.shape[-2:]
    sizes = batch, batch * math.prod(matrix[:-1]), *matrix
    step = ALIGNMENT // operand.itemsize
    alignments = [(min(each, 2), math.gcd(each, step)) for each in (*matrix, *operand.stride())]
    return *map(near, sizes), *alignments, operand.is_contiguous()


class Product(_Call[Whole]):
    Args = Args

    def __init__(self, name: str, function: Candidate, form: products.Form) -> None:
        super().__init__(name, function)
        self._form = form

    def for_models(self) -> "Product":
        return optional(Product(self.name, self.reference, self._form))

    def fast_key(self, args: Arguments) -> Hashable:
        a, b, has_bias = args[0], args[1], len(args) > 2 and args[2] is not None
        if type(a) not in ORDINARY or type(b) not in ORDINARY:
            return None
        dtype = (any_autocast() and autocast_dtype(a)) or a.dtype
        tf32 = dtype is torch.float32 and blas.may_use_tf32()
        needs_grad = torch.is_grad_enabled() and (a.requires_grad, b.requires_grad)
        return (a.shape, a.stride(), b.shape, b.stride(), dtype, tf32, a.is_cuda, has_bias, needs_grad)

    def key(self, *args: Any) -> tuple[Any, ...]:
        return fingerprints(*args), args[0].layout, args[1].layout, switches(args[0])

    def problem(self, *args: Any) -> Whole:
        given = [*args[:2], *(bias for bias in args[2:] if bias is not None)]
        for tensor in given:
            require_plain(tensor)
            require(autocast_dtype(tensor) is autocast_dtype(args[0]), "the dtypes differ")
            if not tensor.numel():
                raise NoWork("an operand is empty")
        if not args[0].is_cuda:
            require_kernels(args[0].device)
        prepare = Preparation(self._form, autocast_dtype(args[0]))
        products, transposed = products_of(prepare, args)
        problems = {role: GEMM.problem(*each) for role, each in products.items()}
        return Whole(prepare, problems, transposed, differentiable=any(wanted_gradients(*given)))

    def parts(self, whole: Whole, args: Arguments) -> Parts:
        return {role: (GEMM, each) for role, each in products_of(whole.preparation, args)[0].items()}

    def candidates_by_role(self, whole: Whole) -> dict[str, dict[str, Candidate]]:
        return {role: GEMM.candidates(problem) for role, problem in whole.problems.items()}

    def assembled(self, whole: Whole, runs: dict[str, Candidate]) -> Candidate:
        is_long = least_time(whole.problems["forward"]) > host_cost.LONG
        return Multiply(whole, is_long or current_backend() == "triton", runs)

    def host_work(self, whole: Whole, candidate: str) -> Work:
        """Under autograd, Python makes about seven casts and views around the products in each direction."""
        return Work(whole.differentiable, replaced=-7 * whole.differentiable, by_pass=True)


class _ScaledProduct(_Call[Problem]):
    Args = NamedTuple("Args", [*ScaledGemmArgs.__annotations__.items(), ("recipe", str)])  # type: ignore[misc]

    def fast_key(self, args: Arguments) -> Hashable:
        a, b = args[0], args[1]
        if type(a) not in ORDINARY or type(b) not in ORDINARY:
            return None
        return a.shape, a.stride(), b.shape, b.stride(), a.dtype, b.dtype, a.is_cuda, args[4] is None, args[5:]

    def key(self, *args: Any) -> tuple[Any, ...]:
        return SCALED_GEMM.key(*args)

    def problem(self, *args: Any) -> Problem:
        problem = SCALED_GEMM.problem(*args[:-1])
        require((problem.scaling == "row-wise") == (args[-1] == "RowWise"), "the scales do not fit their recipe")
        if not args[0].is_cuda:
            require_kernels(args[0].device)
        return problem

    def parts(self, problem: Problem, args: Arguments) -> Parts:
        return {"forward": (SCALED_GEMM, args[:-1])}

    def candidates_by_role(self, problem: Problem) -> dict[str, dict[str, Candidate]]:
        return {"forward": SCALED_GEMM.candidates(problem)}

    def assembled(self, problem: Problem, runs: dict[str, Candidate]) -> Candidate:
        return runs["forward"]


def _scaled_mm(*args: Any) -> Tensor:
    a, b, scale_a, scale_b, bias, dtype, fast, name = args
    recipe = getattr(F.ScalingType, name)
    return F.scaled_mm(a, b, scale_a, recipe, scale_b, recipe, bias=bias, output_dtype=dtype, use_fast_accum=fast)


def _addmm(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, a, b)


LINEAR = Product("linear", F.linear, products.of_linear)
MATMUL = Product("matmul", torch.matmul, products.of_matmul)
MM = Product("mm", torch.mm, products.of_matrices)
ADDMM = Product("addmm", _addmm, products.of_matrices)
BMM = Product("bmm", torch.bmm, products.of_batches)
SCALED_MM = _ScaledProduct("scaled_mm", _scaled_mm)
