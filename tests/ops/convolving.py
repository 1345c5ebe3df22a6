"""What the tests of convolution share."""

import torch
import torch.nn.functional as F

from hotops.tuner.arguments import differentiable, map_tensors
from tests.support import DEVICE

LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "channels-last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
}


def operands(shape, group=(1, 1), taps=3, layout="channels-last", dtype=torch.float32):
    """An input, a weight and a bias that require gradients, and the number of groups."""
    groups = shape[1] // group[0]
    shapes = shape, (groups * group[1], group[0], *[taps] * (len(shape) - 2))
    x, weight = (LAYOUTS[layout](torch.randn(each, device=DEVICE, dtype=dtype)) for each in shapes)
    return *(each.requires_grad_() for each in (x, weight, torch.randn_like(weight.flatten(1)[:, 0]))), groups


def results(run, args, grad):
    y = run(*args)
    leaves = list(differentiable(args).values())
    return [y, *(torch.autograd.grad(y, leaves, grad.to(y)) if leaves else ())]


def assert_convolves(run, args, grad=None, product_error=0.0):
    """Against float64 on the CPU, element by element: one rounding of the result, and fp32's error on its terms."""
    stock = getattr(F, f"conv{args[1].dim() - 2}d")
    expected = stock(*args)
    grad = torch.randn_like(expected) if grad is None else grad
    found = results(run, args, grad)
    assert (found[0].dtype, found[0].stride()) == (expected.dtype, expected.stride())

    def wide(alter):
        return results(stock, *map_tensors(lambda t: alter(t.cpu().double().contiguous()), (args, grad)))

    for i, (ours, truth, terms) in enumerate(zip(found, wide(torch.clone), wide(torch.abs), strict=True)):
        finfo = torch.finfo(ours.dtype)
        allowed = finfo.eps * (truth.abs() + finfo.tiny) + (4 * torch.finfo().eps + product_error) * terms
        assert ours.shape == truth.shape
        assert ((ours.cpu() - truth).abs() <= allowed).all(), f"result {i}"
    return found
