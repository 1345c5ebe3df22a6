"""Batch norm's public functions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.norm.call import ACTIVATIONS, Call
from hotops.ops.norm.operators import BATCH_NORM
from hotops.ops.norm.sync.operator import SYNC_BATCH_NORM
from hotops.runtime.collectives import ALONE, peers_in
from hotops.runtime.dynamo import untraced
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
    fused, after = _activation(activation)
    output = BATCH_NORM(
        input, running_mean, running_var, weight, bias, training, momentum, eps, fused, residual, None, False
    )
    return output if after is None else after(output)


def sync_batch_norm_act(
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
    process_group: Any = None,
) -> Tensor:
    """`batch_norm_act` with the statistics of all the batches in `process_group`, which by default is the whole job.

    In training, each of its ranks must make the call, and run its backward. Their batches may differ in size, or be
    empty. As with `nn.SyncBatchNorm`, the weight and the bias get this rank's share of their gradients.
    """
    args = input, running_mean, running_var, weight, bias, training, momentum, eps
    if not training:
        return batch_norm_act(*args, activation, residual)
    if torch.compiler.is_dynamo_compiling():
        return untraced(sync_batch_norm_act, *args, activation, residual, process_group)
    if (peers := peers_in(process_group)) is ALONE:
        return batch_norm_act(*args, activation, residual)
    fused, after = _activation(activation)
    output = SYNC_BATCH_NORM(*Call(*args, fused, residual, batches=None, fork=False), peers)
    return output if after is None else after(output)


def _activation(name: str | None) -> tuple[str, Candidate | None]:
    """What the kernels apply, and what follows them."""
    if name is None or (isinstance(name, str) and name in ACTIVATIONS):
        return name or "", None
    function = getattr(F, name, None) if isinstance(name, str) else None
    if not callable(function):
        raise ValueError(f"activation must be None or the name of a function in torch.nn.functional, not {name!r}")
    return "", function
