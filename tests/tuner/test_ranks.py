"""Real processes under torchrun, on the CPU."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch

import hotops
from tests.support import python
from tests.tuner.support import EXPORTED, Calls, Counted, double, entries, slowly

X = torch.arange(64.0)


def torchrun(*args):
    run = python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *args, CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 0, run.stderr
    return run


def one_rank(folder):
    """Each rank has a file of its own and, left to itself, would choose a candidate of its own."""
    torch.distributed.init_process_group("gloo")
    rank, found = torch.distributed.get_rank(), {}
    os.environ["HOTOPS_RESULTS"] = f"{folder}/{rank}.jsonl"

    def toys(label, count=6):
        speeds = {f"rank{each}": double if each == rank else slowly(double, 0.02) for each in range(2)}
        made = [Counted(f"{label}{i}", **speeds) for i in range(count)]
        torch.distributed.barrier()
        return made

    def note(label, made):
        found[label] = {"raced": [toy.calls["rank0"] > 1 and toy.calls["rank1"] > 1 for toy in made]}
        found[label]["choices"] = [toy.op.choice(X) for toy in made]

    Counted("warm").op(X)
    hotops.tune(Calls(Counted("warm").op), X)

    made = toys("tune")
    hotops.tune(Calls(*(toy.op for toy in made)), X)
    note("tune", made)

    made = toys("tuning")
    with hotops.tuning():
        for toy in made:
            toy.op(X)
    note("tuning", made)

    made = toys("short", 20)
    time.sleep(0.1 * rank)
    hotops.tune(Calls(*(toy.op for toy in made)), X, budget=0.5)
    torch.distributed.barrier()
    note("short of time", made)

    made = toys("alone", 2)
    if rank == 0:
        hotops.tune(Calls(*(toy.op for toy in made)), X)
    note("alone", made)

    made = toys("after")
    hotops.tune(Calls(*(toy.op for toy in made)), X)
    note("after", made)

    # Each worker tunes for itself, and leaves its parent's connection alone.
    with hotops.tuning():
        made = toys("loader", 4)
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=lambda i: made[i[0]].op(X), timeout=200, multiprocessing_context="fork"
        )
        assert len(list(loader)) == 4
    torch.distributed.barrier()
    Path(f"{folder}/{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


def test_ranks_divide_the_problems_and_agree(tmp_path):
    torchrun("-m", "tests.tuner.test_ranks", str(tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for way in ("tune", "tuning", "after"):
        assert first[way]["choices"] == second[way]["choices"]
        assert [a + b for a, b in zip(first[way]["raced"], second[way]["raced"], strict=True)] == [1] * 6
        assert any(first[way]["raced"]), way
        assert any(second[way]["raced"]), way
    assert first["short of time"]["choices"] == second["short of time"]["choices"]
    assert first["alone"]["raced"] == [True, True]
    assert len(entries(tmp_path / "0.jsonl")) == len(entries(tmp_path / "1.jsonl")) + 2


def test_the_command_under_torchrun(results_path, monkeypatch):
    with pytest.MonkeyPatch.context() as recording:
        recording.setenv("HOTOPS_MODE", "record")
        for size in (10, 100, 1000):
            EXPORTED(torch.ones(size))
    run = torchrun("-m", "hotops", "tune", str(results_path), "--import", "tests.tuner.support", "--json")
    assert [each["choice"] for each in json.loads(run.stdout[run.stdout.index("{") :])["problems"]] == ["fast"] * 3
    assert [each["search"] for each in entries(results_path)] == ["none"] * 3 + ["full"] * 3


if __name__ == "__main__":
    one_rank(sys.argv[1])
