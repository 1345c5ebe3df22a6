"""Nearest and linear resizing, written straight into the `cat` that follows it. Its backward is deterministic."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from hotops.ops.core.contract import Op, optional
from hotops.ops.upsample.candidates import kernels_for
from hotops.ops.upsample.plan import Call, Problem, problem_of
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import any_autocast, autocast_dtype, is_deterministic
from hotops.tuner.arguments import Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near

SAVING = 3
"""Microseconds on the device for 2^20 elements of output, for each tap along an axis and each direction."""


class _Upsample(Op[Problem]):
    name, version = "upsample", 1
    Args = Call
    keeps_layout = True

    def reference(self, *args: Any) -> Any:
        return Call(*args).result()

    def describe(self, *args: Any) -> str:
        return self.name + "+cat" * (len(Call(*args).pieces) > 1)

    def key(self, *args: Any) -> Hashable:
        call = Call(*args)
        modes = torch.is_grad_enabled(), any_autocast() and autocast_dtype(call.x), is_deterministic()
        return fingerprints(*call.pieces), len(call.before), repr(call[1:6]), call.dtype, modes

    def problem(self, *args: Any) -> Problem:
        return problem_of(Call(*args))

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {**kernels_for(problem), PYTORCH: self.reference}

    def saving(self, problem: Problem) -> float:
        return SAVING * problem.taps * (1 + any(problem.needs_grad)) * math.prod(problem.output.shape) / 2**20

    def host_work(self, problem: Problem, candidate: str) -> Work:
        others = len(problem.pieces) - 1
        return Work(any(problem.needs_grad), launches=others, replaced=others > 0)

    def family(self, problem: Problem, signature: Signature) -> tuple[str, str]:
        x, output = problem.pieces[problem.resized], problem.output
        kind = [problem.mode, f"{dtype_name(x.dtype)} to {dtype_name(output.dtype)}"]
        kind += ["contiguous" * (not x.channels_last), "grad" * problem.needs_grad[problem.resized]]
        pixels = f"~{near(x.samples * x.pixels)} to ~{near(x.samples * output.pixels)} pixels"
        return ", ".join(filter(None, kind)), f"{x.channels} of {output.channels} channels, {pixels}"

    def exact(self, *args: Any) -> Any:
        """Without the final cast, which would round float64."""
        return Call(*args)._replace(dtype=None).result()

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        return Checker(self.exact, baseline, axis=None if len(problem.pieces) > 1 else 1)


UPSAMPLE = optional(_Upsample())
