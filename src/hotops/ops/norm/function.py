"""Batch norm's public functions, and their autograd."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.norm import differentiable
from hotops.ops.norm.plans import Plan, plans, prefers_pytorch
from hotops.ops.norm.problem import Call, Problem, problem_of
from hotops.runtime.layouts import aligned, fingerprints, with_strides
from hotops.runtime.modes import backward_needs_pytorch, direct_apply, is_plain
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.operator import PYTORCH, Operator
from hotops.tuner.signature import Signature, dtype_name, near


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`."""
    return BATCH_NORM(input, running_mean, running_var, weight, bias, training, momentum, eps, False, None, None, False)


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = "relu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(input, ...) + residual)`.

    `activation` is None or a name in `torch.nn.functional`. ReLU runs inside the kernels; any other
    runs after them.
    """
    relu = activation == "relu"
    afterwards = None if relu or activation is None else _activation(activation)
    output = BATCH_NORM(
        input, running_mean, running_var, weight, bias, training, momentum, eps, relu, residual, None, False
    )
    return output if afterwards is None else afterwards(output)


def _activation(name: str) -> Candidate:
    function = getattr(F, name, None) if isinstance(name, str) else None
    if not callable(function):
        raise ValueError(f"activation must be None or the name of a function in torch.nn.functional, not {name!r}")
    return function


def _run(plan: Plan, *args: Any) -> Any:
    x, running_mean, running_var, weight, bias, _, momentum, _, _, residual, batches, fork = args
    rest = plan, running_mean, running_var, batches, momentum, fork
    if plan.problem.differentiable:
        return _apply(x, weight, bias, residual, rest)
    return _BatchNorm.forward(None, x, weight, bias, residual, rest)


class _BatchNorm(torch.autograd.Function):
    """All that takes no gradient travels in one tuple, as autograd spends time on every argument."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, rest: tuple[Any, ...]
    ) -> Any:
        plan, running_mean, running_var, batches, momentum, fork = rest
        problem = plan.problem
        dense = with_strides(x, problem.strides)
        if residual is not None:
            residual = with_strides(residual, problem.strides)
        y = plan.new_image()
        table = plan.new_table() if problem.training or problem.differentiable else None
        mask = plan.new_mask() if problem.saves_mask else None
        plan.forward(
            (dense, residual, weight, bias, running_mean, running_var, batches, table, y, mask), float(momentum)
        )
        if batches is not None:
            torch.autograd.graph.increment_version(batches)
        if ctx is not None:
            ctx.save_for_backward(x, weight, table, mask)
            ctx.set_materialize_grads(False)
            ctx.plan = plan
        return (y, y.detach()) if fork else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, other_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            grad, other_grad = other_grad, None
        if grad is None:
            return (None,) * 5
        plan, (x, weight, table, mask) = ctx.plan, ctx.saved_tensors
        problem, needs = plan.problem, ctx.needs_input_grad[:4]
        if backward_needs_pytorch(grad) or (other_grad is not None and not is_plain(other_grad)):
            grad = grad if other_grad is None else grad.float() + other_grad
            grads = differentiable.gradients(problem, grad, x, weight, table, mask)
            return *(each if needed else None for each, needed in zip(grads, needs, strict=True)), None

        x, grad = with_strides(x, problem.strides), with_strides(grad, problem.strides)
        if other_grad is not None:
            other_grad = with_strides(other_grad, problem.strides)
        needs_input, needs_weight, needs_bias, needs_residual = needs
        x_grad = plan.new_image() if needs_input else None
        weight_grad = plan.new_vector() if needs_weight else None
        bias_grad = plan.new_vector() if needs_bias else None
        # The residual's gradient is the incoming one, unless there is a mask or a sum to apply first.
        computed = plan.new_image() if needs_residual and (problem.relu or other_grad is not None) else None
        step = plan.backward(needs, other_grad is not None)
        step((x, grad, other_grad, mask, table, x_grad, weight_grad, bias_grad, computed))
        return x_grad, weight_grad, bias_grad, grad if needs_residual and computed is None else computed, None


_apply = direct_apply(_BatchNorm)


class _BatchNormOperator(Operator[Problem]):
    """Takes the fields of `Call`."""

    name = "batch_norm"

    def stock(self, *args: Any) -> Any:
        *arguments, relu, residual, batches, fork = args
        if batches is not None:
            batches.add_(1)
        y = F.batch_norm(*arguments)
        if residual is not None:
            y = y + residual
        if relu:
            y = y.relu_()
        return (y, y) if fork else y

    def describe(self, *args: Any) -> str:
        call = Call(*args)
        return self.name + "+add" * (call.residual is not None) + "+relu" * call.relu

    def key(self, *args: Any) -> tuple[Any, ...]:
        x, running_mean, running_var, weight, bias, training, momentum, eps, relu, residual, batches, _ = args
        tensors = fingerprints(x, running_mean, running_var, weight, bias, residual, batches)
        # Momentum's value is left out, as a cumulative average changes it on every step.
        return tensors, training, type(training), type(momentum), eps, relu, torch.is_grad_enabled()

    def problem(self, *args: Any) -> Problem:
        return problem_of(Call(*args), self._pytorch)

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {**{name: partial(_run, plan) for name, plan in plans(problem).items()}, PYTORCH: self._pytorch}

    def _pytorch(self, x: Tensor, *rest: Any) -> Any:
        return self.stock(aligned(x), *rest)  # cuDNN faults on a channels-last view at an odd offset

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return prefers_pytorch(problem)

    def family(self, problem: Problem, signature: Signature) -> tuple[str, str]:
        call = Call(*signature.args)
        leaves: dict[str, Any] = {"x": call.x, "weight": call.weight, "bias": call.bias, "add": call.residual}
        gradients = "+".join(role for role, spec in leaves.items() if spec is not None and spec.grad) or "none"
        kind = ("training" if problem.training else "eval") + "+add" * problem.residual + "+relu" * problem.relu
        size = f"{problem.channels} channels, ~{near(problem.rows)} pixels"
        return f"{kind}, {dtype_name(problem.dtype)}, grad {gradients}", size

    def made_realistic(self, args: Arguments) -> Arguments:
        """Gives each channel its own mean and spread, or a kernel that failed to normalise would pass."""
        call = Call(*args)
        x = call.x.detach()
        if 0 not in x.stride():
            ramp = torch.linspace(2, 0.5, x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
            x.mul_(ramp).add_(ramp.flip(0))
        if call.running_var is not None:
            call.running_var.abs_().add_(0.5)
        return args


BATCH_NORM = _BatchNormOperator()
