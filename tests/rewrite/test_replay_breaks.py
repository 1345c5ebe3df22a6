"""Tensors that cross a graph break on loan: nothing is copied, and the program sees no difference."""

import gc
import io

import pytest
import torch
from torch import nn

import hotops
from hotops.rewrite.model import graph_caches
from hotops.rewrite.replay import breaks, copies
from hotops.runtime import arenas, leases
from tests.rewrite.test_replay import assert_same_training, pair, recordings, replays  # noqa: F401
from tests.support import DEVICE, Block, images, needs_gpu

SHAPE = (8, 8, 96, 96) if DEVICE.type == "cuda" else (2, 8, 4, 4)
"""Small tensors are never lent on a GPU."""


@torch.compiler.disable
def look(model, x):
    model.visit(x)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = Block(), Block(), nn.Sequential(Block(), nn.AdaptiveAvgPool2d(1))

    def visit(self, x):
        pass

    def forward(self, x):
        x = self.first(x).tanh()
        look(self, x)
        x = self.second(x).tanh()
        look(self, x)
        return self.third(x)


def step(model, i=0):
    y = model(x := images(*SHAPE, grad=True))
    y.square().mean().backward()
    return y, x.grad


def inference(model, i=0):
    with torch.no_grad():
        return model.eval()(images(*SHAPE))


def is_lent(tensor):
    return tensor.untyped_storage() in arenas.lenders


def loans_in(model, call=step):
    """Whether each tensor at a break is on loan, in one more call."""
    seen, model.visit = [], lambda x: seen.append(is_lent(x))
    call(model)
    del model.visit
    return seen


@pytest.fixture
def copied(monkeypatch):
    """The shape of each tensor that is copied into or out of an arena."""
    shapes, fill, copy_each = [], copies.Inlet.fill, copies.copy_each
    monkeypatch.setattr(copies.Inlet, "fill", lambda self, x: (shapes.append(x.shape), fill(self, x)))
    monkeypatch.setattr(copies, "copy_each", lambda to, of: (shapes.extend(x.shape for x in of), copy_each(to, of)))
    return shapes


def test_inference_copies_only_the_models_input(copied):
    stock, ours = pair(Broken())
    assert_same_training(stock, ours, inference)
    copied.clear()
    assert loans_in(ours, inference) == [True, True]
    assert copied.count(SHAPE) == 1
    assert len(recordings(ours)) == 3


def test_training_copies_no_activation_and_each_gradient_once(copied):
    stock, ours = pair(Broken())
    assert_same_training(stock, ours, step)
    copied.clear()
    y = ours(images(*SHAPE, grad=True))
    assert copied.count(SHAPE) == 1
    copied.clear()
    y.square().mean().backward()
    assert copied.count(SHAPE) in (2 + 1, 2 + 2)  # a seed at each break, and the input's uses, fused or not


@pytest.mark.parametrize("call", [step, inference])
@pytest.mark.parametrize("since", [0, 3])
def test_what_the_program_keeps_is_never_overwritten(call, since):
    def keeping(model, i):
        kept = []
        model.visit = lambda x: kept.append(x.detach()) if i >= since else None
        return call(model), kept

    stock, ours = pair(Broken())
    assert_same_training(stock, ours, keeping, steps=7)
    before = graph_caches(ours)[0].replays
    assert loans_in(ours, call) == [False, False]
    assert graph_caches(ours)[0].replays - before == len(recordings(ours)) == 3


def test_gradients_that_the_program_keeps_are_never_overwritten():
    def keeping(model, i):
        kept = []
        model.visit = lambda x: x.register_hook(kept.append) if i >= 3 else None
        return step(model), kept

    assert_same_training(*pair(Broken()), keeping, steps=7)


def saved_and_loaded(x):
    torch.save(x.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def read_on_another_stream(x):
    if DEVICE.type == "cuda":
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            x.record_stream(stream)
            return x.detach().clone()


VISITS = {
    "storage": lambda x: (x.storage_offset(), x.untyped_storage().nbytes(), x.stride(), x._is_view()),
    "unseen write": lambda x: x.data.mul_(0.5).sum(),
    "pickle": saved_and_loaded,
    "stream": read_on_another_stream,
    "empty cache": lambda x: torch.cuda.empty_cache(),
}


@pytest.mark.parametrize("call", [step, inference])
@pytest.mark.parametrize("visit", VISITS.values(), ids=VISITS)
def test_a_loan_is_an_ordinary_tensor(visit, call):
    lent = []

    def visiting(model, i):
        seen = []
        model.visit = lambda x: (lent.append(is_lent(x)), seen.append(visit(x))) if i == 3 else None
        result = call(model)
        if i == 5 and DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return result, seen

    with hotops.backend("torch"):  # kernels save other tensors, which an unseen write would show
        assert_same_training(*pair(Broken()), visiting, steps=6)
    assert lent[:3] == [False, False, True]


@pytest.mark.parametrize("which", [0, 1])
def test_overwriting_a_saved_loan_is_an_error(which):
    _, ours = pair(Broken())
    for _ in range(3):
        step(ours)
    seen = []
    ours.visit = seen.append
    y = ours(images(*SHAPE, grad=True))
    assert is_lent(seen[which])
    seen[which].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.square().mean().backward()


class Checked(Broken):
    def forward(self, x):
        x = self.first.conv(x)
        if self.statistic(x) > 1e9:
            return x
        look(self, x)
        return self.third(x.relu_())


@pytest.mark.parametrize("statistic", [lambda x: x.abs().max(), lambda x: x.norm().detach(), lambda x: x.norm()])
def test_a_loan_that_only_a_dropped_branch_saved_may_be_overwritten(statistic):
    (model := Checked()).statistic = statistic
    stock, ours = pair(model)
    assert_same_training(stock, ours, step)
    assert loans_in(ours) == [True]


def two_forwards(model):
    ys = [model(images(*SHAPE, grad=True)) for _ in range(2)]
    sum(y.square().mean() for y in ys).backward()
    return ys


def two_backwards(model):
    y = model(images(*SHAPE, grad=True))
    y.square().mean().backward(retain_graph=True)
    y.mean().backward()
    return y


def penalty(model):
    (slope,) = torch.autograd.grad(model(x := images(*SHAPE, grad=True)).square().mean(), x, create_graph=True)
    slope.square().sum().backward()
    return slope


def profiled(model):
    with torch.autograd.profiler.profile():
        return step(model)


@pytest.mark.parametrize("unusual", [two_forwards, two_backwards, penalty, profiled, inference])
@pytest.mark.parametrize("steps", [{3}, range(6)], ids=["once", "always"])
def test_unusual_steps(unusual, steps):
    assert_same_training(*pair(Broken()), lambda model, i: (unusual if i in steps else step)(model.train()), steps=6)


def test_a_forward_without_a_backward_frees_its_arenas():
    _, ours = pair(Broken())
    for _ in range(3):
        step(ours)
    gc.disable()
    try:
        assert loans_in(ours, lambda model: model(images(*SHAPE, grad=True))) == [True, True]
        assert [each.arena.is_free for each in recordings(ours)] == [True] * 3
    finally:
        gc.enable()


class Skipping(Broken):
    def forward(self, x):
        for block in self.order:
            x = getattr(self, block)(x)
            look(self, x)
        return self.third(x)


def test_inputs_that_keep_moving_are_copied_in_the_end():
    orders = ["first", "second"], ["second", "first"], ["first"], ["second"], ["first", "first"]

    def shuffled(model, i):
        model.order = orders[i % len(orders)]
        return inference(model)

    stock, ours = pair(Skipping())
    assert_same_training(stock, ours, shuffled, steps=len(orders) * (3 + breaks.MAX_MISHAPS))
    before = recordings(ours)
    assert_same_training(stock, ours, shuffled, steps=len(orders))
    assert recordings(ours) == before != []


def test_nothing_is_lent_where_a_pinned_arena_would_crowd_the_program(monkeypatch):
    stock, ours = pair(Broken())
    assert_same_training(stock, ours, inference)
    assert loans_in(ours, inference) == [True, True]
    monkeypatch.setattr(arenas, "room", lambda device: 0)
    monkeypatch.setattr(arenas.Pressure, "on", lambda device: arenas.Pressure(1, 0.5))
    assert_same_training(stock, ours, inference, steps=12)
    assert loans_in(ours, inference) == [False, False]
    assert len(recordings(ours)) == 3


def test_only_what_the_allocator_can_split_off_is_lent():
    memory = torch.empty(20 * leases.SMALL, dtype=torch.uint8)
    spans = {(0, 2): False, (3, 5): True, (4, 6): False, (5, 7): True, (8, 10): False, (11, 12): False}
    spans |= {(13, 15): True, (17, 19): False, (18, 20): True}
    pieces = {span: memory[span[0] * leases.SMALL : span[1] * leases.SMALL] for span in spans}
    found = leases.separable(range(memory.data_ptr(), memory.data_ptr() + memory.nbytes), pieces.values())
    assert {span: any(each is piece for each in found) for span, piece in pieces.items()} == spans


@needs_gpu
def test_loans_leave_no_memory_behind():
    _, ours = pair(Broken())
    gc.collect()
    held = []
    for _ in range(12):
        step(ours)
        held.append(torch.cuda.memory_allocated())
    assert loans_in(ours) == [True, True]
    assert len(set(held[4:])) == 1
