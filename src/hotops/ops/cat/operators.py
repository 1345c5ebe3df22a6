"""The operators `cat` and `stack`, whose calls are often too short to afford a key."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hotops.ops.cat import autograd, rule
from hotops.ops.cat.plans import Plan
from hotops.ops.cat.problem import problem_of
from hotops.runtime.layouts import fingerprints, matcher
from hotops.runtime.modes import interception, is_plain
from hotops.tuner import state
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.operator import MAX_CHOICES, PYTORCH, Operator
from hotops.tuner.reference import Reference
from hotops.tuner.session import current_watch
from hotops.tuner.settings import current_backend, mode
from hotops.tuner.signature import Signature, dtype_name, near

_ORDINARY = Tensor, torch.nn.Parameter
_LISTS = list, tuple
_UNSEEN: tuple[Any, Any, Any] = None, None, None


class _JoinOperator(Operator[Plan]):
    def __init__(self, stock: Candidate) -> None:
        self.name, self._stock = stock.__name__, stock
        super().__init__()
        self._by_glance: dict[Any, tuple[Any, Any, Any]] = {}
        """An epoch and, for a kernel, its candidate and a test of every input."""

    def stock(self, *args: Any) -> Any:
        return self._stock(args[0], args[1]) if args[2] is None else self._stock(args[0], args[1], out=args[2])

    def __call__(self, tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Any:  # type: ignore[override]
        """A key costs a microsecond an input, so a glance at the ends comes first, in this one frame.

        A glance can mislead. PyTorch is right for any call, but a kernel is taken only once every input has matched.
        """
        if is_dynamo_compiling():
            return self.stock(tensors, dim, out)
        glance = None
        if type(tensors) in _LISTS and tensors and type(dim) is int and current_backend() == "auto":
            first, last = tensors[0], tensors[-1]
            if type(first) in _ORDINARY and type(last) in _ORDINARY:
                try:
                    head, tail, count = first.nbytes, last.nbytes, len(tensors)
                    if head + tail >= rule.MIN_BYTES and count <= rule.MAX_INPUTS:
                        glance = (
                            head, tail, count, dim, first.stride(),
                            first.dtype, first.is_cuda, first.requires_grad, torch.is_grad_enabled(),
                        )  # fmt: skip
                except RuntimeError:  # not a dense tensor
                    pass
                if glance is None:
                    return self._stock(tensors, dim) if out is None else self._stock(tensors, dim, out=out)
                epoch, run, matches = self._by_glance.get(glance, _UNSEEN)
                if epoch == state.epoch and out is None:
                    if run is None:
                        return self._stock(tensors, dim)
                    if not interception() and matches(*tensors):
                        return run(tensors, dim, None)
        return self._choose_and_remember(glance if out is None else None, (tensors, dim, out))(tensors, dim, out)

    def _choose_and_remember(self, glance: object, args: Arguments) -> Candidate:
        choice = self.choose(args)
        if glance is None or choice.epoch != state.epoch:
            return choice.run
        if len(self._by_glance) >= MAX_CHOICES:
            self._by_glance.clear()
        epoch, known, _ = self._by_glance.get(glance, _UNSEEN)
        if choice.run != self.stock:
            if choice.run is not known or epoch != choice.epoch:
                self._by_glance[glance] = choice.epoch, choice.run, matcher(args[0])
        # A hand-over hides every call that looks alike: from a kernel that one has, and from the tuner.
        elif epoch != choice.epoch and mode() == "use" and current_watch() is None:
            self._by_glance[glance] = choice.epoch, None, None
        return choice.run

    def key(self, *args: Any) -> tuple[Any, ...]:
        tensors, dim, out = args
        # The kernels read and write memory as it lies, so a lazy conjugate must not pass for its twin.
        modes = all(map(is_plain, tensors)), torch.is_grad_enabled()
        target = None if out is None else (is_plain(out), out.is_inference(), torch.is_inference_mode_enabled())
        return fingerprints(*tensors, out), type(tensors), type(dim), dim, modes, target

    def problem(self, *args: Any) -> Plan:
        tensors, dim, out = args
        return Plan(problem_of(tensors, dim, out, stacks=self._stock is torch.stack))

    def candidates(self, plan: Plan) -> dict[str, Candidate]:
        return {"triton": partial(autograd.run, plan), PYTORCH: self.stock}

    def prefers_pytorch(self, plan: Plan) -> str | None:
        return rule.reason_to_hand_over(plan)

    def family(self, plan: Plan, signature: Signature) -> tuple[str, str]:
        problem = plan.problem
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

    def reference(self, plan: Plan, baseline: Candidate, device: torch.device) -> Reference:
        problem = plan.problem
        axis = int(problem.dim == 0)
        is_shared = (
            not (problem.has_out or None in problem.lengths or (problem.stacks and axis)) and len(problem.shape) > 1
        )
        return Reference(self.stock, baseline, axis=axis if is_shared else None)


CAT, STACK = _JoinOperator(torch.cat), _JoinOperator(torch.stack)
