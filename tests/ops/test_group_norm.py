"""The public group and instance norms, and what the conformance cases leave out."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import hotops
import hotops.functional as H
from hotops.ops.core.suites import Maker
from hotops.ops.group_norm import GROUP_NORM
from hotops.ops.group_norm.cases import arguments
from hotops.tuner.arguments import differentiable
from tests.support import DEVICE, assert_close, images, needs_gpu, outcome

pytestmark = pytest.mark.usefixtures("triton_backend")


def vector(size=8, **options):
    return torch.rand(size, device=DEVICE, **options) + 0.5


@pytest.mark.parametrize("activation", [None, "silu", "mish"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_group_norm_keeps_its_inputs_layout(activation, layout, launches):
    x, weight, bias = images(2, 8, 3, 5).contiguous(memory_format=layout), vector(), vector()
    y, z = H.group_norm_act(x, 2, weight, bias, 1e-3, activation), F.group_norm(x, 2, weight, bias, 1e-3)
    assert_close(y, getattr(F, activation)(z) if activation else z)
    assert (y.stride(), launches) == (x.stride(), ["normalize_groups"])


@pytest.mark.parametrize("use_input_stats", [True, False])
def test_instance_norm_moves_its_statistics_as_pytorch_does(use_input_stats, launches):
    x, ours = images(3, 8, 3, 5), [vector() for _ in range(4)]
    stock = [each.clone() for each in ours]
    y = H.instance_norm_act(x, *ours, use_input_stats, 0.3, activation="relu")
    assert_close((y, ours), (F.instance_norm(x, *stock, use_input_stats, 0.3).relu(), stock))
    assert (y.stride(), len(launches)) == (x.stride(), 1)


def test_stored_statistics_need_no_eps():
    x, statistics = images(2, 8, 3, 5), (vector(), vector().abs() + 1)
    ours, stock = (f(x, *statistics, use_input_stats=False, eps=0.0) for f in (H.instance_norm_act, F.instance_norm))
    assert_close(ours, stock)


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_the_fallback_is_right_for_a_channels_last_gradient_of_one_sample(memory_format):
    x, grad = images(1, 8, 3, 5).contiguous(memory_format=memory_format).requires_grad_(), images(1, 8, 3, 5)
    with hotops.backend("torch"):
        ours = torch.autograd.grad(H.instance_norm_act(x), x, grad)
    assert_close(ours, torch.autograd.grad(F.instance_norm(x), x, grad.contiguous()))


def test_instance_norms_signature_is_pytorchs():
    ours, stock = (inspect.signature(each).parameters.values() for each in (H.instance_norm_act, F.instance_norm))
    assert [(each.name, each.default) for each in ours][:-1] == [(each.name, each.default) for each in stock]


BAD_CALLS = {
    "uneven groups": ("group_norm", lambda x: (x, 3)),
    "no groups": ("group_norm", lambda x: (x, None)),
    "a float for the groups": ("group_norm", lambda x: (x, 2.0)),
    "no channels": ("group_norm", lambda x: (x.flatten(), 1)),
    "one value": ("group_norm", lambda x: (x[:1, :, :1, :1], 8)),
    "a short weight": ("group_norm", lambda x: (x, 2, vector(4))),
    "a narrower weight": ("group_norm", lambda x: (x, 2, vector().half())),
    "integers": ("group_norm", lambda x: (x.long(), 2)),
    "one pixel": ("instance_norm", lambda x: (x[..., :1, :1],)),
    "half the statistics": ("instance_norm", lambda x: (x, vector())),
    "no statistics to use": ("instance_norm", lambda x: (x, None, None, None, None, False)),
    "short statistics to use": ("instance_norm", lambda x: (x, vector(4), vector(4), None, None, False)),
}


@pytest.mark.parametrize(("name", "build"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments_raise_what_pytorch_raises(name, build):
    args = build(images(2, 8, 4, 4))
    expected, found = outcome(getattr(F, name), *args), outcome(getattr(H, f"{name}_act"), *args)
    assert isinstance(expected, Exception)
    assert (type(found), str(found)) == (type(expected), str(expected))


def test_an_empty_batch_works():
    x, weight = images(0, 8, 4, 4, grad=True), vector().requires_grad_()
    y = H.group_norm_act(x, 2, weight, torch.zeros_like(weight), activation="silu")
    assert torch.autograd.grad(y.sum(), x)[0].shape == y.shape == x.shape


def test_autocast_gives_pytorchs_dtype(launches):
    x, weight = images(2, 8, 4, 4, dtype=torch.float16), vector()
    with torch.autocast(DEVICE.type, torch.float16):
        assert H.group_norm_act(x, 2, weight).dtype == F.group_norm(x, 2, weight).dtype
        assert H.instance_norm_act(x, weight=weight).dtype == F.instance_norm(x, weight=weight).dtype
    assert len(launches) == 2


@pytest.mark.parametrize("contiguous", [False, True])
def test_a_constant_group_gives_its_bias_and_a_nan_stays_in_its_group(contiguous):
    x, *rest = arguments(Maker(DEVICE, torch.float32), (2, 6, 7, 11), 3, contiguous=contiguous, needs_grad="")
    x[0, :2], x[1, 3, -1, -1] = 1234.567, torch.nan
    for name in ("triton-1", "triton-3"):
        y = GROUP_NORM.candidates(GROUP_NORM.problem(x, *rest))[name](x, *rest)
        assert torch.equal(y[0, :2], rest[2][:2, None, None].expand(2, 7, 11))
        assert y.isnan().flatten(2).sum(2).tolist() == [[0] * 6, [0, 0, 77, 77, 0, 0]]


def test_what_pytorch_does_not_save_may_change_before_backward():
    def gradients(change, create_graph):
        call = arguments(Maker(DEVICE, torch.float32), (2, 8, 3, 3), 2, "silu", has="weight bias input_shift shift")
        y = GROUP_NORM(*call)
        for each in (call.weight, call.bias, call.input_shift, call.shift) if change else ():
            each.detach().add_(1)
        return torch.autograd.grad(y.sin().sum(), list(differentiable(call).values()), create_graph=create_graph)

    for create_graph in (False, True):
        assert_close(gradients(True, create_graph), gradients(False, False))


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "groups", "contiguous"),
    [((2, 320, 64, 64), 32, False), ((1, 20, 64, 64, 64), None, False), ((3, 40, 127, 127), 4, True),
     ((32, 256, 32, 32), 32, False), ((70000, 4, 9), 2, True), ((1, 2048, 30, 30), 1, False)],
    ids=str,
)  # fmt: skip
def test_grids_that_fill_the_gpu(shape, groups, contiguous):
    make = Maker(DEVICE, torch.bfloat16)
    call = arguments(make, shape, groups, "silu", contiguous=contiguous, has="weight bias input_shift")
    problem, grad, leaves = GROUP_NORM.problem(*call), make.like(call.x), list(differentiable(call).values())
    *kernels, stock = GROUP_NORM.candidates(problem).values()
    for run in kernels:
        assert GROUP_NORM.checker(problem, stock, DEVICE).fault(run, call, [grad]) is None
        assert all(map(torch.equal, *(torch.autograd.grad(run(*call), leaves, grad) for _ in range(2))))


@needs_gpu
@pytest.mark.gib(40)
@pytest.mark.parametrize("contiguous", [False, True])
def test_more_than_2_to_the_31_elements(contiguous):
    make = Maker(DEVICE, torch.bfloat16)
    x = make.images(3, 64, 3401, 3401, contiguous=contiguous).requires_grad_()
    last, grad = x[-1:].detach().requires_grad_(), make.like(x)
    with hotops.backend("triton"):
        y, alone = (H.group_norm_act(each, 8, activation="silu") for each in (x, last))
    torch.testing.assert_close(y[-1, :, -9:], alone[0, :, -9:])
    (whole,), (part,) = torch.autograd.grad(y, x, grad), torch.autograd.grad(alone, last, grad[-1:])
    torch.testing.assert_close(whole[-1, :, -9:], part[0, :, -9:])
