"""A region's kernel candidates, which differ in their tiles. Each direction is one `Pass` over its elements."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.codegen import Pass, Write
from hotops.ops.core.codegen.geometry import Form, Tiles
from hotops.ops.core.codegen.lines import Lines, pruned
from hotops.ops.pointwise.derivation import backward_lines, forward_lines, to_save
from hotops.ops.pointwise.operators import FUNCTIONS
from hotops.ops.pointwise.plan import Problem
from hotops.runtime.layouts import with_strides
from hotops.runtime.lazy import cached_property


def _pass_for(
    name: str, problem: Problem, tiles: Tiles, lines: Lines, reads: dict[str, Form], writes: Sequence[Write]
) -> Pass | None:
    return Pass(name, problem.space, problem.device, tiles, lines, problem.numbers, reads, writes) if writes else None


class Forward:
    """Its *tensors* are the inputs, and then those that it makes."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        forms, outputs = problem.forms, problem.program.outputs
        self.saved = to_save(problem) if problem.needs_grad else []
        # What is saved and has no other use is an output too, or it could not be differentiated again.
        hidden = [name for name in self.saved if name not in (*problem.inputs, *outputs)]
        self.outputs = *outputs, *hidden
        self.forms = forms | {name: problem.space.dense(forms[name]) for name in hidden}
        made = sorted([*problem.results, *hidden], key=lambda name: not problem.is_whole(name))
        self.copied = [i for i, name in enumerate(problem.inputs) if name in self.saved and name in problem.volatile]

        position = {name: i for i, name in enumerate([*problem.inputs, *made])}
        self._returned = [
            (position[name], name not in made or name in self.outputs[:i]) for i, name in enumerate(self.outputs)
        ]
        position |= {problem.inputs[i]: len(position) + count for count, i in enumerate(self.copied)}
        self._kept = [position[name] for name in self.saved]
        self._new = [self.forms[name].buffer(problem.device) for name in made]
        self._hosts = [
            [name for name in problem.inputs if forms[name] == self.forms[each]] * problem.is_whole(each)
            for each in made
        ]

        norms = {step.result for step in problem.program.steps if step.operator == "norm"}
        lines, reads = pruned(forward_lines(problem), made)[0], {name: forms[name] for name in problem.inputs}
        writes = [Write(name, self.forms[name], name in norms) for name in made]
        self.only_pass = _pass_for("region_forward", problem, tiles, lines, reads, writes)

    def __call__(self, inputs: Sequence[Tensor], copies: Sequence[Tensor], spent: Collection[str]) -> tuple[Any, ...]:
        """An output takes the memory of a `spent` input that lies as it does, and that no backward can have saved."""
        tensors, free = list(inputs), {name: inputs[int(name[1:])] for name in spent}
        for new, hosts in zip(self._new, self._hosts, strict=True):
            host = (
                next((name for name in hosts if name in free and not free[name].requires_grad), None) if free else None
            )
            tensors.append(free.pop(host).detach() if host else new())
        if self.only_pass:
            self.only_pass(tensors)
        tensors = [*tensors, *copies]
        outputs = [tensors[i].detach() if is_handle else tensors[i] for i, is_handle in self._returned]
        return tuple(outputs), [tensors[i] for i in self._kept]


class Backward:
    """For one layout of its *tensors*: the saved ones, the outputs' gradients, and then those that it makes."""

    def __init__(self, problem: Problem, tiles: Tiles, forward: Forward, tensors: Tensors) -> None:
        space, given = problem.space, _named(forward, tensors)
        position = {name: i for name, (i, _) in given.items()}
        forms = {name: forward.forms[value]._replace(strides=tensors[i].stride()) for name, (i, value) in given.items()}
        lines, gradients = backward_lines(problem, _arriving(forward, tensors))
        wanted = {name: Write(value, space.dense(problem.forms[name])) for name, value in gradients.items()}
        passed_on = {each for each in wanted.values() if _is_the_same(each, forms) and space.is_whole(each.form)}
        if not passed_on.issuperset(wanted.values()):  # a slice is made dense on the way, or its reader would copy it
            passed_on = {each for each in passed_on if space.lies_in_order(forms[each.value])}
        writes = sorted(
            dict.fromkeys(each for each in wanted.values() if each not in passed_on),
            key=lambda each: not space.is_whole(each.form),
        )
        found = {each: position[each.value] for each in passed_on} | {
            each: len(tensors) + i for i, each in enumerate(writes)
        }
        self._returned = [found[wanted[name]] if name in wanted else None for name in problem.inputs]
        self._new = [each.form.buffer(problem.device) for each in writes]

        lines, free = pruned(lines, [each.value for each in writes], given)
        reads = {name: forms[name] for name in free if name in forms}
        is_awkward = len(space.folded([*reads.values(), *(each.form for each in writes)])[0]) > 3
        reads = {name: space.dense(form) for name, form in reads.items()} if is_awkward else reads
        self._moved = [(position[name], form.strides) for name, form in reads.items() if form != forms[name]]
        self._taken = [*map(position.__getitem__, reads), *range(len(tensors), len(tensors) + len(writes))]
        self.only_pass = _pass_for("region_backward", problem, tiles, lines, reads, writes)

    def __call__(self, given: Tensors) -> list[Tensor | None]:
        tensors = [*given, *[new() for new in self._new]]
        for i, strides in self._moved:
            tensors[i] = with_strides(tensors[i], strides)
        if self.only_pass:
            self.only_pass([tensors[i] for i in self._taken])
        return [None if i is None else tensors[i] for i in self._returned]


def _named(forward: Forward, tensors: Tensors) -> dict[str, tuple[int, str]]:
    """Backward's tensors by their names in its lines, each with its position and the value whose shape it has."""
    pairs = [*((name, name) for name in forward.saved), *((f"g{i}", name) for i, name in enumerate(forward.outputs))]
    return {name: (i, value) for i, (name, value) in enumerate(pairs) if tensors[i] is not None}


def _arriving(forward: Forward, tensors: Tensors) -> list[str | None]:
    grads = tensors[len(forward.saved) :]
    return [None if grad is None else name for name, grad in zip(forward.outputs, grads, strict=True)]


def _is_the_same(write: Write, forms: dict[str, Form]) -> bool:
    source = forms.get(write.value)
    return source is not None and (source.shape, source.dtype) == (write.form.shape, write.form.dtype)


class Region(Implementation):
    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        self.problem, self._tiles, self.differentiable = problem, tiles, bool(problem.needs_grad)
        self._count, self._backwards = len(problem.inputs), dict[tuple[Any, ...], Backward]()

    def __call__(self, inputs: Sequence[Tensor], *args: Any) -> tuple[Tensor, ...]:
        if not self.differentiable:
            return self._forward(inputs, (), args[3])[0]
        outputs = self.apply(*inputs, *[inputs[i].clone() for i in self._forward.copied])
        return outputs[: len(self.problem.program.outputs)]

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        return self._forward(tensors[: self._count], tensors[self._count :], ())

    def backward(self, saved: Tensors, needs: Needs, *grads: Tensor | None) -> Tensors:
        tensors = *saved, *grads
        layout = tuple([None if each is None else each.stride() for each in tensors])
        if (backward := self._backwards.get(layout)) is None:
            backward = self._backwards[layout] = Backward(self.problem, self._tiles, self._forward, tensors)
        return backward(tensors) + [None] * len(self._forward.copied)

    def reference_backward(self, saved: Tensors, needs: Needs, *grads: Tensor | None) -> Tensors:
        """The same lines, in float32. Autograd casts each gradient to its tensor's dtype."""
        problem, forward = self.problem, self._forward
        tensors: Tensors = *saved, *grads
        shape, aligned, given = problem.space.shape, problem.aligned, _named(forward, tensors)
        values: dict[str, Any] = {name: tensors[i].reshape(aligned(like)).float() for name, (i, like) in given.items()}
        values |= problem.numbers
        lines, gradients = backward_lines(problem, _arriving(forward, tensors))
        for name, expression in pruned(lines, gradients.values(), given)[0].items():
            values[name] = eval(expression, dict(FUNCTIONS), values)
        found = {name: values[value].expand(shape).sum_to_size(aligned(name)) for name, value in gradients.items()}
        shaped = {name: each.reshape(problem.forms[name].shape) for name, each in found.items()}
        return [*map(shaped.get, problem.inputs), *[None] * len(forward.copied)]

    def source(self) -> str:
        """Backward's is for gradients that lie as their outputs do."""
        forward, passes = self._forward, [self._forward.only_pass]
        if self.differentiable:
            forms = (forward.forms[name] for name in (*forward.saved, *forward.outputs))
            tensors = [form.buffer(torch.device("meta"))() for form in forms]
            arriving = len(forward.saved) + len(self.problem.program.outputs)
            given = [*tensors[:arriving], *[None] * (len(tensors) - arriving)]
            passes.append(Backward(self.problem, self._tiles, forward, given).only_pass)
        return f"# {self.problem.program}\n" + "\n\n".join(each.source for each in passes if each)

    @cached_property
    def _forward(self) -> Forward:
        return Forward(self.problem, self._tiles)
