"""Times whole programs in their frameworks, with and without the line. Weights are random, and nothing is downloaded.

| Job | Times |
|---|---|
| `ultralytics`, `ultralytics-stock` | An epoch of `YOLO("yolo11s.yaml").train()`: 24 batches of 16 x 640², bf16 |
| `diffusers` | Stable Diffusion 1.5 from prompt embeddings: 512², 20 guided steps, bf16 |
| `monai` | `sliding_window_inference` of nnU-Net over 256 x 256 x 192, in windows of 128³, under autocast |
| `export` | YOLO11s' FLOP count and ONNX export |

A process for each warms up beside the others. Then each has the machine to itself.

Usage: python benchmarks/frameworks.py [OPTIONS] [JOB...]
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from field import models
from torch import nn

import hotops
from hotops.rewrite.model import graph_caches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_SMALL = DEVICE == "cpu"
"""Without a GPU, the jobs only show that they run."""
ROUNDS = 3

Rows = dict[str, dict[str, Any]]
Turn = Callable[[], None]
"""Returns when the machine is free."""


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def replays(*networks: nn.Module) -> dict[str, Any]:
    caches = [cache for each in networks for cache in graph_caches(each)]
    counts = sum(each.replays for each in caches), sum(each.calls for each in caches)
    return {"replays": counts, "reasons": sorted({why for each in caches for why in each.reasons()})}


def compare(stock: Callable[[], torch.Tensor], ours: Callable[[], torch.Tensor], turn: Turn) -> dict[str, Any]:
    expected, start = stock().float(), now()
    difference = ((ours().float() - expected).norm() / expected.norm()).item()
    first = now() - start
    ours()
    turn()
    ours()  # other processes may have taken its recordings' memory
    times = zip(*((seconds(stock), seconds(ours)) for _ in range(ROUNDS)), strict=True)
    row = dict(zip(("stock_s", "hotops_s"), map(statistics.median, times), strict=True))
    return row | {"first_call_s": first, "difference": difference}


def offline_yolo() -> Any:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=os.getcwd())
    from ultralytics import YOLO, utils

    (utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # or it would be fetched
    return YOLO("yolo11n.yaml" if IS_SMALL else "yolo11s.yaml")


def write_boxes(count: int) -> str:
    from PIL import Image

    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for i in range(count):
        Image.fromarray(torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy()).save(f"images/{i}.jpg")
        boxes = (0.2 + 0.3 * torch.rand(7, 4)).tolist()  # as many as COCO has on average
        Path(f"labels/{i}.txt").write_text("".join(f"{i % 80} {' '.join(map(str, box))}\n" for box in boxes))
    Path("data.yaml").write_text(json.dumps({"path": os.getcwd(), "train": "images", "val": "images", "nc": 80}))
    return "data.yaml"


class Loaded:
    """A loader whose first few batches come round again."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.num_workers, self._count = loader.dataset, 0, len(loader)
        self._batches = [batch for _, batch in zip(range(3), loader, strict=False)]

    def __iter__(self) -> Any:
        return (dict(self._batches[i % len(self._batches)]) for i in range(self._count))


class Finished(Exception):
    """Leaves out the validation and the checkpoint that end a run."""


def ultralytics(turn: Turn, accelerated: bool) -> Rows:
    yolo, (batches, batch, size) = offline_yolo(), (2, 2, 64) if IS_SMALL else (24, 16, 640)
    starts, epochs, losses = [], [], []

    def start(trainer: Any) -> None:
        if not starts:
            trainer.train_loader = Loaded(trainer.train_loader)
        if len(starts) == 1:
            turn()
        starts.append(now())

    def end(trainer: Any) -> None:
        epochs.append(now() - starts[-1])
        losses.append(trainer.loss.item())
        if len(epochs) > ROUNDS:
            raise Finished

    yolo.add_callback("on_train_epoch_start", start)
    yolo.add_callback("on_train_epoch_end", end)
    settings = {"epochs": 100, "warmup_epochs": 0, "val": False, "save": False, "plots": False}
    settings["amp"] = not IS_SMALL and "bf16"  # for float16, it would download a model to check with
    with suppress(Finished):
        (hotops.accelerate(yolo) if accelerated else yolo).train(
            data=write_boxes(batches * batch), batch=batch, imgsz=size, workers=0, project=os.getcwd(), **settings
        )
    if not accelerated:
        return {"ultralytics": {"stock_s": statistics.median(epochs[1:]), "stock_losses": losses}}
    row = {"hotops_s": statistics.median(epochs[1:]), "first_epoch_s": epochs[0], "losses": losses}
    return {"ultralytics": row | replays(yolo.trainer.model)}


def diffusers(turn: Turn) -> Rows:
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

    widths = {"block_out_channels": (32,) * 4, "layers_per_block": 1} if IS_SMALL else {}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    with torch.device(DEVICE):
        unet = UNet2DConditionModel(8 if IS_SMALL else 64, cross_attention_dim=768, **widths)
        vae = AutoencoderKL(**{"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2} | widths | blocks)
        prompt = torch.randn(1, 77, 768, dtype=torch.bfloat16)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    stock = StableDiffusionPipeline(vae=vae, unet=unet, scheduler=scheduler, requires_safety_checker=False, **absent)
    stock.to(dtype=torch.bfloat16).set_progress_bar_config(disable=True)
    ours = hotops.accelerate(copy.deepcopy(stock))

    def draw(pipeline: Any) -> torch.Tensor:
        return pipeline(
            prompt_embeds=prompt,
            negative_prompt_embeds=-prompt,
            num_inference_steps=2 if IS_SMALL else 20,
            generator=torch.Generator(DEVICE).manual_seed(0),
            output_type="pt",
        ).images

    return {"diffusers": compare(partial(draw, stock), partial(draw, ours), turn) | replays(ours.unet, ours.vae)}


def monai(turn: Turn) -> Rows:
    from monai.inferers import sliding_window_inference

    stock, window = models.nnunet().to(DEVICE).eval(), (32, 32, 64) if IS_SMALL else (128,) * 3
    ours = hotops.accelerate(copy.deepcopy(stock))
    volume = torch.randn(1, 1, *window if IS_SMALL else (256, 256, 192), device=DEVICE)

    @torch.no_grad()
    @torch.autocast(DEVICE, enabled=not IS_SMALL)
    def segment(network: nn.Module) -> Any:
        return sliding_window_inference(volume, window, 2, network)

    return {"monai": compare(partial(segment, stock), partial(segment, ours), turn) | replays(ours)}


def export(turn: Turn) -> Rows:
    stock, ours = offline_yolo().to(DEVICE), hotops.accelerate(offline_yolo().to(DEVICE))
    tasks = {
        "flop-count": lambda yolo: yolo.info(),
        "onnx-export": lambda yolo: yolo.export(format="onnx", simplify=False, device=DEVICE),
    }
    for task in tasks.values():
        task(stock)
    turn()
    sides = {"stock_s": stock, "hotops_s": ours}
    return {name: {side: seconds(partial(task, yolo)) for side, yolo in sides.items()} for name, task in tasks.items()}


JOBS: dict[str, Callable[[Turn], Rows]] = {
    "ultralytics": partial(ultralytics, accelerated=True),
    "ultralytics-stock": partial(ultralytics, accelerated=False),
    "diffusers": diffusers,
    "monai": monai,
    "export": export,
}


def work(job: str, folder: str, parent: Connection) -> None:
    def turn() -> None:
        print(f"{job} is warm after {time.perf_counter() - start:.0f} s", flush=True)
        parent.send(None)
        parent.recv()

    start = time.perf_counter()
    os.chdir(tempfile.mkdtemp(dir=folder))
    torch.manual_seed(0)
    parent.send(JOBS[job](turn))
    os._exit(0)  # tearing down would disturb the next one's timing


def warm(workers: dict[Connection, Any], start_on: Path | None) -> list[Connection]:
    """Waits for them all, or else for the file. Then stops those that are not ready."""
    pending, ready = list(workers), []
    while not start_on.exists() if start_on else pending:
        for child in [each for each in pending if each in wait(pending, 0)]:
            pending.remove(child)
            with suppress(EOFError):
                child.recv()
                ready.append(child)
        time.sleep(0.1)
    for child in pending:
        workers[child].kill()
    return [child for child in workers if child in ready]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--start-on", type=Path, help="begin timing when this file exists")
    parser.add_argument("--json", type=Path)
    options, context, workers = parser.parse_args(), multiprocessing.get_context("spawn"), {}
    results, failed = {}, list(options.jobs)
    with tempfile.TemporaryDirectory() as folder:
        for job in options.jobs:
            child, parent = context.Pipe()
            workers[child] = context.Process(target=work, args=(job, folder, parent), name=job)
            workers[child].start()
            parent.close()
        for child in warm(workers, options.start_on):
            child.send(None)
            with suppress(EOFError):
                for name, found in child.recv().items():
                    row = results[name] = results.get(name, {}) | found
                    if {"stock_s", "hotops_s"} <= row.keys():
                        print(f"{name}: {row['stock_s'] / row['hotops_s']:.2f}x {json.dumps(row)}", flush=True)
                failed.remove(workers[child].name)
            workers[child].join()
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    if failed:
        sys.exit(f"failed, or not ready in time: {', '.join(failed)}")


if __name__ == "__main__":
    main()
