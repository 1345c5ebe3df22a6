"""From a call of an accelerated model's method to its graphs, or else to one warning that says why not."""

import functools
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from hotops.rewrite.backend import backend
from hotops.rewrite.model import aside
from hotops.rewrite.model.classes import REPLACE, is_accelerated
from hotops.rewrite.model.entries import is_forward
from hotops.rewrite.replay.cache import GraphCache, replaying_from
from hotops.runtime import device, dynamo, modes, patches, signals
from hotops.tuner.dispatch import Choice, witnessing
from hotops.tuner.log import one_line
from hotops.tuner.profiling import current_profiling_run
from hotops.tuner.settings import current_backend
from hotops.tuner.task import is_kernel

STATE = "_hotops_state"


class Captured:
    """Calls a model's methods through their graphs. The first call loads Dynamo, which takes seconds."""

    def __init__(self, backend: dynamo.Backend, untraced: Collection[FunctionType] = ()) -> None:
        self.failure: str | None = None
        """Why some of a valid call ran unaccelerated, where that was not by design."""
        self._backend, self._untraced = backend, untraced
        self.capture: Any = None

    def __call__(self, method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.capture is None and self.failure is None:
            with signals.deferred():
                try:
                    from hotops.rewrite.capture import Capture
                except Exception as error:  # Dynamo imports Triton, and forgives only an ImportError
                    self.failure = one_line(error)
                else:
                    self.capture = Capture(self._backend, self._untraced)
        if (capture := self.capture) is None:
            return method(module, *args, **kwargs)
        output = capture(method, module, *args, **kwargs)
        self.failure = capture.failure
        return output

    @property
    def is_running(self) -> bool:
        return self.capture is not None and self.capture.is_running

    def clear(self) -> None:
        self.capture = None


class State:
    """What a model's entry points share."""

    def __init__(self, is_portable: bool = False, backend: dynamo.Backend = backend) -> None:
        self.is_portable = is_portable
        """Whether its pickles are plain, and so open without hotops."""
        self.graphs: bool | None = False
        self.cache: GraphCache | None = None
        self.untraced: set[FunctionType] = set()
        self.expects_kernels = True
        """Until a call has shown whether it gets any."""
        self._forwards, self._others = Captured(backend), Captured(backend, self.untraced)
        self._profilers, self._node_hooks = aside.Profilers(), aside.NodeHooks()
        self._warned: set[str] = set()

    @property
    def failure(self) -> str | None:
        return self._forwards.failure or self._others.failure

    @property
    def checkpoints(self) -> set[Any]:
        """Those around the model that may yet call it again."""
        captures = (each.capture for each in (self._forwards, self._others) if each.capture)
        return {each for capture in captures for each in capture.checkpoints.pending}

    def replay(self, graphs: bool | None) -> None:
        if graphs is not self.graphs:
            self.graphs, self.cache = graphs, None if graphs is False else GraphCache(insists=bool(graphs))

    def clear(self) -> None:
        self._forwards.clear()
        self._others.clear()
        if self.cache:
            self.cache.clear()

    def route(self, is_forward: bool, model: nn.Module, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """What is to make a call, given its method and arguments. None if the call is to be a plain one."""
        if self._forwards.is_running:
            return self._forwards.capture.run
        if not is_forward and self._others.is_running:
            return self._others.capture.run
        if not (is_forward or _has_tensor((*args, *kwargs.values()))) or self.steps_aside(model, args, kwargs):
            return None
        return functools.partial(self.run, self._forwards if is_forward else self._others)

    def obstacle(self, model: nn.Module) -> str | None:
        """What the program has done that no graph can honour."""
        return patches.obstacle() or self._node_hooks.obstacle(model)

    def steps_aside(self, model: nn.Module, args: Any, kwargs: Any) -> bool:
        if modes.has_global_module_hooks() or self._profilers.is_calling(model) or aside.is_exporters_dry_run():
            return True
        if reason := self.obstacle(model):
            self._warn(model, reason)
            return True
        place = aside.device_without_kernels(model, args, kwargs)
        if place and place.type == "cpu" and not device.interpreting():  # the others have been announced
            self._warn(model, "it is on the CPU, and hotops' kernels are for GPUs")
        return place is not None

    def run(self, captured: Captured, method: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        choices: list[Choice] | None = None
        with replaying_from(self.cache):
            if self.expects_kernels and current_backend() != "torch" and not current_profiling_run():
                with witnessing(until=self._is_kernel) as choices:
                    output = captured(method, model, *args, **kwargs)
            else:
                output = captured(method, model, *args, **kwargs)
        if captured.failure:
            self._warn(model, f"a graph could not be captured ({captured.failure})")
        elif choices or (choices is not None and captured is self._forwards):
            self.expects_kernels = False
            if not any(map(self._is_kernel, choices)):
                self._say_why_no_kernel(model, choices)
        return output

    def _is_kernel(self, choice: Choice) -> bool:
        return is_kernel(choice.name) or bool(self.cache and choice.replay)

    def _say_why_no_kernel(self, model: nn.Module, choices: list[Choice]) -> None:
        reasons = [choice.reason for choice in choices] or ["its graphs have no layer that hotops has one for"]
        reason = max(dict.fromkeys(reasons), key=reasons.count)
        has_own_say = any(is_accelerated(each) for each in model.modules() if each is not model)
        is_announced = any(each.is_cuda and device.obstacle(each.device) for each in model.parameters())
        if not (has_own_say or is_announced):
            warn(f"{type(model).__name__} gets no kernel: {reason}")

    def _warn(self, model: nn.Module, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warn_unaccelerated(model, reason)


def state_of(model: nn.Module) -> State:
    return getattr(type(model), STATE)


def entry_point(original: type, name: str) -> Callable[..., Any]:
    """It serves any instance of the class, as a library's wrapper may keep it for a copy, or after `restore`."""
    is_a_forward, first = is_forward(name), inspect.getattr_static(original, name)
    owner: Any = original
    plain = first if inspect.isfunction(first) else None

    def captured(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(owner, name)  # the program may replace it
        if method is not plain and not inspect.isfunction(member := inspect.getattr_static(owner, name)):
            return (member.__get__(self, type(self)) if hasattr(type(member), "__get__") else member)(*args, **kwargs)
        state = None if modes.interception() else getattr(type(self), STATE, None)
        run = state and state.route(is_a_forward, self, args, kwargs)
        return run(method, self, *args, **kwargs) if run else method(self, *args, **kwargs)

    def replace(method: Any) -> Callable[..., Any]:
        """The new method may call this entry point, which so must keep to the old one. Returns the next."""
        nonlocal owner
        vars(captured)["__wrapped__"] = old = inspect.getattr_static(original, name)
        owner = SimpleNamespace(**{name: old})
        is_put_back = inspect.isfunction(method) and method.__globals__ is globals()
        setattr(original, name, vars(method)["__wrapped__"] if is_put_back else method)
        return entry_point(original, name)

    # The program's own compiler starts here, and counts its limit on graphs by the code object and its name.
    captured.__code__ = captured.__code__.replace(co_name=f"captured_{next(_serial)}")
    with suppress(TypeError, ValueError):  # `getfullargspec` does not look inside a wrapper
        vars(captured)["__signature__"] = inspect.signature(getattr(original, name))
    functools.update_wrapper(captured, getattr(original, name))
    vars(captured)[REPLACE] = replace
    return captured


_serial = itertools.count()


def warn_unaccelerated(model: object, reason: str) -> None:
    warn(f"{type(model).__name__} runs unaccelerated: {reason}")


def warn(message: str) -> None:
    """At the program's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__")).startswith(("hotops.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"hotops: {message}", RuntimeWarning, stacklevel=level)


def _has_tensor(values: tuple[Any, ...]) -> bool:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return any(isinstance(each, Tensor) for each in flat)
