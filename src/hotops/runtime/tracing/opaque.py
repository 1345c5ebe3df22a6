"""Values that a trace may only pass on, and the graph break that leaves a step to Python."""

import inspect
import types
from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo import exc
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import BaseListVariable, TensorVariable, VariableTracker

_BINARY = "BINARY_", "INPLACE_", "IS_OP"
_UNARY = "UNARY_", "POP_JUMP_", "JUMP_IF_", "TO_BOOL", "GET_ITER", "UNPACK_", "LIST_EXTEND", "DICT_", "MATCH_"
_ARITHMETIC = 0, 5, 10, 11, 13, 18, 23, 24
"""BINARY_OP's arguments for `+`, `*`, `-` and `/`, and for the same in place."""


class Opaque(VariableTracker):
    """A value that a trace may only pass on."""

    def __init__(self, kind: type, number: float | None = None, **options: Any) -> None:
        """`number` is the value of a NumPy float64."""
        super().__init__(**options)
        self.kind, self.number = kind, number

    @classmethod
    def of(cls, value: Any, source: Any) -> "Opaque":
        kind = type(value)
        is_number = (kind.__module__, kind.__name__) == ("numpy", "float64")
        return cls(kind, float(value) if is_number else None, source=source)


def leave_to_python(why: str) -> NoReturn:
    exc.unimplemented(gb_type="hotops runs it as Python", context=why, explanation=why, hints=[])


def is_opaque(variable: Any) -> bool:
    """`isinstance` would answer for a number or a string without asking the rules."""
    return isinstance(variable.realize(), Opaque)


def _holds_opaque(variable: Any) -> bool:
    value = variable.realize()
    return any(map(_holds_opaque, value.items)) if isinstance(value, BaseListVariable) else isinstance(value, Opaque)


def reveal_numbers(tx: Any, instruction: Any) -> None:
    """In arithmetic with a tensor, a gain such as `np.sqrt(2)` is no different from a float."""
    if instruction.opname != "BINARY_OP" or instruction.arg not in _ARITHMETIC:
        return
    for place, other in ((-1, -2), (-2, -1)):
        value = tx.stack[place].realize()
        if type(value) is Opaque and value.number is not None and type(tx.stack[other].realize()) is TensorVariable:
            assert value.source
            source = CallFunctionNoArgsSource(AttrSource(value.source, "item"))
            tx.stack[place] = VariableTracker.build(tx, value.number, source)


def looks_into_opaque(instruction: str, arg: int, stack: list[Any]) -> bool:
    if instruction.endswith("_SLICE"):  # Dynamo would take its own model of a bound for the bound
        return any(map(is_opaque, stack[-(arg if instruction == "BUILD_SLICE" else 2) :]))
    if instruction in ("COMPARE_OP", "CONTAINS_OP"):
        return any(map(_holds_opaque, stack[-2:]))
    operands = stack[-2:] if instruction.startswith(_BINARY) else stack[-1:] if instruction.startswith(_UNARY) else []
    if instruction == "IS_OP" and any(each.realize().is_constant_none() for each in operands):
        return False  # its type is guarded
    return any(map(is_opaque, operands))


def load_method_of_opaque(load: Callable[..., None], tx: Any, attribute: Any) -> None:
    """Looking a method up has no effect, so the break can wait for the call, after which tracing resumes."""
    owner, name = tx.stack[-1], getattr(attribute, "argval", attribute)
    if not isinstance(owner, Opaque):
        return load(tx, attribute)
    assert owner.source
    if not isinstance(inspect.getattr_static(owner.kind, name, None), types.FunctionType | types.MethodDescriptorType):
        leave_to_python(f"an attribute of a {owner.kind.__name__}")
    tx.stack[-1] = Opaque(types.MethodType, source=AttrSource(owner.source, name))
