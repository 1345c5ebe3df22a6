"""A `forward` that a library has wrapped on the instance, as Hugging Face's does for mixed precision and offloading.

A wrapper that came before `accelerate` holds the plain method. It is given the captured one, which does the same once
the model is restored.
"""

from contextlib import suppress
from types import CellType, MethodType
from typing import Any

from torch import nn

from hotops.rewrite.model.entries import wrapped


def can_be_redirected(model: nn.Module) -> bool:
    """Whether a call of the model ends up in its class's `forward`, or can be made to."""
    if "forward" not in vars(model):
        return True
    chain, method = _chain(model), type(model).forward
    if any(hasattr(each, "_torchdynamo_orig_callable") for each in chain):  # the program's compiler has it
        return False
    methods = wrapped(method)
    if _function(chain[-1]) is not methods[-1]:
        return False
    held = [*map(_contents, _cells(chain, methods)), *vars(model).values()]
    return any(_function(each) is known for each in held for known in methods)


def redirect(model: nn.Module, plain: Any, captured: Any) -> None:
    def is_plain(value: Any) -> bool:
        return value is plain or (type(value) is MethodType and value.__func__ is plain and value.__self__ is model)

    if "forward" not in vars(model):
        return
    for cell in _cells(_chain(model), [captured, *wrapped(plain)]):
        if is_plain(value := _contents(cell)):
            cell.cell_contents = captured if value is plain else MethodType(captured, model)
    bound = [name for name, value in vars(model).items() if value is not plain and is_plain(value)]
    vars(model).update(dict.fromkeys(bound, MethodType(captured, model)))


def _chain(model: nn.Module) -> list[Any]:
    return wrapped(vars(model)["forward"])


def _cells(chain: list[Any], methods: list[Any]) -> list[CellType]:
    """Of the instance's wrappers, and not of the class's own decorators."""
    wrappers = (each for each in chain if all(_function(each) is not method for method in methods))
    return [cell for each in wrappers for cell in getattr(each, "__closure__", None) or ()]


def _function(value: Any) -> Any:
    return value.__func__ if type(value) is MethodType else value


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # not assigned yet
        return cell.cell_contents
