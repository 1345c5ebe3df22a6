"""Dynamo as hotops needs it: private to one model, with no setting left changed and no error of its own."""

import builtins
import importlib
import itertools
import logging
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from hotops.runtime.collectives import SyncBatchNormFunction, peers_in
from hotops.runtime.compilers import at_trace_time
from hotops.runtime.layouts import in_a_memory_format

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

CONFIG = {
    "recompile_limit": 32,  # train, eval, no_grad, autocast and two sizes already take the default 8
    "skip_nnmodule_hook_guards": False,  # else a hook added after the first call never fires
    "allow_unspec_int_on_nn_module": True,  # else a step counter makes a graph on every step
    "nested_graph_breaks": False,  # a call that breaks the graph must start afresh: see `_reads_batch_counter`
    "optimize_ddp": False,  # the graph runs eagerly, so DDP overlaps without having it cut up
}

# They print tracebacks about fake tensors, and advice for users of torch.compile.
NOISY_LOGGERS = ("torch._subclasses.fake_tensor", "torch._dynamo.variables.tensor")

ANNOUNCEMENTS = torch._assert, torch._C._log_api_usage_once
"""Calls that a graph keeps, although they touch no tensor."""

CUMULATIVE = -(2.0**100)
"""The momentum that a graph has for a batch norm whose own is None. Reading its counter would break the graph."""

_serial = itertools.count()
_tracing = ContextVar("hotops.tracing", default=False)
_interrupt: ContextVar[Callable[[], None] | None] = ContextVar("hotops.interrupt", default=None)


class Attempts(threading.local):
    """The tracing that this thread's current call has caused."""

    def __init__(self) -> None:
        self.codes: list[CodeType] = []
        self.failure: Exception | None = None

    def forget(self) -> None:
        """Drops the graphs made, and any note that a function cannot be traced."""
        for code in self.codes:
            torch._dynamo.eval_frame.reset_code(code)


def traced(function: Callable[..., Any], backend: Backend, attempts: Attempts) -> Callable[..., Any]:
    """`function`, run through `backend`. Code that fails to trace runs as written, and is noted in `attempts`."""
    try:
        importlib.import_module("torch._dynamo")
    except Exception as error:  # it imports Triton, and forgives only an ImportError
        return partial(_as_written, function, attempts, error)

    entry = FunctionType(_entry.__code__, {"__name__": __name__, "__builtins__": vars(builtins)})
    entry = with_fresh_code(entry)
    if isinstance(function, FunctionType):  # after a graph break, its own frame is compiled
        function = with_fresh_code(function)

    validates = torch.distributions.Distribution._validate_args
    context: Any = torch._dynamo.optimize(backend)  # turns that validation off, the first time
    torch.distributions.Distribution.set_default_validate_args(validates)
    if hasattr(context, "callback"):  # absent under TORCHDYNAMO_DISABLE
        context.callback = _Callback(context.callback, attempts)
    compiled = context(entry)
    return lambda *args, **kwargs: compiled(function, args, kwargs)


def _as_written(function: Callable[..., Any], attempts: Attempts, why: Exception, /, *args: Any, **kwargs: Any) -> Any:
    attempts.failure = why
    return function(*args, **kwargs)


def forward_of(module: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo's graphs make theirs on the first call, in a wrapper that prints each error and cuts its traceback."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    _LazyGraphModule.force_recompile(module)
    return module.forward


def with_fresh_code(function: Any) -> Any:
    """A twin. Dynamo keeps its graphs and counts its limit on a code object, and its size hints by the code's name."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_{next(_serial)}")
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class _Callback:
    """Stands before Dynamo's frame compiler, so a call that needs no tracing pays nothing for it."""

    def __init__(self, compile_frame: Callable[..., Any], attempts: Attempts) -> None:
        self._torchdynamo_orig_backend = compile_frame  # Dynamo follows this name to find the backend
        self._attempts = attempts

    def __call__(self, frame: Any, *state: Any) -> Any:
        from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

        self._attempts.codes.append(frame.f_code)
        try:
            with _tracing_state():
                return self._torchdynamo_orig_backend(frame, *state)
        except Exception as error:
            # The frame has not started, so running it now repeats no side effect.
            self._attempts.failure = getattr(error, "inner_exception", error)
            return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


@contextmanager
def _tracing_state() -> Iterator[None]:
    """Some of this is process-wide. Dynamo's lock keeps it from other threads' compilations."""
    from unittest.mock import patch

    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    def quiet(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    with compile_lock, torch._dynamo.config.patch(CONFIG), ExitStack() as undo:
        undo.callback(_tracing.reset, _tracing.set(True))
        for logger in map(logging.getLogger, NOISY_LOGGERS):
            logger.addFilter(quiet)
            undo.callback(logger.removeFilter, quiet)
        # torch 2.11 divides pooled sizes with a test of the remainder, which makes a graph for each parity.
        undo.enter_context(patch.object(torch._meta_registrations, "div_rtn", operator.floordiv, create=True))
        undo.enter_context(patch.object(AutogradFunctionVariable, "call_apply", _apply_function))
        undo.enter_context(patch.object(Translator, "call_function", _marking_cumulative(Translator.call_function)))
        if interrupt := _interrupt.get():
            step = Translator.step

            def interruptible_step(translator: Translator) -> bool:
                interrupt()
                return step(translator)

            undo.enter_context(patch.object(Translator, "step", interruptible_step))
        yield


@contextmanager
def interruptible(interrupt: Callable[[], None]) -> Iterator[None]:
    """Tracing calls `interrupt` before each instruction. It may raise a BaseException to give up."""
    token = _interrupt.set(interrupt)
    try:
        yield
    finally:
        _interrupt.reset(token)


def _apply_function(function: Any, translator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Breaks the graph. A traced backward would freeze the state that it reads, and lose second derivatives."""
    from torch._dynamo.exc import unimplemented

    if function.fn_cls is SyncBatchNormFunction and not kwargs:
        return _trace_sync_batch_norm(translator, *args)
    unimplemented(gb_type="autograd.Function", context="", explanation="hotops runs it as written", hints=[])


def _trace_sync_batch_norm(translator: Any, *args: Any) -> Any:
    """Makes one node of PyTorch's function, whose arguments these are."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.variables.builder import wrap_fx_proxy

    x, weight, bias, running_mean, running_var, eps, momentum = (each.as_proxy() for each in args[:7])
    group = args[7].realize()
    if group.source:
        install_guard(group.source.make_guard(GuardBuilder.ID_MATCH))
    peers = peers_in(getattr(group.value, "real_obj", group.value))  # torch 2.14 wraps it
    inputs = x, running_mean, running_var, weight, bias, True, momentum, eps, *peers
    return wrap_fx_proxy(translator, translator.output.create_proxy("call_function", sync_batch_norm, inputs, {}))


def sync_batch_norm(
    input: torch.Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any,
    training: bool, momentum: float, eps: float, group_id: int, size: int,
) -> torch.Tensor:  # fmt: skip
    """What a graph has for a synchronised norm until it is rewritten. It only gives fake tensors the output's form."""
    output = in_a_memory_format(input).clone()
    for vector in (running_mean, running_var, weight, bias):
        if vector is not None:
            output += vector.view(input.shape[1], *[1] * (input.dim() - 2))
    return output


def _marking_cumulative(call: Callable[..., None]) -> Callable[..., None]:
    from torch._dynamo.variables import ConstantVariable

    def call_or_mark(translator: Any, function: Any, *arguments: Any) -> None:
        # A program's own replacement for the function might take the mark for a momentum.
        if _reads_batch_counter(translator, function) and _is_pytorchs(F.batch_norm):
            translator.push(ConstantVariable.create(1 / CUMULATIVE))
        else:
            call(translator, function, *arguments)

    return call_or_mark


def _reads_batch_counter(translator: Any, function: Any) -> bool:
    def is_in(layer: type[torch.nn.Module]) -> bool:
        code, original = translator.f_code, layer.forward.__code__  # the first may be a fresh twin
        return (code.co_filename, code.co_firstlineno) == (original.co_filename, original.co_firstlineno)

    if is_in(torch.nn.BatchNorm2d):
        return vars(function.realize()).get("fn") is float
    # Much follows before the mark is used. Should that break the graph, only an inlined call starts afresh.
    if not is_in(torch.nn.SyncBatchNorm) or translator is translator.output.root_tx:
        return False
    is_unpatched = vars(torch.nn.modules.batchnorm)["sync_batch_norm"] is SyncBatchNormFunction
    return is_unpatched and vars(function.realize()).get("name") == "item"


def _is_pytorchs(function: object) -> bool:
    return isinstance(function, FunctionType) and function.__globals__ is vars(F)


def seconds_to_load() -> float:
    """About how long the first capture spends importing, which nothing can interrupt."""
    return 0.0 if "torch._dynamo" in sys.modules else 2.0


@at_trace_time
def traces_for_hotops() -> bool:
    """For code that Dynamo is tracing: whether `accelerate` asked for that, and not the user's own compiler."""
    return _tracing.get()


@torch._disable_dynamo
def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Breaks the graph, and calls `function` as written."""
    return function(*args)


def example(node: object) -> torch.Tensor | None:
    """The fake tensor that Dynamo computed for a node, if its value is a tensor."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if isinstance(value, torch.Tensor) else None


def is_ordinary(fake: torch.Tensor) -> bool:
    """False for a subclass that wraps other tensors, which Dynamo's example does too."""
    return type(fake) is torch._subclasses.FakeTensor


def example_geometry(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A fake tensor's sizes and strides in the call being traced. Reading them adds no guard."""

    def hints(values: Any) -> tuple[int, ...]:
        return tuple(n if isinstance(n, int) else n.node.hint or 0 for n in values)

    return hints(tensor.shape), hints(tensor.stride() if tensor.layout is torch.strided else ())


def needs_grad(node: fx.Node) -> bool:
    value = example(node)
    return value is not None and value.requires_grad


def is_size(node: fx.Node) -> bool:
    """Whether a node's value is a size, or arithmetic on sizes."""
    return isinstance(node.meta.get("example_value"), int | torch.Size | torch.SymInt | torch.SymFloat | torch.SymBool)


def inherit(node: fx.Node, value_of: fx.Node) -> None:
    """Gives a node the example of another, whose value it now computes."""
    node.meta["example_value"] = value_of.meta.get("example_value")


def module_ids(node: fx.Node) -> list[str]:
    """`str(id(module))` for the modules whose calls enclose a node, outermost first."""
    return [key.partition("@")[0] for key in node.meta.get("nn_module_stack", ())]


def is_module_state(node: object) -> bool:
    """Whether a node is a parameter or a buffer, here or in the enclosing graph."""
    return (
        isinstance(node, fx.Node)
        and node.op == "placeholder"
        and any(part in node.name for part in ("_parameters_", "_buffers_"))
    )


def is_checkpoint(node: fx.Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def checkpoint_options(node: fx.Node, body: Any) -> dict[str, Any]:
    """The keyword arguments that the model gave to `checkpoint`."""
    context = body.meta.get("_checkpoint_context_fn")
    return {**node.kwargs} | ({} if context is None else {"context_fn": context})
