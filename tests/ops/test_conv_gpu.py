"""What only a GPU can show of convolution."""

import random

import pytest
import torch
import torch.nn.functional as F

import hotops
import hotops.functional as H
from hotops.ops.conv import CONV1D, CONV2D, CONV3D
from hotops.ops.core.suites import Maker
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.task import Task, is_kernel
from hotops.tuner.trial import Trial
from tests.ops.convolving import LAYOUTS, assert_convolves, operands, results
from tests.sampling import EVERYTHING
from tests.support import DEVICE, needs_gpu

pytestmark = [needs_gpu, pytest.mark.usefixtures("triton_backend")]


@pytest.mark.parametrize("seed", range(48 if EVERYTHING else 10))
def test_random_problems_that_fill_the_gpu(seed):
    draw = random.Random(seed)
    rank, width = draw.choice([1, 2, 2, 2, 2, 3]), draw.choice([1] * 8 + [2, 4, 8, 12, 16, 24, 32, 40, 56, 120])
    taps = draw.choice([3, 3, 3, 1, 2, 5] + [7, 9, 13, 31] * (width == 1 and rank < 3))
    shape = draw.randint(1, 24), width * draw.randint(2, max(3, 200 // width))
    shape += tuple(draw.randint(*{1: (40, 3000), 2: (7, 60), 3: (5, 20)}[rank]) for _ in range(rank))
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    group = width, width * draw.choice([1, 1, 1, 2])
    *tensors, groups = operands(shape, group, taps, draw.choice(list(LAYOUTS)), dtype)
    dilation = draw.choice([1, 1, 1, 2])
    args = *tensors, draw.choice([1, 1, 2]), dilation * (taps // 2), dilation, groups
    operator = (CONV1D, CONV2D, CONV3D)[rank - 1]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=draw.random() < 0.5):
        for role, part in operator.parts(operator.problem(*args), args).items():
            trial = Trial(Task(*part), Limits())
            for name in filter(is_kernel, trial.candidates):
                assert trial.fault(name, Deadline()) is None, f"{trial.task}, {role}, {name}"


@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 8])
def test_results_repeat_bit_for_bit(width, layout):
    *tensors, groups = operands((64, 96, 28, 28), (width, width), layout=layout, dtype=torch.bfloat16)
    args, grad = (*tensors, 1, 1, 1, groups), tensors[0].detach().cos()
    first = results(H.conv2d, args, grad)
    for _ in range(100):
        assert all(map(torch.equal, results(H.conv2d, args, grad), first))


@pytest.mark.grid
@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.gib(32)
def test_more_than_2_to_the_31_elements(width, contiguous):
    make = Maker(DEVICE, torch.bfloat16)
    x, weight = (
        make.images(180, 64, 64, 2936, contiguous=contiguous),
        make.filters(64, width, 3, 3, contiguous=contiguous),
    )
    y = H.conv2d(x.requires_grad_(), weight.requires_grad_(), None, 1, 1, 1, 64 // width)
    last = y[-1:].detach().clone()
    grad = y.detach().zero_()
    grad[-1:] = last
    x_grad, weight_grad = torch.autograd.grad(y, (x, weight), grad)

    wide = [each.detach().double().contiguous().requires_grad_() for each in (x[-1:], weight)]
    exact = results(F.conv2d, (*wide, None, 1, 1, 1, 64 // width), last)
    for ours, truth in zip((last, x_grad[-1:], weight_grad), exact, strict=True):
        assert (ours - truth).abs().max() <= 2**-8 * truth.abs().max()


@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 4])
def test_extreme_proportions(width, layout):
    for shape in [(1, 8, 2, 300_000), (1, 8, 300_000, 2), (70_000, 8, 2, 2), (2, 70_000, 2, 2)]:
        *tensors, groups = operands(shape, (width, width), layout=layout, dtype=torch.bfloat16)
        assert_convolves(H.conv2d, (*tensors, 1, 1, 1, groups))


def test_tuning_under_autocast_rejects_no_kernel_for_its_bias(results_path):
    layer = torch.nn.Conv2d(32, 32, 3, padding=1, groups=32).to("cuda", memory_format=torch.channels_last)
    x = torch.randn(8, 32, 28, 28, device="cuda").contiguous(memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.bfloat16):
        hotops.tune(layer, x)
    (line,) = (each for each in results_path.read_text().splitlines() if '"conv_weight_grad"' in each)
    assert "bias, " in line
    assert "is wrong" not in line
