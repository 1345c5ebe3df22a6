"""Large depthwise filters on the matrix units."""

from typing import get_args

import pytest
import torch
import torch.nn.functional as F

from hotops.ops.conv import CONV1D, CONV2D, CONV3D, tiles
from hotops.ops.conv.plan import Geometry, Pass
from hotops.ops.core.convolution import Axis
from hotops.runtime import device
from tests.ops.convolving import assert_convolves, results
from tests.support import DEVICE

PASS = ["spread_filters", "convolve_banded"]


def call(shape, taps, padding):
    sizes = shape, (shape[1], 1, *taps), shape[1:2]
    tensors = (torch.randn(each, device=DEVICE, dtype=torch.float16, requires_grad=True) for each in sizes)
    args, operator = (*tensors, 1, padding, 1, shape[1]), (CONV1D, CONV2D, CONV3D)[len(taps) - 1]
    return operator.candidates(operator.problem(*args))[tiles.BANDED], args


@pytest.fixture(params=[False, True], ids=["small products", "large products"])
def _each_tile(request, monkeypatch):
    if request.param:
        if DEVICE.type == "cuda" and device.facts(DEVICE).shared < 200 << 10:
            pytest.skip("they need Hopper's shared memory")
        monkeypatch.setattr(tiles, "banded_tile", lambda _, which: tiles.LARGE_BANDED[which == "weight_grad"])


@pytest.mark.usefixtures("_each_tile")
@pytest.mark.parametrize(
    ("shape", "taps", "padding"),
    [
        ((1, 2, 9, 72), (2, 31), (1, 15)),
        ((2, 2, 3, 14), (2, 27), (0, 13)),
        ((1, 2, 2, 5), (1, 41), (0, 20)),
        ((1, 2, 4, 70), (1, 57), (0, 1)),
        ((1, 2, 30, 3), (29, 1), (28, 0)),
        ((1, 2, 5, 6, 36), (3, 3, 3), (1, 2, 0)),
        ((130, 2, 40), (25,), (24,)),
    ],
    ids=["wide", "wider than the image", "far wider", "the widest", "one column", "volume", "many sequences"],
)
def test_bands_match_float64(shape, taps, padding, launches):
    assert_convolves(*call(shape, taps, padding))
    assert launches == [*PASS, *PASS, "correlate_banded", "combine_weights"]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_only_what_its_filter_does(poison):
    run, args = call((1, 2, 3, 40), (2, 13), (1, 4))
    grad = torch.randn(1, 2, 4, 36, device=DEVICE, dtype=torch.float16)
    args[0].data[0, 1, 1, 20] = grad[0, 1, 2, 3] = poison
    ours = results(run, args, grad)
    exact = results(F.conv2d, [each.cpu().double() for each in args[:3]] + [*args[3:]], grad)

    assert (~exact[0].isfinite()).sum() == 2 * 13
    for i in (0, 1, 3):
        torch.testing.assert_close(ours[i].cpu(), exact[i].half(), equal_nan=True)
    # PyTorch's backends differ on whether the gradient is multiplied by padding, as it is here in the first column.
    torch.testing.assert_close(ours[2][..., 1:].cpu(), exact[2][..., 1:].half(), equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "taps", "is_default"),
    [
        ((32, 128, 56, 56), (31, 31), True),
        ((2, 64, 64, 64, 64), (5, 5, 5), True),
        ((32, 512, 14, 14), (27, 27), True),
        ((128, 96, 56, 56), (7, 7), False),
        ((32, 64, 96, 96), (65, 1), False),
    ],
    ids=str,
)
def test_bands_are_the_default_for_large_filters_with_few_zeros(shape, taps, is_default, hopper):
    axes = tuple(Axis(size, count, padding=count // 2) for size, count in zip(shape[2:], taps, strict=True))
    geometry = Geometry(*shape[:2], 1, 1, axes, True, torch.bfloat16, False, DEVICE)
    assert [tiles.prefers_bands(geometry, which) for which in get_args(Pass)] == [is_default] * 3
