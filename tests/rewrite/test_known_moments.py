"""A group norm takes its moments from the dense convolution before it, where they are still true."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hotops
from hotops.ops.dense import rule
from hotops.ops.group_norm import candidates
from hotops.rewrite import layout
from hotops.rewrite.model import graph_caches
from hotops.runtime.layouts import channels_last_strides, exactly_strided
from tests.rewrite import pretend_graphs
from tests.support import DEVICE, assert_as_accurate_in_float16

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]

MERGE, OWN_PASS = "merge_sample_moments", "partial_channel_moments"


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(rule, "convolving", lambda *_, **__: 100)
    monkeypatch.setattr(rule, "LEAST_FOR_STATISTICS", 0)
    monkeypatch.setattr(candidates, "HOPELESS_LOOP", 0)
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    monkeypatch.setattr("hotops.ops.dense.statistics.MAX_PADDING", 100)


class Pair(nn.Module):
    def __init__(self, conv, norm, body=lambda m, x: F.silu(m.norm(m.conv(x)))):
        super().__init__()
        self.conv, self.norm, self.body = conv, norm, body

    def forward(self, x):
        return self.body(self, x)


def usual(*body):
    return Pair(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), *body)


def in_half(model, shape, contiguous=False):
    x = torch.randn(shape, device=DEVICE).half()
    if contiguous:
        return model.to(DEVICE).half(), x
    memory_format = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return model.to(DEVICE).half().to(memory_format=memory_format), exactly_strided(x, channels_last_strides(shape))


def step(model, x, learns=True):
    leaf = x.to(model.conv.weight.dtype, copy=True).requires_grad_(learns)
    with torch.set_grad_enabled(learns):
        y = model(leaf)
    weights = torch.arange(y.numel(), device=DEVICE).view(y.shape) % 7 - 3
    grads = torch.autograd.grad((y * weights).sum(), [leaf, *model.parameters()]) if learns else ()
    return [y, *(each.contiguous() for each in grads), *(each for each in model.buffers() if each.dim())]


def check(model, shape=(2, 8, 5, 7), learns=True, contiguous=False):
    stock, x = in_half(model, shape, contiguous)
    models = copy.deepcopy(stock).double(), hotops.accelerate(copy.deepcopy(stock)), stock
    assert_as_accurate_in_float16(*(step(each, x, learns) for each in models))


def instance(rank, **options):
    return getattr(nn, f"InstanceNorm{rank}d")(8, affine=True, **options)


PAIRS = {
    "image": lambda: (usual(), (3, 8, 5, 7)),
    "strided": lambda: (Pair(nn.Conv2d(8, 8, 3, 2, bias=False), instance(2, track_running_stats=True)), (2, 8, 9, 11)),
    "transposed": lambda: (Pair(nn.ConvTranspose2d(8, 8, 3, 2), nn.GroupNorm(1, 8)), (2, 8, 3, 4)),
    "volume": lambda: (Pair(nn.Conv3d(2, 8, 3, padding=1, bias=False), instance(3)), (2, 2, 3, 5, 3)),
}


@pytest.mark.parametrize(("name", "learns"), [*((name, True) for name in PAIRS), ("volume", False)])
def test_the_norm_makes_no_pass_of_its_own(name, learns, launches):
    check(*PAIRS[name](), learns)
    assert (MERGE in launches, OWN_PASS in launches) == (True, False)


def shifted(m, x):
    return m.norm(m.conv(x) + x[:, :, :1, :1])


def skipped(m, x):
    y = m.conv(x) + x
    return m.norm(y) * y


def overwritten(m, x):
    y = m.conv(x)
    y[:, :2].mul_(3)
    return m.norm(y)


@pytest.mark.parametrize(("body", "is_known"), [(shifted, True), (skipped, True), (overwritten, False)])
def test_the_moments_are_of_what_the_norm_reads(body, is_known, launches):
    check(usual(body), learns=False)
    assert (MERGE in launches, OWN_PASS in launches) == (is_known, not is_known)


def shortcut_first(m, x):
    x = x * 2 + 1
    return m.conv(x) + F.silu(m.norm(x))


def gated(m, x):
    x = x * 2 + 1
    return F.silu(m.norm(m.conv(x))) * x


@pytest.mark.parametrize(("body", "is_known"), [(shortcut_first, False), (gated, True)])
@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 8), lambda: nn.BatchNorm2d(8)], ids=["group", "batch"])
def test_a_convolution_that_hands_its_input_on(norm, body, is_known, launches):
    check(Pair(nn.Conv2d(8, 8, 3, padding=1, bias=False), norm(), body))
    assert "convolve_dense" in launches
    assert (MERGE in launches or "merge_tile_moments" in launches) == is_known


def test_a_contiguous_model_is_served_too(launches):
    model = usual(lambda m, x: m.conv(m.norm(m.conv(x))))
    check(model, learns=False, contiguous=True)
    assert (launches.count(MERGE), OWN_PASS in launches) == (1, False)


def test_a_far_mean_costs_no_accuracy(launches):
    stock, x = in_half(usual(lambda m, x: (y := m.conv(x), m.norm(y))), (2, 8, 9, 41))
    nn.init.constant_(stock.conv.bias, 500)
    with torch.no_grad():
        y, found = hotops.accelerate(stock)(x)
    assert (MERGE in launches, OWN_PASS in launches) == (True, False)
    torch.testing.assert_close(found, F.group_norm(y.double().contiguous(), 2).half(), rtol=1e-3, atol=2e-4)


def test_a_norm_of_one_launch_asks_for_nothing(launches, monkeypatch):
    monkeypatch.setattr(candidates, "HOPELESS_LOOP", 1024)
    check(usual(), (2, 8, 3, 3), learns=False)
    assert {"convolve_dense", "normalize_groups"} <= {*launches}
    assert MERGE not in launches


def test_a_replayed_step_is_the_same(launches, monkeypatch):
    if DEVICE.type != "cuda":
        pretend_graphs.install(monkeypatch)
    model, x = in_half(usual(skipped), (2, 8, 5, 7))
    plain, replayed = (hotops.accelerate(copy.deepcopy(model), graphs=each) for each in (False, True))
    with hotops.backend("triton" if DEVICE.type == "cuda" else "torch"):  # the stand-in cannot see kernels
        for offset in range(4):
            assert all(map(torch.equal, step(replayed, x + offset), step(plain, x + offset)))
    assert graph_caches(replayed)[0].recordings()
    assert (MERGE in launches, OWN_PASS in launches) == (DEVICE.type == "cuda", False)
