"""Tracing's shortcuts change nothing in a graph."""

import functools
import gc
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from hotops.rewrite.model.calls import Captured
from hotops.runtime import dynamo, toolchain
from hotops.runtime.tracing import fakes, frames, likeness, shortcuts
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


def traced(model, *inputs):
    """All that patterns may ask of each node's value."""
    found = []

    def backend(module, _):
        memories = {}
        for node in module.graph.nodes:
            if (fake := dynamo.example(node)) is not None:
                memory = memories.setdefault(fake.untyped_storage(), len(memories))
                form = str(fake.shape), str(fake.stride()), fake.storage_offset(), fake.dtype, fake.device, memory
                found.append((node.name, form, fake.requires_grad, fake.is_leaf, isinstance(fake, nn.Parameter)))
        return dynamo.forward_of(module)

    captured = Captured(backend)
    for x in inputs:
        captured(nn.Sequential.forward, model, x)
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
    inputs = x, torch.ones(3, 4, 5, 6, device=DEVICE).to(memory_format=layout)  # the second has symbolic sizes
    made, new = [], fakes._new
    monkeypatch.setattr(fakes, "_new", lambda *args: made.append(1) or new(*args))
    with mode():
        quick, count = traced(model, *inputs), len(made)
        monkeypatch.setattr(shortcuts, "taken", nullcontext)
        monkeypatch.setattr(fakes.Results, "of", lambda *args: args[-1]())
        assert quick == traced(model, *inputs)
    assert count == len(made) > 25


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_fake_on_the_gpu_is_resized_into_the_real_layout(mode, layout):
    real, keywords = torch.empty(2, 3, 4, 4, device=DEVICE, memory_format=layout), {"size": 8, "mode": mode}
    with FakeTensorMode():
        x = torch.empty_strided(real.shape, real.stride(), device="cuda")
        found = fakes.Results().of(F.interpolate, (x,), keywords, lambda: F.interpolate(x, **keywords))
    assert found.stride() == F.interpolate(real, **keywords).stride()


class Repeats(nn.Module):
    """Most layers have one like them before. Some differ from it in one way."""

    def __init__(self):
        super().__init__()
        convolutions = [nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode) for mode in ("zeros", "reflect") * 3]
        norms = [nn.BatchNorm2d(4, momentum=momentum) for momentum in (0.1, 0.1, 0.1, 0.2, None, None)]
        others = [make() for make in (nn.SiLU, lambda: nn.ReLU(True), lambda: nn.GroupNorm(2, 4)) for _ in range(2)]
        self.layers = nn.ModuleList([*convolutions, *norms, *others, others[0], norms[1]])
        convolutions[2].weight, convolutions[4].bias = convolutions[0].weight, None
        convolutions[5].register_forward_hook(lambda _, __, y: 2 * y)
        norms[2].eval()

    def forward(self, x):
        x = x * self.layers[0].groups
        for layer in self.layers:
            x = layer(x)
        return x


def graphs_and_guards(monkeypatch):
    """Of four steps, in which the batch and a momentum change."""
    found, make = [], frames.Trace.__init__

    def backend(module, inputs):
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        paths = [[*node.meta.get("nn_module_stack", {}).values()] for node in calls]
        found.append(
            [(each.target, str(each.args), each.kwargs, path) for each, path in zip(calls, paths, strict=True)]
        )
        return dynamo.forward_of(module)

    def noting_guards(trace, output, *rest):
        guards = [each for each in output.tracer_output.output_graph.guards if each.name.startswith("L[")]
        found.append({(g.name, g.create_fn_name(), getattr(g.create_fn, "keywords", {}).get("attr")) for g in guards})
        make(trace, output, *rest)

    model, captured = Repeats().to(DEVICE), Captured(backend)
    with monkeypatch.context() as patch:
        patch.setattr(frames.Trace, "__init__", noting_guards)
        for step in range(4):
            model.layers[7].momentum = 0.1 / (1 + step)
            captured(Repeats.forward, model, torch.ones(2 + step, 4, 3, 3, device=DEVICE))
    return found


def test_like_layers_get_the_nodes_and_guards_that_dynamo_would_make(monkeypatch):
    copies, copy = [], likeness._copy
    monkeypatch.setattr(likeness, "_copy", lambda *args: copies.append(args[2].value) or copy(*args))
    quick = graphs_and_guards(monkeypatch)
    assert len(copies) >= 16
    monkeypatch.setattr(likeness, "KINDS", ())
    assert quick == graphs_and_guards(monkeypatch)
    assert len(quick) == 4


def test_a_replaced_forward_is_traced_for_each_layer(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x.repeat(2) * self.in_features * len(x))
    model, x = nn.Sequential(nn.Linear(1, 2), nn.Linear(3, 4)), torch.ones(2)
    captured = Captured(lambda module, _: dynamo.forward_of(module))
    assert captured(nn.Sequential.forward, model, x).tolist() == [24] * 8


def test_the_sides_of_an_image_begin_to_vary_together():
    images = [torch.ones(1, 3, *sides, device=DEVICE) for sides in [(4, 4), (6, 4), (4, 6)]]
    found = traced(nn.Sequential(nn.Conv2d(3, 2, 1)).to(DEVICE), *images)
    assert [name for name, *_ in found].count(found[-1][0]) == 2


def test_the_compiler_is_tried_beside_the_first_trace(monkeypatch):
    def fail():
        threads.append(threading.current_thread())
        return "it is tried"

    threads = []
    monkeypatch.setattr(toolchain, "_build_fault", fail)
    monkeypatch.setattr(toolchain, "_hash_triton", tuple)
    monkeypatch.setattr(toolchain, "announced", str)
    monkeypatch.setattr(toolchain, "fault", functools.cache(toolchain.fault.__wrapped__))
    monkeypatch.setattr(toolchain, "_early_builds", [])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for _ in range(2):
        with toolchain.warming_up():
            assert toolchain.fault(compiles=True) == "it is tried"
    assert [each.is_alive() for each in threads] == [False]


@pytest.mark.parametrize("collects", [True, False])
def test_the_garbage_collector_is_left_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        assert traced(nn.Sequential(nn.ReLU()), torch.ones(2))
        assert gc.isenabled() == collects
    finally:
        gc.enable()
