"""How well, how steadily and how fast the tuner chooses, beside TunableOp's rule on the same candidates and calls.

The problems are every other one of ResNet-50's, by cost, at a large and a small batch. The truth is a long measurement
with other clocks: graph replays for the device, and plain eager loops for the host.
"""

import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
import torchvision

import hotops
from hotops.report import timing
from hotops.runtime import compiling
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.search import Race
from hotops.tuner.stopwatch import Stopwatch
from hotops.tuner.survey import surveying
from hotops.tuner.task import Task
from hotops.tuner.trial import Trial, compile_jobs

RUNS = 20
CLOSE = 1.02
USES = ("eager", "replay")
LOAD = """
import torch
a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
(a @ a).sum().item()
print(flush=True)
while True:
    for _ in range(50):
        (a @ a).relu_()
    torch.cuda.synchronize()
"""


def problems(batch: int) -> list[Task]:
    model = hotops.accelerate(torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last))
    images = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    with surveying(Deadline()) as survey, torch.autocast("cuda", torch.bfloat16):
        model(images)
    tasks = [sighting.task for sighting in survey.costliest_first()]
    return sorted(tasks, key=lambda task: (-task.signature.nbytes, task.key))


def truth(trial: Trial) -> dict[str, dict[str, float]]:
    """Each candidate's cost in seconds, for each use."""
    names, watch, device = trial.task.order, trial.stopwatch(), trial.task.device
    once = {name: timing.wall_timer([watch.step(name)], device) for name in names}
    rough = timing.medians(once, rounds=3)
    near = [name for name in names if rough[name] < 4 * min(rough.values())]
    calls = max(8, min(64, round(5e-3 / min(rough.values()))))
    replays = {name: timing.device_timer([watch.step(name) for _ in range(calls)], device) for name in near}
    on_device = rough | timing.medians(replays, rounds=15)

    on_host = dict.fromkeys(names, 0.0) | host_times(watch, near)
    return {"eager": {name: on_device[name] + on_host[name] for name in names}, "replay": on_device}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def host_times(watch: Stopwatch, names: list[str]) -> dict[str, float]:
    """A second of shuffled laps. The host's speed drifts, so each call is taken against its own lap's mean."""
    laps, end = [], time.perf_counter() + 1
    while time.perf_counter() < end:
        steps = [[(name, watch.step(name)) for name in random.sample(names, len(names))] for _ in range(9)]
        laps += [{name: seconds(step) for name, step in lap} for lap in steps][1:]
        torch.cuda.synchronize()
    means = [statistics.fmean(lap.values()) for lap in laps]
    return {
        name: statistics.median(means)
        + statistics.median(lap[name] - mean for lap, mean in zip(laps, means, strict=True))
        for name in names
    }


def hotops_rule(trial: Trial, watch: Stopwatch) -> dict[str, str | None]:
    race = Race(trial.task.order, watch.measure, trial.limits)
    return dict(zip(USES, trial.winners(race, watch, Deadline()), strict=True))


def tunableop_rule(trial: Trial, watch: Stopwatch) -> dict[str, str | None]:
    def mean(name: str, calls: int) -> float:
        for start, end in EVENTS[:calls]:
            step = watch.step(name)
            start.record(stream)
            step()
            end.record(stream)
        end.synchronize()
        return statistics.fmean(start.elapsed_time(end) for start, end in EVENTS[:calls])

    stream, best, winner = torch.cuda.current_stream(), math.inf, None
    for name in trial.task.order:
        if mean(name, 3) > 1.5 * best or (rough := mean(name, 10)) > 1.15 * best:
            continue
        if (found := mean(name, max(1, min(100, int(30 / rough))))) < best:
            best, winner = found, name
    return dict.fromkeys(USES, winner)


EVENTS = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(100)]
RULES = {"hotops": hotops_rule, "TunableOp": tunableop_rule}


def tunings(trial: Trial) -> dict[str, dict]:
    found: dict[str, dict] = {rule: {"seconds": 0.0, "eager": [], "replay": []} for rule in RULES}
    for _, (rule, choose) in itertools.product(range(RUNS), RULES.items()):
        watch = trial.stopwatch()
        torch.cuda.synchronize()
        start = time.perf_counter()
        winners = choose(trial, watch)
        found[rule]["seconds"] += time.perf_counter() - start
        for use in USES:
            found[rule][use].append(winners[use])
    return found


def summary(rows: list[dict], condition: str, rule: str) -> dict[str, float]:
    found = {"measuring_ms": 1e3 * statistics.fmean(row[condition][rule]["seconds"] for row in rows) / RUNS}
    for use in USES:
        runs = [(row["truth"][use], row[condition][rule][use]) for row in rows]
        close = [costs[name] <= CLOSE * min(costs.values()) for costs, names in runs for name in names]
        found[f"{use}_within_2_percent"] = statistics.fmean(close)
        found[f"{use}_changes"] = sum(a != b for _, names in runs for a, b in itertools.pairwise(names))
    return found


@contextmanager
def another_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def compiled(tasks: list[Task]) -> list[Task]:
    jobs: compiling.Jobs = {}
    for task in tasks:
        compile_jobs(task, task.order, jobs)
    compiling.compile_all(jobs, timeout=None)
    return tasks


def main() -> None:
    tasks = compiled(problems(256)[::2] + problems(32)[1::2])
    # Graphs cannot be captured on the default stream.
    with torch.cuda.stream(torch.cuda.Stream()), torch.autograd.set_multithreading_enabled(False):
        rows = [{"problem": str(task), "truth": truth(Trial(task, Limits()))} for task in tasks]
        conditions = {"quiet": nullcontext(), "loaded": another_process()}
        for condition, context in conditions.items():
            with context:
                for row, task in zip(rows, tasks, strict=True):
                    row[condition] = tunings(Trial(task, Limits(may_capture=True)))
    totals = {condition: {rule: summary(rows, condition, rule) for rule in RULES} for condition in conditions}
    for row, condition, rule, use in itertools.product(rows, conditions, RULES, USES):
        row[condition][rule][use] = " ".join(row[condition][rule][use])
    print(json.dumps({"machine": timing.describe(tasks[0].device), "totals": totals, "problems": rows}, indent=2))


if __name__ == "__main__":
    main()
