"""Which batch norm calls the kernels serve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hotops.ops.core.activations import RELUS
from hotops.ops.core.checks import MAX_PIXELS, matches, require, require_floats, require_kernels, wanted_gradients
from hotops.ops.norm.reference import Call, Pooling
from hotops.ops.pool.windows import Axis
from hotops.runtime import layouts
from hotops.runtime.layouts import Shape
from hotops.runtime.modes import is_plain

MAX_CHANNELS = 2**20
"""The saved statistics and the partial results are counted in 32 bits."""
MAX_PIECES = 128


@dataclass(frozen=True)
class Problem:
    shape: Shape
    strides: Shape
    """The output's, before any pooling. Inputs that lie otherwise are copied."""
    contiguous: bool
    """Whether those are contiguous, and not also channels-last."""
    dtype: torch.dtype
    out_dtype: torch.dtype
    parameter_dtype: torch.dtype
    device: torch.device
    training: bool
    cumulative: bool
    eps: float
    activation: str
    slope: float
    residual: bool
    differentiable: bool
    keeps_operands: bool
    """A frozen norm's backward needs neither the weight, as `stats` has its scale, nor an input in one piece."""
    widths: Shape = ()
    """The channels of each tensor that the input is a concatenation of."""
    pooling: Pooling | None = None

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def values(self) -> int:
        """How many each channel has."""
        return math.prod(self.shape) // self.channels

    @property
    def is_in_planes(self) -> bool:
        return self.contiguous or (self.channels == 1 and not self.pooling)

    @property
    def out_shape(self) -> Shape:
        if not (pooling := self.pooling):
            return self.shape
        axes = zip(self.shape[2:], pooling.taps, pooling.strides, pooling.padding, strict=True)
        return *self.shape[:2], *(Axis.sliding(*axis, ceil_mode=pooling.ceil_mode).windows for axis in axes)

    @property
    def aux(self) -> str:
        """What forward keeps for backward: the "taps" that won, the activation's input as "bits" or "values", or ""."""
        if self.differentiable and self.pooling:
            return "taps" * (self.pooling.reduction == "max")
        if self.differentiable and self.activation and (self.residual or not (self.keeps_operands or self.widths)):
            return "bits" if self.activation in RELUS else "values"
        return ""

    def strides_of(self, shape: Shape) -> Shape:
        return layouts.dense_strides(shape, self.contiguous)

    def with_pieces(self, widths: Shape) -> "Problem":
        shape = self.shape[0], sum(widths), *self.shape[2:]
        return replace(self, shape=shape, strides=self.strides_of(shape), widths=widths)


def problem_of(call: Call, reference: Callable[..., Tensor]) -> Problem:
    """Raises `NoKernel` for a call that is not for the kernels."""
    x, residual = call.x, call.residual
    problem = _without_layout(call, [x])
    require(
        residual is None or matches(residual, x.shape, problem.out_dtype, x.device),
        "the residual differs from the output in shape, dtype or device",
    )
    # Where axes of size 1 or gaps leave room for doubt, PyTorch's layout varies by device and vendor library.
    is_plain_to_see = layouts.is_plainly_contiguous(x) or (x.dim() != 3 and layouts.is_plainly_channels_last(x))
    output = x
    if not is_plain_to_see or (residual is not None and residual.stride() != x.stride()):
        mean, variance = (each if each is None else each.clone() for each in call[1:3])
        with torch.no_grad():
            output = reference(
                *call._replace(running_mean=mean, running_var=variance, momentum=0.0, batches=None, fork=False)
            )
    contiguous = not layouts.is_channels_last(output)
    require(output.is_contiguous() or not contiguous, "PyTorch's output would be neither contiguous nor channels-last")
    return _with_layout(problem, output.stride(), contiguous)


def chain_problem_of(pieces: Sequence[Tensor], pooling: Pooling | None, call: Call) -> Problem:
    """For a norm of the concatenated `pieces`, of which `call.x` is the first."""
    require(len(pieces) <= MAX_PIECES, f"there are more than {MAX_PIECES} inputs")
    problem = replace(_without_layout(call, pieces), pooling=pooling)
    first, shape = call.x, problem.shape
    widths = tuple(piece.shape[1] if piece.dim() == len(shape) else 0 for piece in pieces)
    require(
        all(
            matches(piece, (shape[0], width, *shape[2:]), first.dtype, first.device)
            for piece, width in zip(pieces, widths, strict=True)
        ),
        "the inputs differ in shape, dtype or device",
    )
    channels_last = first.dim() == 2 or (first.dim() > 3 and all(map(layouts.is_plainly_channels_last, pieces)))
    contiguous = all(map(layouts.is_plainly_contiguous, pieces)) and math.prod(shape[2:]) > 1
    require(channels_last or contiguous, "the inputs are not all channels-last, or all contiguous")
    if pooling:
        require(channels_last and first.dim() == 4 and pooling.has_kernel, "the pooling does not fit into the norm")
        require(min(shape[2:]) >= max(pooling.taps), "the image is smaller than the window")
    problem = replace(problem, widths=widths, contiguous=contiguous)
    return _with_layout(problem, problem.strides_of(shape), contiguous)


def _with_layout(problem: Problem, strides: Shape, contiguous: bool) -> Problem:
    require(not contiguous or math.prod(problem.shape[1:]) <= MAX_PIXELS, "an image has 2^31 elements or more")
    return replace(problem, strides=strides, contiguous=contiguous)


def _without_layout(call: Call, pieces: Sequence[Tensor]) -> Problem:
    x, batches = call.x, call.batches
    for piece in pieces:
        require_floats(piece)
        require(2 <= piece.dim() <= 5, f"there is no kernel for {piece.dim()}-dimensional input")
    require_kernels(x.device)
    channels, values = sum(piece.shape[1] for piece in pieces), x.numel() // x.shape[1]
    require(values <= MAX_PIXELS, "the input has 2^31 pixels or more")
    require(channels <= MAX_CHANNELS, "the input has more than 2^20 channels")

    cumulative = call.momentum is None and batches is not None
    numbers = all(isinstance(each, int | float) for each in (call.eps, call.slope, cumulative or call.momentum))
    is_usual = isinstance(call.training, bool) and numbers and (call.eps > 0 or call.frozen)
    require(is_usual, "training, momentum or eps is unusual")
    require(call.activation != "leaky_relu" or call.slope >= 0, "the slope is negative")
    require(not call.training or values > 1, "there is one value per channel")
    require(
        batches is None or (call.training and matches(batches, (), torch.int64, x.device)),
        "the batch counter is not one integer on the input's device",
    )

    parameter_dtype = _parameter_dtype(call, channels)
    is_trainable = any(each is not None and each.requires_grad for each in (call.weight, call.bias))
    return Problem(
        shape=(x.shape[0], channels, *x.shape[2:]),
        strides=(),
        contiguous=False,
        dtype=x.dtype,
        out_dtype=parameter_dtype if call.frozen == "promoted" else x.dtype,
        parameter_dtype=parameter_dtype,
        device=x.device,
        training=call.training,
        cumulative=cumulative,
        eps=float(call.eps),
        activation=call.activation,
        slope=float(call.slope),
        residual=call.residual is not None,
        differentiable=any(wanted_gradients(*pieces, call.residual, call.weight, call.bias)),
        keeps_operands=call.training or is_trainable,
    )


def _parameter_dtype(call: Call, channels: int) -> torch.dtype:
    x = call.x
    statistics = [each for each in (call.running_mean, call.running_var) if each is not None]
    vectors = statistics + [each for each in (call.weight, call.bias) if each is not None]
    require(len(statistics) == 2 or (call.training and not statistics), "running statistics are missing")
    require(
        all(
            is_plain(each) and matches(each, (channels,), each.dtype, x.device) and each.is_contiguous()
            for each in vectors
        ),
        "a parameter or statistic is not a dense vector of the input's channels, on its device",
    )
    dtypes = {each.dtype for each in vectors}
    require(
        dtypes <= {x.dtype} or dtypes == {torch.float32}, "the parameters are not all float32, or all like the input"
    )
    require(not any(each.requires_grad for each in statistics), "running statistics require gradients")
    return next(iter(dtypes), x.dtype)
