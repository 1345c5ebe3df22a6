"""Pooling's backward in PyTorch's operators, for `create_graph` and whatever else must see through it."""

import torch
from torch import Tensor

from hotops.ops.pool.plans import Plan
from hotops.ops.pool.problem import Pass
from hotops.runtime.layouts import contiguous_view


def gradient(plan: Plan, grad: Tensor, x: Tensor | None, noted: list[Tensor]) -> Tensor:
    """In float32. Autograd casts it to the input's dtype."""
    problem, grad = plan.problem, grad.float()
    if problem.whole.fold == "max":
        grad = grad.reshape(noted[-1].shape)
        for stage, taps in zip(plan.stages[::-1], noted[::-1], strict=True):
            zeros = torch.zeros((*taps.shape[:2], stage.job.pixels), dtype=torch.float32, device=taps.device)
            grad = zeros.scatter_add(2, _indices(stage.job, taps), grad)
        grad = grad.view(problem.input.shape)
        return grad if problem.whole.planar else _interleaved(grad, int(problem.is_batched))

    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        if x is None:  # a mean's gradient does not depend on it
            x = torch.zeros(problem.input.shape, device=problem.whole.device, requires_grad=True)
        x = contiguous_view(x.float())  # never the user's own tensor, whose hooks would run twice
        return torch.autograd.grad(problem.stock(x), x, grad.contiguous(), create_graph=create_graph)[0]


def _interleaved(tensor: Tensor, channels: int) -> Tensor:
    order = [axis for axis in range(tensor.dim()) if axis != channels] + [channels]
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])


def _indices(job: Pass, taps: Tensor) -> Tensor:
    """From the tap of each window to its place in the plane."""
    taps, window = taps.long(), torch.arange(job.out_pixels, device=taps.device)
    place, step = torch.zeros_like(window), 1
    for axis in reversed(job.axes):
        own = window % axis.windows
        start = own * axis.size // axis.windows if axis.adaptive else own * axis.stride - axis.padding
        place = place + (start + taps % axis.kernel * axis.dilation) * step
        taps, window, step = taps // axis.kernel, window // axis.windows, step * axis.size
    return place
