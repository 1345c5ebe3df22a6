"""Batch norm, with what surrounds it: a `cat` before, and a residual, an activation and pooling after."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.cat import CAT
from hotops.ops.core import library
from hotops.ops.core.activations import split_activation
from hotops.ops.core.contract import Fusion, Op, gradients_text, window_text
from hotops.ops.core.library import Lowerable
from hotops.ops.norm.candidates import Chained, Link, Norm
from hotops.ops.norm.lowering import lower
from hotops.ops.norm.plan import Problem, chain_problem_of, problem_of
from hotops.ops.norm.reference import Call, ChainArgs, Pooling, ill_conditioned
from hotops.ops.norm.schedules import schedules_for
from hotops.ops.pool import AVG_POOL2D, MAX_POOL2D
from hotops.runtime.layouts import aligned, fingerprints
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.dispatch import Choice, Guarded
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.scratch import spread_channels
from hotops.tuner.signature import Signature, dtype_name, near
from hotops.tuner.task import is_kernel

SAVING = 40
"""Microseconds on the device for 12 MiB, in training with nothing fused."""


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`."""
    return BATCH_NORM(input, running_mean, running_var, weight, bias, training, momentum, eps, "", None, None, False)


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = "relu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(input, ...) + residual)`.

    `activation` is None or a name in `torch.nn.functional`. "relu", "relu6", "leaky_relu", "silu", "gelu" and
    "hardswish" run inside the kernels, and any other after them.
    """
    fused, rest = split_activation(activation)
    return rest(
        BATCH_NORM(
            input, running_mean, running_var, weight, bias, training, momentum, eps, fused, residual, None, False
        )
    )


class _NormOperator(Lowerable[Problem]):
    mutates, keeps_layout = ("running_mean", "running_var", "batches"), True

    def written(self, args: Sequence[Any]) -> list[Any]:
        return super().written(args) if args[self.Args._fields.index("training")] else []

    def saving(self, problem: Problem) -> float:
        """Whatever is fused spares the host a call too, and without a backward there is little to repay."""
        is_alone = not (problem.activation or problem.residual or problem.widths or problem.cumulative)
        if is_alone and problem.training and problem.differentiable:
            return SAVING * math.prod(problem.shape) * problem.dtype.itemsize / (12 << 20)
        return math.inf

    def host_work(self, problem: Problem, candidate: str) -> Work:
        if not is_kernel(candidate):
            return Work(calls=0)
        offered = schedules_for(problem)
        reduces = problem.training or (problem.differentiable and problem.keeps_operands)
        launches = offered[candidate].LAUNCHES - next(iter(offered.values())).LAUNCHES if reduces else 0
        steps = problem.activation, problem.residual, len(problem.widths) > 1, problem.pooling, problem.cumulative
        return Work(problem.differentiable, launches, replaced=sum(map(bool, steps)))

    def _family(self, problem: Problem, call: Call) -> list[str]:
        """`call` holds a signature's arguments."""
        gradients = gradients_text(x=call.x, weight=call.weight, bias=call.bias, add=call.residual)
        mode = "cumulative" if problem.cumulative else "training" if problem.training else "eval"
        kind = [mode + call.suffix, dtype_name(problem.dtype), call.frozen, "contiguous" * problem.contiguous]
        size = f"{problem.channels} channels, ~{near(problem.values)} pixels"
        if problem.contiguous:
            run = problem.values // problem.shape[0]
            size += f" in runs of ~{near(run)}, {min(run & -run, 8)} aligned"
        return [*kind, gradients, size]


class _BatchNorm(_NormOperator):
    name, version = "batch_norm", 1
    Args = Call
    follows_lookalikes = False

    def reference(self, *args: Any) -> Any:
        call = Call(*args)
        y = call.activated(call.before_activation())
        return (y, y) if call.fork else y

    def describe(self, *args: Any) -> str:
        return self.name + Call(*args).suffix

    def fast_key(self, args: Arguments) -> tuple[Any, ...] | None:
        """With the guard, it takes a third of the time of `key`."""
        x, mean, variance, weight, bias, training, momentum, eps, activation, residual, batches = args[:11]
        if type(x) is not Tensor:
            return None
        absent = mean is None, variance is None, weight is None, bias is None, residual is None, batches is None
        needs_grad = torch.is_grad_enabled(), x.requires_grad
        return x.shape, absent, training, type(training), type(momentum), eps, activation, args[12:], needs_grad

    def guarded(self, args: Arguments) -> Guarded:
        return [each for each in args[:5] + args[9:11] if each is not None], None

    def key(self, *args: Any) -> tuple[Any, ...]:
        x, running_mean, running_var, weight, bias, training, momentum, eps, activation, residual, batches = args[:11]
        tensors = fingerprints(x, running_mean, running_var, weight, bias, residual, batches)
        # Momentum's value is left out, as a schedule may change it on every step.
        return tensors, training, type(training), type(momentum), eps, activation, args[12:], torch.is_grad_enabled()

    def problem(self, *args: Any) -> Problem:
        return problem_of(Call(*args), self._pytorch)

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        kernels = {name: Norm(schedule) for name, schedule in schedules_for(problem).items()}
        return {**kernels, PYTORCH: self._pytorch}

    def may_lower(self, *args: Any) -> bool:
        """With running statistics it is elementwise, which a compiler fuses with more than we can."""
        training, momentum = args[5:7]
        return training is True and momentum is not None

    def lowered(self, problem: Problem, candidate: str, *args: Any) -> Any:
        return lower(problem, candidate, [args[0]], Call(*args), Link())

    def _pytorch(self, x: Tensor, *rest: Any) -> Any:
        return self.reference(aligned(x), *rest)  # cuDNN faults on a dense view at an odd offset

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        return self._family(problem, Call(*signature.args))

    def made_realistic(self, args: Arguments) -> Arguments:
        spread_channels([args[0]], args[2])
        return args

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        return Checker(
            self.reference, baseline, ill_conditioned=lambda *args: ill_conditioned(Call(*args), None, problem.dtype)
        )


class _Chain(_NormOperator, Fusion[Problem]):
    """With a `cat` before it, or pooling after it. A `Link` may follow its `Args`, and is no part of the problem."""

    name, version = "batch_norm_chain", 1
    Args = ChainArgs

    def reference(self, *args: Any) -> Any:
        call, pooling = _joined(args)
        y = call.activated(call.before_activation())
        return pooling(y) if pooling else y

    def apart(self, *args: Any, through: Callable[[Op[Any]], Candidate] = lambda operator: operator) -> Any:
        pieces, pooling, call = _read(args)
        x = through(CAT)(pieces, 1, None) if len(pieces) > 1 else pieces[0]
        y = through(BATCH_NORM)(x, *call[1:])
        return (
            through(MAX_POOL2D if pooling.reduction == "max" else AVG_POOL2D)(y, *pooling.arguments) if pooling else y
        )

    def may_lower(self, *args: Any) -> bool:
        return BATCH_NORM.may_lower(*_read(args)[2])

    def lowered(self, problem: Problem, candidate: str, *args: Any) -> Any:
        pieces, pooling, call = _read(args)
        if pooling and min(call.x.shape[2:]) < max(pooling.taps):  # comparing makes the compiler guard on it
            return self.left_to_compiler(*args)
        return lower(problem, candidate, pieces, call, args[-1] if isinstance(args[-1], Link) else Link())

    def left_to_compiler(self, *args: Any) -> Any:
        return self.apart(
            *args, through=lambda op: partial(library.call, op.name) if op is BATCH_NORM else op.reference
        )

    def choose(self, args: Arguments) -> Choice:
        return super().choose(args[:-1] if isinstance(args[-1], Link) else args)

    def describe(self, *args: Any) -> str:
        pieces, pooling, call = _read(args)
        return (
            "cat+" * (len(pieces) > 1)
            + f"batch_norm{call.suffix}"
            + (f"+{pooling.reduction}_pool2d" if pooling else "")
        )

    def key(self, *args: Any) -> tuple[Any, ...]:
        pieces, pooling, *rest = args
        return fingerprints(*pieces), pooling, BATCH_NORM.key(None, *rest)

    def problem(self, *args: Any) -> Problem:
        return chain_problem_of(*_read(args))

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        kernels = {name: Chained(schedule) for name, schedule in schedules_for(problem).items()}
        return {**kernels, PYTORCH: self.reference}

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        pieces, pooling, call = _read(signature.args)
        *kind, size = self._family(problem, call)
        window = f"{pooling.reduction} {window_text('ksp', pooling[1:4])}" if pooling else ""
        return [f"~{near(len(pieces))} inputs", *kind, window, size]

    def made_realistic(self, args: Arguments) -> Arguments:
        spread_channels(args[0], args[3])
        return args

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        def marked(*args: Any) -> Tensor:
            return ill_conditioned(*_joined(args), problem.dtype)

        return Checker(self.reference, baseline, axis=None if len(problem.widths) > 1 else 1, ill_conditioned=marked)


def _read(args: Arguments) -> tuple[Sequence[Tensor], Pooling | None, Call]:
    pieces, pooling, *rest = args
    return pieces, pooling and Pooling(*pooling), Call(pieces[0], *rest[: len(Call._fields) - 1])


def _joined(args: Arguments) -> tuple[Call, Pooling | None]:
    pieces, pooling, call = _read(args)
    return call._replace(x=torch.cat(list(pieces), 1) if len(pieces) > 1 else aligned(call.x)), pooling


BATCH_NORM, CHAIN = _BatchNorm(), _Chain()
