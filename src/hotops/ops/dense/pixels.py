"""Images as the kernels address them: channels-last, and perhaps a slice of a wider tensor's channels."""

import math
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.checks import MAX_PIXELS
from hotops.ops.core.convolution.auxiliary import Relayout
from hotops.ops.dense.plan import Geometry
from hotops.runtime.layouts import Shape, channel_pitch, vector_width


class Pixels:
    """For tensors of one shape. A tensor's *pitch* is the step from one of its pixels to the next."""

    def __init__(self, shape: Shape, dtype: torch.dtype, place: torch.device) -> None:
        self.dense = Relayout(shape, False, dtype, place)
        self.new, self.channels, self.count = self.dense.new, shape[1], math.prod(shape) // shape[1]

    def pitch_of(self, tensor: Tensor) -> int:
        """0 if the kernels cannot address it where it lies."""
        if tensor.stride() == self.new.strides:
            return self.channels
        pitch = channel_pitch(tensor)
        return pitch if pitch % vector_width(self.channels) == 0 and pitch * self.count <= MAX_PIXELS else 0

    def read(self, tensor: Tensor | None) -> tuple[Any, int]:
        """The tensor or a dense copy, and its pitch."""
        if tensor is None:
            return None, 0
        pitch = self.pitch_of(tensor)
        return (tensor, pitch) if pitch else (self.dense(tensor), self.channels)


def pixels_of(geometry: Geometry) -> tuple[Pixels, Pixels]:
    """The source's and the target's."""
    source, target = (
        Pixels(shape, geometry.dtype, geometry.device) for shape in (geometry.source_shape, geometry.target_shape)
    )
    return source, target
