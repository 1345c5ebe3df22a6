"""Group norm's kernel candidates: its three steps in a launch each, or all in one."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.activations import through
from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.tiling import INTERPRETED_SIDE, LINE, Config, Images, Tile, Tiling, column_sums, launch_of
from hotops.ops.group_norm.plan import FIELDS, OPERANDS, Call, Problem
from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div, contiguous_strides, next_power_of_two, with_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

TILES = {
    # Channels-last, and contiguous.
    "moments": (Tile(64, warps=4, loads=4, stages=5, programs=2), Tile(256, warps=4, loads=2, stages=5, programs=4)),
    "sums": (Tile(64, warps=4, loads=4, stages=3, programs=2), Tile(256, warps=4, loads=2, stages=3, programs=4)),
    "normalize": (Tile(64, warps=4, loads=4), Tile(1024, warps=4, loads=2)),
    "differentiate": (Tile(64, warps=4, loads=4), Tile(1024, warps=4, loads=2)),
    "forward": (Tile(32, warps=4, loads=2, stages=4), Tile(512, warps=4, loads=2, stages=4)),
    "backward": (Tile(32, warps=4, loads=2, stages=4), Tile(512, warps=4, loads=2, stages=3)),
}
SHORT_LOOP, LONG_LOOP = 4, 16
"""One launch wins with the first on a small input, and with the second if whole tiles of its programs fill the GPU."""
SMALL = 2**22
HOPELESS_LOOP = 1024
COMBINED = (8, 16), (64, 16), (512, 4)
"""The parts and the channels that a program combines at a time. It takes more channels if a group has more."""


class Norm(Implementation):
    LAUNCHES: int

    def __init__(self, problem: Problem) -> None:
        self.problem, self.images = problem, problem.images
        self.differentiable = any(problem.needs_grad)
        self._overlap = device.facts(self.images.device).overlaps_launches
        self._strides = self.images.strides
        self._new_output, self._new_stats, self._new_terms = (
            self.images.buffer(problem.out_dtype), self._rows(8), self._rows(3),
        )  # fmt: skip

    def __call__(self, *args: Any) -> Tensor:
        call, known = Call(*args[:FIELDS]), args[FIELDS].values if len(args) > FIELDS else None
        operands = [getattr(call, name) for name in OPERANDS]
        tracked = (call.running_mean, call.running_var, call.momentum) if self.problem.tracks else ()
        return self.apply(*self._laid(*operands[:2]), *operands[2:], extras=(tracked, known))

    def forward(self, x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Any, ...]:
        *parameters, tracked, known = rest
        y, stats = self._new_output(), self._new_stats()
        vectors = [each if each is None else each.contiguous() for each in parameters]
        self._forward(x, residual, vectors, known, stats, y)
        if tracked:
            self._track(stats, *tracked)
        kept = residual if self.problem.keeps == "residual" else None, y if self.problem.keeps == "output" else None
        # PyTorch does not always save the parameters, so a program may overwrite them. Their values are in `stats`.
        return y, (x, *kept, stats), *parameters

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        x, residual, y, stats = saved[:4]
        grads = [new() if new else None for new in self._new_gradients]
        x_grad, residual_grad, *vectors = grads[:5]
        terms = self._new_terms() if any(self.problem.needs_grad[2:5]) else None
        sources = *self._laid(x, grad, residual, y), stats.contiguous()
        self._backward(sources, (terms, *grads[5:]), grads[:2])
        if terms is not None:
            self._sum_terms((terms, *vectors))
        return x_grad, residual_grad if self.problem.activation or not needs[1] else grad, *grads[2:]

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        """In float32, on [samples, groups, channels, pixels]. Autograd casts each to its tensor's dtype."""
        problem, images = self.problem, self.images
        x, residual, y, stats, weight, bias, input_bias, input_shift, scale, shift = saved
        grouped = images.channels // problem.group, problem.group

        def split(tensor: Tensor) -> Tensor:
            return tensor.float().reshape(len(tensor) if tensor.dim() > 1 else 1, *grouped, -1)

        def change(tensor: Tensor | None) -> Any:
            """Zero, with the tensor's derivative."""
            return 0.0 if tensor is None else split(tensor - tensor.detach())

        def mean(values: Tensor) -> Tensor:
            return values.mean((2, 3), keepdim=True)

        centre, _, offset, _, _, old_weight, old_bias, old_scale = map(split, stats.unbind(1))
        is_shared = problem.group > 1  # a norm of single channels removes whatever was added to them
        values = split(x) - centre + (change(input_bias) + change(input_shift)) * is_shared
        values = values - mean(values)
        inverse_deviation = torch.rsqrt(mean(values * values) + problem.eps)
        values = values * inverse_deviation
        gain, factor = old_weight + change(weight), old_scale + change(scale)
        affine = values * gain + old_bias + change(bias)
        z = affine * factor + (offset - old_bias * old_scale)
        z = split(y) if y is not None else z + change(shift) + (0.0 if residual is None else split(residual))

        g = through(split(grad), z, problem.activation, problem.slope) if problem.activation else split(grad)
        scaled = g * factor
        inner = scaled * gain
        x_grad = (inner - mean(inner) - values * mean(inner * values)) * inverse_deviation
        added = x_grad * is_shared
        gradients = (
            *(each.reshape(images.shape) for each in (x_grad, g)),
            *(each.sum((0, 3)).reshape(-1) for each in (scaled * values, scaled, added)),
            *(each.sum(3).reshape(self._per_sample) for each in (added, g * affine, g)),
        )
        return [each if needs_grad else None for each, needs_grad in zip(gradients, problem.needs_grad, strict=True)]

    @abstractmethod
    def _forward(self, x: Tensor, residual: Any, parameters: Tensors, known: Any, stats: Tensor, y: Tensor) -> None:
        """`known` is None, or the values of `KnownMoments`."""

    @abstractmethod
    def _backward(self, sources: Tensors, small: Tensors, large: Tensors) -> None:
        """`small` and `large` are what it writes: for each channel, and for each element."""

    def _track(self, stats: Tensor, mean: Tensor, variance: Tensor, momentum: float) -> None:
        pixels = self.images.pixels
        for running, found in ((mean, stats[:, 0]), (variance, stats[:, 3] * (pixels / (pixels - 1)))):
            running.copy_(running.float().lerp(found.mean(0), momentum))

    def _laid(self, *tensors: Tensor | None) -> list[Any]:
        return [each if each is None else with_strides(each, self._strides) for each in tensors]

    def _rows(self, count: int) -> Buffer:
        shape = self.images.samples, count, self.images.channels
        return Buffer(shape, contiguous_strides(shape), torch.float32, self.images.device)

    def _tiling(self, step: str, group: int = 0) -> Tiling:
        return Tiling(self.images, TILES[step][not self.images.channels_last], group)

    def _grouping(self, span: int) -> str:
        return "each" if self.problem.group == 1 else "one" if span == self.problem.group else "several"

    @property
    def _per_sample(self) -> tuple[int, ...]:
        return *self.images.shape[:2], *[1] * len(self.images.shape[2:])

    @property
    def _fixed(self) -> dict[str, Any]:
        problem = self.problem
        sizes = {"group": problem.group, "pixels": self.images.pixels}
        return sizes | {"eps": problem.eps, "slope": problem.slope}

    @property
    def _features(self) -> dict[str, Any]:
        is_precise = bool(self.problem.activation) and self.problem.out_dtype is torch.float32
        return {"activation": self.problem.activation, "precise": is_precise}

    @cached_property
    def _new_gradients(self) -> list[Buffer | None]:
        """With no activation, the residual's gradient is the output's own, and needs no buffer."""
        problem, images = self.problem, self.images
        large, vector = (images.shape, images.strides), ((images.channels,), (1,))
        forms = [large] * 2 + [vector] * 3 + [(self._per_sample, contiguous_strides(self._per_sample))] * 3
        written = problem.needs_grad[0], problem.needs_grad[1] and problem.activation, *problem.needs_grad[2:]
        return [
            Buffer(*form, dtype, images.device) if dtype and is_written else None
            for form, dtype, is_written in zip(forms, problem.dtypes, written, strict=True)
        ]

    @cached_property
    def _sum_terms(self) -> Launch:
        return column_sums(self.images, self.images.samples, 3 * self.images.channels, self.images.channels)


class OneLaunch(Norm):
    """Programs own whole groups. That takes many groups, or small ones."""

    LAUNCHES = 1

    def _forward(self, x: Tensor, residual: Any, parameters: Tensors, known: Any, stats: Tensor, y: Tensor) -> None:
        self._normalize((x, residual, *parameters, stats, y))

    def _backward(self, sources: Tensors, small: Tensors, large: Tensors) -> None:
        self._differentiate((*sources, *small, *large))

    @cached_property
    def _normalize(self) -> Launch:
        from hotops.ops.group_norm.kernels import normalize_groups

        return self._loop(normalize_groups, self._tiling("forward", self.problem.group))

    @cached_property
    def _differentiate(self) -> Launch:
        from hotops.ops.group_norm.kernels import differentiate_groups

        return self._loop(differentiate_groups, self._tiling("backward", self.problem.group), admits=self._overlap)

    def _loop(self, kernel: Any, tiling: Tiling, **features: Any) -> Launch:
        return tiling.loop(kernel, self._fixed, grouping=self._grouping(tiling.span), **self._features, **features)


class ThreeLaunches(Norm):
    """The reduction, the combination and the elementwise pass, each on the grid that suits it."""

    LAUNCHES = 3

    def _forward(self, x: Tensor, residual: Any, parameters: Tensors, known: Any, stats: Tensor, y: Tensor) -> None:
        new_partials, reduce, combine, normalize = self._forward_steps
        if known is None:
            reduce((x, partials := new_partials()))
            combine((partials, *parameters, stats))
        else:
            self._combine_known((known, *parameters, stats))
        normalize((x, residual, stats, y))

    def _backward(self, sources: Tensors, small: Tensors, large: Tensors) -> None:
        new_partials, new_fit, reduce, combine, differentiate = self._backward_steps
        partials, fit = new_partials(), new_fit()
        reduce((*sources, partials))
        combine((partials, sources[-1], fit, *small))
        if any(each is not None for each in large):
            differentiate((*sources, fit, *large))

    @cached_property
    def _forward_steps(self) -> tuple[Buffer, Launch, Launch, Launch]:
        from hotops.ops.group_norm.kernels import combine_group_moments, normalize_tiles, partial_channel_moments

        tiling, early = self._tiling("moments"), self._overlap
        return (
            tiling.partials(3),
            tiling.loop(partial_channel_moments, {}, admits=early),
            self._combination(combine_group_moments, tiling.parts),
            self._tiling("normalize").elementwise(normalize_tiles, self._fixed, overlap=early, **self._features),
        )

    @cached_property
    def _combine_known(self) -> Launch:
        from hotops.ops.group_norm.kernels import combine_group_moments

        return self._combination(combine_group_moments, parts=1, is_first=True)

    @cached_property
    def _backward_steps(self) -> tuple[Buffer, Buffer, Launch, Launch, Launch]:
        from hotops.ops.group_norm.kernels import combine_group_sums, differentiate_tiles, partial_channel_sums

        tiling, features = self._tiling("sums"), self._features | {"admits": self._overlap}
        return (
            tiling.partials(2),
            self._rows(2),
            tiling.loop(partial_channel_sums, self._fixed, **features),
            self._combination(combine_group_sums, tiling.parts),
            self._tiling("differentiate").elementwise(
                differentiate_tiles, self._fixed, overlap=self._overlap, **features
            ),
        )

    def _combination(self, kernel: Any, parts: int, is_first: bool = False) -> Launch:
        """The more parts a channel has, the fewer groups a program takes.

        The first launch must not start early: the kernel before it may still be writing `x` or a parameter.
        """
        images, group = self.images, self.problem.group
        rows, columns = next((each for each in COMBINED if each[0] >= parts), COMBINED[-1])
        if device.interpreting():
            rows = columns = INTERPRETED_SIDE
        size, columns = rows * columns, max(columns, next_power_of_two(group))
        rows, warps = max(size // columns, 1), 1 if max(size, columns) <= 256 else 4
        span, early = columns // group * group, self._overlap
        config = Config(rows, columns, admits=early, overlap=early and not is_first, grouping=self._grouping(span))
        sizes = {"parts": parts, "channels": images.channels, "span": span}
        grid = (images.samples * ceil_div(images.channels, span),)
        return launch_of(kernel, images.device, grid, warps, config, self._fixed | sizes)


def kernels_for(problem: Problem) -> dict[str, Norm]:
    """The default comes first."""
    names = {OneLaunch: "triton-1", ThreeLaunches: "triton-3"}
    return {names[schedule]: schedule(problem) for schedule in schedules_for(problem.images, problem.group)}


def schedules_for(images: Images, group: int) -> list[type[OneLaunch | ThreeLaunches]]:
    """The default comes first."""
    tiling = Tiling(images, TILES["forward"][not images.channels_last], group)
    if tiling.columns > LINE or tiling.turns > HOPELESS_LOOP:
        return [ThreeLaunches]
    is_whole = tiling.span == tiling.columns and not tiling.ragged
    fills = is_whole and tiling.strips >= device.facts(images.device).processors
    if tiling.turns <= (LONG_LOOP if fills else SHORT_LOOP if math.prod(images.shape) <= SMALL else 0):
        return [OneLaunch, ThreeLaunches]
    return [ThreeLaunches, OneLaunch]
