"""Tensor subclasses. Dynamo traces their `__torch_function__` into a graph, where torch 2.11 then calls it again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hotops.runtime import modes


def dispatching_once(run: Callable[..., Any], inputs: list[Any]) -> Callable[..., Any]:
    """`run`, for a graph and the inputs that it was traced with. Raises if it cannot be made right."""
    overriding = {type(each) for each in inputs if isinstance(each, Tensor) and modes.overrides_functions(type(each))}
    traced = {each for each in overriding if each.__torch_dispatch__ is Tensor.__torch_dispatch__}
    if not traced:
        return run
    if traced != overriding:  # the others' is not traced, and one switch serves all
        raise NotImplementedError("it mixes tensor subclasses with and without __torch_dispatch__")

    def once(*args: Any) -> Any:
        with modes.no_function_overrides():
            return run(*args)

    return once
