"""A call's arguments, what they mean in PyTorch's operators, and which calls the kernels serve."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.activations import ACTIVATIONS
from hotops.ops.core.checks import MAX_PIXELS, each_axis, matches, require, require_floats, require_kernels
from hotops.ops.core.convolution import MAX_WEIGHTS, Axis, may_use_tf32
from hotops.runtime import layouts
from hotops.runtime.layouts import Shape

MAX_STRIDE = 8
"""A transposed strip is at least that long."""
MAX_ROW_TAPS = 7
"""The most rows in a volume's filter, as those taps are always unrolled."""

_FUNCTIONS = {
    3: (torch.conv1d, torch.conv_transpose1d),
    4: (torch.conv2d, torch.conv_transpose2d),
    5: (torch.conv3d, torch.conv_transpose3d),
}
"""By the weight's rank."""


class Call(NamedTuple):
    """`activation(z + residual)`, or with a `gain`, `activation(z) * gain + residual`, where z is the convolution."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    output_padding: Any = None
    """None unless it is transposed."""
    activation: str = ""
    slope: float = 0.01
    """Leaky ReLU's."""
    gain: float | None = None
    keeps: bool = False
    """Return the activation's input too."""
    fork: bool = False
    """Return `x` too, so that its other users' gradient is added inside the kernel."""

    @property
    def epilogue(self) -> "Epilogue":
        return Epilogue(self.bias is not None, self.residual is not None, *self[8:12])

    def convolved(self) -> Tensor:
        (usual, transposed), operands = _FUNCTIONS[self.weight.dim()], self[:3]
        if self.output_padding is None:
            return usual(*operands, self.stride, self.padding, self.dilation, 1)
        return transposed(*operands, self.stride, self.padding, self.output_padding, 1, self.dilation)

    def before_activation(self) -> Tensor:
        z = self.convolved()
        return z + self.residual if self.residual is not None and self.gain is None else z

    def result(self) -> Any:
        y = self.before_activation()
        if self.keeps:
            return ACTIVATIONS[self.activation](y.clone() if self.activation == "relu" else y, self.slope), y
        if self.activation:
            y = ACTIVATIONS[self.activation](y, self.slope)
        if self.gain is not None and self.residual is not None:
            y = (y if self.gain == 1 else y * self.gain) + self.residual
        return (y, self.x) if self.fork else y


class Epilogue(NamedTuple):
    """What follows the sum of products: see `Call`."""

    has_bias: bool = False
    has_residual: bool = False
    activation: str = ""
    slope: float = 0.01
    gain: float | None = None
    keeps: bool = False

    @property
    def steps(self) -> list[str]:
        """PyTorch's operators."""
        add, scale = "add" * self.has_residual, "mul" * (self.gain not in (None, 1))
        rest = (add, self.activation) if self.gain is None else (self.activation, scale, add)
        return list(filter(None, ("bias" * self.has_bias, *rest)))


class Span(NamedTuple):
    """One axis of a convolution."""

    sources: int = 1
    targets: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @classmethod
    def of(cls, size: int, taps: int, stride: int, padding: int, dilation: int, extra: int | None) -> "Span":
        """`extra` is a transposed one's output padding."""
        if extra is None:
            return cls(size, Axis(size, taps, stride, padding, dilation).out, taps, stride, padding, dilation)
        targets = (size - 1) * stride - 2 * padding + dilation * (taps - 1) + extra + 1
        return cls(size, targets, taps, stride, padding, dilation)

    @property
    def remainder(self) -> int:
        """The sources past the last window, which are the output padding of the transposed convolution."""
        return (self.sources + 2 * self.padding - self.dilation * (self.taps - 1) - 1) % self.stride


@dataclass(frozen=True)
class Geometry:
    """A convolution from a *source* to a *target*. Its input's gradient is the `reversed` one, with the same weight."""

    batch: int
    inputs: int
    outputs: int
    spans: tuple[Span, ...]
    transposed: bool
    dtype: torch.dtype
    device: torch.device

    @property
    def reversed(self) -> "Geometry":
        spans = tuple(span._replace(sources=span.targets, targets=span.sources) for span in self.spans)
        return replace(self, inputs=self.outputs, outputs=self.inputs, spans=spans, transposed=not self.transposed)

    @property
    def untransposed(self) -> "Geometry":
        return self.reversed if self.transposed else self

    @property
    def settings(self) -> tuple[Any, ...]:
        """A `Call`'s, from the stride to the output padding."""
        _, _, _, *settings = zip(*self.spans, strict=True)
        return *settings, tuple(span.remainder for span in self.reversed.spans) if self.transposed else None

    @property
    def source_shape(self) -> Shape:
        return self.batch, self.inputs, *(span.sources for span in self.spans)

    @property
    def target_shape(self) -> Shape:
        return self.batch, self.outputs, *(span.targets for span in self.spans)

    @property
    def weight_shape(self) -> Shape:
        channels = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return *channels, *(span.taps for span in self.spans)

    @property
    def taps(self) -> int:
        return math.prod(span.taps for span in self.spans)

    @property
    def is_strided(self) -> bool:
        return any(span.stride > 1 for span in self.spans)


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    epilogue: Epilogue
    contiguous: bool
    """Whether PyTorch's output is contiguous. The kernels always write channels-last."""
    tf32: bool
    weight_grad_strides: Shape

    def of_input_gradient(self, adds: bool) -> "Problem":
        return replace(self, geometry=self.geometry.reversed, epilogue=Epilogue(has_residual=adds))

    @property
    def suits_sliding_window(self) -> bool:
        geometry = self.geometry
        is_plain = all(span[2:] == (3, 1, 1, 1) for span in geometry.spans) and len(geometry.spans) == 2
        is_narrow = {geometry.inputs, geometry.outputs} <= {16, 32} and geometry.dtype.itemsize == 2
        is_bare = self.epilogue.steps in ([], ["bias"] * (not geometry.transposed))
        return is_plain and is_narrow and is_bare and not self.contiguous


def problem_of(call: Call) -> Problem:
    """`x` is batched, and autocast's casts have been made."""
    x, weight, bias, residual = call[:4]
    require_floats(x)
    require_floats(weight)
    require_kernels(x.device)
    require((weight.dtype, weight.device) == (x.dtype, x.device), "the dtypes or the devices differ")
    geometry = geometry_of(tuple(x.shape), tuple(weight.shape), call[4:8], x.dtype, x.device)
    require(bias is None or matches(bias, (geometry.outputs,), x.dtype, x.device), "the bias does not fit")
    require(residual is None or matches(residual, geometry.target_shape, x.dtype, x.device), "the sum's terms differ")
    require(call.slope >= 0 and (call.gain is None or residual is not None), "the slope or the gain is unusual")
    require(
        not call.keeps or (bool(call.activation) and call.gain is None), "there is no activation to keep the input of"
    )

    stride, padding, dilation, _ = geometry.settings
    contiguous = not layouts.convolves_channels_last(x, weight, stride, padding, dilation, 1, geometry.transposed)
    return Problem(
        geometry, call.epilogue, contiguous, may_use_tf32(x.dtype, x.device), layouts.gradient_strides(weight)
    )


def geometry_of(shape: Shape, weight_shape: Shape, settings: Any, dtype: torch.dtype, place: torch.device) -> Geometry:
    require(len(shape) == len(weight_shape) and len(shape) in _FUNCTIONS, "the input and the weight differ in rank")
    (batch, channels, *sizes), transposed = shape, settings[3] is not None
    inputs, outputs = weight_shape[:2] if transposed else weight_shape[1::-1]
    require(channels == inputs, "the weight does not fit the input")

    stride, padding, dilation = (each_axis(settings[i], len(sizes), least) for i, least in enumerate((1, 0, 1)))
    extras = each_axis(settings[3], len(sizes), 0) if transposed else [None] * len(sizes)
    spans = tuple(map(Span.of, sizes, weight_shape[2:], stride, padding, dilation, extras))
    require(all(span.targets > 0 for span in spans), "the filter does not fit")
    require(all((extra or 0) < step for extra, step in zip(extras, stride, strict=True)), "the output is overpadded")
    require(max(stride) <= MAX_STRIDE, f"there is no kernel for a stride above {MAX_STRIDE}")
    require(all(1 in (span.stride, span.dilation) for span in spans), "an axis is both strided and dilated")
    require(len(spans) < 3 or spans[1].taps <= MAX_ROW_TAPS, f"a volume's filter has more than {MAX_ROW_TAPS} rows")

    geometry = Geometry(batch, inputs, outputs, spans, transposed, dtype, place)
    largest = max(math.prod(geometry.source_shape), math.prod(geometry.target_shape))
    # A dilated strip reaches past the image, and its lanes are counted too.
    places = math.prod(max(span[:2]) + span.padding + span.dilation * max(span.taps, MAX_STRIDE) for span in spans)
    require(max(largest, batch * places) <= MAX_PIXELS, "the images have 2^31 elements or more")
    require(math.prod(weight_shape) <= MAX_WEIGHTS, "the weight has more than 2^26 elements")
    return geometry
