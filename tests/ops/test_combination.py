"""The last step of a weight's gradient, which dense and grouped convolutions share."""

from hotops.ops.core.convolution import Axis
from hotops.ops.core.convolution.auxiliary import Packing, combination
from tests.support import DEVICE


def compiled_axes(*axes):
    packing, strides = Packing(16, 9, 16, 16, 16, 16, 16), (144, 1, 48, 16)
    options = {"groups": 1, "has_bias": False, "contiguous": False, "overlap": False}
    return combination(packing, 4, strides, axes, 2, DEVICE, **options).fixed["axes"]


def test_a_volume_of_one_slice_shares_the_kernel_for_images():
    image = Axis(8, 3, padding=1), Axis(9, 3, padding=1)
    assert compiled_axes(Axis(1), *image) == compiled_axes(*image)
    assert len(compiled_axes(Axis(1, 3, padding=1), *image)) == len(compiled_axes(Axis(2), *image)) == 3
