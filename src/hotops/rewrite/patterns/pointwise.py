"""Finds regions of pointwise calls, and puts one operator in place of each.

A region has a *root*. Calls that only lead to the root wait for it, and its *tails*, which read nothing but the root,
run early. So every output depends on every input, and autograd visits no node that it would not have visited anyway.

A value with several users gets a *handle* for each, so that a backward kernel adds their gradients.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import fx

from hotops.ops.norm import BATCH_NORM, CHAIN
from hotops.ops.pointwise import POINTWISE
from hotops.ops.pointwise.program import Program, Step
from hotops.rewrite import effects, nodes, weights
from hotops.rewrite.patterns import fusing, operands
from hotops.rewrite.patterns.terms import Term, is_a_slice, is_large, is_small, is_tensor, strides_of, term_of
from hotops.runtime.dynamo import example, is_size, needs_grad

MAX_CALLS, MAX_HANDLES = 12, 6

_SLOW_ALONE = {"gelu", "gelu_tanh", "silu", "norm"}
"""PyTorch's own kernels for these are far from the speed of memory."""


@dataclass(eq=False)
class _Region:
    root: fx.Node
    terms: dict[fx.Node, Term] = field(default_factory=dict)
    """Its calls. A region that has none only gives its root handles."""
    biases: dict[fx.Node, tuple[fx.Node, int]] = field(default_factory=dict)
    """For an input, the linear layer whose bias the region adds in its place, and along which axis."""
    forks: set[fx.Node] = field(default_factory=set)
    """The values whose later users get handles."""
    volatile: set[fx.Node] = field(default_factory=set)
    spent: set[fx.Node] = field(default_factory=set)

    @property
    def inputs(self) -> list[fx.Node]:
        read = (each for node in self.terms for each in node.all_input_nodes) if self.terms else [self.root]
        return [each for each in dict.fromkeys(read) if is_tensor(each) and each not in self.terms]

    def readers(self, value: fx.Node) -> list[fx.Node]:
        """Those outside that come after the region. A lone fork lets out its root, which has the whole gradient."""
        later = (user for user in value.users if user not in self.terms and user > self.root)
        return sorted(user for user in later if self.terms or user.op != "output")

    @property
    def results(self) -> list[fx.Node]:
        return sorted(node for node in self.terms if self.readers(node))


def apply(graph: fx.Graph) -> None:
    """All is decided before any region is replaced, as the operator's outputs may share its inputs' memory."""
    operands.prepare(graph)
    terms = {node: term for node in graph.nodes if node.users and (term := term_of(node))}
    writes, reached = effects.Writes(), weights.outputs_reached(graph)
    regions = _with_tails(_rooted(terms), reached)
    for region in regions:
        _study(region, writes, reached)
    regions = list(filter(_pays, regions))
    home = {node: region for region in regions for node in region.terms}
    forked = {value for region in regions for value in region.forks}
    for node in graph.nodes:
        if node not in home and node not in forked and _is_worth_a_fork(node, home) and _may_fork(node, writes, True):
            regions.append(_Region(node, forks={node}))
    for region in sorted(regions, key=lambda each: each.root, reverse=True):
        _replace(region)


def _rooted(terms: dict[fx.Node, Term]) -> list[_Region]:
    regions, taken = [], set[fx.Node]()
    for root in reversed(terms):
        if root not in taken:
            _grow(region := _Region(root, {root: terms[root]}), terms)
            # A bias's own pattern has a lower limit.
            has_a_bias = any(term.operator == "bias" for term in region.terms.values())
            if has_a_bias or is_large(terms[root].operands[0] if terms[root].sums else root):
                regions.append(region)
                taken.update(region.terms)
    return regions[::-1]


def _grow(region: _Region, terms: dict[fx.Node, Term]) -> None:
    """Takes in the calls before the root whose results only the region reads."""
    node, members, is_far = region.root, region.terms, False
    awaited = {each for each in node.all_input_nodes if each in terms}
    while awaited and len(members) < MAX_CALLS:
        node = node.prev
        awaited.discard(node)
        joins = node in terms and not terms[node].sums and members.keys() >= node.users.keys()
        joins = joins and not any(members[user].vector is node for user in node.users)
        # Waiting keeps its operands in memory, where it would have kept its result.
        if joins and not (is_far and sum(is_tensor(each) and not is_small(each) for each in node.all_input_nodes) > 1):
            members[node] = terms[node]
            awaited.update(each for each in node.all_input_nodes if each in terms)
        elif _may_be_passed(node):
            is_far |= _takes_memory(node)
        else:
            return


def _with_tails(regions: list[_Region], reached: dict[fx.Node, int]) -> list[_Region]:
    """A region that reads a single value joins the one that makes it."""
    home: dict[fx.Node, _Region] = {}
    for region in regions:
        inputs = region.inputs
        host = home.get(inputs[0]) if len(inputs) == 1 else None
        if not (host and _shares_a_backward(region.root, inputs[0], reached) and _may_follow(region, host, inputs[0])):
            host = region
        host.terms |= region.terms
        home |= dict.fromkeys(region.terms, host)
    return list(dict.fromkeys(home.values()))


def _shares_a_backward(value: fx.Node, source: fx.Node, reached: dict[fx.Node, int]) -> bool:
    """Whether they may be outputs of one autograd node, where neither is the other's parent, and both are freed."""
    return not needs_grad(source) or reached[value] == reached[source]


def _may_follow(tail: _Region, host: _Region, source: fx.Node) -> bool:
    if host.terms[source].sums or len(host.terms) + len(tail.terms) > MAX_CALLS or effects.is_private(source):
        return False
    others = [node for node in effects.between(host.root, tail.root) if node not in host.terms | tail.terms]
    numbers = [each for node in tail.terms for each in node.all_input_nodes if is_size(each)]
    is_ready = all(each < host.root for each in numbers) and all(map(_may_be_passed, others))
    return is_ready and (tail.terms[tail.root].sums or not any(map(_takes_memory, others)))


def _study(region: _Region, writes: effects.Writes, reached: dict[fx.Node, int]) -> None:
    inputs, results = region.inputs, region.results
    region.volatile = {each for each in (*inputs, *results) if not writes.is_final(each, max(each, region.root).next)}
    region.spent = set(filter(effects.is_private, inputs))
    region.biases = {each: found for each in inputs if (found := _linear_before(each, region))}
    shared = [each for each in results if len(region.readers(each)) > 1]
    is_recorded = needs_grad(region.root) and not effects.is_under_no_grad(region.root)
    if len(inputs) == 1 and region.readers(inputs[0]) and is_recorded:
        shared += inputs * _shares_a_backward(region.root, inputs[0], reached)
    region.forks = {each for each in shared if _may_fork(each, writes)}


def _pays(region: _Region) -> bool:
    """One call has a kernel in PyTorch too, which is as fast unless it has to broadcast, cast or skip gaps."""
    (node, term), *others = region.terms.items()
    if others or region.biases:
        return True
    if term.sums:
        return bool(region.forks) or (term.operator in _SLOW_ALONE and needs_grad(node))
    is_regular = all(example(each) is None or fusing.looks_alike(node, each) for each in region.inputs)
    return not is_regular or bool(region.forks) or term.operator in _SLOW_ALONE or any(map(is_a_slice, region.inputs))


def _linear_before(value: fx.Node, region: _Region) -> tuple[fx.Node, int] | None:
    """The region has its input's gradient at hand, which the layer would read once more to sum it."""
    source, shape = value, fusing.shape_of(value)
    if not (region.terms.keys() >= value.users.keys() and is_large(value) and 1 not in shape[1:]):
        return None
    while nodes.calls(source, nodes.spellings("permute", "transpose")) and nodes.only_user(source.all_input_nodes[0]):
        source = source.all_input_nodes[0]
    bias: Any = source.args[2] if nodes.calls(source, {F.linear}) and len(source.args) == 3 else None
    if not (needs_grad(bias) and needs_grad(source) and fusing.shape_of(bias) == fusing.shape_of(source)[-1:] != (1,)):
        return None
    is_whole = all(len(fusing.shape_of(node)) <= len(shape) for node in region.terms)
    if not (is_whole and all(n in region.terms or _may_be_passed(n) for n in effects.between(source, region.root))):
        return None
    return next(((source, axis) for axis, step in enumerate(strides_of(value)) if step == 1 and shape[axis] > 1), None)


def _is_worth_a_fork(node: fx.Node, home: dict[fx.Node, _Region]) -> bool:
    """Autograd adds two dense gradients as fast as a kernel would. A `cat` hands back a slice."""
    users = {home.get(user, user) for user in node.users if not is_size(user) and user.op != "output"}
    has_a_slice = any(nodes.calls(user, nodes.CAT) for user in node.users)
    return len(users) > 2 or (len(users) == 2 and has_a_slice and node.target is not BATCH_NORM)


def _may_fork(value: fx.Node, writes: effects.Writes, may_leave: bool = False) -> bool:
    """Whether handles may stand for it: nothing writes it or lets one out. Chains pass gradients on by themselves."""
    is_chained = any(user.target is CHAIN for user in value.users)
    is_recorded = needs_grad(value) and not effects.may_be_unrecorded(value)
    return is_large(value) and is_recorded and not is_chained and writes.is_final(value, value.next, may_leave)


class _Writer:
    """Turns a region's terms into steps, and collects their operands."""

    def __init__(self, region: _Region) -> None:
        self.region, self.names = region, dict[fx.Node, str]()
        self.steps: list[Step] = []
        self.inputs: list[fx.Node] = []
        self.numbers: list[Any] = []
        self.volatile: list[str] = []
        self.spent: list[str] = []

    def name(self, value: Any) -> str:
        if isinstance(value, Term):
            read = [self.name, self._vector if value.vector else self.name, self.name]
            names = tuple(reader(each) for reader, each in zip(read, value.operands, strict=False))
            self.steps.append(Step(f"t{len(self.steps)}", value.operator, names, value.settings, value.in_place))
            return self.steps[-1].result
        if not is_tensor(value):
            self.numbers.append(value)
            return f"k{len(self.numbers) - 1}"
        if value not in self.names:
            term = self.region.terms.get(value)
            self.names[value] = name = self.name(term) if term else self._input(value)
            self.volatile += [name] * (value in self.region.volatile)
            self.spent += [name] * (value in self.region.spent)
            if value in self.region.biases:
                linear, axis = self.region.biases[value]
                self.names[value] = self.name(Term("bias", (value, linear.args[2]), (axis,)))
                linear.update_arg(2, None)
        return self.names[value]

    def _input(self, node: fx.Node) -> str:
        self.inputs.append(node)
        return f"x{len(self.inputs) - 1}"

    def _vector(self, node: fx.Node) -> str:
        """It is an input of its own each time, as its axis is not that of broadcasting."""
        name = self._input(node)
        self.volatile += [name] * (not weights.is_a_cast(node))
        return name


def _replace(region: _Region) -> None:
    graph, writer, root = region.root.graph, _Writer(region), region.root
    for node in sorted(region.terms):
        writer.name(node)
    handles: list[tuple[fx.Node, list[fx.Node]]] = []
    for value in [*region.results, *(each for each in region.inputs if each in region.forks)]:
        readers = region.readers(value)
        count = min(sum(not is_size(each) for each in readers), MAX_HANDLES) if value in region.forks else 1
        readers.sort(key=is_size)
        handles += [(value, [each]) for each in readers[: max(count - 1, 0)]] + [(value, readers[max(count - 1, 0) :])]
    program = str(Program(writer.steps, [writer.name(value) for value, _ in handles]))
    with graph.inserting_before(root.next):
        settings = map(tuple, (writer.numbers, writer.volatile, writer.spent))
        call = graph.call_function(POINTWISE, (writer.inputs, program, *settings))
        call.meta = _meta_of(root) | {"example_value": tuple(example(value) for value, _ in handles)}
        for i, (value, readers) in enumerate(handles):
            handle = graph.call_function(operator.getitem, (call, i))
            handle.meta = _meta_of(value)
            for reader in readers:
                reader.replace_input_with(value, handle)
    for node in sorted(region.terms, reverse=True):
        graph.erase_node(node)


def _meta_of(node: fx.Node) -> dict[str, Any]:
    """Without the marks of other patterns."""
    return {key: value for key, value in node.meta.items() if not key.startswith("hotops")}


def _may_be_passed(node: fx.Node) -> bool:
    """Whether a region's calls may change places with it."""
    written = effects.writes(node)
    return written is not None and all(map(effects.is_private, written)) and not effects.communicates(node)


def _takes_memory(node: fx.Node) -> bool:
    return effects.is_fresh(node) and not is_size(node) and not is_small(node)
