"""A digest of an operator's code. A result holds only for the code that was measured."""

import functools
import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

MAX_FUNCTIONS = 200


def of_folder(folder: Path) -> str:
    sources = sorted(path for path in folder.rglob("*.py") if path.name != "cases.py")
    return _digest(path.read_text(encoding="utf-8") for path in sources)


def of_candidates(candidates: Mapping[str, Any]) -> str:
    """Their names and sources, and those of the functions in their own modules that they call."""
    return _digest([*candidates, *(text for each in candidates.values() for text in _sources(each, set()))])


def _digest(texts: Iterable[str]) -> str:
    """Comments on lines of their own and changes of spacing leave it as it is."""
    code = (re.sub(r"^\s*#.*|\s+$", "", line) for text in texts for line in text.splitlines())
    return hashlib.sha256("\n".join(filter(None, code)).encode(errors="replace")).hexdigest()[:12]


def _sources(function: Any, seen: set[int]) -> Iterator[str]:
    if id(function) in seen or len(seen) > MAX_FUNCTIONS:
        return
    seen.add(id(function))
    if isinstance(function, functools.partial):
        bound = *enumerate(function.args), *function.keywords.items()
        yield repr([(name, value) for name, value in bound if isinstance(value, int | float | str)])
    inner = _unwrapped(function)
    if inner is not function:
        yield from _sources(inner, seen)
    elif not inspect.isfunction(function):
        yield getattr(function, "__qualname__", type(function).__qualname__)
    else:
        codes = list(_with_nested(function.__code__))
        try:
            yield inspect.getsource(function)
        except OSError:  # typed at a prompt
            yield repr([(code.co_code, code.co_names, list(filter(_is_literal, code.co_consts))) for code in codes])
        for name in (name for code in codes for name in code.co_names):
            called = function.__globals__.get(name)
            if callable(called) and getattr(called, "__module__", None) == function.__module__:
                yield from _sources(called, seen)


def _unwrapped(function: Any) -> Any:
    """The code inside a partial, a method, a decorator, a Triton kernel, a module or another callable object."""
    for attribute in ("func", "__func__", "__wrapped__", "fn", "forward"):
        if callable(inner := getattr(function, attribute, None)):
            return inner
    call = type(function).__call__
    return call if inspect.isfunction(call) else function


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_literal(constant: object) -> bool:
    return not isinstance(constant, CodeType | frozenset)  # these print differently in each process
