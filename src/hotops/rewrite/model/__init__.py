"""`accelerate` and `restore`.

| Module | Job |
|---|---|
| `classes` | The subclass that an accelerated model gets |
| `entries` | Which of its methods are captured |
| `calls` | What a call of one does |
| `aside` | The calls that are left alone |
| `wrappers` | A `forward` that is wrapped on the instance |
| `copying` | Copies, pickles and TorchScript |

Its children keep their classes, unless it drives them as a LightningModule does.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from hotops.rewrite import frameworks
from hotops.rewrite.model import classes, copying, entries, wrappers
from hotops.rewrite.model.aside import CONVOLUTIONS
from hotops.rewrite.model.calls import STATE, State, entry_point, state_of, warn_unaccelerated
from hotops.rewrite.model.classes import is_accelerated, original_class
from hotops.rewrite.model.entries import has_forward
from hotops.rewrite.replay.cache import GraphCache
from hotops.runtime import checkpoints
from hotops.tuner.settings import check_settings

M = TypeVar("M")


def accelerate(model: M, graphs: bool | None = None) -> M:
    """Makes `model` run hotops' operators, in place, and returns it.

    It is a `torch.nn.Module`, which Ultralytics' `YOLO` is too, or a diffusers pipeline. Its class name, parameters and
    `state_dict` stay as they are. The first call captures the graph and compiles the kernels. Copies and pickles of the
    model are accelerated too.

    That covers `forward`, and other methods that take a tensor to its layers, such as `decode`. A module with a
    `training_step`, or with no `forward`, has its children accelerated.

    Calls that repeat are replayed as CUDA or HIP graphs, which takes the host's time out of the step. By default that
    happens where it is expected to pay, with `graphs=True` wherever it is right, and with `graphs=False` never.

    Copies and pickles keep the setting, and calling this again changes it.

    - What cannot vary in a graph and keeps changing, such as a list that grows, is left to Python after three traces.
      One function of one layer gets at most 32 traces in each of training and eval.
    - A class that copies itself, as `fx.GraphModule` does, makes plain copies. Ultralytics' models pickle as plain
      ones.
    - `DataParallel` replicas are accelerated. A `forward` that is wrapped on the instance, for mixed precision or
      offloading, keeps its wrapper around the graphs. A tensor subclass's `__torch_function__` applies once, as usual.
    - Dispatch and function modes see the original model. So does a FLOP counter: the first 16 calls with a hook on
      every convolution. A hook that keeps what it sees is a graph break.
    - Graphs see a weight change between two calls inside one autocast block, as they would with `cache_enabled=False`.
      Autograd cannot see a write through `.data` or by a fused optimizer. Make none there, or between a forward and its
      backward: as in PyTorch, some layers would read the old value and others the new, though not the same layers.
    """
    networks = _networks(model)
    if not isinstance(graphs, bool | None):
        raise TypeError(f"graphs must be True or False, or None, not {graphs!r}")
    check_settings()
    if not isinstance(model, nn.Module) and not (networks := [each for each in networks if _is_convolutional(each)]):
        warn_unaccelerated(model, "none of its parts is a convolutional network")
    for each in networks:
        _accelerate(each, graphs, frameworks.pickles_models(each))
    return model


accelerate.__module__ = "hotops"  # pickles name this function, and only the public path is stable


def restore(model: M) -> M:
    """Undoes `accelerate`, in place, and returns the model. Other models are left as they are."""
    for module in (each for network in _networks(model) for each in _with_driven(network)):
        if is_accelerated(module):
            _restore(module)
    return model


def capture_with(model: nn.Module, state: State) -> None:
    """Accelerates the module alone, and not what it drives. Raises if its class cannot be subclassed."""
    classes.subclass(model, is_disguised=state.is_portable)
    original = original_class(model)
    forwards = {name: entry_point(original, name) for name in entries.forwards(original)}
    library = frameworks.members(original, lambda each: _follower(state_of(each)))
    classes.extend(model, {STATE: state, **forwards, **_upkeep(original), **library})
    weakref.finalize(model, state.clear).atexit = False  # the class may outlive the model
    _find_entries(model)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, whose own `forward` only communicates."""
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def graph_caches(model: nn.Module) -> list[GraphCache]:
    """Of the model and the networks that it drives, where they replay graphs."""
    return [state.cache for state in _states(model) if state.cache]


def graphs_setting(model: nn.Module) -> bool | None:
    """What `accelerate` was given, or would be by default."""
    return next((state.graphs for state in _states(model)), None)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


def capture_obstacle(model: nn.Module) -> str | None:
    if isinstance(model, torch.jit.ScriptModule):
        return "it is TorchScript"
    if not wrappers.can_be_redirected(model):
        return "its `forward` was replaced on the instance, as torch.compile does"
    return None


def _networks(model: Any) -> list[nn.Module]:
    if frameworks.is_pipeline(model) and not isinstance(model, nn.Module):
        return [each for each in vars(model).values() if isinstance(each, nn.Module)]
    require_module(model)
    return [frameworks.whole(model)]


def _accelerate(model: nn.Module, graphs: bool | None, is_portable: bool, is_driven: bool = False) -> nn.Module:
    if reason := capture_obstacle(unwrapped(model)):
        warn_unaccelerated(model, reason)
        return model
    root, *driven = _with_driven(model)
    for module in (*driven, root):
        if not is_accelerated(module):
            state = State(is_portable or frameworks.pickles_models(module))
            # Nobody asked for kernels in a loss or a metric.
            state.expects_kernels = (module is root and not is_driven) or _is_convolutional(module)
            try:
                capture_with(module, state)
            except Exception as error:  # a metaclass written in C may refuse
                warn_unaccelerated(module, f"its class cannot be subclassed ({error!r})")
                continue
        state_of(module).replay(graphs)
    if not (driven or is_driven) and is_accelerated(root) and _is_inert(root):
        warn_unaccelerated(root, "it has no `forward`, and no network among its children")
    return model


def _restore(model: nn.Module) -> None:
    state, subclass_again = state_of(model), classes.unsubclass(model)

    def as_accelerated(recompute: Callable[..., None], *args: Any) -> None:
        """A checkpoint's recomputation must save what its first run saved."""
        with ExitStack() as undo:
            if not is_accelerated(model):
                subclass_again()
                undo.callback(classes.unsubclass, model)
            recompute(*args)

    for each in state.checkpoints:
        checkpoints.wrap_recomputation(each, as_accelerated)
    weakref.finalize(as_accelerated, state.clear).atexit = False  # at once, if there are none


def _follower(state: State) -> frameworks.Accelerate:
    """Accelerates another model with the same settings. It can be pickled, for another rank."""
    return partial(_accelerate, graphs=state.graphs, is_portable=state.is_portable)


def _upkeep(original: Any) -> dict[str, Any]:
    """The subclass's methods that keep up with what the program does to the model."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        if (state := state_of(self)).is_portable:
            return copying.reduced_portably(self, protocol, _follower(state))
        return copying.reduced(self, accelerate, state.graphs)

    def set_state(self: nn.Module, contents: Any) -> None:  # a copy is accelerated while it is still empty
        original.__setstate__(self, contents)
        _find_entries(self)

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        original.__setattr__(self, name, value)
        if name == "forward":
            wrappers.redirect(self, original.forward, type(self).forward)
        is_driven = isinstance(value, nn.Module) and _drives(self) and name in self._modules
        if is_driven and _is_network(value) and not _holds_accelerated(value):
            _accelerate(value, (state := state_of(self)).graphs, state.is_portable, is_driven=True)

    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        moved = original._apply(self, *args, **kwargs)
        if cache := state_of(self).cache:  # so that `model.cpu()` frees the GPU
            cache.tidy()
        return moved

    return {
        **({} if hasattr(original, "__copy__") else {"__copy__": copying.shallow}),
        # Unless `fx.GraphModule.recompile` finds it here, it makes one that calls itself.
        **{name: member for name, member in vars(original).items() if name == "_wrapped_call"},
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "__setattr__": set_attribute,
        "__prepare_scriptable__": copying.scriptable,
        "_apply": apply,
    }


def _find_entries(model: nn.Module) -> None:
    original, children = original_class(model), _children(model)
    wrappers.redirect(model, original.forward, type(model).forward)
    if not (_drives(model) and any(map(_holds_accelerated, children.values()))):
        found = entries.survey(original, children)
        state_of(model).untraced.update(found.untraced)
        classes.extend(model, {name: entry_point(original, name) for name in found.entries})


def _states(model: nn.Module) -> list[State]:
    return [state_of(each) for each in _with_driven(model) if is_accelerated(each)]


def _with_driven(model: nn.Module) -> list[nn.Module]:
    """The model, and the networks that it calls from outside its own `forward`."""
    found = [model := unwrapped(model)]
    for module in found:
        if _drives(module):
            children = dict.fromkeys(map(unwrapped, _children(module).values()))
            found += [child for child in children if _is_network(child) and child not in found]
    return [model, *filter(has_forward, found[1:])]


def _drives(module: nn.Module) -> bool:
    return hasattr(type(module), "training_step") or not has_forward(module)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """One that is being unpickled has none yet."""
    return {name: child for name, child in vars(module).get("_modules", {}).items() if child is not None}


def _holds_accelerated(module: nn.Module) -> bool:
    return any(map(is_accelerated, _with_driven(module)))


def _is_network(child: nn.Module) -> bool:
    """Parametrized layers and FX graphs manage their own classes."""
    if not _children(child) or capture_obstacle(child):
        return False
    return not (is_parametrized(child) or isinstance(child, fx.GraphModule))


def _is_convolutional(module: nn.Module) -> bool:
    """A transformer may have one convolution, which cuts its patches."""
    return sum(isinstance(each, CONVOLUTIONS) for each in module.modules()) > 1


def _is_inert(module: nn.Module) -> bool:
    """Whether it has no method to capture. A LightningModule may build its networks later."""
    if has_forward(module) or hasattr(type(module), "training_step") or "_modules" not in vars(module):
        return False
    original = original_class(module)
    return entries.forwards(original) == ["forward"] and not entries.survey(original, _children(module)).entries
