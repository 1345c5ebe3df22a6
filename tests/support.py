"""What several test files share."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hotops
from hotops.runtime.machine import default_device
from hotops.tuner.checking import tolerance

DEVICE = default_device()
ROOT = Path(__file__).parents[1]
IMPORT_PATH = {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
"""With it, another process imports this checkout."""

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def images(*shape, dtype=torch.float32, grad=False):
    x = torch.randn(shape or (2, 3, 8, 8), device=DEVICE, dtype=dtype)
    return x.contiguous(memory_format=torch.channels_last).requires_grad_(grad)


def outcome(function, *args):
    """What the call returns, or the error that it raises."""
    try:
        return function(*args)
    except Exception as error:
        return error


def python(*args, timeout=900, **environment):
    """Runs a fresh Python without the interpreter."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, *args],
        env=inherited | IMPORT_PATH | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


class Block(nn.Module):
    """A residual block whose shortcut is computed after its norm, as torchvision's is."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.shortcut = nn.Conv2d(8, 8, 1, bias=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += self.shortcut(x)
        return self.relu(out)


class Net(nn.Module):
    """Two batch norms and a max pool."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = Block()

    def forward(self, x, gain=1.0):
        return self.block(self.stem(x)) * gain


NET_FORWARD = ["patch_forward", "forward_by_columns", "forward_by_columns"]
NET_BACKWARD = ["backward_by_columns", "backward_by_columns", "patch_backward"]
STEM_FORWARD, STEM_BACKWARD = ["pack_image", "convolve_packed"], ["correlate_packed"]
"""In 16 bits, where the images need no gradient."""


def assert_as_accurate_in_float16(exacts, found, stocks):
    """Each of `found` has stock's dtype and strides, and is about as close to the float64 result."""
    for exact, ours, stock in zip(exacts, found, stocks, strict=True):
        assert (ours.dtype, ours.stride()) == (stock.dtype, stock.stride()), (ours.shape, ours.stride(), stock.stride())
        errors = [(each - exact).double().norm() / exact.double().norm().clamp_min(1e-30) for each in (ours, stock)]
        assert errors[0] <= tolerance(errors[1], torch.float16)


def twins(model):
    """The model as it is, and an accelerated copy."""
    model = model.to(DEVICE, memory_format=torch.channels_last)
    return model, hotops.accelerate(copy.deepcopy(model))


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)


def assert_same_step(stock, ours, x, call=lambda model, x: model(x)):
    """Runs forward and backward through both, and compares all that a user could see."""
    seen = []
    for model in (stock, ours):
        torch.manual_seed(1)
        model.zero_grad()
        leaf = x.detach().clone().requires_grad_()
        outputs = call(model, leaf)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        sum(output.float().sin().sum() for output in outputs).backward()
        grads = [leaf.grad, *(parameter.grad for parameter in model.parameters())]
        seen.append((outputs, grads, model.state_dict(), [output.stride() for output in outputs]))
    assert_close(seen[1], seen[0])
