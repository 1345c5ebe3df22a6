"""The fused kernel candidates: the launches of a forward and a backward pass, and what they allocate."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv_norm.plan import (
    CHANNELS,
    FIELDS,
    GROUP,
    RECHECK,
    SHARE_DEPTH,
    WEIGHTS,
    Problem,
    Tiles,
    covariance_tile,
    launch,
    splits_for,
)
from hotops.ops.core.activations import through_cut
from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.convolution.reference import reference_forward, reference_input_gradient, reference_weight_gradient
from hotops.ops.dense.config import Work
from hotops.ops.dense.plan import Problem as DenseProblem
from hotops.ops.dense.tiles import default_tile
from hotops.ops.norm.candidates import State
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, ceil_div, channels_last_strides, exactly_strided, with_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

COMBINE_TILE = 2048


Findings = Sequence[Tensor | None]
"""What forward leaves for backward: the statistics, the moments, the covariances and the activation's bits."""


class ConvNorm(Implementation):
    """Its inputs are the images, the convolution's weight, the norm's weight and bias, and the residual."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        self.problem, self._tiles, self.differentiable = problem, tiles, problem.norm.differentiable
        self._backwards: dict[tuple[bool, ...], _Backward] = {}

    def __call__(self, *args: Any) -> Any:
        running_mean, running_var, weight, bias, _, momentum, _, _, residual, batches, fork = args[FIELDS:][:11]
        x, w, conv_bias = self.problem.prepare(*args[:3])
        if self.problem.norm.training:
            return self.apply(x, w, weight, bias, residual, extras=(running_mean, running_var, batches, momentum, fork))
        y = self._inference(x, w, conv_bias, residual, (weight, bias, running_mean, running_var, batches))
        return (y, y) if fork else y

    def forward(self, *args: Any) -> tuple[Any, Tensors]:
        x, w, weight, bias, residual, running_mean, running_var, batches, momentum, fork = args
        y, findings = self._training(x, w, residual, (weight, bias, running_mean, running_var, batches), momentum)
        return (y, y.detach()) if fork else y, (x, w, weight, *findings)

    def backward(self, saved: Tensors, needs: Needs, grad: Any, other_grad: Any = None) -> Tensors:
        if grad is None:
            grad, other_grad = other_grad, None
        key = *needs[:4], other_grad is not None
        if key not in self._backwards:
            self._backwards[key] = _Backward(self.problem, self._tiles, needs[:4])
        *grads, residual_grad = self._backwards[key](saved[0], saved[1], saved[3:], grad, other_grad)
        return *grads, residual_grad if needs[4] else None

    def reference_backward(self, saved: Tensors, needs: Needs, *incoming: Any) -> Tensors:
        problem, (x, w, weight, *_, bits) = self.problem, saved
        norm, pixels = problem.norm, (0, 2, 3)
        settings = tuple(axis.stride for axis in problem.axes), (0, 0), (1, 1), 1
        with torch.autocast(x.device.type, enabled=False):
            g = reduce(torch.add, [each for each in incoming if each is not None]).float()
            if bits is not None:
                flags = (bits[:, None] >> torch.arange(32, dtype=bits.dtype, device=bits.device) & 1).bool()
                is_cut = flags.view(len(g), *norm.shape[2:], -1)[..., : norm.channels].permute(0, 3, 1, 2)
                g = through_cut(g, is_cut, norm.activation, norm.slope)

            z = reference_forward(x, w, None, *settings).float()
            variance, mean = torch.var_mean(z, pixels, correction=0, keepdim=True)
            inverse_deviation = torch.rsqrt(variance + norm.eps)
            normalized = (z - mean) * inverse_deviation
            bias_grad, weight_grad = g.sum(pixels, keepdim=True), (g * normalized).sum(pixels, keepdim=True)
            scale = inverse_deviation if weight is None else inverse_deviation * weight.float().view(1, -1, 1, 1)
            z_grad = (scale * (g - (bias_grad + normalized * weight_grad) / norm.values)).to(x.dtype)
            x_grad = reference_input_gradient(z_grad, x, w, *settings)
            w_grad = reference_weight_gradient(z_grad, x, w, False, *settings)[0]
        grads = x_grad, w_grad, weight_grad.view(-1), bias_grad.view(-1), g
        return [each if needed else None for each, needed in zip(grads, needs, strict=True)]

    @cached_property
    def _inference(self) -> "_Convolution":
        return _Convolution(self.problem, self._tiles)

    @cached_property
    def _training(self) -> "_Forward":
        return _Forward(self.problem, self._tiles)


class _Convolution:
    """The last launch of a forward pass, and in inference the only one."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        from hotops.ops.conv_norm.kernels import forward

        (M, N, _), norm, tile = problem.extent, problem.norm, tiles.forward
        self.w_strides = channels_last_strides(problem.weight_shape)
        self.new_output = Buffer(norm.shape, norm.strides, norm.dtype, norm.device)
        blocks = ceil_div(N, tile.columns)
        kernel = forward.stream_normalized if tile.streams else forward.convolve_normalized
        grid = (blocks, splits_for(problem, tile, blocks)) if tile.streams else (blocks * ceil_div(M, tile.rows),)
        features = {"activation": norm.activation}
        self.launch = launch(kernel, problem, tile, grid, features, eps=norm.eps, slope=norm.slope)

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, state: State) -> Tensor:
        y, bias = self.new_output(), bias if bias is None else bias.contiguous()
        self.launch((x, with_strides(w, self.w_strides), residual, None, y, None, bias, *state[:-1]))
        return y


class _TrainingPass:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._norm = problem, problem.norm
        self._groups = ceil_div(problem.norm.channels, GROUP)
        # Few groups are ill-conditioned at once, so each gets more than its share of the device.
        self._recheck_splits = splits_for(problem, RECHECK, programs=min(self._groups, 4))
        self._new_rechecks = self._floats(2 * self._recheck_splits * problem.norm.channels)

    def _floats(self, count: int) -> Buffer:
        return Buffer.flat(count, torch.float32, self._norm.device)

    def _combination(self, size: int, splits: int) -> Launch:
        from hotops.ops.conv_norm.kernels.tiles import combine_splits

        at_once = 4 if splits <= 16 else 64
        block = COMBINE_TILE // at_once
        return Launch(
            combine_splits, self._norm.device, (ceil_div(size, block),),
            warps=4, size=size, splits=splits, SPLITS=at_once, BLOCK=block,
        )  # fmt: skip


class _Forward(_TrainingPass):
    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        from hotops.ops.conv_norm.kernels import statistics
        from hotops.ops.conv_norm.kernels.tiles import STATS_ROWS

        super().__init__(problem)
        (M, N, K), norm, tile = problem.extent, problem.norm, covariance_tile(problem)
        blocks, size, shares = ceil_div(K, tile.depth), (K + 2) * K, ceil_div(K, SHARE_DEPTH)
        splits = splits_for(problem, tile, blocks**2)
        self._reduce = launch(
            statistics.partial_covariances, problem, tile, (blocks**2, splits), {"is_one_block": blocks == 1}
        )
        self._combine = self._combination(size, splits)
        self._project = launch(statistics.project_covariances, problem, WEIGHTS, (ceil_div(N, WEIGHTS.columns), shares))
        self._recheck = launch(
            statistics.recheck_statistics, problem, RECHECK, (self._groups, self._recheck_splits), eps=norm.eps
        )
        self._finish = launch(
            statistics.finish_statistics, problem, RECHECK, (self._groups,),
            eps=norm.eps, unbiasing=M / (M - 1), recheck_splits=self._recheck_splits,
        )  # fmt: skip
        self._convolution = _Convolution(problem, tiles)
        counts = splits * size, size, N * K, statistics.ESTIMATES.value * shares * N, STATS_ROWS.value * N
        self._new_floats = list(map(self._floats, counts))
        has_bits = norm.differentiable and norm.activation
        self._new_bits = Buffer.flat(M * ceil_div(N, 32), torch.int32, norm.device) if has_bits else None

    def __call__(
        self, x: Tensor, w: Tensor, residual: Tensor | None, state: State, momentum: float
    ) -> tuple[Tensor, Findings]:
        partials, moments, covariances, shares, stats = [new() for new in self._new_floats]
        w, rechecks = with_strides(w, self._convolution.w_strides), self._new_rechecks()
        y, bits = self._convolution.new_output(), self._new_bits() if self._new_bits else None
        self._reduce((x, partials))
        self._combine((partials, moments))
        self._project((w, moments, covariances, shares))
        self._recheck((x, w, shares, rechecks, stats))
        self._finish((shares, rechecks, *state, stats), float(momentum))
        self._convolution.launch((x, w, residual, stats, y, bits, None, None, None, None, None))
        if (batches := state[-1]) is not None:
            torch.autograd.graph.increment_version(batches)
        return y, (stats, moments, covariances, bits)


class _Backward(_TrainingPass):
    """For one pattern of absent gradients, as a launch serves only one."""

    def __init__(self, problem: Problem, tiles: Tiles, needs: Needs) -> None:
        """`needs` tells which of the input, the convolution's weight, and the norm's weight and bias take one."""
        from hotops.ops.conv_norm.kernels import backward

        super().__init__(problem)
        (M, N, K), norm, (_, tile, input_tile) = problem.extent, problem.norm, tiles
        programs, size = ceil_div(N, tile.columns) * ceil_div(K, tile.depth), (K + 1) * N
        splits = splits_for(problem, tile, programs)
        self._reduce = launch(
            backward.partial_gradient_products, problem, tile, (programs, splits),
            {"activation": norm.activation}, leak=norm.slope,
        )  # fmt: skip
        self._combine = self._combination(size, splits)
        rechecks = self._recheck_splits
        self._recheck = launch(backward.recheck_slopes, problem, RECHECK, (self._groups, rechecks))
        programs = self._groups * ceil_div(K, RECHECK.depth)
        self._exact = launch(backward.exact_gradients, problem, RECHECK, (programs, splits), recheck_splits=rechecks)
        self._finish = launch(
            backward.parameter_gradients, problem, CHANNELS, (ceil_div(N, CHANNELS.columns),),
            recheck_splits=rechecks, splits=splits,
        )  # fmt: skip
        shares, programs = ceil_div(K, SHARE_DEPTH), ceil_div(M, input_tile.rows) * ceil_div(K, input_tile.columns)
        self._fold = launch(backward.fold_weights, problem, WEIGHTS, (shares, shares))
        self._multiply = launch(backward.folded_input_gradient, problem, input_tile, (programs,))

        self._new_floats = [
            self._floats(count) for count in (splits * size, size, 3 * N, backward.UNITS.value + shares * K)
        ]
        self._x_strides, self._w_strides = map(channels_last_strides, (problem.input_shape, problem.weight_shape))
        self._new_output = Buffer(norm.shape, norm.strides, norm.dtype, norm.device)
        self._new_folded = Buffer.flat((2 * K + N) * K, norm.dtype, norm.device)
        vector = Buffer.flat(N, norm.parameter_dtype, norm.device)
        gradients = (
            Buffer(problem.input_shape, self._x_strides, norm.dtype, norm.device),
            Buffer(problem.weight_shape, self._w_strides, norm.dtype, norm.device),
        )
        self._new_gradients = [
            new if needed else None for new, needed in zip((*gradients, vector, vector), needs, strict=True)
        ]

    def __call__(
        self, x: Tensor, w: Tensor, findings: Findings, grad: Tensor, other_grad: Tensor | None
    ) -> tuple[Any, ...]:
        """Those four gradients, and the residual's, which may be `grad` itself."""
        stats, moments, covariances, bits = (each if each is None else each.contiguous() for each in findings)
        x, w = with_strides(x, self._x_strides), with_strides(w, self._w_strides)
        g = grad = with_strides(grad, self._norm.strides)
        if other_grad is not None:
            other_grad = with_strides(other_grad, self._norm.strides)
        if other_grad is not None or bits is not None:
            g = self._new_output()
        partials, products, fit, shifts = [new() for new in self._new_floats]
        x_grad, w_grad, weight_grad, bias_grad = [new() if new else None for new in self._new_gradients]
        rechecks, z_grad = self._new_rechecks(), None if x_grad is None else self._new_output()

        self._reduce((x, moments, grad, other_grad, bits, None if g is grad else g, partials))
        self._combine((partials, products))
        self._recheck((x, w, g, stats, rechecks))
        self._exact((x, w, g, stats, moments, products, rechecks, z_grad, partials))  # the first partials are spent
        self._finish(
            (w, stats, moments, covariances, products, rechecks, partials, w_grad, weight_grad, bias_grad, fit)
        )
        if x_grad is not None:
            folded = self._new_folded()
            self._fold((w, stats, moments, fit, folded, shifts))
            if self._problem.is_strided:
                x_grad.zero_()
            self._multiply((x, g, folded, shifts, w, stats, z_grad, x_grad))
        if w_grad is not None:
            w_grad = exactly_strided(w_grad, self._problem.weight_grad_strides)
        return x_grad, w_grad, weight_grad, bias_grad, g


class DenseConvNorm:
    """Inference on dense convolution's kernel, with its default tile."""

    def __init__(self, problem: Problem, dense: DenseProblem) -> None:
        self._problem, self._dense = problem, dense

    def __call__(self, *args: Any) -> Any:
        running_mean, running_var, weight, bias, _, _, _, _, residual, _, fork = args[FIELDS:][:11]
        (x, w, conv_bias), (launch, w_strides, new_output) = self._problem.prepare(*args[:3]), self._built
        y, conv_bias = new_output(), conv_bias if conv_bias is None else conv_bias.contiguous()
        launch((x, with_strides(w, w_strides), residual, y, conv_bias, weight, bias, running_mean, running_var))
        return (y, y) if fork else y

    @cached_property
    def _built(self) -> tuple[Launch, Shape, Buffer]:
        from hotops.ops.conv_norm.kernels.forward import convolve_dense_normalized

        work, norm = Work(self._dense, default_tile(self._dense)), self._problem.norm
        launch = work.launch(convolve_dense_normalized, work.programs, eps=norm.eps, slope=norm.slope)
        new_output = Buffer(norm.shape, norm.strides, norm.dtype, norm.device)
        return launch, channels_last_strides(self._problem.weight_shape), new_output
