"""`explain`: what runs each layer of a model, and why."""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from hotops.report.table import table
from hotops.rewrite.backend import rewrite
from hotops.rewrite.capture import Capture
from hotops.rewrite.model import capture_obstacle, require_module, restore
from hotops.runtime import dynamo
from hotops.tuner.operator import PYTORCH, Operator

_LAYERS_WITH_KERNELS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.MaxPool2d)


@dataclass(frozen=True)
class _Call:
    layer: str
    operator: str
    input: str
    runs: str
    reason: str


class Report:
    """What `explain` found. Print it, or take `to_json()`."""

    def __init__(self, model: str, calls: list[_Call], notes: list[str]) -> None:
        self._model = model
        self._calls = calls
        self._notes = notes

    def __str__(self) -> str:
        ours = sum(call.runs != PYTORCH for call in self._calls)
        lines = [f"{self._model}: hotops' kernels run {ours} of {len(self._calls)} operator calls."]
        if self._calls:
            rows = [tuple(asdict(call).values()) for call in self._calls]
            lines += ["", table(("layer", "operator", "input", "runs", "why"), rows, left=5)]
        return "\n".join([*lines, "", *self._notes] if self._notes else lines)

    __repr__ = __str__

    def to_json(self) -> str:
        calls = [asdict(call) for call in self._calls]
        return json.dumps({"model": self._model, "calls": calls, "notes": self._notes}, indent=2)


def explain(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> Report:
    """Runs a copy of `model` once, as `accelerate` would, and reports on each call that hotops handles.

    Call it under the autocast and grad mode that you train or infer in. The model, the inputs and the
    random state stay as they are.
    """
    require_module(model)
    name = type(model).__name__
    if reason := capture_obstacle(model):
        return Report(name, [], [f"It runs unaccelerated: {reason}."])

    model, inputs, keyword_inputs = _scratch_copy(model, inputs, keyword_inputs)
    observer = _Observer(restore(model))
    capture = Capture(type(model).forward, observer.backend)
    model.forward = partial(capture, model)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        model(*inputs, **keyword_inputs)
    capture.attempts.forget()

    if capture.failure:
        return Report(name, [], [f"It runs unaccelerated: its graph could not be captured ({capture.failure})."])
    return Report(name, observer.calls, observer.notes())


def _scratch_copy(model: nn.Module, *inputs: Any) -> tuple[Any, ...]:
    """A deep copy. Tensors with a history, which `deepcopy` refuses, are cut off from it."""

    class Detaching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is Tensor.__deepcopy__ and not args[0].is_leaf:
                return args[0].detach().requires_grad_().clone()
            return func(*args, **(kwargs or {}))

    with Detaching():
        return copy.deepcopy((model, *inputs))


class _Observer:
    """A backend whose graphs note each operator's choice as they run."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[_Call] = []
        self._modules = dict(model.named_modules())
        self._names = {str(id(module)): name for name, module in self._modules.items()}

    def backend(self, module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        return rewrite(module, self._instrument).forward

    def _instrument(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if isinstance(node.target, Operator):
                known = [self._names[each] for each in dynamo.module_ids(node) if each in self._names]
                node.target = self._observed(node.target, known[-1] if known else "")

    def _observed(self, operator: Operator[Any], layer: str) -> Callable[..., Any]:
        def observed(*args: Any) -> Any:
            choice = operator.choose(args)
            input = f"{'x'.join(map(str, args[0].shape))} {str(args[0].dtype).removeprefix('torch.')}"
            self.calls.append(_Call(layer or "(model)", operator.describe(*args), input, choice.name, choice.reason))
            return choice.run(*args)

        return observed

    def notes(self) -> list[str]:
        notes = []
        seen = {call.layer for call in self.calls}
        missed = [
            name
            for name, module in self._modules.items()
            if name and name not in seen and isinstance(module, _LAYERS_WITH_KERNELS)
        ]
        if missed:
            notes.append(
                "In no captured graph, because they were not called or Dynamo could not trace them "
                f"(as with momentum=None): {', '.join(missed)}."
            )
        if any("not channels-last" in call.reason for call in self.calls):
            notes.append("The kernels need channels-last: call model.to(memory_format=torch.channels_last).")
        return notes
