"""Hooks on autograd nodes, and hooks that come or go between a forward and its recomputation."""

import re
import warnings

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotops
from tests.support import DEVICE, NET_BACKWARD, NET_FORWARD, Net, assert_close, assert_same_step, images, twins

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("layer", ["", "0", "0.block"], ids=["its caller", "itself", "a child"])
def test_a_hook_on_a_layers_last_node_sees_pytorchs_node(layer, launches):
    stock, ours = map(nn.Sequential, twins(Net()))
    assert_same_step(stock, ours, images())
    launches.clear()
    seen = []

    def guide(_, grad_inputs, grad_outputs):
        seen.append((grad_inputs, grad_outputs))
        return grad_inputs[0].clamp(min=0), *grad_inputs[1:]

    handles = [model.get_submodule(layer).register_backward_hook(guide) for model in (stock, ours)]
    with pytest.warns(RuntimeWarning, match="runs unaccelerated.*register_full_backward_hook"):
        assert_same_step(stock, ours, images())
    assert_close(*seen)
    for handle in handles:
        handle.remove()
    assert_same_step(stock, ours, images())
    assert launches == NET_FORWARD + NET_BACKWARD


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False).sin()


def hook_last_node(layer):
    return layer.register_backward_hook(lambda *_: None)


def hooked_around(model, x):
    with hook_last_node(model):
        return model(x)


def hooked_in_forward_only(model, x):
    with hook_last_node(model[0].block):
        return model(x)


def hooked_in_backward_only(model, x):
    y = model(x)
    hook_last_node(model[0].block)
    return y


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("call", [hooked_around, hooked_in_forward_only, hooked_in_backward_only])
def test_a_checkpoint_recomputes_as_it_ran_whatever_hooks_have_come_or_gone(call, launches):
    warnings.filterwarnings("ignore", "hotops.*register_backward_hook")  # a mark would lose to the module's
    assert_same_step(*map(Checkpointed, twins(Net())), images(), call)
    assert bool(launches) == (call is hooked_in_backward_only)


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "around"])
@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"])
def test_a_hook_for_one_forward_of_a_checkpoint(kind, is_inside, launches):
    stock, ours = twins(Checkpointed(Net())) if is_inside else map(Checkpointed, twins(Net()))
    calls = []

    def watched(model, x):
        with getattr(model[0].block.shortcut, kind)(lambda *_: calls.append(model)):
            return model(x)

    assert_same_step(stock, ours, images())
    usual = launches.copy()
    assert_same_step(stock, ours, images(), watched)
    assert calls == [stock, ours]
    launches.clear()
    assert_same_step(stock, ours, images())
    assert launches == usual != []


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_on_a_last_node_in_nested_checkpoints(launches):
    def nested(model, x):
        hook_last_node(model[0])
        return checkpoint(model, x, use_reentrant=True)

    warnings.filterwarnings("ignore", "hotops.*register_backward_hook")
    assert_same_step(*map(Checkpointed, twins(Net())), images(), nested)
    assert not launches


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_explain_names_a_hook_on_a_layers_last_node():
    model = Net().to(DEVICE)
    hook_last_node(model.block)
    assert re.search("runs unaccelerated.*register_full_backward_hook", str(hotops.explain(model, images())), re.DOTALL)
