"""Silences what hotops' own work provokes, and nothing of the program's."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

# They print tracebacks about fake tensors, and advice for users of torch.compile.
NOISY_LOGGERS = "torch._subclasses.fake_tensor", "torch._dynamo.variables.tensor", "torch._dynamo.exc"


@contextmanager
def ignoring_warnings(is_ignored: Callable[[str], bool]) -> Iterator[None]:
    """By their text. `catch_warnings` would silence other threads, and repeat old warnings."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", SimpleNamespace(match=is_ignored), Warning, None, 0))
    try:
        yield
    finally:
        latest: Any = warnings.filters  # another thread may have made a copy
        for each in (filters, latest):
            with suppress(ValueError):
                each.remove(entry)


@contextmanager
def about_fakes(is_ours: Callable[[], bool]) -> Iterator[None]:
    """What fake tensors provoke, the real ones will provoke again. C++, though, gives most warnings only once."""

    def is_rehearsed(text: str) -> bool:
        return is_ours() and not text.startswith("hotops") and "Triggered internally" not in text

    def is_mild(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    with ignoring_warnings(is_rehearsed), ExitStack() as undo:
        for logger in map(logging.getLogger, NOISY_LOGGERS):
            logger.addFilter(is_mild)
            undo.callback(logger.removeFilter, is_mild)
        yield
