"""The kernel candidates. Most are offered and never run, so they build nothing until their first call."""

from typing import TYPE_CHECKING

from torch import Tensor

from hotops.ops.gemm import tiles
from hotops.ops.gemm.problem import Problem
from hotops.tuner.arguments import Candidate

if TYPE_CHECKING:
    from hotops.ops.gemm.launches import Multiply


def kernel_candidates(problem: Problem) -> dict[str, Candidate]:
    offered = [] if tiles.obstacle(problem) else tiles.tiles(problem)
    return {tile.name: kernel_candidate(problem, tile) for tile in offered}


def kernel_candidate(problem: Problem, tile: tiles.Tile) -> Candidate:
    plan = _Plan(problem, tile)
    return plan.scaled_product if problem.scaling else plan.product


class _Plan:
    def __init__(self, problem: Problem, tile: tiles.Tile) -> None:
        self._problem, self._tile = problem, tile
        self._multiply: Multiply | None = None

    def product(self, a: Tensor, b: Tensor, bias: Tensor | None, *_settled: object) -> Tensor:
        return self._run((a, b, None, None), bias)

    def scaled_product(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, *_settled: object
    ) -> Tensor:
        return self._run((a, b, scale_a.contiguous(), scale_b.contiguous()), bias)

    def _run(self, factors: tuple[Tensor | None, ...], bias: Tensor | None) -> Tensor:
        if self._multiply is None:
            from hotops.ops.gemm.launches import Multiply

            dtypes = [None if each is None else each.dtype for each in (*factors, bias)]
            self._multiply = Multiply(self._problem, self._tile, dtypes)
        return self._multiply(factors, bias if bias is None else bias.contiguous())
