"""What the tuner needs to check the fused call: data that would show a fault, on both of its routes."""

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


def make_realistic(args: Arguments) -> None:
    convolution, call = read(args)
    norms.make_realistic([convolution.x], call.running_var)
    convolution.weight.detach().div_(math.sqrt(convolution.weight[0].numel()))


def make_dependent(x: Tensor, weight: Tensor, gap: float = 2**-5) -> None:
    """Leaves the last output channel only the small difference between two inputs."""
    with torch.no_grad():
        x[:, 1].mul_(gap).add_(x[:, 0])
        weight[-1], weight[-1, 0], weight[-1, 1] = 0, 1, -1


class TrainingReference(Reference):
    """Random data would never take the route for doubtful channels."""

    def fault(self, run: Candidate, args: Arguments, grads: Sequence[Tensor], *rest: Any, **named: Any) -> str | None:
        if found := super().fault(run, args, grads, *rest, **named):
            return found
        dependent = map_tensors(scratch.copy, args[:2])
        make_dependent(*dependent)
        return super().fault(run, (*dependent, *args[2:]), grads, *rest, **named)
