"""Which batch norm calls the kernels serve."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.support import output_strides, require, require_input
from hotops.runtime.layouts import Shape
from hotops.runtime.modes import is_plain


class Call(NamedTuple):
    """The operator's arguments: `F.batch_norm`'s, and then what is fused with it."""

    x: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float
    relu: bool
    residual: Tensor | None
    batches: Tensor | None
    """A counter to add one to."""
    fork: bool
    """Return the output twice, so that two users' gradients arrive apart and are added inside the kernel."""


@dataclass(frozen=True)
class Problem:
    shape: Shape
    strides: Shape
    """The output's."""
    dtype: torch.dtype
    parameter_dtype: torch.dtype
    device: torch.device
    training: bool
    eps: float
    relu: bool
    residual: bool
    differentiable: bool

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def saves_mask(self) -> bool:
        """With a residual, backward cannot recompute ReLU's mask from the input, so it is saved as bits."""
        return self.relu and self.residual and self.differentiable

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.channels


def problem_of(call: Call, stock: Callable[..., Any]) -> Problem:
    """Raises `NoKernel` for a call that is not for the kernels."""
    x, residual, batches = call.x, call.residual, call.batches
    require_input(x, ranks=(2, 4, 5))
    numbers = isinstance(call.momentum, int | float) and isinstance(call.eps, int | float)
    require(isinstance(call.training, bool) and numbers and call.eps > 0, "training, momentum or eps is unusual")
    require(not call.training or x.numel() > x.shape[1], "there is one value per channel")

    statistics = [each for each in (call.running_mean, call.running_var) if each is not None]
    vectors = statistics + [each for each in (call.weight, call.bias) if each is not None]
    require(len(statistics) == 2 or (call.training and not statistics), "running statistics are missing")
    require(
        all(
            is_plain(each) and _matches(each, x.shape[1:2], each.dtype, x.device) and each.is_contiguous()
            for each in vectors
        ),
        "a parameter or statistic is not a dense vector of the input's channels, on its device",
    )
    dtypes = {each.dtype for each in vectors}
    require(
        dtypes <= {x.dtype} or dtypes == {torch.float32}, "the parameters are not all float32, or all like the input"
    )
    require(not any(each.requires_grad for each in statistics), "running statistics require gradients")
    require(
        residual is None or _matches(residual, x.shape, x.dtype, x.device),
        "the residual differs from the input in shape, dtype or device",
    )
    require(
        batches is None or (call.training and _matches(batches, (), torch.int64, x.device)),
        "the batch counter is not one integer on the input's device",
    )

    def sample() -> Any:
        mean, variance = (each.clone() for each in statistics) if statistics else (None, None)
        return stock(*call._replace(running_mean=mean, running_var=variance, batches=None, fork=False))

    leaves = x, call.weight, call.bias, residual
    return Problem(
        shape=tuple(x.shape),
        strides=output_strides(x, x.shape, sample),
        dtype=x.dtype,
        parameter_dtype=next(iter(dtypes), x.dtype),
        device=x.device,
        training=call.training,
        eps=float(call.eps),
        relu=call.relu,
        residual=residual is not None,
        differentiable=torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in leaves),
    )


def _matches(tensor: Tensor, shape: Shape, dtype: torch.dtype, device: torch.device) -> bool:
    return is_plain(tensor) and (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, device)
