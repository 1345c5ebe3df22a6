"""Ultralytics' trainer builds a network of its own, and its heads change their state inside a loop over the layers."""

import functools
import gc
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

Accelerate = Callable[[nn.Module], object]

_EVENT = "on_pretrain_routine_end"
_TASKS = "ultralytics.nn.tasks"
_DISPATCHERS = {
    *((_TASKS, f"BaseModel.{name}") for name in ("forward", "predict", "loss")),
    (__name__, "_with_head_apart.<locals>.predict"),
}


def is_facade(cls: type) -> bool:
    """Whether it is `YOLO` or its like, whose `model` is the network."""
    return issubclass(cls, _facade())


def facade_of(network: nn.Module) -> nn.Module | None:
    """That which holds the network, and would replace it to train. It marks its own with a task, and no way back."""
    if "task" not in vars(network) or not (facade := _facade()):
        return None
    candidates = (each for each in gc.get_objects() if issubclass(type(each), facade))
    return next((each for each in candidates if vars(each).get("_modules", {}).get("model") is network), None)


def _facade() -> Any:
    return getattr(sys.modules.get("ultralytics.engine.model"), "Model", ())


def training(original: Any, follower: Callable[[nn.Module], Accelerate]) -> Callable[..., Any]:
    """`YOLO.train`, with a callback. The trainer takes that along to its process for each GPU."""

    @functools.wraps(original.train)
    def train(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        callbacks = self.callbacks[_EVENT]
        callbacks.append(callback := functools.partial(_accelerate_trainer, follower(self)))
        try:
            return original.train(self, *args, **kwargs)
        finally:
            callbacks.remove(callback)

    return train


def _accelerate_trainer(accelerate: Accelerate, trainer: Any) -> None:
    accelerate(trainer.model)
    if trainer.ema:  # which validates after each epoch
        accelerate(trainer.ema.ema)


def only_dispatches(function: FunctionType) -> bool:
    """A trace of one of these would go through the whole network, only to break in the loss or in the head."""
    return (function.__module__, function.__qualname__) in _DISPATCHERS


def stand_in(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionType:
    """In eval, a head renews its anchors for each new size. That break would leave every layer a graph of its own."""
    if function.__qualname__ != "BaseModel._predict_once" or function.__module__ != _TASKS:
        return function
    return function if kwargs or args[0].training or any(args[2:]) else _with_head_apart(function)


@functools.cache
def _with_head_apart(predict_once: FunctionType) -> Any:
    def features(self: Any, x: Any) -> Any:
        return predict_once(_Headless(self), x)

    def predict(self: Any, x: Any, *options: Any) -> Any:
        return self.model[-1](features(self, x))

    return predict


class _Headless:
    def __init__(self, network: Any) -> None:
        *body, head = network.model
        self.model, self._network = [*body, _Passing(head)], network

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)


class _Passing:
    """Gives back what the head would have been given."""

    def __init__(self, head: Any) -> None:
        self.f, self.i = head.f, head.i

    def __call__(self, x: Any) -> Any:
        return x
