"""Layer norm's public function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotops.ops.layer_norm.operators import LAYER_NORM
from hotops.runtime.modes import any_autocast


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    if torch.is_grad_enabled() and any_autocast() and isinstance(input, Tensor) and input.element_size() == 2:
        input = input.clone()  # PyTorch's backward keeps autocast's copy, so the caller is free to overwrite the input
    return LAYER_NORM(input, normalized_shape, weight, bias, eps, None)
