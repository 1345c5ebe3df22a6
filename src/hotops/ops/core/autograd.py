"""A kernel candidate's passes, and the one `autograd.Function` that runs them for every family."""

import atexit
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.modes import direct_apply, interception, is_plain

Tensors = Sequence[Any]
"""Each a tensor or None."""
Needs = Sequence[bool]
"""Which of the inputs take a gradient."""


class Implementation(ABC):
    """One candidate for one problem. Most are offered and never run, so it builds nothing until its first call."""

    differentiable: bool
    """Whether its calls are recorded for backward."""
    communicates = False
    """If so, backward runs even with no gradient, as other ranks wait for it."""

    def __call__(self, *args: Any) -> Any:
        """Takes the operator's arguments, does what autograd should see as PyTorch's own, and calls `apply`."""
        return self.apply(*args)

    def apply(self, *inputs: Tensor | None, extras: tuple[Any, ...] = ()) -> Any:
        """`extras` take no gradient. They travel in one tuple, as autograd spends time on every argument."""
        if self.differentiable:
            return _apply(*inputs, (self, extras))
        return self.forward(*inputs, *extras)[0]

    @abstractmethod
    def forward(self, *inputs_and_extras: Any) -> tuple[Any, ...]:
        """Returns the output or a tuple of them, and the `Tensors` to save.

        Any further values follow those in backward's `saved`, unseen by saved-tensor hooks and version checks.
        """

    @abstractmethod
    def backward(self, saved: Tensors, needs: Needs, *grads: Any) -> Tensors:
        """A gradient or None for each input. `grads` has one or None for each output, and any strides.

        A saved-tensor hook may have given `saved` other strides too.
        """

    @abstractmethod
    def reference_backward(self, saved: Tensors, needs: Needs, *grads: Any) -> Tensors:
        """`backward` in PyTorch's operators: for `create_graph`, batched gradients and tracers."""

    def needs(self, ctx: Any) -> Needs:
        """With a last item for the extras. A costly backward may ask the engine instead: see `gradients_in_use`."""
        return ctx.needs_input_grad


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        implementation, extras = args[-1]
        results = implementation.forward(*args[:-1] + extras)
        ctx.implementation, ctx.kept, ctx.saves = implementation, results[2:], bool(results[1])
        ctx.save_for_backward(*results[1])
        ctx.set_materialize_grads(False)
        return results[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        implementation, backward = ctx.implementation, None
        for grad in grads:
            if grad is not None:
                if not is_plain(grad):
                    backward = implementation.reference_backward
                    break
                backward = implementation.backward
        if backward is None and not implementation.communicates:
            return (None,) * len(ctx.needs_input_grad)
        if backward is None or torch.is_grad_enabled() or (interception() and not is_rehearsing()):
            backward = implementation.reference_backward
        saved = ctx.saved_tensors if ctx.saves else ()  # as in PyTorch, a node that saves nothing may run twice
        return *backward(saved + ctx.kept, implementation.needs(ctx)[:-1], *grads), None


_apply = direct_apply(_Function)


@atexit.register
def _let_autograd_finish() -> None:
    """Its GPU thread frees a backward pass after the call has returned, and needs the GIL for a Python node's tensors.

    Were the interpreter closing by then, it would end that thread inside a C++ destructor, and the process would abort.
    """
    if torch.cuda.is_initialized():
        time.sleep(0.05)
