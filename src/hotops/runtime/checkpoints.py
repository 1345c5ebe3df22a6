"""The runs of `torch.utils.checkpoint`, in its form that is not reentrant and so compares what they save."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def current_run() -> Any:
    """An object that stands for the first run or the recomputation under way, or None. It is the hook that packs."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def begun_by(run: Any) -> Any:
    """The checkpoint, which lives for as long as it may be recomputed. None unless that is its first run."""
    cell = dict(zip(run.__code__.co_freevars, run.__closure__ or (), strict=True)).get("frame")
    return cell and cell.cell_contents


def wrap_recomputation(checkpoint: Any, wrapper: Callable[..., None]) -> None:
    """It becomes `wrapper(recompute, *args)`."""
    checkpoint.recompute_fn = partial(wrapper, checkpoint.recompute_fn)
