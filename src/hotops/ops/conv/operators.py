"""`conv1d`, `conv2d` and `conv3d`, whose calls are made of up to three passes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv import rule
from hotops.ops.conv.autograd import Call, Passes
from hotops.ops.conv.passes import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from hotops.ops.conv.problem import problem_of
from hotops.ops.conv.reference import reference_for
from hotops.ops.support import require, require_floats
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import any_autocast, convolution_switches
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.composite import Composite, Parts
from hotops.tuner.reference import Reference
from hotops.tuner.settings import current_backend


class Conv(Composite[Call]):
    def __init__(self, stock: Candidate, rank: int) -> None:
        self.name, self._stock, self._rank = stock.__name__, stock, rank
        super().__init__()

    def stock(self, *args: Any) -> Any:
        return self._stock(*args)

    def key(self, *args: Any) -> tuple[Any, ...]:
        autocast = any_autocast() and _autocast_dtype(args[0])
        # `repr` takes lists, and tells 2 from 2.0, which PyTorch refuses.
        return fingerprints(*args[:3]), repr(args[3:]), torch.is_grad_enabled(), autocast, convolution_switches()

    def problem(self, *args: Any) -> Call:
        x, weight, bias, *settings = args
        given = [x, weight, *([] if bias is None else [bias])]
        for tensor in given:
            require_floats(tensor)
        require(_autocast_dtype(x) or len({tensor.dtype for tensor in given}) == 1, "the dtypes differ")
        require(weight.dim() == self._rank + 2 and x.dim() - self._rank in (1, 2), "a tensor has the wrong rank")
        gradients = tuple(torch.is_grad_enabled() and each is not None and each.requires_grad for each in args[:3])
        return Call(problem_of(self._as_computed(x), weight, bias, *settings), x.dim() == weight.dim(), gradients)

    def parts(self, call: Call, args: Arguments) -> Parts:
        problem, (wants_x, wants_weight, wants_bias) = call.problem, call.gradients
        x, weight, bias = self._as_computed(args[0]), args[1].detach(), None if args[2] is None else args[2].detach()
        parts: Parts = {"forward": (FORWARD, (x, weight, bias, *problem.settings))}
        if wants_x or wants_weight:
            shape = problem.geometry.output_shape
            grad = x.new_empty_strided(shape, problem.strides(shape))
            if wants_x:
                parts["input_grad"] = INPUT_GRAD, (grad, x, weight, *problem.settings)
            if wants_weight:
                parts["weight_grad"] = WEIGHT_GRAD, (grad, x, weight, bias if wants_bias else None, *problem.settings)
        return parts

    def assembled(self, call: Call, runs: dict[str, Candidate]) -> Candidate:
        return Passes(call, current_backend() == "triton" or rule.is_long(call.problem.geometry), **runs)

    def candidates_by_role(self, call: Call) -> dict[str, dict[str, Candidate]]:
        problem, (wants_x, wants_weight, wants_bias) = call.problem, call.gradients
        unbiased = replace(problem, bias_dtype=None)
        offers = {"forward": FORWARD.candidates(problem)}
        if wants_x:
            offers["input_grad"] = INPUT_GRAD.candidates(unbiased)
        if wants_weight:
            offers["weight_grad"] = WEIGHT_GRAD.candidates(problem if wants_bias else unbiased)
        return offers

    def reference(self, call: Call, baseline: Candidate, device: torch.device) -> Reference:
        return reference_for(call.problem, self.stock, baseline, weight_at=1)

    def _as_computed(self, x: Tensor) -> Tensor:
        x = x.detach().to(_autocast_dtype(x) or x.dtype)
        return x if x.dim() == self._rank + 2 else x.unsqueeze(0)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    place = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(place) if place in ("cuda", "cpu") and torch.is_autocast_enabled(place) else None


CONV1D, CONV2D, CONV3D = Conv(torch.conv1d, 1), Conv(torch.conv2d, 2), Conv(torch.conv3d, 3)
