"""Running out of memory, whoever reports it."""

import torch

_SIGNS = "out of memory", "_STATUS_ALLOC_FAILED", "can't allocate memory"
"""From a GPU's driver, from its libraries, and from PyTorch's allocator for the CPU."""


def ran_out(error: BaseException | None) -> bool:
    """Whether it is, or was raised from, such an error. It then says nothing about the work that failed."""
    if error is None:
        return False
    is_told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_told or isinstance(error, torch.OutOfMemoryError) or ran_out(error.__cause__)
