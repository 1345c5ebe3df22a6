"""Differentiating through a recording's own autograd graph from the program's, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.runtime.graphs import stream_lock
from hotops.runtime.modes import direct_apply, no_saved_tensor_hooks

Gradients = Sequence[Tensor | None]


class Link:
    """In a private autograd graph, `results` come from `leaves`, which stand for the program's `originals`."""

    def __init__(self, results: Gradients, leaves: Sequence[Tensor], originals: Sequence[Tensor], owner: Any) -> None:
        self.results, self._leaves = results, leaves
        self._originals = [each if each.is_leaf else _handle(each) for each in originals]
        self.owner = owner
        """What keeps the graph's saved tensors valid."""

    def save(self, ctx: Any, *watched: Tensor) -> None:
        """Autograd lets go of the link when it frees that function's saved tensors."""
        token: Any = torch.empty(0, device="cpu")
        token.link = self
        ctx.save_for_backward(token, *watched)
        ctx.set_materialize_grads(False)

    @staticmethod
    def saved_in(ctx: Any) -> "Link":
        return ctx.saved_tensors[0].link

    def gradients(self, grads: Gradients) -> Gradients:
        """Of the originals, given the results'. With grad mode on, they can be differentiated in turn."""
        results = [result for result, grad in zip(self.results, grads, strict=True) if grad is not None]
        seeds = [grad for grad in grads if grad is not None]
        if not (seeds and self._leaves):
            return [None] * len(self._leaves)
        if not torch.is_grad_enabled():
            return self._differentiate(results, seeds)

        twins = [seed.detach().requires_grad_() if seed.requires_grad else seed for seed in seeds]
        leaves = [*self._leaves, *(twin for twin in twins if twin.requires_grad)]
        originals = [*self._originals, *(seed for seed in seeds if seed.requires_grad)]
        with no_saved_tensor_hooks():  # they would save a copy of the token
            return _Cross.apply(Link(self._differentiate(results, twins), leaves, originals, owner=self), *originals)

    def _differentiate(self, results: Any, seeds: list[Tensor]) -> Gradients:
        with stream_lock:  # backward runs on the stream that its forward was captured on
            return torch.autograd.grad(
                results, self._leaves, seeds, retain_graph=True, create_graph=torch.is_grad_enabled(), allow_unused=True
            )


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link, *_originals: Tensor) -> tuple[Tensor | None, ...]:
        link.save(ctx)
        copies = tuple(each if each is None else each.clone() for each in link.results)
        pairs = zip(copies, link.results, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, each in pairs if each is not None and not each.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *Link.saved_in(ctx).gradients(grads)


class _Handle(torch.autograd.Function):
    """A tensor's present place in autograd, without the tensor, which the program may overwrite or want freed."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, (0,) * tensor.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


_handle = direct_apply(_Handle)
