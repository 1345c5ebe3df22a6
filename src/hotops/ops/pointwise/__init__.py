"""A region of pointwise operators with broadcasting, casts and sums, as one generated kernel in each direction.

| Module | Job |
|---|---|
| `operators` | The table of formulas and derivatives |
| `program` | A region as text, and in PyTorch's operators |
| `plan` | Its values' shapes, strides and dtypes |
| `derivation` | Forward and backward as lines of code, and what to save |
| `candidates` | A `core.codegen.Pass` for each of those |

Values stay in float32 between steps, and only a cast rounds them. Sums are added in a fixed order.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.activations import TIE
from hotops.ops.core.codegen import MIN_TILE, TILES
from hotops.ops.core.contract import Op, optional
from hotops.ops.pointwise.candidates import Region
from hotops.ops.pointwise.operators import OPERATORS
from hotops.ops.pointwise.plan import Problem, problem_of
from hotops.ops.pointwise.program import Args, Step, parsed
from hotops.runtime.device import interpreting
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import any_autocast, autocast_dtype
from hotops.tuner import host_cost
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.host_cost import Work
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, dtype_name, near


class _Pointwise(Op[Problem]):
    name, version = "pointwise", 1
    Args = Args
    takes_images = False

    def reference(self, inputs: Any, program: str, numbers: Any, volatile: Any, spent: Any) -> Any:
        return parsed(program).run(inputs, numbers, spent)

    def exact(self, *args: Any) -> Any:
        return parsed(args[1]).run(args[0], args[2], rounds=False)

    def describe(self, *args: Any) -> str:
        return parsed(args[1]).name

    def source(self, *args: Any) -> str:
        return Region(self.problem(*args), TILES["triton"]).source()

    def key(self, *args: Any) -> Hashable:
        inputs = args[0]
        return fingerprints(*inputs), args[1:4], torch.is_grad_enabled(), any_autocast() and autocast_dtype(inputs[0])

    def problem(self, *args: Any) -> Problem:
        return problem_of(Args(*args))

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {**{name: Region(problem, tiles) for name, tiles in TILES.items()}, PYTORCH: self.reference}

    def prefers_pytorch(self, problem: Problem) -> str | None:
        sizes, _ = problem.space.folded(problem.tensors)
        is_sparse = len(sizes) == 3 and sizes[1] * sizes[2] < MIN_TILE and not interpreting()
        return "a sample has too few elements to fill a tile" if is_sparse else None

    def saving(self, problem: Problem) -> float:
        """The passes that PyTorch makes beyond ours. Its kernels for a single step are taken to be a third slower."""
        steps, ours = problem.program.steps, problem.whole_bytes([*problem.inputs, *problem.results])
        theirs = sum(problem.whole_bytes([*step.operands, step.result]) for step in steps)
        spared = max(theirs - ours, theirs / 3) * (1 + bool(problem.needs_grad))
        sums = sum(name in problem.needs_grad and not problem.is_whole(name) for name in problem.inputs)
        spared += 2 * problem.whole_bytes(_forks(problem)) + sums * problem.whole_bytes(problem.program.outputs[:1])
        return spared / host_cost.BYTES_A_MICROSECOND

    def host_work(self, problem: Problem, candidate: str) -> Work:
        """At each fork, autograd has a sum of gradients less to launch."""
        replaced = len(problem.program.steps) - 1
        return Work(bool(problem.needs_grad), 1, replaced, backward_launches=1 - len(_forks(problem)))

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        (*outer, width), _ = problem.space.folded(problem.tensors)
        kinds = (
            f"{dtype_name(form.dtype)}{list(form.axes)}" + " grad" * (name in problem.needs_grad)
            for name, form in zip(problem.inputs, problem.tensors, strict=False)
        )
        size = f"{width} wide, ~{near(math.prod(outer))} rows" if outer else f"~{near(width)} elements"
        return [str(problem.program), *kinds, f"order {list(problem.space.order)}", size]

    def made_realistic(self, args: Arguments) -> Arguments:
        """A trial calls its candidates again and again on the same inputs, so none is spent."""
        return Args(*args)._replace(spent=())

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        def near_kinks(inputs: Any, _program: str, numbers: Any, *_: Any) -> Tensor:
            found = [torch.zeros((), dtype=torch.bool, device=device)]

            def watch(step: Step, operands: list[Any], _: Tensor) -> None:
                rounding = max(TIE, torch.finfo(problem.forms[step.result].dtype).eps)
                for kink in operands[1:] if step.operator == "hardtanh" else OPERATORS[step.operator].kinks:
                    found[0] = found[0] | ((operands[0] - kink).abs() < rounding * (1 + abs(kink)))

            problem.program.run(inputs, numbers, rounds=False, watch=watch)
            return found[0]

        is_elementwise = all(map(problem.is_whole, problem.program.outputs))
        return Checker(self.exact, baseline, axis=None, ill_conditioned=near_kinks if is_elementwise else None)


def _forks(problem: Problem) -> list[str]:
    """A value for each addition of gradients that autograd is spared."""
    seen = [name for step in problem.program.steps for name in step.operands]
    outputs = problem.program.outputs
    return [name for i, name in enumerate(outputs) if name in (*seen, *outputs[:i]) and problem.needs_grad]


POINTWISE = optional(_Pointwise())
