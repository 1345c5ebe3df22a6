"""Where the nodes that Dynamo makes, or their fake values, would not stand for what PyTorch does."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic

from hotops.runtime import dynamo, modes
from hotops.runtime.collectives import SyncBatchNormFunction, peers_in
from hotops.runtime.tracing import known
from hotops.runtime.tracing.fakes import Results
from hotops.runtime.tracing.opaque import leave_to_python

_PRODUCTS = F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d, F.linear


def without_demands(describe: Callable[..., Any], tensor: Any, *args: Any, **keywords: Any) -> Any:
    """A size that the program has marked as dynamic for its own compiler may turn out to be fixed.

    Once one side of a colour image has varied, the other is expected to, which saves a trace.
    """
    context = describe(tensor, *args, **keywords)
    if len(sizes := context.dynamic_sizes) == 4 and DimDynamic.DYNAMIC in sizes[2:] and tensor.shape[1] == 3:
        sizes[2:] = [DimDynamic.DYNAMIC] * 2
    context.constraint_sizes[:] = [None] * len(context.constraint_sizes)
    return context


def remove_unless_it_may_raise(remove: Callable[..., None], output: Any, node: torch.fx.Node) -> None:
    is_lookup = node.target is operator.getitem and sum(dynamo.example(n) is not None for n in node.all_input_nodes) > 1
    if not (is_lookup and output.should_exit):
        remove(output, node)


def is_decomposed(function: object, args: list[Any], keywords: dict[str, Any]) -> bool:
    """Whether Dynamo would put other calls in its place, which give another dtype or may overflow."""
    if function is torch.full:
        return "dtype" not in keywords and any(each.is_tensor() for each in (*args[1:], *keywords.values()))
    return function is torch.addcdiv and "value" in keywords


def run_fake(
    results: Results, run: Callable[..., Any], tracer: Any, node: torch.fx.Node, args: Any, keywords: Any, module: Any
) -> Any:
    """Given a symbolic float, most operators would guard on its value."""
    if str(getattr(node.target, "__name__", node.target)).rstrip("_") in known.FLOATS_ONLY_SCALE and any(
        isinstance(each, torch.Tensor | tuple | list) for each in args
    ):
        args, keywords = torch.fx.node.map_aggregate(
            (args, keywords), lambda each: each.node.hint if isinstance(each, torch.SymFloat) else each
        )
    if node.target in _PRODUCTS and _mixes_dtypes((*args, *keywords.values())):
        leave_to_python("operands of different dtypes")  # torch 2.11's fakes take them, and a rewrite would cast them
    if str(getattr(node.target, "__name__", node.target)).partition(".")[0] in known.RESHAPES_IN_PLACE:
        leave_to_python("a change in place to more than a tensor's values")
    if node.target is F.dropout and _drops_nothing(*args, **keywords) and args:
        return args[0]  # torch 2.11's fake is a copy
    result = results.of(node.target, args, keywords, lambda: run(tracer, node, args, keywords, module))
    if isinstance(result, bool | int | torch.SymBool | torch.SymInt) and _roundings(node) > 2:
        leave_to_python("a decision on arithmetic that Dynamo would simplify as if floats were exact")
    if isinstance(result, float | torch.SymFloat) and _roundings(node) > 1 and _is_simplified(node, result):
        leave_to_python("arithmetic that Dynamo would simplify as if floats were exact")
    return result


def _mixes_dtypes(operands: tuple[Any, ...]) -> bool:
    fakes = (each for each in operands if isinstance(each, torch.Tensor) and dynamo.is_ordinary(each))
    return len({modes.autocast_dtype(each) or each.dtype for each in fakes}) > 1


def _is_simplified(node: torch.fx.Node, result: Any) -> bool:
    """Dynamo takes `(f + 1) - 1` for `f`, and has the graph compute only the first number with a formula."""

    def formula(each: Any) -> Any:
        value = each.meta.get("example_value") if isinstance(each, torch.fx.Node) else each
        return value.node.expr if isinstance(value, torch.SymFloat | torch.SymInt) else value

    def step(each: torch.fx.Node) -> tuple[Any, ...]:
        return each.target, *map(formula, each.args)

    if isinstance(result, float) or formula(result).is_number:
        return True
    floats = (each for each in node.graph.nodes if isinstance(each.meta.get("example_value"), torch.SymFloat))
    return any(formula(each) == formula(result) and step(each) != step(node) for each in floats)


def _drops_nothing(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return 0 <= p <= 1 and (not training or p == 0)


def _roundings(node: torch.fx.Node) -> int:
    """The length of the longest chain of steps from a float that the graph takes as an input."""
    floats = (each for each in node.all_input_nodes if isinstance(each.meta.get("example_value"), torch.SymFloat))
    return max((_steps_through(each) for each in floats), default=0)


def _steps_through(number: torch.fx.Node) -> int:
    before = _roundings(number)
    return before + 1 if before or number.target == "item" else 0


def apply_function(_: object, function: Any, tx: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    """A traced backward would freeze the state that it reads, and lose second derivatives."""
    if function.fn_cls is not SyncBatchNormFunction or keywords:
        leave_to_python("an autograd.Function")
    if any(map(known.leads_to_a_patch, (SyncBatchNormFunction.forward, SyncBatchNormFunction.backward))):
        leave_to_python("an operator that the program has replaced")
    x, weight, bias, running_mean, running_var, eps, momentum = (each.as_proxy() for each in args[:7])
    group = args[7].realize()
    if group.source:
        install_guard(group.source.make_guard(GuardBuilder.ID_MATCH))
    peers = peers_in(getattr(group.value, "real_obj", group.value))  # torch 2.14 wraps it
    inputs = x, running_mean, running_var, weight, bias, True, momentum, eps, *peers
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", dynamo.sync_batch_norm, inputs, {}))


def reads_batch_counter(tx: Any, function: Any) -> bool:
    """For a cumulative average. Only an inlined call starts afresh if the graph breaks before the mark is used."""
    if tx is tx.output.root_tx:
        return False
    if tx.f_code is nn.BatchNorm2d.forward.__code__:
        is_read = vars(function).get("fn") is float
    elif tx.f_code is nn.SyncBatchNorm.forward.__code__:
        is_read = vars(function).get("name") == "item" and tx.f_globals["sync_batch_norm"] is SyncBatchNormFunction
    else:
        return False
    # A program's own replacement for the function might take the mark for a momentum.
    return is_read and inspect.isfunction(F.batch_norm) and F.batch_norm.__globals__ is vars(F)
