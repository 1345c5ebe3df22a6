"""A convolution's three passes, as operators. Each is tuned alone, and cuDNN's or MIOpen's call is a candidate.

Times are in microseconds, and come from an H200 with cuDNN.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.conv import tiles
from hotops.ops.conv.bands import BandedTile
from hotops.ops.conv.candidates import Convolution, WeightGradient
from hotops.ops.conv.config import Tile
from hotops.ops.conv.plan import Geometry, Pass, Problem, problem_of
from hotops.ops.core.checks import matches, require
from hotops.ops.core.contract import Op, window_text
from hotops.ops.core.convolution import Settings
from hotops.ops.core.convolution.per_pass import VENDOR_WINS
from hotops.ops.core.convolution.reference import (
    on_tf32,
    reference_forward,
    reference_input_gradient,
    reference_weight_gradient,
)
from hotops.runtime import device
from hotops.runtime.layouts import Shape, fingerprints, next_power_of_two
from hotops.runtime.modes import convolution_switches
from hotops.tuner.arguments import Arguments, Candidate, tensors
from hotops.tuner.checking import Checker
from hotops.tuner.host_cost import BYTES_A_MICROSECOND, Work
from hotops.tuner.limits import Deadline
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near

_SETTINGS = [(name, Any) for name in Settings._fields]
_GRADIENT = [("grad", Tensor), ("x", Tensor), ("weight", Tensor)]


class _Pass(Op[Problem]):
    is_pass = True

    def __init__(self, which: Pass, function: Candidate, operands: list[tuple[str, Any]]) -> None:
        self.name, self._which, self.reference = f"conv_{which}", which, function
        self.Args = NamedTuple("Args", operands + _SETTINGS)  # type: ignore[misc]
        super().__init__()

    @abstractmethod
    def _kernel(self, problem: Problem, tile: Tile | BandedTile) -> Candidate: ...

    def key(self, *args: Any) -> tuple[Any, ...]:
        return tuple(fingerprints(arg) if isinstance(arg, Tensor) else arg for arg in args), convolution_switches()

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        offered = tiles.offered(problem.geometry, self._which)
        return {name: self._kernel(problem, tile) for name, tile in offered.items()} | {PYTORCH: self.reference}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return None if device.interpreting() or self.saving(problem) > 0 else VENDOR_WINS

    def saving(self, problem: Problem) -> float:
        return saving(problem.geometry, self._which)

    def host_work(self, problem: Problem, candidate: str) -> Work:
        """Another layout copies both operands and the result."""
        return Work(launches=3 * (problem.geometry.contiguous != problem.geometry.runs_contiguous), calls=0)

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        geometry = problem.geometry
        sizes, *columns = zip(*geometry.axes, strict=True)
        kind = [window_text("kspd", columns), f"{geometry.group_in} to {geometry.group_out} a group"]
        kind += ["tf32" if geometry.tf32 else dtype_name(geometry.dtype), "contiguous" * geometry.contiguous]
        size = f"{geometry.groups} groups, ~{near(geometry.batch * math.prod(sizes))} pixels, width ~{near(sizes[-1])}"
        return [*kind, "bias" * problem.has_bias, size]

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        return checker(problem, self.reference, baseline, self.Args._fields.index("weight"))


class _Forward(_Pass):
    version = 1

    def problem(self, *args: Any) -> Problem:
        x, weight, bias, *settings = args
        problem = problem_of(x, weight, bias is not None, Settings(*settings))
        if problem.has_bias:
            require(matches(bias, problem.weight_shape[:1], x.dtype, x.device), "the bias does not fit")
        return problem

    def _kernel(self, problem: Problem, tile: Tile | BandedTile) -> Candidate:
        return Convolution(problem, tile, transposed=False)


class _InputGradient(_Pass):
    version = 1

    def problem(self, *args: Any) -> Problem:
        grad, x, weight, *settings = args
        problem = problem_of(x, weight, False, Settings(*settings))
        require(matches(grad, problem.geometry.output_shape, x.dtype, x.device), "the gradient does not fit")
        return problem

    def _kernel(self, problem: Problem, tile: Tile | BandedTile) -> Candidate:
        return Convolution(problem, tile, transposed=True).input_gradient


class _WeightGradient(_Pass):
    version = 1

    def problem(self, *args: Any) -> Problem:
        grad, x, weight, has_bias, *settings = args
        problem = problem_of(x, weight, bool(has_bias), Settings(*settings))
        require(matches(grad, problem.geometry.output_shape, x.dtype, x.device), "the gradient does not fit")
        return problem

    def _kernel(self, problem: Problem, tile: Tile | BandedTile) -> Candidate:
        return WeightGradient(problem, tile).gradients


def saving(geometry: Geometry, which: Pass) -> float:
    """A low estimate of the device time that the default kernel saves."""
    is_scattered = which == "input_grad" and geometry.is_strided
    if geometry.is_depthwise:
        rate = 0.6 if is_scattered or not _has_vendor_kernel(geometry) else 0.07 if geometry.taps <= 9 else 0.09
        return rate * geometry.products / 1e6

    elements = math.prod(geometry.input_shape) + math.prod(geometry.output_shape)
    floor, width = elements * geometry.dtype.itemsize / BYTES_A_MICROSECOND, geometry.group_in
    tile = tiles.strip_tiles(geometry, which)["triton"]
    if geometry.is_exact:
        return 3 * floor if width <= 8 else 0
    if geometry.tf32 and which == "weight_grad":
        return 6 * floor * tile.slides
    if not _has_vendor_kernel(geometry):  # it then launches each group apart
        return 5 * floor + 5 * geometry.groups if max(width, geometry.group_out) <= 256 else 0
    if not tile.columns or width > 64:
        return 0
    return floor * (3 if is_scattered and tile.slides else 1.5 if width <= 16 else 0.5 * (width == 32 and tile.slides))


def _has_vendor_kernel(geometry: Geometry) -> bool:
    """Whether cuDNN has one made for this. Other makes are unmeasured, and race a default kernel on first use."""
    if not device.facts(geometry.device).nvidia or geometry.group_in != geometry.group_out:
        return False
    if not geometry.is_depthwise:
        return geometry.group_in == max(4, next_power_of_two(geometry.group_in))
    filters = {(axis.taps, axis.dilation) for axis in geometry.axes}
    return not geometry.contiguous and len(geometry.axes) == 2 and filters in ({(1, 1)}, {(3, 1)}, {(5, 1)}, {(7, 1)})


@dataclass(frozen=True)
class _ByGroups(Checker):
    """Checks against float64 a few groups at a time."""

    groups: int = 1
    weight_shape: Shape = ()

    def _parts(self, args: Arguments, deadline: Deadline) -> Iterator[Callable[[Tensor], Tensor]]:
        width = max(1, self.chunk * self.groups // sum(tensor.numel() for tensor in tensors(args).values()))
        for start in range(0, self.groups, width):
            deadline.require()
            yield partial(self._cut, start, min(width, self.groups - start))

    def _cut(self, start: int, count: int, tensor: Tensor) -> Tensor:
        axis = int(tensor.dim() == len(self.weight_shape) and tensor.shape != self.weight_shape)
        channels = tensor.shape[axis] // self.groups
        return tensor.detach().narrow(axis, start * channels, count * channels)


def checker(problem: Problem, reference: Candidate, baseline: Candidate, weight_at: int) -> Checker:
    """`reference` takes the weight at that position, and the number of groups last."""
    geometry = problem.geometry

    def exact(*args: Any) -> Any:
        return reference(*args[:-1], len(args[weight_at]) // geometry.group_out)

    if geometry.tf32:  # the vendor may or may not round to TF32, and its error sets the kernels' tolerance
        baseline = partial(on_tf32, baseline)
    if geometry.output_shape == problem.weight_shape:  # the two could not be told apart
        return Checker(exact, baseline, axis=None)
    return _ByGroups(exact, baseline, groups=geometry.groups, weight_shape=problem.weight_shape)


FORWARD = _Forward("forward", reference_forward, [("x", Tensor), ("weight", Tensor), ("bias", Tensor | None)])
INPUT_GRAD = _InputGradient("input_grad", reference_input_gradient, _GRADIENT)
WEIGHT_GRAD = _WeightGradient("weight_grad", reference_weight_gradient, [*_GRADIENT, ("has_bias", bool)])
