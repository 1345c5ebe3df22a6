"""Convolution's known pitfalls, what it launches, and how its three passes are chosen."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F

import hotops
import hotops.functional as H
from hotops.ops.conv import CONV1D, CONV2D, CONV3D
from hotops.ops.conv.config import Work
from hotops.ops.conv.fused import FUSED_CONV
from hotops.ops.conv.plan import Geometry
from hotops.ops.conv.tiles import strip_tiles
from hotops.ops.core.convolution import Axis
from hotops.runtime import device
from hotops.tuner import choosing, host_cost, state
from hotops.tuner import results as known
from hotops.tuner.entry import FULL
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.task import Task, is_kernel
from hotops.tuner.trial import Trial
from tests.ops.convolving import LAYOUTS, assert_convolves, operands, results
from tests.support import DEVICE, images, outcome
from tests.tuner.support import entries

SMALL = 1, 8, 4, 4
FORWARD, INPUT = ["convolve_sliding"], ["convolve_sliding", "mend_input_gradient"]
WEIGHT = ["correlate_sliding", "combine_weights"]


@pytest.mark.parametrize("group", [(1, 1), (4, 4)], ids=["depthwise", "grouped"])
@pytest.mark.parametrize(
    ("wanted", "expected"), [((0,), INPUT), ((1,), WEIGHT), ((2,), []), ((0, 2), INPUT), ((0, 1, 2), INPUT + WEIGHT)]
)
@pytest.mark.parametrize("how", ["frozen", "not asked for"])
def test_a_gradient_that_nobody_needs_is_not_computed(how, wanted, expected, group, launches, triton_backend):
    *tensors, groups = operands(SMALL, group, dtype=torch.float16)
    for i, tensor in enumerate(tensors):
        tensor.requires_grad_(i in wanted or how != "frozen")
    leaves, y = [tensors[i] for i in wanted], H.conv2d(*tensors, groups=groups)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = torch.autograd.grad(y, leaves, y.detach())

    assert launches == FORWARD + [name for name in expected if group == (1, 1) or name != INPUT[1]]
    assert not [event.name for event in profile.events() if "aten::convolution" in event.name]
    exact = F.conv2d(*(each.double() for each in tensors), groups=groups)
    torch.testing.assert_close(found, torch.autograd.grad(exact, leaves, y.detach().double()))


WEIGHTS = {
    **LAYOUTS,
    "transposed": lambda w: w.transpose(2, 3).contiguous().transpose(2, 3),
    "inputs outermost": lambda w: w.transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.mark.parametrize("group", [(1, 1), (2, 4)], ids=["depthwise", "grouped"])
@pytest.mark.parametrize("layout", WEIGHTS)
def test_a_weights_gradient_has_exactly_its_strides(layout, group):
    x, weight, _, groups = operands((1, 4, 3, 3), group, taps=2)
    weight = WEIGHTS[layout](weight.detach()).requires_grad_()
    args = x.detach(), weight, None, 1, 0, 1, groups
    call = CONV2D.problem(*args)
    assert assert_convolves(CONV2D.candidates(call)["triton"], args)[1].stride() == weight.stride()
    operator, own = CONV2D.parts(call, args)["weight_grad"]
    assert operator.reference(*own)[0].stride() == weight.stride()


def test_operands_with_gaps_or_repeats(triton_backend):
    x, weight, bias, groups = operands((1, 4, 5, 8), taps=4)
    assert_convolves(H.conv2d, (x[..., ::2], weight[..., :2, 1:], bias[:1].expand(4), 1, 1, 1, groups))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["triton", "triton-sweep"])
def test_a_value_that_is_not_finite_stays_in_its_group(name, poison):
    x, weight, bias, groups = operands((1, 12, 4, 3), (2, 4), taps=2, dtype=torch.float16)
    grad = torch.randn(1, 24, 2, 2, device=DEVICE, dtype=torch.float16)
    x.data[0, 3, 1, 1] = grad[0, 21, 0, 1] = poison
    args = x, weight, bias, (2, 1), 0, 1, groups
    ours = results(CONV2D.candidates(CONV2D.problem(*args))[name], args, grad)
    exact = results(F.conv2d, [each.cpu().double().contiguous() for each in args[:3]] + [*args[3:]], grad)

    assert 0 < exact[0].isfinite().logical_not().sum() <= 8
    for found, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(found.cpu(), expected.half(), equal_nan=True)


def test_a_nan_in_the_first_pixel_reaches_one_tap(triton_backend):
    x, weight, _, groups = operands((1, 4, 4, 4))
    x.data[0, 0, 0, 0] = torch.nan
    (grad,) = torch.autograd.grad(H.conv2d(x, weight, groups=groups).sum(), weight)
    assert grad.isnan().nonzero().tolist() == [[0, 0, 0, 0]]


POISONED = {
    "depthwise": ((2, 4, 4, 5), (1, 1), 3, 1, 0),
    "strided and padded": ((1, 3, 6, 5), (1, 1), 3, 2, 1),
    "multiplier": ((1, 2, 4, 4), (1, 2), 2, 1, 0),
    "bands": ((1, 2, 6, 7), (1, 1), 5, 1, 0),
    "narrow groups": ((1, 6, 3, 4), (3, 2), 2, 1, 0),
    "wide groups": ((1, 36, 3, 3), (18, 10), 2, 1, 0),
    "sequence": ((3, 2, 9), (1, 1), 4, 1, 1),
    "volume": ((1, 2, 3, 3, 4), (1, 1), 2, 1, 0),
}


@pytest.mark.grid
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", POISONED)
def test_a_value_that_is_not_finite_reaches_only_its_own_terms_of_the_gradients(form, layout, poison):
    shape, group, taps, stride, padding = POISONED[form]
    x, weight, bias, groups = operands(shape, group, taps, layout, torch.float16)
    for tensor in x.data, weight.data:
        tensor[(0,) * len(shape)] = tensor[(-1,) * len(shape)] = poison
    args = x, weight, bias, stride, padding, 1, groups
    operator = (CONV1D, CONV2D, CONV3D)[len(shape) - 3]
    wide = [each.cpu().double().contiguous() for each in args[:3]] + [*args[3:]]
    grad = torch.randn_like(operator.reference(*wide)).half()
    exact = results(operator.reference, wide, grad)

    assert all(0 < each.isfinite().sum() < each.numel() for each in exact[1:3])
    for name, run in operator.candidates(operator.problem(*args)).items():
        for found, expected in zip(results(run, args, grad)[1:], exact[1:], strict=True) if is_kernel(name) else ():
            torch.testing.assert_close(found.cpu(), expected.half(), equal_nan=True, msg=name)


@pytest.fixture
def nvidia(monkeypatch):
    facts = dataclasses.replace(device.facts(DEVICE), nvidia=True)
    if DEVICE.type == "cuda" and facts != device.facts(DEVICE):
        pytest.skip("only NVIDIA's kernels use TF32")
    monkeypatch.setattr(device, "facts", lambda _: facts)


def test_tf32_is_used_only_while_pytorch_allows_it(nvidia, triton_backend):
    x, weight, _, groups = operands((1, 16, 4, 4), (8, 8))
    args = x, weight, None, 1, 0, 1, groups
    exact = assert_convolves(H.conv2d, args, grad := torch.randn(1, 16, 2, 2, device=DEVICE))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        rounded, y = assert_convolves(H.conv2d, args, grad, product_error=2**-10), H.conv2d(*args)
        depthwise = operands(SMALL)
        assert_convolves(H.conv2d, (*depthwise[:3], 1, 0, 1, depthwise[3]))

    assert all((a - b).norm() > 1e-5 * b.norm() for a, b in zip(rounded, exact, strict=True))
    torch.testing.assert_close(torch.autograd.grad(y, (x, weight), grad), exact[1:])


@pytest.mark.parametrize("role", ["forward", "input_grad", "weight_grad"])
def test_the_tuner_accepts_tf32s_error_and_no_more(role, nvidia):
    *tensors, groups = operands((1, 16, 4, 4), (8, 8))
    args = *tensors, 1, 0, 1, groups
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        trial = Trial(Task(*CONV2D.parts(CONV2D.problem(*args), args)[role]), Limits())
        trial.candidates["coarse"] = lambda first, *rest: trial.candidates["torch"](first.bfloat16().float(), *rest)
        assert trial.fault("triton", Deadline()) is None
        assert "is wrong" in trial.fault("coarse", Deadline())


@pytest.mark.parametrize("group", [(1, 1), (4, 4)], ids=["depthwise", "grouped"])
def test_autocast(group, launches, triton_backend):
    *tensors, groups = operands(SMALL, group)
    with torch.autocast(DEVICE.type, torch.float16):
        ours, stock = (results(f.conv2d, (*tensors, 1, 1, 1, groups), tensors[0].detach().cos().half()) for f in (H, F))
    assert launches == FORWARD + INPUT[: 2 if group == (1, 1) else 1] + WEIGHT
    assert [each.dtype for each in ours] == [torch.float16, *[torch.float32] * 3]
    torch.testing.assert_close(ours, stock, rtol=2e-3, atol=1e-2)


def test_unbatched_input(launches, triton_backend):
    x, weight, bias, groups = operands((1, 4, 5), layout="contiguous")
    assert_convolves(H.conv1d, (x[0], weight, bias, 1, "same", 1, groups))
    assert launches


def test_one_step_of_a_sequence_keeps_pytorchs_layout(triton_backend):
    x, weight = torch.randn(2, 1, 8, device=DEVICE).transpose(1, 2), torch.randn(8, 1, 4, device=DEVICE)
    assert_convolves(H.conv1d, (x, weight, None, 1, 3, 1, 8))


def test_lanes_are_never_counted_past_32_bits(h200):
    geometry = Geometry(1024, 1025, 1, 1, (Axis(65, 65, 1, 32),) * 2, False, torch.float16, False, DEVICE)
    tile = strip_tiles(geometry, "forward")["triton"]
    assert Work(geometry, "forward", tile).tiles * tile.lanes < 2**31


def test_changing_a_saved_operand_is_an_error(triton_backend):
    x, weight, bias, groups = operands(SMALL)
    y = H.conv2d(x, weight, bias, groups=groups)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_operands_of_which_pytorch_saves_a_copy_may_change(triton_backend):
    def gradient(library):
        torch.manual_seed(0)
        x, weight, bias, groups = operands((1, 2, 3, 3), taps=2, layout="contiguous")
        hidden = x.half()
        with torch.autocast(DEVICE.type, torch.float16):
            hidden += library.conv2d(hidden, weight, bias, padding="same", groups=groups)
        with torch.no_grad():
            weight *= 2
        return torch.autograd.grad(hidden.sum(), (x, weight))

    torch.testing.assert_close(gradient(H), gradient(F), rtol=2e-3, atol=2e-3)


BAD_CALLS = {
    "float groups": lambda x, w, b: (x, w, b, 1, 0, 1, 8.0),
    "groups that do not divide": lambda x, w, b: (x, w, b, 1, 0, 1, 3),
    "float stride": lambda x, w, b: (x, w, b, 1.0, 0, 1, 8),
    "zero dilation": lambda x, w, b: (x, w, b, 1, 0, 0, 8),
    "negative padding": lambda x, w, b: (x, w, b, 1, -1, 1, 8),
    "unknown padding": lambda x, w, b: (x, w, b, 1, "full", 1, 8),
    "strided same": lambda x, w, b: (x, w, b, 2, "same", 1, 8),
    "filter too large": lambda x, w, b: (x, w, b, 1, 0, 2, 8),
    "short bias": lambda x, w, b: (x, w, b[:7], 1, 0, 1, 8),
    "half weight": lambda x, w, b: (x, w.half(), b, 1, 0, 1, 8),
    "half bias": lambda x, w, b: (x, w, b.half(), 1, 0, 1, 8),
    "three-dimensional weight": lambda x, w, b: (x, w[..., 0], b, 1, 0, 1, 8),
    "no weight": lambda x, w, b: (x, None, b, 1, 0, 1, 8),
}


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("alter", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments_raise_what_pytorch_raises(alter, backend):
    x, weight, bias, groups = operands(SMALL)
    expected = outcome(F.conv2d, *alter(x, weight, bias))
    assert isinstance(expected, Exception)
    with hotops.backend(backend):
        CONV2D.choose((x, weight, bias, 1, 0, 1, groups))  # near misses must not hit this
        assert repr(outcome(H.conv2d, *alter(x, weight, bias))) == repr(expected)


def test_each_pass_is_tuned_alone_and_runs_its_own_winner(results_path, launches, monkeypatch):
    monkeypatch.setattr(host_cost, "pays_eagerly", lambda *_: True)
    *tensors, groups = operands(SMALL)
    args = *tensors, 1, 1, 1, groups
    with hotops.tuning():
        H.conv2d(*args)
    found = entries(results_path)
    assert [entry["operator"] for entry in found] == ["conv_forward", "conv_input_grad", "conv_weight_grad"]
    assert all({"torch", "triton"} <= entry["microseconds"].keys() and not entry.get("skipped") for entry in found)

    winners = "torch", "triton-sweep", "triton"
    lines = (json.dumps(entry | {"choice": name, "replay": name}) for entry, name in zip(found, winners, strict=True))
    results_path.write_text("\n".join(lines) + "\n")
    known.close_all()
    state.reconsider_choices()
    launches.clear()
    assert_convolves(H.conv2d, args)
    assert launches == ["convolve_direct", "mend_input_gradient", *WEIGHT]


def test_tune_finds_the_gradients_without_running_backward(results_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.Conv2d(4, 4, 2, groups=4)).to(DEVICE)
    report = json.loads(hotops.tune(model, torch.randn(1, 4, 3, 3, device=DEVICE)).to_json())
    found = sorted((problem["operator"], problem["calls"], problem["status"]) for problem in report["problems"])
    assert found == [(name, 1, "tuned") for name in ("conv_forward", "conv_input_grad", "conv_weight_grad")]


def chosen(shape, width, stride=1, frozen=False):
    x, weight = (
        torch.empty(each, dtype=torch.bfloat16, memory_format=torch.channels_last, requires_grad=not frozen)
        for each in (shape, (shape[1], width, 3, 3))
    )
    return CONV2D.choose((x, weight, None, stride, 1, 1, shape[1] // width)).name


def test_the_default_rule_on_an_h200(h200):
    assert chosen((256, 256, 56, 56), 1) == chosen((64, 256, 56, 56), 8) == chosen((8, 480, 14, 14), 24) == "triton"
    assert chosen((2, 256, 14, 14), 1) == chosen((64, 256, 56, 56), 128) == chosen((32, 256, 28, 28), 4) == "torch"
    assert chosen((32, 256, 28, 28), 4, frozen=True) == "triton"
    assert chosen((512, 512, 28, 28), 64, 2) == "triton for input_grad, torch for forward, torch for weight_grad"


@pytest.mark.parametrize(("saving", "expected"), [(5, "torch"), (90, "triton")])
def test_tuned_kernels_must_repay_pythons_autograd(saving, expected, h200, monkeypatch):
    times = {"triton": [10, 20], "torch": [10 + saving, 20]}
    monkeypatch.setattr(
        choosing, "best_known", lambda task: (task.entry(FULL, choice="triton", microseconds=times), "")
    )
    assert chosen((2, 64, 8, 8), 1) == expected


@pytest.mark.parametrize("verbosity", ["0", "3"])
def test_a_short_call_is_pytorchs_own_unless_it_is_captured(verbosity, monkeypatch, launches):
    monkeypatch.setenv("HOTOPS_VERBOSE", verbosity)
    monkeypatch.setattr(host_cost, "pays_eagerly", lambda *_: False)
    *tensors, groups = operands(SMALL)
    assert "ConvolutionBackward" in H.conv2d(*tensors, groups=groups).grad_fn.name()
    assert not launches

    with monkeypatch.context() as patch:
        patch.setattr(host_cost, "capturing", lambda: True)
        y = H.conv2d(*tensors, groups=groups)
    y.sum().backward()
    assert launches == FORWARD + INPUT + WEIGHT


def test_a_fallback_builds_no_second_key_and_hides_no_kernel(monkeypatch, launches):
    monkeypatch.setattr(CONV2D, "_passes_pay", lambda call, *_: call.problem.geometry.contiguous)
    x, weight, bias, groups = operands(SMALL, layout="contiguous")
    other = LAYOUTS["channels-last"](x)
    H.conv2d(other, weight, bias, groups=groups)
    with monkeypatch.context() as patch:
        patch.setattr(CONV2D, "key", pytest.fail)
        assert_convolves(H.conv2d, (other, weight, bias, 1, 0, 1, groups))
    assert not launches
    H.conv2d(x, weight, bias, groups=groups)
    with hotops.backend("triton"):
        H.conv2d(other, weight, bias, groups=groups)
    assert len(launches) == 2


def test_the_fast_path_takes_a_kernel_only_where_all_else_matches(triton_backend, monkeypatch, launches):
    x, weight, bias, groups = operands(SMALL)
    H.conv2d(x, weight, bias, 1, 0, 1, groups)
    with monkeypatch.context() as patch:
        patch.setattr(CONV2D, "key", pytest.fail)
        launches.clear()
        H.conv2d(x.detach().clone().requires_grad_(), weight, bias, 1, 0, 1, groups)
        assert launches == FORWARD
    for other in None, bias.detach():
        assert_convolves(H.conv2d, (x, weight, other, 1, 0, 1, groups))
    with pytest.raises(TypeError):
        H.conv2d(x, weight, bias, 1.0, 0, 1, groups)


@pytest.mark.parametrize(("width", "taps", "name"), [(4, 3, "triton"), (4, 3, "triton-sweep"), (1, 5, "triton-banded")])
def test_what_is_recomputed_beside_a_nan_has_its_epilogue(width, taps, name, launches):
    x, weight = images(1, 8, 3, 8, dtype=torch.float16), images(8, width, taps, taps, dtype=torch.float16) / 4
    x[0, 1, 1, 1] = torch.nan
    norm = torch.rand(4, 8, device=DEVICE) + 0.5
    args = x, weight, None, *(each.clone() for each in norm), 1, taps // 2, 1, 8 // width, "relu6", 0.01, 1e-3
    ours = FUSED_CONV.candidates(FUSED_CONV.problem(*args))[name](*args)
    assert launches
    exact = FUSED_CONV.reference(
        *(each.cpu().double().contiguous() if torch.is_tensor(each) else each for each in args)
    )
    assert 0 < exact.isnan().sum() <= 36
    torch.testing.assert_close(ours.cpu(), exact.half(), equal_nan=True)
