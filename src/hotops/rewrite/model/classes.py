"""An accelerated model is an instance of a subclass of its own, with the same name.

Nothing is stored on the instance, so its state, its replicas and direct calls to `forward` all behave.
"""

import abc
import copyreg
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from hotops.rewrite.model.entries import reached_through_own_type

REPLACE = "_hotops_replace"
"""An entry point's function for `type(model).forward = method`."""
_ORIGINAL, _MEMBERS = "_hotops_original", "_hotops_members"
_set_class = vars(object)["__class__"].__set__


def is_accelerated(model: nn.Module) -> bool:
    return hasattr(type(model), _ORIGINAL)


def original_class(model: nn.Module) -> Any:
    return getattr(type(model), _ORIGINAL)


def subclass(model: nn.Module, is_disguised: bool) -> None:
    """If it `is_disguised`, `model.__class__` stays the original."""
    cls = type(model)
    # A copy is still empty, and its `__getattr__` may not work yet.
    if "_modules" in vars(model) and is_parametrized(model):  # removing the last one removes the outermost class
        _set_class(model, type(cls.__name__, (_empty_subclass(cls.__bases__[0], False),), dict(vars(cls))))
    else:
        _set_class(model, _empty_subclass(cls, is_disguised))


def extend(model: nn.Module, members: dict[str, Any]) -> None:
    """Adds those that its subclass does not have yet."""
    cls = _own_subclass(model)
    for name in members.keys() - (owned := vars(cls)[_MEMBERS]):
        type.__setattr__(cls, name, members[name])
        owned.add(name)


def unsubclass(model: nn.Module) -> Callable[[], object]:
    """Returns a function that undoes it."""
    cls = _own_subclass(model)
    if cls is type(model):
        _set_class(model, original_class(model))
        return functools.partial(_set_class, model, cls)
    # FSDP or a parametrization has subclassed it.
    type.__setattr__(cls, "__bases__", (original_class(model),))
    members = {name: vars(cls)[name] for name in vars(cls)[_MEMBERS]}
    for name in members:
        type.__delattr__(cls, name)
    return lambda: [type.__setattr__(cls, *each) for each in members.items()]


def _own_subclass(model: nn.Module) -> type:
    return next(cls for cls in type(model).__mro__ if _ORIGINAL in vars(cls))


def _empty_subclass(original: Any, is_disguised: bool) -> Any:
    """The program's metaclass and `__init_subclass__` do not see it, as they might register it or set it up anew."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    if is_disguised:
        names["__class__"] = property(lambda _: original, _set_class)
    metaclass: Any = type(original)
    make: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    has_hook = any("__init_subclass__" in vars(each) for each in original.__mro__[:-1])
    bases: tuple[type, ...] = (original,)
    if overridden := reached_through_own_type(original):
        # `super(type(self), self)` starts at the next class, which leads past the original. Other lookups end sooner.
        bases = type("_Past", (), {name: _Inherited(original, name) for name in overridden}), original
        for name in overridden:
            names[name] = member if inspect.isdatadescriptor(member := vars(original)[name]) else _Own(original, name)
    cls = make(_writing_through(metaclass, has_hook), original.__name__, bases, {_ORIGINAL: original, **names})
    type.__setattr__(cls, _MEMBERS, {_ORIGINAL, _MEMBERS})
    type.__setattr__(cls, "__bases__", bases)  # which takes `_Unannounced` out
    return cls


class _Own:
    """The original class's attribute. It is looked up anew, as the program may replace it."""

    def __init__(self, original: type, name: str) -> None:
        self.original, self.name = original, name

    def __get__(self, model: Any, cls: type) -> Any:
        member = inspect.getattr_static(self.original, self.name)
        return member.__get__(model, cls) if hasattr(type(member), "__get__") else member


class _Inherited(_Own):
    """The one that it overrides."""

    def __get__(self, model: Any, cls: type) -> Any:
        return getattr(super(self.original, cls if model is None else model), self.name)


class _Unannounced:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


@functools.cache
def _writing_through(metaclass: Any, hides_hook: bool) -> Any:
    """A metaclass by which `type(self).count += 1` reaches the class that the program wrote.

    Hiding `__init_subclass__` takes an `mro` of its own, for which Python 3.13 turns its attribute cache off.
    """

    def owner(cls: type, name: str) -> type:
        return vars(cls)[_ORIGINAL] if name not in vars(cls).get(_MEMBERS, (name,)) else cls

    def set_attribute(cls: type, name: str, value: Any) -> None:
        if name in vars(cls).get(_MEMBERS, ()) and (replace := getattr(vars(cls).get(name), REPLACE, None)):
            type.__setattr__(cls, name, replace(value))
        else:
            metaclass.__setattr__(owner(cls, name), name, value)

    def ancestors(cls: type) -> list[type]:
        first, *others = metaclass.mro(cls)
        is_being_made = _ORIGINAL in vars(cls) and _MEMBERS not in vars(cls)
        return [first, *[_Unannounced] * is_being_made, *others]

    members = {
        "__setattr__": set_attribute,
        "__delattr__": lambda cls, name: metaclass.__delattr__(owner(cls, name), name),
        **({"mro": ancestors} if hides_hook else {}),
    }
    writing: Any = type(metaclass.__name__, (metaclass,), members)
    copyreg.pickle(writing, _pickled_as_original)
    return writing


def _pickled_as_original(cls: type) -> Any:
    """Checkpoints may hold `type(model)`."""
    return (operator.getitem, ([vars(cls)[_ORIGINAL]], 0)) if _ORIGINAL in vars(cls) else cls.__qualname__
