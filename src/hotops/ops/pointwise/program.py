"""A region as a line of text, which results files can store, and what that means in PyTorch's operators.

    t0 = mul(x0, k0); t1 = add_(t0, x1); t2 = mean(t1, (2, 3), True); return t1, t1, t2

`x0` is the first input, and `k0` the first number. A literal is a step's setting, and an underscore marks a step in
place. A value is returned once for each of its users, so that their gradients arrive apart and are added in the kernel.
An input may be returned for the same reason.
"""

import ast
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hotops.ops.pointwise.operators import CASTS, OPERATORS, REDUCTIONS

MAX_OPERANDS = 64
INPUTS, NUMBERS = ([f"{kind}{i}" for i in range(MAX_OPERANDS)] for kind in "xk")
_STEP = re.compile(r"(t\d+) = (\w+?)(_?)\(((?:[xkt]\d+(?:, )?)+)((?:[\d(), ]|True|False)*)\)")


class Args(NamedTuple):
    inputs: Sequence[Tensor]
    program: str
    numbers: tuple[float, ...] = ()
    volatile: tuple[str, ...] = ()
    """The inputs and outputs that the caller might overwrite before backward, if PyTorch has not saved them."""
    spent: tuple[str, ...] = ()
    """The inputs that nothing reads afterwards, and so may be overwritten."""


class Step(NamedTuple):
    result: str
    operator: str
    operands: tuple[str, ...]
    settings: tuple[Any, ...] = ()
    in_place: bool = False

    def __str__(self) -> str:
        arguments = ", ".join([*self.operands, *map(repr, self.settings)])
        return f"{self.result} = {self.operator}{'_' * self.in_place}({arguments})"


class Program:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[str]) -> None:
        self.steps, self.outputs = tuple(steps), tuple(outputs)
        self.sums = {step.result for step in steps if step.operator in REDUCTIONS}
        self.norms = {step.result for step in steps if step.operator == "norm"}
        last_readers = {name: step for step in steps for name in step.operands if name not in outputs}
        self._dead_after = [[name for name, last in last_readers.items() if last is step] for step in steps]

    def __str__(self) -> str:
        return "; ".join([*map(str, self.steps), f"return {', '.join(self.outputs)}"])

    @property
    def name(self) -> str:
        """For a report."""
        forks = len(self.outputs) > len(set(self.outputs)) or any(each in INPUTS for each in self.outputs)
        return "+".join([*(step.operator for step in self.steps), *["fork"] * forks])

    @property
    def trunk(self) -> set[str]:
        """The values that every output depends on. Any backward passes through their steps."""
        sources: dict[str, set[str]] = {name: set() for name in (*INPUTS, *NUMBERS)}
        for step in self.steps:
            sources[step.result] = {step.result}.union(*map(sources.__getitem__, step.operands))
        return set.intersection(*map(sources.__getitem__, self.outputs))

    def run(
        self, inputs: Sequence[Tensor], numbers: Sequence[float], spent: Collection[str] = (), *, rounds: bool = True,
        watch: Callable[[Step, list[Any], Tensor], object] | None = None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """`watch` gets each step, with its operands and its result."""
        values: dict[str, Any] = dict(zip(INPUTS, inputs, strict=False))
        values.update(zip(NUMBERS, numbers, strict=False))
        for step, dead in zip(self.steps, self._dead_after, strict=True):
            result, name, names, settings, in_place = step
            operands = [values[each] for each in names]
            run: Any = OPERATORS[name].run_in_place if in_place else OPERATORS[name].run
            if in_place and names[0][0] == "x" and names[0] not in spent:
                operands[0] = operands[0].clone()
            values[result] = run(*operands, *settings) if rounds or name not in CASTS else operands[0].clone()
            if watch:
                watch(step, operands, values[result])
            for each in dead:
                del values[each]
        return tuple([values[each] for each in self.outputs])


@functools.cache
def parsed(text: str) -> Program:
    """Raises ValueError for all but a program. Only its names reach generated code, and those are checked here."""
    steps, defined = list[Step](), {*INPUTS, *NUMBERS}
    *statements, last = text.split("; ")
    for statement in statements:
        found = _STEP.fullmatch(statement)
        operator = found and OPERATORS.get(found[2])
        if not (found and operator and found[1] == f"t{len(steps)}" and (operator.run_in_place or not found[3])):
            raise ValueError(f"{statement!r} is not a step")
        operands, in_place = tuple(re.findall(r"\w+", found[4])), bool(found[3])
        if len(operands) != len(operator.derivatives) or not defined.issuperset(operands):
            raise ValueError(f"{statement!r} has an unknown value, or the wrong count of operands")
        try:
            steps.append(Step(found[1], found[2], operands, tuple(ast.literal_eval(f"[{found[5]}]")), in_place))
        except SyntaxError:
            raise ValueError(f"{statement!r} has unknown settings") from None
        defined = (defined | {found[1]}) - set(operands[:in_place])
    outputs = last.removeprefix("return ").split(", ")
    if not (defined - set(NUMBERS)).issuperset(outputs):
        raise ValueError(f"{last!r} has an unknown value")
    return Program(steps, outputs)
