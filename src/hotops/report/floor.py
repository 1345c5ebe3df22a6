"""The least time that a call could take: its suite's bytes and arithmetic, at the rates measured on the device."""

import functools
import statistics

import torch
from torch import Tensor

from hotops.ops.core.suites import Suite, suites
from hotops.ops.gemm import Product
from hotops.tuner.arguments import Arguments
from hotops.tuner.timing import Call, event_timer, wall_time


@functools.cache
def suite_for(operator: str) -> Suite | None:
    """It goes by name, as a model's matrix products are other objects than `hotops.functional`'s."""
    return next((suite for suite in suites() if suite.operator.name == operator), None)


def floor(suite: Suite, args: Arguments, output: Tensor, has_backward: bool) -> tuple[float, float]:
    """Microseconds forward and backward."""
    # A convolution in float32 may use the matrix units where a product may not, so it is held to their best rate.
    is_wide = isinstance(suite.operator, Product) and output.itemsize > 2
    device, dtype = output.device, torch.float32 if is_wide else torch.bfloat16
    forward, backward = (
        1e6 * max(size / copy_rate(device), flops and flops / flop_rate(device, dtype))
        for size, flops in zip(suite.traffic(args, output), suite.flops(args, output), strict=True)
    )
    return forward, backward * has_backward


@functools.cache
def flop_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s in a large product. Few CPUs are quick in 16 bits, so theirs is in float32."""
    side, dtype = (16384 // dtype.itemsize, dtype) if device.type == "cuda" else (512, torch.float32)
    a, b = _noise(device, dtype, 2, side, side)
    return 2 * side**3 / _seconds(lambda: a @ b.T, device, repeats=2)


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read and written a second by an elementwise kernel. `copy_` may take a slower engine."""
    source = _noise(device, torch.float32, 1 << (28 if device.type == "cuda" else 24))
    out = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: torch.neg(source, out=out), device, repeats=4)


def _noise(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)


def _seconds(call: Call, device: torch.device, repeats: int) -> float:
    """For a call so long that the host stays ahead. It captures no graph, which could upset a user's threads."""
    on_gpu = device.type == "cuda"
    with torch.autocast(device.type, enabled=False), torch.cuda.device(device if on_gpu else -1):
        call()
        if not on_gpu:  # where other programs take turns
            return min(wall_time(call, device).seconds for _ in range(5))
        timer = event_timer(lambda: [call() for _ in range(repeats)], repeats, device)
        return statistics.median(timer() for _ in range(5))
