"""Times whole networks: eager, the default call, its variants, and torch.compile.

A process for each compiles beside the others. Then each has the machine to itself, and times its sides in turn.
Training is under bf16 autocast with SGD, inference has bf16 weights, and cudnn.benchmark is off.

Usage: python benchmarks/field/run.py [OPTIONS] [NAME[=SIDE,...][@SOURCE]...]

NAME is from models.py. SOURCE is the `src` folder of another checkout of hotops, to time in this one's place.
"""

import argparse
import copy
import faulthandler
import gc
import itertools
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import models
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

ROUNDS, ROUND_SECONDS, WARM_UPS = 3, 0.12, 4
NAME_LENGTH = 200
POINTWISE = re.compile("elementwise_kernel|CatArrayBatchedCopy|Memcpy")
"""PyTorch's pointwise and copy kernels."""
OUT_OF_MEMORY = re.compile("out of memory|_STATUS_ALLOC_FAILED")
"""From PyTorch's allocator, the driver or a library."""
LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
OPTIONS: dict[str, dict[str, bool]] = {"hotops": {}, "graphs": {"graphs": True}, "no-graphs": {"graphs": False}}
SIDES = "eager", "compile", *OPTIONS
"""Each may be followed by "-contiguous"."""


class Side:
    def __init__(self, name: str, workload: models.Workload, model: nn.Module) -> None:
        import hotops

        torch.manual_seed(0)
        kind, dtype = name.removesuffix("-contiguous"), torch.float32 if workload.trains else torch.bfloat16
        layout = LAYOUTS.get(len(workload.shape)) if kind == name else None
        self.model, x = copy.deepcopy(model).to("cuda", dtype), torch.randn(workload.shape, device="cuda", dtype=dtype)
        if layout:
            self.model, x = self.model.to(memory_format=layout), x.contiguous(memory_format=layout)
        self.model.train(workload.trains)
        self.batches = workload.batches(x)
        self._next = itertools.cycle(self.batches).__next__
        self._optimizer = torch.optim.SGD(self.model.parameters(), 1e-6, 0.9) if workload.trains else None
        self._options = OPTIONS.get(kind)
        if kind == "compile":
            self.model.compile()
        elif kind != "eager":
            hotops.accelerate(self.model, **OPTIONS[kind])

    def step(self) -> list[Tensor]:
        with torch.autocast("cuda", torch.bfloat16) if self._optimizer else torch.no_grad():
            outputs = [each for each in tree_leaves(self.model(*self._next())) if isinstance(each, Tensor)]
        if self._optimizer:
            torch.stack([each.float().square().mean() for each in outputs if each.requires_grad]).sum().backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return outputs

    def milliseconds(self, steps: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / steps

    def steps_in_a_round(self) -> int:
        if len(self.batches) > 1:
            return len(self.batches)
        rough = min(self.milliseconds(2) for _ in range(2))  # one early call also builds the fast guard
        return max(3, round(1e3 * ROUND_SECONDS / rough))

    def peak_gib(self) -> float:
        """Beyond what is held between steps."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.milliseconds(len(self.batches))
        return (torch.cuda.max_memory_allocated() - before) / 2**30

    def profile(self) -> tuple[float, Counter[str], Counter[str]]:
        """Milliseconds in which the GPU is busy, those of each kernel, and its launches."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.milliseconds(1)
        events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
        busy, reached, kernels = 0.0, 0.0, Counter[str]()
        for start, end, name in sorted((each.time_range.start, each.time_range.end, each.name) for each in events):
            busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
            kernels[name[:NAME_LENGTH]] += (end - start) / 1e3
        return busy / 1e3, kernels, Counter(each.name[:NAME_LENGTH] for each in events)

    def forget_recordings(self) -> None:
        """While it compiled, it has seen other processes take the memory."""
        import hotops

        if self._options is not None:
            hotops.accelerate(hotops.accelerate(self.model, graphs=False), **self._options)

    def replays(self) -> dict[str, Any]:
        from hotops.rewrite import model

        caches = getattr(model, "graph_caches", lambda _: [])(self.model)
        counts = sum(each.replays for each in caches), sum(each.calls for each in caches)
        return (
            {"replays": counts, "reasons": sorted({why for each in caches for why in each.reasons()})} if caches else {}
        )


def patiently(work: Callable[[], Any]) -> Any:
    """The processes that compile share the GPU's memory."""
    while True:
        try:
            return work()
        except RuntimeError as error:
            if not OUT_OF_MEMORY.search(str(error)):
                raise
        finally:
            gc.collect()
            torch.cuda.empty_cache()
        time.sleep(3)


def warmed(job: str, default_sides: str) -> tuple[dict[str, Side], dict[str, dict[str, Any]]]:
    job, _, source = job.partition("@")
    name, _, names = job.partition("=")
    sys.path[:0] = [source] if source else []
    workload, sides, rows = models.named(name), {}, {}
    torch.manual_seed(0)
    model, expected = workload.build(), None
    for each in (names or default_sides).split(","):
        side = sides[each] = patiently(lambda each=each: Side(each, workload, model))
        start = time.perf_counter()
        first = patiently(lambda side=side: side.step()[0].detach().float().cpu())
        expected = first if expected is None else expected
        difference = ((first - expected).norm() / expected.norm().clamp_min(1e-30)).item()
        rows[each] = {"first_step_s": time.perf_counter() - start, "difference": difference}
        patiently(lambda side=side: side.milliseconds(len(side.batches)))
    return sides, rows


def measure(sides: dict[str, Side], rows: dict[str, dict[str, Any]], kernels: int) -> None:
    steps = {}
    for side in sides.values():
        side.forget_recordings()
        side.milliseconds(WARM_UPS)
    for name, side in sides.items():
        side.milliseconds(3)  # a later side's recording has emptied the cache
        steps[name] = side.steps_in_a_round()
    rounds = [{name: side.milliseconds(steps[name]) for name, side in sides.items()} for _ in range(ROUNDS)]
    for name, side in sides.items():
        rows[name] |= {"ms": statistics.median(each[name] for each in rounds), "gib": side.peak_gib(), **side.replays()}
        rows[name]["steps"] = steps[name]
    for name, side in sides.items():
        if name.startswith("compile") or (kernels and name == "hotops"):
            rows[name]["busy_ms"], times, counts = side.profile()
            rows[name]["kernels"] = {kernel: (ms, counts[kernel]) for kernel, ms in times.most_common(kernels)}
            rows[name]["pointwise"] = sum(times[each] for each in times if POINTWISE.search(each)) / times.total()


def work(job: str, options: argparse.Namespace, parent: Connection) -> None:
    """Says when it is warm, waits for its turn, and sends its rows."""
    faulthandler.enable()
    warnings.simplefilter("ignore", UserWarning)
    sides, rows = warmed(job, options.sides)
    parent.send(None)
    parent.recv()
    measure(sides, rows, options.profile)
    parent.send(rows)
    os._exit(0)  # tearing down would disturb the next one's timing


def line(side: str, row: dict[str, Any]) -> str:
    busy = f" (busy {row['busy_ms']:.2f})" if "busy_ms" in row else ""
    return f"{side} {row['ms']:.2f}{busy} {row['gib']:.2f} GiB"


def is_warm(process: Any, child: Connection, deadline: float) -> bool:
    with suppress(EOFError):
        if child.poll(max(0, deadline - time.monotonic())):
            return child.recv() is None
    process.kill()
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(models.WORKLOADS))
    parser.add_argument("--sides", default="eager,hotops,compile", help=f"of {', '.join(SIDES)}")
    parser.add_argument("--profile", type=int, default=0, help="how many of the slowest kernels to keep")
    parser.add_argument("--patience", type=float, default=1800, help="seconds that compiling may take")
    parser.add_argument("--json", type=Path)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    workers = {}
    for job in options.jobs:
        child, parent = context.Pipe()
        workers[job] = context.Process(target=work, args=(job, options, parent)), child
        workers[job][0].start()
        parent.close()
    deadline, results = time.monotonic() + options.patience, {}
    for job in [job for job, worker in workers.items() if is_warm(*worker, deadline)]:
        process, child = workers[job]
        child.send(None)
        with suppress(EOFError):
            results[job] = child.recv()
            print(f"{job}: {' | '.join(itertools.starmap(line, results[job].items()))}", flush=True)
        process.join()
        if options.json:
            options.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "models": results}, indent=1))
    if failed := [job for job in workers if job not in results]:
        sys.exit(f"failed, or not ready in time: {', '.join(failed)}")


if __name__ == "__main__":
    main()
