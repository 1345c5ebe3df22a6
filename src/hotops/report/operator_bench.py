"""`hotops bench --ops`: each workload, checked and then timed beside PyTorch and the memory floor."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hotops.ops.suites import Case, Maker, Suite
from hotops.report import timing
from hotops.report.table import table
from hotops.runtime.layouts import ceil_div
from hotops.tuner.arguments import Arguments, Candidate, differentiable, map_tensors
from hotops.tuner.reference import Reference

ROTATED_BYTES = 256 << 20
"""Inputs are rotated through at least this much memory, several times any L2."""
CALLS = 8
ROUNDS = 7


@dataclass(frozen=True)
class Times:
    """Microseconds, forward + backward unless named."""

    device: float
    backward: float
    wall: float


@dataclass(frozen=True)
class Row:
    operator: str
    workload: str
    runs: str
    correct: bool
    floor: float
    backward_floor: float
    times: dict[str, Times]


@dataclass(frozen=True)
class OperatorBench:
    machine: str
    copy_terabytes_per_second: float
    rows: list[Row]

    @property
    def correct(self) -> bool:
        return all(row.correct for row in self.rows)

    def __str__(self) -> str:
        lines = [self.machine, f"Microseconds (share of the floor at {self.copy_terabytes_per_second:.2f} TB/s)."]
        for title, clock, floor in (
            ("forward + backward", "device", "floor"),
            ("backward alone", "backward", "backward_floor"),
            ("forward + backward, wall", "wall", "floor"),
        ):
            lines += ["", table((title, "floor", *self.rows[0].times), self._cells(clock, floor))]
        wrong = [row.workload for row in self.rows if not row.correct]
        verdict = f"WRONG: {'; '.join(wrong)}." if wrong else "Outputs and gradients match float64."
        return "\n".join([*lines, "", verdict])

    def _cells(self, clock: str, floor_name: str) -> Iterator[list[str]]:
        for operator in dict.fromkeys(row.operator for row in self.rows):
            shares = []
            for row in (row for row in self.rows if row.operator == operator):
                floor, times = getattr(row, floor_name), [getattr(each, clock) for each in row.times.values()]
                shares.append([floor / time for time in times])
                yield [row.workload, f"{floor:.0f}", *(f"{time:.0f} ({floor / time:4.0%})" for time in times)]
            if len(shares) > 1:
                means = map(statistics.geometric_mean, zip(*shares, strict=True))
                yield [f"{operator}, geometric mean", "", *(f"({mean:4.0%})" for mean in means)]


def bench_operators(suites: Sequence[Suite], device: torch.device, with_compile: bool) -> OperatorBench:
    # Graphs cannot be captured on the default stream, and backward runs on its forward's.
    with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext():
        rate = timing.copy_rate(device)
        rows = [_row(suite, case, device, rate, with_compile) for suite in suites for case in suite.workloads]
    return OperatorBench(timing.describe(device), rate / 1e12, rows)


def _row(suite: Suite, case: Case, device: torch.device, rate: float, with_compile: bool) -> Row:
    operator, on_gpu = suite.operator, device.type == "cuda"
    sides: dict[str, Candidate] = {"PyTorch": operator.stock, "hotops": operator}
    if with_compile:
        torch.compiler.reset()
        sides["torch.compile"] = torch.compile(operator.stock, dynamic=False)

    def operands(seed: int) -> tuple[Arguments, list[Tensor]]:
        make = Maker(device, case.dtypes[0], seed, max_batch=None if on_gpu else 1)
        args = case.build(make)
        outputs = differentiable(operator.stock(*map_tensors(torch.clone, args)))
        return args, [make.images(*output.shape) for output in outputs.values()]

    args, grads = operands(0)
    correct = not Reference(operator.stock, operator.stock).fault(operator, args, grads)
    copies = min(CALLS, ceil_div(ROTATED_BYTES, args[0].nbytes)) if on_gpu else 1
    rotation = [(args, grads), *map(operands, range(1, copies))]
    times = _times(sides, rotation, device)
    forward, backward = (1e6 * size / rate for size in suite.traffic(args, grads[0]))
    workload = f"{case.name} {tuple(args[0].shape)}"
    return Row(operator.name, workload, operator.choose(args).name, correct, forward + backward, backward, times)


def _times(
    sides: dict[str, Candidate], rotation: list[tuple[Arguments, list[Tensor]]], device: torch.device
) -> dict[str, Times]:
    def forward(run: Candidate, args: Arguments) -> tuple[list[Tensor], list[Tensor]]:
        return list(differentiable(run(*args)).values()), list(differentiable(args).values())

    def both(run: Candidate, args: Arguments, grads: list[Tensor]) -> None:
        torch.autograd.grad(*forward(run, args), grads)

    repeats = ceil_div(CALLS, len(rotation)) if device.type == "cuda" else 1
    timers = {}
    for side, run in sides.items():
        steps = [partial(both, run, *each) for each in rotation] * repeats
        # On copies: a compiled backward keeps the running statistics, which the other timers go on moving.
        kept = [(*forward(run, map_tensors(torch.clone, args)), grads) for args, grads in rotation]
        backwards = [partial(torch.autograd.grad, *each, retain_graph=True) for each in kept]
        timers[f"{side} backward"] = timing.device_timer(backwards * repeats, device)
        timers[f"{side} device"] = timing.device_timer(steps, device)
        timers[f"{side} wall"] = timing.wall_timer(steps * 2, device)
    found = timing.medians(timers, ROUNDS)
    return {
        side: Times(*(1e6 * found[f"{side} {clock}"] for clock in ("device", "backward", "wall"))) for side in sides
    }
