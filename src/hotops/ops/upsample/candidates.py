"""The kernel candidates, which differ in backward: all axes at once, or one at a time."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.tiling import Images, Tile, Tiling
from hotops.ops.upsample.plan import Call, Problem
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import channel_pitch, with_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

TILES = {
    # Channels-last, and contiguous.
    "forward": (Tile(64, warps=4, loads=2), Tile(128, warps=4, loads=2)),
    "backward": (Tile(64, warps=4, loads=2), Tile(128, warps=4, loads=2)),
}
MAX_READERS = 32
"""If more output pixels than this read an input pixel, backward is quicker an axis at a time."""


@dataclass(frozen=True)
class Axes:
    taps: tuple[int, ...]


class Upsample(Implementation):
    def __init__(self, problem: Problem, is_separable: bool) -> None:
        self.problem, self.differentiable, self._is_separable = problem, any(problem.needs_grad), is_separable
        self._widths, self._new_output = [each.channels for each in problem.pieces], problem.output.buffer()
        self._strides = [each.strides for each in problem.pieces]

    def __call__(self, *args: Any) -> Tensor:
        return self.apply(*Call(*args).pieces)

    def forward(self, *pieces: Tensor) -> tuple[Tensor, Tensors]:
        """The other pieces are resized too, by a factor of one."""
        y = self._new_output()
        for launch, piece, strides, part in zip(self._resizes, pieces, self._strides, self._parts(y), strict=True):
            launch((with_strides(piece, strides), part))
        return y, ()

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        problem, grads = self.problem, self._parts(grad)
        if needs[problem.resized]:
            grad, pitch = self._pitched(grads[problem.resized])
            for new, gather in self._gathers:
                gather((grad, grad := new()), pitch)
                pitch = grad.shape[1]
            grads[problem.resized] = grad
        return [each if needed else None for each, needed in zip(grads, needs, strict=True)]

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        problem, grads = self.problem, self._parts(grad)
        name = "_upsample_nearest_exact" if problem.mode == "nearest-exact" else f"upsample_{problem.mode}"
        transposed = getattr(torch.ops.aten, f"{name}{len(problem.scales)}d_backward")
        sizes = problem.output.shape[2:], problem.pieces[problem.resized].shape
        aligned = [problem.align_corners] * (problem.taps == 2)
        grads[problem.resized] = transposed(grads[problem.resized].float(), *sizes, *aligned, *problem.scales)
        return [each if needed else None for each, needed in zip(grads, needs, strict=True)]

    def _parts(self, whole: Tensor) -> list[Any]:
        return list(whole.split(self._widths, 1)) if len(self._widths) > 1 else [whole]

    def _pitched(self, grad: Tensor) -> tuple[Tensor, int]:
        """A gradient that the kernels can read, and its pitch. A slice of the output's gradient needs no copy."""
        output, width = self.problem.output, grad.shape[1]
        if output.channels_last:
            pitch = channel_pitch(grad)
            if pitch and pitch % math.gcd(width, output.channels, 8) == 0:
                return grad, pitch
        elif grad.stride() == output.strides:
            return grad, output.channels
        return with_strides(grad, replace(output, shape=tuple(grad.shape)).strides), width

    @cached_property
    def _resizes(self) -> list[Launch]:
        from hotops.ops.upsample.kernels import resize

        problem, launches = self.problem, []
        for i, piece in enumerate(problem.pieces):
            part = replace(problem.output, shape=(*piece.shape[:2], *problem.output.shape[2:]))
            fixed = self._fixed(piece, part, moves=[i == problem.resized] * len(problem.scales))
            launches.append(self._tiling(part, "forward").elementwise(resize, fixed | {"pitch": sum(self._widths)}))
        return launches

    @cached_property
    def _gathers(self) -> list[tuple[Buffer, Launch]]:
        """Between two axes, the gradient is in float32."""
        from hotops.ops.upsample.kernels import gather_resized

        x, sizes = self.problem.pieces[self.problem.resized], self.problem.output.shape[2:]
        rank, steps = len(sizes), []
        for done, doing in pairwise(range(rank + 1) if self._is_separable else (0, rank)):
            source, target = (replace(x, shape=(*x.shape[: 2 + i], *sizes[i:])) for i in (done, doing))
            fixed = self._fixed(target, source, moves=[done <= axis < doing for axis in range(rank)])
            new = target.buffer(x.dtype if doing == rank else torch.float32)
            steps.append((new, self._tiling(target, "backward").elementwise(gather_resized, fixed)))
        return steps

    def _tiling(self, images: Images, direction: str) -> Tiling:
        return Tiling(images, TILES[direction][not images.channels_last], pitch=self.problem.output.channels)

    def _fixed(self, input: Images, output: Images, moves: list[bool]) -> dict[str, Any]:
        from hotops.runtime.jit import constants

        problem = self.problem
        return dict(zip(("before", "after"), problem.offsets, strict=True)) | {
            "inputs": hidden(input.shape[2:]),
            "outputs": hidden(output.shape[2:]),
            "ratios": problem.ratios,
            "A": constants(Axes(tuple(problem.taps * each for each in moves))),
        }


def kernels_for(problem: Problem) -> dict[str, Upsample]:
    """The default comes first."""
    direct = {"triton": Upsample(problem, is_separable=False)}
    if len(problem.scales) == 1 or not problem.needs_grad[problem.resized]:
        return direct
    separable = {"triton-separable": Upsample(problem, is_separable=True)}
    readers = problem.taps ** len(problem.scales) * problem.output.pixels / problem.pieces[problem.resized].pixels
    return direct | separable if readers <= MAX_READERS else separable | direct
