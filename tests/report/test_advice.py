"""The models are real, and the times are given."""

import json
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import hotops
from hotops.report import costs
from hotops.report.costs import Cost
from tests.support import DEVICE, Net, images, twins

FINE = Cost(1000, 3000, floor_us=900, host_us=200, pytorch_host_us=100, backward=True, tunable=True)


@pytest.fixture
def advice(monkeypatch):
    """The gain by topic, where every call has that cost, or `turned` once it is channels-last."""

    def advise(model, x, cost=FINE, turned=None):
        monkeypatch.setattr(costs, "interpreting", lambda: False)
        monkeypatch.setattr(costs, "_measured", lambda each: ("channels_last" in each.text and turned) or cost)
        report = hotops.explain(model, x)
        found = json.loads(report.to_json())["advice"]
        assert all(each["text"] in str(report) for each in found)
        return {each["topic"]: each["gain_us"] for each in found}

    return advise


def never_replayed():
    return hotops.accelerate(twins(Net())[1], graphs=False)


def test_there_is_none_for_a_model_that_runs_well(advice):
    assert advice(twins(Net())[1], images()) == {}


def test_a_plain_model_is_told_what_it_would_save(advice):
    assert advice(twins(Net())[0], images()) == {"accelerate": 6000}
    assert advice(twins(Net())[0], images(), replace(FINE, pytorch_us=1050)) == {}


@pytest.mark.parametrize("can_replay", [True, False])
def test_graphs_where_the_host_is_the_limit(can_replay, advice, monkeypatch):
    monkeypatch.setattr("hotops.runtime.arenas.obstacle", lambda device: None if can_replay else "no")
    assert advice(never_replayed(), images(), replace(FINE, host_us=1500)) == ({"graphs": 1500} if can_replay else {})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"floor_us": 300}, {"tuning": 2100}),
        ({"pytorch_us": 800}, {"tuning": 600}),
        ({"floor_us": 300, "tunable": False}, {}),
        ({"floor_us": 300, "host_us": 1050}, {}),
    ],
)
def test_tuning_where_there_is_room(changes, expected, advice, monkeypatch):
    monkeypatch.setattr("hotops.tuner.choosing.best_known", lambda _: None)
    assert advice(never_replayed(), images(), replace(FINE, **changes)) == expected


def test_a_tuned_model_is_not_told_to_tune(advice, monkeypatch):
    monkeypatch.setenv("PYTORCH_TUNABLEOP_MAX_TUNING_ITERATIONS", "2")
    model, slow = hotops.accelerate(nn.Sequential(nn.MaxPool2d(2))), replace(FINE, floor_us=300)
    assert advice(model, images(), slow) == {"tuning": 700}
    hotops.tune(model, images())
    assert advice(model, images(), slow) == {}


@pytest.mark.parametrize(("turned_us", "expected"), [(400, {"channels-last": 1800}), (990, {}), (1500, {})])
def test_channels_last_where_it_is_measured_to_pay(turned_us, expected, advice):
    model = hotops.accelerate(Net().to(DEVICE))
    assert advice(model, images().contiguous(), turned=replace(FINE, us=turned_us)) == expected


@pytest.mark.parametrize("breaks", [False, True])
def test_channels_last_where_each_graph_converts(breaks, advice, monkeypatch):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4)))

        def forward(self, x):
            x = self.layers(x)
            if breaks:
                torch._dynamo.graph_break()
            return self.layers(x)

    monkeypatch.setattr("hotops.rewrite.layout._is_faster_turned", lambda output: True)
    assert advice(Twice().to(DEVICE), images().contiguous()) == ({"channels-last": None} if breaks else {})


@pytest.mark.parametrize(("ranks", "layout"), [([1], None), ([2], "last"), ([3], "last_3d"), ([3, 2], None)])
def test_the_layout_that_is_advised_can_be_applied(ranks, layout, monkeypatch):
    monkeypatch.setattr(costs, "interpreting", lambda: False)
    monkeypatch.setattr(
        costs, "_measured", lambda each: replace(FINE, us=100) if "channels_last" in each.text else FINE
    )
    model, x = nn.Sequential(), torch.randn(2, 3, *[4] * ranks[0], device=DEVICE)
    for rank in ranks:
        model += nn.Sequential(getattr(nn, f"Conv{rank}d")(3, 3, 3, padding=1), getattr(nn, f"BatchNorm{rank}d")(3))
        model += nn.Sequential(nn.Flatten(2, 3) if rank > ranks[-1] else nn.Identity())
    named = re.findall(r"memory_format=torch\.(\w+)", str(hotops.explain(model.to(DEVICE), x)))
    assert named == ([f"channels_{layout}"] if layout else [])
    for each in named:
        model.to(memory_format=getattr(torch, each))(x.to(memory_format=getattr(torch, each)))
