"""A network's first convolution, whose few input channels the vendor's kernels are not made for."""

import math
from typing import Any

import torch

from hotops.ops.core.activations import ACTIVATIONS
from hotops.ops.core.contract import Op, window_text
from hotops.ops.stem.candidates import StemConv
from hotops.ops.stem.plan import Call, Problem, problem_of
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import any_autocast, autocast_dtype, convolution_switches
from hotops.tuner.arguments import Candidate
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near

SAVING = 10
"""Microseconds on the device, for 2^20 outputs."""


class _StemConv(Op[Problem]):
    name, version, is_optional = "stem_conv", 1, True
    Args = Call

    def reference(self, *args: Any) -> torch.Tensor:
        call, z = Call(*args), torch.conv2d(*args[:6])
        return ACTIVATIONS[call.activation](z, call.slope) if call.activation else z

    def describe(self, *args: Any) -> str:
        return "+".join(filter(None, ("conv2d", Call(*args).activation)))

    def key(self, *args: Any) -> tuple[Any, ...]:
        autocast = any_autocast() and autocast_dtype(args[0])
        # Only captured calls come here, and capture has refused a stride of 2.0, which would equal 2.
        window = [tuple(each) if type(each) is list else each for each in args[3:]]
        return fingerprints(*args[:3]), *window, torch.is_grad_enabled(), autocast, convolution_switches()

    def problem(self, *args: Any) -> Problem:
        return problem_of(Call(*args))

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {"triton": StemConv(problem), PYTORCH: self.reference}

    def saving(self, problem: Problem) -> float:
        return SAVING * math.prod(problem.output_shape) / 2**20

    def host_work(self, problem: Problem, candidate: str) -> Work:
        """Forward packs the images and casts the weight. Backward sums the partial gradients and casts them."""
        return Work(problem.differentiable, launches=2)

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        (batch, outputs, *sizes), (_, *columns, _) = problem.output_shape, zip(*problem.axes, strict=True)
        window = window_text("ksp", columns)
        kind = [window, "bias" * problem.has_bias, problem.activation, dtype_name(problem.dtype)]
        kind += ["grad" * problem.differentiable]
        return [*kind, f"{problem.input_shape[1]} to {outputs} channels, ~{near(batch * math.prod(sizes))} pixels"]


STEM_CONV = _StemConv()
