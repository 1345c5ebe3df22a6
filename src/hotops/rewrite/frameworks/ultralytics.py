"""`YOLO(...).train()` builds a new network, in this process or in one for each GPU. A callback accelerates it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Accelerate = Callable[[nn.Module], object]

_EVENT = "on_pretrain_routine_end"


def training(original: Any, follower: Callable[[nn.Module], Accelerate]) -> Callable[..., Any]:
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
