"""Autocast keeps a weight's cast until its block ends, even if the weight changes.

Kernels read the weight itself, so a model would mix old values with new. The cache can only be cleared whole, and each
cast that is made again is saved again for backward, so it is cleared as rarely as will do.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hotops.runtime import switches

_versions: dict[int, int] = {}
"""Of the weights read since the last clearing, by id: `torch.utils.swap_tensors` refuses a weak reference."""


def are_cached() -> bool:
    return switches.nesting() > 0 and torch.is_autocast_cache_enabled()


@contextmanager
def up_to_date(state: Iterable[Tensor]) -> Iterator[None]:
    """For a graph that reads `state`. Its own writes, as of an embedding with `max_norm`, are no change."""
    weights = [each for each in state if each.requires_grad and not each.is_inference()]
    if any(_versions.get(id(each)) not in (None, each._version) for each in weights):
        torch.clear_autocast_cache()
        _versions.clear()
    yield
    _versions.update({id(each): each._version for each in weights})
