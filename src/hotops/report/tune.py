"""`tune`: finds a model's problems, has them tuned, and reports."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from hotops.report.model_copy import copied
from hotops.report.page import Line, Notes, Page, Report, Table
from hotops.rewrite.backend import backend, may_rewrite
from hotops.rewrite.model import capture_obstacle, is_accelerated, require_module, unwrapped
from hotops.runtime.dynamo import interruptible, seconds_to_load
from hotops.runtime.modes import PassiveMode, capturing, scratch_buffers
from hotops.tuner.entry import FULL
from hotops.tuner.limits import Deadline, OutOfTime
from hotops.tuner.log import by_cause
from hotops.tuner.profiling import ProfilingRun, profiling
from hotops.tuner.results import Results, users_results
from hotops.tuner.session import Outcome, Session, checked_budget

MAX_UNTUNED_ROWS = 50
"""More are counted by cause, and listed only in JSON."""


def tune(model: nn.Module, *inputs: Any, budget: float = 60, **keyword_inputs: Any) -> Report:
    """Tunes the problems that one call of `model` meets, the costliest first, for at most `budget` seconds.

    Call it under the autocast and grad mode that you train or infer in. The model, the inputs and the random state stay
    as they are. Each result goes to the results file as it is found.

    A problem that the file already holds is not tuned again. The budget covers capture, compilation, timing and checks.
    It is overrun by up to half a second and the step then under way, to check the leader of a race that was cut short.
    That is stored as `brief`, and tuned again next time. A candidate that is wrong, raises or fails to compile is
    skipped, and the report says why.
    """
    require_module(model)
    deadline, results = Deadline(checked_budget(budget)), users_results()
    session = Session(results)
    results.require_acceptable()
    model = unwrapped(model)

    profile, notes = _profile(model, inputs, keyword_inputs, deadline)
    hotspots = profile.costliest_first()
    with scratch_buffers(model):  # a candidate may close over its layers
        outcomes = session.tune_all([hotspot.task for hotspot in hotspots], deadline)
    notes += [f"Nothing to choose in {count} of the calls to {why}." for why, count in profile.obstacles.items()]
    calls = [hotspot.calls for hotspot in hotspots]
    return tuning_report(type(model).__name__, outcomes, calls, results, deadline.spent, notes)


def _profile(
    model: nn.Module, inputs: tuple[Any, ...], keyword_inputs: dict[str, Any], deadline: Deadline
) -> tuple[ProfilingRun, list[str]]:
    if capturing():
        return ProfilingRun(deadline), ["Nothing is tuned during graph capture."]
    obstacle = capture_obstacle(model)
    try:
        # Capture takes seconds, so a model runs as written until it shows that there is something to rewrite.
        if obstacle or not any(map(is_accelerated, model.modules())):
            with (
                suppress(_Rewritable),
                profiling(deadline) as profile,
                copied(model, inputs, keyword_inputs) as twin,
            ):
                with _StopAtRewritable(profile, enabled=not obstacle):
                    twin.run()
                return profile, [f"It runs unaccelerated: {obstacle}."] * bool(obstacle)
        with profiling(deadline) as profile, copied(model, inputs, keyword_inputs) as twin:
            profile.stop_if_late(needed=seconds_to_load())
            with interruptible(profile.stop_if_late):
                failure = twin.run_captured(backend)
        return profile, [f"Its graph could not be captured ({failure})."] * bool(failure)
    except OutOfTime:
        return profile, ["The budget was too short for the model to run once."]


class _Rewritable(BaseException):
    """Not an Exception, which the model might catch."""


class _StopAtRewritable(PassiveMode):
    def __init__(self, profile: ProfilingRun, enabled: bool) -> None:
        super().__init__()
        self._profile, self._enabled = profile, enabled

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._profile.depth:
            self._profile.stop_if_late()
            if self._enabled and may_rewrite(func, args, kwargs or {}):
                raise _Rewritable
        return func(*args, **(kwargs or {}))


def tuning_report(
    subject: str,
    outcomes: Sequence[Outcome],
    calls: Sequence[int | None],
    results: Results,
    seconds: float,
    notes: list[str],
) -> Report:
    problems = [_problem(outcome, count) for outcome, count in zip(outcomes, calls, strict=True)]
    done = sum(outcome.entry is not None and outcome.entry.search == FULL for outcome in outcomes)
    skips = [
        (f"{problem['operator']} ({problem['problem']})", f"skipped {name}, which {reason}")
        for problem in problems
        for name, reason in problem["skipped"].items()
    ]
    notes += [f"{each}." for each in by_cause(skips, "problems")]
    untuned = [each for each in problems if each["choice"] is None]
    listed = problems if len(untuned) <= MAX_UNTUNED_ROWS else [each for each in problems if each["choice"]]
    if listed is not problems:
        causes = ((f"{each['operator']} ({each['problem']})", each["status"]) for each in untuned)
        notes += [f"Not tuned: {each}." for each in by_cause(causes, "problems")]
    if not results.all_saved:
        notes.append(f"The results could not be written to {results.file.path}.")
    path, sections = results.file.path, (_table(listed), Notes("Notes", notes))
    summary = f"{subject}: {done} of {len(problems)} problems are tuned, after {seconds:.1f} s. Results file: {path}"
    changed = sum(problem["choice"] not in (None, problem["default"]) for problem in problems)
    figures = {"problems tuned": f"{done} of {len(problems)}", "defaults beaten": str(changed)}
    data = {"model": subject, "results": str(path), "seconds": seconds, "problems": problems, "notes": notes}
    return Report(Page("tune", subject, [summary], sections, figures), sections, data)


def _table(problems: Sequence[dict[str, Any]]) -> Table:
    header = "operator", "problem", "status", "default", "choice", "replay", "calls", "us, default", "us, choice"
    columns, lines = (*header[:-2], "default_us", "choice_us"), []
    for problem in problems:
        values = [problem[column] for column in columns]
        bars = () if None in values[-2:] else values[-2:]
        lines.append(Line(["-" if value is None else str(value) for value in values], bars))
    caption = "Microseconds a call, on the device and the host together."
    return Table("Problems", header, lines, left=6, series=("default", "choice"), caption=caption)


def _problem(outcome: Outcome, calls: int | None) -> dict[str, Any]:
    task, entry, status = outcome
    return {
        "operator": task.key[0],
        "problem": task.key[1],
        "calls": calls,
        "status": status,
        "default": task.default,
        "choice": entry and entry.choice,
        "replay": entry and (entry.replay or entry.choice),
        "default_us": entry and entry.cost(task.default),
        "choice_us": entry and entry.cost(entry.choice),
        "microseconds": entry.microseconds if entry else {},
        "skipped": entry.skipped if entry else {},
    }
