"""Runs a graph under capture, with its history cut between stages."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from hotops.rewrite import effects, nodes
from hotops.rewrite.replay import draws
from hotops.rewrite.replay.segment import require
from hotops.runtime import dynamo, graphs, memory, modes

_CONSTANTS = {torch.tensor, torch.as_tensor, "new_tensor"}
_OUTSIDE = -1
"""The stage of an input."""


@dataclass
class Saved:
    """A tensor that autograd keeps. `owner` holds its memory, until the captured backward is done with it."""

    tensor: Tensor
    owner: Tensor | None = None


@dataclass
class Stage:
    """Its part of the autograd graph. A *value* is the number of an input, or of a tensor that leaves a stage."""

    exports: dict[int, GradientEdge] = field(default_factory=dict)
    uses: list[tuple[int, GradientEdge]] = field(default_factory=list)
    """Each use of a value from outside, in the order in which a plain backward would add their gradients."""
    saved: list[Saved] = field(default_factory=list)
    """What it saves in the arena."""
    saved_static: set[object] = field(default_factory=set)
    """The storages of the static inputs that it saves."""


class Saver:
    """Saved-tensor hooks. With them autograd checks no versions, so parameters may go on changing between steps.

    Autograd's nodes keep this object, so in the end it must hold none of them.
    """

    def __init__(self, device: torch.device, static: set[object]) -> None:
        self.stage = Stage()
        self._device, self._static, self._read = device, static, list[Saved]()
        self._packed: list[tuple[Stage, weakref.ref[Saved]]] = []

    def pack(self, tensor: Tensor) -> Saved:
        saved = Saved(tensor.detach())
        if tensor.device == self._device and modes.is_plain(tensor):
            if tensor.untyped_storage() not in self._static:
                saved = Saved(memory.borrowed(tensor), saved.tensor)
            self._packed.append((self.stage, weakref.ref(saved)))
        return saved

    def end_forward(self) -> None:
        """Tells the stages what they save. A branch that autograd has dropped, as of `x.abs() > 1`, saves nothing."""
        for stage, saved in ((stage, reference()) for stage, reference in self._packed):
            if saved and saved.owner is not None:
                stage.saved.append(saved)
            elif saved:
                stage.saved_static.add(saved.tensor.untyped_storage())
        self.stage, self._packed = Stage(), []

    def unpack(self, saved: Saved) -> Tensor:
        if saved.owner is None:
            return saved.tensor
        self._read.append(saved)
        return saved.owner

    def free_what_was_read(self) -> None:
        while self._read:
            self._read.pop().owner = None


class Forward(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, stage_of: dict[fx.Node, int], capture: graphs.Capture, note: Callable[[], None]
    ) -> None:
        """`note` is called after each node, while its arguments are alive."""
        super().__init__(module)
        self.extra_traceback = False
        self.stages = [Stage() for _ in range(max(stage_of.values(), default=0) + 1)]
        self.forms: dict[int, tuple[torch.Size, torch.dtype]] = {}
        """Of the values that are no inputs."""
        self.constants: list[Tensor] = []
        self._stage_of, self._stage, self._capture, self._note = stage_of, 0, capture, note
        self._values, self._made_in = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._detectors: list[Callable[[], bool]] = []

    def start(self, inputs: list[Any], static: Sequence[int], device: torch.device) -> list[Any]:
        """Empties `inputs`, so that their memory is reused."""
        self.saver = Saver(device, {inputs[i].untyped_storage() for i in static})
        self._values.update((each, i) for i, each in enumerate(inputs) if isinstance(each, Tensor))
        self._made_in.update((each, _OUTSIDE) for each in self._values)
        self._inputs, env = len(inputs), dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        inputs.clear()
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.saver.pack, self.saver.unpack):
                results = list(self.run(initial_env=env))
        finally:
            env.clear()
            self.saver.end_forward()
        require(not any(was_written() for was_written in self._detectors), "it overwrites what several outputs share")
        return results

    def value_of(self, tensor: Tensor) -> int:
        if tensor not in self._values:
            value = self._values[tensor] = self._inputs + len(self.forms)
            self.forms[value] = tensor.shape, tensor.dtype
            if tensor.requires_grad:
                require(tensor.grad_fn, "it makes a leaf that takes a gradient")
                self.stages[self._made_in.get(tensor, self._stage)].exports[value] = get_gradient_edge(tensor)
        return int(self._values[tensor])

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call") or dynamo.is_size(node):
            return super().run_node(node)
        self._stage, originals, uses = self._stage_of[node], {}, []
        self.saver.stage = self.stages[self._stage]

        def argument(source: fx.Node) -> Any:
            tensor = self.env[source]
            if not _learns(tensor) or self._made_in.get(tensor, self._stage) == self._stage:
                return tensor
            twin = _without_history(tensor)
            uses.append((self.value_of(tensor), get_gradient_edge(twin)))
            if not _is_given_up(source, node):
                originals[id(twin)] = tensor
                self._detectors += [memory.write_detector(tensor)] if tensor.grad_fn else []
            return twin

        args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
        result = self._call(node, args, kwargs)
        self._note()
        self.saver.stage.uses[:0] = uses
        # An argument that was written may have gained a history too.
        for each in filter(_learns, (*(result if isinstance(result, tuple | list) else [result]), *args[:1])):
            self._made_in.setdefault(each, self._stage)
        return originals.get(id(result), result)  # `to` and `contiguous` may do nothing

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        call = partial(getattr(self, node.op), node.target, args, kwargs)
        data = node.all_input_nodes[node.op == "call_method" :]
        if nodes.calls(node, _CONSTANTS) and all(map(dynamo.is_size, data)):
            with self._capture.outside():  # it waits for a copy from the host
                self.constants.append(call())
            return self.constants[-1].clone()
        if draws.may_draw(node.target):
            with draws.on_each_replay(self._capture):
                return call()
        return call()


def _learns(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_given_up(value: fx.Node, user: fx.Node) -> bool:
    """Whether `user` overwrites it, and nothing else has ever seen it."""
    is_overwritten = effects.is_in_place(user) and user.all_input_nodes[0] is value
    return is_overwritten and len(value.users) == 1 and effects.is_fresh(value)


def _without_history(tensor: Tensor) -> Tensor:
    """A parameter stays one, so that operators know the call again. A leaf of any other kind would keep its memory."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach())
    with torch.enable_grad():
        return _Start.apply(torch.empty(0, device="cpu", requires_grad=True), [tensor])


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0].detach()
