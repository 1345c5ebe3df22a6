"""The tiles that a pass is offered."""

from hotops.ops.conv import depthwise, grouped
from hotops.ops.conv.geometry import Geometry, Pass
from hotops.ops.conv.work import Tile

MAX_SPAN = 16
"""Of a walk's filter, down the image. It holds that many rows."""


def tiles(geometry: Geometry, which: Pass) -> dict[str, Tile]:
    """By candidate name, the default first."""
    family, rows = depthwise if geometry.is_depthwise else grouped, geometry.axes[0]
    can_walk = len(geometry.axes) == 2 and rows.padding <= (rows.taps - 1) * rows.dilation < MAX_SPAN
    walks, sweep = family.walks(geometry, which) if can_walk else [], family.sweep(geometry, which)
    if not walks:
        return {"triton": sweep}
    if family.sweeps_faster(geometry, which):
        return {"triton": sweep, "triton-walk": walks[0]}
    return dict(zip(("triton", "triton-other"), walks, strict=False)) | {"triton-sweep": sweep}
