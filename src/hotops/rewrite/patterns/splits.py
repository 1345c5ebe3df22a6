"""A `chunk` or `split` of an image's channels, whose backward is a `cat`. PyTorch's copies such pieces one by one."""

from typing import Any

import torch
from torch import Tensor, fx

from hotops.ops.cat import CAT
from hotops.rewrite import effects, nodes
from hotops.rewrite.patterns import fusing
from hotops.runtime.dynamo import needs_grad
from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.modes import backward_needs_pytorch, direct_apply, is_plain
from hotops.tuner.host_cost import is_replayed, replayed
from hotops.tuner.settings import current_backend, keeping_backend

MIN_ELEMENTS = 2**20

_METHODS = {spelling: name for name in ("chunk", "split") for spelling in nodes.spellings(name)}
_METHOD = "hotops_split_method"


def find(graph: fx.Graph) -> None:
    """Autograd will not know that the pieces are views, so they must neither be written nor leave the graph."""
    writes = effects.Writes()
    for node in graph.nodes:
        if nodes.calls(node, _METHODS) and len(node.args) > 1 and nodes.argument(node, 2, "dim", 0) == 1:
            x: Any = node.args[0]
            is_large = len(fusing.shape_of(x)) > 3 and fusing.has_at_least(MIN_ELEMENTS, x)
            if is_large and needs_grad(x) and writes.is_final(x, node) and not effects.is_under_no_grad(node):
                node.meta[_METHOD] = _METHODS[node.target]


def apply(graph: fx.Graph) -> None:
    """Comes after the steps that must see views as such."""
    for node in graph.nodes:
        if method := node.meta.get(_METHOD):
            nodes.retarget(node, split_channels, {"x": node.args[0], "method": method, "sizes": node.args[1]})


def split_channels(x: Tensor, method: str, sizes: Any) -> tuple[Tensor, ...]:
    """An autograd node in Python costs the host more than the `cat` saves, unless the graph is replayed."""
    backend = current_backend()
    is_worthwhile = backend == "triton" or (backend != "torch" and is_replayed())
    return _apply(x, method, sizes) if is_worthwhile and is_plain(x) else getattr(x, method)(sizes, 1)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, method: str, sizes: Any) -> tuple[Tensor, ...]:
        ctx.join = keeping_backend(CAT)  # backward has a thread of its own on a GPU
        return tuple(piece.detach() for piece in getattr(x, method)(sizes, 1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        is_usual = is_rehearsing() or not any(map(backward_needs_pytorch, grads))
        with replayed():  # as forward was, which this thread cannot see
            return ctx.join(grads, 1, None) if is_usual else torch.cat(grads, 1), None, None


_apply = direct_apply(_Split)
