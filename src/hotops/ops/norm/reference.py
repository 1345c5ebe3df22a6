"""What the tuner needs to check a batch norm: data that would show a fault, and where either gradient is right."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.norm.call import Call, Pooling

KINKS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,), "hardswish": (-3, 3)}
TIE = 1e-4


def make_realistic(pieces: list[Tensor], running_var: Tensor | None) -> None:
    """Gives each channel its own mean and spread, or a kernel that failed to normalise would pass."""
    for piece in pieces:
        if 0 not in piece.stride():
            ramp = torch.linspace(2, 0.5, piece.shape[1], device=piece.device).view(-1, *[1] * (piece.dim() - 2))
            piece.detach().mul_(ramp).add_(ramp.flip(0))
    if running_var is not None:
        running_var.abs_().add_(0.5)


def unsure(call: Call, pooling: Pooling | None, dtype: torch.dtype) -> Tensor:
    """The outputs whose gradient rounding in `dtype` could decide: near a kink, or between two maxima."""
    z, rounding = call.before_activation(), max(TIE, torch.finfo(dtype).eps)
    near = torch.zeros_like(z, dtype=torch.bool)
    for kink in KINKS.get(call.activation_name, ()):
        near |= (z - kink).abs() < rounding * (1 + abs(kink))
    if pooling is None:
        return near
    near = pooling(near.to(z.dtype)) > 0
    if pooling.fold == "max":
        y, (height, width) = call.activated(z).asinh(), z.shape[2:]  # so that rounding is as large everywhere
        tilt = 2 * rounding * (3 * torch.arange(height).to(z)[:, None] + torch.arange(width).to(z))
        first, last = (
            F.max_pool2d_with_indices(y + sign * tilt, *pooling[1:4], (1, 1), pooling.ceil_mode)[1] for sign in (-1, 1)
        )
        near |= first != last
    return near
