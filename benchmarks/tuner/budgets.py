"""How closely `hotops.tune` keeps to its budget on ResNet-50, each time in a fresh process with cold caches."""

import json
import os
import subprocess
import sys
import tempfile
import time

BUDGETS = (1, 5, 10, 15, 60)


def tune(budget: float) -> dict[str, float]:
    import torch
    import torchvision

    import hotops

    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    images = torch.randn(256, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        report = hotops.tune(model, images, budget=budget)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    statuses = [problem["status"] for problem in json.loads(report.to_json())["problems"]]
    return {"budget": budget, "seconds": seconds, "found": len(statuses), "tuned": statuses.count("tuned")}


def main() -> None:
    runs = []
    for budget in BUDGETS:
        with tempfile.TemporaryDirectory() as folder:
            cold = {"TRITON_CACHE_DIR": folder, "HOTOPS_RESULTS": f"{folder}/results.jsonl", "TQDM_DISABLE": "1"}
            runs.append(
                json.loads(subprocess.check_output([sys.executable, __file__, str(budget)], env=os.environ | cold))
            )
    print(json.dumps(runs, indent=2))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(tune(float(sys.argv[1]))))
    else:
        main()
