"""A region's kernel candidates, which differ in their tiles. Each direction is one `Pass` over its elements."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.codegen import Pass, Write
from hotops.ops.core.codegen.geometry import Form, Tiles
from hotops.ops.core.codegen.source import pruned
from hotops.ops.pointwise.derivation import backward_lines, forward_lines, to_save
from hotops.ops.pointwise.operators import FUNCTIONS
from hotops.ops.pointwise.plan import Problem
from hotops.runtime.layouts import with_strides
from hotops.runtime.lazy import cached_property


class Forward:
    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        space, inputs, program = problem.space, problem.inputs, problem.program
        self.saved = to_save(problem) if problem.needs_grad else []
        self.copied = [name for name in inputs if name in self.saved and name in problem.volatile]
        # What is saved and has no other use is an output too, or it could not be differentiated again.
        hidden = [name for name in self.saved if name not in (*inputs, *program.outputs)]
        outputs = *program.outputs, *hidden
        forms = problem.forms | {name: space.dense(problem.forms[name]) for name in hidden}
        self.grads = {f"g{i}": name for i, name in enumerate(outputs)}
        self.for_backward = {name: forms[self.grads.get(name, name)] for name in (*self.saved, *self.grads)}
        """The forms of backward's tensors, in order."""
        writes = {name: Write(name, forms[name], name in program.norms) for name in (*problem.results, *hidden)}
        self._returned = [(name, name not in writes or name in outputs[:i]) for i, name in enumerate(outputs)]
        whole = filter(problem.is_whole, writes)
        self._hosts = [(name, host) for name in whole for host in inputs if forms[host] == forms[name]]
        lines, reads = forward_lines(problem), {name: forms[name] for name in inputs}
        self.run = Pass("region_forward", space, problem.device, tiles, lines, problem.numbers, reads, writes)

    def __call__(self, values: dict[str, Tensor], spent: Collection[str] = ()) -> tuple[Tensor, ...]:
        """An output takes the memory of a `spent` input that lies as it does, and that no backward can have saved."""
        free = set(spent)
        for name, host in self._hosts if free else ():
            if host in free and name not in values and not values[host].requires_grad:
                values[name] = values[host].detach()
                free.remove(host)
        self.run(values)
        return tuple([values[name].detach() if is_handle else values[name] for name, is_handle in self._returned])


class Backward:
    """For one layout of the saved tensors and the gradients that arrive."""

    def __init__(self, problem: Problem, tiles: Tiles, grads: dict[str, str], given: dict[str, Form]) -> None:
        space = problem.space
        lines, gradients = backward_lines(problem, grads, given)
        wanted = {name: Write(value, space.dense(problem.forms[name])) for name, value in gradients.items()}
        passed_on = {each for each in wanted.values() if _is_given(each, given) and space.is_whole(each.form)}
        if not passed_on.issuperset(wanted.values()):  # a slice is made dense on the way, or its reader would copy it
            passed_on = {each for each in passed_on if space.dense(given[each.value]) == given[each.value]}
        keys = {each: each.value if each in passed_on else f"gradient of {name}" for name, each in wanted.items()}
        writes = {key: each for each, key in keys.items() if each not in passed_on}
        self._returned = [keys[wanted[name]] if name in wanted else "" for name in problem.inputs]

        free = pruned(lines, [each.value for each in writes.values()], given)[1]
        reads = {name: given[name] for name in free if name in given}
        if len(space.folded([*reads.values(), *(each.form for each in writes.values())])[0]) > 3:
            reads = {name: space.dense(form) for name, form in reads.items()}
        self._moved = [(name, form.strides) for name, form in reads.items() if form != given[name]]
        self.run = Pass("region_backward", space, problem.device, tiles, lines, problem.numbers, reads, writes)

    def __call__(self, values: dict[str, Tensor]) -> list[Tensor | None]:
        for name, strides in self._moved:
            values[name] = with_strides(values[name], strides)
        self.run(values)
        return list(map(values.get, self._returned))


def _is_given(write: Write, given: dict[str, Form]) -> bool:
    source = given.get(write.value)
    return source is not None and (source.shape, source.dtype) == (write.form.shape, write.form.dtype)


class Region(Implementation):
    """Its autograd node takes the inputs, and then a copy of each that is saved and may be overwritten."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        self.problem, self._tiles, self.differentiable = problem, tiles, bool(problem.needs_grad)
        self._backwards: dict[tuple[Any, ...], Backward] = {}

    def __call__(self, inputs: Sequence[Tensor], *args: Any) -> tuple[Tensor, ...]:
        names = self.problem.inputs
        if not self.differentiable:
            return self._forward(dict(zip(names, inputs, strict=True)), args[3])
        copies = [inputs[names.index(name)].clone() for name in self._forward.copied]
        return self.apply(*inputs, *copies)[: len(self.problem.program.outputs)]

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        forward, names = self._forward, self.problem.inputs
        outputs = forward(values := dict(zip(names, tensors, strict=False)))
        for i, name in enumerate(forward.copied, len(names)):
            values[name] = tensors[i]
        return outputs, [values[name] for name in forward.saved]

    def backward(self, saved: Tensors, needs: Needs, *grads: Tensor | None) -> Tensors:
        forward = self._forward
        tensors: Tensors = *saved, *grads
        layout = tuple([None if each is None else each.stride() for each in tensors])
        if (backward := self._backwards.get(layout)) is None:
            pairs = zip(forward.for_backward.items(), layout, strict=True)
            given = {name: form._replace(strides=strides) for (name, form), strides in pairs if strides is not None}
            backward = self._backwards[layout] = Backward(self.problem, self._tiles, forward.grads, given)
        return backward(dict(zip(forward.for_backward, tensors, strict=True))) + [None] * len(forward.copied)

    def reference_backward(self, saved: Tensors, needs: Needs, *grads: Tensor | None) -> Tensors:
        """The same lines, in float32. Autograd casts each gradient to its tensor's dtype."""
        problem, forward, forms, space = self.problem, self._forward, self.problem.forms, self.problem.space
        pairs = zip(forward.for_backward.items(), (*saved, *grads), strict=True)
        values = {name: each.reshape(space.aligned(form)).float() for (name, form), each in pairs if each is not None}
        lines, gradients = backward_lines(problem, forward.grads, values)
        for name, expression in pruned(lines, gradients.values(), values)[0].items():
            values[name] = eval(expression, FUNCTIONS | problem.numbers, values)
        found = {
            name: values[value].expand(space.shape).sum_to_size(space.aligned(forms[name])).reshape(forms[name].shape)
            for name, value in gradients.items()
        }
        return [*map(found.get, problem.inputs), *[None] * len(forward.copied)]

    def source(self) -> str:
        """Backward's is for gradients that lie as their outputs do."""
        problem, forward = self.problem, self._forward
        arriving = [*forward.for_backward.items()][: len(forward.saved) + len(problem.program.outputs)]
        backward = Backward(problem, self._tiles, forward.grads, dict(arriving if self.differentiable else ()))
        return f"# {problem.program}\n" + "\n\n".join(filter(None, (forward.run.source, backward.run.source)))

    @cached_property
    def _forward(self) -> Forward:
        return Forward(self.problem, self._tiles)
