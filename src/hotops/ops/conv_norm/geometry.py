"""What is compiled into each kernel, and the tiles that the candidates choose among."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from hotops.ops.conv_norm.problem import MAX_TRAINING_INPUTS, Problem
from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import Shape, ceil_div, next_power_of_two

GROUP = 64
"""Channels that are doubted together. A kernel that asks takes at most this many at a time."""
SHARE_DEPTH = 32
"""Inputs to a program, in the kernels that work on the weights alone."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    """Of 32 lanes. Where waves have 64 there are half as many, so that a lane's loads stay as wide."""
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


def is_roomy(problem: Problem) -> bool:
    """Whether the GPU is like those that the tiles were timed on. On any other, operands take registers or the room."""
    facts = device.facts(problem.norm.device)
    return facts.multiplies_from_shared and facts.shared >= 227 << 10


def streams(problem: Problem) -> bool:
    """Whether a program can keep all the weights of its channels."""
    return not problem.has_window and problem.extent[2] <= (256 if is_roomy(problem) else 64)


def offers(problem: Problem) -> dict[str, Tiles]:
    """The default comes first. A narrow tile's epilogue overlaps another program's loads. A wide one rereads less."""
    outputs, inputs, *taps = problem.weight_shape
    default = _fitted(WIDE if outputs > 64 and inputs * math.prod(taps) > 64 else NARROW, problem)
    if streams(problem):
        default = default._replace(forward=_stream(problem))
    elif is_roomy(problem) and not problem.norm.training:  # a second program hides the first one's epilogue
        rows = 64 if problem.norm.residual else 128
        default = default._replace(forward=default.forward._replace(rows=rows, warps=4, registers=255))
    elif problem.norm.residual and not problem.norm.training and device.facts(problem.norm.device).lanes == 64:
        default = default._replace(forward=default.forward._replace(rows=64))  # or a SIMD would hold one wave
    others = {"triton-narrow": NARROW, "triton-wide": WIDE, "triton-small": SMALL}
    fitted = {name: _fitted(tiles, problem) for name, tiles in others.items()}
    return {"triton": default} | {name: tiles for name, tiles in fitted.items() if tiles != default}


def covariance_tile(problem: Problem) -> Tile:
    depth = _covering(problem.extent[2], 128 if is_roomy(problem) else 64)
    rows = 128 if depth == 32 and is_roomy(problem) else 32
    return Tile(rows, columns=depth, depth=depth, warps=8 if depth > 64 else 4, stages=4)


def _stream(problem: Problem) -> Tile:
    (_, outputs, inputs), is_shallow = problem.extent, problem.extent[2] <= 64
    would_idle = 0 < outputs % 128 <= 64  # half of the last block
    columns = _covering(outputs, 64 if (is_shallow and would_idle) or not is_roomy(problem) else 128)
    warps = 4 if columns <= 64 and is_roomy(problem) else 8
    return Tile(64, columns, _covering(inputs, 256), warps, 3, 128 if is_shallow else 255, streams=True)


def _fitted(tiles: Tiles, problem: Problem) -> Tiles:
    (_, outputs, inputs), (forward, products, input_grad) = problem.extent, tiles
    if not is_roomy(problem):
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
class Scheme:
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
    """Of the products in float32."""
    activation: str = ""
    is_one_block: bool = False

    share_depth = SHARE_DEPTH
    shares = MAX_TRAINING_INPUTS // SHARE_DEPTH
    # For the parts that come from batch norm's kernels.
    precise = cumulative = False


def launch(
    kernel: Any, problem: Problem, tile: Tile, grid: Shape, features: dict[str, Any] | None = None, **fixed: Any
) -> Launch:
    from hotops.runtime.jit import constants

    sizes, taps, stride, padding, dilation = zip(*problem.axes, strict=True)
    norm, facts = problem.norm, device.facts(problem.norm.device)
    scheme = Scheme(
        tile.rows, tile.columns, tile.depth, facts.stages(tile.stages),
        taps, stride, padding, dilation,
        has_window=problem.has_window, gathers=problem.has_window or problem.is_strided, widens=device.interpreting(),
        precision="tf32x3" if facts.nvidia else "ieee", **features or {},
    )  # fmt: skip
    extent = hidden((*problem.extent, *sizes, *norm.shape[2:]))
    return Launch(
        kernel,
        norm.device,
        grid,
        warps=tile.warps * 32 // facts.lanes,
        registers=tile.registers,
        **fixed,
        sizes=extent,
        S=constants(scheme),
    )


def splits(problem: Problem, tile: Tile, programs: int) -> int:
    """How many shares of the rows fill the device once, with `programs` for each share."""
    facts = device.facts(problem.norm.device)
    resident = 4 * facts.lanes * facts.registers // (32 * tile.warps * tile.registers)  # by registers alone
    wanted = resident * facts.processors // programs
    return max(1 + device.interpreting(), min(wanted, ceil_div(problem.extent[0], tile.rows)))
