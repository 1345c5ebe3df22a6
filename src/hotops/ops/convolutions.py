"""The public convolutions. `dense` has the kernels for one group, and `conv` those for several."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hotops.ops.conv import CONV1D, CONV2D, CONV3D, Conv
from hotops.ops.dense import DENSE_CONV

Sizes = int | Sequence[int]


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv1d`."""
    return _convolve(CONV1D, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv2d`."""
    return _convolve(CONV2D, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv3d`."""
    return _convolve(CONV3D, input, weight, bias, stride, padding, dilation, groups)


def _convolve(
    grouped: Conv, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """The dense operator takes its rank from the weight, so it would not refuse one of another rank."""
    if type(groups) is int and groups == 1 and isinstance(weight, Tensor) and weight.dim() == grouped.rank + 2:
        return DENSE_CONV(x, weight, bias, None, stride, padding, dilation)
    return grouped(x, weight, bias, stride, padding, dilation, groups)
