"""The names of the device and the libraries that a measurement holds for, and the room there is."""

import functools
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from hotops.runtime.device import architecture_of, interpreting, obstacle

CPU_CACHE_BYTES = 4 << 20
"""More than a core's L2. Python has no portable way to ask."""
INFINITY_CACHE_BYTES = {"gfx94": 256 << 20, "gfx95": 256 << 20, "gfx1": 128 << 20}
"""The most that each family has behind L2. HIP does not report it, and of L2 only one die's."""


@functools.cache
def architecture(device: torch.device) -> str | None:
    """A GPU's family, such as sm_90 or gfx942. None for the CPU."""
    return architecture_of(torch.cuda.get_device_properties(device)) if device.type == "cuda" else None


@functools.cache
def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        # Many Radeons share one name, and so do a card's partitions.
        properties = torch.cuda.get_device_properties(device)
        name = f"{properties.name} ({architecture(device)} x {properties.multi_processor_count})"
    else:
        name = f"{_processor()} (CPU)"
    return name + " under Triton's interpreter" * interpreting()


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def describe(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}"


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


@functools.cache
def libraries(device: torch.device) -> str:
    """Without patch numbers, which do not move timings."""
    versions: dict[str, str | None] = {"torch": torch.__version__}
    if obstacle(device) is None:
        import triton

        versions["Triton"] = triton.__version__
    if device.type == "cuda":
        versions |= {"HIP": torch.version.hip, "CUDA": torch.version.cuda}
    return ", ".join(f"{name} {'.'.join(version.split('.')[:2])}" for name, version in versions.items() if version)


def cache_bytes(device: torch.device) -> int:
    """The last level's."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    properties = torch.cuda.get_device_properties(device)
    family = architecture_of(properties)
    sizes = (size for prefix, size in INFINITY_CACHE_BYTES.items() if family.startswith(prefix))
    return next(sizes, properties.L2_cache_size)


def memory_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")


def cores() -> int:
    """This process's share of them, among the ranks that torchrun started here."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        available = min(available, -(-quota // period))
    return max(1, available // local_ranks())


def local_ranks() -> int:
    return max(1, _number("LOCAL_WORLD_SIZE"))


def local_rank() -> int:
    return _number("LOCAL_RANK") % local_ranks()


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
