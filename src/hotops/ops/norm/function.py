"""Batch norm's public functions."""

import torch.nn.functional as F
from torch import Tensor

from hotops.ops.norm.call import ACTIVATIONS
from hotops.ops.norm.operators import BATCH_NORM
from hotops.tuner.arguments import Candidate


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
    return BATCH_NORM(input, running_mean, running_var, weight, bias, training, momentum, eps, "", None, None, False)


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

    `activation` is None or a name in `torch.nn.functional`. "relu", "relu6", "leaky_relu", "silu", "gelu" and
    "hardswish" run inside the kernels, and any other after them.
    """
    function = None if activation is None else _activation(activation)
    fused = activation if activation in ACTIVATIONS else ""
    output = BATCH_NORM(
        input, running_mean, running_var, weight, bias, training, momentum, eps, fused, residual, None, False
    )
    return output if fused or function is None else function(output)


def _activation(name: str) -> Candidate:
    function = getattr(F, name, None) if isinstance(name, str) else None
    if not callable(function):
        raise ValueError(f"activation must be None or the name of a function in torch.nn.functional, not {name!r}")
    return function
