import copy
import json

import pytest
import torch
from torch import nn

import hotops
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
        ("Conv2d", ["0.stem.0", "0.block.conv", "0.block.shortcut"], ["dense", "convolutions"]),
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
