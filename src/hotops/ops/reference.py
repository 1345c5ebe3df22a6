"""Running a candidate forward and backward, and the float64 results that it is held to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.suites import Arguments
from hotops.tuner.operator import Candidate

Results = dict[str, Tensor]

ULPS = 4
"""An error of this many units in the last place passes, however exact PyTorch happens to be."""


def map_tensors(function: Callable[[Tensor], Tensor], args: Sequence[Any]) -> Arguments:
    """New leaves, which require gradients where the old ones did."""
    return tuple(function(a.detach()).requires_grad_(a.requires_grad) if isinstance(a, Tensor) else a for a in args)


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def leaves(args: Arguments) -> dict[int, Tensor]:
    return {i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad}


def evaluate(run: Candidate, args: Arguments, grads: Sequence[Tensor], create_graph: bool = False) -> Results:
    """All that a call yields: outputs, gradients, and the arguments as it leaves them.

    `grads` has a gradient for each output that takes one.
    """
    outputs = as_tuple(run(*args))
    results = {f"output {i}": output for i, output in enumerate(outputs)}
    if wanted := leaves(args):
        roots = [output for output in outputs if output.requires_grad]
        found = torch.autograd.grad(roots, list(wanted.values()), grads, create_graph=create_graph)
        results |= {f"gradient {i}": grad for i, grad in zip(wanted, found, strict=True)}
    return results | {f"argument {i}": arg for i, arg in enumerate(args) if isinstance(arg, Tensor)}


def widened(tensor: Tensor) -> Tensor:
    """A contiguous copy, in float64 if it holds floats. PyTorch's channels-last GPU kernels have bugs."""
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def errors_on_device(
    stock: Candidate, args: Arguments, grads: Sequence[Tensor], contenders: Sequence[Results], chunk: int = 1 << 24
) -> list[dict[str, float]]:
    """Each contender's relative errors against float64 on the same device.

    Takes about `chunk` elements at a time, by channel: an operator must treat channels independently.
    """
    channels = args[0].shape[1]
    width = max(1, chunk * channels // args[0].numel())
    squares: dict[str, Any] = {}
    for start in range(0, channels, width):

        def part(tensor: Tensor, start: int = start) -> Tensor:
            if tensor.dim() == 0:
                return widened(tensor)
            return widened(tensor.narrow(min(1, tensor.dim() - 1), start, min(width, channels - start)))

        for name, exact in evaluate(stock, map_tensors(part, args), map_tensors(part, grads)).items():
            exact = exact.detach().double()
            gaps = [part(results[name].detach()) - exact for results in contenders]
            squares[name] = squares.get(name, 0) + torch.stack([each.square().sum() for each in (exact, *gaps)])
    ratios = {name: (sums[1:] / sums[0].clamp_min(1e-300)).sqrt().tolist() for name, sums in squares.items()}
    return [{name: each[i] for name, each in ratios.items()} for i in range(len(contenders))]


def tolerance(pytorch_error: float, dtype: torch.dtype) -> float:
    """The relative error allowed where PyTorch's own, in the same dtype, is `pytorch_error`."""
    return max(2 * pytorch_error, ULPS * torch.finfo(dtype).eps) if dtype.is_floating_point else 0.0


def faults_on_device(run: Candidate, stock: Candidate, args: Arguments, grads: Sequence[Tensor]) -> dict[str, float]:
    """The results of `run` whose error is beyond tolerance, with that error. Leaves `args` as they are."""
    # Rounding decides on which side of ReLU's kink a value near zero falls, and either gradient is right.
    ours, theirs = (
        [y == 0 for y in as_tuple(each(*map_tensors(torch.clone, args))) if y.requires_grad] for each in (run, stock)
    )
    grads = [grad.clone().masked_fill_(a != b, 0) for grad, a, b in zip(grads, ours, theirs, strict=True)]

    results = [evaluate(each, map_tensors(torch.clone, args), grads) for each in (run, stock)]
    errors, pytorch = errors_on_device(stock, args, grads, results)
    return {
        name: error for name, error in errors.items() if not error <= tolerance(pytorch[name], results[0][name].dtype)
    }
