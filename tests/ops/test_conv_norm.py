"""The fused convolution and batch norm, on the data that its algebra finds hard."""

from collections import defaultdict

import pytest
import torch

import hotops
from hotops.ops.conv_norm import CONV_BATCH_NORM, candidates, make_dependent
from hotops.ops.conv_norm.cases import arguments
from hotops.ops.conv_norm.kernels import statistics
from hotops.ops.conv_norm.plan import FIELDS, GROUP, convolved, read
from hotops.ops.core.contract import APART
from hotops.ops.core.suites import Maker
from hotops.runtime import device
from hotops.tuner import checking, scratch
from hotops.tuner.arguments import differentiable, map_tensors
from hotops.tuner.task import Task
from tests.ops.cross_compile import kernel_candidates, launches_of
from tests.support import DEVICE, outcome

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])


def build(dtype=torch.float16, shape=(2, 40, 8, 9), outputs=136, **options):
    return arguments(Maker(DEVICE, dtype), shape, outputs, **options)


def fault(args, scale=1.0, mean=0.0):
    """By the tuner's check, on these very arguments."""
    problem, stock = CONV_BATCH_NORM.problem(*args), CONV_BATCH_NORM.reference
    outputs = differentiable(stock(*map_tensors(scratch.copy, args)))
    grads = [scale * each + mean for each in scratch.gradients_for(outputs)]
    ill_conditioned = CONV_BATCH_NORM.checker(problem, stock, DEVICE).ill_conditioned
    check = checking.Checker(stock, stock, axis=None, ill_conditioned=ill_conditioned)
    return check.fault(CONV_BATCH_NORM.candidates(problem)["triton"], args, grads)


def tuners_fault(task, run):
    args, stock = task.operands(), CONV_BATCH_NORM.reference
    grads = scratch.gradients_for(differentiable(stock(*map_tensors(scratch.copy, args))))
    return CONV_BATCH_NORM.checker(task.problem, stock, DEVICE).fault(run, args, grads)


@pytest.fixture
def doubts(monkeypatch):
    """For each forward so far, which groups of channels were ill-conditioned."""
    found, train = [], candidates._Forward.__call__

    def spy(*args):
        y, findings = train(*args)
        found.append(findings[0].view(7, -1)[6, ::GROUP].bool().tolist())
        return y, findings

    monkeypatch.setattr(candidates._Forward, "__call__", spy)
    return found


def test_layers_of_any_width_and_stride_share_the_kernels_that_read_no_pixel():
    variants = defaultdict(set)
    for inputs, outputs, stride in (16, 32, 1), (40, 136, 1), (256, 512, 2):
        args = build(shape=(2, inputs, 8, 9), outputs=outputs, stride=(stride, stride))
        for launch, _, _ in launches_of(kernel_candidates(CONV_BATCH_NORM, args)[0], args):
            variants[launch.kernel.__name__].add(repr((launch.fixed.get("S"), launch.options)))
    shared = "project_covariances", "finish_statistics", "parameter_gradients", "fold_weights"
    assert [len(variants[name]) for name in shared] == [1] * 4
    assert len(variants["recheck_statistics"]) == 2


def far_means(x, weight):
    """The weights cancel them, so PyTorch loses nothing by rounding the convolution's output."""
    x.add_(0.125 / torch.finfo(x.dtype).eps)
    weight[:, 1::2] = -weight[:, ::2]


def constant_input(x, weight):
    x[:, 3] = 5


def outlier(x, weight):
    x[0, :, 0, 0] = 300 * x[1, :, 1, 1]


def dead_channel(x, weight):
    weight[70] = 0


@pytest.mark.grid(on="cpu")
@HALVES
@pytest.mark.parametrize("alter", [far_means, constant_input, outlier, dead_channel])
def test_hard_inputs_need_no_second_look(alter, dtype, doubts):
    assert fault(build(dtype, alter=alter)) is None
    assert alter is outlier or doubts == [[False] * 3]


def test_far_means_in_one_block_of_inputs_alone(doubts):
    """The other blocks' loops subtract nothing."""
    args = build(shape=(2, 200, 8, 9), outputs=72, alter=lambda x, weight: far_means(x[:, 128:], weight[:, 128:]))
    assert fault(args, mean=8) is None
    assert doubts == [[False] * 2]


@pytest.mark.grid(on="cpu")
@HALVES
@pytest.mark.parametrize(("gap", "mean"), [(2**-4, 0), (2**-7, 10), (2**-10, 0), (0, 10)])
def test_cancelling_weights_are_found_in_their_group_alone(gap, mean, dtype, doubts):
    assert fault(build(dtype, alter=lambda x, weight: make_dependent(x.add_(mean).mul_(32), weight, gap))) is None
    assert doubts == [[False, False, True]]


@HALVES
def test_cancellation_just_short_of_doubt(dtype, doubts):
    assert fault(build(dtype, alter=lambda x, weight: make_dependent(x, weight, 0.21))) is None
    assert doubts == [[False] * 3]


def test_without_the_second_look_they_would_be_wrong(monkeypatch, doubts):
    if DEVICE.type != "cpu":
        pytest.skip("a compiled kernel has the constant built in")
    monkeypatch.setattr(statistics, "CANCELLATION", -1.0)
    assert "is wrong" in fault(build(alter=lambda x, weight: make_dependent(x.mul_(32), weight, 2**-10)))
    assert doubts == [[False] * 3]


def test_each_call_looks_at_its_own_data(doubts, triton_backend):
    for alter in (make_dependent, dead_channel, make_dependent):
        CONV_BATCH_NORM(*build(alter=alter))
    assert [any(each) for each in doubts] == [True, False, True]


@pytest.mark.parametrize(("spread", "gradient"), [(1000, 1), (0.01, 1e-3), (1, 1e-3), (30, 100)])
def test_float16_has_room_for_the_folded_weights(spread, gradient):
    assert fault(build(alter=lambda x, weight: x.mul_(spread)), gradient) is None


def test_rounding_does_not_add_up_over_the_rows():
    """An earlier norm's weight gets such a sum. With a gradient that follows the output, its terms nearly cancel."""
    args = build(shape=(2, 16, 32, 32), outputs=32, activation="")
    grad = CONV_BATCH_NORM.reference(*map_tensors(scratch.copy, args)).detach()
    grad += Maker(DEVICE, grad.dtype, seed=1).like(grad) / 8

    def summed(run, convert):
        x_grad = checking.evaluate(run, *map_tensors(convert, (args, [grad])))["gradient 0"]
        return (x_grad.double() * args[0]).sum((0, 2, 3))

    exact = summed(CONV_BATCH_NORM.reference, checking.widened)
    kernels = CONV_BATCH_NORM.candidates(CONV_BATCH_NORM.problem(*args))["triton"]
    ours, stock = ((summed(run, scratch.copy) - exact).norm() for run in (kernels, CONV_BATCH_NORM.reference))
    assert ours <= 2 * stock


def test_a_far_mean_is_subtracted_before_the_gradients_are_summed(doubts):
    def alter(x, weight):
        x.add_(1000)
        weight[:, 1::2] = -weight[:, ::2]

    assert fault(build(shape=(2, 8, 64, 64), outputs=8, activation="", alter=alter), mean=8) is None
    assert doubts == [[False]]


def test_a_far_mean_cancels_in_a_ill_conditioned_group_too(doubts):
    def alter(x, weight):
        x.add_(1000)
        weight[:, 1::2] = -weight[:, ::2]
        weight[-1], weight[-1, 0], weight[-1, 1] = 0, 1, -1
        x[:, 1] = x[:, 0] + (x[:, 1] > 1002.5) / 2

    assert fault(build(shape=(2, 8, 64, 64), outputs=8, activation="", alter=alter)) is None
    assert doubts == [[True]]


def test_inputs_of_very_different_scales_are_ill_conditioned(doubts):
    def alter(x, weight):
        scales = torch.logspace(-3, 3, 40, device=DEVICE).view(-1, 1, 1)
        x.mul_(scales)
        weight.div_(scales)

    args = build(outputs=16, activation="", alter=alter)
    grads = [Maker(DEVICE, torch.float16, seed=1).images(2, 16, 8, 9) + CONV_BATCH_NORM.reference(*args).detach()]
    exact = checking.evaluate(CONV_BATCH_NORM.reference, *map_tensors(checking.widened, (args, grads)))["gradient 0"]
    with hotops.backend("triton"):
        errors = checking.evaluate(CONV_BATCH_NORM, args, grads)["gradient 0"] - exact
    assert (errors.norm(2, (0, 2, 3)) / exact.norm(2, (0, 2, 3))).max() <= checking.tolerance(0, torch.float16)
    assert doubts == [[True]]


def test_inputs_at_both_ends_of_float16(doubts):
    def alter(x, weight):
        x[:, 0], x[0, 0, 0, 0] = 60000, -60000
        weight[:, 0] /= 64

    assert fault(build(alter=alter)) is None
    assert all(doubts[0])


def test_the_tuner_times_the_usual_route_and_checks_the_rare_ones_too(monkeypatch, doubts):
    pivots, train = [], candidates._Forward.__call__

    def spy(*args):
        y, findings = train(*args)
        pivots.append(bool(findings[1][-128:].any()))
        return y, findings

    monkeypatch.setattr(candidates._Forward, "__call__", spy)
    task = Task(CONV_BATCH_NORM, build(shape=(2, 128, 8, 8), outputs=64))
    assert tuners_fault(task, task.candidates["triton"]) is None
    assert list(zip(pivots, doubts, strict=True)) == [(False, [False]), (True, [True])]


@HALVES
@pytest.mark.parametrize("ignored", ["mean", "variance", None])
def test_the_tuners_data_shows_a_norm_that_ignores_a_statistic(ignored, dtype):
    def careless(*args):
        call, right = convolved(args), CONV_BATCH_NORM.reference(*args)
        variance, mean = torch.var_mean(call.x.float(), (0, 2, 3), correction=0, keepdim=True)
        z = (call.x - mean * (ignored != "mean")) / (1 if ignored == "variance" else (variance + call.eps).sqrt())
        y = z * call.weight.view(-1, 1, 1) + call.bias.view(-1, 1, 1)
        return y.detach().to(dtype) + (right - right.detach())  # the gradients are right

    found = tuners_fault(Task(CONV_BATCH_NORM, build(dtype, (8, 128, 16, 16), 64, activation="")), careless)
    assert bool(found) == bool(ignored)


def test_a_norm_whose_weights_start_at_zero():
    args = build(residual=True)
    read(args)[1].weight.detach().zero_()
    assert fault(args) is None


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["input", "gradient"])
def test_what_is_not_finite_reaches_the_gradients(value, place, triton_backend):
    """GradScaler skips a step by this."""
    args = build(shape=(2, 8, 3, 4), outputs=8, activation="")
    grad = Maker(DEVICE, torch.float16, seed=1).images(2, 8, 3, 4)
    (args[0].detach() if place == "input" else grad)[1, 2, 1, 1] = value
    ours, stock = (
        checking.evaluate(run, map_tensors(scratch.copy, args), [grad])
        for run in (CONV_BATCH_NORM, CONV_BATCH_NORM.reference)
    )
    assert not ours["gradient 1"].isfinite().all()
    for name in stock:
        assert torch.equal(ours[name].isfinite(), stock[name].isfinite()), name


def test_the_convolutions_output_is_not_saved(triton_backend):
    args, saved = build(shape=(4, 16, 8, 9), residual=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = CONV_BATCH_NORM(*args)
    added = sum(each.nbytes for each in saved if each is not args[0] and each is not args[1])
    assert 0 < added < y.nbytes / 2


def test_a_frozen_convolutions_operands_may_be_overwritten(triton_backend):
    found = []
    for run in CONV_BATCH_NORM, CONV_BATCH_NORM.reference:
        args = build(grads=("weight", "bias"))
        y = run(*args)
        for operand in args[:2]:
            operand.zero_()
        found.append(torch.autograd.grad(y.float().square().mean(), read(args)[1].weight))
    torch.testing.assert_close(*found, rtol=4e-3, atol=1e-5)


def test_inference_reads_the_live_tensors(launches, triton_backend):
    args = build(training=False, grads=(), conv_bias=True, shape=(2, 8, 3, 4), outputs=8)
    convolution, call = read(args)
    for tensor in (convolution.weight, convolution.bias, *call[1:5]):
        before = CONV_BATCH_NORM(*args)
        tensor.data.mul_(2)
        after = CONV_BATCH_NORM(*args)
        assert not torch.equal(after, before)
        torch.testing.assert_close(after, CONV_BATCH_NORM.reference(*args), rtol=4e-3, atol=2e-2)
    assert set(launches) == {"stream_normalized"}


def test_results_repeat_bit_for_bit(triton_backend):
    grads = [Maker(DEVICE, torch.float16, seed=1).images(2, 136, 8, 9)]
    first, second = (checking.evaluate(CONV_BATCH_NORM, build(alter=make_dependent), grads) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def replaced(args, position, change):
    return *args[:position], change(args[position]), *args[position + 1 :]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build(torch.float32), "16-bit"),
        (lambda: build(outputs=12), "multiples of 8"),
        (lambda: build(taps=(3, 3)), "only a plain 1 x 1"),
        (lambda: build(conv_bias=True), "only a plain 1 x 1"),
        (lambda: build(activation="silu"), "activation's backward"),
        (lambda: build(momentum=None, present=("statistics", "batches")), "cumulative"),
        (lambda: build(training=False), "no gradient is needed"),
        (lambda: build(grads=("weight", "bias")), "convolution needs no gradient"),
        (lambda: build(shape=(4, 8, 1, 1)), "channels-last"),
        (lambda: replaced(build(), 0, torch.Tensor.contiguous), "channels-last"),
        (lambda: replaced(build(residual=True), FIELDS + 8, torch.Tensor.contiguous), "channels-last"),
    ],
)
def test_other_calls_run_apart_with_the_norms_own_kernels(make, reason, launches, triton_backend):
    choice = CONV_BATCH_NORM.choose(make())
    assert choice.name == APART
    assert reason in choice.reason
    torch.testing.assert_close(CONV_BATCH_NORM(*make()), CONV_BATCH_NORM.reference(*make()), rtol=4e-3, atol=4e-3)
    assert launches
    assert not {"stream_normalized", "convolve_normalized"} & set(launches)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(
    ("position", "change"),
    [
        (0, lambda x: x[:, :8]),
        (0, lambda x: x[:1, :, :1, :1]),
        (1, lambda weight: weight.float()),
        (3, lambda stride: (0, 1)),
        (FIELDS, lambda mean: mean[:8]),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(position, change, backend):
    args = replaced(build(), position, change)
    with hotops.backend(backend):
        ours, stock = (outcome(run, *args) for run in (CONV_BATCH_NORM, CONV_BATCH_NORM.reference))
    assert isinstance(stock, Exception)
    assert (type(ours), str(ours)) == (type(stock), str(stock))


INFERENCE = {"training": False, "grads": ()}


@pytest.mark.parametrize(
    ("shape", "outputs", "options", "on_hopper", "elsewhere"),
    [
        ((32, 64, 56, 56), 256, {}, True, True),
        ((4, 64, 56, 56), 256, {}, False, False),
        ((256, 256, 14, 14), 1024, {}, True, False),
        ((128, 256, 14, 14), 1024, {}, False, False),
        ((256, 512, 14, 14), 1024, {}, False, False),
        ((1, 64, 7, 7), 64, INFERENCE, True, True),
        ((256, 512, 28, 28), 256, INFERENCE, True, False),
        ((256, 1024, 14, 14), 256, INFERENCE, False, False),
        ((1, 1024, 14, 14), 256, INFERENCE, True, False),
        ((256, 2048, 7, 7), 512, INFERENCE, False, False),
        ((32, 64, 56, 56), 64, INFERENCE | {"taps": (3, 3)}, True, True),
        ((256, 256, 14, 14), 256, INFERENCE | {"taps": (3, 3)}, False, False),
    ],
)
def test_the_default_rule(shape, outputs, options, on_hopper, elsewhere, h200, monkeypatch):
    problem = CONV_BATCH_NORM.problem(*build(shape=shape, outputs=outputs, **options))
    for shared, fuses in (227, on_hopper), (99, elsewhere):
        facts = device.Facts(processors=132, nvidia=True, shared=shared << 10, multiplies_from_shared=True)
        monkeypatch.setattr(device, "facts", lambda _, facts=facts: facts)
        assert (CONV_BATCH_NORM.prefers_pytorch(problem) is None) == fuses
