"""Watches a model's rewritten graphs run, for `explain`."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import fx, nn

from hotops.ops.core.contract import APART, Fusion, Op
from hotops.report.costs import Problem, problem_of
from hotops.rewrite import layout
from hotops.rewrite.backend import rewrite
from hotops.rewrite.model.aside import CONVOLUTIONS
from hotops.rewrite.patterns.chains import ABSORBED
from hotops.rewrite.replay.cache import has_replay_kernels, why_not_recorded
from hotops.rewrite.replay.segment import Segment
from hotops.rewrite.subclasses import dispatching_once
from hotops.runtime import dynamo
from hotops.runtime.modes import capturing
from hotops.tuner.arguments import tensors
from hotops.tuner.host_cost import is_replayed, replayed
from hotops.tuner.results import RACED, SHIPPED_FOR_GPU, TUNED
from hotops.tuner.signature import dtype_name
from hotops.tuner.task import is_kernel

_POOLS = "Max", "Avg", "LP", "AdaptiveMax", "AdaptiveAvg"
_LAYERS_WITH_KERNELS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.LayerNorm,
    nn.GroupNorm,
    *(getattr(nn, f"InstanceNorm{rank}d") for rank in (1, 2, 3)),
    *(getattr(nn, f"{kind}Pool{rank}d") for kind in _POOLS for rank in (1, 2, 3)),
)
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish

_FULL_SEARCHES = {
    TUNED: "it was the fastest when the problem was tuned",
    SHIPPED_FOR_GPU: "it won in the results shipped for this GPU",
}
_SOURCES = _FULL_SEARCHES | {RACED: "it won a brief race when the problem was first met"}
_SOURCE = re.compile(f"(?:^|(?<=: ))({'|'.join(_SOURCES)})(?=;|$)")
"""A reason that only names where a result comes from, for the whole call or for one of its passes."""


@dataclass(frozen=True)
class Call:
    layer: str
    operator: str
    input: str
    runs: str
    reason: str
    problem: Problem | str
    """A string says why the call cannot be timed."""
    source: str = ""
    """The text of the kernels that were generated for it."""

    @property
    def why(self) -> str:
        return _spelled_out(self.reason)

    @property
    def is_tuned(self) -> bool:
        return all(part.rpartition(": ")[2] in _FULL_SEARCHES for part in self.reason.split("; "))


class Graph(NamedTuple):
    """One run of one of Dynamo's graphs."""

    obstacle: str | None
    """Why it cannot be replayed. A model with `graphs=False` gets no trial."""
    turns: bool


class OtherLayers(NamedTuple):
    """Layers that ran, and that hotops leaves to PyTorch."""

    kind: str
    reason: str
    layers: list[str]


class Observer:
    """A backend whose graphs note each operator's choice as they run."""

    def __init__(self, model: nn.Module, graphs: bool | None) -> None:
        self.calls: list[Call] = []
        self.graphs: list[Graph] = []
        self.posed: list[Problem] = []
        """The problems of the graphs' own calls, in eager use. A fusion is one, even if its steps run apart."""
        self._setting = graphs
        self._absorbed: set[str] = set()
        self._plain: set[str] = set()
        self._unfused: dict[str, set[str]] = defaultdict(set)
        self._modules = dict(model.named_modules())
        self._names = {str(id(module)): name for name, module in self._modules.items()}

    def backend(self, module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        segment, turns = Segment(rewrite(module)), False
        for each in module.modules():
            if isinstance(each, fx.GraphModule):
                turns |= any(node.target is layout.turned for node in each.graph.nodes)
                self._instrument(each.graph)
                each.recompile()
        return dispatching_once(partial(self._run, segment, turns), example_inputs)

    def _run(self, segment: Segment, turns: bool, *inputs: Any) -> Any:
        """Runs the graph with the choices that the model would make once it is warm."""
        if self._setting is False:
            outputs, obstacle = segment.run(*inputs), segment.obstacle
        else:
            with replayed() if has_replay_kernels(segment, inputs, self._setting is True) else nullcontext():
                outputs = segment.run(*inputs)
            seen = len(self.calls)
            obstacle = why_not_recorded(segment, inputs, self._setting is True)
            del self.calls[seen:]
        self.graphs.append(Graph(obstacle, turns))
        return outputs

    def _instrument(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            self._absorbed.update(self._layer(absorbed) for absorbed in node.meta.get(ABSORBED, ()))
            if isinstance(node.target, Op):
                node.target = self._observed(node.target, self._layer(node))
            elif node.op.startswith("call"):
                self._plain.add(self._layer(node))

    def _layer(self, node: fx.Node) -> str:
        return next((self._names[each] for each in reversed(dynamo.module_ids(node)) if each in self._names), "")

    def _observed(self, operator: Op[Any], layer: str, is_step: bool = False) -> Callable[..., Any]:
        def observed(*args: Any) -> Any:
            choice, name = operator.choose(args), operator.describe(*args)
            runs, reason = choice.name, choice.reason
            if choice.replay and is_replayed():
                runs, reason = choice.replay, "it is faster where the host's time does not count"
            problem = problem_of(operator, args, runs, choice.run, captured=runs != choice.name)
            if isinstance(problem, Problem) and not (is_step or capturing()):
                self.posed.append(problem)
            if runs == APART and isinstance(operator, Fusion):
                self._unfused[f"{name}: {_spelled_out(reason)}"].add(layer)
                return operator.apart(*args, through=lambda part: self._observed(part, layer, is_step=True))
            source = operator.source(*args) if is_kernel(runs) else ""
            self.calls.append(Call(layer or "(model)", name, _described(args[0]), runs, reason, problem, source))
            return choice.run(*args)

        return observed

    def other_layers(self) -> list[OtherLayers]:
        kinds = defaultdict(list)
        for name, module in self._without_calls().items():
            if name in self._plain and not (_has_kernel(module) or any(True for _ in module.children())):
                kinds[type(module).__name__, _why_left(module)].append(name)
        return [OtherLayers(*kind, layers) for kind, layers in kinds.items()]

    def notes(self) -> list[str]:
        notes = [
            f"In {len(layers)} of the layers, the steps run apart for {why}." for why, layers in self._unfused.items()
        ]
        if missed := [name for name, module in self._without_calls().items() if _has_kernel(module)]:
            notes.append(
                "In no captured graph, because they were not called or Dynamo could not trace them: "
                f"{', '.join(missed)}."
            )
        if any(graph.turns for graph in self.graphs):
            notes.append("The model is contiguous, and runs channels-last inside its graph.")
        return notes

    def _without_calls(self) -> dict[str, nn.Module]:
        seen = {call.layer for call in self.calls} | self._absorbed
        return {name: module for name, module in self._modules.items() if name and name not in seen}


def _spelled_out(reason: str) -> str:
    return _SOURCE.sub(lambda source: _SOURCES[source[0]], reason)


def _has_kernel(module: nn.Module) -> bool:
    return isinstance(module, _LAYERS_WITH_KERNELS) or (isinstance(module, _CONVOLUTIONS) and module.groups > 1)


def _why_left(module: nn.Module) -> str:
    if isinstance(module, CONVOLUTIONS) and module.groups == 1:
        return "this dense convolution is left to the vendor's library"
    if isinstance(module, _ACTIVATIONS):
        return "an activation that is small, or has no neighbour to fuse with, would gain nothing"
    return "hotops has no kernel for this call"


def _described(input: Any) -> str:
    first, *others = tensors(input).values()
    return f"{'x'.join(map(str, first.shape))} {dtype_name(first.dtype)}" + f" and {len(others)} more" * bool(others)
