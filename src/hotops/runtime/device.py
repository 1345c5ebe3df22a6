"""What launch geometry needs to know about a device, and whether kernels can run on it."""

import functools
import os
from dataclasses import dataclass

import torch

from hotops.runtime import toolchain

STANDARD_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Facts:
    processors: int
    """Streaming multiprocessors, or compute units."""
    lanes: int = 32
    """Threads in a warp or wave."""
    nvidia: bool = False
    overlaps_launches: bool = False
    """Whether a kernel may start while the one before it drains (programmatic dependent launch)."""
    shared: int = 64 << 10
    """The most shared memory that a program may have, which is about a processor's."""
    multiplies_from_shared: bool = False
    """Whether the matrix units read shared memory, so that operands take no registers."""
    threads: int = 2048
    """The most that a processor holds at once."""
    float8: tuple[torch.dtype, ...] = ()
    """The 8-bit floats that the matrix units multiply."""


@functools.cache
def facts(device: torch.device) -> Facts:
    if interpreting():
        return Facts(processors=2, float8=STANDARD_FLOAT8)
    properties = torch.cuda.get_device_properties(device)
    nvidia = torch.version.hip is None
    return Facts(
        processors=properties.multi_processor_count,
        lanes=properties.warp_size,
        nvidia=nvidia,
        overlaps_launches=nvidia and properties.major >= 9,
        shared=getattr(properties, "shared_memory_per_block_optin", 0) or Facts.shared,
        multiplies_from_shared=nvidia and properties.major >= 9,
        threads=properties.max_threads_per_multi_processor,
        float8=float8_formats(f"sm_{properties.major}{properties.minor}" if nvidia else properties.gcnArchName),
    )


def float8_formats(architecture: str) -> tuple[torch.dtype, ...]:
    """MI300 has formats of its own, with another bias and no negative zero."""
    if architecture.startswith("gfx942"):
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    is_recent = architecture.startswith("sm_") and int(architecture[3:]) >= 89
    return STANDARD_FLOAT8 if is_recent or architecture.startswith(("gfx950", "gfx12")) else ()


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why no Triton kernel can run on `device`, or None if one can."""
    if device.type == "cpu" and interpreting():
        return toolchain.fault(compiles=False)
    if device.type != "cuda":
        return toolchain.absence() or f"the tensor is on the {device.type} device, not on a GPU"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    return toolchain.fault(compiles=not interpreting())


def interpreting() -> bool:
    """Whether `TRITON_INTERPRET` is on. Parsed as Triton does, so that asking does not import it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
