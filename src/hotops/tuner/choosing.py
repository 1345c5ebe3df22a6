"""Which candidate a problem gets: the user's result, or the one shipped for this GPU, or the operator's rule."""

from typing import NamedTuple

import torch

from hotops.runtime import compiling, machine
from hotops.tuner import log, state
from hotops.tuner.entry import BRIEF, FULL, UNTUNED, Entry
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.results import best_known, shipped_results, users_results
from hotops.tuner.session import current_watch
from hotops.tuner.settings import mode
from hotops.tuner.task import Task
from hotops.tuner.trial import NotTuned, compile_jobs, trial


class Verdict(NamedTuple):
    name: str
    reason: str
    replay: str | None = None
    """What a graph captures, where that differs."""
    final: bool = True


def verdict(task: Task, kernels_only: bool) -> Verdict:
    nested = state.is_measuring()
    with state.turn_to_measure() as may_measure:
        watch = current_watch()
        settled = watch is None or (may_measure and watch.meet(task))
        if mode() == "record" and not nested:
            _record(task)
        known = best_known(task)
        if kernels_only:
            found = _kernel(task, known[0] if known else None)
        elif known:
            found = _follow(task, *known, may_measure)
        elif _is_unproven(task):
            found = _first_use(task, may_measure)
        else:
            stale = users_results().staleness(task)
            found = Verdict(task.default, task.reason + f" (its result is stale: {stale})" * bool(stale))
    return found._replace(final=found.final and settled)


def _record(task: Task) -> None:
    results = users_results()
    if not (results.find(task, FULL) or results.find(task, UNTUNED)):
        results.save(task.entry(UNTUNED))


def _kernel(task: Task, entry: Entry | None) -> Verdict:
    tuned = entry and entry.choice != task.operator.baseline
    return Verdict(entry.choice if entry and tuned else task.first, 'the backend is "triton"')


def _follow(task: Task, entry: Entry, source: str, may_measure: bool) -> Verdict:
    operator, name = task.operator, entry.choice
    # A user's candidate may be right at one size only. hotops' own are tested at all kinds.
    is_new = not operator.ours and name != operator.baseline and entry.call != task.signature.text()
    if is_new and (fault := _fault(task, name, may_measure)):
        return Verdict(operator.baseline, f"{name}, the choice for a near problem, {fault}", final=may_measure)

    replay = entry.replay if entry.replay in task.candidates and entry.replay != name else None
    # Only hotops' kernels are known to survive a first call inside graph capture. A check makes that call now.
    if replay and (not operator.ours or replay == operator.baseline) and _fault(task, replay, may_measure):
        return Verdict(name, source, final=may_measure)
    return Verdict(name, source, replay)


def _is_unproven(task: Task) -> bool:
    """Whether the rule would run a kernel on a family of GPUs that hotops has never been measured on."""
    is_kernel = task.operator.ours and task.default != task.operator.baseline
    return is_kernel and machine.architecture(task.device) is not None and shipped_results(task.device) is None


def _first_use(task: Task, may_measure: bool) -> Verdict:
    """Checks the rule's choice, and races it briefly against PyTorch."""
    baseline, limits = task.operator.baseline, Limits.from_environment().brief()
    if may_measure:
        jobs: compiling.Jobs = {}
        compile_jobs(task, [task.default], jobs)
        compiling.compile_all(jobs, timeout=None)
    if not may_measure or torch.are_deterministic_algorithms_enabled():
        if fault := _fault(task, task.default, may_measure):
            return Verdict(baseline, f"{task.default} {fault}", final=may_measure)
        return Verdict(task.default, task.reason)
    try:
        with trial(task, limits) as under_way:
            entry = under_way.tune([task.default, baseline], BRIEF, Deadline())
    except NotTuned as failure:
        log.say(2, f"{task}: not checked: {failure}")
        return Verdict(baseline, f"{task.default} could not be checked: {failure}")
    users_results().save(entry)
    if fault := entry.skipped.get(task.default):
        log.warn_once(f"{task}: PyTorch runs this, as {task.default} {fault}")
    return _follow(task, entry, "raced briefly", may_measure=True)


def _fault(task: Task, name: str, may_measure: bool) -> str | None:
    """Why the candidate must not run this call, or None."""
    proof = task.signature.text(), name
    if proof in task.operator.proven:
        return None
    if not may_measure:
        return "cannot be checked during graph capture or another trial"
    try:
        with trial(task, Limits.from_environment()) as under_way:
            fault = under_way.fault(name, Deadline())
    except NotTuned as failure:
        fault = f"could not be checked: {failure}"
    log.say(2, f"{task}: {name} {fault or 'is right'}")
    if fault is None:
        task.operator.proven.add(proof)
    return fault
