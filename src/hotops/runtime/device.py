"""What launch geometry needs to know about a device, and whether kernels can run on it."""

import functools
import importlib.util
import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Facts:
    processors: int
    """Streaming multiprocessors, or compute units."""
    overlaps_launches: bool = False
    """Whether a kernel may start while the one before it drains (programmatic dependent launch)."""


@functools.cache
def facts(device: torch.device) -> Facts:
    if device.type != "cuda":
        return Facts(processors=1)  # the interpreter pays for each program, not for its size
    properties = torch.cuda.get_device_properties(device)
    hopper_or_later = torch.version.hip is None and properties.major >= 9
    return Facts(properties.multi_processor_count, overlaps_launches=hopper_or_later)


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why no Triton kernel can run on `device`, or None if one can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cpu" and interpreting():
        return None
    if device.type != "cuda":
        return f"the tensor is on the {device.type} device, not on a GPU"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    return None


def interpreting() -> bool:
    """Whether `TRITON_INTERPRET` is on. Parsed as Triton does, so that asking does not import it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
