"""Group norm and instance norm, with what surrounds them: see `Call`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.activations import ACTIVATIONS, near_kinks, split_activation
from hotops.ops.core.contract import Op, optional
from hotops.ops.group_norm.candidates import kernels_for
from hotops.ops.group_norm.plan import FIELDS, OPERANDS, STATISTICS, Call, Problem, problem_of
from hotops.ops.norm import batch_norm_act
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.dispatch import Choice
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.scratch import spread_channels
from hotops.tuner.signature import Signature, dtype_name, near

SAVING = 8
"""Microseconds on the device, for 2^20 contiguous elements in forward. PyTorch copies channels-last ones."""
MIN_PIXELS = 8


def group_norm_act(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.group_norm(x, ...))`, in the layout of `x`.

    `activation` is as for `batch_norm_act`.
    """
    fused, rest = split_activation(activation)
    if num_groups is None:  # which the operator would take for instance norm
        return F.group_norm(x, num_groups, weight, bias, eps)
    return rest(GROUP_NORM(*Call(x, num_groups, weight, bias, eps, fused)))


def instance_norm_act(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.instance_norm(input, ...))`, in the layout of `input`."""
    fused, rest = split_activation(activation)
    statistics: dict[str, Any] = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum}
    if use_input_stats is True:
        return rest(GROUP_NORM(*Call(input, None, weight, bias, eps, fused, **statistics)))
    vectors = running_mean, running_var, *(each for each in (weight, bias) if each is not None)
    fits = all(isinstance(each, Tensor) and each.shape == input.shape[1:2] for each in vectors)
    if use_input_stats is False and fits and suits_batch_norm(eps):
        return batch_norm_act(input, running_mean, running_var, weight, bias, False, momentum, eps, activation)
    z = F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return rest(ACTIVATIONS[fused](z, 0.01) if fused else z)


def suits_batch_norm(eps: object) -> bool:
    """Some releases refuse an eps of zero there, which instance norm takes."""
    return isinstance(eps, float) and eps > 0


class _GroupNorm(Op[Problem]):
    name, version = "group_norm", 1
    Args = Call
    mutates, keeps_layout = STATISTICS, True

    def reference(self, *args: Any) -> Any:
        return Call(*args[:FIELDS]).result()

    def exact(self, *args: Any) -> Any:
        """For float64, which is not to be rounded, and should not find noise where a gradient is zero."""
        call = Call(*args)._replace(dtype=None)
        if call.groups in (None, call.x.shape[1]):
            bias, shift = (each if each is None else each * 0 for each in (call.input_bias, call.input_shift))
            call = call._replace(input_bias=bias, input_shift=shift)
        return call.result()

    def describe(self, *args: Any) -> str:
        return Call(*args[:FIELDS]).name

    def choose(self, args: Arguments) -> Choice:
        return super().choose(args[:FIELDS])

    def problem(self, *args: Any) -> Problem:
        return problem_of(Call(*args))

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {**kernels_for(problem), PYTORCH: self.reference}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return "with so few pixels, the statistics outweigh the input" if problem.images.pixels < MIN_PIXELS else None

    def saving(self, problem: Problem) -> float:
        passes = (1 + 2 * any(problem.needs_grad)) * (1 + problem.images.channels_last)
        return SAVING * passes * math.prod(problem.images.shape) / 2**20

    def host_work(self, problem: Problem, candidate: str) -> Work:
        fused = bool(problem.activation) + problem.images.channels_last + sum(map(bool, problem.dtypes[4:]))
        launches = kernels_for(problem)[candidate].LAUNCHES - 1
        return Work(any(problem.needs_grad), launches, fused + problem.has("residual"))

    def family(self, problem: Problem, signature: Signature) -> tuple[str, str]:
        images = problem.images
        gradients = "+".join(name for name, needs_grad in zip(OPERANDS, problem.needs_grad, strict=True) if needs_grad)
        dtypes = f"{dtype_name(images.dtype)} to {dtype_name(problem.out_dtype)}"
        layout = "channels-last" if images.channels_last else "contiguous"
        pixels = f"~{near(images.pixels)} pixels, {min(images.pixels & -images.pixels, 8)} aligned"
        return (
            f"{Call(*signature.args).name}, {dtypes}, {layout}, grad {gradients or 'none'}",
            f"~{near(images.samples)} samples, {images.channels} channels in groups of {problem.group}, {pixels}",
        )

    def made_realistic(self, args: Arguments) -> Arguments:
        spread_channels([args[0]], Call(*args).running_var)
        return args

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        def some_groups(*args: Any) -> Call:
            call = Call(*args)
            return call._replace(groups=call.groups and call.x.shape[1] // problem.group, dtype=None)

        def ill_conditioned(*args: Any) -> Tensor:
            return near_kinks(some_groups(*args).before_activation(), problem.activation, problem.images.dtype)

        return Checker(
            lambda *args: self.exact(*some_groups(*args)), baseline, unit=problem.group, ill_conditioned=ill_conditioned
        )


GROUP_NORM = _GroupNorm()
MODELS_GROUP_NORM = optional(_GroupNorm())
