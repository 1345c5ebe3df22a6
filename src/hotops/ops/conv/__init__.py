"""Grouped and depthwise convolution. A call is up to three `passes`, each of which has its own winner."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor

from hotops.ops.conv import passes
from hotops.ops.conv.passes import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from hotops.ops.conv.plan import Pass, Whole, require_grouped
from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.checks import require, require_floats, wanted_gradients
from hotops.ops.core.convolution import Preparation, Settings, padding_of
from hotops.ops.core.convolution.per_pass import ConvPerPass
from hotops.ops.core.convolution.reference import (
    reference_bias_gradient,
    reference_input_gradient,
    reference_weight_gradient,
)
from hotops.ops.core.library import Lowerable, Lowering
from hotops.runtime.layouts import Shape, exactly_dense, new_dense
from hotops.runtime.modes import (
    any_autocast,
    autocast_dtype,
    convolution_switches,
    convolutions_may_use_tf32,
    gradients_in_use,
)
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.dispatch import Guarded, Parts
from hotops.tuner.host_cost import LONG, Work
from hotops.tuner.settings import current_backend


class Conv(ConvPerPass[Whole], Lowerable[Whole]):
    Args, rest = FORWARD.Args, slice(3, None)

    def __init__(self, function: Candidate, rank: int) -> None:
        self.name, self.reference, self.rank = function.__name__, function, rank
        super().__init__()

    def guarded(self, args: Arguments) -> Guarded:
        has_bias, autocast = args[2] is not None, any_autocast() and autocast_dtype(args[0])
        # `repr` takes lists, and tells 2 from 2.0, which PyTorch refuses.
        return args[: 2 + has_bias], (has_bias, repr(args[3:]), autocast, convolution_switches())

    def problem(self, *args: Any) -> Whole:
        x, weight, bias, settings = *args[:3], Settings(*args[3:])
        for tensor in args[: 2 if bias is None else 3]:
            require_floats(tensor)
        require_grouped(settings.groups, x.device)
        require(weight.dim() == self.rank + 2 and x.dim() - self.rank in (1, 2), "a tensor has the wrong rank")
        padding, ends = padding_of(settings, weight.shape[2:])
        prepare = Preparation(autocast_dtype(x), x.dim() == weight.dim(), ends)
        forward = FORWARD.problem(*_operands(prepare, args), *settings._replace(padding=padding))
        return Whole(forward, prepare, wanted_gradients(*args[:3]))

    def parts(self, whole: Whole, args: Arguments) -> Parts:
        geometry, settings = whole.problem.geometry, whole.problem.settings
        wants_x, wants_weight, wants_bias = whole.needs_grad
        x, weight, bias = _operands(whole.preparation, args)
        parts: Parts = {"forward": (FORWARD, (x, weight, bias, *settings))}
        if wants_x or wants_weight:
            grad = x.new_empty_strided(geometry.output_shape, geometry.strides(geometry.output_shape))
            if wants_x:
                parts["input_grad"] = INPUT_GRAD, (grad, x, weight, *settings)
            if wants_weight:
                parts["weight_grad"] = WEIGHT_GRAD, (grad, x, weight, wants_bias, *settings)
        return parts

    def candidates_by_role(self, whole: Whole) -> dict[str, dict[str, Candidate]]:
        problem, (wants_x, wants_weight, wants_bias) = whole.problem, whole.needs_grad
        offers = {"forward": FORWARD.candidates(problem)}
        if wants_x:
            offers["input_grad"] = INPUT_GRAD.candidates(replace(problem, has_bias=False))
        if wants_weight:
            offers["weight_grad"] = WEIGHT_GRAD.candidates(replace(problem, has_bias=wants_bias))
        return offers

    def assembled(self, whole: Whole, runs: dict[str, Candidate]) -> Candidate:
        is_long = sum(passes.saving(whole.problem.geometry, which) for which in get_args(Pass)) > LONG
        return _Convolve(whole, is_long or current_backend() == "triton", runs)

    def host_work(self, whole: Whole, candidate: str) -> Work:
        return Work(True in whole.needs_grad, by_pass=True)

    def checker(self, whole: Whole, baseline: Candidate, device: torch.device) -> Checker:
        return passes.checker(whole.problem, self.reference, baseline, weight_at=1)

    def may_lower(self, *args: Any) -> bool:
        return Settings(*args[3:]).groups != 1

    def lowered(self, whole: Whole, candidate: str, *args: Any) -> Any:
        (problem, prepare, _), (x, weight, bias) = whole, args[:3]
        torch._check(weight.shape == problem.weight_shape)  # "same" padding depends on it
        torch._check(bias is None or bias.shape == problem.weight_shape[:1])
        y = _Lowering(problem.geometry.contiguous, tuple(problem.settings))(*prepare(x, weight, bias))
        return y if prepare.is_batched else y.squeeze(0)


def _operands(prepare: Preparation, args: Arguments) -> tuple[Tensor, Tensor, Tensor | None]:
    x, weight, bias = args[:3]
    return prepare(x.detach(), weight.detach(), bias if bias is None else bias.detach())


class _Convolve(Implementation):
    """A whole call. Only a long one `asks_about_leaves` in `gradients_in_use`, as that takes the host up to 150 us."""

    def __init__(self, whole: Whole, asks_about_leaves: bool, runs: dict[str, Candidate]) -> None:
        self._whole, self._settings, self._asks_about_leaves = whole, whole.problem.settings, asks_about_leaves
        self.differentiable = True in whole.needs_grad
        self._needs_preparation = whole.preparation != Preparation(autocast=None, is_batched=True, ends=())
        self._forward = runs["forward"]
        self._input_grad = runs.get("input_grad", reference_input_gradient)
        self._weight_grad = runs.get("weight_grad", reference_weight_gradient)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        prepare = self._whole.preparation
        if self._needs_preparation:
            x, weight, bias = prepare(x, weight, bias)
        y = self.apply(x, weight, bias) if self.differentiable else self._forward(x, weight, bias, *self._settings)
        return y if prepare.is_batched else y.squeeze(0)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensors]:
        return self._forward(x, weight, bias, *self._settings), (x, weight)

    def needs(self, ctx: Any) -> Needs:
        return gradients_in_use(ctx, self._asks_about_leaves)

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        if self._whole.problem.geometry.tf32 and not convolutions_may_use_tf32():
            return self.reference_backward(saved, needs, grad)
        return self._gradients(self._input_grad, self._weight_grad, needs, (grad, *saved))

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        return self._gradients(reference_input_gradient, reference_weight_gradient, needs, (grad, *saved))

    def _gradients(self, input_grad: Candidate, weight_grad: Candidate, needs: Needs, operands: Tensors) -> Tensors:
        x_grad = input_grad(*operands, *self._settings) if needs[0] else None
        if needs[1]:
            return x_grad, *weight_grad(*operands, self._whole.needs_grad[2], *self._settings)
        return x_grad, None, reference_bias_gradient(operands[0]) if needs[2] else None


@dataclass(frozen=True)
class _Lowering(Lowering, called="conv"):
    """Each pass takes its winner when it runs."""

    contiguous: bool
    settings: tuple[Any, ...]

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        return [exactly_dense(FORWARD(x, weight, bias, *self.settings), self.contiguous)]

    def meta(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        return [new_dense(x, FORWARD.reference(x, weight, bias, *self.settings).shape, self.contiguous)]

    def saved(self, inputs: Tensors, results: list[Tensor]) -> Tensors:
        return inputs[:2]

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        """A compiler has the gradient's producer write it in the kernels' layout, which spares them a copy."""
        grad, by_kernels = exactly_dense(grad, self.contiguous), (needs[0], needs[1], needs[1] and needs[2])
        x_grad, weight_grad, bias_grad = super().backward(saved, by_kernels, grad) if any(by_kernels) else [None] * 3
        return x_grad, weight_grad, reference_bias_gradient(grad) if needs[2] and not needs[1] else bias_grad

    def compute_gradients(self, shape: Shape, saved: Tensors, needs: Needs, grad: Tensor) -> list[Tensor]:
        found = [exactly_dense(INPUT_GRAD(grad, *saved, *self.settings), self.contiguous)] if needs[0] else []
        if needs[1]:
            weight_grad, bias_grad = WEIGHT_GRAD(grad, *saved, needs[2], *self.settings)
            if weight_grad.stride() != saved[1].stride():
                weight_grad = torch.empty_like(saved[1]).copy_(weight_grad)
            found += [weight_grad, bias_grad][: 1 + needs[2]]
        return found

    def meta_gradients(self, shape: Shape, saved: Tensors, needs: Needs, grad: Tensor) -> list[Tensor]:
        x, weight = saved
        gradients = new_dense(x, shape, self.contiguous), torch.empty_like(weight), weight.new_empty(weight.shape[0])
        return [each for each, needed in zip(gradients, needs, strict=True) if needed]


CONV1D, CONV2D, CONV3D = Conv(torch.conv1d, 1), Conv(torch.conv2d, 2), Conv(torch.conv3d, 3)
