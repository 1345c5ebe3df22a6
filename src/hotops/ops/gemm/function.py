"""The products' public functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.gemm import operators
from hotops.tuner.settings import current_backend

Number = int | float | complex

_RECIPES = {F.ScalingType.TensorWise: "TensorWise", F.ScalingType.RowWise: "RowWise"}
_UNSWIZZLED = None, F.SwizzleType.NO_SWIZZLE


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    return operators.LINEAR(input, weight, bias)


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul`."""
    return operators.MATMUL(input, other) if out is None else _unusual(torch.matmul, input, other, out=out)


def mm(input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """`torch.mm`."""
    if out is None and out_dtype is None:
        return operators.MM(input, mat2)
    return _unusual(torch.mm, input, mat2, *_if_given(out_dtype), out=out)


def bmm(input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """`torch.bmm`."""
    if out is None and out_dtype is None:
        return operators.BMM(input, mat2)
    return _unusual(torch.bmm, input, mat2, *_if_given(out_dtype), out=out)


def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.addmm`."""
    is_vector = isinstance(input, Tensor) and input.dim() == 1
    if is_vector and out is None and out_dtype is None and _is_one(beta) and _is_one(alpha):
        return operators.ADDMM(mat1, mat2, input)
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
        return operators.SCALED_MM(mat_a, mat_b, scale_a, scale_b, bias, output_dtype, use_fast_accum, recipe)
    scaling = scale_a, scale_recipe_a, scale_b, scale_recipe_b, swizzle_a, swizzle_b
    return _unusual(F.scaled_mm, mat_a, mat_b, *scaling, bias, output_dtype, contraction_dim, use_fast_accum)


def _unusual(stock: Callable[..., Tensor], *args: Any, **keywords: Any) -> Tensor:
    """Bad arguments come first, with PyTorch's own error."""
    if torch.compiler.is_dynamo_compiling() or current_backend() != "triton":
        return stock(*args, **keywords)
    stock(*args, **{name: value for name, value in keywords.items() if name != "out"})
    raise NotImplementedError(
        f'the backend is "triton", but {stock.__name__} has no kernel here: its options are unusual'
    )


def _is_one(factor: object) -> bool:
    return type(factor) in (int, float) and factor == 1


def _if_given(out_dtype: torch.dtype | None) -> Sequence[torch.dtype]:
    return () if out_dtype is None else (out_dtype,)
