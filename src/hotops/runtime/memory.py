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


def unpinned(error: BaseException) -> BaseException:
    """Drops its traceback, and the tensors in it. In Python 3.12, a context manager that raises another keeps them."""
    return error.with_traceback(None)


def new_graph() -> torch.cuda.CUDAGraph:
    """For a capture on the current stream.

    In torch 2.11, beginning one allocates two scalars. If that fails, the graph's destructor aborts the process.
    """
    torch.empty(1024, dtype=torch.uint8, device="cuda")  # fails in their place, or leaves them a cached block
    return torch.cuda.CUDAGraph()
