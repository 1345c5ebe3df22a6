"""Programs that Dynamo's model of Python gets wrong. Each must do as in stock PyTorch, and keep its kernels."""

import collections
import contextlib
import copy
import functools
import gc
import inspect
import logging
import math
import os
import random
import signal
import sys
import threading
import tracemalloc
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.rewrite import backend
from hotops.rewrite.model import graph_caches
from hotops.runtime.tracing import fakes
from hotops.runtime.tracing.frames import Tracer
from tests.support import DEVICE, assert_close, images, outcome, python, twins

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]

NORM = "forward_by_columns"


@pytest.fixture
def captures(monkeypatch):
    """An entry for each function that has been traced, with a graph or without."""
    seen, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *args: seen.append(args[1].__name__) or trace(*args))
    return seen


def followed_by(tail):
    """A class of its own: a convolution, a batch norm and a ReLU, and then `tail(self, y)`."""

    class Model(nn.Module):
        gain = 1.0

        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4)
            self.calls, self.scale, self.history, self.rng = 0, 1.0, [], random.Random(5)

        def forward(self, x):
            return tail(self, F.relu(self.norm(self.conv(x))))

        def scaled(self, y):
            return y * 2

    return Model


def run(model, steps=3, between=lambda model, step: None, before_backward=lambda model, step: None):
    """All that a program could see of a few steps."""
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    values, others = [], []
    for step in range(steps):
        between(model, step)
        model.zero_grad()
        y = outcome(model, images(2, 3, 2, 2))
        if isinstance(y, torch.Tensor):
            before_backward(model, step)
            y.sin().sum().backward()
            values.append((y, [each.grad for each in model.parameters()], copy.deepcopy(model.state_dict())))
        else:
            others.append((type(y), str(y)))
        others.append((random.random(), np.random.rand(), torch.rand(1).item(), torch.is_grad_enabled()))
    return values, others, getattr(model, "calls", None), repr(getattr(model, "history", None))


def assert_same_runs(make, **options):
    """`make` gives a class. Each side has its own, as the program may change it."""
    seen = []
    for prepare in (lambda model: model), hotops.accelerate:
        torch.manual_seed(0)
        seen.append(run(prepare(make()().to(DEVICE, memory_format=torch.channels_last)), **options))
    assert seen[1][1:] == seen[0][1:]
    assert_close(seen[1][0], seen[0][0])


def defined(source):
    exec(source, scope := {})
    return scope["_"]


TAILS = {}


def tail(function):
    TAILS[function.__name__] = function
    return function


@tail
def writing_ahead_in_a_dictionary(self, y):
    maps = {"low": y, "high": y + 1}
    for each in maps.values():
        maps["high"] = each * 2
    for name, each in maps.items():
        maps[name] = each + 1
    return maps["high"]


@tail
def reshaping_in_place(self, y):
    y = y[None] * 2
    before = y.mean(-1)
    same = y.squeeze_(0)
    torch.ops.aten.transpose_(y, 0, 1)
    return y * (y.dim() + len(y) + (same is y)) / 16 + before.mean()


@tail
def naming_an_autocast(self, y):
    with torch.autocast(y.device.type, enabled=False) as mode:
        return y * (2 if mode is None else 3)


@tail
def shuffle(self, y):
    order = list(range(4))
    random.shuffle(order)
    return y[:, order]


class Scaling(nn.Module):
    def forward(self, pieces):
        return pieces[0] * pieces[1].abs().mean().item()


@tail
def break_after_a_comprehension_in_a_loop_that_may_return(self, y):
    kept, layers = [y], [nn.Tanh(), Scaling()]
    for layer in layers:
        y = layer([y if j < 0 else kept[j] for j in (0, -1)] if isinstance(layer, Scaling) else y)
        if len(layers) < 3:
            layers.append(torch.sin)
        if self.calls:
            return y
    return y


@tail
def sample(self, y):
    return y[:, random.sample(range(4), 3)] * random.random()


@tail
def own_generator(self, y):
    return y * self.rng.random() + self.rng.randint(0, 9)


@tail
def numpy_scalar(self, y):
    self.history.append(type(np.median(np.arange(4.0))))
    return y


@tail
def numpy_random(self, y):
    return y * torch.from_numpy(np.random.rand(4, 1, 1)).to(y)


@tail
def seeds(self, y):
    np.random.seed(3)
    y = y + torch.rand_like(y)
    torch.manual_seed(self.calls)
    return y + torch.rand(4, 1, 1, device=y.device)


@tail
def caught_error(self, y):
    try:
        torch.linalg.cholesky(-torch.eye(2) - y.detach().mean().cpu())
    except RuntimeError:
        return -y
    return y


@tail
def final_clause(self, y):
    try:
        return y[:, torch.tensor([0], device=y.device)] + torch.ones(2)[torch.tensor(5)]
    finally:
        self.calls += 1


@tail
def failed_assert(self, y):
    return _asserting(y)


_asserting = defined("def _(y):\n    assert (y < 0).all(), 'too large'\n    return y")  # pytest would rewrite it


@tail
def count_before_an_error(self, y):
    self.calls += 1
    return y * torch.ones(2)[torch.tensor([5])]


@tail
def error_under_no_grad(self, y):
    with torch.no_grad():
        return y * torch.ones(2)[torch.tensor([5])]


@tail
def asks_about_the_compiler(self, y):
    return y * 2 if torch.compiler.is_compiling() or torch.compiler.is_dynamo_compiling() else y


@tail
def order_of_a_set(self, y):
    return y[:, list({3, 1, 2})]


@tail
def cached_function(self, y):
    return y * _counted(self)


@functools.lru_cache(1)
def _counted(model):
    model.calls += 1
    return model.calls


@tail
def text_of_a_tensor(self, y):
    count = torch.zeros(1)
    text = f"{count}"
    count += 1
    self.history.append(text)
    return y


@tail
def largest_tensor(self, y):
    return max(y, y * 2)


@tail
def suspended_generator(self, y):
    draws = (torch.rand(1).to(y) for _ in range(2))
    self.calls += 1
    return y * torch.rand(1).to(y) + next(draws)


@tail
def class_counter(self, y):
    type(self).gain += 0.01
    return y * next(each for each in reversed(type(self).__mro__) if "gain" in vars(each)).gain


@tail
def own_context_manager(self, y):
    class Forgiving:
        def __enter__(self):
            return self

        def __exit__(self, *error):
            return True

    with Forgiving():
        y = y * torch.ones(2)[torch.tensor([5])]
    return y


@tail
def warning(self, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.warn("once a call", stacklevel=1)
    self.calls += len(caught)
    return y


@tail
def warning_from_pytorch(self, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = Implicit()(y)
    self.calls += len(caught)
    return y


class Implicit(nn.Module):
    def forward(self, x):
        return F.softmax(x)


@tail
def unused_error(self, y):
    torch.ones(2)[torch.tensor([5])]
    return y


@tail
def tensor_in_a_list(self, y):
    return y * (y + 1 in [y])


@tail
def keyword_given_twice(self, y):
    return self.scaled(**{"y": y}, **{"y": -y})


@tail
def dropout_that_returns_its_input(self, y):
    return y * (F.dropout(y, training=False) is y)


@tail
def detached_in_place(self, y):
    return y * (y + 1).detach_().requires_grad


@tail
def iterator_over_a_list_that_grows(self, y):
    items = [1, 2]
    rest = iter(items)
    self.calls += 1
    items.append(3)
    return y * sum(rest)


@tail
def reversed_list_that_changes(self, y):
    items = [1, 2, 3]
    for item in reversed(items):
        y, items[0] = y + item, 7
    return y


@tail
def local_list_repeated_in_place(self, y):
    items = alias = [1]
    items *= 2
    return y * len(alias)


class Five(type):
    def __call__(cls):
        return 5


class Unmade(metaclass=Five):
    pass


@tail
def metaclass_that_makes_no_instance(self, y):
    return y * (Unmade() == 5)


@tail
def own_frame(self, y):
    self.calls += 1
    return y * len(vars())


@tail
def name_in_a_log(self, y):
    return Logging()(self, y)


class Logging(nn.Module):
    def forward(self, model, x):
        x = x * x.sum().sign().item()
        model.history.append(logging.root.findCaller()[2])
        return x


@tail
def numpy_bound(self, y):
    return y[:, : _NUMBERS[0]]


_NUMBERS = (np.int64(2),)


@tail
def numpy_number_in_a_tuple(self, y):
    return y * (1 + (2 in _NUMBERS))


@tail
def switch_inside_a_mode(self, y):
    with torch.no_grad():
        torch.set_grad_enabled(True)
        return y * 2


@tail
def mode_made_before_a_break(self, y):
    frozen = torch.no_grad()
    self.history.append(torch.is_grad_enabled())
    for _ in range(2):
        with frozen:
            shift = y.mean()
        y = y + shift
    return y


@tail
def mode_made_inside_another(self, y):
    with torch.no_grad():
        frozen = torch.no_grad()
    with frozen:
        shift = y.mean()
    return y + shift


@tail
def mode_handed_to_python(self, y):
    return _unentered(torch.no_grad()) * y


_unentered = functools.lru_cache(lambda mode: 1 + torch.is_grad_enabled())


@tail
def context_with_a_value(self, y):
    context = contextlib.nullcontext(3)
    self.history.append(1)
    with context as gain:
        return y * gain


class Attributes(dict):
    def __init__(self):
        self.__dict__ = self


@tail
def object_that_is_its_own_dictionary(self, y):
    output = Attributes()
    output.y = y
    return y * len(output)


class Doubled(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


@tail
def ordered_dictionary_with_its_own_setter(self, y):
    return Doubled(y=y)["y"]


@tail
def products_that_fit_only_when_scaled(self, y):
    large = y.new_full((1,), 512, dtype=torch.float16)
    y = y + torch.zeros_like(large).addcmul_(large, large, value=2**-18)
    return y + torch.addcdiv(large, large, 1 / large, value=2**-9) / 512


@tail
def filled_from_a_tensor(self, y):
    return y * (1 + torch.full((1,), torch.tensor(3)).is_floating_point())


@tail
def debugger(self, y):
    unused = y * 2  # noqa: F841
    return y * _debugger.set_trace()


_debugger = types.SimpleNamespace(set_trace=lambda: 1 + ("unused" in sys._getframe(1).f_locals))


@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_python_after_the_layers(tail, launches):
    assert_same_runs(lambda: followed_by(tail))
    assert launches.count(NORM) == 3


def test_box_arithmetic_is_not_traced_for_ever(captures):
    class Boxes(nn.Module):
        def forward(self, boxes):
            return torch.cat([boxes, boxes.flip(1)]).clamp(min=0)

    stock, ours = twins(Boxes())
    for count in range(2, 9):
        assert_close(ours(boxes := torch.randn(count, 4, device=DEVICE)), stock(boxes))
    assert len(captures) == 3


def test_libraries_idioms_do_not_break_the_graph(captures):
    def idioms(self, y):
        wanted = frozenset(self.history) if self.history else {-1}
        known = set(inspect.signature(self.scaled).parameters.keys())
        quiet = {"mask", "state"}
        passed = [name for name in reversed(["y", "self", "mask"]) if name in known and name not in quiet]
        return nn.Sequential(self.norm, self.conv)[:1](y) * max(wanted) * len(passed)

    assert_same_runs(lambda: followed_by(lambda self, y: [idioms(self, y) for _ in range(2)][1]))
    assert captures == ["forward"]


def test_a_model_that_fills_a_cache_on_its_first_call_ends_as_one_graph():
    class Caching(nn.Module):
        grid = None

        def forward(self, x):
            if self.grid is None:
                self.grid = torch.full_like(x, x.shape[0])
            return x.sin() + self.grid

    class Looping(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x

    stock, ours = twins(Looping(nn.BatchNorm2d(3), Caching(), nn.BatchNorm2d(3)))
    for x in [images() for _ in range(4)]:
        assert_close(ours(x), stock(x))
    (cache,) = graph_caches(ours)
    before = cache.calls
    ours(images())
    assert cache.calls == before + 1


def set_scale(model, step):
    model.scale = step + 2.0


def test_a_hook_reads_its_state_during_backward(launches):
    def hooked(self, y):
        y.register_hook(lambda grad: grad * self.scale)
        return y * 2

    assert_same_runs(lambda: followed_by(hooked), before_backward=set_scale)
    assert launches.count(NORM) == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_its_python_again(reentrant, launches):
    def checkpointed(self, y):
        def inner(y):
            self.calls += 1
            return (self.norm(y) * self.scale).sin()

        return checkpoint(inner, y, use_reentrant=reentrant)

    assert_same_runs(lambda: followed_by(checkpointed), before_backward=set_scale)
    assert launches.count(NORM) == 9


FILLS = {
    "attribute": "if self.grid is None: self.grid = torch.tensor(np.pi)",
    "method": "if self.grid is None: self.fill()",
    "dictionary": "if 1 not in self.grids: self.grids[1] = np.ones(1)",
    "lazy layer": "self.lazy(y)",
}


@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_a_checkpoint_whose_first_run_fills_a_cache(fill, launches):
    block = defined(f"import torch, numpy as np\ndef _(self, y):\n y = self.norm(y)\n {fill}\n return y.relu()")

    class Model(followed_by(lambda self, y: checkpoint(block, self, y, use_reentrant=False))):
        def __init__(self):
            super().__init__()
            self.grid, self.grids = None, {}
            self.lazy = nn.LazyInstanceNorm2d(affine=False, track_running_stats=False)

        def fill(self):
            self.grid = torch.ones(())

    assert_same_runs(lambda: Model, steps=2)
    assert launches.count(NORM) == 6


def _original(model):
    return next(each for each in reversed(type(model).__mro__) if "scaled" in vars(each))


@pytest.mark.parametrize("heights", [(4, 6), (4, 5, 6, 7), (6, 4)], ids=str)
def test_checkpoints_that_hit_and_miss_a_cache_before_one_backward(heights):
    def block(self, y):
        y, height = self.norm(y).relu(), y.shape[2]
        if height not in self.grids:
            self.grids[height] = torch.arange(height, device=DEVICE)[:, None] / 8
        return y * self.grids[height]

    def tail(self, y):
        scales = (F.interpolate(y, (height, 2)) for height in heights)
        return sum(checkpoint(block, self, each, use_reentrant=False).mean() for each in scales)

    def make():
        model = followed_by(tail)
        model.grids = {height: torch.ones(height, 1, device=DEVICE) for height in (4, 5)}
        return model

    assert_same_runs(make, steps=2)


class Gridded(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.grids = nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4), {}

    def forward(self, x, name):
        y = self.norm(self.conv(x))
        if name not in self.grids:
            self.grids[name] = torch.full((2, 2), 3.0, device=DEVICE)
        return y.relu() * self.grids[name]


@pytest.mark.parametrize("first_call", ["hits", "misses"])
@pytest.mark.parametrize("checkpoints", ["b", "ab", "a b", "b a", "bb"])
def test_a_checkpoint_around_a_traced_model_that_fills_a_cache(checkpoints, first_call, launches):
    def total(model, names):
        return sum(model(x, name).sin().mean() for name in names)

    x, grads = images(2, 3, 2, 2), []
    for model in twins(Gridded()):
        model.grids["a"] = torch.ones(2, 2, device=DEVICE)
        model(x, "a" if first_call == "hits" else "b")
        model.grids.pop("b", None)
        sum(checkpoint(total, model, names, use_reentrant=False) for names in checkpoints.split()).backward()
        grads.append([each.grad for each in model.parameters()])
    assert_close(*grads)
    assert launches.count(NORM) == 1 + 2 * len(checkpoints.replace(" ", ""))


def test_a_checkpoints_recomputation_sets_a_hooked_weight():
    weights = []
    for prepare in (lambda model: model), hotops.accelerate:
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(3, 4, 1)), nn.Tanh(), nn.Softplus()).to(DEVICE))
        model(x := images(grad=True))
        checkpoint(model, x, use_reentrant=False).sum().backward()
        weights.append(model[0].weight)
    assert_close(*weights)


@pytest.mark.parametrize("place", ["closure", "default"])
def test_state_in_a_method_of_an_object_that_forward_makes(place):
    def make():
        gains = [1.0]

        class Scaler:
            def closure(self, y):
                return y * gains[0]

            def default(self, y, given=gains):
                return y * given[0]

        model = followed_by(lambda self, y: getattr(Scaler(), place)(y))
        model.gains = gains
        return model

    assert_same_runs(make, between=lambda model, step: model.gains.__setitem__(0, step + 2.0))


@pytest.mark.parametrize(
    "gains", [[np.sqrt(2)] * 6, [np.float64(n) for n in (1, -0.0, 0, 2, 3, 4)], [np.sqrt(2), 2, None]]
)
def test_numpy_floats_in_arithmetic_with_tensors(gains, captures):
    def body(self, y):
        y = self.scale - self.scale * y / (self.scale + y.abs() + 1)
        y *= self.scale
        return y

    assert_same_runs(
        lambda: followed_by(body), steps=len(gains), between=lambda model, step: setattr(model, "scale", gains[step])
    )
    assert len(set(gains)) > 1 or captures == ["forward"]


CHANGES = {
    "method": lambda model, _: setattr(_original(model), "scaled", lambda self, y: y * 3),
    "forward": lambda model, _: setattr(_original(model), "forward", lambda self, x: self.norm(self.conv(x))),
    "class attribute": lambda model, _: setattr(_original(model), "gain", 5.0),
    "attribute over the class's": lambda model, _: setattr(model, "gain", 5.0),
    "method on the instance": lambda model, _: setattr(model, "scaled", torch.sin),
    "private method of a layer": lambda model, _: setattr(model.conv, "_conv_forward", lambda x, w, b: F.conv2d(x, -w)),
    "code": lambda model, _: setattr(_original(model).scaled, "__code__", (lambda self, y: y * 7).__code__),
    "compiled layer": lambda model, _: setattr(model.conv, "_compiled_call_impl", lambda x: -model.conv.forward(x)),
    "call of a layer": lambda model, _: setattr(model.conv, "_call_impl", lambda x: -model.conv.forward(x)),
    "layer's class": lambda _, patch: patch.setattr(nn.Conv2d, "forward", lambda self, x: F.conv2d(x, -self.weight)),
    "inherited method": lambda _, patch: patch.setattr(nn.Conv2d, "__call__", lambda self, x: -self.forward(x), False),
    "function of PyTorch's": lambda _, patch: patch.setattr(F, "relu", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_code_replaced_after_the_first_call(change, launches):
    with pytest.MonkeyPatch.context() as patch:

        def between(model, step):
            patch.undo() if step == 0 else change(model, patch)

        assert_same_runs(lambda: followed_by(lambda self, y: self.scaled(y) * self.gain), steps=2, between=between)
    assert launches.count(NORM) == 2


TWO = "a = nn.Sequential(nn.Tanh(), nn.Tanh())"
STATE = {
    # What the program starts with; its `forward`; what it does before each step.
    "+= on a list": ("a = [1]", "b = a; b += [1]; y = y * len(a)", "model.history.append(len(a))"),
    "|= on a dictionary": ("a = {}", "b = a; b |= {1: 2}", "model.history.append(len(a))"),
    "defaultdict": ("a = collections.defaultdict(int)", "y = y + a['new']", "model.history.append(len(a))"),
    "class's list": ("class A: k = [1]", "y = y * A.k[0]", "A.k[0] = step"),
    "default": ("def f(k=1): return k", "y = y * f()", "f.__defaults__ = (step,)"),
    "mutable default": ("def f(k=[]): k.append(1); return len(k)", "y = y * f()", ""),
    "hidden builtin": ("", "y = y * abs(2)", "if step: globals()['abs'] = math.exp"),
    "module's new attribute": ("m = types.ModuleType('m')", "y = y * getattr(m, 'k', 2)", "if step: m.k = 3"),
    "import": ("", "from late import k; y = y * k", "m = type(sys)(''); m.k = step; put(sys.modules, 'late', m)"),
    "new key of __dict__": ("", "y = y * self.__dict__.get('k', 2)", "if step: model.k = 3"),
    "bases": ("class A: k = 1\nclass B: k = 2\nclass C(A): pass", "y = y * C().k", "if step: C.__bases__ = (B,)"),
    "order": ("a = collections.OrderedDict(a=1, b=2)", "y = y * [*a.values()][0]", "a.move_to_end(next(iter(a)))"),
    "sign of zero": ("", "y = y * math.copysign(1, self.scale)", "model.scale = -0.0 if step else 0.0"),
    "type in a tuple": ("", "y = y * isinstance(self.k[0], int)", "model.k = (1.0,) if step else (1,)"),
    "two lists": ("a = [[], []]", "y = y * (a[0] is a[1])", "if step: a[1] = a[0]"),
    "two layers": ("a = [nn.ReLU(), nn.ReLU()]", "y = y * (a[0] == a[1])", "if step: a[1] = a[0]"),
    "layer in a list": ("a = [nn.ReLU()]; b = nn.ReLU()", "y = y * (b in a)", "if step: a[0] = b"),
    "hidden weight": ("", "", "if step: vars(model.conv)['weight'] = -model.conv.weight"),
    "hidden child": ("a = nn.Sequential(); a.f = nn.Tanh()", "y = a.f(y)", "if step: vars(a)['f'] = torch.sin"),
    "two children": (TWO, "y = y * len([*a.children()])", "if step: a[1] = a[0]"),
    "two descendants": (TWO, "y = y * len([*a.modules()])", "if step: a[1] = a[0]"),
    "two keys": (TWO, "y = y * len({a[0]: 1, a[1]: 2})", "if step: a[1] = a[0]"),
    "order of keys": ("a = dict(a=1, b=2)", "y = y * [*{**a}.values()][0]", "if step: a['a'] = a.pop('a')"),
    "kept method": ("", "y = self.f(y)", "model.f = types.MethodType([lambda _, y: y, lambda _, y: -y][step], model)"),
    "tensor's method": ("", "y = self.f(y)", "model.f = [torch.Tensor.sin, torch.Tensor.cos][step]"),
    "function's new attribute": ("def f(): pass", "y = y * getattr(f, 'k', 2)", "if step: f.k = 3"),
    "larger number": ("", "y = y * isinstance(max(self.scale, 9), int)", "model.scale = step + 0.5"),
    "formatted number": ("", "y = y * len(f'{self.scale:.2f}')", "model.scale = step + 9.5"),
    "rounding": ("", "y = y * 2 if self.scale + 1e17 - 1e17 else y", "model.scale = step + 0.5"),
    "rounding in a factor": ("", "y = y * (self.scale + 1e17 - 1e17 + 1)", "model.scale = step + 0.5"),
}  # fmt: skip


@pytest.mark.parametrize(("start", "forward", "change"), STATE.values(), ids=STATE)
def test_state_outside_the_model(start, forward, change, launches, monkeypatch):
    scope = {}

    def make():
        scope.clear()
        scope.update(collections=collections, math=math, nn=nn, put=monkeypatch.setitem, sys=sys, types=types)
        scope.update(torch=torch)
        exec(f"{start}\ndef tail(self, y):\n    {forward}\n    return y", scope)
        return followed_by(scope["tail"])

    assert_same_runs(make, steps=2, between=lambda model, step: exec(change, scope, {"model": model, "step": step}))
    assert launches.count(NORM) == 2


def test_a_function_mode_applies_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function in (torch.sigmoid, F.batch_norm) else result

    def inside(self, y):
        with Doubling():
            return torch.sigmoid(self.norm(y))

    with Doubling():
        assert_same_runs(lambda: followed_by(lambda self, y: torch.sigmoid(y)), steps=1)
    assert_same_runs(lambda: followed_by(inside), steps=1)


def test_a_default_device_keeps_the_kernels(launches):
    with torch.device(DEVICE):
        assert_same_runs(lambda: followed_by(lambda self, y: y + torch.ones(1)), steps=1)
    assert launches.count(NORM) == 1


def test_tracing_rewinds_no_other_threads_generators(monkeypatch, launches):
    draws = []

    def draw():
        draws.extend([torch.rand(1).item(), torch.rand(1, device=DEVICE).item(), random.random(), np.random.rand()])
        draws.append(torch.compiler.is_compiling() and draws[0])

    def in_a_thread(graph=None):
        thread = threading.Thread(target=draw)
        thread.start(), thread.join()

    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, in_a_thread))
    twins(followed_by(lambda self, y: y)())[1](images(2, 3, 2, 2))
    in_a_thread()
    assert draws.count(False) == 2
    assert len(set(draws) - {False}) == 8
    assert launches == [NORM]


WARNERS = {
    "softmax": (F.softmax, __name__),
    "loss": (lambda y: y * F.mse_loss(y, y[0]), __name__),
    "layer": (nn.Softmax(), nn.Module.__module__),
}


@pytest.mark.parametrize(("warner", "module"), WARNERS.values(), ids=WARNERS)
def test_a_filter_on_a_warnings_module(warner, module, captures, launches):
    _, ours = twins(followed_by(lambda self, y: warner(y) * 2)())
    for action, filtered in ("ignore", "elsewhere"), ("ignore", module), ("error", module):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.filterwarnings(action, category=UserWarning, module=filtered)
            assert isinstance(outcome(ours, images(2, 3, 2, 2)), UserWarning) == (action == "error")
        assert [each.category for each in caught].count(UserWarning) == (filtered != module)
        assert filtered == module or captures == ["forward"]
    assert launches.count(NORM) == 3


ONCE = """
import warnings, torch, hotops
from torch import nn
from tests.support import images, outcome, twins

_, ours = twins(nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 2, padding="same")))
warnings.filterwarnings("error", category=UserWarning, module="torch.nn.modules.conv")
with hotops.backend("triton"):
    print([type(outcome(ours, images())).__name__ for _ in range(2)], torch.is_warn_always_enabled())
"""


def test_a_filter_on_a_warning_that_cpp_gives_once():
    run = python("-c", ONCE, **({"TRITON_INTERPRET": "1"} if DEVICE.type == "cpu" else {}))
    assert run.stdout.strip() == "['UserWarning', 'Tensor'] False", run.stderr
    assert "padding" not in run.stderr


@pytest.mark.parametrize("raises", [True, False])
@pytest.mark.parametrize("place", [(fakes.Results, "of"), (backend, "rewrite")], ids=["fakes", "rewrite"])
def test_a_signal_that_arrives_while_tracing(place, raises, launches, monkeypatch):
    seen, work, x = [], getattr(*place), images(2, 3, 2, 2)

    def handler(number, frame):
        seen.append((type(torch.ones(1)), signal.getsignal(number)))
        if raises:
            raise TimeoutError("too slow")

    def signalling(*args):
        monkeypatch.setattr(*place, work)
        signal.raise_signal(signal.SIGTERM)
        return work(*args)

    monkeypatch.setattr(*place, signalling)
    stock, ours = twins(followed_by(lambda self, y: y)())
    before = signal.signal(signal.SIGTERM, handler)
    try:
        assert type(outcome(ours, x)) is (TimeoutError if raises else torch.Tensor)
    finally:
        assert signal.signal(signal.SIGTERM, before) is handler
    assert seen == [(torch.Tensor, handler)]
    assert_close(ours(x), stock(x))
    assert launches.count(NORM) == 2 - raises


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_zeroes_its_padding(launches):
    class Model(followed_by(None)):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

        def forward(self, x, mask):
            return self.encoder(self.norm(self.conv(x)).relu().flatten(2).mT, src_key_padding_mask=mask)

    stock, ours = twins(Model().eval())
    x, mask = images(2, 3, 2, 2), torch.arange(4, device=DEVICE) >= torch.tensor([[4], [2]], device=DEVICE)
    with torch.no_grad():
        found, expected = ours(x, mask), stock(x, mask)
    assert not expected[1, 2:].any()
    assert_close(found, expected)
    assert "normalize" in launches


@pytest.mark.parametrize("accelerated_first", [False, True])
def test_removing_the_models_own_parametrization(accelerated_first, launches):
    stock, ours = (nn.BatchNorm2d(3).to(DEVICE) for _ in range(2))
    if accelerated_first:
        hotops.accelerate(ours)
    x = images(2, 3, 2, 2)
    for model in (stock, ours):
        parametrize.register_parametrization(model, "weight", nn.Tanh())
    assert_close(hotops.accelerate(ours)(x), stock(x))
    for model in (stock, ours):
        parametrize.remove_parametrizations(model, "weight")
    assert_close(ours(x), stock(x))
    assert launches == [NORM] * 2
    assert type(hotops.restore(ours)) is nn.BatchNorm2d


class Noisy(nn.Module):
    def forward(self, x):
        return x * random.random()


class Looping(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


class Comprehending(nn.ModuleList):
    @torch.enable_grad()
    def forward(self, x):
        return sum([layer(x) for layer in self]) + sum(layer(x) for layer in self[:1])


@pytest.mark.parametrize("container", [lambda layers: nn.Sequential(*layers), Looping, Comprehending])
def test_the_layers_around_python_keep_their_kernels(container, launches):
    def make():
        return container([Noisy(), nn.BatchNorm2d(3), nn.ReLU(), Noisy(), nn.BatchNorm2d(3), Noisy()])

    assert_same_runs(lambda: make, steps=2)
    assert launches.count(NORM) == 4


def test_a_sequential_is_still_fused_around_python():
    model = nn.Sequential(Noisy(), nn.BatchNorm2d(3), nn.ReLU(), Noisy(), nn.BatchNorm2d(3), nn.SiLU())
    text = str(hotops.explain(twins(model)[1], images(2, 3, 2, 2)))
    assert "batch_norm+relu" in text
    assert "batch_norm+silu" in text


def test_a_break_keeps_no_tensor_alive():
    class Watching(nn.Module):
        def forward(self, x):
            seen.append(weakref.ref(x))
            alive.append(sum(each() is not None for each in seen))
            return x

    _, ours = twins(nn.Sequential(*(layer for _ in range(4) for layer in (nn.Tanh(), Watching()))))
    for _ in range(2):
        seen, alive = [], []
        with torch.no_grad():
            ours(images())
    assert alive[-1] <= 2


class DropPath(nn.Module):
    p = 0.1

    def forward(self, x):
        if self.p == 0.0 or not self.training:
            return x
        keep = 1 - self.p
        return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(keep).div_(keep)


def appending(self, y):
    self.history.append(len(self.history))
    return y


def extending(self, y):
    self.history = self.history + "a" if self.history else "a"
    return y * (2 if self.history == "a" * 9 else 1)


def with_layer(layer):
    return lambda: lambda: nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), layer(), nn.Conv2d(3, 3, 1))


def setting(index, name):
    return lambda model, step: setattr(model[index], name, 0.01 * (step + 1))


CHANGING = {
    "dropout": (with_layer(nn.Dropout), setting(2, "p")),
    "drop path": (with_layer(DropPath), setting(2, "p")),
    "momentum": (with_layer(nn.Identity), setting(0, "momentum")),
    "eps": (with_layer(nn.Identity), setting(0, "eps")),
    "slope": (lambda: lambda: nn.Sequential(nn.BatchNorm2d(3), nn.LeakyReLU()), setting(1, "negative_slope")),
    "growing list": (lambda: followed_by(appending), lambda *_: None),
    "text": (
        lambda: followed_by(lambda self, y: y * math.cos(len(self.name))),
        lambda m, step: setattr(m, "name", "a" * step),
    ),
    "text that forward extends": (lambda: followed_by(extending), lambda *_: None),
    "rounded": (lambda: followed_by(lambda self, y: y.roll(round(self.scale), 0)), set_scale),
    "class attribute": (lambda: followed_by(class_counter), lambda *_: None),
    "order": (lambda: followed_by(shuffle), lambda *_: None),
}


@pytest.mark.parametrize(("make", "change"), CHANGING.values(), ids=CHANGING)
def test_what_changes_on_every_step_stops_being_captured(make, change, captures, launches):
    counts = []

    def between(model, step):
        counts.append(len(captures))
        change(model, step)

    assert_same_runs(make, steps=40, between=between)
    assert counts[40 + 4] == len(captures)
    assert launches.count(NORM) == 40


def test_a_value_that_kept_changing_becomes_none():
    def between(model, step):
        model.scale = None if step == 4 else "a" * step

    assert_same_runs(
        lambda: followed_by(lambda self, y: y if self.scale is None else y * len(self.scale)), steps=5, between=between
    )


@pytest.mark.parametrize("count", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_deleted_models_leave_little_behind(count, launches, request):
    if "TEST_ALONE" not in os.environ:  # the count is the whole process's, and varies with the tests before it
        run = python("-m", "pytest", "-q", f"{__file__}::{request.node.name}", TEST_ALONE="1")
        assert (run.returncode, "1 passed" in run.stdout) == (0, True), run.stdout + run.stderr
        return
    cls = followed_by(appending)

    def use():
        model = twins(cls())[1]
        model.norm.register_forward_hook(lambda *_: model.history.clear())
        model(images(2, 3, 2, 2)).sum().backward()
        return weakref.ref(model)

    use(), use()
    tracemalloc.start()
    models = [use() for _ in range(count)]
    gc.collect(), gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not any(each() for each in models)
    print(f"{kept / count / 1e6:.3f} MB each")
    assert kept / count < 0.25e6
    assert launches.count(NORM) == 2 + count


def test_tracing_leaves_nothing_on_the_tensors_and_no_cycle_around_them():
    _, ours = twins(nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()))
    ours(x := images(2, 3, 2, 2))
    assert not vars(ours[0].weight)
    assert not weakref.getweakrefs(x)  # `swap_tensors` would refuse it
    references = [weakref.ref(each) for each in (x, ours[0].weight)]
    del ours, x
    assert [each() for each in references] == [None, None]


def test_what_the_program_has_compiled_stays_compiled(launches):
    def between(model, step):
        model.inner = torch.compile(lambda y: y * torch.compiler.is_compiling(), backend="eager")

    assert_same_runs(lambda: followed_by(lambda self, y: self.inner(y)), steps=1, between=between)
    assert launches.count(NORM) == 1


def test_a_size_marked_for_the_programs_own_compiler(launches):
    torch._dynamo.mark_dynamic(x := images(2, 3, 2, 2), 1)
    stock, ours = twins(nn.BatchNorm2d(3))
    assert_close(ours(x), stock(x))
    assert launches == [NORM]


def test_the_programs_own_compiler_is_untouched():
    cls, graphs = followed_by(lambda self, y: y * float(np.arange(4.0).sum().shape == ())), []
    stock, ours = twins(cls())
    with torch._dynamo.config.patch(error_on_recompile=True), torch.compiler.set_stance("fail_on_recompile"):
        ours(images()), ours.eval()(images())
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.compile(stock, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(images())
    assert len(graphs) == 1


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize(
    ("home", "name"),
    [(F, "tanhshrink"), (F, "batch_norm"), (F, "relu"), (torch, "batch_norm"), (torch, "relu"), (torch, "conv2d")],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_an_operator_that_the_program_has_wrapped_runs_its_wrapper_once(home, name, step, launches, monkeypatch):
    stock = getattr(home, name)

    def wrap(model, now):
        if now in (0, step):
            monkeypatch.setattr(
                home, name, (lambda *args, **named: 2 * stock(*args, **named)) if now == step else stock
            )

    assert_same_runs(lambda: followed_by(lambda self, y: F.max_pool2d(F.tanhshrink(y), 2)), between=wrap)
    assert launches
