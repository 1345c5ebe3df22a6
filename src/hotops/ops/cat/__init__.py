"""Concatenation and stacking."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotops.ops.cat.candidates import INPUTS_A_LAUNCH, STRIDED_TILE, Join
from hotops.ops.cat.plan import Plan, problem_of, strided_axes
from hotops.ops.core.autograd import Needs, Tensors
from hotops.ops.core.library import Lowerable, Lowering
from hotops.runtime import device
from hotops.runtime.layouts import dense_strides, exactly_dense, fingerprints, new_dense
from hotops.runtime.modes import ORDINARY, is_plain
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.dispatch import Guarded
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near

# Microseconds on an H200.
SAVING_A_BYTE = 0.67e-6
"""On the device, where PyTorch is far from the memory's bandwidth."""
DEVICE_LAUNCH = 2

COARSE_KEY_BYTES = 1 << 20
"""Below it, calls of near sizes share a fast key: choosing for each size would take longer than the calls."""

_LISTS = list, tuple


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.cat`."""
    return CAT(tensors, dim, out)


def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.stack`."""
    return STACK(tensors, dim, out)


class Args(NamedTuple):
    tensors: Sequence[Tensor]
    dim: int
    out: Tensor | None


class _Join(Lowerable[Plan]):
    version, Args, mutates = 1, Args, ("out",)

    def __init__(self, function: Candidate) -> None:
        self.name, self._function = function.__name__, function
        super().__init__()

    def reference(self, tensors: Any, dim: Any, out: Any) -> Any:
        return self._function(tensors, dim) if out is None else self._function(tensors, dim, out=out)

    def fast_key(self, args: Arguments) -> Hashable:
        """The first and last inputs alone, as `key` costs a microsecond an input."""
        tensors, dim, out = args
        if type(tensors) not in _LISTS or type(dim) is not int or out is not None:
            return None
        first, last = tensors[0], tensors[-1]
        if type(first) not in ORDINARY or type(last) not in ORDINARY:
            return None
        head, tail = first.nbytes, last.nbytes
        if head + tail < COARSE_KEY_BYTES:
            return (head + tail).bit_length(), len(tensors), dim, first.is_contiguous(), first.is_cuda
        return (
            head, tail, len(tensors), dim, first.stride(), last.is_contiguous(),
            first.dtype, first.is_cuda, first.requires_grad, torch.is_grad_enabled(),
        )  # fmt: skip

    def guarded(self, args: Arguments) -> Guarded:
        return args[0], torch.is_grad_enabled()

    def key(self, *args: Any) -> tuple[Any, ...]:
        tensors, dim, out = args
        # The kernels read and write memory as it lies, so a lazy conjugate must not pass for its twin.
        modes = all(map(is_plain, tensors)), torch.is_grad_enabled()
        target = None if out is None else (is_plain(out), out.is_inference(), torch.is_inference_mode_enabled())
        return fingerprints(*tensors, out), type(tensors), type(dim), dim, modes, target

    def problem(self, *args: Any) -> Plan:
        tensors, dim, out = args
        return Plan(problem_of(tensors, dim, out, stacks=self._function is torch.stack))

    def candidates(self, plan: Plan) -> dict[str, Candidate]:
        return {"triton": Join(plan), PYTORCH: self.reference}

    def prefers_pytorch(self, plan: Plan) -> str | None:
        problem, pairs = plan.problem, zip(plan.pieces, plan.blocks, strict=True)
        if device.interpreting():
            return None
        if plan.conversions:
            return "PyTorch converts as it copies"
        tiled = (strided_axes(problem, piece) for piece, block in pairs if not block)
        if any(axes[0][0] * axes[1][0] < STRIDED_TILE for axes in tiled):
            return "a strided input's densest axes are too short to fill a tile"
        if _pytorch_copies_each(plan):
            return None
        narrowest = min((block.width for block in plan.blocks if block), default=0) * problem.dtype.itemsize
        if plan.layout == "contiguous" and plan.alignment >= 4 and (narrowest >= 32 or problem.dim == 0):
            return "PyTorch is near the floor here"
        launches = (len(plan.pieces) - 1) // INPUTS_A_LAUNCH + plan.blocks.count(None)
        return "PyTorch takes fewer launches for so few bytes" if self.saving(plan) < DEVICE_LAUNCH * launches else None

    def saving(self, plan: Plan) -> float:
        return SAVING_A_BYTE * plan.problem.nbytes

    def host_work(self, plan: Plan, candidate: str) -> Work:
        """Backward only takes views."""
        inputs, strided = len(plan.pieces), plan.blocks.count(None)
        spared = (inputs - 1) * _pytorch_copies_each(plan)
        return Work(plan.problem.differentiable, strided, backward_launches=-1, listed=inputs + 1, copies=spared)

    def family(self, plan: Plan, signature: Signature) -> list[str]:
        problem = plan.problem
        dtypes = " and ".join(sorted({dtype_name(dtype) for dtype in (*problem.dtypes, problem.dtype)}))
        kind = [f"~{near(len(problem.lengths))} inputs", f"axis {problem.dim} of {len(problem.shape)}", dtypes]
        kind += [plan.layout, f"{plan.alignment}-byte aligned", "out" * problem.has_out]
        rows = plan.matrix.rows if plan.matrix else 1
        return [*kind, "grad" * problem.differentiable, f"~{near(rows)} rows of ~{near(problem.nbytes // rows)} bytes"]

    def made_realistic(self, args: Arguments) -> Arguments:
        for seed, each in enumerate(args[0]):
            if not (each.is_floating_point() or each.is_complex()) and 0 not in each.stride():
                noise = torch.rand(
                    each.shape, generator=torch.Generator(each.device).manual_seed(seed), device=each.device
                )
                each.copy_(noise > 0.5 if each.dtype is torch.bool else noise * 100)
        return args

    def checker(self, plan: Plan, baseline: Candidate, device: torch.device) -> Checker:
        problem = plan.problem
        axis = int(problem.dim == 0)
        is_shared = (
            not (problem.has_out or None in problem.lengths or (problem.stacks and axis)) and len(problem.shape) > 1
        )
        return Checker(self.reference, baseline, axis=axis if is_shared else None)

    def may_lower(self, *args: Any) -> bool:
        return args[2] is None

    def lowered(self, plan: Plan, candidate: str, *args: Any) -> Any:
        problem = plan.problem
        is_contiguous = problem.strides == dense_strides(problem.shape, True)
        is_dense = is_contiguous or problem.strides == dense_strides(problem.shape, False)
        if not is_dense or None in problem.lengths or len(set(problem.dtypes)) > 1:
            return self.reference(*args)
        return _Lowering(problem.dim, problem.stacks, is_contiguous)(*args[0])


def _pytorch_copies_each(plan: Plan) -> bool:
    """Its batched kernel takes one dtype and up to 4 dimensions."""
    return len(plan.problem.shape) > 4 or len(set(plan.problem.dtypes)) > 1


@dataclass(frozen=True)
class _Lowering(Lowering, called="join"):
    dim: int
    stacks: bool
    is_contiguous: bool

    def compute(self, *inputs: Tensor) -> list[Tensor]:
        with torch.no_grad():
            joined = (STACK if self.stacks else CAT)(inputs, self.dim, None)
        return [exactly_dense(joined, self.is_contiguous)]

    def meta(self, *inputs: Tensor) -> list[Tensor]:
        shape = (torch.stack if self.stacks else torch.cat)(inputs, self.dim).shape
        return [new_dense(inputs[0], shape, self.is_contiguous)]

    def saved(self, inputs: Tensors, results: list[Tensor]) -> Tensors:
        """Empty tensors that carry the inputs' lengths, which may be symbolic."""
        return () if self.stacks else [each.new_empty(each.shape[self.dim], 0) for each in inputs]

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor) -> Tensors:
        if self.stacks:
            return grad.unbind(self.dim)
        return grad.split_with_sizes([each.shape[0] for each in saved[:-1]], self.dim)


CAT, STACK = _Join(torch.cat), _Join(torch.stack)
