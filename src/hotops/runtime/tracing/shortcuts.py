"""Spares Dynamo the work that serves only its logs, its exporter and its compilers. No graph or guard changes.

Each is optional: where a release lacks the name, tracing just takes longer.
"""

import functools
import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import _guards
from torch._dynamo import guards, output_graph, symbolic_convert
from torch._subclasses import FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import symbolic_shapes

from hotops.runtime import dynamo, toolchain
from hotops.runtime.tracing import fakes

_NO_STACK = traceback.StackSummary()
_convert = FakeTensorMode.from_tensor


@contextmanager
def taken() -> Iterator[None]:
    """They are process-wide, so Dynamo's lock must be held."""
    tracer = output_graph.SubgraphTracer
    replacements: list[tuple[Any, str, Any]] = [
        # Descriptions of where a node or a guard comes from, for which whole source files are tokenised.
        (symbolic_convert, "get_funcname", _nothing),
        (tracer, "create_node", _without_a_stack(tracer.create_node)),
        (_guards.GuardsSet, "add", _add_guard),
        (guards, "get_verbose_code_parts", lambda code, *_, **__: code if isinstance(code, list) else [code]),
        (guards.GuardBuilder, "_set_guard_export_info", _nothing),
        (guards, "profile_guard_manager", lambda *_: 0),
        (output_graph.OutputGraph, "add_fqn_info_for_inlined_modules", _nothing),
        # These import AOTAutograd and Inductor. Nothing is traced under a transform, or deduplicated.
        (symbolic_convert.InstructionTranslator, "_throw_if_in_functorch", _nothing),
        (output_graph, "GraphRegionTracker", _nothing),
        (symbolic_shapes, "uninteresting_files", set),
        # The same few expressions, as `tmp.weight`, would be compiled thousands of times.
        (_guards, "eval", _evaluate),
        (FakeTensorMode, "from_tensor", _from_tensor),
        # Dynamo's search for common subexpressions costs more than they do.
        (guards, "PyExprCSEPass", lambda: SimpleNamespace(count=_nothing, replace=lambda code: ([], code))),
    ]
    with toolchain.warming_up(), ExitStack() as undo:
        for owner, name, replacement in replacements:
            undo.enter_context(patch.object(owner, name, replacement, create=True))
        undo.enter_context(_use_lazy_graph_module(True))  # its code is made once, after rewriting
        if gc.isenabled():  # nearly all that a trace makes lives until it ends
            gc.disable()
            undo.callback(gc.enable)
            undo.callback(gc.collect, 0)  # or its cycles would keep the inputs, and a deleted model's weights
        yield


def _nothing(*_: object, **__: object) -> None:
    return None


def _without_a_stack(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_node(*args: Any, **keywords: Any) -> Any:
        node = create(*args, **keywords)
        node.meta["stack_trace"] = ""
        return node

    return create_node


def _from_tensor(mode: FakeTensorMode, real: Any, **options: Any) -> Any:
    if dynamo.is_tracing.get():
        return fakes.of_state(_convert, mode, real, **options)
    return _convert(mode, real, **options)


def _add_guard(known: Any, guard: Any, **_: object) -> None:
    guard.user_stack = _NO_STACK
    known.inner.add(guard)


def _evaluate(expression: str, *scopes: Any) -> Any:
    return eval(_compiled(expression), *scopes)


@functools.lru_cache(1024)
def _compiled(expression: str) -> Any:
    return compile(expression, "<source>", "eval")
