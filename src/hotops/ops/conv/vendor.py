"""Each pass in PyTorch's operators, which call cuDNN or MIOpen. All three can be differentiated."""

from typing import Any

import torch
from torch import Tensor

from hotops.runtime.layouts import Shape, exactly_strided, is_dense

_backward = torch.ops.aten.convolution_backward.default


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Tensor:
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, (0,) * len(stride), groups)


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return _gradients(grad, x, weight, (True, False, False), *settings)[0]


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, has_bias: bool, *settings: Any) -> tuple[Tensor, Any]:
    """With the bias's or None. It has the weight's strides, or DistributedDataParallel would copy it."""
    _, weight_grad, bias_grad = _gradients(grad, x, weight, (False, True, has_bias), *settings)
    if weight_grad.stride() != weight.stride():
        weight_grad = exactly_strided(weight_grad, weight.stride()) if is_dense(weight) else weight_grad.contiguous()
    return weight_grad, bias_grad if has_bias else None


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, bool, bool],
    stride: Shape, padding: Shape, dilation: Shape, groups: int,
) -> Any:  # fmt: skip
    zeros = (0,) * len(stride)
    return _backward(grad, x, weight, weight.shape[:1], stride, padding, dilation, False, zeros, groups, wanted)
