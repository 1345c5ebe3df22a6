"""Layer norm's public function."""

from collections.abc import Sequence

from torch import Tensor

from hotops.ops.layer_norm.operators import LAYER_NORM


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    return LAYER_NORM(input, normalized_shape, weight, bias, eps, None)
