"""Each pass in PyTorch's operators, which call cuDNN or MIOpen. All three can be differentiated."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.runtime.layouts import Shape, exactly_strided, is_dense, with_strides

_CONVOLUTIONS = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}
_backward = torch.ops.aten.convolution_backward.default


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    if weight.dtype is not x.dtype:
        weight = weight.to(x.dtype)
    if bias is not None and bias.dtype is not x.dtype:
        bias = bias.to(x.dtype)
    return _CONVOLUTIONS[x.dim()](x, weight, bias, *settings)  # type: ignore[operator]


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    found = _gradients(grad, x, weight, (True, False, False), *settings)[0]
    if found.shape == x.shape:
        return found
    cropped = found[tuple(map(slice, x.shape))]
    return with_strides(cropped, torch.empty_like(cropped, device="meta").stride())


def weight_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor | None]:
    """With the bias's, if there is one. DistributedDataParallel would copy a gradient with other strides."""
    _, weight_grad, bias_grad = _gradients(grad, x, weight, (False, True, bias is not None), *settings)
    if weight_grad.dtype is not weight.dtype:
        weight_grad = weight_grad.to(weight.dtype)
    if weight_grad.stride() != weight.stride():
        weight_grad = exactly_strided(weight_grad, weight.stride()) if is_dense(weight) else weight_grad.contiguous()
    return weight_grad, None if bias is None else bias_grad.to(bias.dtype)


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, bool, bool],
    stride: Shape, padding: Shape | str, dilation: Shape, groups: int,
) -> Any:  # fmt: skip
    if isinstance(padding, str):
        totals = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        x = F.pad(x, [end for total in reversed(totals) for end in (0, total % 2)])
        padding = tuple(total // 2 for total in totals)
    if weight.dtype is not x.dtype:
        weight = weight.to(x.dtype)
    return _backward(
        grad, x, weight, weight.shape[:1], stride, padding, dilation, False, (0,) * len(stride), groups, wanted
    )
