"""Dense convolution, plain or transposed, with what follows it: see `Call`. Each of its `passes` has its own winner."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.activations import RELUS, near_kinks, through
from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.checks import require, require_floats, wanted_gradients
from hotops.ops.core.contract import optional
from hotops.ops.core.convolution import Preparation, Settings, padding_of
from hotops.ops.core.convolution.per_pass import ConvPerPass
from hotops.ops.core.convolution.reference import on_tf32, reference_bias_gradient
from hotops.ops.dense.candidates import Convolver, Correlation, Hint
from hotops.ops.dense.epilogue import EpilogueGradient, without_gaps
from hotops.ops.dense.passes import CONVOLVE, CORRELATE
from hotops.ops.dense.pixels import Pixels, pixels_of
from hotops.ops.dense.plan import Call, Problem, problem_of
from hotops.runtime.layouts import dense_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.modes import (
    any_autocast,
    autocast_dtype,
    convolution_switches,
    convolutions_may_use_tf32,
    gradients_in_use,
    no_autocast,
)
from hotops.tuner import host_cost
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.dispatch import Guarded, Parts
from hotops.tuner.host_cost import Work
from hotops.tuner.settings import current_backend

FIELDS = len(Call._fields)
"""A `Hint` may follow that many arguments. It is no part of the problem."""


class Whole(NamedTuple):
    """The problem of a whole call, as against one pass's."""

    forward: Problem
    prepare: Preparation
    needs_grad: tuple[bool, ...]
    """Which of the four tensors get a gradient."""
    fork: bool
    parts: dict[str, Problem]


class DenseConv(ConvPerPass[Whole]):
    name, Args, keeps_layout = "dense_conv", Call, True
    rest = slice(4, FIELDS)

    def reference(self, *args: Any) -> Any:
        return Call(*args[:FIELDS]).result()

    def describe(self, *args: Any) -> str:
        call = Call(*args[:FIELDS])
        name = f"conv{'' if call.output_padding is None else '_transpose'}{call.weight.dim() - 2}d"
        return "+".join([name, *call.epilogue.steps])

    def guarded(self, args: Arguments) -> Guarded:
        absent, autocast = (args[2] is None, args[3] is None), any_autocast() and autocast_dtype(args[0])
        # `repr` takes lists, and tells 2 from 2.0, which PyTorch refuses.
        settings = absent, repr(args[4:FIELDS]), autocast, convolution_switches()
        return [each for each in args[:4] if each is not None], settings

    def problem(self, *args: Any) -> Whole:
        call = Call(*args[:FIELDS])
        x, weight = call[:2]
        for each in (x, weight, *(each for each in call[2:4] if each is not None)):
            require_floats(each)
        require(weight.dim() > 2 and weight.dim() - x.dim() in (0, 1), "a tensor has the wrong rank")
        padding, ends = call.padding, tuple[int, ...]()
        if call.output_padding is None:
            padding, ends = padding_of(Settings(*call[4:7], groups=1), weight.shape[2:])
        prepare = Preparation(autocast_dtype(x), x.dim() == weight.dim(), ends)
        is_as_given = prepare.is_batched and not ends and prepare.autocast in (None, x.dtype)
        require(is_as_given or not call.fork, "the input is not what the kernels read")

        needs_grad = wanted_gradients(*call[:4])
        require(needs_grad[0] or not (call.fork and any(needs_grad)), "the input would come back with a history")
        is_simple = not (any(needs_grad) or call.fork) and prepare.is_batched
        require(is_simple or not call.keeps, "the activation's input is kept only in inference")
        shows_slope = not call.activation or (call.activation in RELUS and call.gain is None)
        require(shows_slope or not any(needs_grad), "the activation's backward needs its input")
        forward = problem_of(_prepared(prepare, call._replace(padding=padding)))
        whole = Whole(forward, prepare, needs_grad, call.fork, parts={})
        parts = self.parts(whole, args).items()
        return whole._replace(parts={role: operator.problem(*operands) for role, (operator, operands) in parts})

    def parts(self, whole: Whole, args: Arguments) -> Parts:
        geometry, call = whole.forward.geometry, _prepared(whole.prepare, Call(*args[:FIELDS]))
        x, weight = call[:2]
        parts: Parts = {"forward": (CONVOLVE, (*call[:4], *geometry.settings, *call[8:12]))}
        if any(whole.needs_grad[:2]):
            shape, other_grad = geometry.target_shape, x if whole.fork else None
            grad = x.new_empty_strided(shape, dense_strides(shape, whole.forward.contiguous))
            if whole.needs_grad[0]:
                parts["input_grad"] = CONVOLVE, (grad, weight, None, other_grad, *geometry.reversed.settings)
            if whole.needs_grad[1]:
                pair = (grad, x) if geometry.transposed else (x, grad)
                parts["weight_grad"] = CORRELATE, (*pair, weight, *geometry.settings[:3])
        return parts

    def candidates_by_role(self, whole: Whole) -> dict[str, dict[str, Candidate]]:
        return {
            role: (CORRELATE if role == "weight_grad" else CONVOLVE).candidates(problem)
            for role, problem in whole.parts.items()
        }

    def assembled(self, whole: Whole, runs: dict[str, Candidate]) -> Candidate:
        is_long = CONVOLVE.saving(whole.forward) > host_cost.LONG / 3
        return _Convolve(whole, is_long or current_backend() == "triton", runs)

    def host_work(self, whole: Whole, candidate: str) -> Work:
        return Work(any(whole.needs_grad), replaced=len(whole.forward.epilogue.steps), by_pass=True)

    def checker(self, whole: Whole, baseline: Candidate, device: torch.device) -> Checker:
        def ill_conditioned(*args: Any) -> Tensor:
            return near_kinks(Call(*args).before_activation(), Call(*args).activation, whole.forward.geometry.dtype)

        baseline = partial(on_tf32, baseline) if whole.forward.tf32 else baseline
        has_kinks = whole.forward.epilogue.activation and not (whole.fork or whole.forward.epilogue.keeps)
        return Checker(self.reference, baseline, axis=None, ill_conditioned=ill_conditioned if has_kinks else None)


def _prepared(prepare: Preparation, call: Call) -> Call:
    bias, residual = (each if each is None else each.detach() for each in (call.bias, call.residual))
    x, weight, bias = prepare(call.x.detach(), call.weight.detach(), bias)
    return call._replace(x=x, weight=weight, bias=bias, residual=residual)


class _Convolve(Implementation):
    """A whole call. Only a long one `asks_about_leaves` in `gradients_in_use`, as that takes the host up to 150 us."""

    def __init__(self, whole: Whole, asks_about_leaves: bool, runs: dict[str, Candidate]) -> None:
        self._whole, self._asks_about_leaves, self.differentiable = whole, asks_about_leaves, any(whole.needs_grad)
        self._needs_preparation = whole.prepare != Preparation(autocast=None, is_batched=True, ends=())
        self._geometry, self._epilogue = whole.forward.geometry, whole.forward.epilogue
        self._settings, self._reversed_settings = self._geometry.settings, self._geometry.reversed.settings
        self._forward = runs["forward"]
        self._input_grad = runs.get("input_grad", CONVOLVE.reference)
        self._weight_grad = runs.get("weight_grad", CORRELATE.reference)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any) -> Any:
        prepare = self._whole.prepare
        if self._needs_preparation:
            x, weight, bias = prepare(x, weight, bias)
        found = self.apply(x, weight, bias, residual, extras=(rest[-1] if len(rest) > FIELDS - 4 else None,))
        return found if prepare.is_batched else found.squeeze(0)

    def forward(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, hint: Hint) -> tuple[Any, Tensors]:
        if isinstance(self._forward, Convolver):
            y = self._forward(x, weight, bias, residual, hint=hint)
        else:
            y = self._forward(x, weight, bias, residual, *self._settings, *self._epilogue[2:])
        return (y, x.detach()) if self._whole.fork else y, (x, weight, y if self._epilogue.activation else None)

    def needs(self, ctx: Any) -> Needs:
        return gradients_in_use(ctx, self._asks_about_leaves)

    def backward(self, saved: Tensors, needs: Needs, grad: Any, other_grad: Any = None) -> Tensors:
        if grad is None or (self._whole.forward.tf32 and not convolutions_may_use_tf32()):
            return self.reference_backward(saved, needs, grad, other_grad)
        (x, weight, y), (source, target) = saved, self._pixels
        z_grad, bias_grad = self._epilogue_gradient(grad, y)
        if needs[1] and not isinstance(self._weight_grad, Correlation):
            x, z_grad = without_gaps(source, x), without_gaps(target, z_grad)
        grads = self._gradients(self._input_grad, self._weight_grad, needs, x, weight, z_grad, other_grad)
        return *grads, bias_grad if needs[2] else None, self._residual_gradient(grad, z_grad) if needs[3] else None

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Any, other_grad: Any = None) -> Tensors:
        if grad is None:
            return other_grad if needs[0] else None, None, None, None
        (x, weight, y), (activation, slope, gain) = saved, self._epilogue[2:5]
        z_grad = through(grad, y, activation, slope) if activation else grad if gain in (None, 1) else grad * gain
        grads = self._gradients(CONVOLVE.reference, CORRELATE.reference, needs, x, weight, z_grad, other_grad)
        bias_grad = reference_bias_gradient(z_grad) if needs[2] else None
        return *grads, bias_grad, self._residual_gradient(grad, z_grad) if needs[3] else None

    def _gradients(
        self, input_grad: Candidate, weight_grad: Candidate, needs: Needs,
        x: Tensor, weight: Tensor, z_grad: Tensor, other_grad: Tensor | None,
    ) -> Tensors:  # fmt: skip
        pair = (z_grad, x) if self._geometry.transposed else (x, z_grad)
        with no_autocast():
            return (
                input_grad(z_grad, weight, None, other_grad, *self._reversed_settings) if needs[0] else None,
                weight_grad(*pair, weight, *self._settings[:3]) if needs[1] else None,
            )

    def _residual_gradient(self, grad: Tensor, z_grad: Tensor) -> Tensor:
        return z_grad if self._epilogue.gain is None else grad

    @cached_property
    def _pixels(self) -> tuple[Pixels, Pixels]:
        return pixels_of(self._geometry)

    @cached_property
    def _epilogue_gradient(self) -> EpilogueGradient:
        return EpilogueGradient(self._pixels[1], self._epilogue, sums=self._whole.needs_grad[2])


DENSE_CONV = DenseConv()
MODELS_DENSE_CONV = optional(DenseConv())
