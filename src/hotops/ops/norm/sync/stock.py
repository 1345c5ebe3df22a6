"""The synchronised norm without kernels: PyTorch's own function where that serves, and plain operators elsewhere."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm.call import Call
from hotops.ops.norm.sync.first_order import first_order_only
from hotops.runtime.collectives import Peers, SyncBatchNormFunction
from hotops.runtime.layouts import in_a_memory_format


def normalized(call: Call, peers: Peers) -> Tensor:
    """Before the residual and the activation."""
    x, running_mean, running_var, weight, bias, _, momentum, eps = call[:8]
    for name, vector in zip(call._fields[1:5], call[1:5], strict=True):
        if isinstance(vector, Tensor) and vector.shape != (x.size(1),):
            raise RuntimeError(f"{name} should contain {x.size(1)} elements not {vector.numel()}")
    if call.batches is not None:
        call.batches.add_(1)
    # It has no CPU kernels. Given an empty batch of 16-bit values, it sends a message of the wrong size.
    if x.is_cpu or x.numel() == 0 or peers.size == 1:
        return _Portable.apply(x, weight, bias, call, peers)
    if momentum is None and call.batches is not None:
        momentum = 1 / float(call.batches)
    return SyncBatchNormFunction.apply(
        x, weight, bias, running_mean, running_var, eps, momentum, peers.group, peers.size
    )


class _Portable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, peers: Peers) -> Tensor:
        dense = in_a_memory_format(x)
        wide, (pixels, along) = _widened(dense), _axes(x)
        count, mean, squares = _moments(wide, pixels, call.eps, peers)
        _track(call, mean, squares / (count - 1))
        inverse_deviation = torch.rsqrt(squares / count.clamp_min(1) + call.eps)
        ctx.save_for_backward(x, weight, mean, inverse_deviation, count)
        ctx.peers = peers
        z = (wide - mean.view(along)) * _scale(weight, inverse_deviation).view(along)
        return torch.empty_like(dense).copy_(z if bias is None else z + bias.view(along))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation, count = ctx.saved_tensors
        (needs_input, needs_weight, needs_bias), (pixels, along) = ctx.needs_input_grad[:3], _axes(x)
        with torch.no_grad():
            g, centred, x_grad = _widened(grad), _widened(x) - mean.view(along), None
            total, moment = g.sum(pixels), (g * centred).sum(pixels)
            if needs_input:
                ctx.peers.add_up(message := torch.cat([total, moment]))
                intercept, incline = (message / count).chunk(2)
                fit = intercept.view(along) + centred * (incline * inverse_deviation.square()).view(along)
                x_grad = torch.empty_like(in_a_memory_format(x))
                x_grad.copy_((g - fit) * _scale(weight, inverse_deviation).view(along))
            grads = x_grad, moment * inverse_deviation if needs_weight else None, total if needs_bias else None
        return *first_order_only(grads, x, weight, grad), None, None


def _moments(x: Tensor, pixels: tuple[int, ...], eps: float, peers: Peers) -> tuple[Tensor, Tensor, Tensor]:
    """The count, the mean and the squared deviations of the joined batch. All are zero if that is empty."""
    channels = x.size(1)
    if x.numel():
        variance, mean = torch.var_mean(x, pixels, correction=0)
        message = torch.cat([mean, torch.rsqrt(variance + eps), x.new_full((1,), x.numel() // channels)])
    else:
        message = x.new_zeros(2 * channels + 1)
    means, inverse_deviations, counts = peers.gather(message).split([channels, channels, 1], 1)
    variances = (inverse_deviations.pow(-2) - eps).clamp_min(0).where(counts > 0, 0)
    count = counts.sum()
    mean = (counts / count.clamp_min(1) * means).sum(0)
    return count, mean, (counts * (variances + (means - mean).square())).sum(0)


def _track(call: Call, mean: Tensor, variance: Tensor) -> None:
    momentum: Any = call.momentum
    if momentum is None and call.batches is not None:
        momentum = 1 / call.batches.to(mean.dtype)
    for running, value in (call.running_mean, mean), (call.running_var, variance):
        if running is not None:  # through `data`, as PyTorch's kernels leave the version alone
            running.data.copy_((1 - momentum) * running.to(value.dtype) + momentum * value)


def _scale(weight: Tensor | None, inverse_deviation: Tensor) -> Tensor:
    return inverse_deviation if weight is None else inverse_deviation * weight


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _axes(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those that a channel's values lie along, and the shape in which a vector of channels broadcasts."""
    return (0, *range(2, x.dim())), (-1, *[1] * (x.dim() - 2))
