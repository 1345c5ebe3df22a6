"""Batch norm's backward in PyTorch's operators, for `create_graph` and whatever else must see through it."""

import torch
from torch import Tensor

from hotops.ops.norm.problem import Problem


def gradients(
    problem: Problem, grad: Tensor, x: Tensor, weight: Tensor | None, table: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """Of the input, weight, bias and residual, in float32. Autograd casts each to its tensor's dtype."""
    last = x.dim() - 1
    to_rows, from_rows = (0, *range(2, last + 1), 1), (0, last, *range(1, last))
    pixels = tuple(range(last))
    values, g = x.permute(to_rows).float(), grad.permute(to_rows).float()
    mean, inverse_deviation, scale, shift = table.view(4, -1)

    if mask is not None:
        bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
        g = g.masked_fill(bits.view(*values.shape[:-1], -1)[..., : problem.channels].bool(), 0)
    elif problem.relu:  # the product is exact in float64, as it is inside the kernel's fma
        g = g.masked_fill((values.detach() - mean).double() * scale + shift <= 0, 0)

    if problem.training:
        variance, mean = torch.var_mean(values, pixels, correction=0)
        inverse_deviation = torch.rsqrt(variance + problem.eps)
    normalized = (values - mean) * inverse_deviation
    bias_grad, weight_grad = g.sum(pixels), (g * normalized).sum(pixels)
    x_grad = g - (bias_grad + normalized * weight_grad) / problem.rows if problem.training else g
    x_grad = x_grad * (inverse_deviation if weight is None else inverse_deviation * weight)
    return x_grad.permute(from_rows), weight_grad, bias_grad, g.permute(from_rows)
