"""The operators that a program has replaced in `torch`, in `torch.nn.functional` or on `Tensor`.

A trace leaves each call of one to Python, so any that a graph makes is hotops' own: a fallback's, a launcher's or a
fake tensor's. Those must get PyTorch's. So while hotops' code runs, a `Switch` stands in each replacement's place.
A program that has replaced nothing gets none of this, and pays only for `replaced`.
"""

import ast
import gc
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import _C, Tensor

Place = tuple[Any, str]

_SYNTAX = {name for name in dir(Tensor) if name.startswith("__") and callable(vars(operator).get(name))}
_SYNTAX |= {f"__r{name[2:]}" for name in _SYNTAX} | {"__bool__", "__iter__", "__len__"}
UNTRACEABLE = frozenset({*_SYNTAX, "as_tensor", "size", "storage_offset", "stride"})
"""Python's syntax calls these with no name to see, or Dynamo does on its way to a graph."""

TORCH_OPERATORS = {*dir(_C._VariableFunctions), *torch.functional.__all__}
_ALIASES = {"logsigmoid": "log_sigmoid", "threshold": "_threshold"}
_WRAPPERS = "torch._dynamo", "torch.amp", "torch.utils"
_CALLS_FOR_THE_PROGRAM = (
    "hotops.rewrite.capture", "hotops.rewrite.frameworks", "hotops.rewrite.model", "hotops.report",
    "torch.autograd.graph", "torch.utils.checkpoint",
)  # fmt: skip


class _Home(NamedTuple):
    names: dict[str, Any]
    source: ModuleType
    """Where those that are written in Python are defined."""
    natives: tuple[object, ...]


_HOMES: dict[Any, _Home] = {
    torch: _Home(vars(torch), torch.functional, (_C._VariableFunctions,)),
    F: _Home(vars(F), F, (_C._nn, _C._VariableFunctions)),
    Tensor: _Home(gc.get_referents(vars(Tensor))[0], torch._tensor, (_C.TensorBase,)),
}
_IN_TORCH, _IN_FUNCTIONAL, _IN_TENSOR = (each.names for each in _HOMES.values())
_version = _C._dynamo.guards.dict_version  # type: ignore[attr-defined]


class Switch:
    """PyTorch's function for hotops, and the replacement for all others: other threads, hooks and recomputations."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original, self._replacement = original, replacement

    def _chosen(self) -> Any:
        return self._original if _is_for_hotops(sys._getframe()) else self._replacement

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._chosen()(*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        chosen = self._chosen()
        return chosen.__get__(instance, owner) if hasattr(type(chosen), "__get__") else chosen

    def __getattr__(self, name: str) -> Any:
        return self._original if name == "__wrapped__" else getattr(self._chosen(), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """For a hook that has read one, and copies it."""
        return operator.getitem, ((self._replacement,), 0)

    # A table of operators that is made meanwhile still serves when the replacement is gone.
    def __eq__(self, other: object) -> bool:
        return bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)


def _is_for_hotops(frame: FrameType | None) -> bool:
    """PyTorch and Python work for whoever has called them. Generated code has no module."""
    while frame:
        module = str(frame.f_globals.get("__name__", "torch"))
        package = module.partition(".")[0]
        if module.startswith(_CALLS_FOR_THE_PROGRAM):
            return False
        if package != "torch" and package not in sys.stdlib_module_names and module != __name__:
            return package in ("hotops", "triton")
        frame = frame.f_back
    return False


class _Survey:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.versions: object = None
        self.names = frozenset[str]()
        self.switches: dict[Place, Switch] = {}
        self.users = 0

    def renew(self) -> None:
        with self.lock:
            versions = _versions()
            found = dict(_foreigners())
            self.switches = {
                place: value if type(value) is Switch else Switch(original, value)
                for place, value in found.items()
                if place[1] not in _SYNTAX and (original := _original(*place))
            }
            self.names = frozenset(name for home, name in found if (home, name) in self.switches or name in _SYNTAX)
            self.versions = versions

    def count(self, change: int) -> None:
        """The switches stand for as long as any thread uses them."""
        with self.lock:
            self.users += change
            if replaced():
                are_set = [self._set(*each) for each in self.switches.items()]
                self.versions = _versions() if all(are_set) else None

    def _set(self, place: Place, switch: Switch) -> bool:
        """False if another thread has just put something else there. No call parts the test from the write."""
        (home, name), replacement = place, switch._replacement
        names, wanted = _HOMES[home].names, switch if self.users else replacement
        if is_as_surveyed := name in names and (names[name] is switch or names[name] is replacement):
            setattr(home, name, wanted)
        return is_as_surveyed


_survey = _Survey()


def _versions() -> tuple[int, int, int]:
    return _version(_IN_TORCH), _version(_IN_FUNCTIONAL), _version(_IN_TENSOR)


def replaced() -> frozenset[str]:
    """Their names, in whichever of the three places."""
    if _versions() != _survey.versions:
        _survey.renew()
    return _survey.names


def obstacle() -> str | None:
    """Why nothing can be traced, or None."""
    names = replaced() & UNTRACEABLE
    return f"the program has replaced PyTorch's `{min(names)}`" if names else None


def covers(namespace: dict[str, Any], name: str) -> bool:
    """Whether `replaced` tells of that name, which so needs no other watch."""
    if namespace is _IN_FUNCTIONAL:
        return name in replaced() or (name in _STOCK[F] and name[0].islower())
    return name in TORCH_OPERATORS if namespace is _IN_TORCH else namespace is _IN_TENSOR and name in replaced()


@contextmanager
def hidden() -> Iterator[None]:
    """From hotops' own code."""
    try:
        _survey.count(+1)
        yield
    finally:
        _survey.count(-1)


def hidden_from(run: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph that serves only while the same names are replaced. By its backward, others may be."""
    for function in torch.autograd.Function.__subclasses__():
        if function.__module__.startswith("hotops.") and function not in _hidden_backwards:
            _hidden_backwards.add(function)
            node: Any = function._backward_cls
            node.apply = _hiding(node.apply)
    return _hiding(run) if replaced() else run


_hidden_backwards: set[type] = set()


def _hiding(run: Callable[..., Any]) -> Callable[..., Any]:
    def hiding(*args: Any) -> Any:
        if not replaced():
            return run(*args)
        with hidden():
            return run(*args)

    return hiding


def _is_foreign(home: Any, name: str, value: Any) -> bool:
    """Whether it is a function under an operator's kind of name, and not PyTorch's of that name."""
    is_function = callable(value) or (hasattr(type(value), "__get__") and not inspect.isdatadescriptor(value))
    is_named_so = name in _SYNTAX or (name.lstrip("_")[:1].islower() and not name.startswith("__"))
    if not (is_function and is_named_so) or (home is torch and name not in TORCH_OPERATORS):
        return False
    if type(value) is FunctionType:
        module = f"{value.__globals__.get('__name__')}."
        if not module.startswith("torch.") or module.startswith(_WRAPPERS):
            return True
    elif type(value) not in (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType):
        return True
    return not name.startswith(("_", "has_torch_function")) and value.__name__ not in (name, _ALIASES.get(name))


_STOCK = {
    home: {name: value for name, value in each.names.copy().items() if not _is_foreign(home, name, value)}
    for home, each in _HOMES.items()
}


def _foreigners() -> Iterator[tuple[Place, Any]]:
    for home, stock in _STOCK.items():
        for name, value in _HOMES[home].names.copy().items():
            if value is not stock.get(name) and _is_foreign(home, name, value):
                yield (home, name), value


def _original(home: Any, name: str) -> Any:
    """None for a name that the program has added."""
    _, source, natives = _HOMES[home]
    found = (getattr(each, spelling, None) for spelling in (name, _ALIASES.get(name, name)) for each in natives)
    return _STOCK[home].get(name) or _defined_again(source).get(name) or next(filter(None, found), None)


@cache
def _defined_again(source: ModuleType) -> dict[str, Any]:
    """The file's functions, or `Tensor`'s methods. One that was replaced before hotops' import may be gone."""
    try:
        body = ast.parse(inspect.getsource(source)).body
    except OSError:
        return {}
    definitions: dict[str, ast.stmt] = {}  # the last of each name, and so none of TorchScript's overloads
    for each in next((each.body for each in body if isinstance(each, ast.ClassDef) and each.name == "Tensor"), body):
        match each:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)], ast.Call(ast.Name("boolean_dispatch"))):
                definitions[name] = each
    scope: dict[str, Any] = {}
    for each in definitions.values():
        with suppress(NameError):  # a property's setter
            exec(compile(ast.Module([each], []), str(source.__file__), "exec"), vars(source), scope)
    return scope
