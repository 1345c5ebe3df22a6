"""Group norms, biases, resizing and sequences, as diffusion, medical and audio networks have them."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hotops
from hotops.ops.group_norm import MODELS_GROUP_NORM
from hotops.ops.pointwise import POINTWISE
from hotops.ops.upsample import UPSAMPLE
from hotops.rewrite import layout
from hotops.rewrite.patterns import bias
from hotops.runtime.layouts import channels_last_strides
from tests.support import DEVICE, assert_as_accurate_in_float16, assert_same_step, images

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]

LAYOUTS = pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    monkeypatch.setattr(bias, "_adds_its_bias_apart", lambda _: True)
    monkeypatch.setattr(bias, "MIN_ELEMENTS", 0)


@pytest.fixture
def calls(monkeypatch):
    """What has run a kernel. One whose input was contiguous says so."""
    seen = []
    for operator in (POINTWISE, MODELS_GROUP_NORM, UPSAMPLE):

        def choose(args, operator=operator, choose=operator.choose):
            choice = choose(args)
            assert choice.name.startswith("triton"), choice.reason
            x = args[0][0] if operator is POINTWISE else args[0]
            seen.append(operator.describe(*args) + " contiguous" * (x.stride(1) > 1))
            return choice

        monkeypatch.setattr(operator, "choose", choose)
    return seen


class Layers(nn.Module):
    """`body` has the convolutions `a` and `b`, and its result goes through a third."""

    def __init__(self, body, conv=nn.Conv2d, width=8):
        super().__init__()
        self.a, self.b, self.last = conv(8, 8, 3, padding=1), conv(8, 8, 3, padding=1), conv(width, 4, 3, bias=False)
        self.group, self.instance = nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)
        self.tracked, self.time = nn.InstanceNorm2d(8, track_running_stats=True), nn.Linear(8, 16)
        self.body = body
        for parameter in (*self.group.parameters(), *self.instance.parameters()):
            nn.init.normal_(parameter)

    def embedding(self, x):
        return self.time(x[:, :, 0, 0])[:, :, None, None].chunk(2, 1)

    def forward(self, x):
        y, *others = result if isinstance(result := self.body(self, x), tuple) else (result,)
        return self.last(y), *others


def check(model, memory_format=torch.channels_last, shape=(2, 8, 4, 6)):
    model = model.to(DEVICE, memory_format=memory_format)
    x = torch.randn(shape, device=DEVICE).contiguous(memory_format=memory_format)
    assert_same_step(model, hotops.accelerate(copy.deepcopy(model)), x)


def diffusion_block(m, x):
    x = m.a(x)
    h = m.b(F.silu(m.group(x))) + m.embedding(x)[0]
    return (x.contiguous() + m.a(F.dropout(F.silu(m.group(h)), 0.0))) / 1.5


def scale_and_shift(m, x):
    scale, shift = m.embedding(x)
    return F.silu(m.group(m.a(x)) * (1 + scale) + shift)


def medical_block(m, x):
    x = F.leaky_relu(m.instance(m.a(x)), 0.1, inplace=True)
    y = m.instance(m.b(x))
    y += x
    return torch.cat([F.leaky_relu(y, 0.1, inplace=True), x], 1)[:, 4:12]


def idle_dropouts(m, x):
    x = F.leaky_relu(F.dropout(m.instance(m.a(x)), 0.0), 0.1, inplace=True)
    return F.relu(F.dropout2d(m.group(m.b(x)), 0.5, training=False))


def attention(m, x):
    x = m.b(m.a(x))
    tokens = m.group(x.view(2, 8, 24).transpose(1, 2).transpose(1, 2)).transpose(1, 2)
    return m.time(tokens)[..., :8].contiguous().transpose(1, 2).reshape(x.shape) + x


FUSED = {
    idle_dropouts: ["bias+instance_norm+leaky_relu", "bias+group_norm+relu"],
    diffusion_block: ["bias", "group_norm+silu", "bias+group_norm+silu", "bias+add+div"],
    scale_and_shift: ["bias+group_norm+scale+add+silu"],
    medical_block: ["bias+instance_norm+leaky_relu", "bias+instance_norm+add+leaky_relu"],
}


@LAYOUTS
@pytest.mark.parametrize("body", FUSED, ids=lambda body: body.__name__)
def test_blocks_are_fused_and_run_channels_last(body, memory_format, calls):
    check(Layers(body), memory_format)
    assert calls == FUSED[body]


def test_attention_leaves_the_layout_alone(calls):
    check(Layers(attention))
    assert calls == ["bias", "bias", "group_norm"]


def test_running_statistics_move_and_are_then_used(calls, launches):
    stock = Layers(lambda m, x: m.tracked(m.a(x)).relu()).to(DEVICE, memory_format=torch.channels_last)
    ours, x = hotops.accelerate(copy.deepcopy(stock)), images(2, 8, 4, 6)
    assert_same_step(stock, ours, x)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x), stock.eval()(x), rtol=1e-4, atol=1e-4)
    assert calls == ["bias", "instance_norm+relu", "bias"]
    assert launches[-1] == "normalize"


def test_stored_statistics_need_no_eps():
    stock, x = Layers(lambda m, x: m.tracked(m.a(x))).to(DEVICE).eval(), images(2, 8, 4, 6)
    stock.tracked.eps = 0.0
    with torch.no_grad():
        torch.testing.assert_close(hotops.accelerate(copy.deepcopy(stock))(x), stock(x), rtol=1e-4, atol=1e-4)


def test_stored_statistics_are_applied_before_the_input_is_overwritten():
    stock = Layers(lambda m, x: m.tracked(y := x * 2) + y.relu_()).to(DEVICE).eval()
    x = images(2, 8, 4, 6).contiguous()
    with torch.no_grad():
        torch.testing.assert_close(hotops.accelerate(copy.deepcopy(stock))(x), stock(x), rtol=1e-4, atol=1e-4)


def input_overwritten(m, x):
    y = x * 2
    z = m.instance(y)
    return z + y.mul_(3)


def shifted_input_overwritten(m, x):
    y = x * 2
    z = m.group(y + m.embedding(x)[0])
    return z * y.add_(1)


def residual_overwritten(m, x):
    residual = m.b(x)
    y = F.silu(m.group(m.a(x)) + residual)
    return y + residual.mul_(2)


def copy_overwritten(m, x):
    y = m.a(x)
    return m.b(y.contiguous().mul_(2)) + y


def view_overwritten(m, x):
    y = m.b(m.a(x))
    y.view(2, 8, 24).mul_(2)
    return y


def sum_overwritten(m, x):
    y = m.a(x) + m.b(x)
    y[:, :2].mul_(-2)
    return F.leaky_relu(y) + y


NOTICED = [
    input_overwritten, shifted_input_overwritten, residual_overwritten, copy_overwritten, view_overwritten,
    sum_overwritten,
    lambda m, x: F.leaky_relu(m.group(m.a(x)) + x).mul_(2),
    lambda m, x: F.relu6(m.a(x)).mul_(2),
    lambda m, x: (y := m.instance(m.a(x)), y, m.group(m.b(y))),
    lambda m, x: (y := m.a(x), m.instance(y).view(2, -1), x.contiguous() + m.b(y), m.b(x.contiguous()) + y),
    lambda m, x: F.dropout(m.instance(m.a(x)), 0.5),
]  # fmt: skip


@pytest.mark.grid
@LAYOUTS
@pytest.mark.parametrize("body", NOTICED, ids=lambda body: body.__name__)
def test_what_a_program_could_notice_stays(body, memory_format, calls):
    if body is input_overwritten and memory_format is torch.contiguous_format:
        pytest.skip("PyTorch saves that input too")
    check(Layers(body), memory_format)
    assert calls


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up = nn.Conv1d(16, 8, 3, padding="same"), nn.ConvTranspose1d(8, 8, 4, 2, 1, output_padding=1)
        self.blocks = nn.ModuleList(nn.Conv1d(8, 8, 3, dilation=each, padding=each) for each in (1, 3, 2))
        self.last = nn.Conv1d(8, 2, 5, stride=2)

    def forward(self, x):
        x = self.up(F.leaky_relu(self.first(x.transpose(1, 2)), 0.1))
        total = self.blocks[0](F.leaky_relu(x, 0.1)) + x
        y = self.blocks[1](F.leaky_relu(x, 0.1)) + x
        total += self.blocks[2](F.leaky_relu(y, 0.2)) + y
        return self.last(total / 2)


@pytest.mark.parametrize("trains", [False, True])
def test_sequences_run_channels_last_where_that_is_faster(trains, calls, monkeypatch):
    def step(model):
        with torch.set_grad_enabled(trains):
            y = model(x.to(model.first.weight.dtype))
        return y, *(torch.autograd.grad(y.double().square().sum(), model.up.weight) if trains else ())

    def as_image(*args):
        made.append(original(*args))
        return made[-1]

    made, original = [], layout.as_image
    monkeypatch.setattr(layout, "as_image", as_image)
    model, x = Vocoder().to(DEVICE, torch.float16), torch.randn(2, 40, 16, device=DEVICE).half()
    models = copy.deepcopy(model).double(), hotops.accelerate(copy.deepcopy(model), graphs=False), model
    assert_as_accurate_in_float16(*map(step, models))

    assert calls[-1] == "bias contiguous"  # it has too few channels
    assert all(each.stride() == channels_last_strides(each.shape) for each in made)
    columns = [each.shape[3] == 1 for each in made[1::2]]
    assert not any(columns) if trains else columns == [False, False, False, True, True]


def decoder(m, x):
    skip = m.a(x)
    return torch.cat([skip, F.interpolate(m.b(F.avg_pool2d(skip, 2)), skip.shape[2:], mode="bilinear")], 1)


@LAYOUTS
def test_resizing_writes_into_its_cat(memory_format, calls, launches):
    check(Layers(decoder, width=16), memory_format)
    assert calls == ["bias", "bias", "upsample+cat"]
    assert launches.count("resize") == 2


def resized_block(m, x):
    return F.interpolate(m.b(F.silu(m.group(m.a(x)))), scale_factor=2.0)


@pytest.mark.parametrize(("method", "side"), [("add_", 4), ("add_", 1), ("mul_", 1)])
def test_a_wider_operand_does_not_widen_a_call_in_place(method, side, calls):
    def body(m, x):
        wide = x[:, :, :side, :side].float()
        return x, getattr(m.instance(x), method)(wide)

    stock, x = Layers(body).to(DEVICE).half(), images(2, 8, 4, 4, dtype=torch.float16)
    models = copy.deepcopy(stock).double(), hotops.accelerate(copy.deepcopy(stock)), stock
    assert_as_accurate_in_float16(*(each(x.to(each.a.weight.dtype))[1:] for each in models))
    assert any("instance_norm" in each for each in calls)


@LAYOUTS
def test_autocast(memory_format, calls):
    def step(model):
        dtype = model.a.weight.dtype
        with torch.autocast(DEVICE.type, torch.float16, enabled=dtype is torch.float32):
            (y,) = model(x.to(dtype))
        used = [model.a.weight, model.a.bias, model.b.bias, *model.group.parameters()]
        return y, *torch.autograd.grad(y.double().square().sum(), used)

    model = Layers(resized_block).to(DEVICE, memory_format=memory_format)
    x = images(2, 8, 4, 6).contiguous(memory_format=memory_format)
    models = copy.deepcopy(model).double(), hotops.accelerate(copy.deepcopy(model)), model
    assert_as_accurate_in_float16(*map(step, models))
    assert calls == ["bias+group_norm+silu", "bias", "upsample"]


def test_sizes_may_change(calls):
    model = Layers(lambda m, x: decoder(m, diffusion_block(m, x)), width=16).to(DEVICE)
    ours = hotops.accelerate(copy.deepcopy(model))
    for shape in [(2, 8, 4, 6), (3, 8, 6, 4), (2, 8, 5, 7)]:
        calls.clear()
        assert_same_step(model, ours, torch.randn(shape, device=DEVICE))
        assert calls == [*FUSED[diffusion_block], "bias", "bias", "upsample+cat"]


def test_explain_names_them():
    model = Layers(resized_block).to(DEVICE, memory_format=torch.channels_last)
    report = json.loads(hotops.explain(model, images(2, 8, 4, 6)).to_json())
    found = [(each["layer"], each["operator"]) for each in report["calls"]]
    assert found == [("group", "bias+group_norm+silu"), ("b", "bias"), ("(model)", "upsample")]


@LAYOUTS
def test_a_model_may_call_the_public_function(memory_format, launches):
    model = Layers(lambda m, x: (y := hotops.functional.group_norm_act(m.a(x), 2, activation="silu"), y))
    check(model, memory_format)
    assert launches.count("normalize_groups") == 2  # one for each twin
