"""Which regions are found, and that a program cannot tell."""

import ast
import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import stochastic_depth

import hotops
from hotops.ops.core.codegen import copies
from hotops.ops.pointwise import POINTWISE
from hotops.rewrite import layout, weights
from hotops.rewrite.backend import rewrite
from hotops.rewrite.capture import Capture
from hotops.rewrite.patterns import bias, splits, terms
from hotops.rewrite.replay import stages
from hotops.tuner.host_cost import is_replayed, replayed
from tests.support import DEVICE, assert_as_accurate_in_float16, assert_close, assert_same_step, images, outcome

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    monkeypatch.setattr(bias, "_adds_its_bias_apart", lambda _: True)
    monkeypatch.setattr(bias, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(terms, "MIN_ELEMENTS", 100)
    monkeypatch.setattr(splits, "MIN_ELEMENTS", 100)


@pytest.fixture
def regions(monkeypatch, plain_by_default):
    """Those that have run. One that had no kernel says why."""
    seen, call = [], type(POINTWISE).__call__

    def spy(operator, *args):
        choice = operator.choose(args)
        seen.append(operator.describe(*args) + f": {choice.reason}" * (not choice.name.startswith("triton")))
        return call(operator, *args)

    monkeypatch.setattr(type(POINTWISE), "__call__", spy)
    return seen


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(8, 8, 1, bias=False) for _ in range(3))
        self.biased, self.half_wide, self.linear = nn.Conv2d(8, 8, 1), nn.Conv2d(4, 4, 1, bias=False), nn.Linear(8, 8)
        self.scale, self.shift = nn.Parameter(torch.randn(8, 1, 1)), nn.Parameter(torch.randn(8))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def twins(body, memory_format=torch.channels_last):
    model = Layers(body).to(DEVICE, memory_format=memory_format)
    return model, hotops.accelerate(copy.deepcopy(model))


def squeeze_and_excite(m, x):
    x = m.a(x)
    return m.c(x * m.b(x.mean((2, 3), keepdim=True)).sigmoid())


def global_response(m, x):
    x = F.dropout(F.gelu(m.linear(m.a(x).permute(0, 2, 3, 1))), 0.0)
    norms = x.norm(p=2, dim=(1, 2), keepdim=True)
    shares = norms / (norms.mean(dim=-1, keepdim=True) + 1e-6)
    return x + torch.addcmul(m.shift.view(1, 1, 1, -1), m.scale.view(1, 1, 1, -1), x * shares)


def layer_scale(m, x):
    y = stochastic_depth(m.scale * m.linear(m.a(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2), 0.3, "row")
    y += x
    return m.b(y), m.c(x) + torch.rand_like(x)


def dense_block(m, x):
    x = F.leaky_relu(m.biased(x), 0.2)
    return torch.cat([x, m.a(x)], 1), torch.cat([m.b(x), x], 1)


def scaled_residual(m, x):
    x = x + 0.2 * m.biased(x)
    return torch.cat([m.b(F.leaky_relu(x, 0.1)), m.a(x)], 1)


def halves(m, x):
    first, second = m.a(x).chunk(2, 1)
    return torch.cat([first, second, second + m.half_wide(second)], 1)


def overwrites_what_another_reads(m, x):
    x = m.a(x)
    view = x[:, :4]
    x *= 2
    return x + 1 - m.scale, view


def overwrites_an_operand_meanwhile(m, x):
    x = m.a(x)
    y = x * 2 + 1
    x.relu_()
    return y - m.scale - 1, x


def leaves_grad_mode(m, x):
    y = m.a(x) * 2 + 1
    with torch.no_grad():
        z = y * 3 + 1
    return y * z - 1


def overwrites_outside_grad_mode(m, x):
    y = m.a(x) * 2 + 1
    with torch.no_grad():
        y.add_(0.5).tanh_()
    return m.b(y), m.c(y), m.a(y)


def gains_a_gradient_later(m, x):
    y = m.a(x)
    with torch.no_grad():
        z = y * 2 + 1
    z += m.b(y)
    return z


def overwrites_a_result(m, x):
    y = F.leaky_relu(m.a(x) + m.b(x))
    y[:, 0] = 0
    return y


def overwrites_an_input_afterwards(m, x):
    x = m.a(x)
    y = F.silu(x + m.scale)
    x[:, 0] = 0
    return y, x


def overwrites_what_only_a_statistic_saved(m, x):
    y = m.a(x) * 2 + 1
    statistic = y.abs().mean((2, 3))
    y.relu_()
    return y + statistic.detach()[..., None, None]


def like_activations(m, x):
    x = m.a(x)
    return torch.cat([m.b(F.silu(x)), m.c(F.silu(x)), m.a(F.gelu(x))], 1)


def reciprocals(m, x):
    y = m.a(x).abs() + 1
    return torch.div(2, y) * 3 + 2 / y


def snake(m, x):
    x = m.biased(x)
    return m.a(x + (m.scale.abs() + 1).reciprocal() * torch.sin(m.scale * x).pow(2))


def learnt_slopes(m, x):
    return F.prelu(m.biased(x), m.shift) + F.prelu(m.a(x), m.shift[:1])


def computed_bias(m, x):
    return F.leaky_relu(F.conv2d(x, m.a.weight, m.shift * 2)) * 1.4


def computed_slopes(m, x):
    return F.prelu(m.a(x), m.shift.abs())


def exponentials(m, x):
    return F.elu(m.biased(x), 0.5), F.elu(m.a(x) + x, inplace=True)


REGIONS = {
    snake: ["bias+mul+sin+square+mul+add"],
    learnt_slopes: ["bias+prelu+prelu+add"],
    computed_bias: ["bias+leaky_relu+mul"],
    computed_slopes: ["prelu"],
    exponentials: ["bias+elu"],
    squeeze_and_excite: ["mean+fork", "sigmoid+mul"],
    global_response: ["bias+gelu+norm", "add+div+mul+addcmul+add"],
    layer_scale: ["bias+mul+div+mul+add"],
    dense_block: ["bias+leaky_relu+fork"],
    scaled_residual: ["bias+mul+add+leaky_relu"],
    like_activations: ["silu+fork", "gelu"],
    reciprocals: ["abs+add+fork", "mul+div+add"],
    halves: ["clone+fork", "add"],
    overwrites_what_another_reads: ["add+sub"],
    overwrites_an_operand_meanwhile: ["mul+add", "sub+sub"],
    leaves_grad_mode: ["mul+add+fork", "mul+add", "mul+sub"],
    overwrites_outside_grad_mode: ["mul+add"],
    gains_a_gradient_later: ["mul+add"],
    overwrites_a_result: ["add+leaky_relu"],
    overwrites_an_input_afterwards: ["add+silu"],
    overwrites_what_only_a_statistic_saved: ["mul+add", "abs+mean", "add"],
}


@pytest.mark.parametrize("body", REGIONS, ids=lambda body: body.__name__)
def test_regions_are_found_and_change_nothing(body, regions):
    assert_same_step(*twins(body), images(2, 8, 4, 5))
    assert regions == REGIONS[body]


@pytest.mark.parametrize("body", [squeeze_and_excite, scaled_residual, halves], ids=lambda body: body.__name__)
def test_a_contiguous_model_in_training_and_inference(body, regions):
    (stock, ours), x = twins(body, torch.contiguous_format), torch.randn(2, 8, 4, 5, device=DEVICE)
    assert_same_step(stock, ours, x)
    before = x.clone()
    with torch.no_grad():
        assert_close(ours(x), stock(x))
    assert torch.equal(x, before)
    assert regions and not any(":" in each for each in regions)  # noqa: PT018


def test_autocasts_dtypes_are_kept_and_its_cast_is_made_on_the_way(regions):
    def body(m, x):
        y = m.scale * m.linear(m.a(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x
        z = m.b(y)
        z += y
        return z, z.pow(2) * x

    (stock, ours), x, seen = twins(body), images(2, 8, 4, 5), []
    for model, given in ((copy.deepcopy(stock).double(), x.double()), (ours, x), (stock, x)):
        with torch.autocast(DEVICE.type, torch.float16):
            outputs = model(given)
        sum(each.float().sum() for each in outputs).backward()
        seen.append([*outputs, *(each.grad for each in model.parameters() if each.grad is not None)])
    assert_as_accurate_in_float16(*seen)
    assert regions == ["bias+mul+add+float16", "add", "square+mul"]


def test_the_casts_around_a_softmax_are_regions(regions, launches):
    def body(m, x):
        queries, keys, values = (layer(x).flatten(2) for layer in (m.a, m.b, m.c))
        attention = (queries.transpose(1, 2) @ keys).softmax(-1, dtype=torch.float32)
        return values @ attention.transpose(1, 2)

    (stock, ours), x, seen = twins(body), images(2, 8, 4, 5), []
    for model in (stock, ours):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = model(x)
        seen.append([y, *torch.autograd.grad(y.float().square().sum(), [model.a.weight, model.c.weight])])
    for expected, found in zip(*seen, strict=True):
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        assert (found - expected).norm() <= 4 * torch.finfo(torch.bfloat16).eps * expected.norm()
    assert regions == ["float32", "bfloat16"]
    assert launches.count("region_backward") == 2


def test_chunks_outside_grad_mode_are_still_views():
    def body(m, x):
        y = m.a(x)
        with torch.no_grad():
            first, second = y.chunk(2, 1)
        return first + second

    (stock, ours), x = twins(body), images(2, 8, 4, 5)
    assert ours(x).requires_grad == stock(x).requires_grad


def test_a_value_is_summed_with_the_shape_that_it_had_then():
    def body(m, x):
        y = m.a(x)[None] * 2 + 1
        return y.mean(-1), y.squeeze_(0)

    stock, ours = twins(body)
    with torch.no_grad():
        assert_close(ours(x := images(2, 8, 4, 5)), stock(x))


def test_a_power_of_integers_does_not_overflow():
    stock, ours = twins(lambda m, x: x**2.0 / 255)
    x = torch.full((2, 8, 4, 5), 200, dtype=torch.uint8, device=DEVICE)
    assert_close(ours(x), stock(x))


def test_parameters_that_pytorch_does_not_save_may_change_before_backward(regions):
    grads = []
    for model in twins(lambda m, x: F.gelu(m.linear(m.a(x).permute(0, 2, 3, 1)))):
        torch.manual_seed(0)
        y = model(images(2, 8, 4, 5))
        with torch.no_grad():
            model.linear.bias.add_(1)
        grads.append(torch.autograd.grad(y.sum(), [model.a.weight, model.linear.bias]))
    assert_close(*grads)
    assert regions == ["bias+gelu"]


def test_under_autocast_a_linear_layers_parameters_are_cast_with_the_others(regions, monkeypatch):
    """A batch of casts, here one before each layer, parts no region, and its bias needs no further copy."""
    monkeypatch.setattr(weights, "MAX_TENSORS", 1)
    stock, ours = twins(lambda m, x: m.b(m.scale * F.gelu(m.linear(m.a(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)))
    x, seen = images(2, 8, 4, 5), []
    for model, given in ((copy.deepcopy(stock).double(), x.double()), (ours, x), (stock, x)):
        with torch.autocast(DEVICE.type, torch.float16):
            y = model(given)
        if model is ours:
            with torch.no_grad():
                model.linear.bias.add_(1)
        seen.append([y, *torch.autograd.grad(y.float().sum(), [model.a.weight, *model.linear.parameters()])])
    assert_as_accurate_in_float16(*seen)
    assert regions == ["bias+gelu", "mul+float16"]


def test_a_kernel_turns_large_weights_and_their_gradients(launches, monkeypatch):
    monkeypatch.setattr(copies, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(copies, "MIN_TILE", 0)
    stock = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(3))).to(DEVICE)
    assert_same_step(stock, hotops.accelerate(copy.deepcopy(stock)), torch.randn(2, 8, 4, 5, device=DEVICE))
    assert launches.count("region_copy") == 6


def test_replay_never_parts_a_region_from_its_outputs():
    def body(m, x):
        y = m.a(x) * 2 + 1
        return m.b(y), m.c(y)

    graphs = []
    model = twins(body)[0]
    Capture(lambda module, _: graphs.append(rewrite(module).graph) or module.forward)(
        Layers.forward, model, images(2, 8, 4, 5)
    )
    (region,), stage = [node for node in graphs[0].nodes if node.target is POINTWISE], stages.of(graphs[0], False)
    assert [stage[user] for user in region.users] == [stage[region]] * 2


def test_explain_lists_regions_and_has_their_source():
    report = hotops.explain(twins(squeeze_and_excite)[0], images(2, 8, 4, 5))
    steps = "t0 = sigmoid(x0); t1 = mul(x1, t0); return t1"
    assert ["sigmoid+mul", "1", steps] in [line.split(maxsplit=2) for line in str(report).splitlines()]
    assert f"# {steps}" in report.source
    assert [each.name for each in ast.parse(report.source).body] == ["region_forward", "region_backward"] * 2


def test_a_value_that_is_let_out_gets_its_whole_gradient(regions):
    def body(m, x):
        y = m.a(x) * 2 + 1
        return y, m.b(y) + m.c(y)

    x = images(2, 8, 4, 5)
    assert_close(*(torch.autograd.grad(z.sum(), y) for y, z in (model(x) for model in twins(body))))
    assert regions == ["mul+add"]


def test_a_value_that_is_let_out_stays_the_parent_of_its_mean(regions):
    def body(m, x):
        features = F.relu(m.a(x) + x)
        return features, m.linear(features.mean((2, 3))).sum() + m.b(features).sum()

    x = images(2, 8, 4, 5)
    assert_close(*(torch.autograd.grad(score, features) for features, score in (model(x) for model in twins(body))))
    assert regions == ["add+relu"]


@pytest.mark.parametrize("has_a_root", [False, True])
def test_branches_may_be_differentiated_one_after_the_other(has_a_root, regions):
    def body(m, x):
        y = x + 1 - m.scale if has_a_root else F.pad(x, (1, 1))
        return F.silu(y), F.gelu(y)

    x = images(2, 8, 4, 5, grad=True)
    assert_close(*([torch.autograd.grad(y.sum(), x) for y in model(x)] for model in twins(body)))
    assert regions[-2:] == ["silu", "gelu"]


def test_the_other_users_of_a_value_that_is_let_out_share_a_fork(regions):
    def body(m, x):
        y = m.a(x)
        return y, m.a(y) + m.b(y) * m.c(y)

    (stock, ours), x = twins(body), images(2, 8, 4, 5)
    assert_close(*(torch.autograd.grad(z.sum() + y.sin().sum(), y) for y, z in (stock(x), ours(x))))
    assert regions == ["fork", "mul+add"]
    for model in (stock, ours):
        y, z = model(x)
        y += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            z.sum().backward()


def test_the_join_of_chunks_gradients_knows_that_its_graph_is_replayed(monkeypatch):
    seen, x = [], images(2, 8, 4, 5, grad=True)
    monkeypatch.setattr(splits, "CAT", lambda grads, dim, _: seen.append(is_replayed()) or torch.cat(grads, dim))
    with hotops.backend("auto"), replayed():
        first, second = splits.split_channels(x, "chunk", 2)
    assert torch.equal(torch.autograd.grad((first * second).sum(), x)[0], torch.cat([second, first], 1))
    assert seen == [True]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_kernel_joins_the_gradients_of_chunks(create_graph, launches):
    def body(m, x):
        first, second, _unused = m.a(x).split([4, 2, 2], 1)
        return m.half_wide(first).tanh().sum() + second.tanh().sum()

    x = images(2, 8, 4, 5, grad=True)
    with ThreadPoolExecutor(1) as thread:  # as on a GPU, where backward cannot see the backend
        grads = [thread.submit(torch.autograd.grad, model(x), x, create_graph=create_graph) for model in twins(body)]
    assert_close(*(each.result() for each in grads))
    assert any(name in ("join_columns", "copy_strided") for name in launches) != create_graph


def test_sizes_may_change_and_be_wrong(regions):
    stock, ours = twins(lambda m, x: F.silu(m.a(x) / x.shape[2] + x[:2]))
    for shape in ((2, 8, 4, 5), (2, 8, 6, 3), (1, 8, 5, 4)):
        assert_same_step(stock, ours, images(*shape))
    assert regions == ["div+add+silu"] * 3
    for shape in ((3, 8, 4, 5), (0, 8, 4, 5)):
        assert repr(outcome(ours, images(*shape))) == repr(outcome(stock, images(*shape)))


def test_second_derivatives(regions):
    seen, x = [], images(2, 8, 4, 5, grad=True)
    for model in twins(lambda m, x: global_response(m, F.silu(squeeze_and_excite(m, x) + x))):
        (grad,) = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
        seen.append(torch.autograd.grad(grad.square().sum(), [x, model.scale, model.linear.bias, model.b.weight]))
    assert_close(*seen)
    assert len(regions) == 5


LINES = """
{a} = {b} + {c}
{a} = {b} * {c}.sigmoid()
{a} = 0.5 - {b} * m.scale
{a} = F.silu({b})
{a} = F.leaky_relu({b} - {c}, 0.3)
{a} = {b}.tanh() / ({c}.abs().mean((2, 3), keepdim=True) + 1)
{a} = m.a({b})
{a} = m.biased({b})
{a} = m.linear({b}.movedim(1, -1)).permute(0, 3, 1, 2)
{a} = torch.cat([{b}[:, 4:], m.half_wide({c}[:, :4])], 1)
{a} = torch.cat({b}.chunk(2, 1)[::-1], 1) + 1
{a} = {b}.transpose(2, 3)
{a} = F.dropout({b}, 0.0)
{a} = {b}.contiguous()
{a} = {b}.detach()
{a} += {b}.clone()
{a} *= 0.5
{a}.relu_()
{a}[:, 1] = 1
""".strip().splitlines()


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_EXAMPLES", 10))))
def test_a_random_program_with_views_and_writes(seed, regions):
    """Where PyTorch's backward finds a saved tensor overwritten, there is only the forward to compare."""
    draw = random.Random(seed)
    lines = [draw.choice(LINES).format(**{each: draw.choice("pqr") for each in "abc"}) for _ in range(10)]
    lines = [
        "p, q, r = m.a(x), m.biased(x), m.b(x) * 2 - x",
        *lines,
        f"return m.c(p + r), {draw.choice(['q', 'q * 2'])}",
    ]
    exec("def body(m, x):\n    " + "\n    ".join(lines), scope := {"F": F, "torch": torch})
    memory_format = draw.choice([torch.channels_last, torch.contiguous_format])
    stock, ours = twins(scope["body"], memory_format)
    x = images(2, 8, 4, 4).contiguous(memory_format=memory_format)
    print(*lines, sep="\n")
    if isinstance(outcome(lambda: sum(each.sum() for each in stock(x.clone().requires_grad_())).backward()), Exception):
        with torch.no_grad():
            assert_close(ours(x), stock(x))
    else:
        assert_same_step(stock, ours, x)
    assert regions


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("body", [squeeze_and_excite, global_response, scaled_residual, halves])
def test_under_deterministic_algorithms_the_sizes_traced_before_change_no_bit(body, memory_format, launches, request):
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    stock, unbroken = twins(body, memory_format)
    resumed = hotops.accelerate(stock)
    *earlier, x = (torch.randn(2, 8, *sides, device=DEVICE) for sides in [(3, 2), (2, 3), (8, 9)])
    for each in earlier:  # too small to be worth a region
        unbroken(each.contiguous(memory_format=memory_format))

    def step(model):
        launches.clear()
        y = model(x.contiguous(memory_format=memory_format))
        return y, torch.autograd.grad(y.square().sum(), model.a.weight), list(launches)

    (*expected, kernels), (*found, its_kernels) = step(unbroken), step(resumed)
    assert kernels
    assert kernels == its_kernels
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
