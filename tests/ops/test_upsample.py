"""Resizing reads the pixels that PyTorch reads, at any ratio, and its backward is forward's transpose."""

import random

import pytest
import torch

from hotops.ops.upsample import UPSAMPLE
from hotops.ops.upsample.plan import Call
from tests.support import DEVICE, assert_close, images, needs_gpu, outcome

pytestmark = pytest.mark.usefixtures("triton_backend")


@pytest.mark.parametrize(
    ("mode", "align_corners"), [("nearest", None), ("nearest-exact", None), ("linear", False), ("linear", True)]
)
def test_any_ratio(mode, align_corners, launches):
    draw = random.Random(mode)
    for size, length in [
        (1, 1),
        (1, 5),
        (7, 1),
        (10, 30),
        *((draw.randint(2, 40), draw.randint(2, 60)) for _ in "12345"),
    ]:
        call = Call(torch.eye(size, device=DEVICE)[None].requires_grad_(), length, None, mode, align_corners)
        matrix, grad = UPSAMPLE(*call), torch.randn(1, size, length, device=DEVICE)
        assert_close(matrix, call.result())
        assert_close(torch.autograd.grad(matrix, call.x, grad)[0], grad @ matrix.mT)
    assert launches == ["resize", "gather_resized"] * 9


@pytest.mark.parametrize(
    "settings",
    [(None, None, "nearest"), (4, 2.0, "nearest"), ((4,), None, "nearest"), (4.0, None, "nearest"),
     (0, None, "nearest"), (4, None, "linear"), (4, None, "nearest", True), (4, None, "bilinear", None, True)],
    ids=str,
)  # fmt: skip
def test_bad_arguments_raise_what_pytorch_raises(settings):
    call = Call(images(), *settings)
    expected, found = outcome(call.result), outcome(UPSAMPLE, *call)
    assert isinstance(expected, Exception)
    assert (type(found), str(found)) == (type(expected), str(expected))


def test_an_empty_batch_gives_what_pytorch_gives():
    call = Call(images(0, 4, 3, 3).requires_grad_(), None, 2.0, "bilinear")
    found = UPSAMPLE(*call)
    assert found.shape == call.result().shape == (0, 4, 6, 6)
    assert torch.autograd.grad(found.sum(), call.x)[0].shape == call.x.shape


@needs_gpu
@pytest.mark.gib(20)
def test_more_than_2_to_the_31_elements(launches):
    x = torch.randn(33, 1024, 1024, 16, device=DEVICE, dtype=torch.bfloat16).permute(0, 3, 1, 2).requires_grad_()
    y = UPSAMPLE(*Call(x, None, 2.0, "nearest"))
    (grad,) = torch.autograd.grad(y, x, y)
    assert y.numel() > 2**31
    assert all(torch.equal(y[i, :, 1::2, ::2], x[i]) and torch.equal(grad[i], 4 * x[i]) for i in (0, 31, 32))
    assert launches == ["resize", "gather_resized"]
