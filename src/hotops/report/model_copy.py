"""A call to a copy of a model, which leaves the model, the inputs and the random state as they are."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hotops.rewrite import frameworks
from hotops.rewrite.model import capture_with, restore, unwrapped
from hotops.rewrite.model.calls import Captured, State
from hotops.runtime import collectives, dynamo
from hotops.runtime.lazy import cached_property
from hotops.runtime.modes import PassiveMode, no_autocast, scratch_buffers
from hotops.runtime.randomness import private_randomness
from hotops.tuner.log import one_line


@dataclass
class ModelCopy:
    model: nn.Module
    inputs: tuple[Any, ...]
    keyword_inputs: dict[str, Any]

    def run(self) -> Any:
        return self.model(*self.inputs, **self.keyword_inputs)

    def step(self) -> None:
        """With backward, where gradients are wanted."""
        if (outputs := _differentiable(self.run())) and self._leaves:
            with no_autocast():
                torch.autograd.grad(outputs, self._leaves, list(map(torch.ones_like, outputs)), allow_unused=True)

    @cached_property
    def _leaves(self) -> list[Tensor]:
        return _differentiable([list(self.model.parameters()), self.inputs, self.keyword_inputs])

    def run_captured(self, backend: dynamo.Backend) -> str | None:
        """As `accelerate` would. Returns why the graph could not be captured, if so."""
        if any(map(nn.parameter.is_lazy, (*self.model.parameters(), *self.model.buffers()))):
            self.run()  # a lazy layer's first call breaks the graph, and its later ones do not
        state = _Unconditional(backend=backend)
        try:
            capture_with(self.model, state)
        except Exception as error:  # from the class's own `__init_subclass__` or metaclass
            return one_line(error)
        try:
            self.run()
        finally:
            restore(self.model)
        return state.failure or state.obstacle(self.model)


def _differentiable(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.requires_grad]


class _Unconditional(State):
    """Captures on any device, and leaves it to the report to say what failed."""

    def steps_aside(self, model: nn.Module, args: Any, kwargs: Any) -> bool:
        return False

    def run(self, captured: Captured, method: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return captured(method, model, *args, **kwargs)


@contextmanager
def copied(model: nn.Module, inputs: tuple[Any, ...], keyword_inputs: dict[str, Any]) -> Iterator[ModelCopy]:
    model = frameworks.network(unwrapped(model))  # a copy of the wrapper would communicate
    with _Detaching():
        duplicate, inputs, keyword_inputs = _deep_copy(model, inputs, keyword_inputs)
    # Functions are not copied, so one that closes over the model still calls the original's layers.
    with private_randomness(), scratch_buffers(model), collectives.isolated():
        yield ModelCopy(restore(duplicate), inputs, keyword_inputs)


def _deep_copy(model: nn.Module, *inputs: Any) -> tuple[Any, ...]:
    """Attributes that cannot be copied, such as locks and open files, are shared."""
    # A lazy module's buffers cannot copy themselves.
    shared: dict[int, Any] = {
        id(each): nn.UninitializedBuffer(device=each.device, dtype=each.dtype)  # type: ignore[call-arg]
        for each in model.buffers()
        if nn.parameter.is_lazy(each)
    }
    with suppress(TypeError):
        return copy.deepcopy((model, *inputs), dict(shared))
    for module in model.modules():
        for value in (value for name, value in vars(module).items() if name != "_modules"):
            try:
                copy.deepcopy(value, {id(each): each for each in model.modules()})
            except TypeError:
                shared[id(value)] = value
    return copy.deepcopy((model, *inputs), shared)


class _Detaching(PassiveMode):
    """Clones what `deepcopy` refuses: a tensor with a history, or of a subclass with no `new_empty` of its own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        if not tensor.is_leaf:
            return tensor.detach().requires_grad_().clone()
        try:
            return func(*args)
        except RuntimeError:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
