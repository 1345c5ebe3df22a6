"""Calls that are not captured: a profiler's, an exporter's, those under a node's hook, and those with no kernels."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hotops.rewrite.frameworks import EXPORTERS
from hotops.runtime import checkpoints, device, modes
from hotops.tuner.settings import current_backend

PROFILED_CALLS = 16
"""A profiler makes a few calls. Hooks that stay for more are captured like any others."""

NODE_HOOK = "a hook from `register_backward_hook` needs PyTorch's own operators; use `register_full_backward_hook`"

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class Profilers:
    """Tells the calls of FLOP counters and model summaries, by their forward hook on every convolution."""

    def __init__(self) -> None:
        self._hooks_made, self._hooks, self._calls_left = -1, [-1], 0

    def is_calling(self, model: nn.Module) -> bool:
        if self._calls_left or self._hooks_made != modes.hooks_made():
            self._hooks_made, hooks = modes.hooks_made(), _hooks_of_every_convolution(model)
            if hooks != self._hooks:
                self._hooks, self._calls_left = hooks, PROFILED_CALLS if len(hooks) > 1 else 0
        # A checkpoint's recomputation must run as its forward did.
        if not self._calls_left or modes.has_saved_tensor_hooks() or modes.in_backward():
            return False
        self._calls_left -= 1
        return True


def _hooks_of_every_convolution(model: nn.Module) -> list[int]:
    """The id of each one's latest. Empty if one has none."""
    hooks = []
    for layer in model.modules():
        if isinstance(layer, CONVOLUTIONS):
            if not layer._forward_hooks:
                return []
            hooks.append(max(layer._forward_hooks))
    return hooks


class NodeHooks:
    """`register_backward_hook` hooks the last autograd node of a module's call, which fusion would replace."""

    def __init__(self) -> None:
        self._hooks_made, self._is_inside = -1, False
        self._checkpoints = checkpoints.Enclosing()

    def obstacle(self, model: nn.Module) -> str | None:
        """The hook may be the model's, a layer's, or that of a module that is calling it."""
        if self._is_inside or self._hooks_made != modes.hooks_made():
            self._hooks_made, self._is_inside = modes.hooks_made(), any(map(modes.has_node_hook, model.modules()))
        is_hooked = self._is_inside or modes.is_under_node_hook()
        if (current := checkpoints.current_run()) and (run := self._checkpoints.join(current)):
            is_free = run.is_recomputation or not is_hooked  # it goes by its first run alone
            is_hooked = not run.as_at_first(self, lambda: is_free or None)
        return NODE_HOOK if is_hooked else None


def is_exporters_dry_run() -> bool:
    """Around the call that it traces, an exporter makes ordinary ones."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") not in EXPORTERS:
        frame = frame.f_back
    return frame is not None


def device_without_kernels(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """Where the call runs, if that is no GPU and has no kernels. The backend "triton" is left to raise its error."""
    found = None
    for tensor in _tensors(model, args, kwargs):
        if tensor.is_cuda or not device.obstacle(found := tensor.device):
            return None
    return None if current_backend() == "triton" else found


def _tensors(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The quickest to reach come first."""
    yield from (each for each in args if isinstance(each, Tensor))
    yield from model.parameters()
    yield from (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
