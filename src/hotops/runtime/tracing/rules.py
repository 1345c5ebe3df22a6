"""Has Dynamo break the graph at whatever is not `known`, and before any effect on Python's state.

A graph then holds only tensor operators, with no handler around them. So if one raises, the error and all that has
happened before it are as in stock PyTorch. The one effect that waits for the graph is that of `known.WEIGHT_HOOKS`.
"""

import dis
import inspect
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._dynamo import exc, symbolic_convert, utils, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, VariableTracker, base, builder, ctx_manager, functions, misc
from torch._dynamo.variables.builder import VariableBuilder

from hotops.runtime import dynamo, memory, patches, quiet, switches
from hotops.runtime.tracing import changes, fakes, gaps, known, likeness, tensors
from hotops.runtime.tracing.changes import Bindings, Read, Volatility, guard_on_keys
from hotops.runtime.tracing.opaque import (
    Opaque,
    is_opaque,
    leave_to_python,
    load_method_of_opaque,
    looks_into_opaque,
    reveal_numbers,
)
from hotops.runtime.tracing.warners import Warners

_MODES = (
    ctx_manager.GradModeVariable,
    ctx_manager.AutocastModeVariable,
    ctx_manager.NullContextVariable,
    ctx_manager.TorchFunctionDisableVariable,
)
_STORES = "STORE_ATTR", "STORE_GLOBAL"
_SWITCHES = "set_grad_enabled", "_set_grad_enabled", "set_autocast_enabled", "set_autocast_dtype"
_HOOKS = "_forward_pre_hooks", "_forward_hooks"
_CONTROL_FLOW = exc.TorchDynamoException, symbolic_convert.ReturnValueOp, symbolic_convert.YieldValueOp


class Rules:
    """In force for one trace, of which they keep notes."""

    def __init__(self, volatility: Volatility, volatile_lines: set[Hashable]) -> None:
        self.reads: dict[str, Read] = {}
        self.is_provisional = False
        """Whether the graph broke at something that will be gone by the next call."""
        self._has_branched = self._changes_state = False
        self._volatility, self._volatile_lines = volatility, volatile_lines
        self._classes: set[type] = set()
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._missing: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._names = {"forward", "_call_impl"}
        self._asks_about_groups = False
        self._likeness = likeness.Likeness()

    def bindings(self) -> Bindings:
        modules, missing = self._namespaces.values(), self._missing.values()
        return Bindings(self._classes, modules, self._names, missing, self._asks_about_groups)

    def may_fill_a_cache(self, code: types.CodeType) -> bool:
        """Whether the traced function may take another way if it is called again."""
        stores = (
            each.opname == "STORE_SUBSCR" or (each.opname in _STORES and each.argval in self._names)
            for each in dis.get_instructions(code)
        )
        return self.is_provisional or (self._has_branched and (self._changes_state or any(stores)))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        warners = Warners()
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (VariableBuilder, "_wrap", self._read),
            (VariableBuilder, "mark_static_input", lambda *_, **__: None),  # it would leave an attribute on each weight
            (InstructionTranslatorBase, "_load_attr", load_method_of_opaque),
            (InstructionTranslatorBase, "call_function", self._call),
            (InstructionTranslator, "should_compile_partial_graph", self._may_resume),
            (InstructionTranslatorBase, "is_non_empty_graph", lambda _, tx: utils.count_calls(tx.output.graph) > 0),
            (symbolic_convert.InliningInstructionTranslator, "build_inline_tracer", _inline),
            (SideEffects, "check_allowed_side_effect", self._mutate),
            (variables.TensorVariable, "call_method", _call_tensor_method),
            (variables.ConstDictVariable, "install_dict_keys_match_guard", changes.guard_on_order_too),
            (changes.KEY, "__init__", changes.Keys().note),
            (ctx_manager.AutocastModeVariable, "enter", _enter_autocast),
            (ctx_manager.GradModeVariable, "enter", _enter_grad_mode),
            # It would outlive a break as `set_grad_enabled`, which switches as soon as it is made.
            (ctx_manager.GradModeVariable, "module_name", lambda *_: switches.__name__),
            (ctx_manager.GradModeVariable, "fn_name", lambda *_: switches.grad_mode.__name__),
            (misc.AutogradFunctionVariable, "call_apply", tensors.apply_function),
            (misc.StringFormatVariable, "__init__", gaps.format_text),
            (functions.LocalGeneratorObjectVariable, "reconstruct", lambda *_: leave_to_python("a live generator")),
            (variables.ListIteratorVariable, "reconstruct", lambda *_: leave_to_python("a live iterator")),
            (OutputGraph, "remove_node", tensors.remove_unless_it_may_raise),
            (builder, "_automatic_dynamic", tensors.without_demands),
            (utils, "run_node", partial(tensors.run_fake, fakes.Results())),
            (utils, "run_node", warners.run),
        ]
        with quiet.ignoring_warnings(warners.hear), ExitStack() as undo:
            for owner, name, wrapper in wrappers:
                undo.enter_context(patch.object(owner, name, _around(getattr(owner, name), wrapper)))
            for cls in _with_subclasses(InstructionTranslatorBase):
                table = [handler and partial(self._execute, handler) for handler in cls.dispatch_table]
                undo.enter_context(patch.object(cls, "dispatch_table", table))
            yield

    def _read(self, wrap: Callable[..., Any], reader: Any, value: Any) -> Any:
        """Every value from outside the trace comes through here."""
        kind, name, tx = type(value), reader.source.name, InstructionTranslator.current_tx().output.current_tx
        if kind is patches.Switch:  # a guard would find the replacement there
            return Opaque.of(value, reader.source)
        line: Any = tx.f_code.co_filename, tx.lineno, kind
        if line in self._volatile_lines:  # a caller's trace has just found it so
            self._volatility.sources.add(name)
        if value is None or (known.is_value(value) and name not in self._volatility.sources):  # no `Opaque` is None
            variable = wrap(reader, value)
            if kind is not types.FunctionType or known.is_substituted(value) or _is_inlined(variable):
                self._classes.add(value if issubclass(kind, type) else kind)
                if issubclass(kind, types.ModuleType):
                    self._namespaces[id(vars(value))] = vars(value)
                if kind not in (float, tuple) or not _is_pytorchs(tx):  # spares a guard for each size and rate
                    changes.guard_beyond_equality(reader.source, value)
                self.reads[name] = Read(name, line, variable)
                return variable
        reader.install_guards(GuardBuilder.TYPE_MATCH)
        return Opaque.of(value, reader.source)

    def _execute(self, handler: Callable[..., None], tx: Any, instruction: Any) -> None:
        dynamo.interruption.get()()
        name, module = instruction.opname, _module(tx)
        self._has_branched |= name.startswith("POP_JUMP_") and tx is tx.output.root_tx
        if not module.startswith("torch."):
            self._likeness.spoil()
        if not module.startswith("torch._dynamo.") and _is_in_try(tx, instruction):
            leave_to_python("a try block")
        if name in ("BEFORE_WITH", "SETUP_WITH", "LOAD_SPECIAL") and not isinstance(tx.stack[-1], _MODES):
            leave_to_python("a context manager")
        if name == "STORE_ATTR" and isinstance(tx.stack[-1], variables.TensorVariable):
            leave_to_python("setting a tensor's attribute")
        if name == "STORE_ATTR" and instruction.argval == "__dict__":
            leave_to_python("replacing an object's __dict__")
        reveal_numbers(tx, instruction)
        if looks_into_opaque(name, instruction.arg, tx.stack):
            leave_to_python("a value that the trace cannot see into")
        if gaps.is_modelled_loosely(name, instruction.arg, tx.stack):
            leave_to_python("an instruction that Dynamo models loosely")
        if name in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            changes.guard_on_identities(name, *(each.realize() for each in tx.stack[-2:]))
        if name == "IMPORT_NAME" and not _is_pytorchs(tx) and instruction.argval.partition(".")[0] != "torch":
            leave_to_python("an import")
        if name == "LOAD_GLOBAL":
            if not _is_pytorchs(tx):
                self._note_if_missing(tx.f_globals, instruction.argval)
            self._namespaces[id(tx.f_globals)] = tx.f_globals
            self._note(instruction.argval)
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            self._note(instruction.argval)
            if name != "LOAD_SUPER_ATTR":
                _check_attribute(tx, tx.stack[-1], instruction.argval)
        _errors_left_to_python(handler, tx, instruction)
        if tx.stack and gaps.is_set(tx.stack[-1]) and not module.startswith("torch.") and gaps.may_see_its_order(tx):
            leave_to_python("a set, which Dynamo would go through in the order of insertion")

    def _may_resume(self, may_resume: Callable[[Any], bool], tx: Any) -> bool:
        """In a loop, Dynamo would give up the whole function, or resume with a copy of the iterator.

        It resumes a `with` by entering it again, which would undo a switch made inside.
        """
        may_switch = tx.block_stack and not self._names.isdisjoint(_SWITCHES)
        return may_resume(tx) and not (may_switch or _is_in_loop(tx))

    def _mutate(self, check: Callable[..., Any], effects: Any, item: Any) -> Any:
        """Dynamo would make the change after the graph has run, and not at all if the graph raises."""
        if isinstance(item.mutation_type, base.ValueMutationExisting | base.AttributeMutationExisting):
            output = InstructionTranslator.current_tx().output
            # A checkpoint's recomputation ends early by raising, and must have set the weight by then.
            if not _sets_a_weight(output.current_tx) or changes.has_saved_tensor_hooks():
                self._changes_state = True
                leave_to_python("a change to an object from outside")
            dynamo.weight_setters.add(output.graph)
        return check(effects, item)

    def _note(self, attribute: str) -> None:
        if self._volatility.is_replaced_often(attribute):
            leave_to_python(f"{attribute} keeps being replaced")
        self._names.add(attribute)

    def _note_if_missing(self, namespace: dict[str, Any], name: str) -> None:
        if name not in namespace:
            self._missing[id(namespace), name] = namespace, name

    def _call(
        self, call: Callable[..., None], tx: Any, function: Any, args: list[Any], keywords: dict[str, Any]
    ) -> None:
        if tx.is_tracing_resume_prologue:  # Dynamo's own code, which enters the modes again
            return call(tx, function, args, keywords)
        function = function.realize()
        callee = gaps.callee_of(function)
        if callee is inspect.signature:
            return tx.push(_signature(tx, [*args, *keywords.values()]))
        is_inlined = isinstance(function, functions.BaseUserFunctionVariable) or isinstance(callee, nn.Module)
        if any(map(is_opaque, (function, *([] if is_inlined else [*args, *keywords.values()])))):
            leave_to_python("a call that is not known to be exact")
        if isinstance(callee, nn.Module):
            self._check_layer(callee, function.source)
            if type(callee) in likeness.KINDS and len(args) == 1 and not keywords:
                call = partial(self._likeness.call, call)
        elif isinstance(callee, type) and not known.is_constructor(callee):
            leave_to_python(f"making a {callee.__name__}")
        elif callee is nullcontext and (args or keywords):
            leave_to_python("a nullcontext's value, which a break would lose")
        if tensors.reads_batch_counter(tx, function):
            return tx.push(ConstantVariable.create(1 / dynamo.CUMULATIVE))
        if isinstance(callee, types.FunctionType | types.BuiltinFunctionType | type):
            if callee in known.COMPILER_QUERIES and not _asks_about_hotops(tx):
                return tx.push(ConstantVariable.create(False))
            self._asks_about_groups |= callee in known.GROUP_QUERIES
            is_plain = gaps.is_container if callee is bool else gaps.is_plain_data
            if callee in known.ON_NUMBERS and not all(map(is_plain, [*args, *keywords.values()])):
                leave_to_python(f"{callee.__name__} of a tensor or an object")
            if callee in (max, min) and gaps.mixes_types(args):
                leave_to_python("the larger of an int and a float, which Dynamo would make a float")
            if tensors.is_decomposed(callee, args, keywords):
                leave_to_python(f"{callee.__name__}, which Dynamo would compute in other steps")
            if callee is torch.jit.isinstance and len(args) == 2 and gaps.callee_of(args[1].realize()) is torch.Tensor:
                function = VariableTracker.build(tx, isinstance)  # Dynamo refuses to trace TorchScript's
            if callee is reversed and isinstance(args[0], variables.ListVariable):
                return tx.push(tx.inline_user_function_return(VariableTracker.build(tx, gaps.backwards), args, {}))
            if callee in (getattr, hasattr, setattr):
                if isinstance(owner := gaps.callee_of(args[0].realize()), types.ModuleType | types.FunctionType):
                    self._note_if_missing(vars(owner), args[1].as_python_constant())
                self._note(args[1].as_python_constant())
                _check_attribute(tx, args[0], "" if callee is setattr else args[1].as_python_constant())
        return _errors_left_to_python(call, tx, function, args, keywords)

    def _check_layer(self, layer: nn.Module, source: Any) -> None:
        if "_initialize_hook" in vars(layer):  # Dynamo would draw its weights while it traces
            self.is_provisional = True
            leave_to_python("a lazy layer's first call")
        if layer._forward_hooks_always_called or layer._compiled_call_impl or known.is_compiled(layer.forward):
            leave_to_python("a layer with a hook for errors, or that the program has compiled")
        for name in (each for each in ("_compiled_call_impl", "_call_impl") if source and each not in vars(layer)):
            install_guard(source.make_guard(_is_absent(name)))
        for name in (each for each in _HOOKS if source and len(getattr(layer, each)) > 1):
            guard_on_keys(AttrSource(source, name))


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: wrapper(original, *args, **keywords)


def _with_subclasses(cls: Any) -> list[Any]:
    return [cls, *(each for child in cls.__subclasses__() for each in _with_subclasses(child))]


def _errors_left_to_python(work: Callable[..., None], tx: Any, *args: Any) -> None:
    """What fails on fake tensors, or inside Dynamo, either works in Python or raises the right error there."""
    try:
        work(tx, *args)
    except Exception as error:
        is_control_flow = isinstance(error, _CONTROL_FLOW) and not isinstance(error, exc.TorchRuntimeError)
        if is_control_flow or tx.output.should_exit or memory.ran_out(error):
            raise
        leave_to_python(f"{type(error).__name__}: {error}")


def _module(tx: Any) -> str:
    return str(tx.f_globals.get("__name__"))


def _is_pytorchs(tx: Any) -> bool:
    return _module(tx).startswith(("torch.", "hotops."))


def _inline(begin: Callable[..., Any], tx: Any, function: Any, *args: Any, **keywords: Any) -> Any:
    if changes.has_unguarded_state(function) and not known.is_trusted(function.get_function()):
        leave_to_python("a method with a closure or a mutable default, of an object that was made in the call")
    return begin(tx, function, *args, **keywords)


def _sets_a_weight(tx: Any) -> bool:
    return (tx.parent if tx.f_code is nn.Module.__setattr__.__code__ and tx.parent else tx).f_code in known.WEIGHT_HOOKS


def _is_inlined(variable: Any) -> bool:
    return type(variable) in (functions.UserFunctionVariable, functions.LocalGeneratorFunctionVariable)


def _is_in_loop(tx: Any) -> bool:
    here, jumps = tx.current_instruction.offset or 0, (each for each in tx.instructions if each.target)
    return any((each.target.offset or 0) <= here <= (each.offset or 0) for each in jumps)


def _is_in_try(tx: Any, instruction: Any) -> bool:
    entry = instruction.exn_tab_entry
    if entry is None or entry.target.opname != "PUSH_EXC_INFO":
        return instruction.opname == "SETUP_FINALLY"  # Python 3.10's
    return tx.instructions[tx.indexof[entry.target] + 1].opname != "WITH_EXCEPT_START"


def _check_attribute(tx: Any, owner: Any, name: str) -> None:
    if name == "__dict__" and owner.source and not _is_pytorchs(tx):
        guard_on_keys(AttrSource(owner.source, name))
    if isinstance(owner, variables.TensorVariable):
        if name not in known.TENSOR_ATTRIBUTES and not callable(getattr(torch.Tensor, name, None)):
            leave_to_python(f"a tensor's {name}")
    elif isinstance(owner, variables.UserDefinedClassVariable):
        if issubclass(owner.value, torch.Tensor) and name in patches.replaced():
            leave_to_python("a method that the program has replaced")
        if gaps.is_mutable_literal(inspect.getattr_static(owner.value, name, None)):
            leave_to_python("a class's list, which torch 2.11 takes for a constant")
    elif isinstance(owner, variables.UserDefinedObjectVariable) and owner.source:
        if known.is_compiled(member := inspect.getattr_static(owner.value, name, None)):
            leave_to_python("a function that the program has compiled")
        if type(member) is types.MethodType:  # torch 2.11 does not guard one that a layer keeps
            VariableTracker.build(tx, member, AttrSource(owner.source, name)).realize()
        # Dynamo does not notice an instance's new attribute that hides its class's, a weight or a child.
        if name and name not in getattr(owner.value, "__dict__", {name}):
            install_guard(owner.source.make_guard(_is_absent(name)))


@cache
def _is_absent(name: str) -> Callable[..., None]:
    """Cached, as Dynamo tells repeated guards by their function."""
    return partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)


def _signature(tx: Any, args: list[Any]) -> Any:
    """The real object, as a constant. Libraries ask for one on each call, to see which keywords to pass on."""
    function: Any = args[0].realize() if len(args) == 1 else None
    if type(function) not in (functions.UserFunctionVariable, functions.UserMethodVariable) or vars(
        function.get_function()
    ):
        leave_to_python("a signature")
    is_bound, plain = isinstance(function, functions.UserMethodVariable), function.get_function()
    signature = inspect.signature(types.MethodType(plain, object()) if is_bound else plain)
    return VariableTracker.build(tx, signature, GlobalSource(tx.output.install_global("__signature", signature)))


def _asks_about_hotops(tx: Any) -> bool:
    """hotops' own operators step aside for a tracer. A layer's call only skips the hooks for errors."""
    return _module(tx).startswith("hotops.") or tx.f_code is nn.Module._call_impl.__code__


def _enter_grad_mode(enter: Callable[..., Any], mode: Any, tx: Any) -> Any:
    """Dynamo would go back to the mode in which the context manager was made."""
    mode.initial_values = [torch.is_grad_enabled()]
    return enter(mode, tx)


def _enter_autocast(enter: Callable[..., Any], mode: Any, tx: Any) -> Any:
    if tx.next_instruction.opname != "POP_TOP":
        leave_to_python("an autocast's value, which Dynamo takes for None")
    return enter(mode, tx)


def _call_tensor_method(call: Callable[..., Any], tensor: Any, tx: Any, name: str, *args: Any, **keywords: Any) -> Any:
    if not known.is_tensor_method(name):
        leave_to_python(f"a tensor's {name}")
    return call(tensor, tx, name, *args, **keywords)
