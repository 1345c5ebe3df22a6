"""A detector's networks get a graph each. The box arithmetic around them would break into dozens, with no kernel."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from hotops.ops import nms
from hotops.ops.nms.plan import MAX_BOXES
from hotops.runtime import modes, patches
from hotops.tuner.settings import current_backend

LEAST_BOXES = 2048
"""With fewer, torchvision's suppression is over before ours is launched."""

_DETECTION, _BOXES = "torchvision.models.detection.", "torchvision.ops.boxes"
_WITH_LAYERS = {"FCOS", "GeneralizedRCNN", "RegionProposalNetwork", "RetinaNet", "RoIHeads", "SSD"}
_WITHOUT_LAYERS = {
    _BOXES, "torchvision.ops.poolers", *(_DETECTION + name for name in ("_utils", "anchor_utils", "transform")),
}  # fmt: skip


def is_box_arithmetic(function: FunctionType) -> bool:
    owner, _, name = function.__qualname__.rpartition(".")
    return str(function.__module__).startswith(_DETECTION) and (owner in _WITH_LAYERS or name == "compute_loss")


def shortcut(function: FunctionType, module: str, route: Callable[[Any], Any]) -> Callable[..., Any] | None:
    """What to call in place of routing a function, if anything. Only the way to a suppression is routed."""
    code = function.__code__
    if module == "torch.jit._trace" and function.__module__ == _BOXES and not modes.interception():
        return route(getattr(function, "__original_fn"))  # the wrapper only serves TorchScript
    if module == _BOXES and code.co_name == "nms":
        return partial(_nms, function)
    has_no_layers = module in _WITHOUT_LAYERS or (code.co_name != "forward" and is_box_arithmetic(function))
    return function if has_no_layers and "nms" not in "".join(code.co_names) else None


def _nms(original: FunctionType, *args: Any, **kwargs: Any) -> Any:
    is_ours = len(args) == 3 and not kwargs and _gains(*args)
    return patches.hidden_from(nms.nms)(*args) if is_ours else original(*args, **kwargs)


def _gains(boxes: Any, scores: Any, threshold: Any) -> bool:
    if modes.interception() or current_backend() == "torch" or type(threshold) is not float:
        return False
    are_floats = all(
        modes.is_plain(each) and (each.dtype is torch.float32 or modes.autocast_dtype(each)) for each in (boxes, scores)
    )
    fit = are_floats and scores.dim() == 1 and (boxes.shape, boxes.device) == ((len(scores), 4), scores.device)
    return fit and LEAST_BOXES <= len(scores) <= MAX_BOXES
