"""On ROCm, convolutions turn channels-last only where that wins a race. The clock here is a stand-in."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hotops
from hotops.rewrite import layout, miopen
from tests.support import DEVICE, assert_same_step, images


@pytest.fixture
def rocm(monkeypatch):
    """Each raced convolution really runs, and is then said to take `seconds[is_contiguous]`."""
    gpu = SimpleNamespace(name="gfx942", seconds={True: 1.0, False: 0.5}, transposition=0.0, raced=[], turned=[])
    convolve, transpose, turn = miopen._convolution_seconds.__wrapped__, miopen._transposition_seconds, layout._turn

    def convolution_seconds(*call):
        assert convolve(*call) > 0
        gpu.raced.append(os.environ[miopen.SWITCH])
        if isinstance(seconds := gpu.seconds[call[-1]], Exception):
            raise seconds
        return seconds

    class Rocm:
        version = SimpleNamespace(hip="7.1")

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != miopen.SWITCH})
    monkeypatch.setattr(miopen, "torch", Rocm())
    monkeypatch.setattr(miopen, "machine", SimpleNamespace(architecture=lambda _: gpu.name))
    monkeypatch.setattr(miopen, "_convolution_seconds", convolution_seconds)
    monkeypatch.setattr(miopen, "_transposition_seconds", lambda value: transpose(value) and gpu.transposition)
    monkeypatch.setattr(
        layout, "_is_faster_turned", lambda y: miopen.may_switch_on(y.device) or os.environ.get(miopen.SWITCH) == "1"
    )
    monkeypatch.setattr(layout, "_turn", lambda *args: gpu.turned.append(turn(*args)))
    with hotops.backend("torch"):
        yield gpu


SHAPES = {"x": (2, 4, 6, 6), "weight": (8, 4, 3, 3), "other": (4, 4, 2, 2)}


class AsWithoutTheSwitch(torch.fx.Interpreter):
    """Gives each node the example that Dynamo would on ROCm."""

    def run_node(self, node):
        value = super().run_node(node)
        node.meta["example_value"] = value.contiguous() if node.target is torch.conv2d else value
        return node.meta["example_value"]


def step(memory_format=torch.contiguous_format):
    def model():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=2), nn.ConvTranspose2d(8, 4, 2, 2)
        return nn.Sequential(*layers).to(DEVICE, memory_format=memory_format)

    assert_same_step(model(), hotops.accelerate(model()), images().contiguous(memory_format=memory_format))


@pytest.mark.parametrize("name", miopen.INSTINCT)
def test_a_region_that_wins_is_turned_with_no_setting(name, rocm):
    rocm.name = name
    step()
    assert rocm.raced == ["1"] * 6
    assert (len(rocm.turned), os.environ[miopen.SWITCH]) == (1, "1")


@pytest.mark.parametrize(
    ("seconds", "transposition"), [(2.0, 0.0), (0.99, 0.0), (0.5, 1.0), (torch.OutOfMemoryError(), 0.0)]
)
def test_a_region_that_does_not_win_leaves_no_trace(seconds, transposition, rocm):
    rocm.seconds[False], rocm.transposition = seconds, transposition
    step()
    assert rocm.raced
    assert not rocm.turned
    assert miopen.SWITCH not in os.environ


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("name", "setting"), [("gfx1100", None), ("gfx1201", None), ("gfx942", "0")])
def test_a_radeon_and_the_users_refusal_are_left_alone(name, setting, memory_format, rocm):
    rocm.name = name
    os.environ.update({miopen.SWITCH: setting} if setting else {})
    step(memory_format)
    assert (rocm.raced, rocm.turned, os.environ.get(miopen.SWITCH)) == ([], [], setting)


@pytest.mark.parametrize(("seconds", "regions"), [(0.5, 1), (2.0, 0)])
def test_the_users_own_setting_stays_and_is_raced_too(seconds, regions, rocm):
    rocm.name, rocm.seconds[False], os.environ[miopen.SWITCH] = "gfx1100", seconds, "1"
    step()
    assert (len(rocm.turned), os.environ[miopen.SWITCH]) == (regions, "1")


@pytest.mark.parametrize(("seconds", "setting"), [(0.5, "1"), (2.0, None)])
def test_a_channels_last_model_gets_the_switch_if_it_gains(seconds, setting, rocm):
    rocm.seconds[False] = seconds
    step(torch.channels_last)
    assert rocm.raced
    assert os.environ.get(miopen.SWITCH) == setting


@pytest.mark.parametrize(
    ("reshape", "breaks"),
    [
        (lambda y: y.view(2, -1), True),
        (lambda y: y.flatten(2).view(2, -1), True),
        (lambda y: y.view(2, 8, -1), False),
        (lambda y: y.reshape(2, -1), False),
        (lambda y: y.contiguous().view(2, -1), False),
        (lambda y: y.mean((2, 3), keepdim=True).view(2, -1), False),
    ],
)
@pytest.mark.parametrize("operand", ["x", "weight"])
def test_the_switch_stays_off_for_a_graph_whose_view_it_would_break(reshape, breaks, operand, rocm):
    def forward(x, weight, other):
        return reshape(torch.conv2d(x, weight).relu()), torch.conv2d(other, other)

    graph = torch.fx.symbolic_trace(forward)
    operands = {name: torch.ones(shape, device=DEVICE) for name, shape in SHAPES.items()}
    for name in (operand, "other"):
        operands[name] = operands[name].contiguous(memory_format=torch.channels_last)
    AsWithoutTheSwitch(graph).run(*operands.values())
    miopen.raced(graph.graph, [])
    assert os.environ.get(miopen.SWITCH) == (None if breaks else "1")


def test_no_clock_decides_for_a_deterministic_program(rocm, monkeypatch):
    monkeypatch.setattr(miopen, "is_deterministic", lambda: True)
    step()
    assert (rocm.raced, rocm.turned, os.environ.get(miopen.SWITCH)) == ([], [], None)
