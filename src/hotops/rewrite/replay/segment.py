"""A rewritten graph as replay sees it: which calls are alike, whether it can be recorded, and whether that pays."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from hotops.rewrite import effects, nodes
from hotops.rewrite.replay import views
from hotops.rewrite.replay.copies import picker
from hotops.runtime import arenas, device, dynamo, graphs, switches, weight_casts
from hotops.runtime.layouts import fingerprints
from hotops.runtime.lazy import cached_property
from hotops.tuner.settings import current_backend

HOST_MICROSECONDS = 15
"""To make one call of a graph from Python, on a fast host."""
BYTES_A_MICROSECOND = 25_000
"""For each of the GPU's processors."""
LEAST_CALLS = 6
"""A replay costs the host about as much as so many."""
HIDDEN = 8
"""If the GPU needs so many times as long as a fast host, even a slow one keeps ahead of it."""

TOO_SHORT = "it makes too few calls to gain from a replay"
GPU_BOUND = "the GPU sets its pace, not the host"
COPY_BOUND = "copying its inputs and outputs would take longer than launching its kernels"

HOOKED = "a hook sets a layer's weight in training, where torch.nn.utils.parametrizations would be replayed"


class Unrecordable(Exception):
    """The message says why."""


class NoRoom(Unrecordable):
    def __str__(self) -> str:
        return "its graphs would leave too little of the GPU's memory free"


class Failed(Unrecordable):
    """Another thread may have been the cause, so it is worth a few more tries."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unrecordable(reason)


class Key(NamedTuple):
    """Equal for calls that one recording serves."""

    owners: tuple[int, ...]
    """The static inputs' ids. Layers that come and go share a segment."""
    stream: int
    form: Hashable
    addresses: tuple[int, ...]


class Segment:
    """A model has one for each stretch between graph breaks, in each of its modes.

    *Static* inputs are read and written where they lie. Other tensors are copied in on each call.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
        switches.inherit_autocast_cache(graph)
        hidden = _written_unseen(graph)
        self.written_unseen = [i for i, node in enumerate(inputs) if views.memory(node) in hidden]
        self.static = [i for i, node in enumerate(inputs) if _is_state(node) or views.memory(node) in hidden]
        self._static_of = picker(self.static)
        self._numbers = [i for i, node in enumerate(inputs) if _is_number(node)]
        self.copied = sorted({*range(len(inputs))} - {*self.static, *self._numbers})
        values = (dynamo.example(node) for node in graph.nodes if not _is_number(node))
        self._devices = {each.device for each in values if each is not None}
        self._obstacle = next(filter(None, map(_obstacle, graph.nodes)), None)
        self.learns = dynamo.has_a_backward(graph)
        self._views = None if self.obstacle else views.split_off(module)

    @cached_property
    def body(self) -> Callable[..., Any]:
        """What is recorded. Its results share no memory with each other or with the inputs."""
        return dynamo.forward_of(self.module)

    def finish(self, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
        """The graph's outputs, from the body's results."""
        return self._views(*inputs, *results) if self._views else results

    def run(self, *inputs: Any) -> Any:
        return self.finish(inputs, self.run_body(inputs))

    def run_body(self, inputs: Sequence[Any]) -> Any:
        if not weight_casts.are_cached():
            return self.body(*inputs)
        with weight_casts.up_to_date(self._static_of(inputs)):
            return self.body(*inputs)

    @cached_property
    def device(self) -> torch.device:
        return next(iter(self._devices))

    @cached_property
    def obstacle(self) -> str | None:
        """Why no call can be recorded, or None."""
        reasons = [arenas.obstacle(each) for each in self._devices] or ["it has no tensors"]
        if len(self._devices) > 1 and not all(reasons):
            return f"it has tensors on {' and '.join(sorted(map(str, self._devices)))}"
        return reasons[0] or self._obstacle

    def key(self, inputs: Sequence[Any]) -> Key:
        """The trace's guards have checked the modes, and the static inputs' forms."""
        static = self._static_of(inputs)
        numbers = [each.item() if isinstance(each := inputs[i], Tensor) else each for i in self._numbers]
        try:
            form = fingerprints(*[inputs[i] for i in self.copied]), repr(numbers), current_backend(), graphs.switches()
            addresses = tuple(map(Tensor.data_ptr, static))
        except RuntimeError:
            raise Unrecordable("an input is not a dense tensor") from None
        return Key(tuple(map(id, static)), graphs.current_stream(self.device), form, addresses)

    def why_not_worthwhile(self, inputs: Sequence[Any]) -> str | None:
        """Counted, and never timed, so that every run decides alike."""
        calls, traffic, copied_in, copied_out = self._counts
        microseconds_a_byte = 2 * self._scale(inputs) / (BYTES_A_MICROSECOND * device.facts(self.device).processors)
        host = calls * HOST_MICROSECONDS
        if calls < LEAST_CALLS:
            return TOO_SHORT
        if traffic * microseconds_a_byte > HIDDEN * host:
            return GPU_BOUND
        is_slight = copied_in + copied_out < traffic / 50
        return None if is_slight or (copied_in + copied_out) * microseconds_a_byte < host / 2 else COPY_BOUND

    def traffic(self, inputs: Sequence[Any]) -> int:
        """About how many bytes its calls give."""
        return int(self._counts[1] * self._scale(inputs))

    def _scale(self, inputs: Sequence[Any]) -> float:
        """How much larger a call is than the traced one."""
        return sum(inputs[i].nbytes for i in self.copied) / self._counts[2] if self._counts[2] else 1.0

    @cached_property
    def _counts(self) -> tuple[int, int, int, int]:
        """For the traced call: its calls, and the bytes of their results, of the copied inputs and of the outputs."""
        graph, inputs = self.module.graph, self.module.graph.find_nodes(op="placeholder")
        calls = [node for node in graph.nodes if node.op.startswith("call") and not dynamo.is_size(node)]
        calls = [node for node in calls if not (nodes.calls(node, effects.VIEWS) or views.is_view(node))]
        groups = calls, [inputs[i] for i in self.copied], graph.output_node().all_input_nodes
        traffic, copied_in, copied_out = (sum(map(example_bytes, group)) for group in groups)
        # A backward makes about two calls for each.
        return len(calls) * (3 if self.learns else 1), traffic, copied_in, copied_out


def example_bytes(node: fx.Node) -> int:
    tensor = dynamo.example(node, or_first=True)
    return 0 if tensor is None else math.prod(dynamo.example_geometry(tensor)[0]) * tensor.element_size()


def _is_number(node: fx.Node) -> bool:
    """Dynamo passes a size as it is, and a float that has changed as a tensor on the CPU."""
    value = dynamo.example(node)
    if node.op != "placeholder" or value is None:
        return node.op == "placeholder" and dynamo.is_size(node)
    return value.is_cpu and value.dim() == 0 and all(nodes.calls(user, {"item"}) for user in node.users)


def _is_state(node: fx.Node) -> bool:
    tensor = dynamo.example(node)
    return tensor is not None and (dynamo.is_module_state(node) or isinstance(tensor, nn.Parameter))


def _written_unseen(graph: fx.Graph) -> set[object]:
    """Memory that may be written with no trace in its version: a norm's statistics, or through `.data`."""
    pairs = ((user, node) for node in graph.nodes for user in node.users)
    return {views.memory(node) for user, node in pairs if effects.may_write_unseen(user, node)} - {None}


def _obstacle(node: fx.Node) -> str | None:
    if node.op == "placeholder" and dynamo.example(node) is None and not dynamo.is_size(node):
        return "it takes an object that is neither a tensor nor a number"
    if nodes.calls(node, nodes.spellings("as_strided", "as_strided_scatter")):
        return "it addresses a tensor's storage, which a copy does not have"
    if node.op == "output" and node.graph in dynamo.weight_setters:
        # The layer keeps that weight, and with it the whole arena, after a forward that gets no backward.
        return HOOKED if any(map(dynamo.needs_grad, node.all_input_nodes)) else None
    return "it communicates with other ranks" if effects.communicates(node) else None
