"""Weights that change while autocast keeps their casts."""

import pytest
import torch
from torch import nn

import hotops
from hotops.runtime import weight_casts
from tests.support import DEVICE, Net, images, twins

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]


@pytest.fixture(autouse=True)
def _no_earlier_weights(monkeypatch):
    """A new weight with a dead one's id costs one clearing."""
    monkeypatch.setattr(weight_casts, "_versions", {})


@pytest.mark.parametrize("graphs", [None, False])
@pytest.mark.parametrize("training", [True, False])
def test_weights_that_change_inside_one_autocast_block_take_effect(training, graphs):
    _, ours = twins(nn.Sequential(Net(), nn.Conv2d(8, 8, 3, groups=8), nn.Linear(1, 4)).train(training))
    hotops.accelerate(ours, graphs=graphs)
    x = images()
    with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, torch.float16):
        before = ours(x)
        ours.load_state_dict({name: each * 2 for name, each in ours.state_dict().items()})
        after = ours(x)
    with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, torch.float16):
        torch.testing.assert_close(after, ours(x), rtol=5e-3, atol=5e-3)
    assert not torch.allclose(before, after, rtol=0.1)


def casts_of(weight, outputs):
    """How many copies of it autocast has made for them."""
    nodes, seen = {each.grad_fn for each in outputs}, set()
    while nodes:
        seen |= nodes
        nodes = {child for node in nodes for child, _ in node.next_functions if child} - seen
    return sum(getattr(child, "variable", None) is weight for node in seen for child, _ in node.next_functions)


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_layer_that_runs_many_times_has_one_cast(max_norm):
    _, ours = twins(nn.Sequential(nn.Embedding(5, 4, max_norm=max_norm), nn.Linear(4, 4)))
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.float16), hotops.backend("torch"):
            outputs = [hotops.accelerate(ours, graphs=False)(torch.arange(2, device=DEVICE)) for _ in range(3)]
        assert casts_of(ours[1].weight, outputs) == 1
        nn.init.normal_(ours[1].weight)


def test_a_step_of_the_optimizer_clears_the_casts_once():
    shared, *blocks = (nn.Sequential(nn.Linear(4, 4, device=DEVICE)) for _ in range(6))
    for _ in range(3):
        x = torch.ones(2, 4, device=DEVICE)
        with torch.autocast(DEVICE.type, torch.float16), hotops.backend("torch"):
            for block in blocks:
                x = shared(hotops.accelerate(block)(x))
        assert casts_of(shared[0].weight, [x]) == 1
        for block in blocks:
            nn.init.normal_(block[0].weight)
