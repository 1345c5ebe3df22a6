import copy
import inspect
import json

import pytest
import torch
from torch import nn

import hotops
from hotops.report import costs, explain
from hotops.report.observer import Call
from tests.support import DEVICE, NET_FORWARD, Net, images, twins


def rows(report, *columns):
    return [tuple(call[column] for column in columns) for call in json.loads(report.to_json())["calls"]]


def test_each_layer_is_named_with_what_ran_it(launches, triton_backend):
    report = hotops.explain(twins(Net())[0], images(), gain=2.0)
    assert rows(report, "layer", "operator", "input", "runs") == [
        ("stem.1", "max_pool2d", "2x8x6x6 float32", "triton"),
        ("stem.2", "batch_norm+relu", "2x8x3x3 float32", "triton-1"),
        ("block.norm", "batch_norm+add+relu", "2x8x3x3 float32", "triton-1"),
    ]
    assert str(report).startswith("Net: hotops' kernels run 3 of 3 operator calls.")
    assert launches[:3] == NET_FORWARD
    assert (len(launches) > 3) == (DEVICE.type == "cuda")  # where they are timed


def test_a_fall_back_has_its_reason():
    report = hotops.explain(Net().to(images().device, torch.float64), images(dtype=torch.float64))
    assert rows(report, "runs", "reason") == [("torch", "there is no kernel for torch.float64")] * 3


@pytest.mark.parametrize(
    ("reason", "why", "is_tuned"),
    [
        ("tuned", "it was the fastest when the problem was tuned", True),
        ("raced briefly", "it won a brief race when the problem was first met", False),
        ("a: tuned; b: it is small", "a: it was the fastest when the problem was tuned; b: it is small", False),
        ("the default until the problem is tuned", "the default until the problem is tuned", False),
    ],
)
def test_a_results_source_is_spelled_out(reason, why, is_tuned):
    call = Call("layer", "linear", "2x2 float32", "torch", reason, "")
    assert (call.why, call.is_tuned) == (why, is_tuned)


def test_layers_that_hotops_leaves_alone_have_a_reason_too():
    model = twins(nn.Sequential(Net(), nn.SiLU(), nn.Softmax(1)))[0]
    others = json.loads(hotops.explain(model, images()).to_json())["other_layers"]
    assert [(each["kind"], each["layers"], each["reason"].split()[:2]) for each in others] == [
        ("Conv2d", ["0.stem.0", "0.block.conv", "0.block.shortcut"], ["this", "dense"]),
        ("SiLU", ["1"], ["an", "activation"]),
        ("Softmax", ["2"], ["hotops", "has"]),
    ]


def test_a_chain_is_one_row_or_its_steps(triton_backend):
    model = twins(nn.Sequential(nn.BatchNorm2d(3), nn.SiLU(), nn.MaxPool2d(2)))[0]
    fused, apart = hotops.explain(model, images()), hotops.explain(model, images().contiguous())
    assert rows(fused, "layer", "operator") == [("0", "batch_norm+silu+max_pool2d")]
    assert rows(apart, "operator") == [("batch_norm+silu",), ("max_pool2d",)]
    assert "In no captured graph" not in str(fused)


def test_layers_outside_the_graph_are_listed():
    model = Net()
    model.spare = nn.BatchNorm2d(3)
    assert "could not trace them: spare." in str(hotops.explain(twins(model)[0], images()))


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.ModuleList([nn.BatchNorm2d(3), nn.BatchNorm2d(3)]), 0

    def gate(self, x):
        return x.relu() if x.mean() > 0 else -x

    def forward(self, x):
        x = self.gate(self.layers[0](x))
        self.calls += 1
        for layer in self.layers:
            x = layer(x) * x.max().item()
        return x


def test_each_break_has_its_line_and_its_cause():
    report = hotops.explain(twins(Breaking())[0], images())
    found, (lines, first) = json.loads(report.to_json()), inspect.getsourcelines(Breaking)
    assert [(each["code"], each["cause"]) for each in found["breaks"]] == [
        ("return x.relu() if x.mean() > 0 else -x", "a branch on a tensor's value"),
        ("self.calls += 1", "a change to an object from outside"),
        ("x = layer(x) * x.max().item()", "a tensor's item"),
    ]
    for each in found["breaks"]:
        assert (each["file"], lines[each["line"] - first].strip()) == (__file__, each["code"])
        assert f"{__file__}:{each['line']} " in str(report)
    assert "It runs as 5 graphs, with 3 breaks." in str(report)
    assert found["graphs"] == 5


@pytest.mark.parametrize(("host_us", "share"), [(10, 0.3), (200, 0.6), (900, 1)])
def test_the_share_of_the_step_is_that_of_the_device_or_the_host(host_us, share, triton_backend, monkeypatch):
    def given(*args):
        assert measure(*args) > 0
        return 1000

    measure, cost = explain.step_microseconds, costs.Cost(50, 100, host_us=5, pytorch_host_us=host_us)
    monkeypatch.setattr(explain, "step_microseconds", given)
    monkeypatch.setattr(costs, "interpreting", lambda: False)
    monkeypatch.setattr(costs, "_measured", lambda _: cost)
    report = hotops.explain(twins(Net())[0], images())
    assert json.loads(report.to_json())["covered"] == share
    assert "1 graph, with no breaks.\nThe calls take 150 us" in str(report)
    assert f"cover about {share:.0%} of the step" in str(report)


def test_the_models_own_hooks_run():
    model = twins(Net())[0]
    model.register_forward_pre_hook(lambda _, args: args[0] / 255)
    assert len(rows(hotops.explain(model, images().byte()), "layer")) == 3


def test_nothing_changes():
    _, model = twins(nn.Sequential(nn.Dropout(inplace=True), Net()))
    x = images(grad=True) * 2
    before = copy.deepcopy(model.state_dict()), x.detach().clone(), torch.get_rng_state()
    kind = type(model)

    assert len(rows(hotops.explain(model, x), "layer")) == 3

    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert type(model) is kind


def test_an_input_of_a_bare_subclass_is_explained_and_left_alone():
    class Tagged(torch.Tensor):
        pass

    x = images().as_subclass(Tagged)
    before = x.clone()
    model = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2))
    assert "max_pool2d" in str(hotops.explain(model, x))
    assert torch.equal(x, before)
