"""The call that `weights` puts into a graph: it casts a batch of parameters in one launch, and their gradients back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.codegen.copies import copied
from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.layouts import exactly_strided
from hotops.runtime.memory import Buffer, copy_each
from hotops.runtime.modes import ORDINARY, backward_needs_pytorch, direct_apply
from hotops.tuner.host_cost import is_replayed
from hotops.tuner.settings import current_backend

FEW = 2
"""Up to this many, PyTorch's own casts cost the host less than an autograd node in Python does."""


class Casts:
    """From tensors like `sources` to tensors like `targets`. Gradients return with the sources' very strides."""

    def __init__(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        self.__name__ = "casts"  # what an FX graph prints for a call to it
        self.sources, self.targets = sources, targets
        pairs = zip(sources, targets, strict=True)
        self._is_trivial = len(sources) <= FEW and all(a.strides == b.strides and a.dtype != b.dtype for a, b in pairs)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if current_backend() == "torch" or not all(type(each) in ORDINARY for each in tensors):
            return tensors
        if self._is_trivial and not is_replayed():
            return tuple([each.to(self.targets[0].dtype) for each in tensors])
        return _apply(self, *tensors)


def _converted(tensors: Sequence[Tensor | None], sources: Sequence[Buffer], targets: Sequence[Buffer]) -> list[Any]:
    """Those that keep their strides share one launch. Where the dtype stays too, nothing is copied."""
    results: list[Any] = []
    alike: tuple[list[Tensor], list[Tensor]] = [], []
    others: tuple[list[Tensor], list[Tensor]] = [], []
    for tensor, source, target in zip(tensors, sources, targets, strict=True):
        keeps_strides = source.strides == target.strides
        if tensor is None:
            results.append(None)
        elif keeps_strides and source.dtype is target.dtype:
            results.append(exactly_strided(tensor.detach(), target.strides))
        else:
            results.append(target())
            if keeps_strides or not copied(results[-1], tensor):
                batch = alike if keeps_strides else others
                batch[0].append(results[-1])
                batch[1].append(tensor)
    for batch in (alike, others):
        if batch[0]:
            copy_each(*batch)
    return results


class _Cast(torch.autograd.Function):
    """Not an `Implementation`, whose Function would inspect every gradient of the batch, where one will do."""

    @staticmethod
    def forward(ctx: Any, casts: Casts, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.casts = casts
        ctx.set_materialize_grads(False)
        return tuple(_converted(tensors, casts.sources, casts.targets))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        casts, given = ctx.casts, next((grad for grad in grads if grad is not None), None)
        if given is None or not backward_needs_pytorch(given) or is_rehearsing():
            return None, *_converted(grads, casts.targets, casts.sources)
        pairs = zip(grads, casts.sources, strict=True)
        return None, *(grad if grad is None else _laid_as(grad.to(source.dtype), source) for grad, source in pairs)


def _laid_as(grad: Tensor, source: Buffer) -> Tensor:
    order = sorted(range(grad.dim()), key=lambda axis: -source.strides[axis])
    permuted = grad.permute(order)
    return permuted.reshape(-1).view(permuted.shape).permute([order.index(axis) for axis in range(grad.dim())])


_apply = direct_apply(_Cast)
