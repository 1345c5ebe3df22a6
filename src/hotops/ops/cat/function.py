"""`cat` and `stack`: the public functions, their autograd, and when they hand over to PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hotops.ops.cat import rule
from hotops.ops.cat.plans import Plan
from hotops.ops.cat.problem import Problem, problem_of
from hotops.runtime.layouts import fingerprints, matcher
from hotops.runtime.modes import direct_apply, interception, is_plain
from hotops.tuner import state
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.operator import MAX_CHOICES, PYTORCH, Choice, Operator
from hotops.tuner.reference import Reference
from hotops.tuner.session import current_watch
from hotops.tuner.settings import current_backend, mode
from hotops.tuner.signature import Signature, dtype_name, near

_ORDINARY = Tensor, torch.nn.Parameter


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.cat`."""
    return CAT(tensors, dim, out)


def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.stack`."""
    return STACK(tensors, dim, out)


def _run(plan: Plan, tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Tensor:
    if out is None:
        return _apply(plan, *tensors) if plan.problem.differentiable else _fill(plan, tensors, plan.new_output())

    problem = plan.problem
    memory = out.untyped_storage()
    if any(each.untyped_storage() is memory for each in tensors):
        # PyTorch judges which overlaps are errors.
        return (torch.stack if problem.stacks else torch.cat)(list(tensors), dim, out=out)
    if out.shape != problem.shape:
        out.resize_(problem.shape).as_strided_(problem.shape, problem.strides)
    torch.autograd.graph.increment_version(out)
    return _fill(plan, tensors, out)


def _fill(plan: Plan, tensors: Sequence[Tensor], out: Tensor) -> Tensor:
    if plan.conversions:
        tensors = list(tensors)
        for position, new in plan.conversions:
            converted = new()
            tensors[position] = converted.copy_(tensors[position].reshape(converted.shape))
    for step in plan.steps:
        step(tensors, out)
    return out


class _Join(torch.autograd.Function):
    """Backward only takes views, so it can be differentiated again as it is."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Tensor) -> Tensor:
        ctx.problem = plan.problem
        ctx.set_materialize_grads(False)
        return _fill(plan, tensors, plan.new_output())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        problem = ctx.problem
        if grad is None:
            return (None,) * (1 + len(problem.lengths))
        lengths = [length or 0 for length in problem.lengths]
        if torch.is_grad_enabled():  # one call is quicker, but its views could not then be changed in place
            parts = tuple(map(partial(grad.narrow, problem.dim), accumulate(lengths, initial=0), lengths))
            parts = tuple(part.squeeze(problem.dim) for part in parts) if problem.stacks else parts
        else:
            parts = grad.unbind(problem.dim) if problem.stacks else grad.split_with_sizes(lengths, problem.dim)
        if None in problem.lengths or grad.is_complex():
            parts = tuple(map(_as_its_input, parts, problem.lengths, problem.dtypes))
        return None, *parts


def _as_its_input(grad: Tensor, length: int | None, dtype: torch.dtype) -> Tensor:
    grad = grad if dtype.is_complex else grad.real
    return grad.reshape(0) if length is None else grad


_apply = direct_apply(_Join)


class _JoinOperator(Operator[Problem]):
    def __init__(self, stock: Candidate) -> None:
        self.name, self._stock = stock.__name__, stock
        super().__init__()
        self._at_once = Choice(PYTORCH, "the inputs are too small or too many to repay Python", self.stock, "auto")
        self._by_glance: dict[Any, tuple[Choice | None, Callable[..., bool] | None]] = {}

    def stock(self, *args: Any) -> Any:
        return self._stock(args[0], args[1]) if args[2] is None else self._stock(args[0], args[1], out=args[2])

    def choose(self, args: tuple[Any, ...]) -> Choice:
        """A key costs a microsecond an input, more than PyTorch's whole call. So a glance at the ends comes first.

        A glance can mislead. PyTorch is right for any call, but a kernel is taken only once every input has matched.
        """
        (tensors, dim, out), glance = args, None
        try:
            if type(tensors) in (list, tuple) and current_backend() == "auto":
                first, last = tensors[0], tensors[-1]
                if type(first) in _ORDINARY and type(last) in _ORDINARY:
                    sizes = first.nbytes, last.nbytes
                    if sizes[0] + sizes[1] < rule.MIN_BYTES or len(tensors) > rule.MAX_INPUTS:
                        return self._at_once
                    if out is None and type(dim) is int:
                        kind = first.dtype, first.is_cuda, first.requires_grad, torch.is_grad_enabled()
                        glance = sizes, first.stride(), last.stride(), len(tensors), dim, kind
        except (IndexError, RuntimeError):
            pass

        seen, matches = self._by_glance.get(glance) or (None, None)
        is_current = seen is not None and seen.epoch == state.epoch
        if seen and is_current and (not matches or (not interception() and matches(*tensors))):
            return seen
        choice = super().choose(args)
        if glance and choice is not seen and choice.epoch == state.epoch:
            self._remember(glance, choice, tensors, may_hand_over=not is_current)
        return choice

    def _remember(self, glance: object, choice: Choice, tensors: Sequence[Tensor], may_hand_over: bool) -> None:
        if len(self._by_glance) >= MAX_CHOICES:
            self._by_glance.clear()
        if choice.run != self.stock:
            self._by_glance[glance] = choice, matcher(tensors)
        # A hand-over hides every call that looks alike: from a kernel that one has, and from the tuner.
        elif may_hand_over and mode() == "use" and current_watch() is None:
            self._by_glance[glance] = choice, None

    def key(self, *args: Any) -> tuple[Any, ...]:
        tensors, dim, out = args
        # The kernels read and write memory as it lies, so a lazy conjugate must not pass for its twin.
        modes = all(map(is_plain, tensors)), torch.is_grad_enabled()
        target = None if out is None else (is_plain(out), out.is_inference(), torch.is_inference_mode_enabled())
        return fingerprints(*tensors, out), type(tensors), type(dim), dim, modes, target

    def problem(self, *args: Any) -> Problem:
        tensors, dim, out = args
        return problem_of(tensors, dim, out, stacks=self._stock is torch.stack)

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {"triton": partial(_run, Plan(problem)), PYTORCH: self.stock}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        return rule.reason_to_hand_over(Plan(problem))

    def family(self, problem: Problem, signature: Signature) -> tuple[str, str]:
        plan = Plan(problem)
        dtypes = " and ".join(sorted({dtype_name(dtype) for dtype in (*problem.dtypes, problem.dtype)}))
        kind = [f"~{near(len(problem.lengths))} inputs", f"axis {problem.dim} of {len(problem.shape)}", dtypes]
        kind += [rule.layout(plan), f"{rule.alignment(plan)}-byte aligned", "out" * problem.has_out]
        kind += ["grad" * problem.differentiable]
        rows = plan.matrix.rows if plan.matrix else 1
        return ", ".join(filter(None, kind)), f"~{near(rows)} rows of ~{near(problem.nbytes // rows)} bytes"

    def made_realistic(self, args: Arguments) -> Arguments:
        for seed, each in enumerate(args[0]):
            if not (each.is_floating_point() or each.is_complex()) and 0 not in each.stride():
                noise = torch.rand(
                    each.shape, generator=torch.Generator(each.device).manual_seed(seed), device=each.device
                )
                each.copy_(noise > 0.5 if each.dtype is torch.bool else noise * 100)
        return args

    def reference(self, problem: Problem, baseline: Candidate, device: torch.device) -> Reference:
        axis = int(problem.dim == 0)
        is_shared = (
            not (problem.has_out or None in problem.lengths or (problem.stacks and axis)) and len(problem.shape) > 1
        )
        return Reference(self.stock, baseline, axis=axis if is_shared else None)


CAT, STACK = _JoinOperator(torch.cat), _JoinOperator(torch.stack)
