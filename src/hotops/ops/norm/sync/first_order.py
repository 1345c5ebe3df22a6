"""A synchronised norm has no second derivative, here or in PyTorch. Asking for one must fail, not give zeros."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


def first_order_only(grads: Sequence[Tensor | None], *sources: Tensor | None) -> Sequence[Tensor | None]:
    """`grads`, computed from `sources` behind autograd's back. `once_differentiable` would overlook saved tensors."""
    return _DeadEnd.apply(grads, *sources) if torch.is_grad_enabled() else grads


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: Sequence[Tensor | None], *sources: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("a synchronised batch norm has no second derivative")
