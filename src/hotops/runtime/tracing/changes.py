"""What Dynamo's guards miss, and what changes too often to be guarded."""

import gc
import math
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_, is_not, ne
from types import FunctionType, MethodDescriptorType, MethodType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard, install_no_tensor_aliasing_guard
from torch._dynamo.source import AttrSource, GetItemSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import VariableTracker

from hotops.runtime import modes, patches
from hotops.runtime.tracing.known import module_of

_ABSENT = object()
_IS_HEAP_TYPE = 1 << 9
_METHODS = MethodType, classmethod, staticmethod
"""Nothing else is asked for its `__func__`: a stand-in for a missing library raises whatever it is asked."""
_code, _ancestry = attrgetter("__code__"), attrgetter("__mro__")

HOLDERS = variables.BaseListVariable, variables.ConstDictVariable, variables.UserDefinedObjectVariable
KEY = getattr(variables.ConstDictVariable, "_HashableTracker", None) or vars(variables.dicts)["HashableTracker"]
"""Dynamo's wrapper of a dictionary's key or a set's member."""
BAKED_VALUES = 3
"""So many make a value volatile. A number's second graph takes it as an input, which is usually the last."""


class Bindings:
    """The functions and class attributes that a trace has looked up. Dynamo assumes that most are never replaced."""

    def __init__(
        self,
        classes: set[type],
        modules: Iterable[dict[str, Any]],
        names: set[str],
        missing: Iterable[tuple[dict[str, Any], str]],
        with_world: bool,
    ) -> None:
        self._names = names
        self._world = _world() if with_world else _ABSENT
        ancestors = {each for cls in classes for each in cls.__mro__ if each.__flags__ & _IS_HEAP_TYPE}
        self._classes = gc.get_referents(*map(vars, ancestors))  # the dictionaries, as their proxies are slow
        self._size = sum(map(len, self._classes))
        self._attributes = list(map(self._watched, self._classes))

        bound = [(each, name) for each in self._classes for name in self._watched(each)]
        bound += [(each, name) for each in modules for name in names if callable(each.get(name))]
        bound = [*(each for each in bound if not patches.covers(*each)), *missing]
        self._places = [each for each, _ in bound], [name for _, name in bound], repeat(_ABSENT)
        self._values: list[Any] = list(map(dict.get, *self._places))
        # A reloader replaces a function's code, and leaves PyTorch alone.
        functions = (each.__func__ if issubclass(type(each), _METHODS) else each for each in self._values)
        self._functions = [f for f in functions if type(f) is FunctionType and not module_of(f).startswith("torch.")]
        self._heirs = [each for each in classes if each in ancestors]
        self._parts = self._current_parts()

    def _watched(self, namespace: Mapping[str, Any]) -> set[str]:
        return {
            name for name, value in namespace.items() if name in self._names or (name[:2] == "__" and callable(value))
        }

    def _current_parts(self) -> list[Any]:
        return [*map(_code, self._functions), *map(_ancestry, self._heirs)]

    def replaced(self) -> list[str]:
        """Every call asks, so the usual answer takes no loop in Python."""
        names: list[str] = []
        if not all(map(is_, map(dict.get, *self._places), self._values)):
            names += compress(self._places[1], map(is_not, map(dict.get, *self._places), self._values))
        if (parts := self._current_parts()) != self._parts:
            owners: Any = compress([*self._functions, *self._heirs], map(ne, parts, self._parts))
            names += (each.__name__ for each in owners)
        if (size := sum(map(len, self._classes))) != self._size:  # a new attribute may hide an inherited one
            names += [
                n for each, old in zip(self._classes, self._attributes, strict=True) for n in self._watched(each) - old
            ]
            self._size = self._size if names else size
        return names if self._world is _ABSENT or self._world == _world() else [*names, "the default process group"]


def _world() -> object:
    group = torch.distributed.group.WORLD
    return group and weakref.ref(group)


def guard_beyond_equality(source: Any, value: Any) -> None:
    """Dynamo's guards take -0.0 for 0.0, `(1.0,)` for `(1,)` and one method for another, and miss `move_to_end`."""
    if type(value) is float and value == 0:
        install_guard(source.make_guard(_same_sign))
    elif type(value) is MethodType and type(value.__func__) is FunctionType:
        install_guard(AttrSource(source, "__func__").make_guard(GuardBuilder.CLOSURE_MATCH))
    elif type(value) in (MethodDescriptorType, WrapperDescriptorType) and value.__objclass__ is torch._C.TensorBase:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    elif isinstance(value, OrderedDict) and len(value) > 1:
        guard_on_keys(source)
    elif type(value) is tuple and variables.ConstantVariable.is_literal(value):
        for index, item in enumerate(value):
            install_guard((inner := GetItemSource(source, index)).make_guard(GuardBuilder.TYPE_MATCH))
            guard_beyond_equality(inner, item)


def has_unguarded_state(function: Any) -> bool:
    """Dynamo has no way to guard the closure and the defaults of a method whose object the trace has made."""
    function = getattr(function, "im_func", function)  # torch 2.15's methods
    source = function.source or getattr(function, "source_fn", None)
    if source or not isinstance(function, variables.UserFunctionVariable):
        return False
    plain = function.fn
    defaults = *(plain.__defaults__ or ()), *(plain.__kwdefaults__ or {}).values()
    has_variables = not all(callable(cell.cell_contents) for cell in plain.__closure__ or ())
    return has_variables or any(isinstance(each, list | dict | set) for each in defaults)


def has_saved_tensor_hooks() -> bool:
    """The trace then serves only calls with the same answer."""
    install_guard(GlobalStateSource().make_guard(_same_saved_tensor_hooks))
    return modes.has_saved_tensor_hooks()


def _same_saved_tensor_hooks(builder: Any, guard: Any) -> None:
    had_them = modes.has_saved_tensor_hooks()
    builder.guard_manager.root.add_lambda_guard(
        lambda _: modes.has_saved_tensor_hooks() == had_them, [], guard.user_stack
    )


def guard_on_keys(source: Any) -> None:
    install_guard(source.make_guard(_same_keys))


def guard_on_order_too(guard_on_key_set: Callable[[Any], None], dictionary: Any) -> None:
    """For a dictionary that is read whole, as by `**`."""
    guard_on_key_set(dictionary)
    if dictionary.source:
        InstructionTranslator.current_tx().output.guard_on_key_order.add(dictionary.source)


def guard_on_identities(instruction: str, left: Any, right: Any) -> None:
    """For `is`, `==` and `in`. Dynamo guards that two objects stay one, but not that they stay two."""
    if instruction == "CONTAINS_OP":
        is_searched = isinstance(left, HOLDERS) and isinstance(right, variables.BaseListVariable)
        for item in right.items if is_searched else ():
            guard_on_identities("COMPARE_OP", left, item.realize())
    elif left is not right and all(isinstance(each, HOLDERS) and each.source for each in (left, right)):
        kind = left.python_type()
        if kind is right.python_type() and (instruction == "IS_OP" or kind.__eq__ is object.__eq__):
            install_guard(*(each.source.make_guard(GuardBuilder.ID_MATCH) for each in (left, right)))


class Keys:
    """Guards that the layers in a set or a dictionary stay distinct, as `children()` and `modules()` need.

    Those with weights are left out: no two of a graph's tensors may become one.
    """

    def __init__(self) -> None:
        self._output: Any = None
        self._sources: dict[int, Any] = {}

    def note(self, make: Callable[..., None], key: Any, variable: Any) -> None:
        make(key, variable)
        variable = key.vt.unwrap()
        if issubclass(type(variable), variables.UnspecializedNNModuleVariable) and variable.source:
            if (output := InstructionTranslator.current_tx().output) is not self._output:  # Dynamo may start again
                self._output, self._sources = output, {}
                install_guard(GlobalStateSource().make_guard(partial(_distinct, self._sources)))
            if not any(each is not None for layer in variable.value.modules() for each in layer._parameters.values()):
                self._sources[id(variable.value)] = variable.source


def _distinct(sources: dict[int, Any], builder: Any, guard: Any) -> None:
    """In spite of its name, Dynamo's guard compares any objects."""
    if len(sources) > 1:
        managers = list(map(builder.get_guard_manager_from_source, sources.values()))
        install_no_tensor_aliasing_guard(managers, [each.name for each in sources.values()], [], guard.user_stack)


def _same_sign(builder: Any, guard: Any) -> None:
    sign = math.copysign(1, builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda value: type(value) is float and math.copysign(1, value) == sign, [], guard.user_stack
    )


def _same_keys(builder: Any, guard: Any) -> None:
    """At the root, as a dictionary's own manager takes no Python."""
    test = f"[*map(hash, {builder.arg_ref(guard)})] == {[*map(hash, builder.get(guard))]}"
    builder.add_python_lambda_leaf_guard_to_root([test], [test])


class Read(NamedTuple):
    """A value that a trace took from outside."""

    source: str
    line: Hashable
    variable: VariableTracker


class Volatility:
    """Learns which of one function's inputs would need a new graph on every call. Traces then leave them to Python."""

    def __init__(self) -> None:
        self.sources: set[str] = set()
        self.replacements = Counter[str]()
        self._baked: dict[str, set[Hashable]] = defaultdict(set)

    def is_replaced_often(self, attribute: str) -> bool:
        return self.replacements[attribute] >= BAKED_VALUES - 1

    def learn(self, reads: Iterable[Read]) -> list[Read]:
        """Returns those of a finished trace's reads that have turned out to be volatile."""
        found = []
        for read in reads:
            if read.source not in self.sources and (baked := _baked(read.variable)) is not None:
                self._baked[read.source].add(baked)
                if len(self._baked[read.source]) >= BAKED_VALUES:
                    found.append(read)
        self.sources.update(read.source for read in found)
        return found


def _baked(variable: Any) -> Hashable:
    """The part of a value that is compiled into the graph, or None."""
    if issubclass(type(variable), variables.LazyVariableTracker):
        return _baked(variable.realize()) if variable.is_realized() else None
    if isinstance(variable, variables.SymNodeVariable):
        value = variable.sym_num.node.expr
        return repr(variable.sym_num.node.pytype(value)) if value.is_number else None
    if isinstance(variable, variables.ConstantVariable):
        return repr(variable.value)
    items = getattr(variable, "__dict__", {}).get("items")
    if isinstance(items, dict):
        return tuple(_baked(key.vt) for key in items)
    return tuple(map(_baked, items)) if isinstance(items, list) else None
