"""Dense convolution beyond its conformance cases: drawn geometries, slices, odd values and the public functions."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import hotops.functional as H
from hotops.ops.core.suites import Maker
from hotops.ops.dense import DENSE_CONV, statistics
from hotops.ops.dense.cases import arguments
from hotops.ops.dense.passes import CONVOLVE, CORRELATE, EPILOGUE, FUSED
from hotops.ops.dense.sliding import SLIDING
from hotops.ops.group_norm.plan import KnownMoments
from hotops.ops.norm.candidates import Link
from hotops.tuner import checking
from hotops.tuner.arguments import map_tensors
from hotops.tuner.operator import NoKernel
from hotops.tuner.task import is_kernel
from tests.ops.convolving import LAYOUTS, assert_convolves, operands, results
from tests.ops.cross_compile import Blanks
from tests.support import DEVICE, images, needs_gpu, outcome

PASSES = ["convolve_dense", "convolve_dense", "correlate_dense", "combine_weights"]


def kernels_for(call):
    return {name: run for name, run in DENSE_CONV.candidates(DENSE_CONV.problem(*call)).items() if is_kernel(name)}


def in_float64(call, grad):
    return results(DENSE_CONV.reference, *map_tensors(lambda each: checking.widened(each.cpu()), (call, grad)))


def whole_numbers(call):
    """Every sum of their products is exact, so a misplaced term cannot hide in rounding."""
    return map_tensors(lambda each: each.clamp(-1.4, 1.4).round(), call)


def drawn_call(seed):
    draw = random.Random(seed)
    while True:
        rank = draw.choice([1, 2, 2, 2, 3])
        sizes, taps, strides, padding = (
            tuple(draw.choice(options) for _ in range(rank))
            for options in (range(1, 4 + 18 // rank**2), [1, 2, 3, 3, 5], [1, 1, 2, 3], [0, 1, 1, 2, 4])
        )
        dilation = tuple(draw.choice([1, 1, 2, 3]) if stride == 1 else 1 for stride in strides)
        extra = draw.choice([None, None, tuple(map(draw.randrange, strides))])
        shape, outputs = (draw.randint(1, 2), draw.choice([1, 3, 8, 16, 24, 32]), *sizes), draw.choice([2, 16, 40, 64])
        try:
            return arguments(
                Maker(DEVICE, torch.float16, seed), shape, outputs, taps, strides, padding, dilation, extra
            )
        except NoKernel:
            continue


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.slow if n >= 8 else ()) for n in range(60)])
def test_every_term_finds_its_place(seed, launches):
    call = whole_numbers(drawn_call(seed))
    grad = whole_numbers(torch.randn_like(DENSE_CONV.reference(*call)))
    exact = in_float64(call, grad)
    for name, run in kernels_for(call).items():
        for found, expected in zip(results(run, call, grad), exact, strict=True):
            assert torch.equal(found.cpu(), expected.half()), name
    assert set(PASSES) <= set(launches)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 8, 9), (2, 8, 5, 4), (1, 8, 3, 4, 3)])
@pytest.mark.usefixtures("triton_backend")
def test_the_public_functions_take_one_group(shape, layout, launches):
    x, weight, bias, groups = operands(shape, (8, 12), layout=layout, dtype=torch.float16)
    assert_convolves(getattr(H, f"conv{len(shape) - 2}d"), (x, weight, bias, 1, "same", 1, groups))
    assert launches.count("convolve_dense") == 2
    assert "correlate_dense" in launches


@pytest.mark.parametrize("start", [8, 3])
@pytest.mark.usefixtures("triton_backend")
def test_slices_of_channels_are_read_where_they_lie(start, launches):
    x = images(2, 32, 5, 4, dtype=torch.float16)[:, start : start + 16].requires_grad_()
    grad = images(2, 40, 5, 4, dtype=torch.float16)[:, start : start + 8]
    assert_convolves(H.conv2d, (x, images(8, 16, 3, 3, dtype=torch.float16, grad=True), None, 1, 1), grad)
    assert launches == PASSES


@pytest.mark.grid(on="cpu")
@pytest.mark.parametrize("where", [(0, 0), (4, 3), (2, 1)])
@pytest.mark.parametrize("channels", [(8, 16), (64, 16)], ids=["widening", "narrowing"])
def test_a_nan_in_a_slice_reaches_only_what_it_is_a_term_of(channels, where):
    call = arguments(Maker(DEVICE, torch.float16), (1, channels[0], 5, 4), channels[1], 3)
    x = torch.cat([call.x, call.x], 1).detach()[:, channels[0] :]
    x[(0, 5, *where)] = torch.nan
    call = call._replace(x=x.requires_grad_())
    grad = torch.randn_like(DENSE_CONV.reference(*call))
    for found, exact in zip(results(kernels_for(call)["triton"], call, grad), in_float64(call, grad), strict=True):
        torch.testing.assert_close(found.cpu().double(), exact, rtol=2e-3, atol=2e-2, equal_nan=True)


BEFORE_NORMS = {
    "whole tiles and a rest": ((2, 8, 8, 41), 6, 3),
    "strided": ((2, 8, 9, 7), 16, 3, 2),
    "transposed": ((2, 8, 3, 5), 8, (4, 3), (2, 3), (1, 2), 1, (1, 2)),
    "volume": ((2, 1, 5, 3, 7), 8, 3),
    "transposed volume": ((2, 8, 2, 3, 2), 5, 2, 2, 0, 1, 0),
    "few pixels": ((2, 32, 3, 7), 18, 3),
}


def far_from_zero(dtype, *form):
    call = arguments(Maker(DEVICE, dtype), *form, bias=True, needs_grad=False)
    return call._replace(bias=call.bias * 1000)


def assert_finds_moments(run, call):
    """Those of the rounded output."""
    y = run(*call, known := KnownMoments())
    assert torch.equal(y, run(*call))
    planes = y.flatten(2).double()
    variance, mean = torch.var_mean(planes, 2, correction=0)
    count, found_mean, squares = known.values.double().unbind(1)
    assert torch.all(count == planes.shape[2])
    assert_same_moments((found_mean, squares / count), (mean, variance))
    return known.values


def assert_same_moments(found, exact):
    """A sum of squares would lose a hundred times as much of the variance."""
    torch.testing.assert_close(found[0], exact[0], rtol=1e-6, atol=1e-5)
    torch.testing.assert_close(found[1], exact[1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float16) for name in BEFORE_NORMS), ("whole tiles and a rest", torch.bfloat16)]
)
def test_each_samples_moments_are_found_on_the_way(name, dtype, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_PADDING", math.inf)
    call = far_from_zero(dtype, *BEFORE_NORMS[name])
    for run in (run for candidate, run in kernels_for(call).items() if candidate not in (EPILOGUE, SLIDING)):
        assert_finds_moments(run, call)


def test_the_moments_of_many_tiles_are_merged_in_turns(monkeypatch):
    monkeypatch.setattr(statistics, "FEW_TILES", 1)
    monkeypatch.setattr(statistics, "MERGED_TILES", 2)
    call = far_from_zero(torch.float16, (2, 8, 4, 191), 4, 3)
    assert_finds_moments(kernels_for(call)["triton"], call)


def test_a_nan_reaches_only_its_own_samples_moments():
    call = arguments(Maker(DEVICE, torch.float16), (2, 8, 4, 5), 4, 3, needs_grad=False)
    call.x[1, 0, 0, 0] = torch.nan
    kernels_for(call)["triton"](*call, known := KnownMoments())
    assert known.values[0].isfinite().all()
    assert known.values[1, 1:].isnan().all()


@pytest.mark.parametrize(("shape", "dtype"), [((600, 1, 2, 2), torch.float16), ((2, 8, 4, 4), torch.float32)], ids=str)
def test_tiny_samples_and_float32_leave_the_moments_to_the_norm(shape, dtype, launches):
    call = arguments(Maker(DEVICE, dtype), shape, 4, 3, needs_grad=False)
    kernels_for(call)["triton"](*call, known := KnownMoments())
    assert known.values is None
    assert "convolve_dense" in launches


BAD_CALLS = {
    "float stride": lambda x, w: (x, w, None, 2.0, 0, 1, 1),
    "float groups": lambda x, w: (x, w, None, 1, 0, 1, 1.0),
    "other channels": lambda x, w: (x[:, :4], w),
    "a volume's weight": lambda x, w: (x[:, :, None], w[:, :, None]),
    "short bias": lambda x, w: (x, w, w.new_ones(3)),
    "other dtype": lambda x, w: (x, w.half()),
    "too small": lambda x, w: (x[:, :, :2], w),
    "strided same": lambda x, w: (x, w, None, 2, "same"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_raises_pytorchs_error(name):
    x, weight = images(1, 8, 4, 4), images(8, 8, 3, 3)
    H.conv2d(x, weight, None, 2, 0, 1, 1)
    found, expected = (outcome(each.conv2d, *BAD_CALLS[name](x, weight)) for each in (H, F))
    assert isinstance(expected, Exception)
    assert (type(found), str(found)) == (type(expected), str(expected))


LARGE = {
    "16 to 16": ((11, 16, 203, 131), 16, 3),
    "32 to 32": ((7, 32, 101, 67), 32, 3),
    "160 to 32": ((9, 160, 37, 41), 32, 3),
    "64 to 64": ((7, 64, 57, 55), 64, 3),
    "strided": ((5, 32, 101, 90), 64, 3, 2),
    "transposed": ((5, 64, 41, 37), 32, 4, 2, 1, 1, 0),
    "volume": ((2, 32, 19, 30, 27), 32, 3),
    "few pixels": ((1, 256, 13, 14), 256, 3),
}


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", LARGE)
def test_errors_are_at_most_twice_pytorchs_and_results_repeat(name, dtype, launches):
    call = arguments(Maker(DEVICE, dtype), *LARGE[name], bias=True)
    grad = torch.randn_like(DENSE_CONV.reference(*call))
    run, exact = next(iter(kernels_for(call).values())), in_float64(call, grad)
    first = results(run, call, grad)
    assert "combine_weights" in launches
    for ours, stock, wanted in zip(first, results(DENSE_CONV.reference, call, grad), exact, strict=True):
        assert (ours.cpu() - wanted).norm() <= 2 * (stock.cpu() - wanted).norm()
    for _ in range(20):
        assert all(map(torch.equal, results(run, call, grad), first))


@needs_gpu
@pytest.mark.parametrize("name", ["32 to 32", "64 to 64", "transposed", "volume"])
def test_a_large_outputs_statistics_are_right_and_repeat(name, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_PADDING", math.inf)
    call = far_from_zero(torch.bfloat16, *LARGE[name])
    run = kernels_for(call)["triton"]
    first = assert_finds_moments(run, call)
    for _ in range(20):
        run(*call, known := KnownMoments())
        assert torch.equal(known.values, first)
    if call.output_padding is None:
        variance, mean = torch.var_mean(run(*call, link := Link()).transpose(0, 1).flatten(1).double(), 1, correction=0)
        assert_same_moments(link.stats.view(5, -1)[::4].double(), (mean, variance))


@needs_gpu
@pytest.mark.parametrize(("channels", "size"), [(24, 9), (64, 56), (256, 14)])
def test_cudnns_fused_relu_keeps_a_nan(channels, size):
    shape, make = (8, channels, size, size), Maker(DEVICE, torch.bfloat16)
    call = arguments(make, shape, channels, 3, bias=True, activation="relu", needs_grad=False)
    call.x[0, 0, 3, 3] = torch.nan
    if not (fused := DENSE_CONV.candidates(DENSE_CONV.problem(*call)).get(FUSED)):
        pytest.skip("it is not offered on this GPU")
    assert torch.equal(fused(*call).isnan(), DENSE_CONV.reference(*call).isnan())


def test_a_sliding_window_serves_every_pass(launches):
    call = whole_numbers(arguments(Maker(DEVICE, torch.float16), (2, 16, 5, 6), 32, 3, bias=True))
    grad = whole_numbers(torch.randn_like(DENSE_CONV.reference(*call)))
    for found, exact in zip(results(kernels_for(call)[SLIDING], call, grad), in_float64(call, grad), strict=True):
        assert torch.equal(found.cpu(), exact.half())
    assert not {"convolve_dense", "correlate_dense"} & {*launches}
    assert launches.count("convolve_sliding") == 2


@pytest.mark.parametrize(
    ("layer", "ours"),
    [
        (((4, 24, 200, 200), 24, 3), "forward input_grad weight_grad"),
        (((2, 32, 64, 64, 64), 32, 3), "forward input_grad weight_grad"),
        (((16, 128, 256, 256), 32, 3), "forward weight_grad"),
        (((16, 32, 320, 320), 64, 3, 2), "input_grad weight_grad"),
        (((256, 64, 56, 56), 64, 3), "weight_grad"),
        (((256, 256, 14, 14), 256, 3), ""),
        (((256, 256, 56, 56), 64, 1), ""),
    ],
)
@pytest.mark.usefixtures("hopper")
def test_the_default_rule_chooses_each_pass_by_itself(layer, ours):
    passes = DENSE_CONV.problem(*arguments(Blanks("cpu", torch.bfloat16), *layer)).parts
    kept = {
        role: (CORRELATE if role == "weight_grad" else CONVOLVE).prefers_pytorch(each) for role, each in passes.items()
    }
    assert [role for role, reason in kept.items() if reason is None] == ours.split()
