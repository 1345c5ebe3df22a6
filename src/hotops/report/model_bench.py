"""`hotops bench MODEL`: a training step, checked and then timed beside PyTorch."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotops.report.page import Line, Notes, Page, Table
from hotops.rewrite.model import accelerate, graph_caches
from hotops.runtime.machine import describe
from hotops.tuner import timing

ROUNDS = 7
STEPS = 10
STEPS_TO_CAPTURE = 2
"""The first step is plain, and the second is recorded."""
_FIRST_STEP = "PyTorch's first step also pays for the convolution search, which the others reuse."


@dataclass(frozen=True)
class Measurement:
    step_ms: float
    images_per_second: float
    peak_gib: float | None
    first_step_seconds: float


@dataclass(frozen=True)
class ModelBench:
    machine: str
    model: str
    batch: int
    size: int
    precision: str
    errors: dict[str, dict[str, float]]
    """Relative errors against a wider dtype, by quantity and side."""
    correct: bool
    sides: dict[str, Measurement]

    def __str__(self) -> str:
        times, errors = self._tables()
        return "\n\n".join(map(str, [Notes("", self._setting), errors, self._verdict, times, _FIRST_STEP]))

    def to_html(self) -> str:
        eager = self.sides["PyTorch"].step_ms
        figures = {name: f"{side.step_ms:.1f} ms" for name, side in self.sides.items()}
        speeds = [eager / side.step_ms for name, side in self.sides.items() if name.startswith("hotops")]
        figures["as fast as PyTorch"] = f"{max(speeds):.2f}x"
        return Page("bench", self.model, [*self._setting, self._verdict], self._tables(), figures).to_html()

    @property
    def _setting(self) -> list[str]:
        images = f"batch {self.batch}, {self.size} x {self.size}"
        return [self.machine, f"{self.model}, training, {images}, channels-last, {self.precision}"]

    @property
    def _verdict(self) -> str:
        if self.correct:
            return "hotops is as close to a higher-precision run as PyTorch is."
        return "WRONG: hotops is further from a higher-precision run than PyTorch is."

    def _tables(self) -> tuple[Table, Table]:
        eager = self.sides["PyTorch"].step_ms
        timings = [
            Line(
                (
                    name,
                    f"{side.step_ms:.1f}",
                    f"{eager / side.step_ms:.2f}x",
                    f"{side.images_per_second:.0f}",
                    "-" if side.peak_gib is None else f"{side.peak_gib:.2f}",
                    f"{side.first_step_seconds:.1f}",
                ),
                [side.step_ms * (other == name) for other in self.sides],
            )
            for name, side in self.sides.items()
        ]
        errors = [
            Line((name, *(f"{error:.1e}" for error in each.values())), list(each.values()))
            for name, each in self.errors.items()
        ]
        header, checked = ("", "ms a step", "speed", "images/s", "peak GiB", "first step, s"), [*self.errors["outputs"]]
        return (
            Table("A training step", header, timings, series=list(self.sides), caption=_FIRST_STEP),
            Table("Accuracy", ("relative error", *checked), errors, series=checked, one_scale=False),
        )


def logits(output: Any) -> Tensor:
    """The first tensor in whatever a model returns."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping | tuple | list) and output:
        return logits(next(iter(output.values() if isinstance(output, Mapping) else output)))
    raise TypeError(f"the model returned a {type(output).__name__}, which holds no tensor to train on")


class Trainer:
    def __init__(self, model: nn.Module, images: Tensor, autocast: bool) -> None:
        self.model, self.images, self.autocast = model, images, autocast
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        self.labels: Tensor | None = None

    def differentiate(self) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.images.device.type, torch.bfloat16, enabled=self.autocast):
            output = logits(self.model(self.images))
            if self.labels is None:
                count, classes, *pixels = output.shape
                self.labels = torch.randint(classes, (count, *pixels), generator=torch.Generator().manual_seed(0)).to(
                    output.device
                )
            loss = F.cross_entropy(output, self.labels)
        loss.backward()
        return output.detach()

    def step(self) -> None:
        self.differentiate()
        self.optimizer.step()

    def results_from(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """One step's outputs, gradients and buffers, starting from `state`, which it then leaves again."""
        before = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(state)
        torch.manual_seed(0)
        results = {
            "outputs": [self.differentiate()],
            "gradients": [each.grad for each in self.model.parameters() if each.grad is not None],
            "buffers": list(self.model.buffers()),
        }
        flat = {
            name: torch.cat([t.flatten().double() for t in tensors]) for name, tensors in results.items() if tensors
        }
        self.model.load_state_dict(before)
        return flat

    def peak_gib(self) -> float | None:
        """As if it were alone on the GPU."""
        if not self.images.is_cuda:
            return None
        self.optimizer.zero_grad()
        for cache in graph_caches(self.model):  # their memory must count as its own
            cache.clear()
        momenta = [value for state in self.optimizer.state.values() for value in state.values()]
        own = sum(each.nbytes for each in (self.images, *self.model.state_dict().values(), *momenta))
        others = torch.cuda.memory_allocated() - own
        torch.cuda.reset_peak_memory_stats()
        for _ in range(STEPS_TO_CAPTURE):
            self.step()
        return float(torch.cuda.max_memory_allocated() - others) / 2**30


def bench_model(name: str, model: nn.Module, images: Tensor, with_compile: bool, with_graphs: bool) -> ModelBench:
    device, on_gpu = images.device, images.is_cuda
    model.train()
    sides: dict[str, Any] = {"PyTorch": copy.deepcopy(model), "hotops": accelerate(copy.deepcopy(model))}
    if with_graphs:
        sides["hotops, graphs"] = accelerate(copy.deepcopy(model), graphs=True)
    checked = list(sides)
    if with_compile:
        sides["torch.compile"] = torch.compile(copy.deepcopy(model))
    trainers = {side: Trainer(each, images, autocast=on_gpu) for side, each in sides.items()}

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        first = {side: timing.wall_time(each.step, device).seconds for side, each in trainers.items()}
        timers = {
            side: timing.wall_timer([each.step] * (STEPS if on_gpu else 1), device) for side, each in trainers.items()
        }
        timing.medians(timers, rounds=1)
        seconds = timing.medians(timers, ROUNDS)
        peaks = {side: each.peak_gib() for side, each in trainers.items()}
        errors = relative_errors(model, {side: trainers[side] for side in checked})

    return ModelBench(
        machine=describe(device),
        model=name,
        batch=len(images),
        size=images.shape[-1],
        precision="bf16 autocast" if on_gpu else "fp32",
        errors=errors,
        correct=all(error <= max(2 * each["PyTorch"], 1e-6) for each in errors.values() for error in each.values()),
        sides={
            side: Measurement(1e3 * seconds[side], len(images) / seconds[side], peaks[side], first[side])
            for side in trainers
        },
    )


def tame(model: nn.Module) -> nn.Module:
    """A deep network fresh from its initialiser is chaotic: rounding alone gives errors near 1, which would hide any
    fault. Biases that keep most ReLUs open tame it."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and module.bias is not None:
            nn.init.constant_(module.bias, 2.0)
    return model


def relative_errors(model: nn.Module, trainers: dict[str, Trainer]) -> dict[str, dict[str, float]]:
    """Compares each trainer with `model` in the next wider dtype. Uses `model` up."""
    state = copy.deepcopy(tame(model).state_dict())
    images = trainers["PyTorch"].images
    wider = torch.float32 if images.is_cuda else torch.float64
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # a search would not repay one step
        exact = Trainer(model.to(wider), images.to(wider), autocast=False).results_from(state)
    found = {side: trainer.results_from(state) for side, trainer in trainers.items()}
    return {
        name: {side: float((results[name] - value).norm() / value.norm()) for side, results in found.items()}
        for name, value in exact.items()
    }
