"""Dense convolutions take in what follows them, and make a cat's pieces in place, as far as nobody could tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hotops
import hotops.functional as H
from hotops.ops.dense import rule
from hotops.rewrite import layout
from tests.support import DEVICE, assert_as_accurate_in_float16, assert_close, assert_same_step, images, twins

CONVOLVE, COPY = "convolve_dense", "apply_epilogue"


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch, triton_backend):
    monkeypatch.setattr(rule, "convolving", lambda *_, **__: 100)
    monkeypatch.setattr(rule, "fuses_statistics", lambda _: True)


@pytest.fixture
def operators():
    """Gives the names of PyTorch's operators that a call runs on tensors of that shape's pixels."""

    def of(call, pixels):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            call()
        events = [each for each in profile.events() if each.cpu_parent is None or "aten" not in each.cpu_parent.name]
        return {each.name for each in events if any(shape[2:] == list(pixels) for shape in each.input_shapes)}

    return of


class Program(nn.Module):
    def __init__(self, forward, *channels):
        super().__init__()
        self.convs, self.program = nn.ModuleList(nn.Conv2d(*each, 3, padding=1) for each in channels), forward

    def forward(self, x):
        return self.program(x, *self.convs)


def dense_block(x, first, *layers):
    pieces = [first(x)]
    for layer in layers[:-1]:
        pieces.append(F.leaky_relu(layer(torch.cat(pieces, 1) if pieces[1:] else pieces[0]), 0.2))
    return pieces[0] + 0.2 * layers[-1](torch.cat(pieces, 1))


def split_block(x, first, inner, last):
    pieces = list(F.silu(first(x)).chunk(2, 1))
    pieces.append(pieces[-1] + F.silu(inner(pieces[-1])))
    return last(torch.cat(pieces, 1))


def test_a_dense_block_copies_nothing_and_adds_gradients_as_it_makes_them(launches, operators):
    stock, ours = twins(Program(dense_block, (8, 8), (8, 8), (16, 8), (24, 8)))
    x = images(1, 8, 4, 5)
    assert_same_step(stock, ours, x)

    assert launches.count(CONVOLVE) == 8
    assert not {COPY, "join_columns"} & {*launches}
    y = ours(x)
    found = operators(lambda: ours(x), (4, 5)) | operators(lambda: y.backward(y.detach()), (4, 5))
    assert not {"aten::cat", "aten::leaky_relu", "aten::mul", "aten::copy_"} & found


def test_chunks_are_read_and_joined_where_they_lie(launches):
    stock, ours = twins(Program(split_block, (8, 16), (8, 8), (24, 8)))
    x = images(1, 8, 4, 5)
    with torch.no_grad():
        assert_close(ours(x), stock(x))
    assert launches == [CONVOLVE] * 3


def test_chunks_that_were_made_outside_grad_mode_pass_no_gradient(launches):
    def program(x, first, inner, last):
        y = first(x)
        with torch.no_grad():
            chunks = y.chunk(2, 1)
        return last(torch.cat([*chunks, inner(x)], 1))

    assert_same_step(*twins(Program(program, (8, 16), (8, 8), (24, 8))), images(1, 8, 4, 5))
    assert CONVOLVE in launches


def test_an_adapter_learns_beside_a_convolution_outside_grad_mode(launches):
    def program(x, first, frozen, adapter):
        y = first(x)
        with torch.no_grad():
            z = frozen(y)
        z += adapter(y)
        return z

    assert_same_step(*twins(Program(program, (8, 8), (8, 8), (8, 8))), images(1, 8, 4, 5))
    assert CONVOLVE in launches


def test_a_piece_from_elsewhere_is_copied(launches):
    stock, ours = twins(Program(lambda x, a, b: b(torch.cat([x, a(x).relu()], 1)), (8, 8), (16, 8)))
    assert_same_step(stock, ours, images(1, 8, 4, 5))
    assert launches[:3] == [CONVOLVE, COPY, CONVOLVE]


def test_a_contiguous_input_gets_pytorchs_cat(launches):
    stock, ours = twins(Program(lambda x, a, b: b(torch.cat([x, a(x).relu()], 1)), (8, 8), (16, 8)))
    assert_same_step(stock, ours, images(1, 8, 4, 5).contiguous())
    assert launches.count(CONVOLVE) == 4


def piece_escapes(x, a, b):
    y = a(x)
    return y, b(torch.cat([x, y], 1))


def whole_is_overwritten(x, a, b):
    y = a(x)
    whole = torch.cat([y, x], 1).mul_(2)
    return b(whole) + y


def piece_is_overwritten_between_cats(x, a, b):
    y = a(x)
    first = b(torch.cat([x, y], 1))
    y.mul_(2)
    return torch.cat([x, y, first], 1).sin()


def activation_is_overwritten(x, a, b):
    y = F.leaky_relu(a(x), 0.3).neg_()
    return b(torch.cat([y, y], 1))


def residual_is_overwritten(x, a, b):
    r = x.sin()
    y = a(x)
    r.add_(1)
    return b(torch.cat([x, y + r], 1))


def smooth_activation(x, a, b):
    return x + F.silu(b(torch.cat([x, F.relu(a(x) + x)], 1)))


@pytest.mark.parametrize(
    "program",
    [
        piece_escapes, whole_is_overwritten, piece_is_overwritten_between_cats, activation_is_overwritten,
        residual_is_overwritten, smooth_activation,
    ],
)  # fmt: skip
def test_a_program_cannot_tell(program, launches):
    assert_same_step(*twins(Program(program, (8, 8), (16, 8))), images(1, 8, 3, 4))
    assert CONVOLVE in launches


def chunk_escapes(x, first, inner, last):
    a, b = first(x).chunk(2, 1)
    return b, last(torch.cat([a, b, inner(b)], 1))


def cat_escapes(x, first, inner, last):
    whole = torch.cat([x, y := inner(x)], 1)
    return whole, last(torch.cat([x, y, first(x)[:, :8] + whole[:, 8:]], 1))


def shared_input_escapes(x, first, inner, last):
    y = inner(x)
    return y, last(torch.cat([y, first(y)], 1))


@pytest.mark.parametrize("program", [chunk_escapes, cat_escapes, shared_input_escapes])
def test_a_value_that_leaves_the_graph_gets_all_its_gradient(program, launches):
    x = images(1, 8, 3, 4)
    outputs = [model(x) for model in twins(Program(program, (8, 16), (8, 8), (24, 8)))]
    expected, found = (torch.autograd.grad(y.sum(), inner)[0] for inner, y in outputs)
    assert_close(found, expected)
    assert CONVOLVE in launches


def test_an_output_of_one_channel_may_be_overwritten(launches):
    model = Program(lambda x, conv: conv(x).mul_(2), (8, 1)).to(DEVICE)
    assert_same_step(model, hotops.accelerate(copy.deepcopy(model)), images(2, 8, 4, 4).contiguous())
    assert CONVOLVE in launches


def test_a_loss_that_leaves_a_convolution_out_does_not_reach_its_parameters():
    def program(x, a, b):
        y = a(x)
        return b(y), y.sin()

    _, ours = twins(Program(program, (8, 8), (8, 8)))
    called = []
    ours.convs[1].weight.register_hook(called.append)
    ours(images(1, 8, 3, 4))[1].sum().backward()
    assert not called
    assert ours.convs[0].weight.grad is not None


def test_a_sequence_is_fused_as_an_image(launches, operators, monkeypatch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose1d(8, 8, 4, 2, 1)
            self.a, self.b = nn.Conv1d(8, 8, 3, padding=2, dilation=2), nn.Conv1d(8, 8, 3, padding=1)

        def forward(self, x):
            x = self.up(x)
            return x + self.b(F.leaky_relu(self.a(F.leaky_relu(x, 0.2)), 0.1))

    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    stock, ours = (each.half() for each in twins(Block()))
    x = images(2, 8, 1, 9, dtype=torch.float16)[:, :, 0].contiguous()
    with torch.no_grad():
        found, expected = ours(x), stock(x)
    torch.testing.assert_close(found, expected, rtol=4e-3, atol=4e-3)
    assert found.stride() == expected.stride()
    assert launches == [CONVOLVE] * 3
    with torch.no_grad():
        assert not {"aten::leaky_relu", "aten::add"} & operators(lambda: ours(x), (18,))


@pytest.mark.parametrize("then", [torch.add, lambda z, y: z.add_(1) * y, lambda z, y: z * y.add_(1)])
def test_an_output_and_its_activation_are_written_together(then, launches, operators):
    stock, ours = twins(Program(lambda x, a: then(z := a(x), z.relu()), (8, 8)))
    x = images(1, 8, 4, 5)
    with torch.no_grad():
        assert_close(ours(x), stock(x))
        assert "aten::relu" not in operators(lambda: ours(x), (4, 5))
    assert launches[0] == CONVOLVE


class Normalized(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 24, 3, padding=1), nn.BatchNorm2d(24, **options)
        nn.init.constant_(self.conv.bias, 30)  # far from zero, where sums of squares would cancel

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


@pytest.mark.parametrize("momentum", [1.0, None])
def test_a_batch_norm_takes_its_statistics_from_the_convolution(momentum, launches):
    model = hotops.accelerate(
        Normalized(momentum=momentum).to(DEVICE, torch.float16, memory_format=torch.channels_last)
    )
    x = images(3, 8, 9, 13, dtype=torch.float16)
    model.norm.float()
    y = model(x)
    assert "merge_tile_moments" in launches
    assert ("partial_moments" in launches) == (momentum is None)

    z = H.conv2d(x, model.conv.weight, model.conv.bias, padding=1).double()
    variance, mean = torch.var_mean(z, (0, 2, 3))
    torch.testing.assert_close(model.norm.running_mean, mean.float())
    torch.testing.assert_close(model.norm.running_var, variance.float())
    assert model.norm.num_batches_tracked == 1
    torch.testing.assert_close(y, F.batch_norm(z, None, None, training=True).relu().half(), rtol=2e-3, atol=2e-3)


def test_a_stem_takes_its_activation_in_inference(launches):
    stock, ours = (each.half() for each in twins(Program(lambda x, a: F.silu(a(x)), (3, 8))))
    x = images(1, 3, 6, 5, dtype=torch.float16)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), stock(x), rtol=2e-3, atol=2e-3)
    assert launches == ["pack_image", "convolve_packed"]


def test_a_sequence_is_not_turned_back_for_a_kernel(launches, monkeypatch):
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    monkeypatch.setattr(layout, "turned_back", lambda _: pytest.fail("it was turned back"))
    wide = [nn.Conv1d(8, 8, 3) for _ in range(2)]
    stock = nn.Sequential(*wide, nn.Tanh(), nn.Conv1d(8, 2, 3)).to(DEVICE, torch.float16)
    x, seen = torch.randn(2, 8, 40, device=DEVICE).half(), []
    for model in (copy.deepcopy(stock).double(), hotops.accelerate(copy.deepcopy(stock)), stock):
        y = model(leaf := x.to(model[0].weight.dtype, copy=True).requires_grad_())
        seen.append([y, *torch.autograd.grad(y.double().square().sum(), [leaf, *model.parameters()])])
    assert_as_accurate_in_float16(*seen)
    assert launches.count(CONVOLVE) == 6
