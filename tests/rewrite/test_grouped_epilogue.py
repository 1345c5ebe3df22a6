"""In inference a grouped convolution's kernel applies the norm and the activation after it, if nobody could tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import hotops
from hotops.ops.conv.passes import FORWARD
from hotops.ops.pointwise import POINTWISE
from hotops.rewrite import layout
from hotops.rewrite.patterns import pointwise
from hotops.tuner import choosing, host_cost, state
from hotops.tuner.entry import FULL
from tests.support import DEVICE, assert_as_accurate_in_float16, images
from tests.tuner.support import entries

pytestmark = pytest.mark.filterwarnings("error:hotops")

CONV, NORM, REGION = "convolve_sliding", "normalize", "region_forward"


def normalized(m, x):
    return F.silu(m.norm(m.conv(x)), inplace=True)


def activated(m, x):
    return F.silu(m.conv(x), inplace=True)


class Layer(nn.Module):
    def __init__(self, body=normalized, groups=8, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(8, 8, 3, padding=1, groups=groups), norm(8), body
        for each in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(each, 0.5, 2)
        self.eval()

    def forward(self, x):
        return self.body(self, x)


def triplets(model, memory_format=torch.channels_last):
    """In float64, accelerated, and as it is."""
    model = model.to(DEVICE, memory_format=memory_format)
    return copy.deepcopy(model).double(), hotops.accelerate(copy.deepcopy(model)), model


def assert_as_accurate(models, x=None, mode=torch.no_grad, dtype=torch.float16, backend="triton"):
    x = images(2, 8, 4, 5) if x is None else x
    with mode(), torch.autocast(DEVICE.type, dtype, enabled=dtype is not None), hotops.backend(backend):
        found = [[each(x.to(next(each.parameters()).dtype)), *each.buffers()] for each in models]
    assert_as_accurate_in_float16(*found)


@pytest.fixture
def any_size_is_a_region(monkeypatch):
    monkeypatch.setattr(pointwise, "is_large", lambda _: True)


@pytest.fixture
def vendor_wins(monkeypatch):
    """And every other operator takes its kernel."""
    monkeypatch.setattr(choosing, "best_known", lambda task: None)
    monkeypatch.setattr(choosing, "_is_unmeasured", lambda _: False)
    monkeypatch.setattr(host_cost, "pays_eagerly", lambda *_: True)
    monkeypatch.setattr(FORWARD, "prefers_pytorch", lambda _: "it wins")
    monkeypatch.setattr(POINTWISE, "prefers_pytorch", lambda _: None)
    state.reconsider_choices()
    yield
    state.reconsider_choices()


@pytest.mark.parametrize(
    ("body", "groups", "mode"),
    [
        (normalized, 8, torch.inference_mode),
        (normalized, 2, torch.no_grad),
        (lambda m, x: m.norm(m.conv(x)), 8, torch.no_grad),
    ],
)
def test_one_kernel_does_it_all(body, groups, mode, launches):
    assert_as_accurate(triplets(Layer(body, groups)), mode=mode)
    assert launches == [CONV]


def test_a_small_activation_is_taken_from_pytorch(launches):
    models = triplets(Layer(lambda m, x: F.leaky_relu_(m.conv(x), 0.3)))
    assert_as_accurate(models)
    assert launches == [CONV]
    with torch.no_grad(), hotops.backend("triton"):
        assert "conv2d+leaky_relu" in str(hotops.explain(models[2], images(2, 8, 4, 5)))


def test_an_activation_is_taken_from_its_region(any_size_is_a_region, launches):
    assert_as_accurate(triplets(Layer(activated)))
    assert launches == [CONV]


def test_a_longer_region_keeps_it(any_size_is_a_region, launches):
    assert_as_accurate(triplets(Layer(lambda m, x: activated(m, x) * x)))
    assert launches == [CONV, REGION]


@pytest.mark.parametrize(("body", "kernel"), [(normalized, NORM), (activated, REGION)])
def test_after_the_vendors_convolution_they_keep_their_kernels(
    body, kernel, any_size_is_a_region, vendor_wins, launches
):
    models = triplets(Layer(body))
    for _ in range(2):
        assert_as_accurate(models, backend="auto")
    assert launches == [kernel] * 2


def test_it_runs_the_candidate_that_is_stored_for_the_forward_pass(vendor_wins, launches, monkeypatch):
    def best_known(task):
        return (task.entry(FULL, choice="triton-sweep"), "tuned") if task.operator is FORWARD else None

    monkeypatch.setattr(choosing, "best_known", best_known)
    assert_as_accurate(triplets(Layer()), backend="auto")
    assert launches == ["convolve_direct"]


def test_a_contiguous_model_is_fused_where_it_is_turned(launches, monkeypatch):
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    model = nn.Sequential(*(Layer() for _ in range(3)))
    assert_as_accurate(triplets(model, torch.contiguous_format), images(2, 8, 4, 5).contiguous())
    assert [name for name in launches if name.startswith(("convolve", NORM))] == [CONV] * 3


def test_sequences(launches):
    model = nn.Sequential(nn.Conv1d(8, 8, 3, padding="same", groups=8), nn.BatchNorm1d(8), nn.SiLU()).eval()
    assert_as_accurate(triplets(model, torch.contiguous_format), torch.randn(2, 8, 12, device=DEVICE))
    assert launches == ["convolve_direct"]


def test_it_follows_the_mode_the_statistics_and_autocast(launches):
    models = triplets(Layer())
    for training, dtype in (False, torch.float16), (True, torch.float16), (False, torch.float16), (False, None):
        launches.clear()
        assert_as_accurate([each.train(training) for each in models], dtype=dtype)
        assert launches[0] == CONV
        assert (len(launches) > 1) == training


@pytest.mark.parametrize("learner", ["conv", "norm"])
def test_a_gradient_keeps_them_apart(learner, launches):
    models = triplets(Layer().requires_grad_(False))
    assert_as_accurate(models, mode=torch.enable_grad)
    assert launches == [CONV]
    for each in models:
        getattr(each, learner).bias.requires_grad_()
    assert_as_accurate(models, mode=torch.enable_grad)
    assert launches == [CONV, CONV, NORM]


@pytest.mark.parametrize(("dtype", "expected"), [(None, [CONV]), (torch.float16, [CONV, NORM])])
def test_a_frozen_norm_is_fused_unless_it_widens(dtype, expected, launches):
    assert_as_accurate(triplets(Layer(norm=FrozenBatchNorm2d)), dtype=dtype)
    assert launches == expected


def read_twice(m, x):
    z = m.conv(x)
    return torch.maximum(m.norm(z), z)


def with_a_residual(m, x):
    shortcut = m.conv(x * 2)
    return (m.norm(m.conv(x)) + shortcut).relu()


def input_overwritten(m, x):
    x = x * 2
    z = m.conv(x)
    x.add_(1)
    return m.norm(z)


def output_overwritten(m, x):
    z = m.conv(x)
    z[:, 0] = 1
    return m.norm(z)


def autocast_ends_between(m, x):
    z = m.conv(x)
    with torch.autocast(x.device.type, enabled=False):
        return m.norm(z)


def one_pixel(m, x):
    return m.norm(F.conv2d(x[..., :3, :3], m.conv.weight, groups=8))


@pytest.mark.parametrize(
    "body", [read_twice, with_a_residual, input_overwritten, output_overwritten, autocast_ends_between, one_pixel]
)
def test_what_could_tell_keeps_them_apart(body, launches):
    assert_as_accurate(triplets(Layer(body)))
    assert NORM in launches


def test_a_hook_sees_the_convolutions_output(launches):
    models, seen = triplets(Layer()), []
    for each in models:
        each.conv.register_forward_hook(lambda *args: seen.append([args[2]]))
    assert_as_accurate(models)
    assert_as_accurate_in_float16(*seen)
    assert launches == [CONV, NORM]


def test_explain_names_the_fusion_and_misses_no_layer():
    with torch.no_grad(), hotops.backend("triton"):
        report = str(hotops.explain(triplets(Layer())[2], images(2, 8, 4, 5)))
    assert "conv   conv2d+batch_norm+silu  2x8x4x5 float32  triton" in report
    assert "In no captured graph" not in report


def test_tuning_stores_results_for_its_steps(results_path):
    with torch.no_grad():
        hotops.tune(triplets(Layer())[2], images(1, 8, 2, 3), budget=600)
    assert {each["operator"] for each in entries(results_path)} == {"conv_forward", "batch_norm"}
