"""An operator's call under a compiler: registered operators where a kernel is chosen, and PyTorch's elsewhere.

The choice is made while the compiler traces, on made-up tensors of the sizes that it is tracing.
"""

import functools
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotops.runtime import compilers, device, dynamo, memory
from hotops.runtime.modes import apart, is_plain
from hotops.tuner import log, scratch
from hotops.tuner.arguments import Arguments, device_of, flatten, replace_each, tensors
from hotops.tuner.limits import OUT_OF_MEMORY
from hotops.tuner.signature import Signature, TensorSpec
from hotops.tuner.task import is_kernel

if TYPE_CHECKING:
    from hotops.tuner.operator import Operator

BY_NAME: "weakref.WeakValueDictionary[str, Operator[Any]]" = weakref.WeakValueDictionary()
"""hotops' own operators. Graphs and registered operators can only hold their names."""

MAX_DYNAMIC_ELEMENTS = 2**30
"""A graph for changing sizes is made again past this, well before a kernel would refuse the call."""


@compilers.at_trace_time
def is_wanted() -> bool:
    """`accelerate` finds PyTorch's operators itself, and an exported model must not depend on hotops."""
    if dynamo.traces_for_hotops() or torch.compiler.is_exporting():
        return False
    torch.compiler.allow_in_graph(call)
    return True


def call(name: str, *args: Any) -> Any:
    """What a compiler's graph has for a call to the operator of that name."""
    operator, operands = BY_NAME[name], tensors(args).values()
    if all(map(is_plain, operands)):  # a backend may run the graph as it is
        return operator(*args)
    if operator.may_lower(*args) and all(map(compilers.is_traced, operands)) and (found := _kernel(operator, args)):
        return operator.lowered(*found, *args)
    return operator.left_to_compiler(*args)


def written(*values: Any) -> str:
    """Plain values, as one argument for a registered operator."""
    return Signature(values).text()


@functools.lru_cache(maxsize=4096)
def read(text: str) -> Arguments:
    return Signature.parse(text).args


def _kernel(operator: "Operator[Any]", args: Arguments) -> tuple[Any, str] | None:
    """The problem and the kernel chosen for it, if one is."""
    where = device_of(args)
    if device.obstacle(where) or any(isinstance(each, torch.SymInt | torch.SymBool) for each in flatten(args)):
        return None
    numbers = replace_each(torch.SymFloat, float, args)
    signature = replace(Signature.of((), where), args=replace_each(Tensor, _spec, numbers))
    if not all(spec.span for spec in signature.specs):  # empty, or of a size that depends on data
        return None
    sizes = [each.numel() for each in tensors(args).values()]
    if isinstance(sum(sizes), torch.SymInt) and sum(sizes) > MAX_DYNAMIC_ELEMENTS:
        return None

    def choose() -> tuple[Any, str] | None:
        with scratch.isolated(signature, where):
            operands = scratch.made_up(signature, where)
            choice = operator.choose(operands)
            name = choice.replay or choice.name  # compiled code spends less time on the host, or none
            return (operator.problem(*operands), name) if is_kernel(name) else None

    try:
        return apart(choose)
    except RuntimeError as error:  # a compiler would wrap it, where no batch-size finder looks
        if not memory.ran_out(error):
            raise
        log.warn_once(f"{operator.name} is left to the compiler, as {OUT_OF_MEMORY}")
        return None


def _spec(tensor: Tensor) -> TensorSpec:
    grad = tensor.requires_grad and torch.is_grad_enabled()
    return TensorSpec(tensor.dtype, *dynamo.example_geometry(tensor), grad=grad, cpu=tensor.device.type == "cpu")
