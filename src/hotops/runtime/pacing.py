"""What a timer puts on the stream between the calls that it times."""

import functools
from collections.abc import Callable

import torch

from hotops.runtime import device
from hotops.runtime.launch import Launch

CALIBRATION_CYCLES = 400_000


def stall(where: torch.device, seconds: float) -> None:
    """Keeps the current stream busy for about that long, on one thread that touches no memory."""
    torch.cuda._sleep(int(seconds * cycles_a_second(where)))


@functools.cache
def cycles_a_second(where: torch.device) -> float:
    """Measured, as the counter that `stall` reads follows a different clock on each GPU. The first call blocks."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    with torch.cuda.device(where):
        for event in events:
            torch.cuda._sleep(CALIBRATION_CYCLES)
            event.record()
    events[-1].synchronize()
    return 1e3 * CALIBRATION_CYCLES / min(map(torch.cuda.Event.elapsed_time, events, events[1:]))


@functools.cache
def instruction_cache_flush(where: torch.device) -> Callable[[], None] | None:
    """AMD keeps a kernel's code cached from one launch to the next, which it would not be inside a model."""
    if device.obstacle(where) or device.facts(where).nvidia:
        return None
    from hotops.runtime.jit import invalidate_instructions

    # Nothing places a program on a given compute unit, so send enough to reach them all.
    launch = Launch(invalidate_instructions, where, (64 * device.facts(where).processors,), warps=1)
    return functools.partial(launch, (torch.empty(1, dtype=torch.int32, device=where),))
