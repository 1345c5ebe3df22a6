"""`explain`: what runs each layer of a model, and why."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from functools import partial
from typing import Any

from torch import fx, nn

from hotops.report.rehearsal import rehearse
from hotops.report.report import Report
from hotops.report.table import table
from hotops.rewrite import layout
from hotops.rewrite.backend import rewrite
from hotops.rewrite.model import capture_obstacle, require_module, shelves
from hotops.rewrite.patterns.chains import ABSORBED
from hotops.rewrite.replay.segment import Segment
from hotops.rewrite.replay.shelf import Shelf, why_not_recorded
from hotops.rewrite.subclasses import dispatching_once
from hotops.runtime import dynamo
from hotops.runtime.modes import capturing
from hotops.tuner.arguments import tensors
from hotops.tuner.fusion import APART, Fusion
from hotops.tuner.operator import Operator
from hotops.tuner.signature import dtype_name
from hotops.tuner.task import is_kernel

_POOLS = "Max", "Avg", "LP", "AdaptiveMax", "AdaptiveAvg"
_LAYERS_WITH_KERNELS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    *(getattr(nn, f"{kind}Pool{rank}d") for kind in _POOLS for rank in (1, 2, 3)),
)


@dataclass(frozen=True)
class _Call:
    layer: str
    operator: str
    input: str
    runs: str
    reason: str


def explain(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> Report:
    """Runs a copy of `model` once, as `accelerate` would, and reports on each call that hotops handles.

    Call it under the autocast and grad mode that you train or infer in. The model, the inputs and the
    random state stay as they are. For a model with `graphs=True`, it also tells what cannot be replayed, and why.
    """
    require_module(model)
    name = type(model).__name__
    if reason := capture_obstacle(model):
        return _report(name, [], [f"It runs unaccelerated: {reason}."])

    with rehearse(model, inputs, keyword_inputs) as rehearsal:
        observer = _Observer(rehearsal.model, records=bool(shelves(model)))
        failure = rehearsal.run_captured(observer.backend)
    if failure:
        return _report(name, [], [f"It runs unaccelerated: its graph could not be captured ({failure})."])
    return _report(name, observer.calls, observer.notes() + _replay_notes(observer.obstacles, shelves(model)))


def _report(model: str, calls: list[_Call], notes: list[str]) -> Report:
    ours = sum(is_kernel(call.runs) for call in calls)
    return Report(
        f"{model}: hotops' kernels run {ours} of {len(calls)} operator calls.",
        table(("layer", "operator", "input", "runs", "why"), map(astuple, calls), left=5) if calls else "",
        {"model": model, "calls": list(map(asdict, calls)), "notes": notes},
    )


def _replay_notes(obstacles: list[str | None], in_use: list[Shelf]) -> list[str]:
    if not in_use:
        return []
    count = len(obstacles)
    notes = [f"Graphs that replay: {obstacles.count(None)} of {count}."]
    if count > 1:
        notes.append("Dynamo cuts the model where it cannot trace. The Python between its graphs runs as written.")
    notes += [f"Graph {i} runs plainly: {reason}." for i, reason in enumerate(obstacles, 1) if reason]
    if calls := sum(shelf.calls for shelf in in_use):
        notes.append(f"So far, {sum(shelf.replays for shelf in in_use)} of {calls} calls to a graph were replays.")
    refusals = dict.fromkeys(reason for shelf in in_use for reason in shelf.reasons())
    return notes + [f"A graph has run plainly: {reason}." for reason in refusals if reason not in obstacles]


def _has_kernel(module: nn.Module) -> bool:
    is_grouped = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups > 1
    return is_grouped or isinstance(module, _LAYERS_WITH_KERNELS)


def _described(input: Any) -> str:
    first, *others = tensors(input).values()
    return f"{'x'.join(map(str, first.shape))} {dtype_name(first.dtype)}" + f" and {len(others)} more" * bool(others)


class _Observer:
    """A backend whose graphs note each operator's choice as they run."""

    def __init__(self, model: nn.Module, records: bool) -> None:
        self.calls: list[_Call] = []
        self.obstacles: list[str | None] = []
        """With `records`, why each graph that ran cannot be replayed, or None."""
        self._records = records
        self._turns = False
        self._absorbed: set[str] = set()
        self._unfused: dict[str, set[str]] = defaultdict(set)
        self._modules = dict(model.named_modules())
        self._names = {str(id(module)): name for name, module in self._modules.items()}

    def backend(self, module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        segment = Segment(rewrite(module))
        for each in module.modules():
            if isinstance(each, fx.GraphModule):
                self._instrument(each.graph)
                each.recompile()
        run = partial(self._run_and_record, segment) if self._records else segment.run
        return dispatching_once(run, example_inputs)

    def _run_and_record(self, segment: Segment, *inputs: Any) -> Any:
        """Keeps the calls of the run that the model would repeat."""
        start = len(self.calls)
        outputs = segment.run(*inputs)
        middle = len(self.calls)
        self.obstacles.append(why_not_recorded(segment, inputs))
        del self.calls[slice(middle, None) if self.obstacles[-1] else slice(start, middle)]
        return outputs

    def _instrument(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            self._turns |= node.target is layout.turned
            self._absorbed.update(self._layer(absorbed) for absorbed in node.meta.get(ABSORBED, ()))
            if isinstance(node.target, Operator):
                node.target = self._observed(node.target, self._layer(node))

    def _layer(self, node: fx.Node) -> str:
        return next((self._names[each] for each in reversed(dynamo.module_ids(node)) if each in self._names), "")

    def _observed(self, operator: Operator[Any], layer: str) -> Callable[..., Any]:
        def observed(*args: Any) -> Any:
            choice = operator.choose(args)
            runs, reason = choice.name, choice.reason
            if choice.replay and capturing():
                runs, reason = choice.replay, "it is faster where the host's time does not count"
            if runs == APART and isinstance(operator, Fusion):
                self._unfused[f"{operator.describe(*args)}: {reason}"].add(layer)
                return operator.apart(*args, through=lambda part: self._observed(part, layer))
            self.calls.append(_Call(layer or "(model)", operator.describe(*args), _described(args[0]), runs, reason))
            return choice.run(*args)

        return observed

    def notes(self) -> list[str]:
        notes = [
            f"In {len(layers)} of the layers, the steps run apart for {why}." for why, layers in self._unfused.items()
        ]
        seen = {call.layer for call in self.calls} | self._absorbed
        missed = [name for name, module in self._modules.items() if name and name not in seen and _has_kernel(module)]
        if missed:
            notes.append(
                "In no captured graph, because they were not called or Dynamo could not trace them: "
                f"{', '.join(missed)}."
            )
        if self._turns:
            notes.append("The model is contiguous, and runs channels-last inside its graph.")
        return notes
