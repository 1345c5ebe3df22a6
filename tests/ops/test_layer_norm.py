"""What the declared cases leave out: autocast, awkward values and memory, fall-backs and the rule."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import hotops
import hotops.functional as H
from hotops.ops.core.checks import FLOATS
from hotops.ops.core.suites import Maker
from hotops.ops.layer_norm import LAYER_NORM
from hotops.ops.layer_norm.cases import SUITES, arguments
from hotops.ops.layer_norm.plan import MAX_WIDTH
from tests.ops.normalizing import assert_normalizes, widening_autocast
from tests.support import DEVICE, assert_close, needs_gpu, outcome

pytestmark = pytest.mark.usefixtures("triton_backend")

KERNELS = ["normalize_rows", "differentiate_rows", "combine_row_sums"]


def call(*shape, dtype=torch.float32, **options):
    return arguments(Maker(DEVICE, dtype), shape, **options)[:4]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "parameters"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_dtypes_mix_as_in_pytorch(dtype, parameters, autocast, launches):
    args = call(5, 24, dtype=dtype)[0], *call(5, 24, dtype=parameters)[1:]
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        if isinstance(expected := outcome(F.layer_norm, *args), Exception):
            assert repr(outcome(H.layer_norm, *args)) == repr(expected)
        else:
            assert_normalizes(args)
            assert launches == KERNELS


def test_a_row_of_one_element_has_no_gradient(triton_backend):
    """The inverse deviation is large there, and would magnify any rounding."""
    x, weight = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((64, 1), (1,)))
    y = H.layer_norm(x, (1,), weight)
    assert not torch.autograd.grad(y, x, torch.randn_like(y))[0].any()


def test_it_follows_an_autocast_that_widens(launches):
    """As a GPU's does. A call outside it comes first, whose choice must not be taken."""
    x, *rest = call(5, 24, dtype=torch.float16)
    assert H.layer_norm(x, *rest).dtype is torch.float16

    with widening_autocast():
        y, expected = H.layer_norm(x, *rest), F.layer_norm(x, *rest)
    assert y.dtype is torch.float32
    assert_close(y, expected)
    assert launches == KERNELS[:1] * 2


def test_under_autocast_the_input_may_be_overwritten(launches):
    x, *rest = call(5, 24, dtype=torch.float16)

    def gradient(norm):
        with widening_autocast():
            y = norm(copy := x * 1, *rest)
        copy.zero_()
        return torch.autograd.grad(y.sin().sum(), x)

    assert_close(gradient(H.layer_norm), gradient(F.layer_norm))
    assert launches == KERNELS


@pytest.mark.parametrize("width", [3, 32, 33, 64, 65, 97, 1280])
def test_widths_at_the_edges_of_parts(width, launches):
    assert_normalizes(call(7, width))
    assert launches == KERNELS


def test_programs_take_many_tiles(launches):
    assert_normalizes(call(200_001 if DEVICE.type == "cuda" else 301, 96, dtype=torch.float16))
    assert launches == KERNELS


def test_a_constant_row_gives_the_bias_exactly():
    _, shape, weight, bias = call(1, 96)
    x = torch.tensor([[0.1], [1000.1], [-3e7]], device=DEVICE).repeat(1, 96)
    assert torch.equal(H.layer_norm(x, shape, weight, bias, 1e-12), bias.expand(3, 96))


def test_a_mean_far_from_zero():
    x, *rest = call(9, 192)
    assert_normalizes((x.detach().add(1e4).requires_grad_(), *rest))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row(value):
    x, *rest = call(6, 40)
    x.detach()[2, 7] = value
    found = [(y := each(x, *rest), *torch.autograd.grad(y, x, y.detach())) for each in (H.layer_norm, F.layer_norm)]
    torch.testing.assert_close(*found, equal_nan=True)


LAYOUTS = {
    "gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "odd offset": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t),
    "expanded": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_operands_may_lie_anyhow(layout, launches):
    x, shape, *parameters = call(6, 48, dtype=torch.float16)
    x, weight, bias = (layout(each.detach()).requires_grad_() for each in (x, *parameters))
    assert_normalizes((x, shape, weight, bias))
    assert launches == KERNELS


def test_backward_keeps_the_input_as_it_is_and_two_numbers_a_row():
    args, saved = arguments(Maker(DEVICE, torch.float16), (6, 48), to=torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        LAYER_NORM(*args)
    assert [each.data_ptr() for each in saved[:2]] == [args[0].data_ptr(), args[2].data_ptr()]
    assert [each.shape for each in saved[2:]] == [(6, 2)]


def test_a_checkpoint_and_batched_gradients(launches):
    x, *rest = call(4, 16)
    grads = torch.randn(3, 4, 16, device=DEVICE)
    found = [
        (
            torch.autograd.grad(checkpoint(each, x, *rest, use_reentrant=False), x, grads[0]),
            torch.autograd.grad(each(x, *rest), (x, *rest[1:]), grads, is_grads_batched=True),
        )
        for each in (H.layer_norm, F.layer_norm)
    ]
    assert_close(*found)
    assert launches.count("differentiate_rows") == 1


@pytest.mark.parametrize(
    ("width", "dtype", "reason"), [(MAX_WIDTH + 1, torch.float32, "a row has more"), (8, torch.float64, "float64")]
)
def test_pytorch_runs_what_has_no_kernel(width, dtype, reason, launches):
    args = call(2, width, dtype=dtype)
    with pytest.raises(NotImplementedError, match=reason):
        H.layer_norm(*args)
    with hotops.backend("auto"):
        assert torch.equal(H.layer_norm(*args), F.layer_norm(*args))
    assert not launches


@pytest.mark.parametrize(("batch", "runs"), [(8, "torch"), (256, "triton")])
def test_short_calls_are_left_to_pytorch_outside_a_graph(batch, runs, h200):
    args = arguments(Maker(DEVICE, torch.bfloat16), (batch, 7, 7, 768), to=torch.bfloat16)
    with hotops.backend("auto"):
        choice = LAYER_NORM.choose(args)
    assert (choice.name, choice.replay or choice.name) == (runs, "triton")


@pytest.mark.parametrize(("needs_grad", "backward"), [("input weight bias", 320 + 64), ("bias", 160 + 32), ("", 0)])
def test_traffic(needs_grad, backward):
    args = arguments(Maker(DEVICE, torch.float16), (5, 8), to=torch.float32, needs_grad=needs_grad)
    assert SUITES[0].traffic(args, LAYER_NORM.reference(*args)) == (80 + 64 + 160, backward)


@needs_gpu
@pytest.mark.gib(24)
def test_offsets_past_32_bits():
    x = torch.randn(2**31 // 768 + 99, 768, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    grad, tail = torch.randn_like(x), x[-200:].detach().requires_grad_()
    y, expected = H.layer_norm(x, (768,)), H.layer_norm(tail, (768,))
    assert torch.equal(y[-200:], expected)
    assert torch.equal(torch.autograd.grad(y, x, grad)[0][-200:], *torch.autograd.grad(expected, tail, grad[-200:]))
