"""The host-cost rule: a kernel pays where it saves the device at least what it adds on the host.

Host time is counted and never timed, as a host's speed drifts by a factor of two within seconds. A family declares
its `Work`, and the prices are here alone. A replayed graph costs the host nothing. The figures are microseconds, from
the host of an H200.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from hotops.runtime import device
from hotops.runtime.modes import capturing
from hotops.runtime.scopes import setting

CALL = 5.0
"""Dispatch, allocation and a launch from Python, beyond PyTorch's own call."""
AUTOGRAD = 35.0
"""An autograd node in Python, with a launch, beyond PyTorch's own node."""
LAUNCH = 10.0
"""Each further launch, with its allocation."""
TENSOR = 1.5
"""Checking one tensor of a list, and passing on its address."""
COPY = 8.0
"""A copy that one of PyTorch's operators launches from C++."""
PASSES = 160.0
"""Asking which gradients are in use, and running a pass for each from Python."""
PYTORCH_CALL = 25.0
"""One of PyTorch's operators, in one direction."""
LONG = 2000
"""Time on the device, beside which the host's does not matter."""
BYTES_A_MICROSECOND = 4.2e6
"""The device's bandwidth, for estimates of a saving."""

HOST_BOUND = "so short a call costs the host less in PyTorch"

_replayed = ContextVar("hotops.replayed", default=False)


class Work(NamedTuple):
    """What can be counted of a candidate's work on the host. By default, one launch stands for one PyTorch operator."""

    differentiable: bool = False
    launches: int = 0
    """Further launches in each direction. Negative where it makes fewer than the default candidate."""
    replaced: int = 0
    """Further PyTorch operators that it stands for. Negative for those that it adds."""
    backward_launches: int | None = None
    """Where they differ from `launches`."""
    listed: int = 0
    """Tensors that it takes one by one, in a loop."""
    copies: int = 0
    """Further copies that PyTorch's forward would launch."""
    by_pass: bool = False
    """Whether it joins passes that were chosen apart."""
    calls: int = 1
    """0 for a pass, whose call is counted with the whole, and for another arrangement of PyTorch's own operators."""


def time_of(work: Work) -> float:
    """What it adds to the host time of one PyTorch operator."""
    launches = work.launches if work.backward_launches is None else work.backward_launches
    forward = CALL * work.calls + LAUNCH * work.launches + TENSOR * work.listed - COPY * work.copies
    backward = AUTOGRAD * work.calls + LAUNCH * launches + PASSES * work.by_pass
    return forward + backward * work.differentiable - PYTORCH_CALL * work.replaced * (1 + work.differentiable)


def pays_eagerly(saving: float, host_time: float) -> bool:
    """Under the interpreter kernels always run, since it is there to test them."""
    return saving >= host_time or device.interpreting()


def is_replayed() -> bool:
    """Whether the calls being made belong to a graph, so that their host time does not count."""
    return _replayed.get() or capturing()


def replayed() -> AbstractContextManager[object]:
    """For the plain runs of code that will be captured: they get the graph's kernels, and so its rounding."""
    return setting(_replayed, True)
