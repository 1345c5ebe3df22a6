"""A model's calls of torchvision's suppression keep the very same boxes."""

import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, nms

import hotops
from hotops.ops.core.suites import Maker
from hotops.ops.nms import NMS
from hotops.rewrite.frameworks import torchvision
from tests.support import DEVICE, needs_gpu

KERNELS = ["find_rivals", "keep_unrivalled"]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture
def few(monkeypatch):
    """Boxes, and scores with ties."""
    monkeypatch.setattr(torchvision, "LEAST_BOXES", 1)
    monkeypatch.setattr("hotops.ops.nms.STEP", 64)
    make = Maker(DEVICE, torch.float32)
    return NMS.made_realistic((make.normal(100, 4), None))[0], make.normal(100).mul(4).round()


def assert_same(function, *args):
    assert torch.equal(hotops.accelerate(Calling(function))(*args), function(*args))


def test_classes_are_suppressed_apart(few, launches):
    assert_same(batched_nms, *few, torch.arange(100, device=DEVICE) % 3, 0.25)
    assert launches == KERNELS


@pytest.mark.parametrize("threshold", [-1.0, 0.0, 0.25, 1.0])
def test_odd_boxes(few, threshold, launches):
    boxes, scores = few
    boxes[3, 0], boxes[9, 2], boxes[20], boxes[21], boxes[30] = torch.nan, torch.inf, 0, 0, boxes[30].flip(0)
    assert_same(nms, boxes.requires_grad_(), scores, threshold)
    assert launches == KERNELS


def test_other_calls_stay_torchvisions(few, launches):
    boxes, scores = few
    assert_same(nms, boxes.double(), scores.double(), 0.5)
    assert_same(nms, boxes[:0], scores[:0], 0.5)
    with pytest.raises(RuntimeError, match="same number of elements"):
        hotops.accelerate(Calling(nms))(boxes, scores[1:], 0.5)
    assert launches == []


@needs_gpu
@pytest.mark.parametrize(("count", "threshold"), [(2048, 0.3), (9001, 0.7), (16384, 0.45)])
def test_full_size_under_autocast(count, threshold, launches):
    make = Maker(DEVICE, torch.float32)
    boxes = NMS.made_realistic((make.normal(count, 4), None))[0]
    with torch.autocast("cuda", torch.bfloat16):
        assert_same(nms, boxes, make.normal(count).bfloat16(), threshold)
    assert launches == KERNELS
