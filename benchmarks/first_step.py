"""Seconds for the first three training steps, each side in a fresh process. They include `import hotops`.

"cold" and "compile" begin with empty caches, and "warm" has what "cold" left. A machine's first process also reads the
vendor's libraries from disk, so by default PyTorch runs twice, and its second time counts.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODELS = "resnet50", "yolo11s", "efficientnet"
SIDES = "pytorch", "cold", "warm", "compile"
STEPS = 3


def first_steps(name: str, side: str, cache: Path) -> tuple[float, str]:
    """With the machine's name."""
    os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    import torch
    from field import models
    from torch.utils._pytree import tree_leaves

    workload = models.named(name)
    model = workload.build().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9)
    images = torch.randn(workload.shape, device="cuda").contiguous(memory_format=torch.channels_last)
    torch.cuda.synchronize()

    start = time.perf_counter()
    if side == "compile":
        model.compile()
    elif side != "pytorch":
        import hotops

        hotops.accelerate(model)
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            outputs = tree_leaves(model(images))
        sum(each.float().square().mean() for each in outputs).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - start, f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def measure(name: str, side: str, caches: Path) -> tuple[float, str]:
    cache = caches / name / ("compile" if side == "compile" else "hotops")
    if side in ("cold", "compile"):
        shutil.rmtree(cache, ignore_errors=True)
    elif side == "warm" and not cache.exists():
        measure(name, "cold", caches)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_steps, name, side, cache).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names from field/models.py")
    parser.add_argument("--sides", nargs="+", default=("pytorch", *SIDES), choices=SIDES)
    parser.add_argument("--json", type=Path, help="gains each figure as it comes, so that parts can run apart")
    options = parser.parse_args()
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {"seconds": {}}
    with tempfile.TemporaryDirectory() as caches:
        for name in options.models:
            for side in options.sides:
                seconds, results["machine"] = measure(name, side, Path(caches))
                results["seconds"].setdefault(name, {})[side] = seconds
                print(f"{name}, {side}: {seconds:.1f} s", flush=True)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
