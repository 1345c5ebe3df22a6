"""A program that replaces PyTorch's functions gets stock's values, and as many calls of its replacements."""

import copy
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.runtime import arenas, patches
from hotops.runtime.memory import Buffer
from tests.rewrite import pretend_graphs
from tests.support import DEVICE, assert_close, images, python, twins

pytestmark = pytest.mark.filterwarnings("error:hotops")

ALLOCATE, SCALE, IS_FLOAT = Buffer.__call__, Tensor.mul, Tensor.is_floating_point
NORM = "forward_by_columns"


@pytest.fixture(autouse=True)
def _no_poison(_poisoned_buffers, monkeypatch):
    """Filling them would be a call of the program's."""
    monkeypatch.setattr(Buffer, "__call__", ALLOCATE)


@contextmanager
def replacing(*places):
    """Each replacement counts its calls, and changes its result."""
    calls = Counter()

    def replacement(place, stock):
        def call(*args, **keywords):
            calls[place] += 1
            result = stock(*args, **keywords)
            return SCALE(result, 0.75) if type(result) is Tensor and IS_FLOAT(result) else result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for place in places:
            patch.setattr(*place, replacement(place, getattr(*place)))
        yield calls


def step(model, x, create_graph=False):
    y = model(x)
    return y, torch.autograd.grad(y, [x, *model.parameters()], SCALE(y, 0.1), create_graph=create_graph)


def assert_same_when_replacing(places, stock, ours, x, **options):
    seen = []
    for model in (stock, ours):
        with replacing(*places) as calls:
            seen.append((step(model, x, **options), calls))
    assert seen[1][1] == seen[0][1]
    assert_close(seen[1][0], seen[0][0])


def unit(activation, **options):
    return nn.Sequential(nn.Conv2d(4, 4, 1, bias=False, **options), nn.BatchNorm2d(4), activation)


class Zoo(nn.Module):
    """A layer for each family of operators."""

    def __init__(self):
        super().__init__()
        activations = nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.SiLU(), nn.GELU(), nn.Hardswish()
        self.units, self.depthwise = nn.ModuleList(map(unit, activations)), nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.joined = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(8, 4, 3, padding=1))
        self.groups, self.rows, self.head = nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        y = x
        for each in self.units:
            y = each(y) + x
        y = F.interpolate(self.joined(torch.cat([self.depthwise(y), x], 1)), scale_factor=2)
        y = F.max_pool2d(F.silu(self.groups(y)), 2)
        return self.head(self.rows((y * torch.sigmoid(y) + 1).permute(0, 2, 3, 1)))


def reached_by(work):
    """The places of the functions that it calls, as a profiler sees them."""
    names = set()

    def note(frame, event, native):
        if event == "c_call":
            names.add(native.__name__)
        elif event == "call" and frame.f_globals.get("__name__") in ("torch.nn.functional", "torch._tensor"):
            names.add(frame.f_code.co_name)

    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            work()
        finally:
            sys.setprofile(None)
    homes = {torch: patches.TORCH_OPERATORS, F: dir(F), Tensor: dir(Tensor)}
    places = ((home, name) for name in sorted(names) for home, known in homes.items() if name in known)
    return [each for each in places if callable(getattr(*each, None)) and not each[1].startswith(("_", "has_torch"))]


def sweep(backend):
    """The models and their input, what hotops' operators reach, and what stock PyTorch does."""
    (stock, ours), x = twins(Zoo()), images(2, 4, 4, 4, grad=True)

    def both_backwards():
        step(ours, x), step(ours, x, create_graph=True)

    with hotops.backend(backend):
        step(ours, x)
        return stock, ours, x, reached_by(both_backwards), reached_by(lambda: step(stock, x))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_all_that_only_hotops_reaches(backend, launches):
    stock, ours, x, reached, own = sweep(backend)
    places = [each for each in reached if each not in own and each[1] not in patches.UNTRACEABLE]
    assert {(F, "relu6"), (Tensor, "relu_")} <= {*places} if backend == "torch" else (torch, "where") in places
    launches.clear()
    with hotops.backend(backend):
        for create_graph in (False, True):
            assert_same_when_replacing(places, stock, ours, x, create_graph=create_graph)
    assert (NORM in launches) == (backend == "triton")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_function_that_hotops_reaches(backend, plain_by_default):
    *_, x, reached, _ = sweep(backend)
    assert len(reached) > 30
    with hotops.backend(backend):
        for place in reached:
            assert_same_when_replacing([place], *twins(Zoo()), x, create_graph=True)


class Tailed(nn.Module):
    def __init__(self, tail, activation=nn.ReLU6):
        super().__init__()
        self.unit, self.tail = unit(activation()), tail

    def forward(self, x):
        return self.tail(self.unit(x))


USED = {
    "method": ((Tensor, "to"), lambda y: y.to(y.dtype)),
    "unbound method": ((Tensor, "sin"), lambda y: Tensor.sin(y)),
    "method behind a function": ((Tensor, "clamp_min"), F.normalize),
    "function behind a method": ((torch, "norm"), lambda y: y * y.norm()),
    "function behind a dispatcher": ((torch, "max_pool2d"), lambda y: F.max_pool2d(y.sin(), 2)),
    "convolution": ((F, "conv2d"), lambda y: y),
}


@pytest.mark.parametrize(("place", "tail"), USED.values(), ids=USED)
def test_one_that_comes_and_goes(place, tail, launches, triton_backend):
    (stock, ours), x = twins(Tailed(tail)), images(2, 4, 2, 2, grad=True)
    for places in [[], [place]] * 2:
        assert_same_when_replacing(places, stock, ours, x)
    assert launches.count(NORM) == 4


@pytest.mark.parametrize("name", ["__rmul__", "__getitem__", "size"])
def test_one_that_no_trace_could_leave_out(name, launches, triton_backend):
    (stock, ours), x = twins(Tailed(lambda y: 2 * y[: y.size(0)])), images(2, 4, 2, 2, grad=True)
    assert_same_when_replacing([], stock, ours, x)
    with pytest.warns(RuntimeWarning, match=f"has replaced PyTorch's `{name}`"):
        assert_same_when_replacing([(Tensor, name)], stock, ours, x)
    with replacing((Tensor, name)):
        assert f"`{name}`" in str(hotops.explain(stock, x))
    assert_same_when_replacing([], stock, ours, x)
    assert launches.count(NORM) == 2


def test_an_inherited_method_that_is_put_back_by_assignment(monkeypatch):
    for name in ("__getitem__", "__setitem__", "size"):
        monkeypatch.setattr(Tensor, name, getattr(Tensor, name))
    assert not patches.replaced()


def test_a_copy_of_a_switch_is_the_replacement():
    assert copy.deepcopy(patches.Switch(F.relu6, F.silu)) is F.silu


def test_one_of_pytorchs_own_in_anothers_place(monkeypatch):
    (stock, ours), x = twins(Tailed(torch.sin)), images(2, 4, 2, 2, grad=True)
    monkeypatch.setattr(F, "relu6", F.silu)
    with hotops.backend("torch"):
        assert_close(step(ours, x), step(stock, x))


def test_a_replacement_between_forward_and_backward(launches, triton_backend):
    x, seen = images(2, 4, 2, 2, grad=True), []
    for model in twins(Tailed(nn.Identity())):
        y = model(x)
        with replacing((torch, "where")) as calls:
            seen.append(torch.autograd.grad(y, x, SCALE(y, y), create_graph=True))
        assert not calls
    assert_close(*seen)
    assert NORM in launches


def test_a_recomputation_inside_a_kernels_backward(launches, triton_backend):
    class Model(Tailed):
        def forward(self, x):
            return checkpoint(lambda x: self.unit(self.tail(x)), x, use_reentrant=False)

    assert_same_when_replacing([(torch, "tanh")], *twins(Model(nn.Tanh())), images(2, 4, 2, 2, grad=True))
    assert launches.count(NORM) == 2


def test_hooks_and_other_threads_keep_the_replacement(launches, triton_backend):
    (_, ours), one, seen = twins(Tailed(torch.sin)), torch.ones((), device=DEVICE), set()

    def look():
        seen.update((F.relu6(one).item(), one.abs().item()))

    def pack(tensor):
        look()
        thread = threading.Thread(target=look)
        thread.start(), thread.join()
        return tensor

    with replacing((F, "relu6"), (Tensor, "abs")), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        before = F.relu6, vars(Tensor)["abs"]
        step(ours, images(2, 4, 2, 2, grad=True))
        assert before[0] is F.relu6
        assert before[1] is vars(Tensor)["abs"]
    assert seen == {0.75}
    assert NORM in launches


def test_a_replayed_model(monkeypatch):
    if DEVICE.type != "cuda":
        pretend_graphs.install(monkeypatch)
    replays, run = [], arenas.Arena.run
    monkeypatch.setattr(arenas.Arena, "run", lambda *args: (replays.append(None), run(*args)))
    (stock, ours), x = twins(Tailed(torch.sin)), images(2, 4, 2, 2, grad=True)
    hotops.accelerate(ours, graphs=True)
    with hotops.backend("torch"):
        for _ in range(5):
            assert_same_when_replacing([(F, "relu6"), (Tensor, "to"), (torch, "empty_like")], stock, ours, x)
    assert replays


def test_other_functions_are_not_counted(monkeypatch):
    for home, name in (torch, "load"), (torch, "save"), (Tensor, "__repr__"), (Tensor, "show"), (F, "swish"):
        monkeypatch.setattr(home, name, lambda *_: None, raising=False)
    assert patches.replaced() == set()
    assert {name for (_, name), _ in patches._foreigners()} == {
        "show",
        "swish",
    }  # each costs a look at PyTorch's source


BEFORE_IMPORT = """
import torch, torch.nn.functional as F
from torch import nn

def refuse(*args, **keywords):
    raise AssertionError("the model does not call this")

F.relu6 = F.leaky_relu = F.max_pool2d = torch.Tensor.relu_ = refuse
from tests.support import assert_same_step, images, twins
import hotops
from hotops.runtime import patches

assert patches.replaced() == {"relu6", "leaky_relu", "max_pool2d", "relu_"}
with hotops.backend("torch"):
    assert_same_step(*twins(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU6())), images())
"""


def test_one_from_before_hotops_was_imported():
    run = python("-c", BEFORE_IMPORT, **({"TRITON_INTERPRET": "1"} if DEVICE.type == "cpu" else {}))
    assert run.returncode == 0, run.stderr
