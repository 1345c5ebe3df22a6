"""Decides by a race whether MIOpen's convolutions run channels-last.

PyTorch hands MIOpen contiguous copies unless `SWITCH` is set, because channels-last loses on Radeons, and on Instinct
GPUs for some grouped convolutions. Backward reads the variable again, so it can only be set for the whole process.
"""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, fx

from hotops.rewrite import effects, nodes
from hotops.runtime import layouts, machine
from hotops.runtime.dynamo import example, example_geometry, needs_grad
from hotops.runtime.modes import apart, is_deterministic
from hotops.tuner import state
from hotops.tuner.timing import wall_timer

log = logging.getLogger("hotops")

SWITCH = "PYTORCH_MIOPEN_SUGGEST_NHWC"
INSTINCT = "gfx90a", "gfx942", "gfx950"
MARGIN = 0.95
"""Channels-last must take less than this share of the time."""
CALLS, ROUNDS = 4, 3


class Region(Protocol):
    convolutions: list[fx.Node]
    entries: list[fx.Node]
    exits: list[fx.Node]


R = TypeVar("R", bound=Region)


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    learns: bool

    def make(self, is_contiguous: bool) -> Tensor:
        strides = layouts.dense_strides(self.shape, is_contiguous)
        tensor = torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)
        return tensor.fill_(0.5).requires_grad_(self.learns)


def may_switch_on(device: torch.device) -> bool:
    """A value that the user has given stands."""
    return machine.architecture(device) in INSTINCT and SWITCH not in os.environ


def raced(graph: fx.Graph, regions: list[R]) -> list[R]:
    """The regions that are faster turned. The switch stays on if there is one, or if a channels-last model gains."""
    if torch.version.hip is None:
        return regions
    if SWITCH not in os.environ and _would_break(graph):
        return []
    if asking := [node for node in graph.nodes if _asks_for_channels_last(node)]:
        _wins(asking, [])
    return [each for each in regions if _wins(each.convolutions, [*each.exits, *(n.args[0] for n in each.entries)])]


def _would_break(graph: fx.Graph) -> bool:
    """Whether it takes a view that works only as long as MIOpen makes channels-last operands contiguous."""
    changed: set[fx.Node] = set()
    for node in graph.nodes:
        operands = node.all_input_nodes
        is_source = nodes.calls(node, effects.CONVOLUTIONS) and any(map(_suggests_channels_last, operands))
        if is_source or not (changed.isdisjoint(operands) or nodes.calls(node, {"contiguous"})):
            changed.add(node)
    views = (node for node in changed if nodes.calls(node, {"view", "view_as"}))
    return not all(_is_a_view_channels_last(example(node.args[0]), example(node)) for node in views)


def _suggests_channels_last(node: fx.Node) -> bool:
    value = example(node)
    return value is not None and layouts.suggests_channels_last(_on_meta(*example_geometry(value)))


def _is_a_view_channels_last(source: Tensor | None, view: Tensor | None) -> bool:
    if source is None or view is None or source.dim() not in (3, 4, 5) or source.dtype != view.dtype:
        return True
    shape = example_geometry(source)[0]
    try:
        _on_meta(shape, layouts.channels_last_strides(shape)).view(example_geometry(view)[0])
    except (RuntimeError, ValueError):
        return False
    return True


def _on_meta(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(shape, strides, device="meta")


def _asks_for_channels_last(node: fx.Node) -> bool:
    weight = example(node.args[1]) if nodes.calls(node, effects.CONVOLUTIONS) and len(node.args) > 1 else None
    if weight is None or not may_switch_on(weight.device):
        return False
    shape, strides = example_geometry(weight)
    return strides == layouts.channels_last_strides(shape) != layouts.contiguous_strides(shape)


def _wins(convolutions: Sequence[fx.Node], edges: Sequence[Any]) -> bool:
    """`edges` are the values that would be transposed."""
    if is_deterministic():  # rounding must not depend on a clock
        return False
    if any(len(_operand(node, node).shape) == 3 for node in convolutions):  # PyTorch would time contiguous copies
        return False
    is_unset, wins = SWITCH not in os.environ, False
    with state.turn_to_measure() as may_measure:
        if not may_measure:
            return False
        try:
            os.environ.setdefault(SWITCH, "1")
            contiguous, turned = apart(lambda: _race(convolutions, edges))
            wins = turned < MARGIN * contiguous
            log.debug("hotops: convolutions take %.3f ms contiguous and %.3f turned", 1e3 * contiguous, 1e3 * turned)
        except Exception as error:  # as when memory runs out, or MIOpen has no kernel
            log.debug("hotops: convolutions stay contiguous, as they could not be raced: %r", error)
        finally:
            if is_unset and not wins:
                del os.environ[SWITCH]
    if is_unset and wins:
        state.reconsider_choices()
    return wins


def _race(convolutions: Sequence[fx.Node], edges: Sequence[Any]) -> tuple[float, float]:
    """Seconds for a step's convolutions, contiguous and channels-last."""
    calls = [_call(node) for node in convolutions]
    contiguous, turned = (
        sum(_convolution_seconds(*call, is_contiguous) for call in calls) for is_contiguous in (True, False)
    )
    return contiguous, turned + sum(_transposition_seconds(_operand(edge, edge)) for edge in edges)


def _call(node: fx.Node) -> tuple[Any, ...]:
    """Without the bias, which costs the same either way."""
    settings = tuple(map(_frozen, node.args[3:]))
    keywords = tuple((name, _frozen(value)) for name, value in node.kwargs.items() if name != "bias")
    return node.target, _operand(node.args[0], node), _operand(node.args[1], node), settings, keywords


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _operand(node: Any, user: fx.Node) -> Operand:
    """In the dtype that autocast gives it."""
    value, result = example(node), example(user)
    assert value is not None
    assert result is not None
    return Operand(example_geometry(value)[0], result.dtype, value.device, needs_grad(node) and needs_grad(user))


@functools.cache
def _convolution_seconds(
    convolve: Callable[..., Tensor], x: Operand, weight: Operand, settings: Any, keywords: Any, is_contiguous: bool
) -> float:
    operands = x.make(is_contiguous), weight.make(is_contiguous)

    def step() -> None:
        y = convolve(*operands, None, *settings, **dict(keywords))
        if y.requires_grad:
            torch.autograd.grad(y, [each for each in operands if each.requires_grad], y.detach())

    return _seconds(step, x.device)


@functools.cache
def _transposition_seconds(value: Operand) -> float:
    source, target = (value._replace(learns=False).make(is_contiguous) for is_contiguous in (True, False))
    return (1 + value.learns) * _seconds(lambda: target.copy_(source), value.device)


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    timer = wall_timer([step] * CALLS, device)
    with torch.autograd.set_multithreading_enabled(False):
        step()  # MIOpen chooses its kernels
        return min(timer() for _ in range(ROUNDS))
