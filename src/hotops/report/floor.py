"""The least time that a call could take: its suite's bytes and arithmetic, at the rates measured on the device."""

import functools

import torch
from torch import Tensor

from hotops.ops.gemm.operators import Product
from hotops.ops.suites import Suite, suites
from hotops.report import timing
from hotops.tuner.arguments import Arguments

copy_rate, flop_rate = functools.cache(timing.copy_rate), functools.cache(timing.flop_rate)


@functools.cache
def suite_for(operator: str) -> Suite | None:
    """By name, as a model's products are operators apart from `hotops.functional`'s."""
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
