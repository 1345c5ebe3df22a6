"""A call to a copy of a model, which leaves the model, the inputs and the random state as they are."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotops.rewrite.capture import Capture
from hotops.rewrite.model import restore
from hotops.runtime import dynamo
from hotops.tuner.scratch import forked_randomness


@dataclass
class Rehearsal:
    model: nn.Module
    inputs: tuple[Any, ...]
    keyword_inputs: dict[str, Any]

    def run(self) -> None:
        self.model(*self.inputs, **self.keyword_inputs)

    def run_captured(self, backend: dynamo.Backend) -> str | None:
        """As `accelerate` would. Returns why the graph could not be captured, if so."""
        capture = Capture(type(self.model).forward, backend)
        self.model.forward = partial(capture, self.model)
        try:
            self.run()
        finally:
            capture.attempts.forget()
        return capture.failure


@contextmanager
def rehearse(model: nn.Module, inputs: tuple[Any, ...], keyword_inputs: dict[str, Any]) -> Iterator[Rehearsal]:
    with _Detaching():
        model, inputs, keyword_inputs = copy.deepcopy((model, inputs, keyword_inputs))
    with forked_randomness(*range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        yield Rehearsal(restore(model), inputs, keyword_inputs)


class _Detaching(torch.overrides.TorchFunctionMode):
    """Cuts tensors off from their history, which `deepcopy` refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().requires_grad_().clone()
        return func(*args, **(kwargs or {}))
