"""Traces like layers once. The others of a kind get the first one's nodes and guards, on their own tensors.

It serves those of PyTorch's layers whose Python sees nothing of the input but its rank. They are two thirds of what
Dynamo would interpret in a convolutional network.
"""

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from torch import fx, nn
from torch._dynamo.guards import install_guard
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.nn_module import record_nn_module_stack

from hotops.runtime.modes import ORDINARY

KINDS = {
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm,
    nn.LayerNorm, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish, nn.Sigmoid,
}  # fmt: skip
_UNREAD = {
    "in_channels", "out_channels", "kernel_size", "in_features", "out_features", "num_features", "num_channels",
    "_non_persistent_buffers_set",
}  # fmt: skip
_STATE = "_parameters", "_buffers"
_LITERALS = bool, int, float, str, type(None)

Source = Any


class _Unlike(Exception):
    pass


class _Stencil(NamedTuple):
    """What a call of the layer at `root` has left in the trace."""

    root: Source
    input: fx.Node
    tensors: dict[fx.Node, tuple[Source, str, str]]
    """Each with its dictionary's name and its own."""
    floats: dict[Source, float]
    """They are read anew, as Dynamo watches for those that change between traces."""
    guards: list[Any]
    calls: list[fx.Node]
    """The last gives the result."""


class Likeness:
    def __init__(self) -> None:
        self._output: Any = None
        self._stencils: dict[Hashable, _Stencil | None] = {}
        self._is_pure = True

    def spoil(self) -> None:
        """For any of the program's own code, which may have taken the place of PyTorch's."""
        self._is_pure = False

    def call(self, inline: Callable[..., None], tx: Any, layer: Any, args: list[Any], keywords: Any) -> None:
        """In place of `inline`, for a layer of these `KINDS` and one argument."""
        x, trace = args[0].realize(), partial(inline, tx, layer, args, keywords)
        if tx.output is not self._output:  # Dynamo has started again, and must take the same steps
            self._output, self._stencils = tx.output, {}
        if type(x) is not TensorVariable or not layer.source or (key := _kind(layer.value, x)) is None:
            return trace()
        if key in self._stencils:
            stencil = self._stencils[key]
            if not stencil or (result := _copy(stencil, tx, layer, x)) is None:
                return trace()
            return tx.push(result)
        before, self._is_pure = len(_calls(tx)), True
        trace()
        try:
            self._stencils[key] = _cut(tx, layer, x, before) if self._is_pure else None
        except _Unlike:
            self._stencils[key] = None


def _kind(layer: nn.Module, x: Any) -> Hashable:
    """Equal for calls that run the same Python on the same constants. None for a layer with hooks, or other extras."""
    described: list[object] = [type(layer), x.as_proxy().node.meta["example_value"].dim()]
    for name, value in vars(layer).items():
        if name in _STATE and all(each is None or type(each) in ORDINARY for each in value.values()):
            value = [(key, type(each)) for key, each in value.items()]
        elif name in _UNREAD:
            value = type(value), type(value) is tuple and len(value)
        elif not (_is_literal(value) or (isinstance(value, dict) and not value)):
            return None
        described.append((name, value))
    return repr(described)  # which tells 1 from 1.0, and 0.0 from -0.0


def _is_literal(value: object) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in _LITERALS


def _cut(tx: Any, layer: Any, x: Any, calls_before: int) -> _Stencil:
    graph, root, module, given = tx.output.graph, layer.source, layer.value, x.as_proxy().node
    inputs = {each for each in graph.find_nodes(op="placeholder") if _is_under(_source_of(each), root)}
    places = {id(each): (group, name) for group in _STATE for name, each in vars(module)[group].items()}
    calls, result = _calls(tx)[calls_before:], tx.stack[-1]
    if not (calls and type(result) is TensorVariable and result.as_proxy().node is calls[-1]):
        raise _Unlike

    tensors = {}
    for node in dict.fromkeys(each for call in calls for each in call.all_input_nodes):
        if node is not given and node not in calls:
            if node not in inputs or not (place := places.get(id(node.meta["grapharg"].example))):
                raise _Unlike
            tensors[node] = _source_of(node), *place

    floats, guards = {}, []
    for guard in tx.output.guards:
        source = guard.originating_source
        if not _is_under(source, root) or any(_is_under(source, each[0]) for each in tensors.values()):
            continue
        if _holds_values(guard.create_fn):
            raise _Unlike
        if type(value := vars(module).get(getattr(source, "member", None))) is float:
            floats[source] = value
        else:
            guards.append(guard)
    return _Stencil(root, given, tensors, floats, guards, calls)


def _copy(stencil: _Stencil, tx: Any, layer: Any, x: Any) -> Any:
    """None if one of the layer's values is not a constant, or not an ordinary tensor, in this trace."""
    known = {stencil.root: layer.source}

    def moved(source: Source) -> Source:
        if source not in known:
            known[source] = dataclasses.replace(source, base=moved(source.base))
        return known[source]

    def read(source: Source, value: object) -> Any:
        return VariableBuilder(tx, moved(source))(value).realize()

    if not all(type(read(*each)) is ConstantVariable for each in stencil.floats.items()):
        return None
    module = layer.value
    with record_nn_module_stack(str(id(module)), layer.get_nn_module_stack_source(), tx, module):
        values = {node: read(at, vars(module)[group][name]) for node, (at, group, name) in stencil.tensors.items()}
        if not all(type(each) is TensorVariable for each in values.values()):
            return None
        install_guard(*(moved(each.originating_source).make_guard(each.create_fn) for each in stencil.guards))
        values[stencil.input] = x
        for node in stencil.calls:
            args, keywords = fx.node.map_arg((node.args, node.kwargs), lambda each: values[each].as_proxy())
            values[node] = wrap_fx_proxy(tx, tx.output.create_proxy(node.op, node.target, args, dict(keywords)))
    return values[stencil.calls[-1]]


def _calls(tx: Any) -> list[fx.Node]:
    return [node for node in tx.output.graph.nodes if node.op != "placeholder"]


def _source_of(placeholder: fx.Node) -> Source:
    return getattr(placeholder.meta.get("grapharg"), "source", None)


def _is_under(source: Source, root: Source) -> bool:
    while source is not None and source.name != root.name:
        source = getattr(source, "base", None)
    return source is not None


def _holds_values(build_guard: Any) -> bool:
    """Other guards take their values from the source, when they are built."""
    return isinstance(build_guard, partial) and not _is_literal((*build_guard.args, *build_guard.keywords.values()))
