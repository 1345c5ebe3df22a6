"""A region's forward and backward as straight-line code, and what to save between them."""

import re
from collections import defaultdict
from collections.abc import Collection

import torch

from hotops.ops.core.codegen.source import NAME, Lines, pruned
from hotops.ops.pointwise.operators import OPERATORS
from hotops.ops.pointwise.plan import Problem
from hotops.ops.pointwise.program import Step


def forward_lines(problem: Problem) -> Lines:
    return {step.result: _filled(OPERATORS[step.operator].formula, step, problem) for step in problem.program.steps}


def backward_lines(problem: Problem, grads: dict[str, str], given: Collection[str]) -> tuple[Lines, dict[str, str]]:
    """Also names each input's gradient. `grads` has the outputs by their gradients' names, which count if `given`."""
    lines, terms = forward_lines(problem), defaultdict(list)
    for grad in filter(given.__contains__, grads):
        terms[grads[grad]].append(grad)

    def assigned(expression: str) -> str:
        if NAME.fullmatch(expression):
            return expression
        lines[name := f"d{len(lines)}"] = expression
        return name

    for step in reversed(problem.program.steps):
        if step.result in terms:
            g = assigned(" + ".join(terms[step.result]))
            for operand, derivative in zip(step.operands, OPERATORS[step.operator].derivatives, strict=True):
                if derivative and operand in problem.needs_grad:
                    terms[operand].append(assigned(_filled(derivative, step, problem, g)))
    return lines, {name: assigned(" + ".join(terms[name])) for name in problem.inputs if name in terms}


def to_save(problem: Problem) -> list[str]:
    """The fewest bytes from which backward can recompute the rest: the outputs, the inputs, or what it reads itself."""
    grads = {f"g{i}": name for i, name in enumerate(problem.program.outputs)}
    lines, gradients = backward_lines(problem, grads, given=grads)
    whole = set(filter(problem.is_whole, problem.forms)) - problem.volatile
    cuts = whole & set(problem.results), set[str](), whole
    options = (pruned(lines, gradients.values(), cut | problem.program.sums)[1] for cut in cuts)
    return min(([name for name in each if name in problem.forms] for each in options), key=problem.whole_bytes)


def _filled(formula: str, step: Step, problem: Problem, g: str = "") -> str:
    names = dict(zip("abc", step.operands, strict=False)) | {"y": step.result, "g": g, "share": f"{step.result}_share"}
    names["precise"] = str(problem.forms[step.result].dtype is torch.float32)
    filled = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)
    # Without a factor of 1, as diffusion models have after each sum, a gradient may pass on with no kernel.
    return re.sub(r" [*/] (k\d+)", lambda factor: "" if problem.numbers[factor[1]] == 1 else factor[0], filled)
