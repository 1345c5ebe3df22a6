"""The kernel candidate: one pass in each direction."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotops.ops.bias.plan import Problem
from hotops.ops.core.activations import RELUS, through
from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.checks import MAX_PIXELS
from hotops.ops.core.tiling import Tile, Tiling, column_sums
from hotops.ops.pointwise.passes import relaid
from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import channel_pitch, with_strides
from hotops.runtime.memory import Buffer

TILES = {
    # Channels-last, and contiguous.
    "forward": (Tile(64, warps=4, loads=2), Tile(1024, warps=4, loads=2)),
    "backward": (Tile(64, warps=4, loads=2, stages=3, programs=4), Tile(256, warps=4, loads=2, stages=3, programs=4)),
}


class Bias(Implementation):
    def __init__(self, problem: Problem) -> None:
        self.problem, self.differentiable = problem, any(problem.learns)
        images, self._is_smooth = problem.images, problem.activation not in ("", *RELUS)
        self._new_images, self._strides = images.buffer(), images.strides
        self._new_vectors = [
            Buffer.flat(images.channels, dtype, images.device) if dtype and learns else None
            for dtype, learns in zip(problem.dtypes[2:], problem.learns[2:], strict=True)
        ]
        self._gives_z = problem.fork or (self._is_smooth and self.differentiable)
        self._differentiations: dict[tuple[bool, ...], Launch] = {}

    def __call__(self, x: Tensor, other: Tensor | None, bias: Tensor | None, other_bias: Tensor | None, *_: Any) -> Any:
        z, y = self.apply(x, other, bias, other_bias)
        return (z, y) if self.problem.fork else y

    def forward(self, x: Tensor, other: Tensor | None, *biases: Tensor | None) -> tuple[Any, ...]:
        activation, y = self.problem.activation, self._new_images()
        z = self._new_images() if self._gives_z and activation else None
        other = other if other is None else with_strides(other, self._strides)
        self._add((x, other, *(each if each is None else each.contiguous() for each in biases), z, y))
        kept = z if self._is_smooth else y if activation else None
        return (y.detach() if self._gives_z and not activation else z, y), (kept,)

    def backward(self, saved: Tensors, needs: Needs, *grads: Any) -> Tensors:
        (kept,), (z_grad, y_grad) = saved, grads
        kept = None if kept is None or y_grad is None else with_strides(kept, self._strides)
        if kept is None and z_grad is None:
            z_grad, y_grad = y_grad, None
        (z_grad, z_pitch), (y_grad, y_pitch) = map(self._pitched, (z_grad, y_grad))
        # A slice is made dense on the way, or each convolution would copy it.
        is_new = y_grad is not None or self.problem.divisor != 1 or z_pitch != self._reduction.width
        grad = self._new_images() if is_new else z_grad
        partials = self._new_partials() if any(self._new_vectors) else None
        vectors = [new() if new else None for new in self._new_vectors]
        if is_new or partials is not None:
            differentiate = self._differentiate(z_grad is None, y_grad is None, not is_new)
            differentiate((z_grad, y_grad, kept, grad if is_new else None, partials), z_pitch, y_pitch)
        if partials is not None:
            self._combine((partials, *vectors, None))
        return grad if needs[0] else None, grad if needs[1] else None, *vectors

    def reference_backward(self, saved: Tensors, needs: Needs, *grads: Any) -> Tensors:
        problem, (kept,), (z_grad, y_grad) = self.problem, saved, grads
        terms = [] if z_grad is None else [z_grad.float()]
        if y_grad is not None:
            g = y_grad.float()
            terms.append(g if kept is None else through(g, kept.float(), problem.activation, problem.slope))
        grad = sum(terms[1:], terms[0]) / problem.divisor
        total = grad.sum([0, *range(2, grad.dim())])
        return [each if needed else None for each, needed in zip((grad, grad, total, total), needs, strict=True)]

    def _pitched(self, grad: Tensor | None) -> tuple[Tensor | None, int]:
        """Some of the channels of a wider gradient, as a `cat` hands back, need no copy."""
        tiling = self._reduction
        pitch = 0 if grad is None or tiling.contiguous or tiling.fold > 1 else channel_pitch(grad)
        if pitch and pitch % tiling.vector == 0:
            return grad, pitch
        return grad if grad is None else relaid(grad, self._strides), tiling.width

    def _differentiate(self, *absent: bool) -> Launch:
        """A launch serves one pattern of absent pointers."""
        from hotops.ops.bias.kernels import partial_bias_sums

        if absent not in self._differentiations:
            admits = device.facts(self.problem.images.device).overlaps_launches
            launch = self._reduction.loop(partial_bias_sums, self._fixed, admits=admits, **self._features)
            self._differentiations[absent] = launch
        return self._differentiations[absent]

    @property
    def _fixed(self) -> dict[str, Any]:
        return {"factor": 1 / self.problem.divisor, "slope": self.problem.slope}

    @property
    def _features(self) -> dict[str, Any]:
        is_precise = self._is_smooth and self.problem.images.dtype is torch.float32
        return {"activation": self.problem.activation, "precise": is_precise}

    def _tiling(self, direction: str) -> Tiling:
        """Channels-last, the batch is as good as one sample."""
        images, pixels = self.problem.images, self.problem.images.samples * self.problem.images.pixels
        if images.channels_last and pixels <= MAX_PIXELS:
            images = replace(images, shape=(1, images.channels, pixels))
        return Tiling(images, TILES[direction][not images.channels_last])

    @cached_property
    def _add(self) -> Launch:
        from hotops.ops.bias.kernels import add_bias

        return self._tiling("forward").elementwise(add_bias, self._fixed, **self._features)

    @cached_property
    def _reduction(self) -> Tiling:
        return self._tiling("backward")

    @cached_property
    def _new_partials(self) -> Buffer:
        return self._reduction.partials(1)

    @cached_property
    def _combine(self) -> Launch:
        images = self._reduction.images
        return column_sums(images, images.samples * self._reduction.parts, images.channels, apart=0)
