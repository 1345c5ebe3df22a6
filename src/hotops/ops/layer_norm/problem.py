"""Which calls the kernels serve. PyTorch runs any other."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.support import FLOATS, MAX_PIXELS, is_list, require, require_floats, require_kernels, tried
from hotops.runtime.layouts import Shape
from hotops.tuner.arguments import Arguments

MAX_WIDTH = 8192
"""A program keeps whole rows in its registers, and in backward two sums for each column."""


@dataclass(frozen=True)
class Problem:
    shape: Shape
    normalized_shape: Shape
    eps: float
    dtypes: tuple[torch.dtype | None, ...]
    """Of the input, the weight and the bias. None for one that is absent."""
    learns: tuple[bool, ...]
    """Which of those get a gradient."""
    output_dtype: torch.dtype
    casts: int
    """Of the input and the output, those that PyTorch would copy to another dtype."""
    device: torch.device

    @property
    def width(self) -> int:
        return math.prod(self.normalized_shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.width


def stock(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, dtype: torch.dtype | None) -> Tensor:
    """With a `dtype`, it works in float32, as under autocast, and rounds the result to that."""
    if dtype is None:
        return F.layer_norm(x, shape, weight, bias, eps)
    weight, bias = (each if each is None else each.float() for each in (weight, bias))
    return F.layer_norm(x.float(), shape, weight, bias, eps).to(dtype)


def problem_of(args: Arguments) -> Problem:
    x, shape, weight, bias, eps, dtype = args
    require_floats(x)
    require_kernels(x.device)
    require(is_list(shape) and shape and all(type(size) is int for size in shape), "the normalized shape is unusual")
    require(x.shape[-len(shape) :] == tuple(shape), "the normalized shape does not fit the input")
    for each in (weight, bias):
        if each is not None:
            require_floats(each)
            require((each.shape, each.device) == (tuple(shape), x.device), "a parameter does not fit the input")
    require(type(eps) in (int, float) and abs(eps) < 2**30, "eps is unusual")
    require(dtype is None or dtype in FLOATS, f"there is no kernel for {dtype}")

    dtypes = tuple(each if each is None else each.dtype for each in (x, weight, bias))
    learns = tuple(each is not None and each.requires_grad and torch.is_grad_enabled() for each in (x, weight, bias))
    working = torch.float32 if dtype else _pytorchs_dtype(x, weight, bias)
    output = dtype or working
    casts = (x.dtype != working) + (output != working)
    problem = Problem(tuple(x.shape), tuple(shape), float(eps), dtypes, learns, output, casts, x.device)
    require(problem.width <= MAX_WIDTH, f"a row has more than {MAX_WIDTH} elements")
    require(problem.rows <= MAX_PIXELS, "the rows are too many to count in 32 bits")
    return problem


def _pytorchs_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """What autocast does, and which dtypes may be mixed, depends on the device. So one element is tried."""
    x, (weight, bias) = x.new_empty(1), (each if each is None else each.new_empty(1) for each in parameters)
    return tried(lambda: stock(x, (1,), weight, bias, 1.0, None), "PyTorch does not mix these dtypes").dtype
