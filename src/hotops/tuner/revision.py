"""A result holds only for the code that was measured: a version of hotops' operators, or a digest of a user's."""

import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

OURS = "hotops-"
"""Begins the revision of hotops' own operators, as a user's may have the same name."""
MAX_CALLABLES = 300


def of_version(version: int) -> str:
    return f"{OURS}v{version}"


def of_candidates(candidates: Mapping[str, Any]) -> str:
    """Their names and sources, and those of the user's functions and classes that they name."""
    named = sorted(set(map(_source, _reachable(candidates.values()))))
    return _digest([*candidates, *map(_source, candidates.values()), *named])


def of_surroundings(candidates: Mapping[str, Any]) -> str:
    """The whole files that hold that code, and the numbers that it closes over.

    A change here is seldom one to the operator, so it calls for a check and not for a new race.
    """
    functions = [each for each in _reachable(candidates.values()) if inspect.isfunction(each) and _is_users(each)]
    texts = [
        repr([value for value in _closed_over(each) if isinstance(value, int | float | str)]) for each in functions
    ]
    for name in dict.fromkeys(each.__code__.co_filename for each in functions):
        with suppress(OSError):
            texts.append(Path(name).read_text(encoding="utf-8", errors="replace"))
    return _digest(texts)


def named_by(candidates: Mapping[str, Any]) -> list[Any]:
    """The callables that they are, wrap, bind or name, modules among them."""
    found = _reachable(candidates.values())
    partials = [each for each in found if isinstance(each, functools.partial)]
    return found + [bound for each in partials for bound in (*each.args, *each.keywords.values()) if callable(bound)]


def _digest(texts: Iterable[str]) -> str:
    """Comments on lines of their own and blank lines leave it as it is."""
    code = (re.sub(r"^\s*#.*|\s+$", "", line) for text in texts for line in text.splitlines())
    return hashlib.sha256("\n".join(filter(None, code)).encode(errors="replace")).hexdigest()[:12]


def _reachable(roots: Iterable[Any]) -> list[Any]:
    found = {id(root): root for root in roots}
    queue = list(found.values())
    for each in queue:
        for inner in filter(callable, _leads(each)):
            if id(inner) not in found and len(found) < MAX_CALLABLES:
                found[id(inner)] = inner
                queue.append(inner)
    return queue


def _leads(value: Any) -> Iterator[Any]:
    """What a callable wraps, and for the user's own code, what it names."""
    if inspect.isclass(value):
        members = (member for base in value.__mro__ if _is_users(base) for member in vars(base).values())
        yield from (getattr(member, "__func__", member) for member in members)
        return
    # A partial, a method, a decorator or a Triton kernel.
    for attribute in ("func", "__func__", "__self__", "__wrapped__", "fn"):
        with suppress(Exception):
            yield getattr(value, attribute)
    if inspect.ismethod(value):
        yield type(value.__self__)
    if not inspect.isfunction(value):
        yield type(value)
    elif _is_users(value):
        names = [name for code in with_nested(value.__code__) for name in code.co_names]
        for named in (*_closed_over(value), *map(value.__globals__.get, names)):
            is_module = inspect.ismodule(named) and _is_users(named)
            yield from map(vars(named).get, names) if is_module else [named]


def _is_users(value: Any) -> bool:
    """Whether it is the user's own code, and not an installed library's."""
    module = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None) or "")
    name, path = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    installed = path.startswith(sysconfig.get_path("stdlib")) or re.search(r"[\\/](site|dist)-packages[\\/]", path)
    return not installed and name.partition(".")[0] not in ("hotops", "torch", "triton", *sys.builtin_module_names)


def _source(value: Any) -> str:
    if isinstance(value, functools.partial):
        bound = *enumerate(value.args), *value.keywords.items()
        return repr([(name, each) for name, each in bound if isinstance(each, int | float | str)])
    if not inspect.isfunction(value):
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    try:
        return inspect.getsource(value.__code__)
    except OSError:  # typed at a prompt
        codes = with_nested(value.__code__)
        return repr([(code.co_code, code.co_names, list(filter(_is_literal, code.co_consts))) for code in codes])


def _closed_over(function: FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _is_literal(constant: object) -> bool:
    return not isinstance(constant, CodeType | frozenset)  # these print differently in each process
