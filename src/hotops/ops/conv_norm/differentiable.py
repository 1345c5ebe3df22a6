"""The backward in PyTorch's operators, for `create_graph` and whatever else must see through it."""

import torch
from torch import Tensor

from hotops.ops.conv import vendor
from hotops.ops.conv_norm.problem import Problem


def gradients(
    problem: Problem, x: Tensor, w: Tensor, weight: Tensor | None, bits: Tensor | None, grad: Tensor
) -> tuple[Tensor, ...]:
    """Of the input, the convolution's weight, the norm's weight and bias, and the residual."""
    norm, pixels = problem.norm, (0, 2, 3)
    settings = tuple(axis.stride for axis in problem.axes), (0, 0), (1, 1), 1
    with torch.autocast(x.device.type, enabled=False):
        g = grad.float()
        if bits is not None:
            flags = (bits[:, None] >> torch.arange(32, dtype=bits.dtype, device=bits.device) & 1).bool()
            is_cut = flags.view(len(g), *norm.shape[2:], -1)[..., : norm.channels].permute(0, 3, 1, 2)
            g = torch.where(is_cut, g * norm.slope if norm.activation == "leaky_relu" else 0.0, g)

        z = vendor.forward(x, w, None, *settings).float()
        variance, mean = torch.var_mean(z, pixels, correction=0, keepdim=True)
        inverse_deviation = torch.rsqrt(variance + norm.eps)
        normalized = (z - mean) * inverse_deviation
        bias_grad, weight_grad = g.sum(pixels, keepdim=True), (g * normalized).sum(pixels, keepdim=True)
        scale = inverse_deviation if weight is None else inverse_deviation * weight.float().view(1, -1, 1, 1)
        z_grad = (scale * (g - (bias_grad + normalized * weight_grad) / norm.values)).to(x.dtype)
        x_grad = vendor.input_gradient(z_grad, x, w, *settings)
        w_grad = vendor.weight_gradient(z_grad, x, w, False, *settings)[0]
    return x_grad, w_grad, weight_grad.view(-1), bias_grad.view(-1), g
