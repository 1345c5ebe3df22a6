"""Differentiating through a recording's own autograd graph from the program's, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.runtime.graphs import version
from hotops.runtime.modes import no_saved_tensor_hooks


class Link:
    """In a private autograd graph, `results` come from `leaves`, which stand for the program's `originals`."""

    def __init__(
        self, results: Sequence[Tensor | None], leaves: Sequence[Tensor], originals: Sequence[Tensor], owner: Any
    ) -> None:
        self._results, self._leaves, self._originals = results, leaves, originals
        self._computed = [(each, version(each)) for each in originals if not each.is_leaf]
        self.owner = owner
        """What keeps the graph's saved tensors valid."""

    def save(self, ctx: Any, copies: Sequence[Tensor | None], *watched: Tensor) -> None:
        """For a function that returns `copies` of the results. Autograd lets go of the link with its saved tensors."""
        token: Any = torch.empty(0, device="cpu")
        token.link = self
        ctx.save_for_backward(token, *watched)
        ctx.set_materialize_grads(False)
        pairs = zip(copies, self._results, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, each in pairs if each is not None and not each.requires_grad))

    @staticmethod
    def saved_in(ctx: Any) -> "Link":
        return ctx.saved_tensors[0].link

    def gradients(self, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Of the originals, given the results'. With grad mode on, they can be differentiated in turn."""
        given = [pair for pair in zip(self._results, grads, strict=True) if pair[1] is not None]
        results: Any = [result for result, _ in given]
        seeds: Any = [grad for _, grad in given]
        if not given:
            return [None] * len(self._leaves)
        if not torch.is_grad_enabled():
            return torch.autograd.grad(results, self._leaves, seeds, retain_graph=True, allow_unused=True)

        if any(version(each) != before for each, before in self._computed):
            raise RuntimeError("hotops: create_graph needs a replayed graph's inputs unchanged; use graphs=False")
        twins = [seed.detach().requires_grad_() if seed.requires_grad else seed for seed in seeds]
        found = torch.autograd.grad(results, self._leaves, twins, create_graph=True, allow_unused=True)
        leaves = [*self._leaves, *(twin for twin in twins if twin.requires_grad)]
        originals = [*self._originals, *(seed for seed in seeds if seed.requires_grad)]
        with no_saved_tensor_hooks():  # they would save a copy of the token
            return _Cross.apply(Link(found, leaves, originals, owner=self), *originals)


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link, *_originals: Tensor) -> tuple[Tensor | None, ...]:
        copies = tuple(each if each is None else each.clone() for each in link._results)
        link.save(ctx, copies)
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *Link.saved_in(ctx).gradients(grads)
