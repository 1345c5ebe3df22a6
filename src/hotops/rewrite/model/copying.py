"""What `copy`, pickle and TorchScript make of an accelerated model."""

import copy
import copyreg
from collections.abc import Callable
from typing import Any

from torch import nn

from hotops.rewrite.model.classes import original_class
from hotops.rewrite.model.entries import has_forward


def reduced(model: nn.Module, accelerate: Callable[..., Any], *settings: Any) -> tuple[Any, ...]:
    """Copies and unpickles as `accelerate(plain_model, *settings)`."""
    # Protocol 1 passes the class as a plain argument, so the original can take its place.
    build, args, *contents = _reduced_as_original(model, 1)
    return accelerate, (_Rebuilt(build, args), *settings), *contents


def reduced_portably(model: nn.Module, protocol: int, accelerate: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Copies go through `accelerate`, and pickles are byte for byte a plain model's. Its class must be disguised."""
    build, *rest = _reduced_as_original(model, protocol)

    def __newobj__(*args: Any) -> Any:  # pickle writes an opcode for any function of this name (PEP 307)
        return accelerate(build(*args))

    return __newobj__ if build is vars(copyreg)["__newobj__"] else build, *rest


def shallow(model: nn.Module) -> nn.Module:
    """`copy.copy` would leave a `_Rebuilt` as it is."""
    recipe: Any = model.__reduce_ex__(4)
    build, args, *contents = recipe
    args = [copy.copy(each) if isinstance(each, _Rebuilt) else each for each in args]
    duplicate: Any = copy.copy(_Rebuilt(build, tuple(args), *contents))
    return duplicate


def scriptable(model: nn.Module) -> nn.Module:
    plain = _shell(model, original := original_class(model))
    return plain.__prepare_scriptable__() if hasattr(original, "__prepare_scriptable__") else plain


def _reduced_as_original(model: nn.Module, protocol: int) -> tuple[Any, ...]:
    original = original_class(model)
    build, args, *contents = original.__reduce_ex__(model, protocol)
    is_ours = [isinstance(arg, type) and original in arg.__bases__ and isinstance(model, arg) for arg in args]
    return build, tuple(original if ours else arg for arg, ours in zip(args, is_ours, strict=True)), *contents


def _shell(module: nn.Module, cls: Any) -> Any:
    """Shares a module's state but not its containers, in which scripting replaces the children."""
    shell = object.__new__(cls)
    children = {
        name: child if child is None or has_forward(child) else _shell(child, type(child))
        for name, child in module._modules.items()
    }
    vars(shell).update(vars(module), _modules=children)
    return shell


class _Rebuilt:
    """Copies and unpickles as `build(*args)`."""

    def __init__(self, build: Any, args: tuple[Any, ...], *contents: Any) -> None:
        self.recipe = build, args, *contents

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe
