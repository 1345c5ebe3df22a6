"""Runs a model channels-last inside its graph.

Given contiguous images, cuDNN transposes every operand of every convolution, forward and backward. So convolutions get
*turned* operands, and what follows them stays turned for as long as all its users are calls that cannot tell. Any other
value is turned back as soon as it is made, so that all its users see the same tensor, with PyTorch's strides.

A channels-last model has contiguous stretches too, as after each group norm. Those are turned by leaving out the call
to `contiguous` that begins them. PyTorch has no channels-last for sequences: they are convolved as thin images.
"""

import math
import operator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from hotops.ops.group_norm import MODELS_GROUP_NORM
from hotops.rewrite import effects, miopen, nodes, weights
from hotops.rewrite.patterns import conv
from hotops.rewrite.turning import as_image, turned, turned_back
from hotops.runtime import device, layouts
from hotops.runtime.dynamo import example, example_geometry, inherit, is_module_state, is_size, needs_grad
from hotops.runtime.modes import convolutions_may_use_tf32, is_deterministic

SAVING = 3
"""Transpositions that a convolution's input and output are spared: one in each pass."""
COST = 4
"""What one at a region's edge costs: PyTorch's copy takes twice as long as cuDNN's, and backward makes another."""

_AS_IMAGES: dict[object, tuple[Any, tuple[str, ...]]] = {
    torch.conv1d: (torch.conv2d, ("stride", "padding", "dilation", "groups")),
    torch.conv_transpose1d: (torch.conv_transpose2d, ("stride", "padding", "output_padding", "groups", "dilation")),
}
"""Each with its settings in order."""


@dataclass(eq=False)
class _Region:
    """Nodes that pass turned values to each other."""

    convolutions: list[fx.Node] = field(default_factory=list)
    entries: list[fx.Node] = field(default_factory=list)
    """The convolutions whose input comes from outside."""
    copies: list[fx.Node] = field(default_factory=list)
    """The calls that make a channels-last value contiguous."""
    exits: list[fx.Node] = field(default_factory=list)
    inside: list[fx.Node] = field(default_factory=list)

    @property
    def side_entries(self) -> dict[fx.Node, list[fx.Node]]:
        """Other calls, each with its operands from outside that would get a channels-last gradient."""
        inside, convolutions = set(self.inside), set(self.convolutions)
        enters = cache(
            lambda each: each not in inside and needs_grad(each) and _is_image(each) and _is_contiguous(each)
        )
        return {
            node: operands
            for node in (*self.inside, *self.exits)
            if node not in convolutions and not nodes.calls(node, effects.VIEWS | effects.RESHAPES)
            if (operands := list(filter(enters, node.all_input_nodes)))
        }

    @property
    def has_sequences(self) -> bool:
        return any(node.target in _AS_IMAGES for node in self.convolutions)

    @property
    def pays(self) -> bool:
        if is_deterministic():  # the answer must not depend on the sizes that are traced
            return bool(self.convolutions or self.copies)
        spared = sum(_elements(node) + _elements(node.args[0]) for node in self.convolutions)
        edges = sum(map(_elements, [*self.exits, *(node.args[0] for node in self.entries)]))
        edges += sum(_elements(each) for operands in self.side_entries.values() for each in operands) // 2
        readers = {user for node in self.inside for user in node.users if _is_turned_anyway(user)}
        copied = sum(map(_elements, [*self.copies, *(reader.args[0] for reader in readers)]))
        return SAVING * spared + COST * copied > COST * edges


def apply(graph: fx.Graph, for_compiler: bool = False) -> None:
    """A compiler readies weights for itself, and has been measured on images only."""
    writes = effects.Writes()
    regions = [
        region for region in _regions(graph, writes) if region.pays and not (for_compiler and region.has_sequences)
    ]
    raced = miopen.raced(graph, [each for each in regions if each.convolutions])
    regions = [each for each in regions if each in raced or not each.convolutions]
    needed = {copy for region in regions for copy in region.copies if _must_stay_a_copy(copy, writes)}
    convolutions = {node for region in regions for node in region.convolutions}
    prepared = set() if for_compiler else weights.prepare(graph, convolutions)
    for region in regions:
        _turn(graph, region, prepared)
    for node in (node for region in regions for node in region.inside if _makes_contiguous(node)):
        if node in needed:
            node.target = "clone"
        else:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _regions(graph: fx.Graph, writes: effects.Writes) -> list[_Region]:
    home: dict[fx.Node, _Region] = {}
    regions: list[_Region] = []
    doubted = _doubted(graph)
    cannot_tell = cache(lambda user: _cannot_tell(user, user in doubted, writes))
    for node in graph.nodes:
        if node in doubted or node in home:
            continue
        starts, copies = _is_convolution(node), _is_a_copy(node)
        touched = list(dict.fromkeys(home[each] for each in node.all_input_nodes if each in home))
        if not (starts or copies or (touched and _passes_layout_on(node))):
            continue
        if not touched:
            regions.append(_Region())
        region, *others = touched or regions[-1:]
        for other in others:
            regions.remove(other)
            home |= dict.fromkeys(other.inside, region)
            for name, members in vars(other).items():
                getattr(region, name).extend(members)
        region.convolutions += [node] * starts
        region.copies += [node] * copies
        region.entries += [node] * (starts and node.args[0] not in home)
        family = list(effects.aliases(node))
        if all(cannot_tell(user) for member in family for user in member.users):
            region.inside += family
            home |= dict.fromkeys(family, region)
        else:
            region.exits.append(node)
    return regions


def _turn(graph: fx.Graph, region: _Region, prepared: set[fx.Node]) -> None:
    entries = set(region.entries)
    for node in region.convolutions:
        output = example(node)
        assert output is not None
        for position in [0] * (node in entries) + [1] * _is_left_to_turn(node, prepared):
            with graph.inserting_before(node):
                node.update_arg(position, graph.call_function(turned, (node.args[position], output.dtype)))
    for node, operands in region.side_entries.items():
        with graph.inserting_before(node):  # a view's backward makes the gradient contiguous
            views = {each: graph.call_function(layouts.contiguous_view, (each,)) for each in operands}
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda each: views.get(each, each))  # noqa: B023
    for node in region.inside:
        if nodes.calls(node, {"view"}):
            node.target = "reshape"
    moved = {node: nodes.followed_by(node, turned_back) for node in region.exits}
    for node, copy in moved.items():
        inherit(node, copy)
    for node in region.convolutions:
        if (convolution := moved.get(node, node)).target in _AS_IMAGES:
            _convolve_as_image(convolution)


def _convolve_as_image(node: fx.Node) -> None:
    """Of one row, or if it is dilated of one column: along a row, cuDNN can then take fifty times as long."""
    named, axis = _sequence_arguments(node), 2 + _is_dilated(node)
    with node.graph.inserting_before(node):
        for name in ("input", "weight"):
            named[name] = node.graph.call_function(as_image, (named[name], axis))
    for name, neutral in {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}.items():
        if name in named and not isinstance(given := named[name], str):
            value = given[0] if isinstance(given, tuple | list) else given
            named[name] = (neutral, value) if axis == 2 else (value, neutral)
    node.target, node.args, node.kwargs = _AS_IMAGES[node.target][0], (), named
    del nodes.followed_by(node, torch.squeeze, axis).meta["example_value"]


def _sequence_arguments(node: fx.Node) -> dict[str, Any]:
    return dict(zip(("input", "weight", "bias", *_AS_IMAGES[node.target][1]), node.args, strict=False)) | node.kwargs


def _is_dilated(node: fx.Node) -> bool:
    return _sequence_arguments(node).get("dilation", 1) not in (1, (1,), [1])


def _is_faster_as_image(node: fx.Node, output: Tensor, weight: Tensor) -> bool:
    """cuDNN's choice of kernel is erratic on such thin images. These kinds have not been seen to lose."""
    is_regular = all(width % 8 == 0 for width in example_geometry(weight)[0][:2])
    is_dense = _sequence_arguments(node).get("groups", 1) == 1
    is_risky = _is_dilated(node) and (needs_grad(node) or node.target is torch.conv_transpose1d)
    return output.dtype.itemsize == 2 and is_regular and is_dense and not is_risky


def _doubted(graph: fx.Graph) -> set[fx.Node]:
    """What follows a channels-last value may have other strides than the contiguous ones that Dynamo expects."""
    doubted: set[fx.Node] = set()
    for node in graph.nodes:
        operands = node.all_input_nodes
        if is_size(node) or _is_channels_last(node) or _makes_contiguous(node) or nodes.calls(node, effects.CONTIGUOUS):
            continue
        if nodes.calls(node, _AS_IMAGES):  # it makes its input contiguous
            operands = operands[1:]
        is_decided_by_first = _is_elementwise(node) and not _is_channels_last(operands[0])
        is_plain = nodes.calls(node, nodes.CAT) or is_decided_by_first or not any(map(_is_channels_last, operands))
        if not (is_plain and doubted.isdisjoint(operands)):
            doubted.add(node)
    return doubted


def _makes_contiguous(node: fx.Node) -> bool:
    return nodes.calls(node, {"contiguous"}) and len(node.args) == 1 and not node.kwargs


def _is_a_copy(node: fx.Node) -> bool:
    """Whether it makes a channels-last value contiguous, for users that only read that."""
    if not (_makes_contiguous(node) and _is_plainly_channels_last(node.args[0]) and _is_contiguous(node)):
        return False
    return not any(effects.is_in_place(user) for member in effects.aliases(node) for user in member.users)


def _must_stay_a_copy(copy: fx.Node, writes: effects.Writes) -> bool:
    """Whether it stops a gradient, or its source could be overwritten while it is read, in forward or in backward."""
    (source,), readers = copy.all_input_nodes, [user for member in effects.aliases(copy) for user in member.users]
    if needs_grad(source) and not needs_grad(copy):
        return True
    if any(map(needs_grad, readers)):
        return not writes.is_final(source, copy)
    return writes.may_change(source, copy, max(readers, default=copy).next)


def _is_left_to_turn(convolution: fx.Node, prepared: set[fx.Node]) -> bool:
    """A weight with one tap, or one input, lies right already. Only its gradient would need other strides."""
    weight = example(convolution.args[1])
    if weight is None or convolution.args[1] in prepared:
        return False
    _, channels, *taps = example_geometry(weight)[0]
    return (weight.requires_grad and needs_grad(convolution)) or min(channels, math.prod(taps)) > 1


def _cannot_tell(user: fx.Node, is_doubted: bool, writes: effects.Writes) -> bool:
    """Whether a call does the same whatever its inputs' strides, and we can give its result PyTorch's."""
    if nodes.calls(user, effects.DROPOUT | effects.DRAWS_IN_PLACE):  # it draws its numbers in the order of memory
        return effects.drops_nothing(user)
    if nodes.calls(user, effects.RESHAPES):
        return _leaves_channels_alone(user, writes)
    if nodes.calls(user, effects.VIEWS):
        gathers = user.target is operator.getitem and not all(map(is_size, user.all_input_nodes[1:]))
        return not gathers and "memory_format" not in user.kwargs
    is_blind = nodes.calls(user, {*effects.CONTIGUOUS, "size"}) or effects.is_in_place(user)
    if is_blind or _takes_any_sequence(user) or _is_turned_anyway(user) or _follows_its_first_operand(user):
        return True
    return not is_doubted and (_is_convolution(user) or _passes_layout_on(user))


def _leaves_channels_alone(reshape: fx.Node, writes: effects.Writes) -> bool:
    """Whether it changes nothing, or only regroups pixels, where it does not matter if that takes a copy."""
    source = reshape.all_input_nodes[0]
    before, after = example(source), example(reshape)
    if before is None or after is None or not _is_contiguous(source) or nodes.calls(reshape, {"contiguous"}):
        return _makes_contiguous(reshape) and _is_contiguous(source)
    is_alike = example_geometry(before)[0][:2] == example_geometry(after)[0][:2]
    takes_sizes = not (reshape.kwargs or isinstance(reshape.args[-1], torch.dtype))  # so a `view` can be a `reshape`
    is_method = reshape.op == "call_method" and takes_sizes
    return is_alike and is_method and _is_image(reshape) and writes.is_final(source, reshape)


def _is_turned_anyway(user: fx.Node) -> bool:
    """Whether it is a convolution whose weight makes it channels-last."""
    is_convolution = nodes.calls(user, effects.CONVOLUTIONS) and not nodes.calls(user, _AS_IMAGES)
    return is_convolution and len(user.args) > 1 and _is_channels_last(user) and _is_never_turned(user.args[1])


def _takes_any_sequence(user: fx.Node) -> bool:
    """Whether it stays a sequence's convolution, and so gives a contiguous result, but has a channels-last kernel."""
    is_dense = nodes.calls(user, _AS_IMAGES) and bool(user.meta.get(conv.DENSE)) and not _is_convolution(user)
    return is_dense and len(user.args) > 1 and is_module_state(user.args[1])


def _follows_its_first_operand(user: fx.Node) -> bool:
    """Whether it is elementwise, and that operand makes it channels-last."""
    first = user.args[0] if _is_elementwise(user) and user.args else None
    is_whole = _is_plainly_channels_last(first) and _elements(first) == _elements(user)
    return is_whole and _is_plainly_channels_last(user) and _is_never_turned(first)


def _is_never_turned(value: Any) -> bool:
    """Whether it is channels-last, and no view of something that could be turned."""
    root = value
    while isinstance(root, fx.Node) and not _makes_contiguous(root) and (source := effects.viewed(root)):
        root = source
    return _is_channels_last(value) and (_is_channels_last(root) or nodes.calls(root, effects.CONTIGUOUS))


def _is_elementwise(node: fx.Node) -> bool:
    """As far as layout goes."""
    is_known = nodes.calls(node, effects.ELEMENTWISE | {MODELS_GROUP_NORM}) and bool(node.all_input_nodes)
    return is_known and "memory_format" not in node.kwargs and not node.kwargs.get("out")


def _passes_layout_on(node: fx.Node) -> bool:
    """Of a sequence, PyTorch's other operators would make a contiguous copy."""
    copies = {_rank(each) for each in (node, *node.all_input_nodes[:1])} == {3}
    return effects.keeps_layout(node) and _is_contiguous(node) and (_is_elementwise(node) or not copies)


def _is_convolution(node: fx.Node) -> bool:
    """Whether it is a contiguous one that would be faster channels-last."""
    if not nodes.calls(node, effects.CONVOLUTIONS) or len(node.args) < 2 or not _is_contiguous(node):
        return False
    output, weight = example(node), example(node.args[1])
    if output is None or weight is None or output.dim() != weight.dim():
        return False
    if node.target in _AS_IMAGES and not _is_faster_as_image(node, output, weight):
        return False
    if node.target in _AS_IMAGES and needs_grad(node) and effects.is_under_no_grad(node):
        return False  # its result would be a view, which the `+=` that gives it a gradient may not overwrite
    if device.precedes_ampere(output.device):  # channels-last can slow a grouped convolution 30-fold there
        return output.dtype is torch.float16 and nodes.argument(node, 6, "groups", 1) == 1 and _is_faster_turned(output)
    return _is_faster_turned(output)


def _is_faster_turned(output: Tensor) -> bool:
    """Only the matrix units want channels-last, and MIOpen has it only by a setting."""
    uses_tf32 = output.dtype is torch.float32 and convolutions_may_use_tf32() and torch.version.hip is None
    if not (output.is_cuda and (uses_tf32 or output.dtype.itemsize == 2)):
        return False
    place, rank = output.device, max(output.dim(), 4)
    return miopen.may_switch_on(place) or layouts.has_channels_last_convolution(rank, output.dtype, place)


def _is_contiguous(node: object) -> bool:
    value = example(node)
    if value is None or value.layout is not torch.strided:
        return False
    shape, strides = example_geometry(value)
    return strides == layouts.contiguous_strides(shape)


def _rank(node: object) -> int:
    value = example(node)
    return 0 if value is None or value.layout is not torch.strided else value.dim()


def _is_image(node: object) -> bool:
    """Or a volume, or a sequence."""
    return 3 <= _rank(node) <= 5


def _is_plainly_channels_last(node: object) -> bool:
    value = example(node)
    if value is None or not _is_image(node):
        return False
    shape, strides = example_geometry(value)
    pairs = zip(shape, strides, layouts.channels_last_strides(shape), strict=True)
    return min(shape[1], math.prod(shape[2:])) > 1 and all(size == 1 or a == b for size, a, b in pairs)


def _is_channels_last(node: object) -> bool:
    """With or without gaps."""
    value = example(node)
    if value is None or not _is_image(node) or _is_contiguous(node):
        return False
    shape, strides = example_geometry(value)
    return strides[1] == 1 and strides[-1] >= shape[1]


def _elements(node: object) -> int:
    value = example(node)
    return 0 if value is None else math.prod(example_geometry(value)[0])
