"""Layer norm, with the casts that autocast would put on either side of it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.contract import Op, optional
from hotops.ops.layer_norm.candidates import LayerNorm
from hotops.ops.layer_norm.plan import TILES, Args, Problem, problem_of
from hotops.runtime.layouts import is_free_of_overlap
from hotops.runtime.modes import any_autocast
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near

SAVING = 5
"""Microseconds on the device, for 2^20 elements."""


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    if torch.is_grad_enabled() and any_autocast() and isinstance(input, Tensor) and input.element_size() == 2:
        input = input.clone()  # PyTorch's backward keeps autocast's copy, so the caller is free to overwrite the input
    return LAYER_NORM(input, normalized_shape, weight, bias, eps, None)


class _LayerNorm(Op[Problem]):
    name, version, takes_images = "layer_norm", 1, False
    Args = Args

    def reference(self, *args: Any) -> Any:
        x, shape, weight, bias, eps, dtype = args
        if dtype is None:
            return F.layer_norm(x, shape, weight, bias, eps)
        weight, bias = (each if each is None else each.float() for each in (weight, bias))
        return F.layer_norm(x.float(), shape, weight, bias, eps).to(dtype)

    def exact(self, *args: Any) -> Any:
        return self.reference(*args[:-1], None)

    def problem(self, *args: Any) -> Problem:
        return problem_of(args)

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        kernels = {name: LayerNorm(problem, *tiles) for name, tiles in TILES.items()}
        return {**kernels, PYTORCH: self.reference}

    def saving(self, problem: Problem) -> float:
        """Each cast that the kernels spare saves the device as much again."""
        return SAVING * (problem.rows * problem.width << problem.casts) / 2**20

    def host_work(self, problem: Problem, candidate: str) -> Work:
        return Work(any(problem.needs_grad))

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        dtypes = " to ".join(dtype_name(each) for each in (problem.dtypes[0], problem.output_dtype) if each)
        kind = [dtypes, "casts" * bool(problem.casts), "grad" * problem.needs_grad[0]]
        kind += ["learns" * any(problem.needs_grad[1:])]
        return [*kind, f"width {problem.width}, ~{near(problem.rows)} rows"]

    def made_realistic(self, args: Arguments) -> Arguments:
        if is_free_of_overlap(args[0]):  # wide rows of standard normal values are normalised already
            args[0].detach().mul_(3).add_(2)
        return args


LAYER_NORM = _LayerNorm()
MODELS_LAYER_NORM = optional(_LayerNorm())
