"""A call's arguments and outputs, which may nest tensors in tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]
Candidate = Callable[..., Any]


def flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from flatten(item)
    else:
        yield value


def replace_each(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of `value`, with `function` applied to all that is of that kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: replace_each(kind, function, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [replace_each(kind, function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def map_tensors(function: Callable[[Tensor], Tensor], args: Any) -> Any:
    """New leaves, which require gradients where the old ones did."""
    return replace_each(Tensor, lambda tensor: function(tensor.detach()).requires_grad_(tensor.requires_grad), args)


def tensors(value: Any) -> dict[int, Tensor]:
    """By position among all the flattened values."""
    return {i: each for i, each in enumerate(flatten(value)) if isinstance(each, Tensor)}


def differentiable(value: Any) -> dict[int, Tensor]:
    return {i: tensor for i, tensor in tensors(value).items() if tensor.requires_grad}


def device_of(args: Arguments) -> torch.device:
    """Where the work happens. A scalar on the CPU may go with tensors on a GPU."""
    places = (each.device if isinstance(each, Tensor) else each for each in flatten(args))
    device = next((each for each in places if isinstance(each, torch.device) and each.type != "cpu"), None)
    if device == torch.device("cuda"):
        return torch.device("cuda", torch.cuda.current_device())
    return device or torch.device("cpu")
