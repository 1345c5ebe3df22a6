"""A model's entry points: the methods through which a program reaches its layers."""

import dis
import inspect
from collections.abc import Collection
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from hotops.runtime.dynamo import DEFERRED
from hotops.tuner.revision import with_nested

_METHODS = FunctionType, classmethod


class Survey(NamedTuple):
    """Of the methods other than the forwards."""

    entries: list[str]
    """The public ones that name a child, themselves or through other methods, as an autoencoder's `decode` does."""
    untraced: set[FunctionType]
    """Those that name none, or have a loop. It may be over tiles or time steps, which a graph would unroll."""


def has_forward(module: nn.Module) -> bool:
    return inspect.unwrap(inspect.getattr_static(type(module), "forward")) is not nn.Module.forward


def is_forward(name: str) -> bool:
    return name == "forward" or name.startswith("forward_")


def forwards(cls: type) -> list[str]:
    others = (name for name in dir(cls) if name.startswith("forward_"))
    return ["forward", *(name for name in others if _runs_when_called(cls, name))]


def survey(cls: type, children: Collection[str]) -> Survey:
    """Reads the names in their bytecode. A wrong guess costs speed, and changes no result."""
    functions: dict[str, list[FunctionType]] = {}
    for base in (each for each in cls.__mro__ if not each.__module__.startswith("torch.")):
        for name, member in vars(base).items():
            if inspect.isfunction(member) and not (is_forward(name) or hasattr(nn.Module, name)):
                functions.setdefault(name, []).extend(filter(inspect.isfunction, wrapped(member)))
    codes = {name: [code for each in found for code in with_nested(each.__code__)] for name, found in functions.items()}
    names = {name: {each for code in found for each in code.co_names} for name, found in codes.items()}
    loops = {name for name, found in codes.items() if any(dis.opmap["FOR_ITER"] in c.co_code[::2] for c in found)}

    def with_callers(methods: set[str]) -> set[str]:
        while callers := {name for name in names.keys() - methods if not names[name].isdisjoint(methods)}:
            methods = methods | callers
        return methods

    reaching = with_callers({name for name in names if not names[name].isdisjoint(children)})
    traced = reaching - with_callers(loops & reaching)
    return Survey(
        [name for name in reaching if name[0] != "_" and _runs_when_called(cls, name)],
        {each for name in functions.keys() - traced for each in functions[name]},
    )


def reached_through_own_type(cls: type) -> set[str]:
    """The overridden names that its methods may look up on `super(type(self), self)`, however they spell the type."""
    members = (each for base in cls.__mro__ for each in vars(base).values())
    inner = (each.fget if type(each) is property else each for each in members)
    functions = (each for member in inner if type(member) in _METHODS for each in wrapped(member))
    codes = (code for each in functions if type(each) is FunctionType for code in with_nested(each.__code__))
    names = {
        name for code in codes if "super" in code.co_names and _passes_super_a_type(code) for name in code.co_names
    }
    inherited = {name for base in cls.__mro__[1:] for name in vars(base)}
    return names & vars(cls).keys() & inherited


def _passes_super_a_type(code: CodeType) -> bool:
    """One that it works out, and does not name."""
    steps = (each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL"))
    firsts = (second for first, second in pairwise(steps) if (first.opname, first.argval) == ("LOAD_GLOBAL", "super"))
    return any(each.argval in ("type", "self") or each.opname.startswith("LOAD_FAST") for each in firsts)


def wrapped(function: Any) -> list[Any]:
    """A decorated function, and then each one inside it."""
    chain = [function]
    while (inner := getattr(chain[-1], "__wrapped__", None)) is not None and all(inner is not each for each in chain):
        chain.append(inner)
    return chain


def _runs_when_called(cls: type, name: str) -> bool:
    """Whether it is a plain method. A generator's body, or a coroutine's, runs after any capture has ended."""
    member = inspect.getattr_static(cls, name)
    return inspect.isfunction(member) and not member.__code__.co_flags & DEFERRED
