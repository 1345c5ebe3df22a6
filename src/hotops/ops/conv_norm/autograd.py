"""A kernel candidate, as a function that autograd knows."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotops.ops.conv_norm import differentiable
from hotops.ops.conv_norm.call import FIELDS
from hotops.ops.conv_norm.geometry import Tiles
from hotops.ops.conv_norm.problem import Problem
from hotops.runtime.modes import backward_needs_pytorch, direct_apply, is_plain

if TYPE_CHECKING:
    from hotops.ops.conv_norm import passes


class Plan:
    """Most are offered and never run, so it builds nothing until its first call."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        self.problem, self._tiles = problem, tiles
        self._backwards: dict[tuple[bool, ...], passes.Backward] = {}

    def __call__(self, *args: Any) -> Any:
        running_mean, running_var, weight, bias, _, momentum, _, _, residual, batches, fork = args[FIELDS:][:11]
        norm, (x, w, conv_bias) = self.problem.norm, self.problem.prepare(*args[:3])
        if norm.differentiable:
            return _apply(x, w, weight, bias, residual, (self, running_mean, running_var, batches, momentum, fork))
        state = weight, bias, running_mean, running_var, batches
        if norm.training:
            y = self.forward(x, w, residual, state, momentum)[0]
        else:
            y = self.inference(x, w, conv_bias, residual, state)
        return (y, y) if fork else y

    @cached_property
    def inference(self) -> "passes.Convolution":
        from hotops.ops.conv_norm.passes import Convolution

        return Convolution(self.problem, self._tiles)

    @cached_property
    def forward(self) -> "passes.Forward":
        from hotops.ops.conv_norm.passes import Forward

        return Forward(self.problem, self._tiles)

    def backward(self, needs: tuple[bool, ...], two_grads: bool) -> "passes.Backward":
        if (found := self._backwards.get((*needs, two_grads))) is None:
            from hotops.ops.conv_norm.passes import Backward

            found = self._backwards[(*needs, two_grads)] = Backward(self.problem, self._tiles, needs)
        return found


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
        rest: tuple[Any, ...],
    ) -> Any:  # fmt: skip
        plan, running_mean, running_var, batches, momentum, fork = rest
        y, findings = plan.forward(x, w, residual, (weight, bias, running_mean, running_var, batches), momentum)
        ctx.save_for_backward(x, w, weight, *findings)
        ctx.set_materialize_grads(False)
        ctx.plan = plan
        return (y, y.detach()) if fork else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, other_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            grad, other_grad = other_grad, None
        if grad is None:
            return (None,) * 6
        plan, needs, (x, w, weight, *findings) = ctx.plan, ctx.needs_input_grad, ctx.saved_tensors
        if backward_needs_pytorch(grad) or (other_grad is not None and not is_plain(other_grad)):
            total, bits = grad if other_grad is None else grad + other_grad, findings[-1]
            grads = differentiable.gradients(plan.problem, x, w, weight, bits, total)
        else:
            grads = plan.backward(needs[:4], other_grad is not None)(x, w, findings, grad, other_grad)
        return *(each if needed else None for each, needed in zip(grads, needs[:5], strict=True)), None


_apply = direct_apply(_ConvNorm)
