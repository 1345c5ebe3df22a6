"""Room for deep recursion, as in Dynamo's tracing and Triton's front end.

From 3.11, Python keeps its frames in chunks of 16 KiB, and unmaps a chunk when its first frame returns. A loop that
makes calls across such a boundary pays two system calls and a page fault for each.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def with_room(work: Callable[..., T], *args: Any) -> T:
    return work(*args)


# A frame of just over 1 MiB gets a chunk of 2 MiB. Its callees have the rest.
with_room.__code__ = with_room.__code__.replace(co_stacksize=2**17)
