"""A dense convolution's passes, as operators. Each is tuned alone, and the vendor's call is a candidate.

Two are enough: the input's gradient is the transposed convolution, with its other users' gradient as the residual.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.checks import matches, require
from hotops.ops.core.contract import Op, window_text
from hotops.ops.core.convolution.per_pass import VENDOR_WINS
from hotops.ops.core.convolution.reference import on_tf32
from hotops.ops.dense import rule, sliding, tiles
from hotops.ops.dense.candidates import Convolution, Correlation, FusedVendorConvolution, VendorConvolution
from hotops.ops.dense.plan import Call, Problem, problem_of
from hotops.runtime import device
from hotops.runtime.layouts import exactly_strided, gradient_strides
from hotops.tuner.arguments import Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near

EPILOGUE = "triton-epilogue"
"""The vendor's convolution, and then one kernel for all that follows it."""
FUSED = "cudnn-fused"

_convolution_backward = torch.ops.aten.convolution_backward.default


class _Pass(Op[Problem]):
    is_pass = True

    def host_work(self, problem: Problem, candidate: str) -> Work:
        """Another layout copies both operands and the result."""
        return Work(launches=3 * problem.contiguous, calls=0)

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        geometry = problem.geometry
        sizes, _, *columns = zip(*geometry.spans, strict=True)
        kind = ["transposed" * geometry.transposed, window_text("kspd", columns), "+".join(problem.epilogue.steps)]
        kind += ["kept" * problem.epilogue.keeps]
        kind += ["tf32" if problem.tf32 else dtype_name(geometry.dtype), "contiguous" * problem.contiguous]
        pixels = near(geometry.batch * math.prod(sizes))
        return [*kind, f"{geometry.inputs} to {geometry.outputs} channels, ~{pixels} pixels"]

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        return Checker(self.reference, partial(on_tf32, baseline) if problem.tf32 else baseline, axis=None)


class _Convolve(_Pass):
    name, version, Args = "dense_convolve", 1, Call

    def reference(self, *args: Any) -> Any:
        return Call(*args).result()

    def problem(self, *args: Any) -> Problem:
        return problem_of(Call(*args))

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        offered = tiles.convolving(problem)
        found: dict[str, Candidate] = {name: Convolution(problem, tile) for name, tile in offered.items()}
        if problem.epilogue.steps and not problem.contiguous:
            found[EPILOGUE] = VendorConvolution(problem)
        if rule.vendor_fuses(problem):
            found[FUSED] = FusedVendorConvolution(problem)
        return _with_sliding(found, problem, sliding.convolving) | {PYTORCH: self.reference}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return None if device.interpreting() or rule.convolving(problem) > 0 else VENDOR_WINS

    def composition(self, problem: Problem) -> str:
        if rule.vendor_fuses(problem):
            return FUSED
        return EPILOGUE if problem.epilogue.steps and not problem.contiguous else PYTORCH

    def saving(self, problem: Problem) -> float:
        return max(0, rule.convolving(problem)) + rule.fusing(problem)


class Correlated(NamedTuple):
    """The arguments of a weight's gradient. A transposed convolution's has its input and its gradient swapped."""

    x: Tensor
    grad: Tensor
    weight: Tensor
    stride: Any
    padding: Any
    dilation: Any


class _Correlate(_Pass):
    name, version, Args = "dense_correlate", 1, Correlated

    def reference(self, *args: Any) -> Tensor:
        """It has the weight's strides, or DistributedDataParallel would copy it."""
        x, grad, weight, *settings = args
        zeros, wanted = (0,) * (x.dim() - 2), (False, True, False)
        _, found, _ = _convolution_backward(grad, x, weight, None, *settings, False, zeros, 1, wanted)
        return found if found.stride() == weight.stride() else exactly_strided(found, gradient_strides(weight))

    def problem(self, *args: Any) -> Problem:
        x, grad, weight, *settings = args
        problem = problem_of(Call(x, weight, None, None, *settings))
        require(matches(grad, problem.geometry.target_shape, x.dtype, x.device), "the gradient does not fit")
        return problem

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        kernels: dict[str, Candidate] = {"triton": Correlation(problem, tiles.correlating(problem))}
        return _with_sliding(kernels, problem, sliding.correlating) | {PYTORCH: self.reference}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return None if device.interpreting() or self.saving(problem) > 0 else VENDOR_WINS

    def saving(self, problem: Problem) -> float:
        return rule.correlating(problem)


def _with_sliding(
    found: dict[str, Candidate], problem: Problem, build: Callable[[Problem], Candidate]
) -> dict[str, Candidate]:
    window = {sliding.SLIDING: build(problem)} if problem.suits_sliding_window else {}
    return window | found if rule.slides(problem) else found | window


CONVOLVE, CORRELATE = _Convolve(), _Correlate()
