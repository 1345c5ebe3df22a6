"""Batch norm's arguments, what they mean in PyTorch's operators, and where that leaves two right answers."""

from collections import namedtuple
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.activations import ACTIVATIONS, TIE, near_kinks


class Call(NamedTuple):
    """`F.batch_norm`'s arguments, and then what is fused with it."""

    x: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float | None
    """None, with `batches`, for a cumulative average."""
    eps: float
    activation: str
    """A name in `ACTIVATIONS`, or empty."""
    residual: Tensor | None
    batches: Tensor | None
    """A counter to add one to."""
    fork: bool
    """Return the output twice, so that two users' gradients arrive apart and are added inside the kernel."""
    slope: float = 0.01
    """Leaky ReLU's."""
    frozen: str = ""
    """Set for FrozenBatchNorm2d, whose output is "promoted" to its buffers' dtype, unless it is "narrowed" back."""

    @property
    def suffix(self) -> str:
        """What follows the norm, for a report."""
        return "+add" * (self.residual is not None) + f"+{self.activation}" * bool(self.activation)

    def before_activation(self) -> Tensor:
        x, mean, variance, weight, bias, training, momentum, eps = self[:8]
        if self.batches is not None:
            self.batches.add_(1)
            momentum = 1 / float(self.batches) if momentum is None else momentum
        if self.frozen:
            assert mean is not None and variance is not None and weight is not None and bias is not None  # noqa: PT018
            scale = weight * (variance + eps).rsqrt()
            z = x * scale.view(1, -1, 1, 1) + (bias - mean * scale).view(1, -1, 1, 1)
        else:
            z = F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)  # type: ignore[arg-type]
        return z if self.residual is None else z + self.residual

    def activated(self, z: Tensor) -> Tensor:
        y = ACTIVATIONS[self.activation](z, self.slope) if self.activation else z
        return y.to(self.x.dtype) if self.frozen == "narrowed" else y


class Pooling(NamedTuple):
    """Of two-dimensional images, with a pair of numbers for each argument."""

    reduction: str
    """"max" or "avg"."""
    taps: tuple[int, int]
    strides: tuple[int, int]
    padding: tuple[int, int]
    ceil_mode: bool

    @property
    def has_kernel(self) -> bool:
        """Small windows, of which at most four cover a pixel. An average's must lie side by side, and be whole."""
        if self.reduction == "avg" and (self.taps != self.strides or any(self.padding) or self.ceil_mode):
            return False
        axes = zip(self.taps, self.strides, self.padding, strict=True)
        return all(2 * padding <= taps <= stride + 1 and stride <= 2 for taps, stride, padding in axes)

    @property
    def arguments(self) -> tuple[object, ...]:
        """All of the PyTorch function's, after its input."""
        rest = (1, self.ceil_mode, False) if self.reduction == "max" else (self.ceil_mode, True, None)
        return self.taps, self.strides, self.padding, *rest

    def __call__(self, y: Tensor) -> Tensor:
        pool: Callable[..., Tensor] = F.max_pool2d if self.reduction == "max" else F.avg_pool2d
        return pool(y, *self.arguments)


def ill_conditioned(call: Call, pooling: Pooling | None, dtype: torch.dtype) -> Tensor:
    """The outputs whose gradient rounding in `dtype` could decide: near a kink, or between two maxima."""
    z, rounding = call.before_activation(), max(TIE, torch.finfo(dtype).eps)
    near = near_kinks(z, call.activation, dtype)
    if pooling is None:
        return near
    near = pooling(near.to(z.dtype)) > 0
    if pooling.reduction == "max":
        y, (height, width) = call.activated(z).asinh(), z.shape[2:]  # so that rounding is as large everywhere
        tilt = 2 * rounding * (3 * torch.arange(height).to(z)[:, None] + torch.arange(width).to(z))
        first, last = (
            F.max_pool2d_with_indices(y + sign * tilt, *pooling[1:4], (1, 1), pooling.ceil_mode)[1] for sign in (-1, 1)
        )
        near |= first != last
    return near


_DEFAULTS = tuple(Call._field_defaults.values())
ChainArgs = namedtuple("ChainArgs", ("pieces", "pooling", *Call._fields[1:]), defaults=_DEFAULTS)  # type: ignore[misc]
"""The tensors to concatenate, a `Pooling`'s fields or None, and the rest of a `Call`, with no residual or fork."""
