"""A convolution's passes in PyTorch's operators. The input is batched, and the settings have a number for each axis."""

from typing import Any

import torch
from torch import Tensor

from hotops.runtime.layouts import Shape, exactly_strided, is_dense
from hotops.tuner.arguments import Candidate

_convolution_backward = torch.ops.aten.convolution_backward.default


def reference_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Tensor:
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, (0,) * len(stride), groups)


def reference_input_gradient(grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return _reference_gradients(grad, x, weight, (True, False, False), *settings)[0]


def reference_weight_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, has_bias: bool, *settings: Any
) -> tuple[Tensor, Any]:
    """Also gives the bias's, or None. It has the weight's strides, or DistributedDataParallel would copy it."""
    _, weight_grad, bias_grad = _reference_gradients(grad, x, weight, (False, True, has_bias), *settings)
    if weight_grad.stride() != weight.stride():
        weight_grad = exactly_strided(weight_grad, weight.stride()) if is_dense(weight) else weight_grad.contiguous()
    return weight_grad, bias_grad.to(grad.dtype) if has_bias else None  # autocast would widen its sum


def reference_bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum((0, *range(2, grad.dim())))


def _reference_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, bool, bool],
    stride: Shape, padding: Shape, dilation: Shape, groups: int,
) -> Any:  # fmt: skip
    zeros = (0,) * len(stride)
    return _convolution_backward(
        grad, x, weight, weight.shape[:1], stride, padding, dilation, False, zeros, groups, wanted
    )


def on_tf32(run: Candidate, *args: Any) -> Any:
    """Calls `run` with its tensors rounded to TF32. Their gradients pass through the rounding."""

    def rounded(tensor: Tensor) -> Tensor:
        exact = tensor.detach()
        return tensor + (((exact.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) - exact)

    return run(*(rounded(arg) if isinstance(arg, Tensor) else arg for arg in args))
