"""An operator's call under a compiler: `torch.library` operators where a kernel is chosen, and PyTorch's elsewhere.

The choice is made while the compiler traces, on made-up tensors of the sizes that it is tracing, since backward's
inputs must have known sizes before anything runs.
"""

import functools
from abc import abstractmethod
from dataclasses import astuple, dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.contract import BY_NAME, Op
from hotops.runtime import compilers, device, dynamo, memory
from hotops.runtime.layouts import Shape
from hotops.runtime.lazy import cached_property
from hotops.runtime.modes import apart, is_plain
from hotops.tuner import log, scratch
from hotops.tuner.arguments import Arguments, device_of, flatten, replace_each, tensors
from hotops.tuner.dispatch import MAX_CHOICES
from hotops.tuner.limits import OUT_OF_MEMORY
from hotops.tuner.signature import Signature, TensorSpec
from hotops.tuner.task import is_kernel

MAX_DYNAMIC_ELEMENTS = 2**30
"""A graph for changing sizes is made again past this, well before a kernel would refuse the call."""

P = TypeVar("P")


class Lowerable(Op[P]):
    """An operator whose kernels a compiler may be given. Any other gives it the reference."""

    def may_lower(self, *args: Any) -> bool:
        """Whether this call is worth a kernel that the compiler cannot fuse. Dynamo traces this."""
        return True

    @abstractmethod
    def lowered(self, problem: P, candidate: str, *args: Any) -> Any:
        """The call on a compiler's tensors, through a `Lowering`. `problem` has the sizes being traced."""

    def left_to_compiler(self, *args: Any) -> Any:
        return self.reference(*args)

    def traced(self, *args: Any) -> Any:
        return call(self.name, *args) if self.may_lower(*args) and _is_wanted() else self.reference(*args)


@dataclass(frozen=True)
class Lowering(Implementation):
    """A kernel candidate for any sizes. Its fields are the rest of the call, as plain values.

    `class Pool(Lowering, called="pool")` registers `torch.ops.hotops.pool` and `pool_grad`, with their fakes and
    autograd. They write to no argument, so a checkpoint may run them again.
    """

    differentiable = True
    outputs = 1
    """How many of the results are the call's outputs. The others are for backward."""
    _operators: ClassVar[tuple[Any, Any]]

    @abstractmethod
    def compute(self, *inputs: Any) -> list[Tensor]:
        """Forward's results: new tensors, with the very strides of `meta`'s."""

    @abstractmethod
    def meta(self, *inputs: Any) -> list[Tensor]:
        """The same for fake tensors, whose sizes may be symbolic."""

    def saved(self, inputs: Tensors, results: list[Tensor]) -> Tensors:
        return *inputs, *results[self.outputs :]

    def compute_gradients(self, shape: Shape, saved: Tensors, needs: Needs, *grads: Any) -> list[Tensor]:
        """Only those that it `needs`, as new tensors. `shape` is the first input's."""
        raise NotImplementedError("a lowering with no backward kernel overrides `backward`")

    def meta_gradients(self, shape: Shape, saved: Tensors, needs: Needs, *grads: Any) -> list[Tensor]:
        raise NotImplementedError("a lowering with no backward kernel overrides `backward`")

    def results(self, *inputs: Any) -> list[Tensor]:
        """Puts `compute` into the graph."""
        with compilers.below_autograd():
            return self._operators[0](inputs, self.text)

    def gradients(self, shape: Shape, saved: Tensors, needs: Needs, *grads: Any) -> list[Tensor | None]:
        """Puts `compute_gradients` into the graph, and gives None for the others."""
        found = iter(self._operators[1](saved, grads, shape, needs, self.text))
        return [next(found) if needed else None for needed in needs]

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        results = self.results(*inputs)
        outputs = tuple(results[: self.outputs]) if self.outputs > 1 else results[0]
        return outputs, self.saved(inputs, results), inputs[0].shape

    def backward(self, saved: Tensors, needs: Needs, *grads: Any) -> Tensors:
        return self.gradients(saved[-1], saved[:-1], needs, *grads)

    def reference_backward(self, saved: Tensors, needs: Needs, *grads: Any) -> Tensors:
        """A compiler traces it, and takes no second derivative."""
        return self.backward(saved, needs, *grads)

    @cached_property
    def text(self) -> str:
        """The fields, as one argument for the registered operators."""
        return Signature(astuple(self)).text()

    @classmethod
    @functools.lru_cache(MAX_CHOICES)
    def parse(cls, text: str) -> Any:
        return cls(*Signature.parse(text).args)

    def __init_subclass__(cls, called: str) -> None:
        parsed = cls.parse

        def with_autograd(inputs: Tensors, form: str) -> list[Tensor]:
            if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
                return _AllResults(parsed(form))(*inputs)
            return parsed(form).results(*inputs)

        forward = compilers.registered(
            f"{called}(Tensor?[] inputs, str form) -> Tensor[]", lambda inputs, form: parsed(form).meta(*inputs)
        )(lambda inputs, form: parsed(form).compute(*inputs))
        backward = compilers.registered(
            f"{called}_grad(Tensor?[] saved, Tensor?[] grads, SymInt[] shape, bool[] needs, str form) -> Tensor[]",
            lambda saved, grads, shape, needs, form: parsed(form).meta_gradients(tuple(shape), saved, needs, *grads),
        )(lambda saved, grads, shape, needs, form: parsed(form).compute_gradients(tuple(shape), saved, needs, *grads))
        compilers.route_autograd(forward, with_autograd)
        cls._operators = forward, backward


class _AllResults(Implementation):
    """A registered operator that is called directly, with gradients on."""

    differentiable = True

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering

    def __call__(self, *inputs: Any) -> list[Tensor]:
        for_backward: list[Tensor] = []
        return [*self.apply(*inputs, extras=(for_backward,)), *for_backward]

    def forward(self, *args: Any) -> tuple[Any, ...]:
        (*inputs, for_backward), count = args, self.lowering.outputs
        results = self.lowering.results(*inputs)
        for_backward += results[count:]
        return tuple(results[:count]), self.lowering.saved(inputs, results), inputs[0].shape

    def backward(self, saved: Tensors, needs: Needs, *grads: Any) -> Tensors:
        return self.lowering.backward(saved, needs, *grads)

    reference_backward = backward


def call(name: str, *args: Any) -> Any:
    """What a compiler's graph has for a call to the operator of that name."""
    operator, operands = BY_NAME[name], tensors(args).values()
    if all(map(is_plain, operands)):  # a backend may run the graph as it is
        return operator(*args)
    if not isinstance(operator, Lowerable):
        return operator.reference(*args)
    if operator.may_lower(*args) and all(map(compilers.is_traced, operands)) and (found := _kernel(operator, args)):
        return operator.lowered(*found, *args)
    return operator.left_to_compiler(*args)


@compilers.at_trace_time
def _is_wanted() -> bool:
    """`accelerate` finds PyTorch's operators itself, and an exported model must not depend on hotops."""
    if dynamo.traces_for_hotops() or torch.compiler.is_exporting():
        return False
    torch.compiler.allow_in_graph(call)
    return True


def _kernel(operator: Lowerable[Any], args: Arguments) -> tuple[Any, str] | None:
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
