"""`hotops bench --ops`: each workload, checked and then timed beside PyTorch and the memory floor."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.contract import Op
from hotops.ops.core.suites import Case, Maker, Suite
from hotops.report.floor import copy_rate, floor, flop_rate
from hotops.report.page import Line, Page, Table
from hotops.runtime import graphs
from hotops.runtime.layouts import ceil_div
from hotops.runtime.machine import describe
from hotops.tuner import timing
from hotops.tuner.arguments import Arguments, Candidate, device_of, differentiable, map_tensors, tensors
from hotops.tuner.checking import Checker
from hotops.tuner.operator import PYTORCH, NoKernel
from hotops.tuner.settings import backend
from hotops.tuner.task import is_kernel

ROTATED_BYTES = 256 << 20
"""Inputs are rotated through this much memory, several times any L2, or through a copy for each of `CALLS`."""
CALLS = 8
ROUNDS, QUICK_ROUNDS = 7, 3
WALL_SECONDS = 0.005
"""An eager loop runs for at least this long, so that its one wait for the device does not count."""
MAX_WALL_ROUNDS = 31
"""The host is noisier than the device, so loops that are no longer than that get more rounds."""


@dataclass(frozen=True)
class Times:
    """Microseconds, forward + backward unless named."""

    device: float
    backward: float
    wall: float


@dataclass(frozen=True)
class Row:
    table: str
    operator: str
    workload: str
    runs: str
    correct: bool
    floor: float
    backward_floor: float
    times: dict[str, Times]
    fault: str | None


@dataclass(frozen=True)
class OperatorBench:
    machine: str
    copy_terabytes_per_second: float
    teraflops: float
    rows: list[Row]

    @property
    def correct(self) -> bool:
        return all(row.correct for row in self.rows)

    def __str__(self) -> str:
        return "\n\n".join(["\n".join(self._setting), *map(str, self._tables()), self._verdict])

    def to_html(self) -> str:
        figures = {"workloads correct": f"{sum(row.correct for row in self.rows)} of {len(self.rows)}"}
        for side in ("hotops", "PyTorch"):
            share = statistics.geometric_mean(row.floor / row.times[side].device for row in self.rows)
            figures[f"of the floor, {side}"] = f"{share:.0%}"
        return Page("bench --ops", "Operators", [*self._setting, self._verdict], [*self._tables()], figures).to_html()

    @property
    def _setting(self) -> list[str]:
        rates = f"{self.copy_terabytes_per_second:.2f} TB/s and {self.teraflops:.0f} TFLOP/s"
        return [self.machine, f"Microseconds (share of the floor at {rates})."]

    @property
    def _verdict(self) -> str:
        wrong = [f"{row.workload} {row.fault}" for row in self.rows if not row.correct]
        return f"WRONG: {'; '.join(wrong)}." if wrong else "Outputs and gradients match float64."

    def _tables(self) -> Iterator[Table]:
        for name in dict.fromkeys(row.table for row in self.rows):
            rows = [row for row in self.rows if row.table == name]
            sides = list(rows[0].times)
            for passes, clock, floor_name in _CLOCKS if rows[0].backward_floor else _FORWARD_CLOCKS:
                title, lines = f"{name}: {passes}", list(_lines(rows, clock, floor_name))
                yield Table(title, (title, "floor", *sides), lines, series=sides, one_scale=False)


_CLOCKS = (
    ("forward + backward", "device", "floor"),
    ("backward alone", "backward", "backward_floor"),
    ("forward + backward, wall", "wall", "floor"),
)
_FORWARD_CLOCKS = ("forward", "device", "floor"), ("forward, wall", "wall", "floor")


def _lines(rows: list[Row], clock: str, floor_name: str) -> Iterator[Line]:
    shares = []
    for row in rows:
        least, times = getattr(row, floor_name), [getattr(each, clock) for each in row.times.values()]
        shares.append([least / time for time in times])
        cells = row.workload, f"{least:.0f}", *(f"{time:.0f} {_share(least / time)}" for time in times)
        yield Line(cells, times, least)
    if len(shares) > 1:
        means = map(statistics.geometric_mean, zip(*shares, strict=True))
        yield Line(["geometric mean", "", *map(_share, means)])


def _share(share: float) -> str:
    return f"({share:.0%})".rjust(6)


def bench_operators(suites: Sequence[Suite], device: torch.device, with_compile: bool) -> OperatorBench:
    rows = []
    with conditions(device):
        rates = copy_rate(device), flop_rate(device, torch.bfloat16)
        for suite in suites:
            for case in suite.workloads:
                if with_compile:
                    torch.compiler.reset()
                workload = Workload(suite, case, device, with_compile)
                rows.append(workload.row(workload.fault()))
    return OperatorBench(describe(device), rates[0] / 1e12, rates[1] / 1e12, rows)


@contextmanager
def conditions(device: torch.device, cudnn_searches: bool = True) -> Iterator[None]:
    # Backward runs on its forward's stream, which must be the one that graphs are captured on.
    side_stream = torch.cuda.stream(graphs.capture_stream(device)) if device.type == "cuda" else nullcontext()
    with side_stream, torch.backends.cudnn.flags(enabled=True, benchmark=cudnn_searches):
        yield


class Workload:
    """One row's sides. It holds no tensor between its steps."""

    def __init__(self, suite: Suite, case: Case, device: torch.device, with_compile: bool) -> None:
        self._suite, self._case, self._device, self._operator = suite, case, device, suite.operator
        self._sides: dict[str, Candidate] = {"PyTorch": suite.operator.reference, "hotops": suite.operator}
        if with_compile and suite.compiles:
            self._sides["torch.compile"] = torch.compile(suite.operator.reference, dynamic=False)

    def compile(self) -> None:
        """Calls each side once."""
        for run in self._sides.values():
            _step(run, *self._operands(0))

    def fault(self) -> str | None:
        """What is wrong with the eager choice, or with that for a graph."""
        operator, (args, grads) = self._operator, self._operands(0)
        choice, checker = operator.choose(args), _checker(operator, args)
        fault = checker.fault(operator, args, grads)
        if choice.replay and is_kernel(choice.replay):
            with backend("triton"):
                fault = fault or checker.fault(operator, args, grads)
        return fault

    def row(self, fault: str | None, quick: bool = False) -> Row:
        """A `quick` one has fewer rounds, and no time for backward alone."""
        operator, (args, grads) = self._operator, self._operands(0)
        choice, size = operator.choose(args), sum(tensor.nbytes for tensor in tensors(args[0]).values())
        copies = min(CALLS, ceil_div(ROTATED_BYTES, size)) if self._device.type == "cuda" else 1
        times = _times(self._sides, [(args, grads), *map(self._operands, range(1, copies))], self._device, quick)
        output = grads[0] if grads else operator.reference(*args)
        forward, backward = floor(self._suite, args, output, has_backward=bool(grads))
        title = f"{self._case.name} {tuple(args[0].shape)}" if isinstance(args[0], Tensor) else self._case.name
        runs = choice.name + f"; in a graph, {choice.replay}" * bool(choice.replay)
        table = self._suite.table or operator.name
        return Row(table, operator.name, title, runs, not fault, forward + backward, backward, times, fault)

    def _operands(self, seed: int) -> tuple[Arguments, list[Tensor]]:
        make = Maker(self._device, self._case.dtypes[0], seed, max_batch=None if self._device.type == "cuda" else 1)
        args = self._case.build(make)
        outputs = self._operator.reference(*map_tensors(torch.clone, args))
        return args, list(map(make.like, differentiable(outputs).values()))


def _checker(operator: Op[Any], args: Arguments) -> Checker:
    try:
        problem = operator.problem(*args)
    except NoKernel:
        return Checker(operator.reference, operator.reference, axis=None)
    return operator.checker(problem, operator.candidates(problem)[PYTORCH], device_of(args))


def _device_timer(calls: Sequence[timing.Call], device: torch.device) -> timing.Timer:
    (eager := timing.wall_timer(calls, device))()  # a first call may compile or search
    if device.type != "cuda":
        return eager
    torch.cuda.empty_cache()
    return timing.graph_timer(calls, graphs.Pool(device))


def _forward(run: Candidate, args: Arguments) -> tuple[list[Tensor], list[Tensor]]:
    return list(differentiable(run(*args)).values()), list(differentiable(args).values())


def _step(run: Candidate, args: Arguments, grads: list[Tensor]) -> object:
    return torch.autograd.grad(*_forward(run, args), grads) if grads else run(*args)


def _times(
    sides: dict[str, Candidate], rotation: list[tuple[Arguments, list[Tensor]]], device: torch.device, quick: bool
) -> dict[str, Times]:
    repeats = ceil_div(CALLS, len(rotation)) if device.type == "cuda" else 1
    timers, loops, longest = {}, {}, WALL_SECONDS
    for side, run in sides.items():
        steps = [partial(_step, run, *operands) for operands in rotation] * repeats
        if rotation[0][1] and not quick:
            # On copies: a compiled backward keeps the running statistics, which the other timers go on moving.
            kept = [(*_forward(run, map_tensors(torch.clone, args)), grads) for args, grads in rotation]
            backwards = [partial(torch.autograd.grad, *each, retain_graph=True) for each in kept]
            timers[f"{side} backward"] = _device_timer(backwards * repeats, device)
        timers[f"{side} device"] = _device_timer(steps, device)
        seconds = len(steps) * timing.wall_timer(steps, device)()
        loops[f"{side} wall"], longest = steps * math.ceil(WALL_SECONDS / seconds), max(longest, seconds)
    found = timing.medians(timers, QUICK_ROUNDS if quick else ROUNDS)
    rounds = QUICK_ROUNDS if quick else max(ROUNDS, round(MAX_WALL_ROUNDS * WALL_SECONDS / longest))
    found |= timing.medians({name: timing.wall_timer(loop, device) for name, loop in loops.items()}, rounds)
    return {
        side: Times(*(1e6 * found.get(f"{side} {clock}", 0) for clock in ("device", "backward", "wall")))
        for side in sides
    }
