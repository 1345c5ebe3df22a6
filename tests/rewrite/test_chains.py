"""A norm reads a cat's pieces where they lie, and pools before it stores, as far as nobody could tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hotops.runtime.launch import Launch
from tests.support import assert_close, assert_same_step, images, twins

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]


class Dense(nn.Module):
    """Three layers that each add four channels, and a transition."""

    def __init__(self, body):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(width, eps=width / 100),
                nn.ReLU(True),
                nn.Conv2d(width, 4, 1 + 2 * (width < 20), padding=int(width < 20)),
            )
            for width in (8, 12, 16, 20)
        )
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def listed(m, x):
    pieces = [x]
    for layer in m.layers[:3]:
        pieces.append(layer(torch.cat(pieces, 1)))
    return F.avg_pool2d(m.layers[3](torch.cat(pieces, 1)), 2)


def nested(m, x):
    for layer in m.layers[:3]:
        x = torch.cat([x, layer(x)], dim=1)
    return F.avg_pool2d(m.layers[3](x), 2)


def newest_first(m, x):
    for layer in m.layers[:3]:
        x = torch.cat((layer(x), x), -3)
    return F.avg_pool2d(m.layers[3](x), 2)


@pytest.fixture
def reduced(monkeypatch):
    """The width of each matrix whose statistics were taken."""
    widths, launch = [], Launch.__call__

    def spy(self, *args):
        if self.kernel.__name__ == "partial_moments":
            widths.append((self.fixed["sizes"][1] - 2**62) // 2)
        launch(self, *args)

    monkeypatch.setattr(Launch, "__call__", spy)
    return widths


@pytest.mark.parametrize("body", [listed, nested, newest_first])
def test_a_dense_block_builds_nothing_and_reduces_each_piece_once(body, launches, reduced):
    assert_same_step(*twins(Dense(body)), images(2, 8, 5, 4))
    assert reduced == [8, 4, 4, 4]
    assert not {"join_columns", "patch_forward"} & set(launches)


def test_a_contiguous_dense_block(reduced):
    stock, ours = (each.to(memory_format=torch.contiguous_format) for each in twins(Dense(listed)))
    assert_same_step(stock, ours, images(2, 8, 4, 4).contiguous())
    assert reduced[:3] == [8, 4, 4]


def saved_bytes(model, x):
    storages = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.setdefault(t.data_ptr(), t), lambda t: t):
        model(x)
    return sum(each.nbytes for each in storages.values() if each.dim() == 4 and len(each) == len(x))


def test_backward_keeps_only_the_pieces_and_the_convolutions_inputs():
    x = images(2, 8, 4, 4, grad=True)
    assert saved_bytes(twins(Dense(listed))[1], x) == x[:, :1].nbytes * (20 + 8 + 12 + 16 + 20 // 4)


def overwritten_afterwards(m, x):
    x, y = x * 1, m.layers[0](x)
    z = m.layers[1](torch.cat([x, y], 1))
    return z + y.mul_(2), x.zero_()


def overwritten_between(m, x):
    y = m.layers[0](x)
    z = m.layers[1](torch.cat([x, y], 1))
    y[:, 0] += 1
    return m.layers[2](torch.cat([x, y, z], 1))


def overwritten_before_the_norm(m, x):
    y = m.layers[0](x)
    whole = torch.cat([x, y], 1)
    y.add_(1)
    return m.layers[1](whole), y


def cat_escapes(m, x):
    whole = torch.cat([x, m.layers[0](x)], 1)
    return m.layers[1](whole), whole


def read_twice(m, x):
    whole = torch.cat([x, m.layers[0](x)], 1)
    return m.layers[1](whole) * m.layers[1](whole)


def one_layer_without_gradients(m, x):
    y = m.layers[0](torch.cat([x], 1))
    with torch.no_grad():
        z = m.layers[1](torch.cat([x, y], 1))
    return m.layers[2](torch.cat([x, y, z], 1))


def cat_without_gradients(m, x):
    y = m.layers[0](x)
    with torch.no_grad():
        whole = torch.cat([x, y], 1)
    return m.layers[1](whole)


def same_piece_twice(m, x):
    return m.layers[2](torch.cat([x, x], 1))


def mixed_layouts(m, x):
    return m.layers[2](torch.cat([x, x.cos().contiguous()], 1))


def checkpointed(m, x):
    return checkpoint(listed, m, x, use_reentrant=False)


def pooled_with_two_users(m, x):
    y = m.layers[0][:2](x)
    return F.max_pool2d(y, 2), y


def maximum_after_a_convolution(m, x):
    return F.max_pool2d(m.layers[3](torch.cat([x, x, x[:, :4]], 1)), 2)


@pytest.mark.parametrize(
    "body",
    [
        overwritten_afterwards, overwritten_between, overwritten_before_the_norm, cat_escapes, read_twice,
        one_layer_without_gradients, same_piece_twice, mixed_layouts, checkpointed, pooled_with_two_users,
        maximum_after_a_convolution, cat_without_gradients,
    ],
)  # fmt: skip
def test_nobody_can_tell(body, launches):
    assert_same_step(*twins(Dense(body)), images(2, 8, 4, 4))
    assert launches


def test_an_input_may_be_overwritten_before_backward():
    def call(model, x):
        y = model(x := x * 1)
        x.zero_()
        return y

    assert_same_step(*twins(Dense(listed)), images(2, 8, 4, 4), call)


@pytest.mark.parametrize("frozen", [0, 1, 3])
def test_a_layer_in_eval_mode(frozen):
    model = Dense(listed)
    model.layers[frozen].eval().requires_grad_(False)
    assert_same_step(*twins(model), images(2, 8, 4, 4))


def test_a_gradient_penalty(launches):
    def penalty(model, x):
        return torch.autograd.grad(model(x).sin().mean(), x, create_graph=True)[0].square()

    assert_same_step(*twins(Dense(listed)), images(2, 8, 4, 4), penalty)
    assert "partial_moments" in launches


def test_heads_on_the_same_pieces_may_be_differentiated_apart():
    def heads(m, x):
        return m.layers[0](torch.cat([x], 1)), m.layers[2](torch.cat([x, x], 1))

    x = images(2, 8, 4, 4, grad=True)
    assert_close(*([torch.autograd.grad(y.sin().sum(), x) for y in model(x)[::-1]] for model in twins(Dense(heads))))


def test_a_stem_stores_only_what_is_pooled(launches):
    stock, ours = twins(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)))
    x = images(grad=True)
    assert_same_step(stock, ours, x)
    assert "patch_forward" not in launches
    assert saved_bytes(ours, x) == x.nbytes + x.numel() // 4


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_a_stem_in_inference_pools_by_the_sign_of_each_scale(ceil_mode, launches):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.LeakyReLU(0.1), nn.MaxPool2d(3, 2, 1, ceil_mode=ceil_mode)).eval()
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([2.0, 0.0, -0.5]))
        model[0].bias.fill_(-1)
        (stock, ours), x = twins(model), images()
        x[0, :, 0, 0], x[0, :, -1, -1], x[1, :, 2, 3] = torch.inf, -torch.inf, torch.nan
        torch.testing.assert_close(ours(x), stock(x), equal_nan=True)
    assert launches == ["normalize"]
