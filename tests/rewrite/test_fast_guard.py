"""The pattern in front of Dynamo's guards: it passes a model that is as it was, and nothing else."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import hotops
from hotops.runtime.tracing import fast_guard
from hotops.runtime.tracing.frames import Tracer
from tests.support import DEVICE, Net, images


class Marked(nn.Module):
    """A base that nothing else has."""


class Leaf(Marked):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.LeakyReLU())
        self.gains, self.options, self.steps = [1.0, 2.0], {"shift": 1.0}, 0
        self.leaf = Leaf()
        self.register_buffer("offset", torch.ones(1, 2, 4, 4))
        for amount in (1, 2):
            self.body[1].register_forward_hook(lambda layer, args, y, amount=amount: y * amount + 1)

    def forward(self, x):
        y = self.body(x) * sum(self.gains) + self.options["shift"] + self.offset
        return y * 2 if x is self.offset or hasattr(self, "doubles") or hasattr(self.leaf, "doubles") else y


@pytest.fixture
def verdicts(monkeypatch):
    """Of each shortcut. False where it left a call to Dynamo."""
    seen, make = [], fast_guard._shortcut

    def watched(*args):
        check = make(*args)
        return check and (lambda variables: seen.append(check(variables)) or seen[-1])

    monkeypatch.setattr(fast_guard, "_shortcut", watched)
    return seen


def warmed(x):
    stock = Model().to(DEVICE)
    model = hotops.accelerate(copy.deepcopy(stock), graphs=False)
    for _ in range(3):
        model(x)
    return stock, model


def first_hook_last(model):
    hooks = model.body[1]._forward_hooks
    hooks.move_to_end(next(iter(hooks)))


CHANGES = {
    "a literal": lambda model: setattr(model.body[1], "negative_slope", 0.5),
    "a tuple": lambda model: setattr(model.body[0], "padding", (2, 2)) or setattr(model.body[0], "dilation", (2, 2)),
    "a list's item": lambda model: model.gains.__setitem__(0, 5.0),
    "a list's length": lambda model: model.gains.append(4.0),
    "a dictionary's value": lambda model: model.options.update(shift=3.0),
    "a new attribute": lambda model: setattr(model, "doubles", True),
    "a layer's new attribute": lambda model: setattr(model.leaf, "doubles", True),
    "a layer's new buffer": lambda model: model.leaf.register_buffer("doubles", None),
    "a layer's new child": lambda model: model.leaf.add_module("doubles", nn.Tanh()),
    "a layer's class": lambda model: setattr(model.body[1], "__class__", nn.Tanh),
    "a layer's own forward": lambda model: setattr(model.body[1], "forward", torch.sin),
    "another layer": lambda model: model.body.append(nn.Tanh()),
    "a hook": lambda model: model.body[0].register_forward_hook(lambda layer, args, y: -y),
    "the hooks' order": first_hook_last,
    "a parameter that goes": lambda model: setattr(model.body[0], "bias", None),
    "a hidden parameter": lambda model: vars(model.body[0]).update(bias=None),
    "a buffer's data": lambda model: setattr(model.offset, "data", model.offset.data.double()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_is_seen(change, verdicts):
    stock, model = warmed(x := torch.randn(1, 2, 4, 4, device=DEVICE))
    assert verdicts == [True]
    change(stock)
    change(model)
    torch.testing.assert_close(model(x), stock(x))
    assert not verdicts[1]


def test_dynamo_is_left_no_guard_on_a_layer(monkeypatch):
    """A release's new kind of guard would leave all results right, and each call several times as slow."""
    layers, pattern = [], fast_guard._Walk.pattern

    def watched(walk, manager, value, is_state):
        found = pattern(walk, manager, value, is_state)
        if isinstance(value, nn.Module):
            layers.append(manager in walk.covered)
        return found

    monkeypatch.setattr(fast_guard._Walk, "pattern", watched)
    model = hotops.accelerate(Net().to(DEVICE), graphs=False)
    with hotops.backend("torch"):
        model(images()), model(images())
    assert layers == [True] * len([*model.modules()])


def test_a_model_that_looks_into_its_own_dictionary_as_those_of_diffusers_do(verdicts):
    class Configured(Model):
        def __getattr__(self, name):
            return (
                self.__dict__["options"][name]
                if name in self.__dict__.get("options", ())
                else super().__getattr__(name)
            )

        def forward(self, x):
            return self.body(x) + self.shift + sum(each.sum() for each in self.parameters())

    stock, x = Configured().to(DEVICE), torch.randn(1, 2, 4, 4, device=DEVICE)
    model = hotops.accelerate(copy.deepcopy(stock), graphs=False)
    for _ in range(3):
        model(x)
    assert verdicts == [True]
    for change in (CHANGES["a literal"], CHANGES["a dictionary's value"], CHANGES["a parameter that goes"]):
        change(stock), change(model)
        torch.testing.assert_close(model(x), stock(x))


def test_two_children_that_become_one_are_seen(verdicts):
    class Counting(Model):
        def forward(self, x):
            return super().forward(x) * len([*self.children()])

    stock, x = Counting().to(DEVICE), torch.randn(1, 2, 4, 4, device=DEVICE)
    stock.other = Leaf()
    model = hotops.accelerate(copy.deepcopy(stock), graphs=False)
    for _ in range(4):
        model(x)
    assert verdicts == [True, True]
    stock.other, model.other = stock.leaf, model.leaf
    torch.testing.assert_close(model(x), stock(x))


def test_a_new_attribute_of_a_layers_base_is_seen(verdicts, monkeypatch):
    stock, model = warmed(x := torch.randn(1, 2, 4, 4, device=DEVICE))
    monkeypatch.setattr(Marked, "doubles", True, raising=False)
    torch.testing.assert_close(model(x), stock(x))
    assert verdicts[0]
    assert not verdicts[1]


def test_an_input_that_is_a_buffer_is_seen(verdicts):
    stock, model = warmed(torch.randn(1, 2, 4, 4, device=DEVICE))
    torch.testing.assert_close(model(model.offset), stock(stock.offset))
    assert verdicts[0]
    assert not verdicts[1]


def test_what_no_trace_has_read_may_change_and_a_layer_may_die(verdicts):
    _, model = warmed(x := torch.randn(1, 2, 4, 4, device=DEVICE))
    model.steps += 1
    weight = weakref.ref(model.body[0].weight)
    model.body[0].weight = nn.Parameter(torch.zeros_like(weight()))
    gc.collect()
    assert weight() is None
    model(x)
    assert verdicts == [True, True]


def test_modes_that_take_turns_keep_their_traces(verdicts, monkeypatch):
    traces, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *args: traces.append(None) or trace(*args))
    model = hotops.accelerate(nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).to(DEVICE), graphs=False)
    x = torch.randn(1, 2, 4, 4, device=DEVICE)
    for mode in [torch.no_grad, torch.inference_mode] * 3:
        with mode():
            for _ in range(4):
                model(x)
        assert verdicts[-1]
    assert len(traces) == 2


def test_an_input_may_have_any_size_that_its_trace_serves(verdicts):
    model = hotops.accelerate(nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).to(DEVICE), graphs=False)
    for size in range(3, 8):
        model(torch.randn(2, 2, size, size, device=DEVICE))
    assert verdicts[-2:] == [True, True]
