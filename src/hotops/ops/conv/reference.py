"""What a convolution's candidates are checked against: float64, a few groups at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv.problem import Problem
from hotops.runtime.layouts import Shape
from hotops.tuner.arguments import Arguments, Candidate, tensors
from hotops.tuner.limits import Deadline
from hotops.tuner.reference import Reference


@dataclass(frozen=True)
class _ByGroups(Reference):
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


def reference_for(problem: Problem, stock: Candidate, baseline: Candidate, weight_at: int) -> Reference:
    """`stock` takes the weight at that position, and the number of groups last."""
    geometry = problem.geometry

    def exact(*args: Any) -> Any:
        return stock(*args[:-1], len(args[weight_at]) // geometry.group_out)

    if geometry.tf32:  # the vendor may or may not take that liberty, and its error sets the kernels' allowance
        baseline = partial(_on_tf32, baseline)
    if geometry.output_shape == problem.weight_shape:  # the two could not be told apart
        return Reference(exact, baseline, axis=None)
    return _ByGroups(exact, baseline, groups=geometry.groups, weight_shape=problem.weight_shape)


def _on_tf32(run: Candidate, *args: Any) -> Any:
    def rounded(tensor: Tensor) -> Tensor:
        exact = tensor.detach()
        return tensor + (((exact.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) - exact)

    return run(*(rounded(arg) if isinstance(arg, Tensor) else arg for arg in args))
