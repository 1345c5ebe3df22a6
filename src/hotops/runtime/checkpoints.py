"""The runs of `torch.utils.checkpoint`, in its form that is not reentrant and so compares what they save."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch

from hotops.runtime import modes

T = TypeVar("T")


@dataclass
class Run:
    """A function that its first run has routed must be routed again, even if a trace would serve by then."""

    routed: set[tuple[int, int]]
    """Shared by all runs of one checkpoint. A site's id, and which of its calls."""
    calls: Counter[int] = field(default_factory=Counter)
    is_recomputation: bool = False

    def as_at_first(self, site: object, choose_trace: Callable[[], T | None]) -> T | None:
        self.calls[id(site)] += 1
        turn = id(site), self.calls[id(site)]
        if (trace := None if turn in self.routed else choose_trace()) is None:
            self.routed.add(turn)
        return trace


class Enclosing:
    """The checkpoints around one model."""

    def __init__(self) -> None:
        self.pending: WeakSet[Any] = WeakSet()
        """Those that may yet call it again."""
        self._runs: WeakKeyDictionary[Any, Run] = WeakKeyDictionary()

    def join(self, run: Any) -> Run | None:
        """`run` is from `current_run`."""
        if run not in self._runs and (begun := _begun_by(run)):
            self._runs[run] = Run(set())
            self.pending.add(begun)
            wrap_recomputation(begun, partial(self._recompute, self._runs[run].routed))
        return self._runs.get(run)

    def _recompute(self, routed: set[tuple[int, int]], recompute: Callable[..., None], *args: Any) -> None:
        self._runs[current_run()] = Run(routed, is_recomputation=True)
        recompute(*args)


def will_be_recomputed() -> bool:
    return modes.has_saved_tensor_hooks() and not modes.in_backward()


def current_run() -> Any:
    """An object that stands for the first run or the recomputation under way, or None. It is the hook that packs."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def _begun_by(run: Any) -> Any:
    """The checkpoint, which lives for as long as it may be recomputed. None unless that is its first run."""
    cell = dict(zip(run.__code__.co_freevars, run.__closure__ or (), strict=True)).get("frame")
    return cell and cell.cell_contents


def wrap_recomputation(checkpoint: Any, wrapper: Callable[..., None]) -> None:
    """It becomes `wrapper(recompute, *args)`."""
    checkpoint.recompute_fn = partial(wrapper, checkpoint.recompute_fn)
