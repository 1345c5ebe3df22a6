"""Divides a recording's autograd graph into the nodes that the program's will have for it.

A program can hook an output, or ask for its gradient, so all that flows through an output must pass through the copy
that the program holds. And outputs that share no history can be differentiated one after the other.
"""

from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from torch import Tensor, fx

from hotops.rewrite.replay.segment import Unrecordable, require
from hotops.runtime.graphs import version


class Cut(NamedTuple):
    output: Tensor
    leaf: Tensor
    """What the rest of the graph used in its place."""
    version: int


class Cutting(fx.Interpreter):
    """Runs a graph with its history cut at each output."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.cuts: list[Cut] = []

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "output":
            originals = {id(cut.leaf): cut.output for cut in self.cuts}
            return [originals.get(id(each), each) for each in value]
        leaves_graph = len(node.users) > 1 and any(user.op == "output" for user in node.users)
        if not (leaves_graph and isinstance(value, Tensor) and value.grad_fn):
            return value
        self.cuts.append(Cut(value, value.detach().requires_grad_(), version(value)))
        return self.cuts[-1].leaf


@dataclass(eq=False)
class Part:
    """Outputs with a history in common, and the leaves that it starts from. Each is under its position."""

    outputs: dict[int, Tensor]
    inputs: dict[int, Tensor] = field(default_factory=dict)
    earlier_outputs: dict[int, Tensor] = field(default_factory=dict)


def of(outputs: list[Tensor], inputs: dict[int, Tensor], cuts: list[Cut]) -> list[Part]:
    """Each comes after those whose outputs it uses."""
    require(all(version(cut.output) == cut.version for cut in cuts), "it uses an output, and then overwrites it")
    require(not any(each.requires_grad and each.is_leaf for each in outputs), "it makes a leaf that takes a gradient")
    histories: dict[Part, tuple[set[Any], set[int]]] = {}
    for i, output in enumerate(outputs):
        if output.requires_grad:
            part, (steps, leaves) = Part({i: output}), _history(output)
            for other in [other for other, (its_steps, _) in histories.items() if not steps.isdisjoint(its_steps)]:
                its_steps, its_leaves = histories.pop(other)
                part.outputs, steps, leaves = other.outputs | part.outputs, steps | its_steps, leaves | its_leaves
            histories[part] = steps, leaves

    places = {id(each): i for i, each in enumerate(outputs)}
    for part, (_, leaves) in histories.items():
        part.inputs = {i: each for i, each in inputs.items() if id(each) in leaves}
        part.earlier_outputs = {places[id(cut.output)]: cut.leaf for cut in cuts if id(cut.leaf) in leaves}
    makers = {i: part for part in histories for i in part.outputs}
    try:
        order = TopologicalSorter({part: [makers[i] for i in part.earlier_outputs] for part in histories})
        return list(order.static_order())
    except CycleError:
        raise Unrecordable("one output comes from another, and also from what that came from") from None


def _history(output: Tensor) -> tuple[set[Any], set[int]]:
    """Autograd's nodes behind it, and the ids of the leaves."""
    steps, leaves, frontier = set[Any](), set[int](), list[Any]([output.grad_fn])
    while frontier:
        node = frontier.pop()
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        elif node is not None and node not in steps:
            steps.add(node)
            frontier += [earlier for earlier, _ in node.next_functions]
    return steps, leaves
