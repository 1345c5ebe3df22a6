"""The problems in a results file, as tasks for this machine."""

from collections.abc import Iterable

import torch

from hotops.tuner import log, scratch
from hotops.tuner.arguments import flatten
from hotops.tuner.entry import Entry, Key
from hotops.tuner.limits import Deadline
from hotops.tuner.operator import NoKernel, operators_for
from hotops.tuner.signature import Signature
from hotops.tuner.task import Task

Obstacles = dict[str, list[Entry]]
"""The entries that cannot be tuned, by the reason."""


class _Untunable(Exception):
    pass


def tasks_in(entries: Iterable[Entry], gpu: torch.device, deadline: Deadline, obstacles: Obstacles) -> list[Task]:
    """The largest first, as a file does not tell how often each is met. Adds the others to `obstacles`."""
    tasks: dict[Key, Task] = {}
    seen = set()
    for entry in entries:
        if (entry.operator, entry.problem, entry.revision) in seen:
            continue
        if deadline.left <= 0:
            obstacles.setdefault("the budget ran out before the whole file was read", []).append(entry)
            continue
        try:
            task = _task(entry, gpu)
        except _Untunable as reason:
            obstacles.setdefault(f"{entry.operator}: {reason}", []).append(entry)
        else:
            tasks.setdefault(task.key, task)
            seen.add((entry.operator, entry.problem, entry.revision))
    return sorted(tasks.values(), key=lambda task: -task.signature.nbytes)


def _task(entry: Entry, gpu: torch.device) -> Task:
    operators = operators_for(entry)
    if not operators:
        raise _Untunable("no such operator is defined; name its module with --import")
    operator = next((each for each in operators if each.revision == entry.revision), operators[0])
    try:
        signature = Signature.parse(entry.call)
    except ValueError as error:
        raise _Untunable(f"its call cannot be read: {error}") from None

    specs = signature.specs
    needs_gpu = not all(spec.cpu for spec in specs) or torch.device("cuda") in flatten(signature.args)
    device = gpu if needs_gpu else torch.device("cpu")
    if needs_gpu and gpu.type != "cuda":
        raise _Untunable("it needs a GPU")
    if not operator.ours and not all(spec.dtype.is_floating_point or spec.dtype.is_complex for spec in specs):
        raise _Untunable("integer tensors cannot be made up; tune it inside hotops.tuning()")
    try:
        with scratch.isolated(signature, device):
            # hotops' own operators name a problem without its values, which would use up a long file's budget.
            args = scratch.made_up(signature, device, filled=not operator.ours)
            task = Task(operator, args if operator.ours else operator.made_realistic(args))
    except (MemoryError, NoKernel) as reason:
        raise _Untunable(str(reason)) from None
    except Exception as error:
        raise _Untunable(log.one_line(error)) from None
    task.values = None
    return task
