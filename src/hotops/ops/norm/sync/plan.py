"""Batch norm's three steps, with a collective in the middle of the second."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotops.ops.norm.geometry import Tiling
from hotops.ops.norm.matrix import folded, natural
from hotops.ops.norm.plans import Backward, Pointers, ThreeLaunches
from hotops.ops.norm.problem import Problem
from hotops.runtime.buffers import Buffer
from hotops.runtime.collectives import Peers
from hotops.runtime.layouts import next_power_of_two


class Synchronized(ThreeLaunches):
    def __init__(self, problem: Problem, peers: Peers) -> None:
        matrix = natural(problem)
        is_narrow = matrix.vector * problem.dtype.itemsize < 16
        super().__init__(problem, (is_narrow and folded(problem)) or matrix)
        self.peers = peers
        self.new_table = Buffer.flat(5 * problem.channels + 1, torch.float32, problem.device)

    def _finish_forward(self, fixed: dict[str, Any], overlap: bool) -> Callable[..., None]:
        from hotops.ops.norm.kernels.forward import normalize
        from hotops.ops.norm.kernels.ranks import receive_moments, send_moments

        problem, peers, early = self.problem, self.peers, self._overlap
        ranks = {"ranks": peers.size, "ROWS": next_power_of_two(peers.size)}
        send = self.tiling.combination(send_moments, fixed, overlap=overlap)
        receive = self.tiling.combination(receive_moments, ranks, admits=early, cumulative=problem.cumulative)
        sweep = self._sweeping(output=True).sweep(normalize, overlap=early, **self._features)
        new_message = Buffer.flat(2 * problem.channels + 1, torch.float32, problem.device)

        def finish(tensors: Pointers, partials: Tensor, earlier: None, momentum: float, pieces: None) -> None:
            x, residual, *state, table, y, notes = tensors
            send((partials, message := new_message()))
            receive((peers.gather(message), *state, table), momentum)
            sweep((x, residual, None, None, None, None, table, y, notes), pieces)

        return finish

    def _finish_backward(self, reduction: Tiling, features: dict[str, Any]) -> Backward:
        from hotops.ops.norm.kernels.backward import input_gradient
        from hotops.ops.norm.kernels.ranks import receive_gradient_sums, send_gradient_sums

        problem, peers, early = self.problem, self.peers, self._overlap
        send = reduction.combination(send_gradient_sums, overlap=early)
        receive = reduction.combination(receive_gradient_sums, admits=early)
        sweep = self._sweeping(output=False).sweep(input_gradient, overlap=early, **features)
        new_pair = Buffer.flat(2 * problem.channels, torch.float32, problem.device)

        def finish(tensors: Pointers, *scalars: Any) -> None:
            *inputs, table, carried, x_grad, weight_grad, bias_grad, _, partials = tensors
            send((partials, table, weight_grad, bias_grad, message := new_pair()))
            if x_grad is not None:
                peers.add_up(message)
                receive((message, table, fit := new_pair()))
                sweep((*inputs, table, carried, x_grad, fit, None), *scalars)

        return finish
