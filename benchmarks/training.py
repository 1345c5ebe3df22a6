"""Times the training step of each model: eager, accelerated with and without graphs, and compiled.

A process for each model compiles side by side with the others. They take turns on the GPU, and time only once all
have compiled. Inductor tunes its kernels on an idle GPU, as it would alone.

Usage: python benchmarks/training.py [--json FILE] [--no-compile] [MODEL:BATCH...]
"""

import argparse
import copy
import gc
import json
import multiprocessing
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import psutil
import torch
import torchvision
from torch import nn

import hotops
from hotops.report import timing
from hotops.report.model_bench import STEPS_TO_RECORD, Trainer, relative_errors
from hotops.report.table import table
from hotops.rewrite.model import shelves

SIZE, STEPS, IMAGES_A_ROUND, ROUNDS = 224, 4, 1024, 5
LONG_JOB, LONG_RUN = "resnet50:32", 2000
COMPILED_AT_ONCE, CHECKED_AT_ONCE = 4, 2
"""Models hold their activations while their kernels compile, and three times as much while they are checked."""
INDUCTOR: dict[str, dict[str, Any]] = {
    "torch.compile": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "compile, hotops": {"backend": "hotops"},
}
PEERS = {"hotops": "PyTorch", "hotops, graphs": "PyTorch", "compile, hotops": "torch.compile"}
"""Whose error each may have twice. Inductor draws random numbers of its own."""
UNCOMPILED = ["PyTorch", "hotops", "hotops, graphs"]
COMPILED = {
    "densenet121:256": ["torch.compile"],
    "convnext_tiny:256": ["torch.compile", "compile, hotops"],
    "resnet50:256": ["torch.compile", "compile, hotops"],
    "resnext50_32x4d:256": ["torch.compile"],
    "mobilenet_v2:256": ["torch.compile"],
    "regnet_y_3_2gf:256": ["torch.compile"],
    "resnet50:32": ["reduce-overhead"],
    "shufflenet_v2_x1_0:256": [],
}
"""The slowest to compile come first."""


def prepared(side: str, model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    if side in INDUCTOR:
        model.compile(**INDUCTOR[side])
    elif side != "PyTorch":
        hotops.accelerate(model, graphs="graphs" in side)
    return model


def profiled(trainer: Trainer) -> list[Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.step()
        torch.cuda.synchronize()
    return [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def busy_ms(events: list[Any]) -> float:
    """The time in which any kernel or copy runs. Some overlap."""
    total = reached = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total / 1e3


def by_kernel(events: list[Any]) -> dict[str, float]:
    """The milliseconds of the twenty that take longest."""
    times: dict[str, float] = {}
    for event in events:
        times[event.name[:80]] = times.get(event.name[:80], 0) + event.time_range.elapsed_us() / 1e3
    return {name: round(times[name], 3) for name in sorted(times, key=times.__getitem__, reverse=True)[:20]}


def growth_mib(trainer: Trainer) -> dict[str, float]:
    def held() -> dict[str, int]:
        torch.cuda.synchronize()
        on_gpu = {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
        return on_gpu | {"host": psutil.Process().memory_info().rss}

    trainer.step()
    before = held()
    for _ in range(LONG_RUN):
        trainer.step()
    return {name: (after - before[name]) / 2**20 for name, after in held().items()}


def release(trainer: Trainer) -> None:
    """Leaves the GPU's memory to the other processes."""
    for shelf in shelves(trainer.model):
        shelf.clear()
    trainer.optimizer.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()


def warm_up(trainer: Trainer) -> None:
    for _ in range(STEPS_TO_RECORD):
        trainer.step()
    release(trainer)


@contextmanager
def once_compiled(turn: Any) -> Iterator[None]:
    """Takes the turn only when Inductor's code is ready to run."""
    with ExitStack() as stack:
        take_turn = cache(lambda: stack.enter_context(turn))
        torch._dynamo.callback.on_compile_end(lambda _: take_turn())
        stack.callback(torch._dynamo.callback.callback_handler.clear)
        yield


class Job:
    """One model's sides. Make it in a process of its own."""

    def __init__(self, job: str, with_compile: bool) -> None:
        self.job, (self.name, batch) = job, job.split(":")
        torch.backends.cudnn.benchmark = torch._functorch.config.force_non_lazy_backward_lowering = True
        torch.manual_seed(0)
        device, layout = timing.default_device(), torch.channels_last
        self.model = torchvision.models.get_model(self.name).to(device, memory_format=layout)
        self.images = torch.randn(int(batch), 3, SIZE, SIZE, device=device).contiguous(memory_format=layout)
        # Inductor starts first, as it takes longest. With our backend it comes last, and finds the kernels built.
        compiled = COMPILED.get(job, ["torch.compile"]) * with_compile
        sides = [*compiled[:1], *UNCOMPILED, *compiled[1:]]
        self.trainers = {side: Trainer(prepared(side, self.model), self.images, autocast=True) for side in sides}

    def compile(self, turn: Any, room: Any) -> None:
        start = time.perf_counter()
        for side, trainer in self.trainers.items():
            # The first step of all is cuDNN's search, which the others then share.
            with once_compiled(turn) if side in INDUCTOR else turn if side == "PyTorch" else room:
                warm_up(trainer)
            print(f"{self.job}: {side} is ready after {time.perf_counter() - start:.0f} s", file=sys.stderr)

    def time(self) -> dict[str, Any]:
        steps, device = max(STEPS, IMAGES_A_ROUND // len(self.images)), self.images.device
        timers = {side: timing.wall_timer([each.step] * steps, device) for side, each in self.trainers.items()}
        for each in [*self.trainers.values()] * STEPS_TO_RECORD:
            each.step()
        step_ms = {side: 1e3 * seconds for side, seconds in timing.medians(timers, ROUNDS).items()}
        events = {side: profiled(each) for side, each in self.trainers.items()}
        self.release()
        return {
            "model": self.name,
            "batch": len(self.images),
            "step_ms": step_ms,
            "busy_ms": {side: busy_ms(each) for side, each in events.items()},
            "kernels_ms": {side: by_kernel(events[side]) for side in PEERS if side in events},
        }

    def check(self) -> dict[str, Any]:
        peaks = {side: self.trainers[side].peak_gib() for side in UNCOMPILED}
        growth = growth_mib(self.trainers["hotops, graphs"]) if self.job == LONG_JOB else None
        errors = relative_errors(self.model, self.trainers)
        self.release()
        pairs = [(each[side], each[peer]) for each in errors.values() for side, peer in PEERS.items() if side in each]
        correct = all(error <= 2 * peers for error, peers in pairs)
        return {"peak_gib": peaks, "growth_mib": growth, "errors": errors, "correct": correct}

    def release(self) -> None:
        for trainer in self.trainers.values():
            release(trainer)


def measure(name: str, with_compile: bool, turn: Any, to_compile: Any, to_check: Any, all_done: Any) -> dict[str, Any]:
    try:
        job = Job(name, with_compile)
        job.compile(turn, to_compile)
        all_done.wait()
        with turn:
            times = job.time()
        all_done.wait()
    except BaseException:
        all_done.abort()
        raise
    with to_check:
        return times | job.check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="MODEL:BATCH")
    parser.add_argument("--json", help="a file for the raw results")
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    jobs, context = options.jobs or list(COMPILED), multiprocessing.get_context("fork")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        rooms = manager.Semaphore(COMPILED_AT_ONCE), manager.Semaphore(CHECKED_AT_ONCE)
        shared = not options.no_compile, manager.Lock(), *rooms, manager.Barrier(len(jobs))
        pending = {job: pool.submit(measure, job, *shared) for job in jobs}
    failures = [f"{job}: {each.exception()!r}" for job, each in pending.items() if each.exception()]
    rows = [each.result() for each in pending.values() if not each.exception()]

    machine = timing.describe(timing.default_device())
    cells = [
        (
            f"{row['model']}:{row['batch']}" + " WRONG" * (not row["correct"]),
            side,
            f"{ms:.2f}",
            f"{row['busy_ms'][side]:.2f}",
            f"{row['step_ms']['PyTorch'] / ms:.2f}x",
        )
        for row in rows
        for side, ms in sorted(row["step_ms"].items(), key=lambda each: -each[1])
    ]
    print(machine, table(("model", "side", "ms a step", "GPU busy", "speed"), cells, left=2), *failures, sep="\n")
    if options.json:
        with open(options.json, "w") as file:
            json.dump({"machine": machine, "rows": rows}, file, indent=1)
    sys.exit(bool(failures) or not all(row["correct"] for row in rows))


if __name__ == "__main__":
    main()
