"""A contiguous model runs channels-last inside, and nothing outside can tell."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hotops
from hotops.ops.norm import BATCH_NORM
from hotops.rewrite import layout
from tests.support import DEVICE, assert_as_accurate_in_float16, assert_close, assert_same_step, images

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]


@pytest.fixture(autouse=True)
def _always_faster(monkeypatch):
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)


@pytest.fixture
def turned(monkeypatch, plain_by_default):
    """For each norm that has run, whether its input was channels-last."""
    seen, choose = [], BATCH_NORM.choose
    monkeypatch.setattr(BATCH_NORM, "choose", lambda args: seen.append(args[0].stride(1) == 1) or choose(args))
    monkeypatch.setattr(BATCH_NORM, "fast_key", None)
    return seen


class Stack(nn.Module):
    def __init__(self, between, conv=nn.Conv2d, norm=nn.BatchNorm2d):
        super().__init__()
        self.first = nn.Sequential(conv(3, 8, 3, padding=1), norm(8), nn.ReLU(), conv(8, 8, 1))
        self.second = nn.Sequential(conv(8, 8, 3, padding=1, groups=8), norm(8), nn.ReLU(), conv(8, 4, 3, padding=1))
        self.between = between

    def forward(self, x):
        y, *others = self.between(self.first(x))
        return self.second(y), *others


def pair(model):
    return model.to(DEVICE), hotops.accelerate(copy.deepcopy(model))


def overwritten_through_a_view(y):
    y.view(len(y), -1)[:, 0] = 1
    return (y,)


def overwritten_through_a_slice(y):
    y[:, :2].mul_(2)
    return (y,)


BETWEEN = {
    "nothing": lambda y: (y,),
    "escapes": lambda y: (y, y),
    "a slice escapes": lambda y: (y, y[:, :3]),
    "a mean escapes": lambda y: (y, y.mean((2, 3), keepdim=True), F.adaptive_avg_pool2d(y, 1).view(2, 8)),
    "shuffled": lambda y: (y.view(2, 2, 4, 6, 6).transpose(1, 2).contiguous().view(2, 8, 6, 6),),
    "viewed as its dtype": lambda y: (y.view(y.dtype),),
    "raw strides": lambda y: (y + y.as_strided((1,), (1,), 5),),
    "dropout": lambda y: (F.dropout(y, 0.5),),
    "resized": lambda y: (F.interpolate(torch.cat(y.chunk(2, 1)[::-1], 1), scale_factor=2.0),),
    "a view is overwritten": overwritten_through_a_view,
    "a slice is overwritten": overwritten_through_a_slice,
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_values_and_strides_are_pytorchs(between, turned):
    assert_same_step(*pair(Stack(between)), images(2, 3, 6, 6).contiguous())
    assert turned == [True, True]


def test_volumes(turned):
    model = Stack(BETWEEN["nothing"], nn.Conv3d, nn.BatchNorm3d)
    assert_same_step(*pair(model), torch.randn(2, 3, 4, 4, 4, device=DEVICE))
    assert turned[0] or DEVICE.type == "cpu"


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_have_their_tensors_strides(autocast, create_graph, turned):
    _, ours = pair(Stack(BETWEEN["nothing"]))
    leaves = images(2, 3, 6, 6).contiguous().requires_grad_(), *ours.parameters()
    with torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
        (y,) = ours(leaves[0])
    grads = torch.autograd.grad(y.sum(), leaves, create_graph=create_graph)
    assert [(each.dtype, each.stride()) for each in grads] == [(each.dtype, each.stride()) for each in leaves]
    assert turned == [True, True]


def test_a_gradient_passes_through_what_escapes():
    x, maps = images(2, 3, 6, 6).contiguous(), []
    for model in pair(Stack(BETWEEN["escapes"])):
        y, features = model(x)
        maps.append(torch.autograd.grad(y.sin().sum(), features))
    assert_close(*maps)


def test_weights_are_read_anew_on_every_call(turned):
    stock, ours = pair(Stack(BETWEEN["nothing"]).eval())
    x = images(2, 3, 6, 6).contiguous()
    with torch.no_grad():
        for _ in range(2):
            assert_close(ours(x), stock(x))
            for parameter in (*stock.parameters(), *ours.parameters()):
                parameter.data.mul_(0.5)
    assert all(turned)


def test_a_lone_convolution_is_not_worth_turning(turned):
    assert_same_step(*pair(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))), images().contiguous())
    assert turned == [False]


class TwoHeads(Stack):
    def __init__(self):
        super().__init__(None)
        self.mask = nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, x, skip):
        y = self.first(x) + skip
        return self.second(y), self.mask(y)


def test_a_skip_connection_and_an_unused_head(turned):
    _, ours = pair(TwoHeads())
    x, skip = (images(2, channels, 6, 6).contiguous().requires_grad_() for channels in (3, 8))
    seen = []
    for tensor in (skip, ours.mask.weight):
        tensor.register_hook(lambda grad: seen.append(grad.stride()))
    y, mask = ours(x, skip)
    y.sum().backward()
    assert seen == [skip.stride()]
    assert mask.detach_().stride() == (36, 36, 6, 1)
    assert turned == [True, True]


@pytest.mark.parametrize(
    ("dtype", "groups", "is_turned"), [(torch.float16, 1, True), (torch.float16, 2, False), (torch.float32, 1, False)]
)
def test_before_ampere_only_dense_float16_convolutions_are_turned(dtype, groups, is_turned, turned, monkeypatch):
    monkeypatch.setattr(layout, "device", SimpleNamespace(precedes_ampere=lambda _: True))
    first, second = (nn.Conv2d(8, 8, 3, padding=1, groups=groups) for _ in range(2))
    model = nn.Sequential(first, nn.BatchNorm2d(8), nn.ReLU(), second).to(DEVICE, dtype)
    hotops.accelerate(model)(images(2, 8, 4, 4, dtype=dtype).contiguous())
    assert turned == [is_turned]


def test_a_copy_that_was_made_outside_grad_mode_passes_no_gradient(turned):
    def stopped(y):
        with torch.no_grad():
            return (y.contiguous(),)

    assert_same_step(*pair(Stack(stopped).to(memory_format=torch.channels_last)), images(2, 3, 6, 6))
    assert turned


class Adapted(nn.ModuleList):
    def forward(self, x):
        first, frozen, adapter, last = self
        y = first(x)
        with torch.no_grad():
            z = frozen(y)
        z += adapter(y)
        return last(z)


def test_a_sequence_that_was_convolved_outside_grad_mode_may_be_added_to(plain_by_default):
    stock, ours = pair(Adapted(nn.Conv1d(8, 8, 3, padding=1) for _ in range(4)).half())
    x, seen = torch.randn(2, 8, 12, device=DEVICE).half(), []
    for model in (copy.deepcopy(stock).double(), ours, stock):
        y = model(x.to(model[0].weight.dtype))
        seen.append([y, *torch.autograd.grad(y.double().square().sum(), [model[0].weight, model[2].weight])])
    assert_as_accurate_in_float16(*seen)
