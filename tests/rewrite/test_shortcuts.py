"""Tracing's shortcuts change nothing in a graph."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from hotops.rewrite.model.calls import Captured
from hotops.runtime import dynamo
from hotops.runtime.tracing import fakes, shortcuts
from tests.support import DEVICE


def layers():
    """With like layers, unlike ones, frozen ones, and parameters that share memory."""
    blocks = [(nn.Conv2d(4, 4, 3, padding=1, groups=n), nn.BatchNorm2d(4), nn.ReLU(inplace=True)) for n in (1, 1, 2, 2)]
    model = nn.Sequential(*(each for block in blocks for each in block), nn.Linear(6, 6), nn.Linear(6, 6)).to(DEVICE)
    model[:3].requires_grad_(False)
    model[4].eval()
    model[7].weight.data, model[7].bias.data = torch.ones(8, device=DEVICE).chunk(2)
    model[10].weight.data = model[10].bias.data
    return model


def traced(model, x):
    """All that patterns may ask of each node's value."""
    found = []

    def backend(module, inputs):
        memories = {}
        for node in module.graph.nodes:
            if (fake := dynamo.example(node)) is not None:
                memory = memories.setdefault(fake.untyped_storage(), len(memories))
                form = fake.shape, fake.stride(), fake.storage_offset(), fake.dtype, fake.device, memory
                found.append((node.name, form, fake.requires_grad, fake.is_leaf, isinstance(fake, nn.Parameter)))
        return dynamo.forward_of(module)

    Captured(backend)(nn.Sequential.forward, model, x)
    return found


@pytest.mark.parametrize(
    ("layout", "mode"),
    [
        (torch.contiguous_format, nullcontext),
        (torch.channels_last, lambda: torch.autocast(DEVICE.type, torch.bfloat16)),
        (torch.channels_last, torch.no_grad),
    ],
    ids=["contiguous", "autocast", "no_grad"],
)
def test_quick_fakes_are_those_that_dynamo_would_make(layout, mode, monkeypatch):
    model, x = layers().to(memory_format=layout), torch.ones(2, 4, 6, 6, device=DEVICE).to(memory_format=layout)
    made, new = [], fakes._new
    monkeypatch.setattr(fakes, "_new", lambda *args: made.append(1) or new(*args))
    with mode():
        quick, count = traced(model, x), len(made)
        monkeypatch.setattr(shortcuts, "taken", nullcontext)
        monkeypatch.setattr(fakes.Results, "of", lambda *args: args[-1]())
        assert quick == traced(model, x)
    assert count == len(made) > 25


@pytest.mark.parametrize("collects", [True, False])
def test_the_garbage_collector_is_left_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        assert traced(nn.Sequential(nn.ReLU()), torch.ones(2))
        assert gc.isenabled() == collects
    finally:
        gc.enable()
