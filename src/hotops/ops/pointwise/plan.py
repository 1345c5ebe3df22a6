"""Which calls the kernels serve, and the forms of a region's values.

PyTorch itself decides their dtypes and strides, autocast and errors included: the region is tried on *miniatures* of
its inputs, whose axes have one element or two.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from hotops.ops.core.checks import FLOATS, MAX_PIXELS, require, require_floats, require_kernels, tried
from hotops.ops.core.codegen.geometry import Form, Space
from hotops.ops.pointwise.operators import ALONG_AN_AXIS, CASTS, OPERATORS, REDUCTIONS
from hotops.ops.pointwise.program import INPUTS, NUMBERS, Args, Program, Step, parsed
from hotops.runtime import hollow
from hotops.runtime.layouts import Shape, is_dense
from hotops.runtime.modes import autocast_dtype
from hotops.tuner.operator import NoKernel


@dataclass(frozen=True)
class Problem:
    program: Program
    numbers: dict[str, float]
    """The program's numbers by name, and each reduction's `share`."""
    space: Space
    inputs: list[str]
    forms: dict[str, Form]
    """Of the inputs, and of each step's result."""
    needs_grad: frozenset[str]
    """The values that take a gradient."""
    volatile: frozenset[str]
    """The values that may have been overwritten by the time of backward."""
    device: torch.device

    def is_whole(self, name: str) -> bool:
        """Whether it is a tensor with an element for each of the region's."""
        return name in self.forms and self.space.is_whole(self.forms[name])

    @property
    def results(self) -> list[str]:
        """The outputs that forward has to write."""
        return [name for name in dict.fromkeys(self.program.outputs) if name not in self.inputs]

    @property
    def tensors(self) -> list[Form]:
        """The forms of the inputs, and then of the results."""
        return [self.forms[name] for name in (*self.inputs, *self.results)]

    def whole_bytes(self, names: Sequence[str]) -> int:
        return sum(self.forms[name].nbytes for name in names if self.is_whole(name))


class _Miniature(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    needs_grad: bool


def problem_of(args: Args) -> Problem:
    inputs, program = args.inputs, tried(lambda: parsed(args.program), "the program is not valid")
    for each in inputs:
        require_floats(each)
        require(each.device == inputs[0].device, "the inputs are on several devices")
    place = inputs[0].device
    require_kernels(place)
    require(all(type(each) in (int, float) and abs(each) < 2**62 for each in args.numbers), "a number is unusual")
    given, numbers = dict(zip(INPUTS, inputs, strict=False)), dict(zip(NUMBERS, map(float, args.numbers), strict=False))
    _require_usual_operands(program, given, numbers)

    shape, axes = _broadcast(program, given)
    state = torch.is_grad_enabled(), autocast_dtype(inputs[0]), hollow.is_rehearsing()
    found, saved = _rehearsed(program, tuple(map(_miniature, inputs)), args.numbers, place, state)
    forms = {name: Form(tuple(each.shape), each.stride(), each.dtype, axes[name]) for name, each in given.items()}
    for step in program.steps:
        spanned = {axis for name in step.operands if name in forms for axis in forms[name].axes}
        if step.operator in REDUCTIONS or step.operator in ALONG_AN_AXIS:
            require(len(found[step.operands[0]].shape) == len(shape), "an operand lacks some of the region's axes")
        if step.operator in REDUCTIONS:
            summed: Any = (len(shape) - 2, len(shape) - 1) if step.operator == "pool" else (*step.settings, None)[0]
            require(isinstance(summed, tuple) and summed, "a sum's axes are unusual")
            require(math.prod(shape[axis] for axis in spanned) == math.prod(shape), "a sum's operand is broadcast")
            spanned -= set(summed)
            numbers[f"{step.result}_share"] = 1 / math.prod(shape[axis] for axis in summed)
        forms[step.result] = _enlarged(found[step.result], tuple(sorted(spanned)), shape)

    whole = [name for name in (*program.outputs, *given) if math.prod(forms[name].shape) == math.prod(shape)]
    require(whole and math.prod(shape) > 1, "no tensor has the region's shape")
    needs_grad = frozenset(name for name, each in found.items() if each.needs_grad)
    space = Space.like(forms[whole[0]], shape)
    problem = Problem(program, numbers, space, [*given], forms, needs_grad, frozenset(args.volatile) - saved, place)
    _require_usual_outputs(problem)
    return problem


def _require_usual_operands(program: Program, given: dict[str, Tensor], numbers: dict[str, float]) -> None:
    known = {*given, *numbers, *(step.result for step in program.steps)}
    require(known.issuperset(program.outputs), "an output is not given")
    for step in program.steps:
        first, pairs = step.operands[0], zip(step.operands, OPERATORS[step.operator].derivatives, strict=True)
        require(known.issuperset(step.operands), "an operand is not given")
        require(program.sums.isdisjoint(step.operands), "a sum is read within its region")
        require(not numbers.keys() >= set(step.operands), "a step has no tensor")
        require(all(derivative or name in numbers for name, derivative in pairs), "a bound is not a number")
        require(step.operator != "leaky_relu" or numbers[step.operands[1]] >= 0, "the slope is negative")
        require(not (step.in_place and first in given) or is_dense(given[first]), "a step overwrites a slice")


def _require_usual_outputs(problem: Problem) -> None:
    program, sums, space, forms = problem.program, problem.program.sums, problem.space, problem.forms
    for name in program.outputs:
        require(problem.is_whole(name) != (name in sums), "an output is broadcast, or a sum of single elements")
        require((name in problem.needs_grad) == bool(problem.needs_grad), "only some outputs take a gradient")
        require(name not in sums or space.dense(forms[name]) == forms[name], "a sum's axes are in another order")
    require(not problem.needs_grad & problem.volatile & program.norms, "a norm that backward reads may be overwritten")
    tensors = problem.tensors
    sizes, spans = space.folded([*tensors, *map(space.dense, tensors)])
    require(len(sizes) <= 3, "the tensors' layouts need more than three axes")
    require(max(sizes[:-1], default=0) <= MAX_PIXELS and math.prod(sizes) < 2**36, "there are too many rows")
    # Such a sum would keep a partial result for every element.
    is_over_samples = [[*map(bool, strides)] == [False, True, True] for strides in spans[len(tensors) :]]
    summed = [name in sums or name in problem.needs_grad for name in (*problem.inputs, *problem.results)]
    require(not any(map(all, zip(is_over_samples, summed, strict=True))), "a sum is over the outermost axis alone")


def _broadcast(program: Program, given: dict[str, Tensor]) -> tuple[Shape, dict[str, Shape]]:
    """The region's shape, and those of its axes along which each input has several elements."""
    rank = max(each.dim() for each in given.values())
    padded = {name: (1,) * (rank - each.dim()) + tuple(each.shape) for name, each in given.items()}
    for step in program.steps:
        if step.operator in ALONG_AN_AXIS:
            name, readings = step.operands[1], [each for other in program.steps for each in other.operands]
            is_vector = name in given and given[name].dim() == 1 and readings.count(name) == 1
            axes = [axis for axis in range(rank) if axis == 1 or step.operator == "bias"]
            require(is_vector and step.settings in [(axis,) for axis in axes], "a bias or a slope is unusual")
            padded[name] = tuple(len(given[name]) if (axis,) == step.settings else 1 for axis in range(rank))
    shape = tuple(map(max, zip(*padded.values(), strict=True)))
    fits = all(size in (1, whole) for each in padded.values() for size, whole in zip(each, shape, strict=True))
    require(fits, "the inputs' shapes do not fit")
    return shape, {name: tuple(axis for axis, size in enumerate(each) if size > 1) for name, each in padded.items()}


def _miniature(tensor: Tensor) -> _Miniature:
    """It keeps the order of the strides, their ties and their gaps."""
    strides, reach, small_reach = [0] * tensor.dim(), 1, 1
    for stride, size, axis in sorted(zip(tensor.stride(), tensor.shape, range(tensor.dim()), strict=True)):
        if stride:
            require(stride >= reach, "an input's strides overlap")
            strides[axis] = small_reach + (stride > reach)
            reach, small_reach = stride * size, strides[axis] * min(size, 2)
    shape = tuple(min(size, 2) for size in tensor.shape)
    return _Miniature(shape, tuple(strides), tensor.dtype, tensor.requires_grad and torch.is_grad_enabled())


def _enlarged(small: _Miniature, axes: Shape, whole: Shape) -> Form:
    sizes = iter(whole[axis] for axis in axes)
    shape = tuple(next(sizes) if size > 1 else 1 for size in small.shape)
    inner_first = [size for _, size in sorted(zip(small.strides, shape, strict=True)) if size > 1]
    strides = {2**count: math.prod(inner_first[:count]) for count in range(len(inner_first) + 1)}
    require(strides.keys() >= set(small.strides), "an axis of one element has an unusual stride")
    return Form(shape, tuple(strides[each] for each in small.strides), small.dtype, axes)


@functools.lru_cache(4096)
def _rehearsed(
    program: Program, inputs: tuple[_Miniature, ...], numbers: tuple[float, ...], place: torch.device, _modes: object
) -> tuple[dict[str, _Miniature], set[str]]:
    """Every value by name, and the names of those that PyTorch saves, and would check in any backward."""
    found, memory, trunk = dict(zip(INPUTS, inputs, strict=False)), {}, program.trunk
    saved, checked = list[object](), list[object]()

    def watch(step: Step, operands: list[Any], result: Tensor) -> None:
        require(step.operator not in CASTS or result is not operands[0], "a cast changes nothing")
        require(result.dtype in FLOATS, f"there is no kernel for {result.dtype}")
        found[step.result] = _Miniature(tuple(result.shape), result.stride(), result.dtype, result.requires_grad)
        memory[step.result] = result.untyped_storage()
        checked.extend(saved * (step.result in trunk))
        saved.clear()

    tensors = [torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=place) for each in inputs]
    for name, tensor, each in zip(INPUTS, tensors, inputs, strict=False):
        memory[name] = tensor.requires_grad_(each.needs_grad).untyped_storage()

    try:
        with saved_tensors_hooks(lambda tensor: saved.append(tensor.untyped_storage()), unpack_hook=lambda each: each):
            tried(lambda: program.run(tensors, numbers, watch=watch))
    except (IndexError, TypeError) as error:
        raise NoKernel("PyTorch refuses these arguments") from error
    return found, {name for name, storage in memory.items() if storage in checked}
