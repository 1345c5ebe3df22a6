"""The fused call's arguments, and what they mean in PyTorch's operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.norm.call import Call
from hotops.tuner.arguments import Arguments


class Convolution(NamedTuple):
    """`torch.conv2d`'s arguments, for one group. The fields of the norm's `Call`, after `x`, follow them."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any


FIELDS = len(Convolution._fields)


def read(args: Arguments, z: Any = None) -> tuple[Convolution, Call]:
    """`z` stands for the convolution's output."""
    return Convolution(*args[:FIELDS]), Call(z, *args[FIELDS:])


def convolved(args: Arguments) -> Call:
    return Call(torch.conv2d(*args[:FIELDS]), *args[FIELDS:])
