"""A call's arguments, what they mean in PyTorch's operators, and which calls the kernels serve."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.activations import ACTIVATIONS, RELUS
from hotops.ops.core.checks import FLOATS, require, require_floats, require_kernels, tried, wanted_gradients
from hotops.ops.core.tiling import Images, lies_channels_last
from hotops.runtime.layouts import channels_last_strides, contiguous_view, exactly_strided

MAX_GROUP = 2048
"""Channels. One program combines a whole group."""

OPERANDS = "x", "residual", "weight", "bias", "input_bias", "input_shift", "scale", "shift"
"""The arguments that may take a gradient."""
STATISTICS = "running_mean", "running_var"


class Call(NamedTuple):
    """`activation(norm(x + input_bias + input_shift) * scale + shift + residual)`, in the layout of `x`."""

    x: Tensor
    groups: int | None
    """None for instance norm."""
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    activation: str = ""
    slope: float = 0.01
    """Leaky ReLU's."""
    residual: Tensor | None = None
    input_bias: Tensor | None = None
    """That of the convolution which made `x`."""
    input_shift: Tensor | None = None
    """This and the next two have a value for each channel of each sample, as a time embedding does."""
    scale: Tensor | None = None
    shift: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    momentum: float = 0.1
    dtype: torch.dtype | None = None
    """If given, the norm works in float32, as under autocast, and the result is rounded to this."""

    @property
    def name(self) -> str:
        """For a report."""
        steps = {
            "bias": self.input_bias is not None or self.input_shift is not None,
            "instance_norm" if self.groups is None else "group_norm": True,
            "scale": self.scale is not None,
            "add": self.shift is not None or self.residual is not None,
            self.activation: bool(self.activation),
        }
        return "+".join(step for step, is_there in steps.items() if is_there)

    def before_activation(self) -> Tensor:
        x, weight, bias = self.x, self.weight, self.bias
        if self.input_bias is not None:
            x = x + self.input_bias.to(x.dtype).view(-1, *[1] * (x.dim() - 2))
        if self.input_shift is not None:
            x = x + self.input_shift
        x = x.contiguous()  # PyTorch's channels-last kernel for CPUs is inexact, and can crash
        if self.dtype:
            x, (weight, bias) = x.float(), (each if each is None else each.float() for each in (weight, bias))
        if self.groups is None:
            z = F.instance_norm(x, self.running_mean, self.running_var, weight, bias, True, self.momentum, self.eps)
            if x.shape[0] == 1:  # on CPUs its backward misreads a channels-last gradient
                z = contiguous_view(z)
        else:
            z = F.group_norm(x, self.groups, weight, bias, self.eps)
        if self.scale is not None:
            z = z * self.scale
        for term in (self.shift, self.residual):
            z = z if term is None else z + term
        return z

    def result(self) -> Tensor:
        z = self.before_activation()
        y = ACTIVATIONS[self.activation](z, self.slope) if self.activation else z
        y = y.to(self.dtype) if self.dtype else y
        return exactly_strided(y, channels_last_strides(y.shape)) if lies_channels_last(self.x) else y.contiguous()


FIELDS = len(Call._fields)
"""`KnownMoments` may follow that many arguments. They are no part of the problem."""


class KnownMoments:
    """Where the kernel that makes `x` may leave its moments, which spares the norm a pass. Either side may ignore it.

    `values` is [samples, 3, channels] in float32: the count, the mean and the squared deviations.
    """

    __slots__ = ("values",)

    def __init__(self, values: Tensor | None = None) -> None:
        self.values = values


@dataclass(frozen=True)
class Problem:
    images: Images
    group: int
    """The channels in a group."""
    eps: float
    activation: str
    slope: float
    dtypes: tuple[torch.dtype | None, ...]
    """Of the `OPERANDS`. None for one that is absent."""
    needs_grad: tuple[bool, ...]
    """Which of those get a gradient."""
    out_dtype: torch.dtype
    tracks: bool

    def has(self, operand: str) -> bool:
        return self.dtypes[OPERANDS.index(operand)] is not None

    @property
    def keeps(self) -> str:
        """What backward reads, besides `x`, to get through the activation: the "residual", the "output" or ""."""
        if not (self.activation and self.has("residual")):
            return ""
        return "output" if self.activation in RELUS else "residual"


def problem_of(call: Call) -> Problem:
    x, groups = call.x, call.groups
    require_floats(x)
    require_kernels(x.device)
    require(x.dim() >= 2, "the input has no channels")
    images = Images.like(x)
    is_even = groups is None or (type(groups) is int and groups > 0 and images.channels % groups == 0)
    require(is_even, "the groups do not divide the channels")
    group = 1 if groups is None else images.channels // groups
    require(group * images.pixels > 1, "a group has one value")
    require(group <= MAX_GROUP, f"a group has more than {MAX_GROUP} channels")
    numbers = all(type(each) in (int, float) for each in (call.eps, call.slope, call.momentum))
    require(numbers and 0 <= call.eps < 2**30 and call.slope >= 0, "eps, the momentum or the slope is unusual")
    require(call.dtype is None or call.dtype in FLOATS, f"there is no kernel for {call.dtype}")

    vector, per_sample = x.shape[1:2], (*x.shape[:2], *[1] * (x.dim() - 2))
    shapes = {"residual": x.shape} | dict.fromkeys(("input_shift", "scale", "shift"), per_sample)
    given = {name: each for name in OPERANDS[1:] + STATISTICS if (each := getattr(call, name)) is not None}
    for name, each in given.items():
        require_floats(each)
        require((each.shape, each.device) == (shapes.get(name, vector), x.device), f"{name} does not fit the input")
    statistics = [given[name] for name in STATISTICS if name in given]
    if statistics:
        is_plain = len(statistics) == 2 and not any(each.requires_grad for each in statistics)
        require(is_plain and not given.keys() & {"input_bias", "input_shift"}, "the running statistics are unusual")

    operands = [getattr(call, name) for name in OPERANDS]
    return Problem(
        images=images,
        group=group,
        eps=float(call.eps),
        activation=call.activation,
        slope=float(call.slope),
        dtypes=tuple(each if each is None else each.dtype for each in operands),
        needs_grad=wanted_gradients(*operands),
        out_dtype=_pytorchs_dtype(call, given),
        tracks=bool(statistics),
    )


def _pytorchs_dtype(call: Call, given: dict[str, Tensor]) -> torch.dtype:
    """What autocast does, and which dtypes may be mixed, depends on the device. So two pixels are tried."""
    small: dict[str, Any] = {name: each.new_empty(1) for name, each in given.items()}
    trial = call._replace(x=call.x.new_empty(1, 1, 2), groups=call.groups and 1, activation="", **small)
    return tried(trial.result).dtype
