"""When the vendor's call is the default. The figures are an H200's."""

from hotops.ops.conv.geometry import Geometry, Pass


def reason_to_hand_over(geometry: Geometry, which: Pass) -> str | None:
    return None


def is_long(geometry: Geometry) -> bool:
    return geometry.products > 2**31
