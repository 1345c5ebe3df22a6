"""What there is to check, breadth first: every operator has a turn before any has a second."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

import torch

from hotops.ops.core.suites import Case, Maker, Suite, suites
from hotops.ops.pool import max_pool2d
from hotops.report.floor import copy_rate, flop_rate
from hotops.runtime.device import interpreting
from hotops.runtime.graphs import Pool
from hotops.runtime.launch import direct_launch_works
from hotops.tuner.settings import backend

PROBE, SMALL, FULL_SIZE = "probe", "small", "full size"
FIRST = "batch_norm", "max_pool2d", "conv_batch_norm"
"""Most of what a model gains. Even a slow host must get as far as timing these."""

T = TypeVar("T")


def _direct_launch(device: torch.device) -> str:
    if not direct_launch_works(device):
        raise RuntimeError("its test kernel failed, so launches take Triton's slower route")
    return "works"


def _graph_capture(device: torch.device) -> str:
    x = Maker(device, torch.float32).images(2, 8, 6, 6)
    with backend("triton"):
        max_pool2d(x, 2)
        replay, y = Pool(device).capture(lambda: max_pool2d(x, 2))
    x.neg_()
    replay()
    if not torch.equal(y.cpu(), torch.max_pool2d(x.cpu(), 2)):
        raise RuntimeError("a replayed kernel gave wrong values")
    return "works"


def _rates(device: torch.device) -> str:
    return f"{copy_rate(device) / 1e12:.2f} TB/s, {flop_rate(device, torch.bfloat16) / 1e12:.0f} TFLOP/s"


PROBES = {"direct launch": _direct_launch, "graph capture": _graph_capture, "floor": _rates}
"""What hotops asks of a GPU besides its kernels. Each returns its line of the report, or raises."""


@dataclass(frozen=True)
class Item:
    """A case cannot be pickled, so this says where another process will find it."""

    kind: str
    name: str
    operator: str = ""
    dtype: torch.dtype = torch.float32
    place: tuple[int, int] = 0, 0

    def find(self) -> tuple[Suite, Case]:
        suite = suites()[self.place[0]]
        return suite, (suite.cases if self.kind == SMALL else suite.workloads)[self.place[1]]


def operator_names() -> list[str]:
    return list(dict.fromkeys(suite.operator.name for suite in suites() if suite.cases or suite.workloads))


def plan(operators: Sequence[str]) -> list[Item]:
    """A round has a small case and then a workload of each of `FIRST`, and then the same of all the others."""
    small: dict[str, list[list[Item]]] = defaultdict(list)
    full: dict[str, list[list[Item]]] = defaultdict(list)
    for number, suite in enumerate(suites()):
        if (name := suite.operator.name) in operators:
            small[name].append(_small(suite, number))
            full[name].append(
                [
                    Item(FULL_SIZE, each.name, name, each.dtypes[0], (number, i))
                    for i, each in enumerate(suite.workloads)
                ]
            )
    if interpreting():
        return _in_turn(map(_in_turn, small.values()))
    leading = [queues.pop(name) for queues in (small, full) for name in FIRST if name in queues]
    # A rarely used operator has few workloads.
    rare_last = sorted(full.values(), key=lambda queue: -sum(map(len, queue)))
    return [Item(PROBE, name) for name in PROBES] + _in_turn(map(_in_turn, [*leading, *small.values(), *rare_last]))


def _small(suite: Suite, number: int) -> list[Item]:
    """Those that reach every kernel come first. The dtypes rotate, and no case has a second before all have had one."""
    cases = sorted(enumerate(suite.cases), key=lambda each: not each[1].cross_compile)
    return _in_turn(
        [
            Item(SMALL, case.name, suite.operator.name, case.dtypes[(turn + k) % len(case.dtypes)], (number, i))
            for k in range(len(case.dtypes))
        ]
        for turn, (i, case) in enumerate(cases, number)
    )


def _in_turn(queues: Iterable[Sequence[T]]) -> list[T]:
    return [each for round in zip_longest(*queues) for each in round if each is not None]
