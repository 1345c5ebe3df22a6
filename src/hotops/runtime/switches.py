"""The modes that a Dynamo graph enters and leaves by plain calls, so that an error skips the leaving."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def _nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _nest(depth: int) -> None:
    while (now := _nesting()) != depth:
        (torch.autocast_increment_nesting if now < depth else torch.autocast_decrement_nesting)()


_PLACES = "cpu", "cuda"
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (_nesting, _nest),
    (torch.is_grad_enabled, torch._C._set_grad_enabled),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *((partial(torch.is_autocast_enabled, place), partial(torch.set_autocast_enabled, place)) for place in _PLACES),
    *((partial(torch.get_autocast_dtype, place), partial(torch.set_autocast_dtype, place)) for place in _PLACES),
    *(
        (getattr(torch.backends.cuda, f"{name}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
]


def positions() -> list[Any]:
    return [get() for get, _ in _SWITCHES]


def put_back(before: list[Any], error: BaseException | None = None) -> None:
    """Inference mode ends with the object that began it, which the `error`'s traceback would keep alive."""
    for frame, _ in traceback.walk_tb(error.__traceback__) if error else ():
        if "_enter_inference_mode" in frame.f_code.co_varnames:
            frame.clear()
    for (_, put), value in zip(_SWITCHES, before, strict=True):
        put(value)
    if not _nesting():
        torch.clear_autocast_cache()


@contextmanager
def put_back_afterwards() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether they differ."""
    before = positions()
    try:
        yield lambda: positions() != before
    finally:
        put_back(before)
