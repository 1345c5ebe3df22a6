"""Where Dynamo's model of Python's own types differs from Python: containers, numbers and text."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables import ConstantVariable, lazy, misc

from hotops.runtime.tracing import changes
from hotops.runtime.tracing.opaque import leave_to_python

_BLIND_TO_ORDER = "CONTAINS_OP", "STORE_FAST", "STORE_DEREF", "JUMP_FORWARD", "POP_JUMP_", "TO_BOOL", "UNARY_NOT"
_IN_PLACE = range(13, 26)
"""BINARY_OP's arguments, from `+=` to `^=`."""
_HAS_SPEC = 4
_MUTABLE = list, dict, set, deque


def is_modelled_loosely(instruction: str, arg: int, stack: list[Any]) -> bool:
    if instruction == "CONTAINS_OP":  # Python tries identity, and then the truth of `==`
        return isinstance(stack[-2], variables.TensorVariable) and isinstance(stack[-1], variables.BaseListVariable)
    if instruction == "DICT_MERGE":  # a keyword given twice is an error
        old, new = (getattr(each.realize(), "items", None) for each in (stack[-arg - 1], stack[-1]))
        return isinstance(old, dict) and bool(old) and isinstance(new, dict) and not old.keys().isdisjoint(new)
    if instruction.startswith("INPLACE_") or (instruction == "BINARY_OP" and arg in _IN_PLACE):  # it may get a copy
        target = stack[-2].realize()
        is_addition = instruction == "INPLACE_ADD" or arg == _IN_PLACE.start
        is_plain = is_addition and type(target) is variables.ListVariable and not target.source
        return isinstance(target, changes.HOLDERS) and not is_plain and issubclass(target.python_type(), _MUTABLE)
    if instruction == "STORE_SUBSCR" and isinstance(table := stack[-2].realize(), variables.ConstDictVariable):
        old = table.maybe_getitem_const(stack[-1].realize()) if stack[-1].is_python_constant() else None
        return old is not None and any(_is_yet_to_give(each, old) for each in stack)
    if instruction == "FORMAT_WITH_SPEC" or (instruction == "FORMAT_VALUE" and arg & _HAS_SPEC):
        return isinstance(stack[-2].realize(), variables.SymNodeVariable)
    return False


def backwards(items: list[Any]) -> object:
    """Traced in place of `reversed`, for which Dynamo copies the list."""

    def down_from(index: int) -> object:
        while 0 <= index < items.__len__():
            yield items[index]
            index -= 1

    return down_from(items.__len__() - 1)


def is_mutable_literal(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(is_mutable_literal, value))
    return type(value) in (list, set) and ConstantVariable.is_literal(value)


def is_set(variable: Any) -> bool:
    return issubclass(_peek(variable), set | frozenset | variables.SetVariable)


def may_see_its_order(tx: Any) -> bool:
    """Of the next instruction, and the set on top of the stack."""
    if tx.instruction_pointer is None or tx.output.should_exit:
        return False
    following = tx.instructions[tx.instruction_pointer]
    if following.opname in ("CALL", "PRECALL", "CALL_FUNCTION") and following.arg == 1:
        callee = next(each for each in reversed(tx.stack[:-1]) if _peek(each) is not misc.NullVariable)
        return callee_of(callee.realize()) not in (len, max, min, bool, set, frozenset)
    return not following.opname.startswith(_BLIND_TO_ORDER)


def mixes_types(args: list[Any]) -> bool:
    numbers = [each.realize() for each in (args[0].items if isinstance(args[0], variables.BaseListVariable) else args)]
    is_symbolic = any(isinstance(each, variables.SymNodeVariable) for each in numbers)
    return is_symbolic and len({each.python_type() for each in numbers}) > 1


def format_text(make: Callable[..., None], text: Any, template: str, args: Any, keywords: Any, **options: Any) -> None:
    """Dynamo formats after the graph has run, when a tensor may have other values."""
    if not all(_is_text(each) or is_plain_data(each) for each in (*args, *keywords.values())):
        leave_to_python("formatting a tensor or an object")
    make(text, template, args, keywords, **options)


def is_plain_data(variable: Any) -> bool:
    if isinstance(variable, variables.BaseListVariable):
        return all(map(is_plain_data, variable.items))
    if isinstance(variable, variables.SetVariable):
        return all(is_plain_data(each.vt) for each in variable.items)
    return isinstance(variable, ConstantVariable | variables.SymNodeVariable)


def is_container(variable: Any) -> bool:
    return isinstance(variable, variables.BaseListVariable | variables.ConstDictVariable) or is_plain_data(variable)


def callee_of(function: Any) -> Any:
    if type(function).__name__.endswith("BuiltinVariable"):  # torch 2.14 has a class for each of several
        return function.as_python_constant()
    return next((vars(function)[each] for each in ("fn", "value") if each in vars(function)), None)


def _is_yet_to_give(iterator: Any, value: Any) -> bool:
    """torch 2.11 goes through a copy of a dictionary's values."""
    items = iterator.items[iterator.index :] if issubclass(type(iterator), variables.ListIteratorVariable) else []
    pairs = (each.items if type(each) is variables.TupleVariable else [each] for each in items)
    return any(each is value for pair in pairs for each in pair)


def _is_text(variable: Any) -> bool:
    return issubclass(_peek(variable), misc.StringFormatVariable | lazy.LazySymNodeFormatString)


def _peek(variable: Any) -> type:
    """The class of a value, or of Dynamo's model of it. Making that model would guard on the value."""
    if not issubclass(type(variable), lazy.LazyVariableTracker):
        return type(variable)
    return type(variable.realize()) if variable.is_realized() else variable.peek_type()
