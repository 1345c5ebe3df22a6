"""Runs a model through its rewritten graphs, and the Python between them as it is written.

A function is traced up to its first call that cannot be, and Dynamo's code then makes that call and resumes after it.
That code, and any function that cannot be traced at all, is *routed*: a layer that it calls is traced in turn.
"""

import inspect
import threading
from collections.abc import Callable, Collection, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from hotops.ops.core.contract import Op
from hotops.rewrite import frameworks
from hotops.runtime import checkpoints, dynamo, memory, modes, patches, signals
from hotops.runtime.tracing import known
from hotops.runtime.tracing.frames import Trace, Tracer
from hotops.runtime.tracing.routing import RESUME_PREFIX, Router, with_code
from hotops.tuner.log import one_line
from hotops.tuner.settings import keeping_backend

MAX_TRACES = 32
"""For one function of one layer, in training or in eval. Further cases are routed."""

MAX_BARREN_TRACES = 3
"""For one with no layers or images, such as arithmetic on boxes. Its sizes stay fixed, which traces faster."""
MAX_FRESH_STARTS = 2

_TAKES_ANY = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_READS_ITS_FRAME = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint", "set_trace"}
_CALLS_LAYERS = (
    "torch.nn.modules.", "torch.nn.parallel.", "torch.fx.graph_module", "torch.utils._contextlib", "torch.amp.",
    "torch.utils.checkpoint", "torch.distributed.algorithms._checkpoint.", "hotops.rewrite.frameworks.",
)  # fmt: skip


@dataclass
class _Site:
    """A function's traces, for one layer."""

    function: FunctionType
    tracer: Tracer = field(default_factory=Tracer)
    traces: list[Trace] = field(default_factory=list)
    """The oldest first, so that a checkpoint's recomputation gets the trace of its first run."""
    attempts: int = 0
    is_barren: bool = True
    is_routed: bool = False
    """For good, where `attempts` may be forgiven."""

    @property
    def may_trace(self) -> bool:
        return not self.is_routed and self.attempts < (MAX_BARREN_TRACES if self.is_barren else MAX_TRACES)


@dataclass
class _Call:
    """One call of the model."""

    capture: "Capture"
    model: nn.Module
    broken: list[tuple[_Site, Trace | None]] = field(default_factory=list)
    """What it has traced, and could not make one graph of."""
    has_healed: bool = False
    """Whether a function that broke its graph before has now made a whole one, as after filling a cache."""
    has_checkpoints: bool = False
    checkpoint: checkpoints.Run | None = None
    volatile_lines: set[Hashable] = field(default_factory=set)
    failure: str | None = None


class _Resumption(NamedTuple):
    """Returned in place of making the call, so that the frames before a break do not keep their tensors alive."""

    function: FunctionType
    args: tuple[Any, ...]


_current: ContextVar[_Call | None] = ContextVar("hotops.call", default=None)


class Capture:
    """One model's traces."""

    def __init__(self, backend: dynamo.Backend, untraced: Collection[FunctionType] = ()) -> None:
        """The functions that are `untraced` are routed."""
        self.failure: str | None = None
        """Why a part of a valid call could not be traced, where that was not by design."""
        self._backend, self._untraced = backend, untraced
        self.checkpoints = checkpoints.Enclosing()
        self._lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        self._sites: dict[Hashable, _Site] = {}
        self._layers: set[int] | None = None
        self._broken: list[tuple[_Site, Trace | None]] = []
        self._fresh_starts = 0

    def __call__(self, function: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(self, model)
        if run := checkpoints.current_run():
            call.checkpoint = self.checkpoints.join(run)
        token = _current.set(call)
        try:
            output = _run(function, model, *args, **kwargs)
        except Exception:
            # The input may be why a graph broke, and must not decide how good ones run. A checkpoint's
            # recomputation is another matter: it ends early by raising.
            if not modes.in_backward():
                self._forget(call.broken)
            raise
        finally:
            _current.reset(token)
        self.failure = self.failure or call.failure
        if self._fresh_starts < MAX_FRESH_STARTS:
            self._broken += call.broken
            # Its callers may make one graph now too. A recomputation, though, must find the traces of its first run.
            if call.has_healed and not (call.has_checkpoints or modes.has_saved_tensor_hooks() or modes.in_backward()):
                self._forget(self._broken)
                self._broken, self._fresh_starts = [], self._fresh_starts + 1
        return output

    @property
    def is_running(self) -> bool:
        return (call := _current.get()) is not None and call.capture is self

    def run(self, function: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """As a part of the call that is running."""
        return _run(function, layer, *args, **kwargs)

    def _forget(self, broken: list[tuple[_Site, Trace | None]]) -> None:
        with self._lock:
            for site, trace in broken:
                site.traces = [each for each in site.traces if each is not trace]
                site.attempts = len(site.traces)

    def trace_for(self, call: _Call, layer: nn.Module, function: FunctionType, args: Any, kwargs: Any) -> Trace | None:
        variables = _variables(function, args, kwargs)
        if variables is None or function in self._untraced or _needs_pytorch():
            return None
        site = self._site(call.model, layer, function)
        if call.checkpoint:
            choose = partial(self._choose, call, site, layer, function, variables)
            return call.checkpoint.as_at_first(site, lambda: _unless_a_hook_breaks(choose(), layer))
        return self._choose(call, site, layer, function, variables)

    def _choose(
        self, call: _Call, site: _Site, layer: nn.Module, function: FunctionType, variables: dict[str, Any]
    ) -> Trace | None:
        trace = _find(site, variables)
        if call.checkpoint and trace and trace.may_fill_a_cache and checkpoints.will_be_recomputed():
            return None
        if trace is None and site.may_trace and not (modes.capturing() or patches.obstacle()):
            with self._lock, signals.deferred() as deliver, dynamo.interruptible(deliver):
                return _find(site, variables) or self._trace(call, site, layer, function, variables)
        return trace

    def _site(self, model: nn.Module, layer: nn.Module, function: FunctionType) -> _Site:
        """Layers that come and go, such as slices and replicas, share one. Guards alone decide what is right."""
        if layer is not model and self._layers is None:
            self._layers = set(map(id, model.modules()))
        owner = layer is model or (id(layer) in (self._layers or ()) and id(layer))
        key = id(function.__code__), id(function.__globals__), owner, layer.training
        if key not in self._sites:
            # The closure may hold tensors.
            code, cells = function.__code__, tuple(type(cell)() for cell in function.__closure__ or ())
            is_routed = not _READS_ITS_FRAME.isdisjoint(code.co_names) or frameworks.is_left_to_python(function)
            self._sites[key] = _Site(FunctionType(code, function.__globals__, closure=cells), is_routed=is_routed)
        return self._sites[key]

    def _trace(
        self, call: _Call, site: _Site, layer: nn.Module, function: FunctionType, variables: dict[str, Any]
    ) -> Trace | None:
        learns = False

        def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            nonlocal learns
            learns = dynamo.has_a_backward(module.graph)
            dynamo.enclose(module.graph, layer)
            run = self._backend(module, inputs)
            site.is_barren = site.is_barren and not any(map(_is_fruitful, module.graph.nodes))
            return run

        _drop_outdated(site)
        if site.is_barren:
            site.tracer.forget_sizes()
        try:
            trace = site.tracer.trace(function, variables, backend, call.volatile_lines)
        except Exception as error:
            if memory.ran_out(error):  # the next call traces again
                return None
            trace, call.failure = None, call.failure or one_line(error)
        if trace and not learns:  # it saves nothing that a recomputation could differ in
            trace.may_fill_a_cache = False
        may_differ = trace and trace.may_fill_a_cache and checkpoints.will_be_recomputed()
        if may_differ and (call.checkpoint or not site.traces):
            # A checkpoint's recomputation would fuse across the break, and save other tensors. Routed runs save alike.
            site.is_routed = True
            return None
        if trace and trace.is_provisional:
            return trace
        if trace and not trace.breaks and site.traces and all(each.breaks for each in site.traces):
            call.has_healed = True
        site.attempts = site.attempts + 1 if trace else MAX_TRACES
        site.traces = [*site.traces, trace] if trace else site.traces
        if trace is None or trace.breaks:
            call.broken.append((site, trace))
        return trace


def _is_fruitful(node: fx.Node) -> bool:
    """Whether it is a layer's state, or a call that may get a kernel."""
    is_list = isinstance(next(iter(node.args), None), list | tuple)
    joins_boxes = is_list and (joined := dynamo.example(node, True)) is not None and joined.dim() < 4
    return dynamo.is_module_state(node) or (isinstance(node.target, Op) and not joins_boxes)


def _find(site: _Site, variables: dict[str, Any]) -> Trace | None:
    for trace in site.traces:
        if trace.serves(variables) and not trace.bindings.replaced():
            return trace
    return None


def _unless_a_hook_breaks(trace: Trace | None, layer: nn.Module) -> Trace | None:
    """The hook may be gone by the recomputation, which would then fuse across the break. Routed runs save alike."""
    if trace and trace.breaks and checkpoints.will_be_recomputed():
        return None if any(modes.has_hooks(each) for each in layer.modules() if each is not layer) else trace
    return trace


def _drop_outdated(site: _Site) -> None:
    replaced = {trace: trace.bindings.replaced() for trace in site.traces}
    site.tracer.volatility.replacements.update({name for names in replaced.values() for name in names})
    site.traces = [trace for trace, names in replaced.items() if not names]


def _needs_pytorch() -> bool:
    """Whether something is to see PyTorch's own calls. The program may have turned it on since the model's call."""
    return bool(modes.interception()) or modes.has_function_modes() or modes.has_global_module_hooks()


def _run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer's method through its traces."""
    call, layer = _current.get(), args[0] if args else None
    is_plain = type(function) is FunctionType and not function.__code__.co_flags & dynamo.DEFERRED
    if call is None or not is_plain or not isinstance(layer, nn.Module):
        return _route(function, traces=False)(*args, **kwargs)
    if function is nn.Sequential.forward and getattr(type(layer), "__iter__", None) is nn.Sequential.__iter__:
        function = _unrolled(tuple(layer._modules))
    return _run_traces(call, layer, frameworks.stand_in(function, args, kwargs), args, kwargs)


def _run_traces(call: _Call, layer: nn.Module, function: FunctionType, args: Any, kwargs: Any) -> Any:
    while True:
        trace = call.capture.trace_for(call, layer, function, args, kwargs)  # its code's globals live as long as it
        code = trace.code if trace else function.__code__
        output = with_code(function, code if trace and not trace.breaks else _router.routed(code))(*args, **kwargs)
        if type(output) is not _Resumption:
            return output
        (function, args), kwargs, output = output, {}, None


def _route(callee: Any, traces: bool = True) -> Any:
    """What routed code calls in place of `callee`."""
    kind = type(callee)
    if kind is BuiltinFunctionType or kind is type:  # most are
        return callee
    if kind is MethodType and type(callee.__func__) is FunctionType:
        function, owner = callee.__func__, callee.__self__
    elif kind is FunctionType:
        function, owner = callee, None
    elif issubclass(kind, nn.Module) and type(kind.__call__) is FunctionType:
        function, owner = kind.__call__, callee
    elif kind is partial:
        return partial(_route(callee.func), *callee.args, **callee.keywords)
    else:
        return callee

    code, module = function.__code__, known.module_of(function)
    if code.co_name.startswith(RESUME_PREFIX):
        return lambda *args: _Resumption(function, args)
    if function is checkpoint:
        return _checkpoint
    if _current.get() is None or code.co_flags & _ASYNC:
        return callee
    if shortcut := frameworks.shortcut(function, module, _route):
        return shortcut if owner is None else MethodType(shortcut, owner)
    if not _may_call_layers(module):
        return callee
    is_method = isinstance(owner, nn.Module) or (owner is None and code.co_varnames[:1] == ("self",))
    if traces and is_method and _is_worth_tracing(code, module):
        return partial(_run, function) if owner is None else partial(_run, function, owner)
    routed = with_code(function, _router.routed(code))
    return routed if owner is None else MethodType(routed, owner)


_router = Router(_route)


@cache
def _may_call_layers(module: str) -> bool:
    if module.partition(".")[0] in ("torch", "hotops"):
        return module.startswith(_CALLS_LAYERS)
    return not known.is_library(module)


def _is_worth_tracing(code: CodeType, module: str, selves: int = 1) -> bool:
    """Of PyTorch's own methods, only the `forward` of a container or of a layer that may have a kernel."""
    if module.startswith("torch."):
        kinds = "batchnorm", "container", "conv", "linear", "normalization", "pooling", "transformer"
        return code.co_name == "forward" and module.removeprefix("torch.nn.modules.") in kinds
    takes_inputs = code.co_argcount > selves or code.co_flags & inspect.CO_VARARGS
    return bool(takes_inputs) and not code.co_flags & dynamo.DEFERRED and not code.co_name.startswith("__")


def _checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The recomputation runs the function's Python again, as in PyTorch, and so must find the same traces."""
    outer = _current.get()
    if outer is None:
        return checkpoint(function, *args, **kwargs)
    capture, model, outer.has_checkpoints = outer.capture, outer.model, True
    shared: set[tuple[int, int]] = set()

    @keeping_backend
    def routed(*args: Any, **kwargs: Any) -> Any:
        token = _current.set(call := _current.get() or _Call(capture, model))
        enclosing, call.checkpoint = call.checkpoint, checkpoints.Run(shared)
        try:
            if type(function) is FunctionType and _is_worth_tracing(function.__code__, known.module_of(function), 0):
                return _run_traces(call, model, function, args, kwargs)
            return _route(function)(*args, **kwargs)
        finally:
            call.checkpoint = enclosing
            _current.reset(token)

    return checkpoint(routed, *args, **kwargs)


@cache
def _unrolled(names: tuple[str, ...]) -> FunctionType:
    """`nn.Sequential.forward` without its loop, in which Dynamo could not resume after a graph break."""
    calls = "".join(f"    input = self._modules[{name!r}](input)\n" for name in names)
    scope: dict[str, Any] = {"__name__": "sequential"}
    exec(compile(f"def forward(self, input):\n{calls}    return input", "<nn.Sequential>", "exec"), scope)
    scope["forward"].__qualname__ = nn.Sequential.forward.__qualname__
    return scope["forward"]


def _variables(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """What `locals()` would be as the call starts. None if the arguments do not fit."""
    code = function.__code__
    if len(args) == code.co_argcount and not (kwargs or code.co_kwonlyargcount or code.co_flags & _TAKES_ANY):
        variables = dict(zip(code.co_varnames, args, strict=False))
    else:
        binder = FunctionType(_binder(_signature_of(code)), {}, None, function.__defaults__)
        binder.__kwdefaults__ = function.__kwdefaults__
        try:
            variables = binder(*args, **kwargs)
        except TypeError:
            return None
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return variables


def _signature_of(code: CodeType) -> tuple[Any, ...]:
    flags = code.co_flags & _TAKES_ANY
    count = code.co_argcount + code.co_kwonlyargcount + flags.bit_count()
    return code.co_varnames[:count], code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, flags


@cache
def _binder(signature: tuple[Any, ...]) -> CodeType:
    """The code of `lambda ...: locals()`. It is ten times as fast as `inspect.Signature.bind`."""
    names, positional, positional_only, keyword_only, flags = signature
    template = (lambda: locals()).__code__
    return template.replace(
        co_varnames=names, co_nlocals=len(names), co_argcount=positional, co_posonlyargcount=positional_only,
        co_kwonlyargcount=keyword_only, co_flags=template.co_flags | flags,
    )  # fmt: skip
