"""Traces one call of one function, and leaves nothing changed in the process."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._dynamo import convert_frame, exc, pgo, symbolic_convert, utils
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.variables import builtin
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, CompileId, compile_context

from hotops.runtime import dynamo, patches, quiet, switches
from hotops.runtime.stack import with_room
from hotops.runtime.tracing import breaks, shortcuts
from hotops.runtime.tracing.changes import Volatility
from hotops.runtime.tracing.fast_guard import FastGuard
from hotops.runtime.tracing.rules import Rules

CONFIG = {
    # Shortcuts that change what a program does.
    "trace_numpy": False,
    "rewrite_assert_with_torch_assert": False,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "allow_unspec_int_on_nn_module": True,  # else a step counter makes a graph on every step
    "enable_dynamo_decompositions": False,
    "record_runtime_overhead": False,
    # Defaults that the program may have changed for its own `torch.compile`.
    "nested_graph_breaks": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "force_parameter_static_shapes": True,
    "specialize_int": False,
    "specialize_float": False,
    "install_free_tensors": False,
    "use_graph_deduplication": False,
    "use_recursive_dict_tags_for_guards": False,
    "enable_compiler_collectives": False,
    "allow_rnn": False,
    "verify_correctness": False,
    "suppress_errors": False,
}

_trace_frame = convert_frame.trace_frame.__wrapped__  # type: ignore[attr-defined]


class Trace:
    """Stands in for a function's code wherever `serves` says so."""

    def __init__(self, output: Any, source: CodeType, rules: Rules) -> None:
        graph = output.tracer_output.output_graph
        self.code: CodeType = output.bytecode
        self.breaks: bool = graph.compile_subgraph_reason.graph_break
        self.bindings, self.is_provisional = rules.bindings(), rules.is_provisional
        self._patches = patches.replaced()
        self.may_fill_a_cache = self.breaks and rules.may_fill_a_cache(source)
        weakref.finalize(self, _call_each, graph.cleanups).atexit = False  # they remove Dynamo's globals

        # Guards compare addresses, which another object may get. Dynamo's own watch would keep them for ever.
        deaths: list[object] = []
        references = []

        def watch(manager: Any, target: object, _: str) -> int:
            if type(target).__weakrefoffset__:
                references.append(weakref.ref(target, deaths.append))
            return id(target)

        with patch.object(CheckFunctionManager, "id_ref", watch):
            self._guards = output.build_guards(source).guard_manager
        self._check = FastGuard(self._guards.root)
        self._deaths, self._references = deaths, references

        # `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
        for mode in (graph.tracing_context.fake_mode, getattr(graph, "_old_fake_mode", None)):
            convert_frame._clear_fake_mode_weakrefs(mode)

    def serves(self, variables: dict[str, Any]) -> bool:
        return not self._deaths and patches.replaced() == self._patches and self._check(variables)


class Tracer:
    """For one function. It remembers which sizes and values have changed between its traces."""

    def __init__(self) -> None:
        self.volatility = Volatility()
        self._sizes: dict[Any, Any] = defaultdict(pgo.CodeState)

    def forget_sizes(self) -> None:
        """Those of tensors. Numbers that have changed still vary."""
        for entries in (each.automatic_dynamic for each in self._sizes.values()):
            for name in [name for name, entry in entries.items() if isinstance(entry.size, tuple)]:
                del entries[name]

    def trace(
        self, function: FunctionType, variables: dict[str, Any], backend: dynamo.Backend, volatile_lines: set[Hashable]
    ) -> Trace | None:
        """None if the function has nothing to put in a graph before its Python. Runs none of the function.

        `volatile_lines` gains the places where a value turns out to be volatile.
        """
        with patches.hidden(), _private_dynamo(self._sizes):
            return self._trace(function, variables, partial(_compile_graph, backend), volatile_lines)

    def _trace(
        self, function: FunctionType, variables: dict[str, Any], backend: dynamo.Backend, volatile_lines: set[Hashable]
    ) -> Trace | None:
        """Its locals must be gone before the collector runs again."""
        while True:
            rules = Rules(self.volatility, volatile_lines)
            with rules.in_force():
                output = with_room(_compile, function, variables, backend)
            if output is None:
                return None
            trace = Trace(output, function.__code__, rules)
            volatile = self.volatility.learn(rules.reads.values())
            if not volatile:
                breaks.note_trace(output)
                return trace
            volatile_lines.update(read.line for read in volatile)


def _compile(function: Any, variables: dict[str, Any], backend: dynamo.Backend) -> Any:
    frame = function.__code__, function.__globals__, dict(variables), function.__builtins__, function.__closure__ or ()
    try:
        return convert_frame.compile_frame(*frame, backend, False, set(), frame_state={})  # type: ignore[arg-type]
    except exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    except (exc.Unsupported, exc.UserError, exc.SkipFrame, exc.TorchRuntimeError) as error:
        breaks.note_refusal(error)
        return None


def _compile_graph(backend: dynamo.Backend, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    return patches.hidden_from(switches.restored_on_error(backend(module, inputs), module.graph))


def _call_each(functions: list[Callable[[], None]]) -> None:
    for each in functions:
        each()


def _trace_in_this_thread(*args: Any, **keywords: Any) -> Any:
    """Dynamo's own wrapper also saves and restores the random generators and other settings that threads share."""
    modes = torch.overrides._get_current_function_mode_stack()
    with (
        switches.put_back_afterwards(),
        torch._C._PreserveDispatchKeyGuard(),
        utils.maybe_disable_inference_mode(),
        utils.maybe_disable_inference_mode_for_fake_prop(),
        torch_function_mode_stack_state_mgr,
    ):
        return _trace_frame(*args[:6], modes, *args[7:], **keywords)


@contextmanager
def _private_dynamo(sizes: dict[Any, Any]) -> Iterator[None]:
    """These are process-wide. Dynamo's lock keeps them from the program's own compilations."""
    replacements = [
        (convert_frame, "trace_frame", _trace_in_this_thread),
        (convert_frame, "initial_global_state", torch._C._dynamo.guards.GlobalStateGuard()),
        (utils, "warn_once", lambda *_: None),  # advice for users of torch.compile
        # What Dynamo emits for a break in an inlined comprehension can crash Python 3.12.
        (symbolic_convert, "maybe_setup_comprehension_speculation", lambda *_: False),
        (symbolic_convert.InstructionTranslatorBase, "_maybe_setup_comprehension_speculation", lambda *_: False),
        # It would compute with a number that the rules then hide, and so that nothing guards.
        (builtin, "_try_computed_lazy_constant", lambda *_: None),
        (pgo, "_CODE_STATE", sizes),
        (utils.get_metrics_context(), "_on_exit", lambda *_: None),
        # torch 2.11 divides pooled sizes with a test of the remainder, which makes a graph for each parity.
        (torch._meta_registrations, "div_rtn", operator.floordiv),
    ]
    with convert_frame.compile_lock, torch._dynamo.config.patch(CONFIG), shortcuts.taken(), ExitStack() as undo:
        undo.callback(dynamo.is_tracing.reset, dynamo.is_tracing.set(True))
        undo.enter_context(quiet.about_fakes(dynamo.is_tracing.get))
        for replacement in replacements:
            undo.enter_context(patch.object(*replacement, create=True))
        undo.enter_context(torch._dynamo.error_on_graph_break(False))
        undo.enter_context(compile_context(CompileContext(CompileId(frame_id=0, frame_compile_id=0))))
        undo.enter_context(utils.chromium_event_timed("hotops", reset_event_log_on_exit=True))
        undo.enter_context(utils.get_metrics_context())
        yield
