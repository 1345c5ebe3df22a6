"""What the worker tells its supervisor."""

from dataclasses import dataclass
from typing import NamedTuple

from hotops.report.check.plan import Item
from hotops.tuner.entry import Entry

OK, SKIPPED = "ok", "skipped"
FAULTS = CRASHED, HUNG, WRONG, FAILED = "crashed", "hung", "wrong", "failed"


class Step(NamedTuple):
    """What is about to be done. Only a compilation is for several items at once."""

    items: tuple[Item, ...]
    doing: str


class Timing(NamedTuple):
    """Microseconds on the device, for all of a workload's passes."""

    kernels: float
    pytorch: float | None
    floor: float


@dataclass(frozen=True)
class Finding:
    item: Item
    status: str
    detail: str = ""
    shape: tuple[int, ...] = ()
    """Of a workload's first argument as it was run, if that is a tensor."""
    timing: Timing | None = None
    entries: tuple[Entry, ...] = ()
