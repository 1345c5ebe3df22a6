"""Methods other than `forward`, wrappers around it, and the calls that hotops leaves alone."""

import copy
import functools
import inspect
import io
import pickle
import types
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.rewrite import backend
from hotops.rewrite.model import aside, graph_caches, is_accelerated, state_of
from hotops.runtime import device, dynamo
from hotops.tuner.limits import Deadline
from hotops.tuner.profiling import profiling
from tests.support import DEVICE, NET_BACKWARD, NET_FORWARD, Block, Net, assert_close, assert_same_step, images, twins

pytestmark = pytest.mark.filterwarnings("error:hotops")
ONE_NORM = ["forward_by_columns", "backward_by_columns"]


@pytest.fixture
def graphs(monkeypatch):
    seen = []
    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, seen.append))
    return seen


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.decoder = nn.BatchNorm2d(8), Block()

    def forward(self, x):
        return self.decode(self.encode(x))

    def encode(self, x):
        return self.norm(x).relu()

    def decode(self, x):
        return self._decode(x)

    def _decode(self, x):
        return self.decoder(x)

    @torch.no_grad()
    def sample(self, x, steps):
        for _ in range(steps):
            x = self._decode(x)
        return x

    def describe(self, prefix):
        return prefix + type(self.decoder).__name__


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("name", ["encode", "decode"])
@pytest.mark.grid
def test_a_method_that_takes_a_tensor_to_a_layer(name, duplicate, launches, graphs, triton_backend):
    stock, ours = twins(Codec())
    assert_same_step(stock, duplicate(ours), images(2, 8, 4, 4), lambda model, x: getattr(model, name)(x))
    assert (launches, len(graphs)) == (ONE_NORM, 1)
    assert not any(node.target == "relu" for node in graphs[0].nodes)


def test_methods_look_as_they_did():
    class Served(Codec):
        async def predict(self, x):
            return self.decoder(x)

        def forward_stages(self, x):
            yield self.decoder(x)

    model = hotops.accelerate(Served())
    assert inspect.iscoroutinefunction(model.predict)
    assert inspect.isgeneratorfunction(model.forward_stages)
    assert inspect.getfullargspec(model.sample).args == ["self", "x", "steps"]


@pytest.mark.parametrize("new", [staticmethod(abs), classmethod(lambda _, x: abs(x)), functools.partial(abs).__call__])
def test_a_method_may_be_replaced_by_what_is_not_one(new, monkeypatch):
    model = hotops.accelerate(Codec())
    monkeypatch.setattr(Codec, "decode", new)
    assert model.decode(-torch.ones(1)).tolist() == [1]


def test_forward_is_still_one_graph(launches, graphs, triton_backend):
    assert_same_step(*twins(Codec()), images(2, 8, 4, 4))
    assert (len(launches), len(graphs)) == (4, 1)


def test_a_loop_in_such_a_method_is_not_unrolled(launches, graphs, triton_backend):
    (stock, ours), x = twins(Codec()), images(2, 8, 4, 4)
    assert_close(ours.sample(x, 3), stock.sample(x, 3))
    assert launches == ["forward_by_columns"] * 3
    assert [sum(node.target is torch.conv2d for node in graph.nodes) <= 2 for graph in graphs] == [True]


def test_a_call_with_no_tensor_is_a_plain_one(monkeypatch):
    monkeypatch.setattr("hotops.rewrite.model.calls.Captured.__call__", None)
    assert twins(Codec())[1].describe("a ") == "a Block"


def test_a_step_counts_once_however_many_entry_points_it_passes(triton_backend):
    class Stepping(Codec):
        def forward(self, x):
            try:  # which leaves the calls to Python
                return self.decode(self.encode(x))
            finally:
                self.steps = 1

    ours = twins(Stepping())[1]
    ours(images(2, 8, 4, 4))
    assert [cache._clock for cache in graph_caches(ours)] == [1]


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList([Block()])

    def training_step(self, x):
        return self.nets[0](x)


@pytest.mark.parametrize(("prepare", "kernels"), [(copy.deepcopy, ONE_NORM), (hotops.restore, [])])
def test_a_driver_copied_or_restored(prepare, kernels, launches, triton_backend):
    stock, ours = twins(Task())
    assert_same_step(stock, prepare(ours), images(2, 8, 4, 4), lambda model, x: model.training_step(x))
    assert launches == kernels


def test_a_driver_of_single_layers(launches, triton_backend):
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(3)

        def training_step(self, x):
            return self.norm(x).relu()

    assert_same_step(*twins(Flat()), images(), lambda model, x: model.training_step(x))
    assert launches == ONE_NORM


def wrap_the_function(model):
    function = model.forward.__func__
    model.forward = types.MethodType(functools.wraps(function)(lambda self, x: -function(self, x)), model)


def wrap_the_method(model):
    method = model.forward
    model.forward = functools.wraps(method)(lambda x: -method(x))


def keep_the_method_on_the_model(model):
    model.inner = model.forward
    model.forward = functools.update_wrapper(functools.partial(lambda model, x: -model.inner(x), model), model.inner)


@pytest.mark.parametrize("line_first", [False, True])
@pytest.mark.parametrize("wrap", [wrap_the_function, wrap_the_method, keep_the_method_on_the_model])
def test_a_wrapper_on_the_instance_stays_around_the_graph(wrap, line_first, launches, triton_backend):
    stock, ours = twins(Block())
    wrap(stock), wrap(ours if line_first else hotops.restore(ours))
    assert_same_step(stock, hotops.accelerate(ours), x := images(2, 8, 4, 4))
    assert_same_step(stock, hotops.restore(ours), x)
    assert launches == ONE_NORM


def test_a_forward_that_hides_what_it_calls_is_named():
    model = Block()
    model.forward = lambda x: Block.forward(model, x)
    with pytest.warns(RuntimeWarning, match="Block runs unaccelerated: its `forward` was replaced"):
        assert not is_accelerated(hotops.accelerate(model))


def hook_every_layer(model, seen):
    return [layer.register_forward_hook(lambda layer, *_: seen.append(type(layer))) for layer in model.modules()]


def test_a_profilers_hooks_cost_no_trace(graphs, launches, triton_backend):
    (stock, ours), seen = twins(Net()), ([], [])
    for _ in range(2):
        hooks = hook_every_layer(stock, seen[0]) + hook_every_layer(ours, seen[1])
        for _ in range(aside.PROFILED_CALLS):
            stock(images()), ours(images())
        for hook in hooks:
            hook.remove()
    assert not graphs
    assert [each.__name__ for each in seen[1]] == [each.__name__ for each in seen[0]]
    ours(images())
    assert (launches, len(graphs)) == (NET_FORWARD, 1)


def test_hooks_that_stay_are_captured(launches, triton_backend, monkeypatch):
    monkeypatch.setattr(aside, "PROFILED_CALLS", 1)
    stock, ours = twins(Block())
    hook_every_layer(ours, [])
    assert_same_step(stock, ours, x := images(2, 8, 4, 4), lambda model, x: checkpoint(model, x, use_reentrant=False))
    for kernels in ([], ONE_NORM):
        launches.clear()
        assert_same_step(stock, ours, x)
        assert launches == kernels


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torch_jits_check_costs_no_trace(graphs):
    torch.jit.trace(twins(Block().eval())[1], images(2, 8, 4, 4))
    assert not graphs


def test_ultralytics_counts_and_exports_with_no_trace(ultralytics, tiny_yolo, graphs, triton_backend):
    onnx = pytest.importorskip("onnx")
    stock = ultralytics.YOLO(tiny_yolo)
    ours = hotops.accelerate(copy.deepcopy(stock))
    assert ours.info(imgsz=32) == stock.info(imgsz=32)
    assert ours.info(imgsz=32)[3] > 0
    options = {"format": "onnx", "imgsz": 32, "simplify": False, "device": DEVICE.type}
    assert onnx.load(ours.export(**options)).graph == onnx.load(stock.export(**options)).graph
    assert not graphs


def test_ultralytics_body_stays_one_graph_as_sizes_change(ultralytics, tiny_yolo, graphs):
    stock, ours = twins(ultralytics.YOLO(tiny_yolo).model.eval())
    first_layer = str(id(ours.model[0]))
    with torch.no_grad(), hotops.backend("torch"):
        for x in (images(1, 3, 32, 32), images(1, 3, 32, 48)):
            assert_close(ours(x), stock(x))
        assert_close(ours(x, embed=[1]), stock(x, embed=[1]))
    layers = [{each for node in graph.nodes for each in dynamo.module_ids(node)} for graph in graphs]
    assert [str(id(ours.model[1])) in each for each in layers if first_layer in each] == [True] * 3


@pytest.mark.parametrize("part", [lambda yolo: yolo, lambda yolo: yolo.model], ids=["yolo", "network"])
def test_ultralytics_pickles_are_plain_and_its_copies_are_not(part, ultralytics, tiny_yolo):
    def saved(model):
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    yolo = ultralytics.YOLO(tiny_yolo)
    plain = saved(yolo.model)
    hotops.accelerate(part(yolo), graphs=True)
    assert is_accelerated(yolo)  # or `train` would drop it
    twin = copy.deepcopy(yolo.model)
    assert [cache.insists for cache in graph_caches(twin)] == [True]
    assert saved(yolo.model) == plain
    assert b"hotops" not in saved(twin) + saved(yolo) + pickle.dumps(twin, protocol=1)
    assert type(hotops.restore(twin)) is ultralytics.nn.tasks.DetectionModel


@pytest.mark.slow
def test_ultralytics_is_explained_by_its_network(ultralytics, tiny_yolo):
    report = hotops.explain(hotops.accelerate(ultralytics.YOLO(tiny_yolo).to(DEVICE)), images(2, 3, 16, 16))
    assert "It runs as 1 graph, with no breaks." in str(report)


def said(model, *inputs):
    """The warnings of three calls."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model(*inputs)
    assert {each.filename for each in caught} <= {__file__}
    return [str(each.message) for each in caught]


@pytest.mark.outspoken
def test_a_model_with_no_kernel_says_why_once():
    double = twins(Net().double())[1]
    assert said(double, images().double()) == ["hotops: Net gets no kernel: there is no kernel for torch.float64"]
    (message,) = said(twins(nn.Softmax(1))[1], images())
    assert message == "hotops: Softmax gets no kernel: its graphs have no layer that hotops has one for"
    with hotops.backend("torch"):
        assert said(twins(Block())[1], images(2, 8, 4, 4)) == []


@pytest.mark.outspoken
def test_a_model_with_a_kernel_says_nothing(launches, triton_backend):
    assert_same_step(*twins(Net()), images())
    assert launches == NET_FORWARD + NET_BACKWARD


def test_a_profiling_run_says_nothing_of_kernels():
    model = hotops.accelerate(Block().to(DEVICE))
    with profiling(Deadline()):
        model(images(2, 8, 4, 4))
    assert state_of(model).expects_kernels


def test_on_the_cpu_it_says_so_once_and_traces_nothing(graphs, monkeypatch):
    monkeypatch.setattr(device, "interpreting", lambda: False)
    monkeypatch.setattr(device, "obstacle", device.obstacle.__wrapped__)
    message = "hotops: Net runs unaccelerated: it is on the CPU, and hotops' kernels are for GPUs"
    assert said(hotops.accelerate(Net()), images().cpu()) == [message]
    assert not graphs


def test_a_module_with_nothing_to_capture_says_so():
    with pytest.warns(RuntimeWarning, match="ModuleList runs unaccelerated: it has no `forward`"):
        hotops.accelerate(nn.ModuleList([nn.ReLU()]))
