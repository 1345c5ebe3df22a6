"""Ordinary uses of a model that capturing its graph could break."""

import abc
import asyncio
import copy
import inspect
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.rewrite import backend
from tests.support import (
    DEVICE,
    NET_BACKWARD,
    NET_FORWARD,
    STEM_FORWARD,
    Net,
    assert_close,
    assert_same_step,
    images,
    outcome,
    twins,
)

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]


@pytest.fixture
def graphs(monkeypatch):
    """The graphs captured so far."""
    seen = []
    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, seen.append))
    return seen


def test_the_model_is_changed_in_place_and_looks_the_same(launches):
    model = Net().to(DEVICE, memory_format=torch.channels_last)
    stock, parameters = copy.deepcopy(model), list(model.parameters())

    assert hotops.accelerate(hotops.accelerate(model)) is model

    assert isinstance(model, Net)
    assert (repr(model), vars(model).keys()) == (repr(stock), vars(stock).keys())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_same_step(stock, model, images(), lambda model, x: model(x=x, gain=2.0))
    assert launches == NET_FORWARD + NET_BACKWARD


class Missing:
    """As MONAI's `optional_import` gives for a library that is not installed."""

    def __call__(self): ...

    def __getattr__(self, name):
        raise ImportError(name)


class WithAMissingLibrary(Net):
    dim = Missing()

    def forward(self, x):
        return super().forward(x) * x.dim()


class Scriptable(Net):
    def forward(self, x):
        y = self.stem(x)
        return (
            self.block(y) if torch.jit.isinstance(y, torch.Tensor) and not torch.jit.isinstance(1, torch.Tensor) else y
        )


@pytest.mark.parametrize("model", [WithAMissingLibrary, Scriptable])
def test_monais_idioms_make_one_graph(model, graphs):
    twins(model())[1](images())
    assert len(graphs) == 1


def test_restore(launches):
    stock, ours = twins(Net())
    assert hotops.restore(hotops.restore(ours)) is ours
    assert type(ours) is Net
    assert_same_step(stock, ours, images())
    assert not launches


def test_restore_after_something_else_has_subclassed_the_model(launches):
    _, ours = twins(nn.BatchNorm2d(3))
    parametrize.register_parametrization(ours, "weight", nn.Identity())
    hotops.restore(ours)(images())
    assert not launches


@pytest.mark.parametrize("function", [hotops.accelerate, hotops.restore, hotops.explain])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match="Module, not function"):
        function(lambda x: x)


def test_many_models_of_one_class(launches):
    for width in range(1, 13):
        twins(nn.Sequential(nn.BatchNorm2d(width), nn.ReLU()))[1](images(2, width, 2, 2))
    assert launches == ["forward_by_columns"] * 12


def test_one_model_in_more_than_eight_states(launches, graphs):
    _, ours = twins(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()))
    for training in (True, False):
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            for dtype in (torch.float32, torch.bfloat16):
                with mode():
                    ours.train(training)(images(dtype=dtype))
    assert len(graphs) > 8
    assert launches == ["forward_by_columns"] * 6 + ["normalize"] * 6


def test_varying_sizes_stop_being_captured(launches, graphs):
    stock, ours = twins(Net())
    for shape in [(2, 3, 8, 8), (3, 3, 10, 12), (4, 3, 9, 14), (5, 3, 13, 11)]:
        assert_same_step(stock, ours, images(*shape))
    assert len(graphs) == 2
    assert launches == (NET_FORWARD + NET_BACKWARD) * 4


def test_autocast(launches):
    stock, ours = twins(Net())
    x = images()
    with torch.autocast(DEVICE.type, torch.float16):
        found, expected = ours(x), stock(x)
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3, check_stride=True)
    assert launches == STEM_FORWARD + NET_FORWARD


def test_hooks_added_and_removed_after_the_first_call(launches):
    stock, ours = twins(Net())
    assert_same_step(stock, ours, images())
    seen = []
    handles = [m.block.norm.register_forward_hook(lambda _, __, y: seen.append(y.clone())) for m in (stock, ours)]
    assert_same_step(stock, ours, images())
    for handle in handles:
        handle.remove()
    assert_same_step(stock, ours, images())
    assert len(seen) == 2
    assert_close(*seen)
    assert launches == (NET_FORWARD + NET_BACKWARD) * 3


def test_a_global_hook_added_after_the_first_call():
    stock, ours = twins(Net())
    ours(images())
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        stock(images()), ours(images())
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


class Swish(torch.autograd.Function):
    gain = 1.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return Swish.gain * grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Custom(Net):
    def forward(self, x):
        return self.block(Swish.apply(self.stem(x)))


def test_a_custom_backward_runs_as_written(launches, monkeypatch):
    def penalty(model, x):
        monkeypatch.setattr(Swish, "gain", 1.0)
        y = model(x)
        monkeypatch.setattr(Swish, "gain", 0.25)
        return torch.autograd.grad(y.sin().mean(), x, create_graph=True)[0].square()

    assert_same_step(*twins(Custom()), images(), penalty)
    assert launches[:3] == NET_FORWARD


class Counting(Net):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x, gain=self.steps)


def test_a_step_counter_stops_being_captured(graphs):
    stock, ours = twins(Counting())
    with torch.no_grad():
        for x in [images()] * 6:
            assert_close(ours(x), stock(x))
    assert ours.steps == 6
    assert len(graphs) <= 3


def test_the_programs_class_hooks_do_not_run_again(launches):
    seen = []

    class Registering(abc.ABCMeta):
        def __init__(cls, name, *_, **__):
            seen.append(name)

    class Sized(nn.BatchNorm2d, metaclass=Registering):
        def __init_subclass__(cls, size=None):
            cls.size = size

    class Small(Sized, size=3):
        pass

    _, ours = twins(Small(3))
    ours(images())
    assert (seen, ours.size, type(ours).__mro__[1:]) == (["Sized", "Small"], 3, Small.__mro__)
    assert (isinstance(Small(3), type(ours)), isinstance(Small(3), Small)) == (False, True)
    assert launches == ["forward_by_columns"]


@pytest.mark.parametrize("own", ["type(self)", "self.__class__", "cls"])
def test_super_of_the_models_own_type(own, launches):
    source = f"""
class Base(nn.BatchNorm2d):
    gain, finish = 3, staticmethod(torch.sin)

class Norm(Base):
    def __init__(self):
        cls = type(self)
        super({own}, self).__init__(3)

    def forward(self, x):
        cls = type(self)
        return self.finish(super({own}, self).forward(x))

    @property
    def gain(self):
        cls = type(self)
        return super({own}, self).gain * 2

    def finish(self, y):
        cls = type(self)
        return super({own}, self).finish(y) * self.gain

    def train(self, mode=True):
        cls, self.eps = type(self), self.eps * 2
        return super({own}, self).train(mode)
"""
    exec(source, scope := {"nn": nn, "torch": torch, "__name__": "program"})
    stock, ours = twins(scope["Norm"]())
    assert_same_step(stock, ours, x := images())
    assert launches.count("forward_by_columns") == 1
    with torch.overrides.BaseTorchFunctionMode():  # under which nothing is traced
        assert_close(copy.deepcopy(ours).eval()(x), copy.deepcopy(stock).eval()(x))
    assert type(ours)().eps == stock.eps
    assert type(hotops.restore(ours)) is type(stock)


def test_a_method_replaced_through_the_models_type(launches):
    class Norm(nn.BatchNorm2d):
        pass

    (stock, ours), x = twins(Norm(3)), images()
    expected, old = stock(x), type(ours).forward
    with mock.patch.object(type(ours), "forward", lambda self, x: old(self, x) * 2):
        assert_close([each(x) for each in (stock, ours, copy.deepcopy(ours))], [expected * 2] * 3)
    assert Norm.forward is nn.BatchNorm2d.forward
    assert_close(ours(x), expected)
    assert launches == ["forward_by_columns"] * 3


def test_a_graph_module_that_is_edited_and_recompiled(launches):
    models = [fx.symbolic_trace(nn.Sequential(nn.BatchNorm2d(3), nn.Tanh())).to(DEVICE) for _ in range(2)]
    hotops.accelerate(models[1])
    for model in models:
        *_, norm, _, output = model.graph.nodes
        output.args = (norm,)
        model.recompile()
    assert_same_step(*models, images())
    assert "forward_by_columns" in launches


async def _awaited(self, x):
    return self.norm(x)


def _yielded(self, x):
    yield self.norm(x)


FORWARDS = {
    "static": (staticmethod(F.relu), lambda y: y),
    "property": (property(lambda self: self.norm), lambda y: y),
    "coroutine": (_awaited, asyncio.run),
    "generator": (_yielded, list),
}


@pytest.mark.parametrize(("forward", "finish"), FORWARDS.values(), ids=FORWARDS)
def test_a_forward_that_is_no_plain_method(forward, finish, graphs):
    model, x = type("Model", (nn.Module,), {"forward": forward})(), images()
    model.norm = nn.BatchNorm2d(3)
    stock, ours = twins(model)
    assert_close(finish(ours(x)), finish(stock(x)))
    assert not graphs


def test_a_changed_momentum_is_seen(launches):
    stock, ours = twins(Net())
    for momentum in (0.1, 0.5, 0.25, 0.75):
        stock.block.norm.momentum = ours.block.norm.momentum = momentum
        assert_same_step(stock, ours, images())
    assert launches == (NET_FORWARD + NET_BACKWARD) * 4


def test_a_cumulative_average(launches):
    model = Net()
    model.block.norm.momentum = None
    stock, ours = twins(model)
    for _ in range(3):
        assert_same_step(stock, ours, images())
    assert launches.count("forward_by_columns") == 6


def test_a_cumulative_average_with_a_changing_eps(launches):
    stock, ours = twins(nn.BatchNorm2d(3, momentum=None))
    for stock.eps in (0.1, 0.2, 0.3):
        ours.eps = stock.eps
        assert_same_step(stock, ours, images())
    assert launches.count("forward_by_columns") == 3


def test_a_replaced_batch_norm_gets_the_true_momentum(monkeypatch):
    def replacement(x, mean, variance, weight, bias, *rest):
        return torch.batch_norm(x, weight, bias, mean, variance, *rest, False)

    monkeypatch.setattr(nn.functional, "batch_norm", replacement)
    assert_same_step(*twins(nn.BatchNorm2d(3, momentum=None)), images())


class Driver(nn.Module):
    """It forwards what it lacks, and has children that manage their own classes, and one that leads back to it."""

    def __init__(self):
        super().__init__()
        self.net, self.graph = Net(), torch.fx.symbolic_trace(nn.Sequential(nn.ReLU()))
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1))

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.net, name)

    def training_step(self, x):
        return self.net(self.graph(self.conv(x)))


def test_a_module_that_drives_awkward_children(launches):
    stock, ours = (Driver().to(DEVICE, memory_format=torch.channels_last) for _ in range(2))
    hotops.accelerate(ours).load_state_dict(stock.state_dict())
    for model in (stock, ours):
        parametrize.remove_parametrizations(model.conv, "weight")
        model.graph.recompile()
    assert_same_step(stock, ours, images(), lambda model, x: model.training_step(x))
    assert launches.count("forward_by_columns") == 2
    ours.back = nn.ModuleList([ours])
    assert type(hotops.restore(ours).net) is Net


def test_an_outer_compiler_gets_the_whole_stock_graph(launches):
    stock, ours = twins(Net())
    targets = []

    def compiler(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph.forward

    assert_same_step(
        stock, ours, images(), lambda m, x: torch.compile(m, backend=compiler, fullgraph=True)(x) if m is ours else m(x)
    )
    assert targets.count(nn.functional.batch_norm) == 2
    assert not launches


EXPORTERS = {
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "jit.script": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("export", EXPORTERS.values(), ids=EXPORTERS)
def test_tracers_and_exporters(export, launches):
    stock, ours = twins(Net().block.eval())
    exported, x = export(ours, images(2, 8, 4, 4)), images(2, 8, 4, 4)
    launches.clear()  # torch.jit.trace checks itself with an ordinary call
    assert_close(exported(x), stock(x))
    assert not launches


class Picky(Net):
    def forward(self, x):
        y = self.stem(x)
        if x.shape[2] == 5:
            raise ValueError("not five")
        return self.block(y)


class Broken(Net):
    def forward(self, x):
        y = self.stem(x)
        torch._dynamo.graph_break()
        return self.block(y).reshape(-1, 72)


@pytest.mark.parametrize(("model", "shape"), [(Net, (2, 4, 8, 8)), (Picky, (2, 3, 5, 5)), (Broken, (2, 3, 5, 5))])
def test_bad_input_raises_pytorchs_error_and_harms_nothing(model, shape, launches, capfd):
    stock, ours = twins(model())
    bad, errors = images(*shape), []
    for each in (stock, ours):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            each(bad)
        errors.append((caught.type, str(caught.value)))
    assert errors[1] == errors[0]
    assert "Traceback" not in capfd.readouterr().err

    launches.clear()
    assert_same_step(stock, ours, images())
    assert launches == NET_FORWARD + NET_BACKWARD


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_an_input_of_another_dtype_raises_pytorchs_error(dtype):
    stock, ours = twins(nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.ReLU()))
    expected, found = (outcome(model, images(dtype=dtype)) for model in (stock, ours))
    assert (type(found), str(found)) == (RuntimeError, str(expected))


def test_a_failed_rewrite_warns_once_and_runs_the_original(monkeypatch, launches):
    monkeypatch.setattr(backend, "PATTERNS", (lambda graph: 1 / 0,))
    stock, ours = twins(Net())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_step(stock, ours, images())
    assert ["ZeroDivisionError" in str(each.message) for each in caught if "hotops" in str(each.message)] == [True]
    assert not launches


def test_what_cannot_be_captured_is_returned_with_a_warning():
    scripted = torch.jit.script(nn.ReLU())
    with pytest.warns(RuntimeWarning, match="TorchScript"):
        assert hotops.accelerate(scripted) is scripted


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_copies_are_accelerated_and_separate(duplicate, launches):
    stock, ours = twins(Net())
    assert_same_step(stock, duplicate(ours), images())
    assert launches == NET_FORWARD + NET_BACKWARD
    assert ours.block.norm.num_batches_tracked == 0


def test_a_shallow_copy_is_accelerated_and_shares_its_layers(launches):
    _, ours = twins(nn.Sequential(nn.BatchNorm2d(3)))
    (duplicate := copy.copy(ours))(images())
    assert duplicate[0] is ours[0]
    assert launches == ["forward_by_columns"]


def test_a_copy_of_a_wrapper_that_passes_attributes_on(launches):
    class Wrapper(nn.Sequential):
        def __getattr__(self, name):
            return getattr(self._modules.get("0"), name)

    copy.deepcopy(twins(Wrapper(nn.BatchNorm2d(3)))[1])(images())
    assert launches == ["forward_by_columns"]


def test_the_models_type_pickles_as_the_original():
    stored = pickle.dumps(type(hotops.accelerate(Net())))
    assert b"hotops" not in stored
    assert pickle.loads(stored) is Net


def test_pickles_name_nothing_private():
    stored = pickle.dumps(hotops.accelerate(nn.ReLU()), protocol=2)
    assert stored.count(b"hotops") == stored.count(b"chotops\naccelerate\n") == 1


def test_a_replica_runs_its_own_parameters(launches):
    stock, ours = twins(nn.BatchNorm2d(3))
    replica = ours._replicate_for_data_parallel()
    replica.weight, replica.bias = ours.weight * 2, ours.bias + 1
    x = images()
    assert_close(replica(x), stock(x) * 2 + 1)
    assert launches == ["forward_by_columns"]


def test_data_parallel(launches):
    stock, ours = twins(Net())
    assert_same_step(stock, ours, images(), lambda model, x: nn.DataParallel(model, [0])(x))
    assert launches == NET_FORWARD + NET_BACKWARD


def test_calling_forward_directly(launches):
    assert_same_step(*twins(Net()), images(), lambda model, x: model.forward(x))
    assert launches == NET_FORWARD + NET_BACKWARD


def test_threads_capture_side_by_side(graphs):
    pairs, x = [twins(Net()) for _ in range(3)], images()
    limit = torch._dynamo.config.recompile_limit

    def run(pair):
        with hotops.backend("triton" if DEVICE.type == "cuda" else "torch"):  # the interpreter is for one thread
            assert_close(pair[1](x), pair[0](x))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, pairs))
    assert len(graphs) == 3
    assert torch._dynamo.config.recompile_limit == limit


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.block = nn.Sequential(nn.Dropout(), self.block)

    def forward(self, x):
        return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_really_recomputes(reentrant, launches):
    stock, ours = twins(Checkpointed(reentrant))
    for _ in range(2):
        assert_same_step(stock, ours, images())
    assert ours.block[1].norm.num_batches_tracked == 4
    assert launches == [*NET_FORWARD, "forward_by_columns", *NET_BACKWARD] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_keeps_its_backend_past_other_calls(reentrant, launches):
    _, ours = twins(Checkpointed(reentrant))
    with hotops.backend("torch"):
        y = ours(images())
    ours(images()).sum().backward()
    launches.clear()
    y.sum().backward()
    assert not launches


def test_checkpointing_around_the_model(launches, graphs):
    stock, ours = twins(Net())
    for _ in range(2):
        assert_same_step(stock, ours, images(), lambda model, x: checkpoint(model, x, use_reentrant=False))
    assert launches == (NET_FORWARD * 2 + NET_BACKWARD) * 2
    assert len(graphs) == 1


@pytest.mark.parametrize("place", ["model", "forward", "inside", "subclassed"])
def test_restore_between_a_checkpoints_forward_and_backward(place, launches):
    x, grads = images(), []
    for model in twins(Checkpointed(False) if place == "inside" else Net()):
        torch.manual_seed(1)
        if place == "subclassed":
            model.__class__ = type("Sharded", (type(model),), {})
        function = model.forward if place == "forward" else model
        y = model(x) if place == "inside" else checkpoint(function, x, use_reentrant=False)
        cls = type(hotops.restore(model))
        y.sum().backward()
        assert type(model) is cls
        grads.append([each.grad for each in model.parameters()])
    assert_close(*grads)
    launches.clear()
    model(x)
    assert not launches


def test_converting_to_sync_batch_norm_keeps_the_activation():
    stock, ours = twins(Net().eval())
    assert_close(*(nn.SyncBatchNorm.convert_sync_batchnorm(m)(x) for x in [images()] for m in (ours, stock)))
