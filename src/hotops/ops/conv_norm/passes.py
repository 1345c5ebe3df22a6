"""The launches of a forward and a backward pass, and what they allocate. Importing this imports Triton."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv_norm import geometry
from hotops.ops.conv_norm.geometry import CHANNELS, GROUP, RECHECK, SHARE_DEPTH, WEIGHTS, Tiles, launch
from hotops.ops.conv_norm.kernels import backward, forward, statistics, sums
from hotops.ops.conv_norm.kernels.tiles import TABLE_ROWS
from hotops.ops.conv_norm.problem import Problem
from hotops.ops.norm.passes import State
from hotops.runtime.buffers import Buffer
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div, channels_last_strides, exactly_strided, with_strides

COMBINE_TILE = 2048


Findings = Sequence[Tensor | None]
"""What forward leaves for backward: the table, the moments, the covariances and the activation's bits."""


class Convolution:
    """The last launch of a forward pass, and in inference the only one."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        (M, N, _), norm, tile = problem.extent, problem.norm, tiles.forward
        self.w_strides = channels_last_strides(problem.weight_shape)
        self.new_output = Buffer(norm.shape, norm.strides, norm.dtype, norm.device)
        blocks = ceil_div(N, tile.columns)
        kernel = forward.stream_normalized if tile.streams else forward.convolve_normalized
        grid = (blocks, geometry.splits(problem, tile, blocks)) if tile.streams else (blocks * ceil_div(M, tile.rows),)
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
        # Few groups are doubtful at once, so each gets more than its share of the device.
        self._recheck_splits = geometry.splits(problem, RECHECK, programs=min(self._groups, 4))
        self._new_rechecks = self._floats(2 * self._recheck_splits * problem.norm.channels)

    def _floats(self, count: int) -> Buffer:
        return Buffer.flat(count, torch.float32, self._norm.device)

    def _combination(self, size: int, splits: int) -> Launch:
        at_once = 4 if splits <= 16 else 64
        block = COMBINE_TILE // at_once
        return Launch(
            sums.combine_splits, self._norm.device, (ceil_div(size, block),),
            warps=4, size=size, splits=splits, SPLITS=at_once, BLOCK=block,
        )  # fmt: skip


class Forward(_TrainingPass):
    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        super().__init__(problem)
        (M, N, K), norm, tile = problem.extent, problem.norm, geometry.covariance_tile(problem)
        blocks, size, shares = ceil_div(K, tile.depth), (K + 2) * K, ceil_div(K, SHARE_DEPTH)
        splits = geometry.splits(problem, tile, blocks**2)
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
        self._convolution = Convolution(problem, tiles)
        counts = splits * size, size, N * K, statistics.ESTIMATES.value * shares * N, TABLE_ROWS.value * N
        self._new_floats = list(map(self._floats, counts))
        has_bits = norm.differentiable and norm.activation
        self._new_bits = Buffer.flat(M * ceil_div(N, 32), torch.int32, norm.device) if has_bits else None

    def __call__(
        self, x: Tensor, w: Tensor, residual: Tensor | None, state: State, momentum: float
    ) -> tuple[Tensor, Findings]:
        partials, moments, covariances, shares, table = [new() for new in self._new_floats]
        w, rechecks = with_strides(w, self._convolution.w_strides), self._new_rechecks()
        y, bits = self._convolution.new_output(), self._new_bits() if self._new_bits else None
        self._reduce((x, partials))
        self._combine((partials, moments))
        self._project((w, moments, covariances, shares))
        self._recheck((x, w, shares, rechecks, table))
        self._finish((shares, rechecks, *state, table), float(momentum))
        self._convolution.launch((x, w, residual, table, y, bits, None, None, None, None, None))
        if (batches := state[-1]) is not None:
            torch.autograd.graph.increment_version(batches)
        return y, (table, moments, covariances, bits)


class Backward(_TrainingPass):
    """For one pattern of absent gradients, as a launch serves only one."""

    def __init__(self, problem: Problem, tiles: Tiles, needs: tuple[bool, ...]) -> None:
        """`needs` tells which of the input, the convolution's weight, and the norm's weight and bias take one."""
        super().__init__(problem)
        (M, N, K), norm, (_, tile, input_tile) = problem.extent, problem.norm, tiles
        programs, size = ceil_div(N, tile.columns) * ceil_div(K, tile.depth), (K + 1) * N
        splits = geometry.splits(problem, tile, programs)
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
        table, moments, covariances, bits = (each if each is None else each.contiguous() for each in findings)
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
        self._recheck((x, w, g, table, rechecks))
        self._exact((x, w, g, table, moments, products, rechecks, z_grad, partials))  # the first partials are spent
        self._finish(
            (w, table, moments, covariances, products, rechecks, partials, w_grad, weight_grad, bias_grad, fit)
        )
        if x_grad is not None:
            folded = self._new_folded()
            self._fold((w, table, moments, fit, folded, shifts))
            if self._problem.is_strided:
                x_grad.zero_()
            self._multiply((x, g, folded, shifts, w, table, z_grad, x_grad))
        if w_grad is not None:
            w_grad = exactly_strided(w_grad, self._problem.weight_grad_strides)
        return x_grad, w_grad, weight_grad, bias_grad, g
