"""Which candidate a problem gets: the user's result, or the one shipped for this GPU, or the operator's rule."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch

from hotops.runtime import compiling, machine
from hotops.runtime.device import facts
from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.modes import has_saved_tensor_hooks
from hotops.tuner import log, ranks, state
from hotops.tuner.entry import BRIEF, FULL, UNTUNED, Entry
from hotops.tuner.limits import Deadline, Limits, OutOfTime
from hotops.tuner.results import RACED, best_known, users_results
from hotops.tuner.session import online_session
from hotops.tuner.settings import mode
from hotops.tuner.task import Task, is_kernel
from hotops.tuner.trial import NotTuned, compile_jobs, trial

MEASURED = {"sm_90": 132}
"""The families of GPUs on which the whole test suite has run and the rules were measured, with their processors."""

_BUSY = "cannot be checked during graph capture or another trial"


class Verdict(NamedTuple):
    name: str
    reason: str
    replay: str | None = None
    """What a graph captures, where that differs."""
    final: bool = True
    saving: float | None = None
    """Microseconds on the device, against the baseline, where that has been measured."""


def verdict(task: Task, kernels_only: str | None) -> Verdict:
    """`kernels_only` is the reason, if any, that nothing else may be chosen."""
    if is_rehearsing():
        return _forecast(task, kernels_only)
    session = online_session()
    settled = session is None or session.meet(task)
    if ranks.is_awaited(task.key):
        # A checkpoint's recomputation must get the same choice, so it cannot be a provisional one.
        settled = ranks.collect(task.key, math.inf if has_saved_tensor_hooks() else 0) is not None
    if mode() == "record" and not state.is_measuring():
        _record(task)

    known = best_known(task)
    stale = None if known else users_results().staleness(task)
    if kernels_only:
        found = Verdict(_kernel(task, known), kernels_only)
    elif known:
        found = _follow(task, *known)
    elif task.operator.ours and is_kernel(task.default) and _is_unmeasured(task.device):
        found = _first_use(task)
    else:
        found = _by_rule(task)._replace(reason=task.reason + f" (its result is stale: {stale})" * bool(stale))
    return found._replace(final=found.final and settled)


def _forecast(task: Task, kernels_only: str | None) -> Verdict:
    """The likely verdict. Nothing is run or stored for it."""
    known = best_known(task)
    if kernels_only:
        return Verdict(_kernel(task, known), kernels_only)
    return _stored(task, *known) if known else _by_rule(task)


def _kernel(task: Task, known: tuple[Entry, str] | None) -> str:
    return known[0].choice if known and is_kernel(known[0].choice) else task.first


def _by_rule(task: Task) -> Verdict:
    replay = task.first if task.is_host_bound and not _is_unmeasured(task.device) else None
    return Verdict(task.default, task.reason, replay)


def _stored(task: Task, entry: Entry, source: str) -> Verdict:
    name, baseline, times = entry.choice, task.operator.baseline, entry.microseconds
    saving = times[baseline][0] - times[name][0] if baseline in times and name in times else None
    replay = entry.replay if entry.replay in task.candidates and entry.replay != name else None
    return Verdict(name, source, replay, saving=saving)


def _record(task: Task) -> None:
    results = users_results()
    if not (results.find(task, FULL) or results.find(task, UNTUNED)):
        results.save(task.entry(UNTUNED))


def _follow(task: Task, entry: Entry, source: str) -> Verdict:
    operator, name = task.operator, entry.choice
    # A user's candidate may be right at one size only, or have been edited out of sight. hotops' own are tested.
    if not operator.ours and name != operator.baseline:
        is_new = (entry.call, entry.surroundings) != (task.signature.text(), operator.surroundings)
        if is_new and (fallback := _fallback_if_wrong(task, name)):
            return fallback

    found = _stored(task, entry, source)
    replay = found.replay
    # Only hotops' kernels are known to survive a first call inside graph capture. A check makes that call now.
    if replay and not (operator.ours and is_kernel(replay)) and (fallback := _fallback_if_wrong(task, replay)):
        return found._replace(replay=None, final=fallback.final)
    return found


def _is_unmeasured(device: torch.device) -> bool:
    """An H20 or a MIG slice has the H200's family and a fraction of its processors, so its rules do not hold there.

    A few shipped results, as from `hotops check`, vouch for their own problems and not for the family.
    """
    family = machine.architecture(device)
    return family is not None and MEASURED.get(family) != facts(device).processors


def _first_use(task: Task) -> Verdict:
    """Checks the rule's choice, and races it briefly against PyTorch."""
    if state.is_measuring():  # it is a step of the candidate under trial, which is checked as a whole
        return Verdict(task.default, task.reason, final=False)
    if torch.are_deterministic_algorithms_enabled():
        return _fallback_if_wrong(task, task.default) or Verdict(task.default, task.reason)
    baseline, jobs = task.operator.baseline, compiling.Jobs()
    with state.turn_to_measure() as may_measure:
        if not may_measure:
            return Verdict(baseline, f"{task.default} {_BUSY}", final=False)
        if known := best_known(task):  # from the thread that had the turn before
            return Verdict(known[0].choice, known[1], final=False)
        compile_jobs(task, [task.default], jobs)
        compiling.compile_all(jobs, timeout=None)
        try:
            with trial(task, Limits.from_environment().brief()) as under_way:
                entry = under_way.tune([task.default, baseline], BRIEF, Deadline())
        except NotTuned as failure:
            log.warn_once(f"{task}: PyTorch runs this, as {task.default} could not be checked: {failure}")
            return Verdict(baseline, f"{task.default} could not be checked: {failure}")
        users_results().save(entry)
    if fault := entry.skipped.get(task.default):
        log.warn_once(f"{task}: PyTorch runs this, as {task.default} {fault}")
    return _follow(task, entry, RACED)


def _fallback_if_wrong(task: Task, name: str) -> Verdict | None:
    """Checks a candidate on this very call. None if it may run; else the baseline, and why."""
    operator, session = task.operator, online_session()
    if task.proof(name) in operator.proven:
        return None
    with state.turn_to_measure() as may_measure:
        if not may_measure:
            return Verdict(operator.baseline, f"{name} {_BUSY}", final=False)
        try:
            with session.spending() if session and not operator.ours else nullcontext(Deadline()) as deadline:
                deadline.require()
                with trial(task, Limits.from_environment()) as under_way:
                    fault = under_way.fault(name, deadline)
        except (NotTuned, OutOfTime) as failure:
            fault = f"could not be checked: {failure}"
    log.say(2, f"{task}: {name} {fault or 'is right'}")
    if fault:
        return Verdict(operator.baseline, f"{name} {fault}")
    operator.proven.add(task.proof(name))
    return None
