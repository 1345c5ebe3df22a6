"""What hotops must know about other libraries. It goes by their classes' names, and imports none of them."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from hotops.rewrite.frameworks import torchvision, ultralytics
from hotops.rewrite.frameworks.ultralytics import Accelerate

EXPORTERS = frozenset({"torch.jit._trace", "ultralytics.engine.exporter"})
"""The modules that call a model only to export it."""


def is_pipeline(model: object) -> bool:
    """Whether it is one of diffusers', which hold their networks as attributes."""
    return not {"DiffusionPipeline", "ModularPipeline"}.isdisjoint(_ancestors(type(model), "diffusers"))


def pickles_models(model: object) -> bool:
    """Whether it is from a library whose checkpoints are pickled models, which must open without hotops."""
    return bool(_ancestors(type(model), "ultralytics"))


def whole(model: nn.Module) -> nn.Module:
    """What the library's own training and inference start from, if the model is a part of that."""
    facade = ultralytics.facade_of(model)
    return model if facade is None else facade


def network(model: nn.Module) -> nn.Module:
    """The other way round: the part that takes tensors."""
    return (model._modules.get("model") if ultralytics.is_facade(type(model)) else None) or model


def members(cls: type, follower: Callable[[nn.Module], Accelerate]) -> dict[str, Any]:
    """For its accelerated subclass. `follower(model)` accelerates others with that model's settings."""
    return {"train": ultralytics.training(cls, follower)} if ultralytics.is_facade(cls) else {}


def is_left_to_python(function: FunctionType) -> bool:
    """Whether a method is not worth tracing. The layers that it calls still are."""
    return torchvision.is_box_arithmetic(function) or ultralytics.only_dispatches(function)


shortcut = torchvision.shortcut

stand_in = ultralytics.stand_in
"""For a call of a method, one that does the same in fewer graphs, or else the method."""


def _ancestors(cls: type, package: str) -> set[str]:
    return {each.__name__ for each in cls.__mro__ if each.__module__.partition(".")[0] == package}
