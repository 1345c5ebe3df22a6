"""Calls that warn. In a graph they blame its frame, and so would escape a filter on the caller's module."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from hotops.runtime import dynamo
from hotops.runtime.tracing.opaque import leave_to_python


class Warners:
    """Leaves such a call to Python, if there is a filter that needs it."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._is_running = False

    def hear(self, text: str) -> bool:
        """Stands among the filters, and silences what the real call will say again."""
        if is_heard := self._is_running and dynamo.is_tracing.get() and not text.startswith("hotops"):
            self._texts.append(text)
        return is_heard

    def run(self, run_fake: Callable[..., Any], *args: Any) -> Any:
        self._texts.clear()
        was_always, self._is_running = torch.is_warn_always_enabled(), True
        torch.set_warn_always(True)  # or the fake call would use up a warning that C++ gives only once
        try:
            result = run_fake(*args)
        finally:
            self._is_running = False
            torch.set_warn_always(was_always)
        if texts := self._texts.copy():
            callers = {nn.Module.__module__, *_modules(InstructionTranslator.current_tx().output.current_tx)}
            if _are_filtered(texts, callers):
                leave_to_python("a warning that is filtered by its module")

            def stay_unfiltered(builder: Any, guard: Any) -> None:
                root = builder.guard_manager.root
                root.add_lambda_guard(lambda _: not _are_filtered(texts, callers), [], guard.user_stack)

            install_guard(GlobalStateSource().make_guard(stay_unfiltered))
        return result


def _modules(tx: Any) -> list[str]:
    return [str(tx.f_globals.get("__name__")), *_modules(tx.parent)] if tx else []


def _are_filtered(texts: list[str], callers: set[str]) -> bool:
    return any(
        any(re.match(module, each) for each in callers) and (message is None or any(map(message.match, texts)))
        for _, message, category, module, _ in warnings.filters
        if module and (issubclass(UserWarning, category) or issubclass(FutureWarning, category))  # PyTorch's kinds
    )
