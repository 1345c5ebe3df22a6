"""The benchmarks' clocks. Sides are timed in alternation, so that drift falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]
Timer = Callable[[], float]
"""Takes one measurement, in seconds a call."""


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def describe(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}"


def medians(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def wall_timer(calls: Sequence[Call], device: torch.device) -> Timer:
    """Times `calls` in an eager loop, host included."""

    def synchronize() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def measure() -> float:
        synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        synchronize()
        return (time.perf_counter() - start) / len(calls)

    return measure


def device_timer(calls: Sequence[Call], device: torch.device) -> Timer:
    """Times a graph replay of `calls`, which leaves the host out. Call it on a side stream."""
    for call in calls:
        call()
    if device.type != "cuda":
        return wall_timer(calls, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for call in calls:
            call()

    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the host launches the timed replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / len(calls)

    return measure


def flop_rate(device: torch.device) -> float:
    """Of a large product in bfloat16."""
    side = 8192 if device.type == "cuda" else 256
    a, b = torch.randn(2, side, side, device=device, dtype=torch.bfloat16)
    return 2 * side**3 / medians({"product": device_timer([lambda: a @ b.T] * 2, device)}, rounds=3)["product"]


def copy_rate(device: torch.device) -> float:
    """Bytes read and written a second by an elementwise kernel. A captured `copy_` takes a slower engine."""
    source = torch.randn(1 << (28 if device.type == "cuda" else 24), device=device)
    out = torch.empty_like(source)
    timer = device_timer([lambda: torch.neg(source, out=out)] * 4, device)
    return 2 * source.nbytes / medians({"copy": timer}, rounds=5)["copy"]
