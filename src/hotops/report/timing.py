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

    return _event_timer(replay, len(calls))


def _event_timer(call: Call, count: int) -> Timer:
    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # keeps the GPU busy while the host launches the timed one
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count

    return measure


def flop_rate(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> float:
    """Of a large product. Few CPUs are quick in 16 bits, so theirs is in float32."""
    side, dtype = (16384 // dtype.itemsize, dtype) if device.type == "cuda" else (512, torch.float32)
    a, b = _noise(device, dtype, 2, side, side)
    return 2 * side**3 / _seconds(lambda: a @ b.T, device, repeats=2)


def copy_rate(device: torch.device) -> float:
    """Bytes read and written a second by an elementwise kernel. `copy_` may take a slower engine."""
    source = _noise(device, torch.float32, 1 << (28 if device.type == "cuda" else 24))
    out = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: torch.neg(source, out=out), device, repeats=4)


def _noise(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)


def _seconds(call: Call, device: torch.device, repeats: int) -> float:
    """For a call so long that the host stays ahead. It captures no graph, which could upset a user's threads."""
    on_gpu = device.type == "cuda"
    with torch.autocast(device.type, enabled=False), torch.cuda.device(device if on_gpu else -1):
        if not on_gpu:  # where other programs take turns
            return min(wall_timer([call], device)() for _ in range(5))
        return medians({"call": _event_timer(lambda: [call() for _ in range(repeats)], repeats)}, rounds=5)["call"]
