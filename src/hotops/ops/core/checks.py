"""What every operator asks about a call before it offers a kernel. A requirement that fails raises `NoKernel`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hotops.runtime import device, memory
from hotops.runtime.layouts import Shape
from hotops.runtime.modes import autocast_dtype, is_plain
from hotops.tuner.operator import NoKernel, NoWork

T = TypeVar("T")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

MAX_PIXELS = 2**31 - 2**24
"""Kernels count pixels in 32 bits, with room to step past the end. Element offsets are 64-bit."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoKernel(reason)


def tried(call: Callable[[], T], reason: str = "PyTorch refuses these arguments") -> T:
    """The result of a small call to PyTorch, for what varies by device and release. A lack of memory is no refusal."""
    try:
        return call()
    except (RuntimeError, ValueError) as error:
        if memory.ran_out(error):
            raise
        raise NoKernel(reason) from error


def each_axis(value: Any, rank: int, least: int) -> tuple[int, ...]:
    """A window's argument, as one number for each axis."""
    values = tuple(value) if is_list(value) else (value,)
    is_usual = len(values) in (1, rank) and all(type(each) is int and least <= each < 2**30 for each in values)
    require(is_usual, "the window's arguments are unusual")
    return values * (rank // len(values))


def is_list(value: Any) -> bool:
    return isinstance(value, tuple | list)


def matches(tensor: Tensor, shape: Shape, dtype: torch.dtype, place: torch.device) -> bool:
    return is_plain(tensor) and (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, place)


def wanted_gradients(*tensors: Tensor | None) -> tuple[bool, ...]:
    """Which of them a call made now would give a gradient."""
    return tuple(each is not None and each.requires_grad and torch.is_grad_enabled() for each in tensors)


def require_plain(input: object) -> None:
    require(is_plain(input), f"the input is a {type(input).__name__}, not an ordinary dense tensor")


def require_kernels(place: torch.device) -> None:
    if reason := device.obstacle(place):
        raise NoKernel(reason)


def require_floats(input: Tensor) -> None:
    require_plain(input)
    if input.numel() == 0:
        raise NoWork("the input is empty")
    require(input.dtype in FLOATS, f"there is no kernel for {input.dtype}")


def require_half_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Checks the operands of a dense convolution of images, and gives the 16-bit dtype that it runs in."""
    operands = [x, weight, *([] if bias is None else [bias])]
    for each in operands:
        require_floats(each)
    require_kernels(x.device)
    autocast = autocast_dtype(x)
    dtype = autocast or x.dtype
    require(dtype.itemsize == 2, "the kernels are for 16-bit dtypes only")
    require(all((autocast or each.dtype, each.device) == (dtype, x.device) for each in operands), "the operands differ")
    require(x.dim() == weight.dim() == 4 and x.shape[1] == weight.shape[1], "the weight does not fit the input")
    require(bias is None or bias.shape == weight.shape[:1], "the bias does not fit the weight")
    return dtype
