"""The patterns agree with each other, when all fire as on large tensors. `TEST_EXAMPLES=500` runs so many."""

import copy
import os
import random
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import pytest
import torch

import hotops
from hotops.ops.dense import rule
from hotops.ops.group_norm import candidates
from hotops.rewrite import backend, layout
from hotops.rewrite.patterns import bias, conv, group_norm, splits, terms
from hotops.runtime import device
from hotops.tuner import choosing, dispatch, host_cost, state
from tests.rewrite.networks import network
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("error:hotops")

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
FLOORS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
DRAWS = 4
"""Of data. Rounding may cross a kink or break a tie in some, where a fault shows in all."""


class Setting(NamedTuple):
    dtype: torch.dtype
    half: torch.dtype
    """What autocast narrows to, and what the input is exact in."""
    autocast: bool
    learns: bool
    input_learns: bool
    replayed: bool
    ignored: int
    """The output, if there is one of that index, that the loss leaves out."""


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """There autocast widens more calls, and group norm is contiguous. The CPU's channels-last one can crash."""

    def normalized(x, groups, weight=None, bias=None, eps=1e-5, _=True):
        return torch.native_group_norm(x.contiguous(), weight, bias, *x.shape[:2], x[0, 0].numel(), groups, eps)[0]

    def widening(operator, *args):
        with torch.autocast("cpu", enabled=False):
            return operator(*(each.float() if torch.is_tensor(each) else each for each in args))

    monkeypatch.setattr(group_norm, "_keeps_channels_last", group_norm._keeps_channels_last.__wrapped__)
    resizing = [f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "nearest1d", "nearest2d")]
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("group_norm", normalized, "AutogradCPU")
        for name in ["group_norm", "layer_norm", "rsqrt", "softmax.int", *resizing]:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(widening, operator), "AutocastCPU")
        yield


def as_if_large(monkeypatch, rng):
    """Each rule gives any answer, though always the same one to the same question."""
    salt, dense_share, kernel_share = rng.random(), rng.choice([0, 0.6, 1, 1, 1]), rng.choice([0.6, 1, 1])

    def saving(problem, may_fuse=True):
        geometry = problem.geometry
        return 100 * (random.Random(f"{salt}{geometry.spans}{geometry.inputs}").random() < dense_share)

    def verdict(task, kernels_only):
        draw = random.Random(f"{salt}{task.signature.text()}")
        others = list(task.candidates) if device.interpreting() else [task.operator.baseline]
        if kernels_only or task.operator.kernel_obstacle(task.problem):
            return choosing.verdict(task, kernels_only)
        eager, replayed = (task.first if draw.random() < kernel_share else draw.choice(others) for _ in range(2))
        return choosing.Verdict(eager, "drawn", replayed)

    monkeypatch.setattr(dispatch, "verdict", verdict)
    monkeypatch.setattr(rule, "convolving", saving)
    monkeypatch.setattr(host_cost, "pays_eagerly", lambda *_: True)
    monkeypatch.setattr("hotops.ops.dense.statistics.MAX_PADDING", 100)
    for owner, name, value in [
        (rule, "LEAST", 0),
        (rule, "LEAST_FOR_STATISTICS", 0),
        (candidates, "HOPELESS_LOOP", 0),
        (terms, "MIN_ELEMENTS", 100),
        (splits, "MIN_ELEMENTS", 0),
        (bias, "MIN_ELEMENTS", 0),
        (bias, "_adds_its_bias_apart", lambda _: True),
        (layout, "_is_faster_turned", lambda _: True),
        (layout, "COST", 0),
        (conv, "may_pay", lambda *_: rng.random() < 0.3),
    ]:
        if rng.random() < 0.85:
            monkeypatch.setattr(owner, name, value)
    state.reconsider_choices()


def step(model, x, setting, is_exact=False):
    """All that the caller could see, by name."""
    model.zero_grad()
    leaf = x.to(torch.float64 if is_exact else setting.dtype, copy=True).requires_grad_(setting.input_learns)
    autocast = torch.autocast(DEVICE.type, setting.half, enabled=setting.autocast and not is_exact)
    with torch.set_grad_enabled(setting.learns), autocast, host_cost.replayed() if setting.replayed else nullcontext():
        outputs = model(given := leaf.clone())
    seen = {f"output {i}": each.detach().clone() for i, each in enumerate(outputs)} | {"input": given.detach().clone()}
    weights = (torch.arange(each.numel(), device=DEVICE).view(each.shape).square() % 7 - 2.5 for each in outputs)
    losses = [(each * weight).sum() for each, weight in zip(outputs, weights, strict=True)]
    if losses := [each for i, each in enumerate(losses) if each.requires_grad and i != setting.ignored]:
        sum(losses).backward()
    for each in outputs:  # which shows those that share memory
        each.detach().mul_(2)
    seen |= {f"overwritten {i}": each.detach() for i, each in enumerate(outputs)}
    grads = {f"grad {name}": each.grad for name, each in [("input", leaf), *model.named_parameters()]}
    seen |= {name: each for name, each in grads.items() if each is not None}
    return seen | {name: each.clone() for name, each in model.named_buffers()}


def example(rng, half):
    """One that PyTorch can run."""
    while True:
        dtype, autocast = rng.choice([(half, False), (torch.float32, True)] * 2 + [(torch.float32, False)])
        learns = rng.random() < 0.65
        input_learns = learns and rng.random() < 0.6
        setting = Setting(dtype, half, autocast, learns, input_learns, rng.random() < 0.5, rng.randint(1, 6))
        with suppress(RuntimeError, ValueError, IndexError):
            model, source, shape = network(rng, rng.randint(5, 18))
            memory_format = CHANNELS_LAST.get(len(shape) * (rng.random() < 0.65), torch.contiguous_format)
            model.to(DEVICE, dtype, memory_format=memory_format)
            for layer in model.layers:
                layer.train(learns != (rng.random() < 0.15)).requires_grad_(rng.random() < 0.85)
            x = torch.randn(shape, device=DEVICE).contiguous(memory_format=memory_format)
            step(copy.deepcopy(model), x, setting)
            step(copy.deepcopy(model).double(), x, setting, is_exact=True)
            return model, source, x, setting


def inaccurate(exact, ours, stock, setting):
    assert ours.keys() == stock.keys()
    floor = FLOORS[setting.half if setting.autocast else setting.dtype]
    # A bias before a norm has a gradient of 0, but for rounding.
    least = max([each.norm() for name, each in exact.items() if name.startswith("grad")], default=0) / 10
    for name, value in exact.items():
        assert (ours[name].dtype, ours[name].shape) == (stock[name].dtype, stock[name].shape), name
        scale = max(value.double().norm(), least * name.startswith("grad"))
        error, stocks = ((each[name] - value).double().norm() for each in (ours, stock))
        if stocks.isfinite() and not error <= 3 * stocks + floor * scale:
            yield name
        if name.startswith("overwritten"):
            assert ours[name].stride() == stock[name].stride(), name


def always_inaccurate(models, like, setting):
    always = None
    for _ in range(DRAWS):
        x = torch.randn_like(like).to(setting.half)
        wrong = set(inaccurate(*(step(each, x, setting, each is models[0]) for each in models), setting))
        if not (always := wrong & (always or wrong)):
            break
    return always


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_EXAMPLES", 30 if device.interpreting() else 3))))
def test_a_network_gives_what_pytorch_gives(seed, monkeypatch, plain_by_default):
    rng = random.Random(seed)
    # The interpreter's bfloat16 is wrong.
    half = torch.bfloat16 if seed % 3 and not device.interpreting() else torch.float16
    stock, source, x, setting = example(rng, half)
    as_if_large(monkeypatch, rng)
    rewritten = []
    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, rewritten.append))
    print(setting, x.shape, x.stride(), stock, source, [each.training for each in stock.layers], sep="\n")
    models = copy.deepcopy(stock).double(), hotops.accelerate(copy.deepcopy(stock)), stock
    assert not always_inaccurate(models, x, setting)
    assert rewritten
    if seed % 4 == 3:  # the second trace has symbolic sizes
        assert not always_inaccurate(models, torch.cat([x, x[:1]]), setting)
