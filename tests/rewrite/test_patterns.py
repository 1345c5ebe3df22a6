"""Each spelling is fused as far as nobody could tell, and no further."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm.reference import Call
from tests.support import assert_close, assert_same_step, images, twins

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.BatchNorm2d(3), nn.BatchNorm2d(3), body

    def forward(self, x):
        return self.body(self, x * 1, x.cos())


def in_place_into_norm(m, x, r):
    y = m.a(x)
    y += r
    return y.relu_()


def in_place_into_residual(m, x, r):
    r += m.a(x)
    return r.relu(), r


def relu_as_a_statement(m, x, r):
    y = m.a(x)
    y.relu_()
    return y


def norm_escapes(m, x, r):
    y = m.a(x)
    return y.relu(), y


def sum_escapes(m, x, r):
    y = m.a(x) + r
    return y.relu(), y


def statistics_read_between(m, x, r):
    y = m.a(x)
    return (y + r * m.a.running_mean.mean()).relu()


def residual_changed_between(m, x, r):
    y = m.a(x) + r
    r += 1
    return y.relu(), r


def grad_mode_changed_between(m, x, r):
    y = m.a(x)
    with torch.no_grad():
        y = y.relu()
    return y * r


def two_users(m, x, r):
    y = m.a(x).relu()
    return (m.b(y * r) + y).relu()


def two_users_one_in_place(m, x, r):
    y = m.a(x)
    doubled = y * 2
    y += r
    return y * doubled


def two_users_one_a_view(m, x, r):
    y = m.a(x)
    y[0].mul_(2)
    return y * r


NORMS = {
    "F.relu": (lambda m, x, r: F.relu(m.a(x)), ["relu"]),
    "F.relu in place": (lambda m, x, r: F.relu(m.a(x), inplace=True), ["relu"]),
    "torch.relu": (lambda m, x, r: torch.relu(input=m.a(x)), ["relu"]),
    "F.relu_": (lambda m, x, r: F.relu_(m.a(x)), ["relu"]),
    "relu as a statement": (relu_as_a_statement, ["relu"]),
    "relu6": (lambda m, x, r: F.relu6(m.a(x)), ["relu6"]),
    "hardtanh from 0 to 6": (lambda m, x, r: F.hardtanh(m.a(x), 0.0, 6.0, True), ["relu6"]),
    "another hardtanh": (lambda m, x, r: F.hardtanh(m.a(x), 0.0, 1.0), [""]),
    "leaky": (lambda m, x, r: F.leaky_relu(m.a(x) + r, negative_slope=0.3), ["add leaky_relu"]),
    "leaky, falling": (lambda m, x, r: F.leaky_relu(m.a(x), -0.3), [""]),
    "silu": (lambda m, x, r: F.silu(m.a(x), inplace=True), ["silu"]),
    "gelu": (lambda m, x, r: F.gelu(m.a(x) + r), ["add gelu"]),
    "gelu by tanh": (lambda m, x, r: F.gelu(m.a(x), approximate="tanh"), ["gelu_tanh"]),
    "hardswish": (lambda m, x, r: F.hardswish(m.a(x)), ["hardswish"]),
    "other activation": (lambda m, x, r: F.mish(m.a(x)), [""]),
    "residual": (lambda m, x, r: (m.a(x) + r).relu(), ["add relu"]),
    "residual first": (lambda m, x, r: torch.add(r, m.a(x)).relu(), ["add relu"]),
    "residual is the input": (lambda m, x, r: m.a(x).add(x), ["add"]),
    "two norms": (lambda m, x, r: (m.a(x) + m.b(r)).relu(), ["", "add relu"]),
    "one norm twice": (lambda m, x, r: (m.a(x) + m.a(r)).relu(), ["", "add relu"]),
    "scaled residual": (lambda m, x, r: torch.add(m.a(x), r, alpha=2).relu(), [""]),
    "scalar": (lambda m, x, r: (m.a(x) + 1).relu(), [""]),
    "broadcast": (lambda m, x, r: (r[:1] + m.a(x)).relu(), [""]),
    "promotion": (lambda m, x, r: (r.double() + m.a(x)).relu(), [""]),
    "residual first, in another layout": (lambda m, x, r: r.contiguous() + m.a(x), [""]),
    "in place into the norm": (in_place_into_norm, ["add relu"]),
    "in place into the residual": (in_place_into_residual, [""]),
    "norm escapes": (norm_escapes, [""]),
    "sum escapes": (sum_escapes, ["add"]),
    "statistics read between": (statistics_read_between, [""]),
    "residual changed between": (residual_changed_between, ["add"]),
    "grad mode changed between": (grad_mode_changed_between, [""]),
    "two users": (two_users, ["relu fork", "add relu"]),
    "two users, one in place": (two_users_one_in_place, [""]),
    "two users, one a view": (two_users_one_a_view, [""]),
}


@pytest.mark.parametrize(("body", "expected"), NORMS.values(), ids=NORMS)
def test_batch_norm(body, expected, monkeypatch):
    calls, choose = [], BATCH_NORM.choose
    monkeypatch.setattr(BATCH_NORM, "choose", lambda args: calls.append(Call(*args)) or choose(args))

    assert_same_step(*twins(Layers(body)), images(2, 3, 4, 4))

    fused = [
        ["add"] * (call.residual is not None) + [call.activation] * bool(call.activation) + ["fork"] * call.fork
        for call in calls
    ]
    assert list(map(" ".join, fused)) == expected
    assert all(call.batches is not None for call in calls)


class Frozen(nn.Module):
    def __init__(self, eps):
        super().__init__()
        frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d
        self.convs, self.norms = (
            nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3)),
            nn.ModuleList(frozen(3, eps) for _ in range(3)),
        )
        for buffer in self.buffers():
            buffer.uniform_(0.5, 2)

    def forward(self, x):
        x = F.max_pool2d(self.norms[0](self.convs[0](x)).relu_(), 3, 2, 1)
        y = self.norms[1](self.convs[1](x)).relu_()
        return (self.norms[2](self.convs[2](y)) + x).relu()


@pytest.mark.parametrize("eps", [1e-5, 0.0])
def test_frozen_batch_norm(eps, launches):
    assert_same_step(*twins(Frozen(eps)), images())
    assert launches == ["normalize"] * 3 + ["input_gradient"] * 3


def test_frozen_buffers_may_be_rewritten_before_backward():
    def call(model, x):
        y = model(x)
        for buffer in model.buffers():
            buffer.mul_(2)
        return y

    assert_same_step(*twins(Frozen(1e-5)), images(), call)


def test_a_size_that_is_multiplied_in_place_keeps_its_value():
    def body(m, x, r):
        count = x.shape[0]
        count *= r.sum()
        return count, m.a(x) / x.shape[0]

    stock, ours = twins(Layers(body))
    for batch in (2, 3):
        assert_same_step(stock, ours, images(batch, 3, 2, 2))


def test_frozen_batch_norm_promotes_under_autocast(launches):
    stock, ours = twins(Frozen(1e-5))
    x = images()
    with torch.autocast(x.device.type, torch.float16):
        torch.testing.assert_close(ours(x), stock(x), rtol=5e-3, atol=5e-3, check_stride=True)
    assert launches == ["normalize"] * 3


def test_frozen_batch_norm_in_float16_is_widened_by_autocast():
    def root(x):
        with torch.autocast("cpu", enabled=False):
            return x.float().rsqrt()

    (stock, ours), x = twins(Frozen(1e-5).norms[0].half()), images().half()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("rsqrt", root, "AutocastCPU")  # as on a GPU
        with torch.autocast(x.device.type, torch.float16):
            found, expected = ours(x), stock(x)
    assert found.dtype == expected.dtype == torch.float32
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3)


class Aliased(nn.BatchNorm2d):
    def forward(self, x, r):
        y = super().forward(x)
        r.relu_()
        return y + r


def test_inputs_that_share_memory_only_after_tracing():
    stock, ours = twins(Aliased(3))
    ours(images(), images())
    x = images()
    assert_close(*(model(v, v[:]) for model, v in ((ours, x.clone()), (stock, x.clone()))))


POOLS = {
    "keywords": lambda m, x, r: F.max_pool2d(input=x, ceil_mode=True, kernel_size=3),
    "torch": lambda m, x, r: torch.max_pool2d(x, [2, 3], [], 1),
    "indices": lambda m, x, r: F.max_pool2d(x, 2, return_indices=True),
    "with_indices": lambda m, x, r: F.max_pool2d_with_indices(x, 2),
    "one dimension": lambda m, x, r: F.avg_pool1d(x.flatten(2), 3, count_include_pad=False),
    "three dimensions": lambda m, x, r: F.max_pool3d(x.unsqueeze(2), (1, 2, 2)),
    "lp": lambda m, x, r: F.lp_pool2d(x, 2, 2),
    "adaptive": lambda m, x, r: F.adaptive_avg_pool2d(x, (None, 3)),
    "adaptive max": lambda m, x, r: F.adaptive_max_pool2d(x, 3),
    "torch's adaptive max has indices": lambda m, x, r: torch.adaptive_max_pool1d(x.flatten(2), 3),
    "global window": lambda m, x, r: F.max_pool2d(x, x.shape[2:]),
    "global mean": lambda m, x, r: x.mean((2, 3), keepdim=True),
    "global mean, as in NumPy": lambda m, x, r: torch.mean(x, axis=[-1, -2], keepdims=True),
    "global mean, flattened": lambda m, x, r: x.flatten(2).mean(-1),
    "global amax": lambda m, x, r: x.clamp(max=0.5).amax(dim=(-2, -1)),
}


@pytest.mark.parametrize("body", POOLS.values(), ids=POOLS)
def test_pooling(body, launches):
    assert_same_step(*twins(Layers(body)), images(2, 3, 4, 4))
    assert [name.split("_")[1] for name in launches] == ["forward", "backward"]


def test_other_reductions_stay(launches):
    model = Layers(lambda m, x, r: (x.mean(), x.mean(1), x.mean((1, 2, 3)), x.amax(3), torch.mean(x, dtype=torch.half)))
    assert_same_step(*twins(model), images(2, 3, 4, 4))
    assert not launches


JOINS = {
    "cat": lambda m, x, r: torch.cat([x, r, x], 1),
    "keywords": lambda m, x, r: torch.concatenate(tensors=(x, r), axis=-1),
    "chunks": lambda m, x, r: torch.concat(x.chunk(3, 1)[::-1], dim=1),
    "stack": lambda m, x, r: torch.stack([x, r]),
}


@pytest.mark.parametrize("body", JOINS.values(), ids=JOINS)
def test_joining(body, launches):
    assert_same_step(*twins(Layers(body)), images(2, 3, 4, 4))
    assert launches == ["join_columns"]


class Convolves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Conv2d(3, 4, 1)
        self.depthwise = torch.nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect")
        self.along = torch.nn.Conv1d(4, 4, 3, padding="same", groups=4, bias=False)

    def forward(self, x):
        x = self.depthwise(self.dense(x))
        return F.conv2d(x, self.depthwise.weight, groups=x.shape[1], stride=2), self.along(x[..., 0])


def test_grouped_convolutions(launches):
    assert_same_step(*twins(Convolves()), images(2, 3, 4, 4))
    assert launches.count("combine_weights") == 3
