"""Times the tables of `hotops bench --ops --compile`, in a fraction of the time.

Processes compile and check the rows side by side. Then each row has the machine to itself, for three rounds. A table
is written to FOLDER/TABLE.json as soon as it is whole.

Usage: python benchmarks/operators.py [OPTIONS] FOLDER [TABLE...]
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hotops.ops.core.suites import Case, Suite, suites
from hotops.report.floor import copy_rate, flop_rate
from hotops.report.operator_bench import OperatorBench, Row, Workload, conditions
from hotops.runtime.compiling import WORKERS_SETTING
from hotops.runtime.machine import cores, default_device, describe
from hotops.tuner.checking import CannotCheck
from hotops.tuner.log import one_line

ATTEMPTS = 3
"""At a row, as the processes share the GPU's memory."""

Place = tuple[str, int]
"""A table, and the number of a row."""

passed: set[Place] = set()
aside = ThreadPoolExecutor(1)
"""cuDNN keeps its choices for each thread. Those made beside other processes stay on this one, which times nothing."""


@cache
def tables() -> dict[str, list[tuple[Suite, Case]]]:
    found: dict[str, list[tuple[Suite, Case]]] = {}
    for suite in suites():
        for case in suite.workloads:
            found.setdefault(suite.table or suite.operator.name, []).append((suite, case))
    return found


@cache
def workload(place: Place) -> Workload:
    torch._dynamo.config.recompile_limit = 256  # rows share their reference's code
    return Workload(*tables()[place[0]][place[1]], default_device(), with_compile=True)


def prepare(place: Place) -> None:
    def attempt() -> None:
        with conditions(default_device(), cudnn_searches=False), torch.autograd.set_multithreading_enabled(False):
            workload(place).compile()
            if not workload(place).fault():
                passed.add(place)

    for pause in range(ATTEMPTS):
        if place not in passed:
            time.sleep(pause)
            with suppress(torch.OutOfMemoryError, CannotCheck):
                aside.submit(attempt).result()
            torch.cuda.empty_cache()


def rates() -> tuple[float, float]:
    device = default_device()
    return copy_rate(device) / 1e12, flop_rate(device, torch.bfloat16) / 1e12


def measure(place: Place) -> Row:
    """A row that has not passed is checked again, now that it has all the memory."""
    try:
        with conditions(default_device()):
            return workload(place).row(None if place in passed else workload(place).fault(), quick=True)
    finally:
        torch.cuda.empty_cache()


class Worker:
    """A process. If a row kills it, another takes over its rows, and compiles them again."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.submit = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")).submit

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return self.submit(function, *args).result()
        except (BrokenExecutor, torch.AcceleratorError):
            self._start()
            return self.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=list(tables()), help="in the order of timing")
    parser.add_argument("--workers", type=int, default=min(cores(), 16))
    parser.add_argument("--start-on", type=Path, help="begin timing when this file exists")
    options, start, failed = parser.parse_intermixed_args(), time.perf_counter(), []
    if unknown := set(options.tables) - tables().keys():
        parser.error(f"there is no table {', '.join(sorted(unknown))}; choose from {', '.join(tables())}")
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {WORKERS_SETTING: "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the cores are taken

    workers = [Worker() for _ in range(options.workers)]
    places = [(table, row) for table in options.tables for row in range(len(tables()[table]))]
    owners = dict(zip(places, itertools.cycle(workers)))
    wait([worker.submit(prepare, place) for place, worker in owners.items()])  # an error comes again in `measure`
    print(f"{len(places)} rows are ready after {time.perf_counter() - start:.0f} s", flush=True)
    while options.start_on and not options.start_on.exists():
        time.sleep(0.1)

    for table, its_places in itertools.groupby(places, lambda place: place[0]):
        try:
            rows = [owners[place].call(measure, place) for place in its_places]
            bench = OperatorBench(describe(default_device()), *owners[table, 0].call(rates), rows)
        except Exception as error:
            failed.append(f"{table} ({one_line(error)})")
            continue
        (options.folder / f"{table}.json").write_text(json.dumps(asdict(bench), indent=1))
        failed += [f"{row.workload} ({row.fault})" for row in rows if row.fault]
        print(f"{table} is timed after {time.perf_counter() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
