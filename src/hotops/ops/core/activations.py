"""The activations that kernels fuse, in PyTorch's operators. `kernels` has the same for the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda z, slope: z.relu_(),
    "relu6": lambda z, slope: F.relu6(z),
    "leaky_relu": F.leaky_relu,
    "silu": lambda z, slope: F.silu(z),
    "gelu": lambda z, slope: F.gelu(z),
    "gelu_tanh": lambda z, slope: F.gelu(z, approximate="tanh"),
    "hardswish": lambda z, slope: F.hardswish(z),
}
"""By name. They may overwrite their input."""
RELUS = "relu", "relu6", "leaky_relu"
"""They are monotonic, and their derivative takes two values."""
KINKS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,), "hardswish": (-3, 3)}
"""Where the derivative jumps."""
TIE = 1e-4
"""The least relative distance from a kink at which a check trusts the derivative."""


def split_activation(name: str | None) -> tuple[str, Callable[[Tensor], Tensor]]:
    """For a name in `torch.nn.functional`: what kernels fuse, which may be "", and what is left to do after them."""
    function = getattr(F, name, None) if isinstance(name, str) else None
    if name is None or (function and name in ACTIVATIONS):
        return name or "", lambda y: y
    if not callable(function):
        raise ValueError(f"activation must be None or the name of a function in torch.nn.functional, not {name!r}")
    return "", function


def near_kinks(z: Tensor, activation: str, dtype: torch.dtype) -> Tensor:
    """Where rounding `z` to `dtype` could decide the derivative."""
    near = torch.zeros_like(z, dtype=torch.bool)
    for kink in KINKS.get(activation, ()):
        near |= (z - kink).abs() < max(TIE, torch.finfo(dtype).eps) * (1 + abs(kink))
    return near


def through_cut(g: Tensor, cut: Tensor, activation: str, slope: float) -> Tensor:
    """For the ReLUs, whose derivative is 1 wherever they are not cut."""
    return torch.where(cut, g * slope if activation == "leaky_relu" else 0.0, g)


def through(g: Tensor, z: Tensor, activation: str, slope: float) -> Tensor:
    """The gradient at the activation's input `z`, which can be differentiated again."""
    match activation:
        case "relu":
            return through_cut(g, z <= 0, activation, slope)
        case "relu6":
            return through_cut(g, (z <= 0) | (z >= 6), activation, slope)
        case "leaky_relu":
            return through_cut(g, ~(z > 0), activation, slope)
        case "silu":
            return g * z.sigmoid() * (1 + z * (-z).sigmoid())
        case "hardswish":
            return torch.where(z <= -3, 0.0, torch.where(z < 3, g * (z / 3 + 0.5), g))
    return torch.ops.aten.gelu_backward(g, z, approximate="none" if activation == "gelu" else "tanh")
