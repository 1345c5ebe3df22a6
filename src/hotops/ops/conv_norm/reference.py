"""What the tuner needs to check the fused call: data that would show a fault, on each of its routes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv_norm.call import read
from hotops.ops.norm import reference as norms
from hotops.tuner import scratch
from hotops.tuner.arguments import Arguments, Candidate, map_tensors
from hotops.tuner.reference import Reference

NEARER = 1.0
"""The norm's own data has means up to 4 deviations from zero. Less this, they lie within 2."""
FURTHER = 4.0
"""Puts the last channel's mean 10 deviations away."""


def make_realistic(args: Arguments) -> None:
    """Candidates are timed on it too, so it keeps off the slow routes that a network's data seldom takes."""
    convolution, call = read(args)
    norms.make_realistic([convolution.x], call.running_var)
    convolution.x.detach().sub_(NEARER)
    convolution.weight.detach().div_(math.sqrt(convolution.weight[0].numel()))


def make_dependent(x: Tensor, weight: Tensor, gap: float = 2**-5) -> None:
    """Leaves the last output channel only the small difference between two inputs."""
    with torch.no_grad():
        x[:, 1].mul_(gap).add_(x[:, 0])
        weight[-1], weight[-1, 0], weight[-1, 1] = 0, 1, -1


class TrainingReference(Reference):
    """Random data would never take the routes for far means and doubtful channels."""

    def fault(self, run: Candidate, args: Arguments, grads: Sequence[Tensor], *rest: Any, **named: Any) -> str | None:
        if found := super().fault(run, args, grads, *rest, **named):
            return found
        x, weight = map_tensors(scratch.copy, args[:2])
        x.detach()[:, -1].add_(FURTHER)
        make_dependent(x, weight)
        return super().fault(run, (x, weight, *args[2:]), grads, *rest, **named)
