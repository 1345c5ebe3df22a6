"""`hotops.functional` under a compiler. AOTAutograd alone shows what Inductor would be given."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves, tree_map_only

import hotops
import hotops.functional as H
from hotops.tuner.arguments import map_tensors
from tests.support import DEVICE, assert_close


def statistics():
    return torch.zeros(8, device=DEVICE), torch.ones(8, device=DEVICE)


def normalized(activation, residual):
    def call(x, weight, mean, variance):
        shortcut = x.cos() if residual else None
        return H.batch_norm_act(x, mean, variance, weight[:, 0, 0, 0] * 1, None, True, 0.2, 1e-3, activation, shortcut)

    return call


CALLS = {
    "batch_norm": ("batch_norm", lambda x, weight, *state: H.batch_norm(x, *state, training=True)),
    "relu": ("batch_norm", normalized("relu", False)),
    "add relu": ("batch_norm", normalized("relu", True)),
    "add silu": ("batch_norm", normalized("silu", True)),
    "add": ("batch_norm", normalized(None, True)),
    "max_pool2d": ("pool", lambda x, *_: H.max_pool2d(x, 3, 2, 1)),
    "separable": ("pool", lambda x, *_: H.max_pool2d(x, 5, 1, 2)),
    "indices": ("pool", lambda x, *_: H.max_pool2d(x, 2, return_indices=True)),
    "avg_pool2d": ("pool", lambda x, *_: H.avg_pool2d(x, [3, 3], 1, 1, count_include_pad=False)),
    "avg_pool1d": ("pool", lambda x, *_: H.avg_pool1d(x[:, :, 0], 2)),
    "lp_pool2d": ("pool", lambda x, *_: H.lp_pool2d(x, 2.0, 2)),
    "adaptive_max_pool2d": ("pool", lambda x, *_: H.adaptive_max_pool2d(x, (2, None))),
    "adaptive_avg_pool3d": ("pool", lambda x, *_: H.adaptive_avg_pool3d(x[:, :, None], 1)),
    "mean": ("pool", lambda x, *_: H.mean(x, (2, 3))),
    "amax": ("pool", lambda x, *_: H.amax(x, (2, 3), True)),
    "cat": ("join", lambda x, *_: H.cat([x, x[:, :2] * 2], 1)),
    "stack": ("join", lambda x, *_: H.stack((x.flatten(1), x.flatten(1).cos()), -1)),
    "conv2d": ("conv", lambda x, weight, *_: H.conv2d(x, weight, weight.sum((1, 2, 3)), padding="same", groups=8)),
    "conv1d": ("conv", lambda x, weight, *_: H.conv1d(x[0, :, 0], weight[:, :, 0], None, 2, groups=8)),
}
CONTIGUOUS = "add relu", "indices"


@pytest.fixture(autouse=True)
def _fresh_compiler(triton_backend):
    torch.compiler.reset()


def operands(contiguous, batch=2, side=6):
    torch.manual_seed(batch)
    x = torch.randn(batch, 8, side, side, device=DEVICE)
    x = x if contiguous else x.contiguous(memory_format=torch.channels_last)
    return x.requires_grad_(), torch.randn(8, 1, 3, 3, device=DEVICE, requires_grad=True), *statistics()


def step(function, args):
    outputs = tree_leaves(function(*args))
    outputs[0].sin().sum().backward()
    return outputs, [each.grad for each in args[:2]], args[2:]


class Spy(torch.fx.Interpreter):
    """Runs a compiler's graphs, and keeps the calls to registered operators."""

    def __init__(self, module, calls):
        super().__init__(module)
        self.calls = calls

    def call_function(self, target, args, kwargs):
        if getattr(target, "namespace", "") == "hotops":
            self.calls.append(
                (target, *tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (args, kwargs)))
            )
        return super().call_function(target, args, kwargs)


def compiled(function, calls):
    backend = aot_autograd(fw_compiler=lambda module, _: make_boxed_func(Spy(module, calls).run))
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.grid
@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_full_graph_runs_the_kernels(name, contiguous, launches):
    (operator, function), calls = CALLS[name], []
    ours = compiled(function, calls)
    for sizes in [(2, 6), (3, 7), (4, 9)]:  # the second makes a graph for any size
        with hotops.backend("torch"):  # on the CPU, as PyTorch's average pooling is wrong on the GPU
            expected = step(function, map_tensors(torch.Tensor.cpu, operands(contiguous, *sizes)))
        calls.clear()
        launches.clear()
        assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, step(ours, operands(contiguous, *sizes))), expected)
        if name in ("amax", "adaptive_max_pool2d") and sizes != (2, 6):  # their notes need the image's size
            continue
        assert calls[0][0] is getattr(torch.ops.hotops, operator).default
        assert len(launches) >= len(calls) > (operator != "join")


@pytest.mark.grid(on="cpu", facets=lambda name: [name if name in CONTIGUOUS else CALLS[name][0]])
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    calls = []
    step(compiled(CALLS[name][1], calls), operands(contiguous=name in CONTIGUOUS))
    (forward, (first, *rest), keywords), *backward = calls
    learning = tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, first)
    for call in [(forward, (learning, *rest), keywords), *backward]:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("wrong", [1, 2])
def test_a_graph_for_any_size_still_refuses_bad_shapes(wrong):
    def call(x, residual, weight):
        return H.batch_norm_act(x, None, None, weight, training=True, residual=residual)

    ours = torch.compile(call, backend="aot_eager", dynamic=True)
    x = operands(False, batch=4)[0]
    args = [x, operands(False, batch=5)[0].detach()[:4], torch.ones(8, device=DEVICE)]
    ours(*args)
    args[wrong] = args[wrong][:3]
    with pytest.raises(RuntimeError):
        ours(*args)


def test_statistics_that_pytorchs_norm_has_saved():
    def call(x, weight, *state):
        return F.batch_norm(x, *state, training=True) + H.batch_norm_act(x * 2, *state, training=True)

    assert_close(step(compiled(call, []), operands(False)), step(call, operands(False)))


def test_a_backend_that_runs_the_graph_as_it_is(launches):
    function = CALLS["add relu"][1]
    expected = step(function, operands(False))
    launches.clear()
    assert_close(step(torch.compile(function, backend="eager", fullgraph=True), operands(False)), expected)
    assert launches


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight, *state: H.batch_norm_act(x, *state),
        lambda x, *_: H.max_pool2d(x.double(), 2),
        lambda x, *_: H.avg_pool2d(x[:0], 2),
        lambda x, *_: H.cat([x.detach(), x.detach()], out=x.new_empty(4, 8, 6, 6)) * x.sum(),
        lambda x, weight, *_: H.conv2d(x[:, :1], weight),
        lambda x, *_: torch.vmap(lambda each: H.max_pool1d(each, 2))(x),
    ],
)
def test_the_rest_is_left_to_the_compiler(function):
    calls = []
    with hotops.backend("auto"):
        assert_close(step(compiled(function, calls), operands(False)), step(function, operands(False)))
    assert not calls


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_has_only_pytorchs_operators(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return H.max_pool2d(x, 2)

    with hotops.backend("auto"):
        program = torch.export.export(Model(), (operands(False)[0].detach(),), strict=strict)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [
        torch.ops.aten.max_pool2d.default
    ]
