"""`accelerate` and `restore`.

An accelerated model is an instance of a subclass of its own, with the same name, whose `forward` runs
the captured graphs. Nothing is stored on the instance, so its state, its replicas and direct calls to
`forward` all behave. Its children keep their classes, unless it drives them as a LightningModule does.
"""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from hotops.rewrite.backend import backend
from hotops.rewrite.capture import Capture
from hotops.rewrite.replay.shelf import Shelf, replaying_from
from hotops.rewrite.wrappers import sharded_units, unwrapped
from hotops.runtime.dynamo import with_fresh_code
from hotops.runtime.modes import has_global_module_hooks, interception
from hotops.tuner.settings import check_settings

M = TypeVar("M", bound=nn.Module)

_ORIGINAL, _STATE = "_hotops_original", "_hotops_state"
_MEMBERS = _ORIGINAL, _STATE, "_apply", "__reduce_ex__", "__prepare_scriptable__"


class _State:
    """What a model's captured methods share."""

    def __init__(self) -> None:
        self.has_failed = False
        self.called_as: type | None = None
        self.shelf: Shelf | None = None

    def replay(self, module: nn.Module, wanted: bool) -> None:
        if self.shelf and not wanted:
            self.shelf.clear()
            self.shelf = None
        elif wanted and not self.shelf:
            self.shelf = Shelf()
            weakref.finalize(module, self.shelf.clear).atexit = False  # the class may outlive the model


def accelerate(model: M, graphs: bool = False) -> M:
    """Makes `model` run hotops' operators, in place, and returns it.

    Its class name, parameters and `state_dict` stay as they are. The first call captures the graph
    and compiles the kernels. Copies and pickles of the model are accelerated too.

    That covers `forward` and methods such as `forward_features`. A module with a `training_step`, or with no `forward`,
    has its children accelerated.

    With `graphs`, forward and backward replay as CUDA or HIP graphs from their third call on, which takes the host's
    time out of the step. The graphs keep their memory between calls. What cannot be captured runs as without them.
    """
    require_module(model)
    if not isinstance(graphs, bool):
        raise TypeError(f"graphs must be True or False, not {graphs!r}")
    check_settings()
    if reason := capture_obstacle(unwrapped(model)):
        _warn_unaccelerated(model, reason)
        return model
    _subclass(_with_driven(model))
    for module in filter(is_accelerated, _with_driven(model)):
        getattr(type(module), _STATE).replay(module, graphs)
    return model


accelerate.__module__ = "hotops"  # pickles name this function, and only the public path is stable


def restore(model: M) -> M:
    """Undoes `accelerate`, in place, and returns the model. Other models are left as they are."""
    require_module(model)
    for module in (*_with_driven(model), *sharded_units(model)):
        for cls in type(module).__mro__:
            if _ORIGINAL not in vars(cls):
                continue
            getattr(cls, _STATE).replay(module, False)
            if cls is type(module):
                module.__class__ = getattr(cls, _ORIGINAL)
            else:  # FSDP or a parametrization has subclassed it since
                for name in (*_MEMBERS, *_entries(getattr(cls, _ORIGINAL))):
                    delattr(cls, name)
    return model


def is_accelerated(model: nn.Module) -> bool:
    return hasattr(type(model), _ORIGINAL)


def shelves(model: nn.Module) -> list[Shelf]:
    """Of the model and the networks that it drives, where they replay graphs."""
    states = (getattr(type(module), _STATE) for module in filter(is_accelerated, _with_driven(model)))
    return [state.shelf for state in states if state.shelf]


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


def capture_obstacle(model: nn.Module) -> str | None:
    if isinstance(model, torch.jit.ScriptModule):
        return "it is TorchScript"
    if "forward" in vars(model):
        return "its `forward` was replaced on the instance, as torch.compile does"
    return None


def _subclass(modules: Iterable[nn.Module]) -> None:
    for module in filterfalse(is_accelerated, modules):
        try:
            module.__class__ = _accelerated_class(type(module))
        except Exception as error:  # from the class's own `__init_subclass__` or metaclass
            _warn_unaccelerated(module, f"its class cannot be subclassed ({error!r})", depth=4)


def _warn_unaccelerated(model: nn.Module, reason: str, depth: int = 3) -> None:
    warnings.warn(f"hotops: {type(model).__name__} runs unaccelerated: {reason}", RuntimeWarning, stacklevel=depth)


def _with_driven(model: nn.Module) -> list[nn.Module]:
    """The model, and the networks that it calls from outside its own `forward`."""
    found = [model := unwrapped(model)]
    for module in found:
        if hasattr(type(module), "training_step") or not _has_forward(module):
            children = vars(module).get("_modules", {}).values()  # an unpickled model has none yet
            found += [child for child in dict.fromkeys(children) if _is_network(child) and child not in found]
    return [model, *filter(_has_forward, found[1:])]


def _is_network(child: nn.Module | None) -> bool:
    """Parametrized layers and FX graphs manage their own classes."""
    if child is None or capture_obstacle(child) or is_parametrized(child) or isinstance(child, fx.GraphModule):
        return False
    return any(True for _ in child.children())


def _has_forward(module: nn.Module) -> bool:
    return inspect.unwrap(inspect.getattr_static(type(module), "forward")) is not nn.Module.forward


def _entries(cls: type) -> list[str]:
    """The methods that are captured."""
    others = (name for name in dir(cls) if name.startswith("forward_"))
    return ["forward", *(name for name in others if inspect.isfunction(inspect.getattr_static(cls, name)))]


def _captured(method: Callable[..., Any], state: _State) -> Callable[..., Any]:
    capture = Capture(method, backend)

    def captured(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if interception() or state.has_failed or has_global_module_hooks():
            return method(self, *args, **kwargs)
        if state.called_as is not type(self):  # `fully_shard` may come after `accelerate`, and changes the class
            state.called_as = type(self)
            _subclass(filter(_is_network, sharded_units(self)))  # else all blocks share a limit on graphs
        with replaying_from(state.shelf):
            output = capture(self, *args, **kwargs)
        if capture.failure and not state.has_failed:
            state.has_failed = True
            _warn_unaccelerated(self, f"its graph could not be captured ({capture.failure})")
        return output

    return functools.wraps(method)(with_fresh_code(captured))  # a compiler around the model starts here


def _accelerated_class(original: Any) -> Any:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Protocol 1 passes the class as a plain argument, so the original can take its place.
        build, args, *contents = original.__reduce_ex__(self, 1)
        args = tuple(original if arg is accelerated else arg for arg in args)
        return accelerate, (_Rebuilt(build, args), state.shelf is not None), *contents

    def prepare_scriptable(self: nn.Module) -> nn.Module:
        plain = _shell(self, original)
        return plain.__prepare_scriptable__() if hasattr(original, "__prepare_scriptable__") else plain

    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        moved = original._apply(self, *args, **kwargs)
        if state.shelf:  # so that `model.cpu()` frees the GPU
            state.shelf.tidy()
        return moved

    state = _State()
    members = {
        _ORIGINAL: original,
        _STATE: state,
        "_apply": apply,
        **{name: _captured(getattr(original, name), state) for name in _entries(original)},
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": prepare_scriptable,
        **{name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    accelerated = type(original)(original.__name__, (original,), members)
    return accelerated


def _shell(module: nn.Module, cls: Any) -> Any:
    """Shares a module's state but not its containers, in which scripting replaces the children."""
    shell = object.__new__(cls)
    children = {
        name: child if child is None or _has_forward(child) else _shell(child, type(child))
        for name, child in module._modules.items()
    }
    vars(shell).update(vars(module), _modules=children)
    return shell


class _Rebuilt:
    """Copies and unpickles as `build(*args)`."""

    def __init__(self, build: Any, args: tuple[Any, ...]) -> None:
        self.recipe = build, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe
