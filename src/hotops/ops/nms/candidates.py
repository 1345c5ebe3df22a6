"""The kernel candidate: the overlaps of all pairs at once, and then one greedy scan."""

import torch
from torch import Tensor

from hotops.ops.nms.plan import MAX_BOXES, WORD, Problem
from hotops.runtime import device
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import ceil_div
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer

ROWS = 128
SCANNING_LANES = 512


class Suppression:
    """It has no gradient, and so needs no `Implementation`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._words = problem, ceil_div(problem.count, WORD)
        self._new_rivals = Buffer.flat(problem.count * self._words, torch.int32, problem.device)
        self._new_keep = Buffer.flat(problem.count, torch.bool, problem.device)

    def __call__(self, boxes: Tensor, _threshold: float) -> Tensor:
        (find, scan), rivals, keep = self._launches, self._new_rivals(), self._new_keep()
        find((boxes.contiguous(), rivals))
        scan((rivals, keep))
        return keep

    @cached_property
    def _launches(self) -> tuple[Launch, Launch]:
        from hotops.ops.nms.kernels import find_rivals, keep_unrivalled

        count, threshold, place = self.problem.count, self.problem.threshold, self.problem.device
        grid, warps = (ceil_div(count, ROWS), self._words), SCANNING_LANES // device.facts(place).lanes
        return (
            Launch(find_rivals, place, grid, warps=4, threshold=threshold, count=count, ROWS=ROWS, WORD=WORD),
            Launch(keep_unrivalled, place, (1,), warps=warps, count=count, WORDS=MAX_BOXES // WORD, WORD=WORD),
        )
