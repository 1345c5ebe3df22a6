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

    def replay(_operands: object = calls) -> None:  # the graph reads their memory, but does not keep it
        graph.replay()

    return event_timer(replay, len(calls))


def event_timer(call: Call, count: int) -> Timer:
    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # keeps the GPU busy while the host launches the timed one
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count

    return measure
