"""A model's first convolution gets the stem's kernels, unless its images need a gradient."""

import copy

import pytest
import torch
from torch import nn

import hotops
from hotops.rewrite import layout
from tests.support import DEVICE, STEM_BACKWARD, STEM_FORWARD, assert_as_accurate_in_float16, images

pytestmark = pytest.mark.filterwarnings("error:hotops")

KERNELS = {*STEM_FORWARD, *STEM_BACKWARD}


def step(model, x, wants_gradient):
    x = x.detach().to(model[0].weight.dtype).requires_grad_(wants_gradient)
    with torch.autocast(DEVICE.type, torch.float16):
        y = model(x)
    (y * y).sum().backward()
    return [y, *(each.grad for each in (x, model[0].weight) if each.requires_grad)]


@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_it_is_as_accurate_and_keeps_the_strides(memory_format, wants_gradient, launches, monkeypatch):
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    model = nn.Sequential(nn.Conv2d(3, 16, 5, 2, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3))
    model, x = model.to(DEVICE, memory_format=memory_format), images(2, 3, 14, 11)
    models = copy.deepcopy(model).double(), hotops.accelerate(copy.deepcopy(model)), model
    with hotops.backend("triton"):
        found = [step(each, x.contiguous(memory_format=memory_format), wants_gradient) for each in models]
    assert KERNELS & set(launches) == (set() if wants_gradient else KERNELS)
    assert_as_accurate_in_float16(*found)
