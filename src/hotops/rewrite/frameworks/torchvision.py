"""A detector's networks get a graph each. The box arithmetic around them would break into dozens, with no kernel."""

from types import FunctionType

_MODULES = "torchvision.models.detection.", "torchvision.ops.poolers"
_CLASSES = {
    "AnchorGenerator", "DefaultBoxGenerator", "FCOS", "GeneralizedRCNN", "GeneralizedRCNNTransform",
    "MultiScaleRoIAlign", "RegionProposalNetwork", "RetinaNet", "RoIHeads", "SSD",
}  # fmt: skip


def is_box_arithmetic(function: FunctionType) -> bool:
    owner, _, name = function.__qualname__.rpartition(".")
    return str(function.__module__).startswith(_MODULES) and (owner in _CLASSES or name == "compute_loss")
