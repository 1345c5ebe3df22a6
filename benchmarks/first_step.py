"""Seconds for the first three training steps, each side in a fresh process. They include `import hotops`.

"cold" and "compile" begin with empty caches, and "warm" has what "cold" left. A machine's first process also reads the
vendor's libraries from disk, so PyTorch runs the first model twice, and its second time counts.

All processes build their models at once. Then they are timed one by one.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

MODELS = "resnet50", "yolo11s", "efficientnet"
SIDES = "pytorch", "cold", "warm", "compile"
STEPS = 3


def first_steps(name: str, side: str, turn: Callable[[], object]) -> dict[str, Any]:
    """The clock starts when `turn` returns."""
    import torch
    from field import models
    from torch.utils._pytree import tree_leaves

    workload, device = models.named(name), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = workload.build().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9)
    images = torch.randn(workload.shape, device=device).contiguous(memory_format=torch.channels_last)
    images.sum().item()
    turn()

    start = time.perf_counter()
    if side == "compile":
        model.compile()
    elif side != "pytorch":
        import hotops

        hotops.accelerate(model)
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16):
            outputs = tree_leaves(model(images))
        loss = sum(each.float().square().mean() for each in outputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    last_loss, seconds = loss.item(), time.perf_counter() - start
    machine = f"{torch.cuda.get_device_name() if images.is_cuda else 'CPU'}, torch {torch.__version__}"
    return {"seconds": seconds, "loss": last_loss, "machine": machine}


def work(name: str, side: str, caches: str, parent: Connection) -> None:
    def turn() -> None:
        parent.send(None)
        parent.recv()

    cache = Path(caches, name, "compile" if side == "compile" else "hotops")
    os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    parent.send(first_steps(name, side, turn))


class Run(NamedTuple):
    name: str
    side: str
    child: Connection

    @classmethod
    def started(cls, name: str, side: str, caches: str) -> "Run":
        context = multiprocessing.get_context("spawn")
        child, parent = context.Pipe()
        context.Process(target=work, args=(name, side, caches, parent)).start()
        parent.close()
        return cls(name, side, child)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names from field/models.py")
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--overlap", action="store_true", help="time torch.compile beside the rest, which slows both")
    parser.add_argument("--json", type=Path, help="gains each figure as it comes, so that parts can run apart")
    options, lock, failed = parser.parse_args(), Lock(), []
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {"seconds": {}}
    results["overlapped"] = options.overlap
    wanted = {*options.sides, *["cold"] * ("warm" in options.sides)}
    plan = [(name, side) for name in options.models for side in SIDES if side in wanted]
    plan[:0] = [each for each in plan[:1] if each[1] == "pytorch"]

    def measure(lane: list[Run]) -> None:
        for name, side, child in lane:
            try:
                child.send(None)
                found = child.recv()
            except (EOFError, OSError):
                failed.append(f"{name}, {side}")
                continue
            with lock:
                results["machine"] = found["machine"]
                results["seconds"].setdefault(name, {})[side] = found["seconds"]
                print(f"{name}, {side}: {found['seconds']:.1f} s, to a loss of {found['loss']:.4g}", flush=True)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))
            wait([child])  # until it has gone

    with tempfile.TemporaryDirectory() as caches:
        runs = [Run.started(name, side, caches) for name, side in plan]
        for run in runs:
            with suppress(EOFError):
                run.child.recv()
        apart = [run for run in runs if options.overlap and run.side == "compile"]
        lanes = [[run for run in runs if run not in apart], *([run] for run in apart)]
        with ThreadPoolExecutor(len(lanes)) as threads:
            list(threads.map(measure, lanes))
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
