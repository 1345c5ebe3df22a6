"""Batch norm's public functions, and their autograd."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.norm.plans import TILINGS, Backward, Plan, Problem
from hotops.ops.support import output_strides, require, require_input
from hotops.runtime.layouts import fingerprint, with_strides
from hotops.runtime.modes import backward_needs_pytorch, is_plain
from hotops.tuning.operator import PYTORCH, Candidate, Operator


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
    output = BATCH_NORM(input, running_mean, running_var, weight, bias, training, momentum, eps, relu, residual, None, False)
    return output if afterwards is None else afterwards(output)


def _activation(name: str) -> Candidate:
    function = getattr(F, name, None) if isinstance(name, str) else None
    if not callable(function):
        raise ValueError(f"activation must be None or the name of a function in torch.nn.functional, not {name!r}")
    return function


def _run(plan: Plan, x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None, bias: Tensor | None,
         training: bool, momentum: float, eps: float, relu: bool, residual: Tensor | None, batches: Tensor | None, fork: bool) -> Any:
    state = running_mean, running_var, batches, momentum
    if plan.problem.differentiable:
        return _BatchNorm.apply(x, weight, bias, residual, plan, state, fork)
    y = _forward(plan, x, weight, bias, residual, *state)[0]
    return (y, y) if fork else y


def _forward(plan: Plan, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
             running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, momentum: float) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the output, the table and the ReLU mask."""
    problem = plan.problem
    x = with_strides(x, plan.strides)
    if residual is not None:
        residual = with_strides(residual, plan.strides)
    y = x.new_empty_strided(problem.shape, plan.strides)
    mask = x.new_empty(plan.mask_shape, dtype=torch.uint8) if plan.mask_shape else None
    table = x.new_empty((4, plan.channels), dtype=torch.float32) if problem.training or problem.differentiable else None

    if not problem.training:
        plan.eval_launch((x, residual, weight, bias, running_mean, running_var, table, y, mask))
        return y, table, mask
    reduce, combine, normalize = plan.training_launches
    partials = plan.new_partials(x, reduce)
    reduce((x, partials))
    combine((partials, weight, bias, running_mean, running_var, batches, table), float(momentum))
    normalize((x, residual, None, None, None, None, table, y, mask))
    if batches is not None:
        torch.autograd.graph.increment_version(batches)
    return y, table, mask


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, plan: Plan, state: tuple[Any, ...], fork: bool) -> Any:
        y, table, mask = _forward(plan, x, weight, bias, residual, *state)
        ctx.save_for_backward(x, weight, table, mask)
        ctx.set_materialize_grads(False)
        ctx.plan = plan
        ctx.bias_dtype = None if bias is None else bias.dtype
        return (y, y.detach()) if fork else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, other_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            grad, other_grad = other_grad, None
        if grad is None:
            return (None,) * 7
        wanted = Backward(other_grad is not None, *ctx.needs_input_grad[:4])
        differentiate = _backward_in_pytorch if backward_needs_pytorch(grad) else _backward
        return *differentiate(ctx.plan, wanted, ctx.bias_dtype, grad, other_grad, *ctx.saved_tensors), None, None, None


def _backward(plan: Plan, wanted: Backward, bias_dtype: torch.dtype, grad: Tensor, other_grad: Tensor | None,
              x: Tensor, weight: Tensor, table: Tensor, mask: Tensor | None) -> tuple[Tensor | None, ...]:
    problem, strides = plan.problem, plan.strides
    x, grad = with_strides(x, strides), with_strides(grad, strides)
    if other_grad is not None:
        other_grad = with_strides(other_grad, strides)
    reduce, combine, sweep = plan.backward_launches(wanted)

    x_grad = x.new_empty_strided(problem.shape, strides) if wanted.input else None
    weight_grad = table.new_empty(plan.channels, dtype=weight.dtype) if wanted.weight else None
    bias_grad = table.new_empty(plan.channels, dtype=bias_dtype) if wanted.bias else None
    projection = table.new_empty((2, plan.channels)) if problem.training and wanted.input else None
    # The residual's gradient is the incoming one, unless there is a sum or a mask to apply first.
    stored = wanted.residual and (problem.relu or wanted.two_grads)
    unwritten = x.new_empty_strided(problem.shape, strides) if stored else None
    residual_grad = unwritten if stored else grad if wanted.residual else None

    if wanted.weight or wanted.bias or projection is not None:
        partials = plan.new_partials(x, reduce)
        reduce((x, grad, other_grad, mask, table, unwritten, partials))
        combine((partials, table, weight_grad, bias_grad, projection))
        if unwritten is not None:  # one tensor to read back, in place of up to three
            grad, other_grad, mask, unwritten = unwritten, None, None, None
    if wanted.input or unwritten is not None:
        sweep((x, grad, other_grad, mask, table, projection, unwritten, x_grad))
    return x_grad, weight_grad, bias_grad, residual_grad


def _backward_in_pytorch(plan: Plan, wanted: Backward, bias_dtype: torch.dtype, grad: Tensor, other_grad: Tensor | None,
              x: Tensor, weight: Tensor | None, table: Tensor, mask: Tensor | None) -> tuple[Tensor | None, ...]:
    """The same gradients from operators that can be differentiated again. Autograd casts them back."""
    problem = plan.problem
    pixels = tuple(range(x.dim() - 1))
    values = x.movedim(1, -1).float()
    g = grad.float() if other_grad is None else grad.float() + other_grad
    g = g.permute(0, *range(2, x.dim()), 1)
    mean, inverse_deviation, scale, shift = table

    if mask is not None:
        bits = mask[..., None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
        g = g.masked_fill(bits.flatten(1)[:, : plan.channels].reshape(values.shape).bool(), 0)
    elif problem.relu:  # the product is exact in float64, as it is inside the kernel's fma
        g = g.masked_fill((values.detach() - mean).double() * scale + shift <= 0, 0)

    if problem.training:
        variance, mean = torch.var_mean(values, pixels, correction=0)
        inverse_deviation = torch.rsqrt(variance + problem.eps)
    normalized = (values - mean) * inverse_deviation
    bias_grad, weight_grad = g.sum(pixels), (g * normalized).sum(pixels)
    x_grad = g - (bias_grad + normalized * weight_grad) / problem.rows if problem.training else g
    x_grad = x_grad * (inverse_deviation if weight is None else inverse_deviation * weight)

    back = (0, x.dim() - 1, *range(1, x.dim() - 1))
    grads = x_grad.permute(back), weight_grad, bias_grad, g.permute(back)
    return tuple(each if needed else None for each, needed in zip(grads, wanted[1:], strict=True))


class _BatchNormOperator(Operator[Problem]):
    """Takes `F.batch_norm`'s arguments, then `relu`, `residual`, `batches` and `fork`.

    The last two are for the rewriter. `batches` is a counter to add one to. `fork` returns the output
    twice, so that two users' gradients arrive apart and are added inside the backward kernel.
    """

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
        *_, relu, residual, _, _ = args
        return self.name + "+add" * (residual is not None) + "+relu" * relu

    def key(self, *args: Any) -> Hashable:
        x, running_mean, running_var, weight, bias, training, momentum, eps, relu, residual, batches, fork = args
        tensors = map(fingerprint, (x, running_mean, running_var, weight, bias, residual, batches))
        # Momentum is left out, as a cumulative average changes it on every step.
        return *tensors, repr((training, eps)), type(momentum), relu, torch.is_grad_enabled()

    def problem(self, *args: Any) -> Problem:
        x, running_mean, running_var, weight, bias, training, momentum, eps, relu, residual, batches, fork = args
        require_input(x, ranks=(2, 4, 5))
        numbers = isinstance(momentum, int | float) and isinstance(eps, int | float)
        require(isinstance(training, bool) and numbers and eps > 0, "training, momentum or eps is unusual")
        require(not training or x.numel() > x.shape[1], "there is one value per channel")

        statistics = [each for each in (running_mean, running_var) if each is not None]
        vectors = statistics + [each for each in (weight, bias) if each is not None]
        require(len(statistics) == 2 or (training and not statistics), "running statistics are missing")
        require(
            all(is_plain(v) and v.shape == x.shape[1:2] and v.is_contiguous() and v.device == x.device for v in vectors),
            "a parameter or statistic is not a dense vector of the input's channels and device",
        )
        dtypes = {vector.dtype for vector in vectors}
        require(dtypes <= {x.dtype} or dtypes == {torch.float32}, "the parameters mix dtypes")
        require(not any(each.requires_grad for each in statistics), "running statistics require gradients")
        require(
            residual is None or (is_plain(residual) and (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)),
            "the residual differs from the input in shape, dtype or device",
        )
        require(
            batches is None or (training and is_plain(batches) and (batches.numel(), batches.dtype, batches.device) == (1, torch.int64, x.device)),
            "the batch counter is not one integer on the input's device",
        )

        def sample() -> Tensor:
            scratch = [None if each is None else each.clone() for each in (running_mean, running_var)]
            return self.stock(x, *scratch, weight, bias, training, momentum, eps, relu, residual, None, False)

        leaves = x, weight, bias, residual
        return Problem(
            shape=tuple(x.shape),
            strides=output_strides(x, x.shape, sample),
            dtype=x.dtype,
            device=x.device,
            training=training,
            eps=float(eps),
            relu=relu,
            residual=residual is not None,
            differentiable=torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in leaves),
        )

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        kernels = {name: partial(_run, Plan(problem, tiling)) for name, tiling in TILINGS.items()}
        return {**kernels, PYTORCH: self.stock}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return None


BATCH_NORM = _BatchNormOperator()
