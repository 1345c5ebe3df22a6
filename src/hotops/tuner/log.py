"""Diagnostics. Verbosity 1 is files and versions, 2 each search and its winner, 3 each look-up and candidate."""

import functools
import logging
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from hotops.tuner.settings import tunableop_setting, verbosity

EXAMPLES = 3
MAX_CAUSES = 12

_PARTICULARS = re.compile(r"(?<!\w)'.*'(?!\w)|(?<!\w)\".*\"|\[.*\]|(?<![a-z\d])-?\d[\d.e+]*")
"""What differs between two faults of one cause: quotations, shapes and numbers."""
_logger = logging.getLogger("hotops")


def say(level: int, message: str) -> None:
    if level <= verbosity():
        _configure(tunableop_setting("VERBOSE_FILENAME")[1])
        _logger.log(logging.INFO if level < 3 else logging.DEBUG, "hotops: %s", message)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"hotops: {message}", RuntimeWarning, stacklevel=2)


def progress(total: int | None, is_wanted: bool = True, **options: Any) -> Any:
    """A bar. A count with no end would clutter a log, so it shows only on a terminal."""
    from tqdm import tqdm

    has_terminal = getattr(sys.stderr, "isatty", bool)()  # a program's own stream may only write
    if not is_wanted or total == 0 or (total is None and not has_terminal):
        options["disable"] = True  # any other value would override TQDM_DISABLE
    return tqdm(total=total, leave=False, **options)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def raised(error: BaseException) -> str:
    """Why a candidate is skipped, short enough for a results file."""
    return f"raised {one_line(error)}"[:200]


def by_cause(faults: Iterable[tuple[str, str]], noun: str = "lines") -> list[str]:
    """From places and what is wrong at each, a few lines: where many share a cause, their count and some examples."""
    groups: dict[str, list[str]] = {}
    for place, fault in faults:
        groups.setdefault(_PARTICULARS.sub("", fault), []).append(f"{place}: {fault}")
    largest = sorted(groups.values(), key=len, reverse=True)
    if len(largest) > MAX_CAUSES:
        largest[MAX_CAUSES:] = [[fault for group in largest[MAX_CAUSES:] for fault in group]]
    lines: list[str] = []
    for group in largest:
        lines += group if len(group) <= EXAMPLES else [f"{len(group)} {noun}, such as {'; '.join(group[:EXAMPLES])}"]
    return lines


@functools.cache
def _configure(destination: str | None) -> None:
    """Someone has asked for diagnostics, so they must show. Handlers that the program has set up are enough."""
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.DEBUG)
    if destination not in (None, "err", "out"):
        try:
            return _logger.addHandler(logging.FileHandler(str(destination), encoding="utf-8"))
        except OSError as error:
            warn_once(f"cannot write diagnostics to {destination}: {error.strerror}")
    if destination == "out" or not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler(sys.stdout if destination == "out" else sys.stderr))
