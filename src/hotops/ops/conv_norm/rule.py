"""Where the fused kernels run without tuning. The limits come from ResNet's and MobileNet's layers on an H100."""

from hotops.ops.conv_norm import geometry
from hotops.ops.conv_norm.problem import Problem

OUTPUTS_AN_INPUT = 1 << 17
"""Values of output for each input channel, from which training repays its small launches."""
DEEPEST = 1024
"""Input channels, above which the vendor's product gains more than a pass of the norm costs."""
FILLS_THE_DEVICE = 1 << 22
"""Values of output. With fewer, the vendor splits a deep product to keep the processors busy."""


def reason_to_part(problem: Problem) -> str | None:
    pixels, outputs, inputs = problem.extent
    if problem.has_window:
        return "the vendor's convolution is faster for a filter with a window"
    if not geometry.streams(problem):
        pays = geometry.is_roomy(problem) and inputs <= DEEPEST and pixels * outputs >= FILLS_THE_DEVICE
        return None if pays and not problem.norm.training else "the vendor's product is faster for so many inputs"
    if problem.norm.training and pixels * outputs < OUTPUTS_AN_INPUT * max(inputs, 128):
        return "the output is too small to repay the covariances"
    return None
