"""The modes that a Dynamo graph enters and leaves by plain calls, so that an error skips the leaving."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

GRAD_MODE, _ENTER_AUTOCAST = torch._C._set_grad_enabled, torch.amp.autocast_mode._enter_autocast
TARGETS = GRAD_MODE, _ENTER_AUTOCAST, torch.amp.autocast_mode._exit_autocast


def grad_mode(is_enabled: bool) -> Any:
    return torch.enable_grad() if is_enabled else torch.no_grad()


def inherit_autocast_cache(graph: fx.Graph) -> None:
    """So that a caller can turn the cache of cast weights off, although `torch.cuda.amp.autocast` asks for it."""
    for node in graph.find_nodes(op="call_function", target=_ENTER_AUTOCAST):
        if node.args[3:] == (True,):
            node.update_arg(3, None)


def nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _nest(depth: int) -> None:
    while (now := nesting()) != depth:
        (torch.autocast_increment_nesting if now < depth else torch.autocast_decrement_nesting)()


_PLACES = "cpu", "cuda"
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (nesting, _nest),
    (torch.is_grad_enabled, torch._C._set_grad_enabled),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *((partial(torch.is_autocast_enabled, place), partial(torch.set_autocast_enabled, place)) for place in _PLACES),
    *((partial(torch.get_autocast_dtype, place), partial(torch.set_autocast_dtype, place)) for place in _PLACES),
]


def positions() -> list[Any]:
    return [get() for get, _ in _SWITCHES]


def adopt(others: list[Any]) -> None:
    """Another thread's positions. Threads share the cache of cast weights, so this one never fills or clears it."""
    for (_, put), value in zip(_SWITCHES, others, strict=True):
        put(value)
    torch.set_autocast_cache_enabled(False)
    torch.autocast_increment_nesting()


def _put_back(before: list[Any]) -> None:
    for (_, put), value in zip(_SWITCHES, before, strict=True):
        put(value)
    if not nesting():
        torch.clear_autocast_cache()


def restored_on_error(run: Callable[..., Any], graph: fx.Graph) -> Callable[..., Any]:
    """`run`, which runs `graph`, but leaves the modes as the program's `with` would."""
    if not any(node.target in TARGETS for node in graph.nodes):
        return run

    def restoring(*inputs: Any) -> Any:
        before = positions()
        try:
            return run(*inputs)
        except BaseException:
            _put_back(before)
            raise

    return restoring


@contextmanager
def put_back_afterwards() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether they differ."""
    before = positions()
    try:
        yield lambda: positions() != before
    finally:
        _put_back(before)
