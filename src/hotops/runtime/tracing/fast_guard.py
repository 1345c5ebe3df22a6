"""A quicker way to pass a trace's guards, for a model that is as it was.

Dynamo makes about 35 tests for each layer, which take longer than a GPU needs for a small image. Most ask only for a
type, a dictionary's keys or a literal. Here those become one pattern, which fast_guard.c compares by pointers, and the
others stay Dynamo's. A call that misses the pattern gets Dynamo's own verdict.

A pattern holds only types and literals, and so keeps no layer or tensor alive.
"""

import functools
import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hotops.runtime import modes, patches, signals, toolchain
from hotops.runtime.layouts import matcher

WARM_UPS = 8
"""Calls that pass before a pattern is made. Each further one waits twice as long."""
LEAST_TENSORS = 8
"""With fewer, Dynamo's guards are as quick."""

_DICT, _SEQUENCE, _INSTANCE, _OBJECT, _TENSOR = range(5)
_LITERALS = {bool, int, float, str, type(None), torch.dtype, torch.device}
_ON_TYPES = {"TYPE_MATCH", "NOT_NONE"}
_ON_LITERALS = {*_ON_TYPES, "EQUALS_MATCH", "LENGTH_CHECK", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH"}
_ON_CONTAINERS = {*_ON_TYPES, "LENGTH_CHECK", "DICT_LENGTH", "DICT_CONTAINS"}
_ON_TENSORS = {*_ON_TYPES, "TENSOR_MATCH", "NO_TENSOR_ALIASING", "DIMENSION_DYNAMIC_MARKING_GUARD"}
"""The last only watches for `mark_dynamic`, which changes no result."""
_REGISTRIES = "_parameters", "_buffers", "_modules"
_WAYS_TO_CLASS_DICTIONARIES = "TypeDictGuardAccessor", "TypeMROGuardAccessor", "TupleGetItemGuardAccessor"
_NO_HASATTR = re.compile(r"not hasattr\([^#]*, '(\w+)'\)")
_ABSENT = object()

Variables = dict[str, Any]
Manager = Any


class FastGuard:
    def __init__(self, root: Manager) -> None:
        self._root = root
        self._shortcut: Callable[[Variables], bool] | None = None
        self._passes, self._due = 0, WARM_UPS

    def __call__(self, variables: Variables) -> bool:
        if self._shortcut and self._shortcut(variables):
            return True
        if not self._root.check(variables):
            return False
        self._passes += 1
        if self._passes >= self._due and not modes.capturing():
            self._shortcut, self._due = _shortcut(self._root, variables), 2 * self._passes
        return True


@patches.hidden()
def _shortcut(root: Manager, variables: Variables) -> Callable[[Variables], bool] | None:
    """For a call that has just passed. Only its yes is final, as a clone sees the modes of the root's last call."""
    count = sum("TENSOR_MATCH" in _tests(each) for each in _tree(root))
    if count < LEAST_TENSORS or (native := _native()) is None:
        return None
    walk = _Walk(functools.cache(native.version))
    pattern, match, trail = walk.pattern(root, variables, is_state=False), native.match, bytearray()
    if len(walk.tensors) != count or not all(map(modes.is_plain, walk.tensors)):
        return None
    check_rest = root.clone_manager(lambda manager: manager not in walk.covered).check
    check_tensors = matcher(walk.tensors, walk.of_any_size)  # of them all, as it also sees that no two are one

    def check(variables: Variables) -> bool:
        tensors = check_rest(variables) and match(variables, pattern, trail)
        return bool(tensors) and check_tensors(*tensors)

    return check


class _Walk:
    """Follows Dynamo's guard managers and the values that they guard, side by side. *State* is what lies in a layer."""

    def __init__(self, version: Callable[[type], int]) -> None:
        self._version = version
        self.covered: set[Manager] = set()
        """Those that the pattern stands for, with all below them."""
        self.tensors: list[Tensor] = []
        self.of_any_size: set[int] = set()
        """The places of those tensors whose guards stay Dynamo's."""

    def pattern(self, manager: Manager, value: Any, is_state: bool) -> Any:
        kind, tests, below = type(value), _tests(manager), dict(_named_children(manager))
        is_state = is_state or issubclass(kind, nn.Module)
        if is_state and _is_literal(value) and not tests <= _ON_TYPES:
            if all(_tests(each) <= _ON_LITERALS for each in _tree(manager)):
                self.covered.add(manager)
            return value
        if "TENSOR_MATCH" in tests and issubclass(kind, Tensor):
            pattern, known = [_TENSOR, kind], _ON_TENSORS
            if below or not (is_state and tests <= known):
                self.of_any_size.add(len(self.tensors))
            self.tensors.append(value)
        elif not (is_state or below):
            return ...
        elif _has_plain_keys(value):
            pattern, known = [_DICT, kind], _ON_CONTAINERS
            for i, (key, item) in enumerate(dict.items(value)):
                ways = f"DictGetItemGuardAccessor({key!r})", f"FrameLocalsGuardAccessor(key={key!r}", f"value {i}"
                pattern += [self._key(below.get(f"key {i}"), key), self._part(below, ways, item, is_state)]
        elif kind in (list, tuple):
            way, known = f"{kind.__name__.title()}GetItemGuardAccessor", _ON_CONTAINERS
            parts = (self._part(below, [f"{way}({i})"], item, is_state) for i, item in enumerate(value))
            pattern = [_SEQUENCE, kind, *parts]
        elif (attributes := self._attributes(below, value)) and not issubclass(kind, type):
            own = object.__getattribute__(value, "__dict__")
            pattern, known = [_INSTANCE, kind, None, self.pattern(attributes, own, is_state)], _ON_TYPES
        else:
            pattern, known = [_OBJECT, kind], _ON_TYPES
        if lookups := _lookups(manager, value) if self._is_a_plain_layer(value) else None:
            self.covered.update(lookups - {manager})
            pattern = [_INSTANCE, kind, self._version(kind), _with_all_names(pattern[3:], value.__dict__)]
            known = {*known, "NO_HASATTR"} if manager in lookups else known
        if is_state and tests <= known and self.covered.issuperset(_children(manager)):
            self.covered.add(manager)
        return pattern

    def _attributes(self, below: dict[str, Manager], value: Any) -> Manager | None:
        """If the class has a `__getattr__` of its own, torch 2.14 reaches the layers through the name `__dict__`."""
        kind: Any = type(value)
        is_plain = issubclass(kind, nn.Module) and kind.__getattribute__ is object.__getattribute__
        ways = "GetGenericDictGuardAccessor", *["GetAttrGuardAccessor(__dict__)"] * is_plain
        managers = [below[way] for way in ways if way in below]
        return max(managers, key=lambda each: len(managers) > 1 and len([*_tree(each)]), default=None)

    def _is_a_plain_layer(self, value: Any) -> bool:
        """Whether its class's version and its dictionaries' keys decide which attributes it has."""
        kind: Any = type(value)
        if not issubclass(kind, nn.Module) or kind.__getattribute__ is not object.__getattribute__:
            return False
        names = [vars(value), *map(vars(value).get, _REGISTRIES)]
        return (
            kind.__getattr__ is nn.Module.__getattr__ and all(map(_has_plain_keys, names)) and self._version(kind) > 0
        )

    def _part(self, below: dict[str, Manager], ways: Sequence[str], value: Any, is_state: bool) -> Any:
        manager = next(filter(None, map(below.get, ways)), None)
        return self.pattern(manager, value, is_state) if manager else ...

    def _key(self, manager: Manager | None, key: str | int) -> str | int:
        if manager and _tests(manager) <= _ON_LITERALS and not _children(manager):
            self.covered.add(manager)
        return key


def _lookups(manager: Manager, layer: nn.Module) -> set[Manager]:
    """Those below that only ask which names the layer or its class has; and itself, if it asks for absent ones."""
    static = functools.partial(inspect.getattr_static, type(layer), default=_ABSENT)
    found = set()
    for way, child in _named_children(manager):
        if way == "TypeGuardAccessor":
            is_lookup = all(_tests(each) <= {"DICT_CONTAINS"} for each in _tree(child)) and all(
                way.startswith(_WAYS_TO_CLASS_DICTIONARIES) for each in _tree(child) for way, _ in _named_children(each)
            )
        else:
            is_method = type(static(way.removeprefix("GetAttrGuardAccessor(")[:-1])) is FunctionType
            is_lookup = is_method and not (_tests(child) or _children(child))
        found |= {child} if is_lookup else set()
    guards = [each for each in manager.get_leaf_guards() if type(each).__name__ == "NO_HASATTR"]
    names = [_NO_HASATTR.match("".join(each.verbose_code_parts())) for each in guards]
    return found | {manager} if names and all(name and static(name[1]) is _ABSENT for name in names) else found


def _with_all_names(known: list[Any], attributes: dict[str, Any]) -> list[Any]:
    """A pattern for a layer's dictionary and for its registries' keys. `known` has the one so far, if any."""

    def keys(of: dict[str, Any]) -> list[Any]:
        return [_DICT, type(of), *(each for key in dict.keys(of) for each in (key, ...))]

    pattern = known[0] if known else keys(attributes)
    for i in range(2, len(pattern), 2):
        if pattern[i] in _REGISTRIES and pattern[i + 1] is ...:
            pattern[i + 1] = keys(attributes[pattern[i]])
    return pattern


def _has_plain_keys(value: Any) -> bool:
    return type(value) in (dict, OrderedDict) and all(type(key) in (str, int) for key in dict.keys(value))


def _tests(manager: Manager) -> set[str]:
    return {type(each).__name__ for each in manager.get_leaf_guards()}


def _named_children(manager: Manager) -> Iterator[tuple[str, Manager]]:
    for accessor, child in zip(manager.get_accessors(), manager.get_child_managers(), strict=True):
        yield accessor.repr().partition(", framelocals_idx")[0], child
    for i, pair in getattr(manager, "get_key_value_managers", dict)().items():
        yield from ((f"{role} {i}", child) for role, child in zip(("key", "value"), pair, strict=True) if child)


def _children(manager: Manager) -> list[Manager]:
    return [child for _, child in _named_children(manager)]


def _tree(manager: Manager) -> Iterator[Manager]:
    yield manager
    for child in _children(manager):
        yield from _tree(child)


def _is_literal(value: object) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in _LITERALS


@functools.cache
@signals.deferred()
def _native() -> ModuleType | None:
    try:
        return toolchain.build_module(Path(__file__).with_suffix(".c"))
    except Exception:  # with no C compiler, there are no kernels to wait for either
        return None
