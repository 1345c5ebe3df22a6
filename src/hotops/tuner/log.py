"""Diagnostics. Verbosity 1 is files and versions, 2 each search and its winner, 3 each look-up and candidate."""

import functools
import logging
import sys
import warnings

from hotops.tuner.settings import tunableop_setting, verbosity

_logger = logging.getLogger("hotops")


def say(level: int, message: str) -> None:
    if level <= verbosity():
        _configure(tunableop_setting("VERBOSE_FILENAME")[1])
        _logger.log(logging.INFO if level < 3 else logging.DEBUG, "hotops: %s", message)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"hotops: {message}", RuntimeWarning, stacklevel=2)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def raised(error: BaseException) -> str:
    """Why a candidate is skipped, short enough for a results file."""
    return f"raised {one_line(error)}"[:200]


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
