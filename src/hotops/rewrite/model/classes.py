"""An accelerated model is an instance of a subclass of its own, with the same name.

Nothing is stored on the instance, so its state, its replicas and direct calls to `forward` all behave.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

_ORIGINAL, _MEMBERS = "_hotops_original", "_hotops_members"
_set_class = vars(object)["__class__"].__set__


def is_accelerated(model: nn.Module) -> bool:
    return hasattr(type(model), _ORIGINAL)


def original_class(model: nn.Module) -> Any:
    return getattr(type(model), _ORIGINAL)


def subclass(model: nn.Module, is_disguised: bool) -> None:
    """If it `is_disguised`, `model.__class__` stays the original. Raises what that class's `__init_subclass__` does."""
    cls = type(model)
    if is_parametrized(model):  # removing the last parametrization removes the outermost class
        _set_class(model, type(cls.__name__, (_empty_subclass(cls.__bases__[0], False),), dict(vars(cls))))
    else:
        _set_class(model, _empty_subclass(cls, is_disguised))


def extend(model: nn.Module, members: dict[str, Any]) -> None:
    """Adds those that its subclass does not have yet."""
    cls = _own_subclass(model)
    for name in members.keys() - (owned := vars(cls)[_MEMBERS]):
        type.__setattr__(cls, name, members[name])
        owned.add(name)


def unsubclass(model: nn.Module) -> None:
    cls = _own_subclass(model)
    if cls is type(model):
        _set_class(model, original_class(model))
    else:  # FSDP or a parametrization has subclassed it
        for name in vars(cls)[_MEMBERS]:
            type.__delattr__(cls, name)


def _own_subclass(model: nn.Module) -> type:
    return next(cls for cls in type(model).__mro__ if _ORIGINAL in vars(cls))


def _empty_subclass(original: Any, is_disguised: bool) -> Any:
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    if is_disguised:
        names["__class__"] = property(lambda _: original, _set_class)
    metaclass: Any = type(original)
    cls = _writing_through(metaclass)(original.__name__, (original,), {_ORIGINAL: original, **names})
    type.__setattr__(cls, _MEMBERS, {_ORIGINAL, _MEMBERS})
    return cls


@functools.cache
def _writing_through(metaclass: Any) -> Any:
    """A metaclass by which `type(self).count += 1` reaches the class that the program wrote."""

    def owner(cls: type, name: str) -> type:
        return vars(cls)[_ORIGINAL] if name not in vars(cls).get(_MEMBERS, (name,)) else cls

    members = {
        "__setattr__": lambda cls, name, value: metaclass.__setattr__(owner(cls, name), name, value),
        "__delattr__": lambda cls, name: metaclass.__delattr__(owner(cls, name), name),
    }
    return type(metaclass.__name__, (metaclass,), members)
