"""The results file: what survives when its writers are killed, and how fast it loads. Needs no GPU."""

import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch

import hotops
from hotops.runtime import machine
from hotops.tuner.results import SHIPPED
from hotops.tuner.results_file import ResultsFile

WRITERS = 8
KILLS = 100


def write_for_ever(name: str, receipts: Path) -> None:
    """Tunes one new operator after another, and leaves a receipt for each once the call has returned."""
    with hotops.tuning(budget=float("inf")):
        for i in itertools.count():
            hotops.TunableOp(f"{name}-{i}", {"neg": torch.neg, "mul": lambda x: x * -1})(torch.ones(4))
            (receipts / f"{name}-{i}").touch()


def kills(folder: Path) -> dict[str, int]:
    path, receipts = folder / "killed.jsonl", folder / "receipts"
    receipts.mkdir()
    # The shortest race, so that the writers spend their time on the file.
    os.environ |= {"HOTOPS_RESULTS": str(path), "PYTORCH_TUNABLEOP_MAX_TUNING_ITERATIONS": "1"}
    names, chance = map(str, itertools.count()), random.Random(0)

    def start() -> multiprocessing.Process:
        writer = multiprocessing.get_context("fork").Process(target=write_for_ever, args=(next(names), receipts))
        writer.start()
        return writer

    writers = [start() for _ in range(WRITERS)]
    for _ in range(KILLS):
        time.sleep(chance.uniform(0, 0.3))
        victim = writers.pop(chance.randrange(WRITERS))
        victim.kill()
        victim.join()
        ResultsFile(path).refresh()
        writers.append(start())
    for writer in writers:
        writer.kill()
        writer.join()

    file = ResultsFile(path)
    file.refresh()
    finished = {receipt.name for receipt in receipts.iterdir()}
    lost = finished - {entry.operator for entry in file.index}
    return {"kills": KILLS, "finished": len(finished), "lost": len(lost), "damaged_lines": len(file.index.faults)}


def loading(folder: Path) -> dict[str, dict[str, float]]:
    """The entries are the shipped ones, over and over under new names."""
    shipped = ResultsFile(next(SHIPPED.glob("*.jsonl")))
    shipped.refresh()
    lines = [replace(entry, problem=f"{entry.problem} @").line for entry in shipped.index]
    paths = {count: folder / f"{count}.jsonl" for count in (100_000, 1_000_000)}
    for count, path in paths.items():
        with path.open("w") as file:
            file.writelines(line.replace("@", str(i)) + "\n" for i, line in zip(range(count), itertools.cycle(lines)))

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh:
        rounds = [{count: fresh.apply(load, (path, count)) for count, path in paths.items()} for _ in range(5)]
    return {
        str(count): {"seconds": statistics.median(each[count] for each in rounds), "mib": path.stat().st_size / 2**20}
        for count, path in paths.items()
    }


def load(path: Path, count: int) -> float:
    file, start = ResultsFile(path), time.perf_counter()
    file.refresh()
    seconds = time.perf_counter() - start
    assert len(file.index.lines()) == count
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # a killed writer may leave half a line, which is counted
    with tempfile.TemporaryDirectory() as folder:
        found = {"kills": kills(Path(folder)), "loading": loading(Path(folder))}
    print(json.dumps({"machine": machine.device_name(torch.device("cpu")), **found}, indent=2))


if __name__ == "__main__":
    main()
