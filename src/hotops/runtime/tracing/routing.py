"""Rewrites a function's bytecode so that each call `f(...)` is `router[f](...)`, and changes nothing else.

That is how layers get their graphs when untraced Python calls them, with no trace left on the layers or their classes.
"""

import copy
import re
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any
from unittest.mock import patch

from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo.bytecode_transformation import Instruction, create_instruction
from torch._dynamo.convert_frame import compile_lock

RESUME_PREFIX = "torch_dynamo_resume_in_"
"""Of the name of a function that goes on after a graph break."""

_NULL_IS_BELOW = (3, 11) <= sys.version_info < (3, 13)
"""A call's callee has a slot for `self` or NULL beside it on the stack, from Python 3.11 on."""
_NULL_IS_ABOVE = sys.version_info >= (3, 13)
_HEADROOM = 4
"""Stack slots that a subscript may take. Python 3.10 swaps deep values through a list."""
_COMPREHENSIONS = "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"


class Router:
    def __init__(self, route: Callable[[Any], Any]) -> None:
        self._any = _subscriptable(route)
        # Before 3.13, applying a decorator looks like calling the function that it decorates, with no arguments.
        self._methods = _subscriptable(lambda callee: route(callee) if type(callee) is MethodType else callee)
        self._routed: dict[int, CodeType] = {}

    def routed(self, code: CodeType) -> CodeType:
        if id(code) not in self._routed:
            instructions = bytecode._cached_cleaned_instructions.__wrapped__(code, True)  # its cache hashes constants
            self._routed[id(code)] = _assemble(self._rewritten(list(instructions), code), code)
            weakref.finalize(code, self._routed.pop, id(code), None).atexit = False
        return self._routed[id(code)]

    def _rewritten(self, instructions: list[Instruction], code: CodeType) -> list[Instruction]:
        def nested(value: object) -> object:
            """These are called with no arguments, or by no instruction of ours."""
            is_hidden = isinstance(value, CodeType) and (
                value.co_name in _COMPREHENSIONS or code.co_name == "_call_impl"
            )
            return self.routed(value) if is_hidden and isinstance(value, CodeType) else value

        if sys.version_info < (3, 11):
            bytecode.remove_load_call_method(instructions)
        rewritten = []
        calls = [_call_begun_at(instructions, i) for i in range(len(instructions))]
        for old, call in zip(instructions, calls, strict=True):
            if old.opname == "LOAD_CONST" and nested(old.argval) is not old.argval:
                new = [create_instruction("LOAD_CONST", argval=nested(old.argval))]
            elif call:
                router = self._methods if _NULL_IS_BELOW and call.opname == "CALL" and not call.arg else self._any
                new = [*_subscript_at(_callee_depth(call), router), copy.copy(old)]
            else:
                new = _binding_methods(old)
            rewritten += bytecode.overwrite_instruction(old, new) if new else [old]
        for each in rewritten:
            if entry := each.exn_tab_entry:  # a range for each instruction, which none of the above can have spoilt
                each.exn_tab_entry = bytecode.InstructionExnTabEntry(each, each, entry.target, entry.depth, entry.lasti)
        return rewritten


def _subscriptable(function: Callable[[Any], Any]) -> object:
    """A subscript is the same two operands in every release of Python, where a call is not."""
    return type("Router", (), {"__getitem__": staticmethod(function)})()


def with_code(function: FunctionType, code: CodeType) -> FunctionType:
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _assemble(instructions: list[Instruction], like: CodeType) -> CodeType:
    """Dynamo's assembler cannot size a generator's stack, and forgets the offsets of its last EXTENDED_ARGs."""
    extend = bytecode.fix_extended_args

    def extend_with_offsets(instructions: list[Instruction]) -> int:
        added = extend(instructions)
        bytecode.update_offsets(instructions)
        return added

    keys = bytecode.get_code_keys()
    options = {key: getattr(like, key) for key in keys}
    options["co_name"] = re.sub(rf"{RESUME_PREFIX}(.*)_at_\d+", r"\1", like.co_name)  # logs and tracebacks show it
    mended: Any = {
        "fix_extended_args": extend_with_offsets,
        "stacksize_analysis": lambda _: like.co_stacksize + _HEADROOM,
    }
    with compile_lock, patch.multiple(bytecode, **mended):
        return bytecode.clean_and_assemble_instructions(instructions, keys, options)[1]


def _call_begun_at(instructions: list[Instruction], i: int) -> Instruction | None:
    """Nothing may come between a call and its prefixes."""
    prefixes = "KW_NAMES", "PRECALL"
    if i and instructions[i - 1].opname in prefixes:
        return None
    last = next(each for each in instructions[i : i + 3] if each.opname not in prefixes)
    return last if last.opname in ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX") else None


def _callee_depth(call: Instruction) -> int:
    count = call.arg or 0
    if call.opname == "CALL_FUNCTION_EX":
        count = 2 if sys.version_info >= (3, 14) else 1 + (count & 1)
    return 1 + _NULL_IS_ABOVE + count + call.opname.endswith("_KW")


def _subscript_at(depth: int, container: object) -> list[Instruction]:
    def swap(depth: int) -> list[Instruction]:
        return bytecode.create_swap(depth) if depth > 1 else []

    load = create_instruction("LOAD_CONST", argval=container)
    return [*swap(depth), load, *swap(2), bytecode.create_binary_subscr(), *swap(depth)]


def _binding_methods(load: Instruction) -> list[Instruction]:
    """In place of an instruction that leaves a method unbound for the call after it. Empty for any other."""
    arg = load.arg or 0
    if load.opname == "LOAD_METHOD":
        plain = create_instruction("LOAD_ATTR", argval=load.argval)
    elif sys.version_info >= (3, 12) and load.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and arg & 1:
        plain = create_instruction(load.opname, arg=arg & ~1, argval=load.argval)
    else:
        return []
    return [plain, create_instruction("PUSH_NULL"), *(bytecode.create_swap(2) if _NULL_IS_BELOW else [])]
