"""A convolution's three problems. Each is tuned alone, and the vendor's call is a candidate for each."""

import math
from typing import Any

import torch

from hotops.ops.conv import rule, vendor
from hotops.ops.conv.geometry import Pass
from hotops.ops.conv.plans import Convolution, WeightGradient
from hotops.ops.conv.problem import Problem, problem_of
from hotops.ops.conv.reference import reference_for
from hotops.ops.conv.tiles import tiles
from hotops.ops.conv.work import Tile
from hotops.ops.support import require, require_plain
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import convolution_switches
from hotops.tuner.arguments import Candidate
from hotops.tuner.operator import PYTORCH, Operator
from hotops.tuner.reference import Reference
from hotops.tuner.signature import Signature, dtype_name, near

SETTINGS = 4
"""Every pass's arguments are tensors, and then this many of `Settings`."""


class PassOperator(Operator[Problem]):
    """Its tensors are `x, weight, bias` forward, `grad, x, weight` for the input, and all four for the weight."""

    def __init__(self, which: Pass, stock: Candidate) -> None:
        self.name, self._which, self._stock = f"conv_{which}", which, stock
        super().__init__()

    def stock(self, *args: Any) -> Any:
        return self._stock(*args)

    def key(self, *args: Any) -> tuple[Any, ...]:
        return fingerprints(*args[:-SETTINGS]), args[-SETTINGS:], torch.is_grad_enabled(), convolution_switches()

    def problem(self, *args: Any) -> Problem:
        if self._which == "forward":
            return problem_of(*args)
        grad, x, weight = args[:3]
        bias = args[3] if self._which == "weight_grad" else None
        problem = problem_of(x, weight, bias, *args[-SETTINGS:])
        require_plain(grad)
        expected = problem.geometry.output_shape, x.dtype, x.device
        require((grad.shape, grad.dtype, grad.device) == expected, "the gradient does not fit the output")
        return problem

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        offered = tiles(problem.geometry, self._which)
        return {name: self._kernel(problem, tile) for name, tile in offered.items()} | {PYTORCH: self.stock}

    def _kernel(self, problem: Problem, tile: Tile) -> Candidate:
        if self._which == "weight_grad":
            return WeightGradient(problem, tile)
        plan = Convolution(problem, tile, transposed=self._which == "input_grad")
        return plan.forward if self._which == "forward" else plan.input_gradient

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return rule.reason_to_hand_over(problem.geometry, self._which)

    def prefers_pytorch_eagerly(self, problem: Problem) -> str | None:
        return (
            "so short a call costs the host less in PyTorch" if rule.is_short(problem.geometry, self._which) else None
        )

    def family(self, problem: Problem, signature: Signature) -> tuple[str, str]:
        geometry = problem.geometry
        _, *columns, extra = zip(*geometry.axes, strict=True)
        window = " ".join(letter + "x".join(map(str, each)) for letter, each in zip("kspd", columns, strict=True))
        kind = [window, "same" * any(extra), f"{geometry.group_in} to {geometry.group_out} a group"]
        kind += ["tf32" if geometry.tf32 else dtype_name(geometry.dtype), "contiguous" * geometry.planar]
        kind += [f"{dtype_name(problem.weight_dtype)} weight" * (problem.weight_dtype != geometry.dtype)]
        kind += ["bias" * (problem.bias_dtype is not None)]
        pixels = math.prod(geometry.input_shape) // geometry.input_shape[1]
        size = f"{geometry.groups} groups, ~{near(pixels)} pixels, width ~{near(geometry.axes[-1].size)}"
        return ", ".join(filter(None, kind)), size

    def reference(self, problem: Problem, baseline: Candidate, device: torch.device) -> Reference:
        return reference_for(problem, self._stock, baseline, weight_at=1 if self._which == "forward" else 2)


FORWARD = PassOperator("forward", vendor.forward)
INPUT_GRAD = PassOperator("input_grad", vendor.input_gradient)
WEIGHT_GRAD = PassOperator("weight_grad", vendor.weight_gradient)
