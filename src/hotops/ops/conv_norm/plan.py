"""Which calls the kernels serve, and the tiles that the candidates choose among."""

import math
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.activations import RELUS
from hotops.ops.core.checks import MAX_PIXELS, require, require_half_convolution
from hotops.ops.core.convolution import MAX_WEIGHTS, Axis, Preparation, Settings, is_like_hopper, window_of
from hotops.ops.dense import plan as dense
from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm import plan as norms
from hotops.ops.norm.reference import Call
from hotops.runtime import device, layouts
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, channels_last_strides, next_power_of_two
from hotops.runtime.modes import autocast_dtype
from hotops.tuner.arguments import Arguments
from hotops.tuner.operator import NoKernel

MAX_TRAINING_INPUTS = 512
"""The covariances cost the square of this."""
GROUP = 64
"""Channels that count as ill-conditioned together. A kernel that asks takes at most this many at a time."""
SHARE_DEPTH = 32
"""Inputs to a program, in the kernels that work on the weights alone."""


class ConvArgs(NamedTuple):
    """`torch.conv2d`'s, without the groups."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any


FIELDS = len(ConvArgs._fields)
"""The fields of the norm's `Call`, after `x`, follow that many."""


Args = namedtuple(  # type: ignore[misc]
    "Args",
    ("x", "conv_weight", "conv_bias", *ConvArgs._fields[3:], *Call._fields[1:]),
    defaults=Call._field_defaults.values(),  # type: ignore[misc]
)


def read(args: Arguments, z: Any = None) -> tuple[ConvArgs, Call]:
    """`z` stands for the convolution's output."""
    return ConvArgs(*args[:FIELDS]), Call(z, *args[FIELDS:])


def convolved(args: Arguments) -> Call:
    return Call(torch.conv2d(*args[:FIELDS]), *args[FIELDS:])


@dataclass(frozen=True)
class Problem:
    norm: norms.Problem
    """Its input is the convolution's output."""
    input_shape: Shape
    axes: tuple[Axis, ...]
    weight_grad_strides: Shape
    has_bias: bool
    prepare: Preparation

    @property
    def extent(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.norm.values, self.norm.channels, self.input_shape[1]

    @property
    def weight_shape(self) -> Shape:
        return *self.extent[1:], *(axis.taps for axis in self.axes)

    @property
    def has_window(self) -> bool:
        return any(axis.taps > 1 or axis.padding for axis in self.axes)

    @property
    def is_strided(self) -> bool:
        return any(axis.stride > 1 for axis in self.axes)

    @property
    def on_hopper(self) -> bool:
        return is_like_hopper(self.norm.device)


def may_pay(weight_shape: Shape, training: bool) -> bool:
    """Whether to offer such a layer at all. In training, more passes read the input, and fewer the output."""
    outputs, inputs, *taps = weight_shape
    widens = max(taps) == 1 and 2 * inputs <= outputs and inputs <= MAX_TRAINING_INPUTS
    return outputs % 8 == inputs % 8 == 0 and (widens or not training)


def problem_of(args: Arguments) -> Problem:
    (x, weight, bias, stride, padding, dilation), call = read(args)
    dtype = require_half_convolution(x, weight, bias)
    require(weight.shape[0] % 8 == weight.shape[1] % 8 == 0, "the channels are not multiples of 8")

    axes, settings = window_of(x, weight, Settings(stride, padding, dilation, groups=1))
    pixels = math.prod(axis.size + 2 * axis.padding for axis in axes)
    require(max(x.shape[:2]) * pixels <= MAX_PIXELS and weight.numel() <= MAX_WEIGHTS, "the operands are too large")

    shape = x.shape[0], weight.shape[0], *(axis.out for axis in axes)
    z = x.new_empty_strided(shape, channels_last_strides(shape), dtype=dtype)
    z.requires_grad_(any(each is not None and each.requires_grad for each in (x, weight, bias)))
    prepare = Preparation(autocast_dtype(x), is_batched=True, ends=())
    is_channels_last = all(each is None or layouts.is_plainly_channels_last(each) for each in (x, z, call.residual))
    require(
        is_channels_last
        and layouts.convolves_channels_last(x.detach().to(dtype), weight.detach().to(dtype), *settings),
        "they are fused for channels-last images only",
    )
    require(not call.frozen, "a frozen norm is not fused with its convolution")
    strides = layouts.gradient_strides(weight)
    norm = norms.problem_of(call._replace(x=z), BATCH_NORM.reference)
    problem = Problem(norm, tuple(x.shape), axes, strides, bias is not None, prepare)
    if norm.training:
        # PyTorch then saves neither operand, and lets its user overwrite them.
        require(z.requires_grad or not norm.differentiable, "the convolution needs no gradient")
        _require_trainable(problem)
    else:
        require(not norm.differentiable, "with running statistics, they are fused only where no gradient is needed")
    return problem


def _require_trainable(problem: Problem) -> None:
    require(not (problem.has_window or problem.has_bias), "in training, only a plain 1 x 1 convolution is fused")
    require(problem.extent[2] <= MAX_TRAINING_INPUTS, f"there are more than {MAX_TRAINING_INPUTS} input channels")
    require(problem.norm.activation in ("", *RELUS), "the activation's backward needs the convolution's output")
    require(not problem.norm.cumulative, "a cumulative average is not fused with its convolution")


def as_dense(problem: Problem) -> dense.Problem | None:
    """The problem for dense convolution's kernel, which has tiles for windows and for few pixels. Inference only."""
    norm, (_, _, *settings) = problem.norm, zip(*problem.axes, strict=True)
    if not norm.training:
        with suppress(NoKernel):
            shapes = problem.input_shape, problem.weight_shape
            geometry = dense.geometry_of(*shapes, (*settings, None), norm.dtype, norm.device)
            return dense.Problem(geometry, dense.Epilogue(True, norm.residual, norm.activation), False, False, ())
    return None


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    """Counted as of 32 lanes. Where waves have 64 there are half as many, so that a lane's loads stay as wide."""
    stages: int
    registers: int = 255
    """A thread's limit on NVIDIA. With none, the assembler spills a few to reach a round number."""
    streams: bool = False
    """Forward only: whether programs keep their weights and take tiles in turn."""


class Tiles(NamedTuple):
    forward: Tile
    products: Tile
    """Of G'X: `columns` of G by `depth` of X, `rows` at a time."""
    input_grad: Tile


RECHECK = Tile(rows=64, columns=GROUP, depth=32, warps=8, stages=2)
WEIGHTS = Tile(rows=1, columns=32, depth=SHARE_DEPTH, warps=4, stages=3)
CHANNELS = Tile(rows=1, columns=16, depth=64, warps=4, stages=1)

NARROW = Tiles(Tile(128, 64, 64, 8, 3, 128), Tile(32, 128, 64, 4, 4), Tile(128, 64, 64, 8, 3, 128))
WIDE = Tiles(Tile(128, 128, 64, 8, 3), Tile(32, 128, 128, 8, 4), Tile(128, 128, 64, 8, 3))
SMALL = Tiles(Tile(64, 64, 64, 4, 3), Tile(32, 64, 64, 4, 4), Tile(64, 64, 64, 4, 3))
SHALLOW_INPUT_GRAD = Tile(128, 128, 32, 4, 4)
"""On Hopper, it leaves shared memory for a second program."""
DEEP_PRODUCTS = Tile(32, 64, 256, 8, 4)
"""Behind a residual, a tile of G is made from three tensors. This makes each only once."""


def streams(problem: Problem) -> bool:
    """Whether a program can keep all the weights of its channels."""
    return not problem.has_window and problem.extent[2] <= (256 if problem.on_hopper else 64)


def offers(problem: Problem) -> dict[str, Tiles]:
    """The default comes first. A narrow tile's epilogue overlaps another program's loads. A wide one rereads less."""
    outputs, inputs, *taps = problem.weight_shape
    default = WIDE if outputs > 64 and inputs * math.prod(taps) > 64 else NARROW
    if problem.on_hopper and problem.norm.training and inputs > 32:
        products = DEEP_PRODUCTS if problem.norm.residual and inputs > 128 else default.products
        default = default._replace(products=products, input_grad=SHALLOW_INPUT_GRAD)
    default = _fitted(default, problem)
    if streams(problem):
        default = default._replace(forward=_stream(problem))
    elif problem.on_hopper and not problem.norm.training:  # a second program hides the first one's epilogue
        rows = 64 if problem.norm.residual else 128
        default = default._replace(forward=default.forward._replace(rows=rows, warps=4, registers=255))
    elif problem.norm.residual and not problem.norm.training and device.facts(problem.norm.device).lanes == 64:
        default = default._replace(forward=default.forward._replace(rows=64))  # or a SIMD would hold one wave
    others = {"triton-narrow": NARROW, "triton-wide": WIDE, "triton-small": SMALL}
    fitted = {name: _fitted(tiles, problem) for name, tiles in others.items()}
    return {"triton": default} | {name: tiles for name, tiles in fitted.items() if tiles != default}


def covariance_tile(problem: Problem) -> Tile:
    depth = _covering(problem.extent[2], 128 if problem.on_hopper else 64)
    rows = 4096 // depth if problem.on_hopper else 32
    return Tile(rows, columns=depth, depth=depth, warps=8 if depth > 64 else 4, stages=4)


def _stream(problem: Problem) -> Tile:
    (_, outputs, inputs), is_shallow = problem.extent, problem.extent[2] <= 64
    would_idle = 0 < outputs % 128 <= 64  # half of the last block
    columns = _covering(outputs, 64 if (is_shallow and would_idle) or not problem.on_hopper else 128)
    warps = 4 if columns <= 64 and problem.on_hopper else 8
    has_room = not is_shallow and (inputs <= 128 or not problem.norm.residual)  # in shared memory
    stages = 4 if has_room and not problem.norm.training else 3
    return Tile(64, columns, _covering(inputs, 256), warps, stages, 128 if is_shallow else 255, streams=True)


def _fitted(tiles: Tiles, problem: Problem) -> Tiles:
    (_, outputs, inputs), (forward, products, input_grad) = problem.extent, tiles
    if not problem.on_hopper:
        forward, products = forward._replace(depth=32), products._replace(columns=64)
        input_grad = input_grad._replace(rows=64, depth=32)
    forward = forward._replace(columns=_covering(outputs, forward.columns), depth=_covering(inputs, forward.depth))
    if inputs <= forward.depth and not problem.has_window:  # with one step, further stages only take room
        forward = forward._replace(stages=1)
    return Tiles(
        forward,
        products._replace(columns=_covering(outputs, products.columns), depth=_covering(inputs, products.depth)),
        input_grad._replace(columns=_covering(inputs, input_grad.columns)),
    )


def _covering(size: int, most: int) -> int:
    return max(32, min(most, next_power_of_two(size)))


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    depth: int
    stages: int
    taps: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    has_window: bool
    gathers: bool
    """Whether a row of X is not the pixel of that number."""
    widens: bool
    """Whether factors become float32, as the interpreter's bfloat16 is wrong."""
    precision: str
    """For the matrix products whose factors are float32."""
    activation: str = ""
    is_one_block: bool = False

    share_depth = SHARE_DEPTH
    shares = MAX_TRAINING_INPUTS // SHARE_DEPTH
    # For the parts that come from batch norm's kernels.
    precise = cumulative = False


def launch(
    kernel: Any, problem: Problem, tile: Tile, grid: Shape, features: dict[str, Any] | None = None, **fixed: Any
) -> Launch:
    if "x" not in kernel.arg_names:  # it reads no pixel, so that layers of any stride share it
        problem = replace(problem, axes=tuple(Axis(axis.size) for axis in problem.axes))
    sizes, taps, stride, padding, dilation = zip(*problem.axes, strict=True)
    norm, facts = problem.norm, device.facts(problem.norm.device)
    config = Config(
        tile.rows, tile.columns, tile.depth, facts.stages(tile.stages),
        taps, stride, padding, dilation,
        has_window=problem.has_window, gathers=problem.has_window or problem.is_strided, widens=device.interpreting(),
        precision="tf32x3" if facts.nvidia else "ieee", **features or {},
    )  # fmt: skip
    extent = hidden((*problem.extent, *sizes, *norm.shape[2:]))
    warps = tile.warps * 32 // facts.lanes
    return Launch(kernel, norm.device, grid, warps=warps, registers=tile.registers, **fixed, sizes=extent, S=config)


def splits_for(problem: Problem, tile: Tile, programs: int) -> int:
    """How many shares of the rows fill the device once, with `programs` for each share."""
    facts = device.facts(problem.norm.device)
    occupancy = 4 * facts.lanes * facts.registers // (32 * tile.warps * tile.registers)  # by registers alone
    wanted = occupancy * facts.processors // programs
    return max(1 + device.interpreting(), min(wanted, ceil_div(problem.extent[0], tile.rows)))
