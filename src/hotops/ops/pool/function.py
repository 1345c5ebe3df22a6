"""Max pooling's public function, and its autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.pool.plans import Axis, Plan, Problem
from hotops.ops.support import MAX_PIXELS, output_strides, require, require_input
from hotops.runtime.layouts import Shape, fingerprints, with_strides
from hotops.runtime.modes import backward_needs_pytorch, direct_apply
from hotops.tuner.arguments import Candidate
from hotops.tuner.operator import PYTORCH, Operator
from hotops.tuner.signature import Signature, dtype_name, near


def max_pool2d(
    input: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`."""
    return MAX_POOL2D(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def _run(plan: Plan, x: Tensor, *_settled_in_the_plan: object) -> Any:
    return _apply(x, plan) if plan.problem.differentiable else _MaxPool.forward(None, x, plan)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> Any:
        y = plan.new_output()
        indices = plan.new_indices() if plan.problem.return_indices else None
        taps = None if ctx is None else plan.new_taps()
        plan.forward((with_strides(x, plan.input_strides), y, taps, indices))
        if ctx is not None:
            ctx.save_for_backward(taps)
            ctx.set_materialize_grads(False)
            ctx.plan = plan
        return y if indices is None else (y, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        plan, (taps,) = ctx.plan, ctx.saved_tensors
        if backward_needs_pytorch(grad):
            return _backward_in_pytorch(plan.problem, grad, taps), None
        strides = plan.problem.strides
        x_grad = plan.new_input()
        plan.backward((with_strides(grad, strides), with_strides(taps, strides), x_grad))
        return x_grad, None


_apply = direct_apply(_MaxPool)


def _backward_in_pytorch(problem: Problem, grad: Tensor, taps: Tensor) -> Tensor:
    """The same gradient from an operator that can be differentiated again."""
    down, across = problem.down, problem.across
    top, left = (torch.arange(axis.windows, device=taps.device) * axis.stride - axis.padding for axis in (down, across))
    taps = taps.long()
    h = top[:, None] + taps // across.kernel * down.dilation
    w = left + taps % across.kernel * across.dilation
    indices = (h * across.size + w).contiguous(memory_format=torch.channels_last)
    shape_only = torch.empty(
        problem.input_shape, dtype=grad.dtype, device=taps.device, memory_format=torch.channels_last
    )
    _, *window, _ = zip(down, across, strict=True)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, shape_only, *window, down.ceil_mode, indices)


def _pool_contiguous(strides: Shape, x: Tensor, *window: Any) -> Any:
    """PyTorch's channels-last GPU kernel gives a window that is all -inf the index 0. Its other one is right."""
    outputs = F.max_pool2d(x.contiguous(), *window)

    def restore(output: Tensor) -> Tensor:
        return output.new_empty_strided(output.shape, strides).copy_(output)

    return restore(outputs) if isinstance(outputs, Tensor) else tuple(map(restore, outputs))


def _pair(value: Any, least: int) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    require(
        len(values) in (1, 2) and all(type(each) is int and least <= each < 2**15 for each in values),
        "the window's arguments are unusual",
    )
    return values[0], values[-1]


class _MaxPool2dOperator(Operator[Problem]):
    name = "max_pool2d"

    def stock(self, *args: Any) -> Any:
        return F.max_pool2d(*args)

    def key(self, *args: Any) -> tuple[Any, ...]:
        # `repr` takes lists, and tells 2 from 2.0, which PyTorch refuses.
        return fingerprints(args[0]), repr(args[1:]), torch.is_grad_enabled()

    def problem(self, *args: Any) -> Problem:
        x, kernel, stride, padding, dilation, ceil_mode, return_indices = args
        require_input(x, ranks=(4,))
        require(isinstance(ceil_mode, bool), "ceil_mode is not a bool")
        if stride is None or (isinstance(stride, tuple | list) and not stride):
            stride = kernel
        pairs = x.shape[2:], _pair(kernel, 1), _pair(stride, 1), _pair(padding, 0), _pair(dilation, 1)
        down, across = (Axis(*values, ceil_mode) for values in zip(*pairs, strict=True))
        for axis in (down, across):
            require(2 * axis.padding <= axis.kernel and axis.windows > 0, "the window does not fit")
            require(not axis.has_empty_window, "a window lies wholly in the padding")
        batch, channels = x.shape[:2]
        padded = batch * (down.size + 2 * down.padding) * (across.size + 2 * across.padding)
        require(padded <= MAX_PIXELS, "the padded input has 2^31 pixels or more")

        shape = batch, channels, down.windows, across.windows
        return Problem(
            batch=batch,
            channels=channels,
            down=down,
            across=across,
            strides=output_strides(x, shape, lambda: self.stock(*args[:-1])),
            dtype=x.dtype,
            device=x.device,
            return_indices=bool(return_indices),
            differentiable=torch.is_grad_enabled() and x.requires_grad,
        )

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        indices_matter = problem.return_indices or problem.differentiable
        pytorch = partial(_pool_contiguous, problem.strides) if indices_matter else self.stock
        return {"triton": partial(_run, Plan(problem)), PYTORCH: pytorch}

    def family(self, problem: Problem, signature: Signature) -> tuple[str, str]:
        down, across = problem.down, problem.across
        window = " ".join(f"{letter}{a}x{b}" for letter, a, b in zip("kspd", down[1:5], across[1:5], strict=True))
        size = f"{problem.channels} channels, ~{near(problem.batch * down.size * across.size)} pixels"
        extras = ", indices" * problem.return_indices + ", grad" * problem.differentiable
        return f"{window}, {dtype_name(problem.dtype)}{extras}", size


MAX_POOL2D = _MaxPool2dOperator()
