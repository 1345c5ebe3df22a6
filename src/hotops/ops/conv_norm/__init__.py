"""A dense convolution and the batch norm after it, with the convolution's output never stored."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv_norm.candidates import ConvNorm, DenseConvNorm
from hotops.ops.conv_norm.plan import FIELDS, Args, Problem, as_dense, convolved, offers, problem_of, read, streams
from hotops.ops.core.contract import APART, Fusion, Op, gradients_text, window_text
from hotops.ops.dense import rule
from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm.reference import ill_conditioned
from hotops.runtime import device
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import any_autocast, autocast_dtype, convolution_switches
from hotops.tuner import scratch
from hotops.tuner.arguments import Arguments, Candidate, map_tensors
from hotops.tuner.checking import Checker
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.scratch import spread_channels
from hotops.tuner.signature import Signature, dtype_name, near

OUTPUTS_AN_INPUT = 1 << 17
"""Values of output for each input channel, from which training repays its small launches."""
DEEPEST = 512
"""Input channels, above which the vendor's product gains more than a pass of the norm costs."""
FILLS_THE_DEVICE = 1 << 22
"""Values of output. With fewer, the vendor splits a deep product to keep the processors busy."""
FEW_OUTPUTS = 1 << 20
"""With fewer, a program that keeps its weights has no second tile to use them on."""
NEARER = 1.0
"""`spread_channels` leaves means up to 4 deviations from zero. With this subtracted, they lie within 2."""
FURTHER = 4.0
"""Puts the last channel's mean 10 deviations away."""


class _ConvBatchNorm(Fusion[Problem]):
    """Its candidates are the fused kernels, and its two steps apart."""

    name, version, baseline = "conv_batch_norm", 2, APART
    Args = Args
    mutates, keeps_layout = BATCH_NORM.mutates, True

    def written(self, args: Sequence[Any]) -> list[Any]:
        return BATCH_NORM.written(args[FIELDS - 1 :])

    def reference(self, *args: Any) -> Any:
        return BATCH_NORM.reference(*convolved(args))

    def apart(self, *args: Any, through: Callable[[Op[Any]], Candidate] = lambda operator: operator) -> Any:
        return through(BATCH_NORM)(torch.conv2d(*args[:FIELDS]), *args[FIELDS:])

    def describe(self, *args: Any) -> str:
        return "conv2d+batch_norm" + read(args)[1].suffix

    def key(self, *args: Any) -> tuple[Any, ...]:
        convolution = fingerprints(*args[:3]), args[3:FIELDS], any_autocast() and autocast_dtype(args[0])
        return convolution, convolution_switches(), BATCH_NORM.key(None, *args[FIELDS:])

    def problem(self, *args: Any) -> Problem:
        return problem_of(args)

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        kernels: dict[str, Candidate] = {name: ConvNorm(problem, tiles) for name, tiles in offers(problem).items()}
        if dense := as_dense(problem):
            other: dict[str, Candidate] = {"triton-dense": DenseConvNorm(problem, dense)}
            kernels = other | kernels if _is_dense_faster(problem) else kernels | other
        return {**kernels, APART: self.apart, PYTORCH: self.reference}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        """The limits come from ResNet's and MobileNet's layers on an H100."""
        if device.interpreting() or _is_dense_faster(problem):
            return None
        pixels, outputs, inputs = problem.extent
        if problem.has_window:
            return "the vendor's convolution is faster for a filter with a window"
        if not streams(problem):
            is_shallow = inputs <= DEEPEST and not problem.norm.residual
            pays = problem.on_hopper and is_shallow and pixels * outputs >= FILLS_THE_DEVICE
            return None if pays and not problem.norm.training else "the vendor's product is faster for so many inputs"
        if problem.norm.training and pixels * outputs < OUTPUTS_AN_INPUT * max(inputs, 128):
            return "the output is too small to repay the covariances"
        return None

    def host_work(self, problem: Problem, candidate: str) -> Work:
        """Apart, it is a norm of three launches. The kernels also replace the convolution, and train in three more."""
        apart = BATCH_NORM.host_work(problem.norm, "triton-3")
        if candidate == APART:
            return apart
        return apart._replace(launches=apart.launches + 3 * problem.norm.training, replaced=apart.replaced + 1)

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        (pixels, outputs, inputs), (convolution, call) = problem.extent, read(signature.args)
        _, *columns = zip(*problem.axes, strict=True)
        window = window_text("kspd", columns)
        gradients = gradients_text(x=convolution.x, conv=convolution.weight, weight=call.weight)
        mode = ("training" if call.training else "eval") + call.suffix
        kind = [window, "bias" * problem.has_bias, mode, "forked" * call.fork, dtype_name(problem.norm.dtype)]
        return [*kind, gradients, f"{inputs} to {outputs} channels, ~{near(pixels)} pixels"]

    def made_realistic(self, args: Arguments) -> Arguments:
        """Candidates are timed on it too, so it keeps off the slow routes that a network's data seldom takes."""
        convolution, call = read(args)
        spread_channels([convolution.x], call.running_var)
        convolution.x.detach().sub_(NEARER)
        convolution.weight.detach().div_(math.sqrt(convolution.weight[0].numel()))
        return args

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        """What is allowed goes by PyTorch's error, and not by that of the steps apart."""
        kind, dtype = TrainingChecker if problem.norm.training else Checker, problem.norm.dtype
        return kind(
            self.reference,
            self.reference,
            axis=None,
            ill_conditioned=lambda *args: ill_conditioned(convolved(args), None, dtype),
        )


def _is_dense_faster(problem: Problem) -> bool:
    pixels, outputs, _ = problem.extent
    is_short = pixels * outputs < (FEW_OUTPUTS if streams(problem) else FILLS_THE_DEVICE)
    dense = as_dense(problem) if problem.has_window or is_short else None
    return dense is not None and rule.convolving(dense, may_fuse=False) > 0


def make_dependent(x: Tensor, weight: Tensor, gap: float = 2**-5) -> None:
    """Leaves the last output channel only the small difference between two inputs."""
    with torch.no_grad():
        x[:, 1].mul_(gap).add_(x[:, 0])
        weight[-1], weight[-1, 0], weight[-1, 1] = 0, 1, -1


class TrainingChecker(Checker):
    """Random data would never take the routes for far means and ill-conditioned channels."""

    def fault(self, run: Candidate, args: Arguments, grads: Sequence[Tensor], *rest: Any, **named: Any) -> str | None:
        if found := super().fault(run, args, grads, *rest, **named):
            return found
        x, weight = map_tensors(scratch.copy, args[:2])
        x.detach()[:, -1].add_(FURTHER)
        make_dependent(x, weight)
        return super().fault(run, (x, weight, *args[2:]), grads, *rest, **named)


CONV_BATCH_NORM = _ConvBatchNorm()
