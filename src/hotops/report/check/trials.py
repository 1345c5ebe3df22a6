"""Checks one case and, if it is a workload, times it. Both are the work of the tuner's trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hotops.ops.core.suites import Maker
from hotops.report.check.plan import SMALL, Item
from hotops.report.floor import floor
from hotops.runtime import compiling, memory
from hotops.runtime.device import interpreting
from hotops.tuner import scratch
from hotops.tuner.arguments import Arguments, differentiable, map_tensors, tensors
from hotops.tuner.checking import evaluate
from hotops.tuner.entry import FULL, Entry
from hotops.tuner.limits import OUT_OF_MEMORY, Deadline, Limits, OutOfTime
from hotops.tuner.log import one_line
from hotops.tuner.operator import PYTORCH, NoKernel
from hotops.tuner.task import Task, is_kernel
from hotops.tuner.trial import NotTuned, Trial, compile_jobs, trial

OK, SKIPPED = "ok", "skipped"
FAULTS = CRASHED, HUNG, WRONG, FAILED = "crashed", "hung", "wrong", "failed"
SHRINKS = 4, 16
"""A workload that does not fit is tried with its batch divided by each of these."""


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


class Examiner:
    """`announce` is told of each step before it starts. It waits for the device, so that a crash has one suspect."""

    def __init__(self, item: Item, device: torch.device, deadline: Deadline, announce: Callable[[str], None]) -> None:
        self._item, self._device, self._deadline, self._announce = item, device, deadline, announce
        self._suite, self._case = item.find()
        self._batch = 0

    def add_jobs(self, jobs: compiling.Jobs) -> None:
        for task in self._tasks(self._arguments(None)):
            compile_jobs(task, self._names(task), jobs)

    def examine(self) -> Finding:
        finding = self._attempt(None)
        for batch in filter(None, [self._batch // each for each in SHRINKS]):
            finding = finding or self._attempt(batch)
        return finding or Finding(self._item, SKIPPED, OUT_OF_MEMORY)

    def _attempt(self, batch: int | None) -> Finding | None:
        """None if memory ran out."""
        item = self._item
        try:
            return self._small() if item.kind == SMALL else self._workload(batch)
        except NoKernel as reason:
            return Finding(item, SKIPPED, f"has no kernel: {reason}")
        except _Fault as fault:
            if fault.status == WRONG and item.dtype is torch.bfloat16 and interpreting():
                return Finding(item, SKIPPED, f"the interpreter truncates to bfloat16, which may be why {fault}")
            return Finding(item, fault.status, str(fault))
        except Exception as error:
            return None if memory.ran_out(error) else Finding(item, FAILED, f"raised {one_line(error)}")

    def _small(self) -> Finding:
        (task,) = self._tasks(self._arguments(None))
        self._try(task)
        return Finding(self._item, OK)

    def _workload(self, batch: int | None) -> Finding:
        torch.cuda.empty_cache()  # Triton and the vendors' libraries allocate outside it
        suite, args = self._suite, self._arguments(batch)
        self._batch, shape = len(_first(args)), tuple(args[0].shape) if isinstance(args[0], Tensor) else ()
        tasks = self._tasks(args)
        self._announce("running PyTorch")
        with torch.no_grad():
            output = _first(suite.operator.reference(*args))
        least = sum(floor(suite, args, output, has_backward=bool(differentiable(args))))
        del args, output

        entries = tuple(filter(None, map(self._try, tasks)))
        times = [entry.microseconds for entry in entries]
        pytorch = sum(each[PYTORCH][0] for each in times) if all(PYTORCH in each for each in times) else None
        timing = Timing(sum(map(_best_checked_kernel, tasks, entries)), pytorch, least)
        note = f"ran with a batch of {batch}, for lack of memory" if batch else ""
        return Finding(self._item, OK, note, shape, timing, entries)

    def _arguments(self, batch: int | None) -> Arguments:
        return self._case.build(Maker(self._device, self._item.dtype, max_batch=batch))

    def _tasks(self, args: Arguments) -> list[Task]:
        operator = self._suite.operator
        if self._item.kind == SMALL:
            tasks = [Task(operator, args)]
            tasks[0].values = args  # with its NaNs, ties and far means
        else:
            tasks = [Task(*part) for part in operator.parts(operator.problem(*args), args).values()]
        for task in tasks:
            if not is_kernel(task.first):
                raise NoKernel(task.reason)
        return tasks

    def _names(self, task: Task) -> Sequence[str]:
        """Only tuning chooses another kernel than the first, and it checks that one itself."""
        return [task.first] if self._item.kind == SMALL else task.order

    def _try(self, task: Task) -> Entry | None:
        """Raises `_Fault` unless the default kernel is right, whoever wins, and no other is seen to be at fault."""
        status, action = SKIPPED, "checked"  # trouble with the reference says nothing about the kernels
        self._announce("running PyTorch")
        try:
            with trial(task, Limits()) as under_way:
                faults, entry = self._faults(under_way), None
                if not (faults or self._item.kind == SMALL):
                    status, action = FAILED, "timed"
                    self._announce(f"timing {task.operator.name}")
                    entry = under_way.tune(task.order, FULL, self._deadline)
                    faults = {name: fault for name, fault in entry.skipped.items() if is_kernel(name)}
        except NotTuned as failure:
            if memory.ran_out(failure):
                raise
            raise _Fault(status, f"could not be {action}: {failure}") from None
        for name, fault in faults.items():
            raise _Fault(WRONG if fault.startswith("is wrong") else FAILED, f"{_named(task, name)} {fault}")
        if entry and entry.search != FULL:
            raise OutOfTime  # a race that was cut short may not have reached every candidate
        return entry

    def _faults(self, under_way: Trial) -> dict[str, str]:
        """Runs each candidate by itself, and then checks the default kernel."""
        task = under_way.task
        for name in self._names(task):
            self._deadline.require()
            self._announce(f"running {_named(task, name)}")
            try:
                evaluate(under_way.candidates[name], map_tensors(scratch.copy, under_way.args), under_way.grads)
            except Exception as error:
                if memory.ran_out(error):
                    raise
                if is_kernel(name):
                    return {name: f"raised {_root_cause(error)}"}
        self._announce(f"checking {_named(task, task.first)}")
        fault = under_way.fault(task.first, self._deadline)
        return {task.first: fault} if fault else {}


class _Fault(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


def _first(values: object) -> Tensor:
    return next(iter(tensors(values).values()))


def _best_checked_kernel(task: Task, entry: Entry) -> float:
    return min(entry.microseconds[name][0] for name in (task.first, entry.choice, entry.replay) if is_kernel(name))


def _named(task: Task, candidate: str) -> str:
    return f"{task.operator.name}'s {candidate!r}"


def _root_cause(error: BaseException) -> str:
    """Triton wraps a compilation's error once for each helper, and begins each message with a line number."""
    while error.__cause__:
        error = error.__cause__
    reason = getattr(error, "error_message", None)
    return f"{type(error).__name__}: {' '.join(reason.split())}" if isinstance(reason, str) else one_line(error)
