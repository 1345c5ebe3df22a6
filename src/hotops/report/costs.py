"""What a call costs, beside PyTorch's: each distinct problem is timed once, alone, on made-up tensors."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from hotops.ops.core.contract import Op
from hotops.report.floor import floor, suite_for
from hotops.runtime import memory
from hotops.runtime.device import interpreting
from hotops.runtime.layouts import channels_last_strides, contiguous_strides
from hotops.runtime.modes import is_plain
from hotops.tuner import scratch, state
from hotops.tuner.arguments import Arguments, Candidate, device_of, differentiable, replace_each, tensors
from hotops.tuner.limits import OUT_OF_MEMORY, Deadline, Limits
from hotops.tuner.log import raised
from hotops.tuner.operator import PYTORCH, NoKernel
from hotops.tuner.search import Evidence, Race
from hotops.tuner.signature import Signature, TensorSpec
from hotops.tuner.timing import Call, Disqualified, Measure, Stopwatch, wall_time

LAPS = 6
SECONDS = 0.1
"""A problem gets fewer laps where they would take longer than this."""
STEPS = 2
"""Of the whole model. The first loads the vendor's kernels."""

_OURS = "hotops"


@dataclass(frozen=True)
class Cost:
    """Microseconds on the device, unless named. A CPU has no host time apart from that."""

    us: float | None = None
    pytorch_us: float | None = None
    floor_us: float | None = None
    host_us: float | None = None
    pytorch_host_us: float | None = None
    backward: bool | None = None
    """Whether the times include a backward pass."""
    tunable: bool | None = None
    """Whether the problem has candidates to choose among."""
    untimed: str | None = None
    """Why there are no times."""


@dataclass(frozen=True)
class Problem:
    """A call without its data. Equal ones cost the same."""

    operator: Op[Any]
    runs: str
    device: torch.device
    text: str
    signature: Signature = field(compare=False)
    run: Candidate = field(compare=False)
    only_captured: bool = False
    """Whether `run` is that candidate only in a graph."""

    def channels_last(self) -> "Problem | None":
        """With its contiguous images made channels-last, and whatever would run those. None if it has none."""
        signature = replace(self.signature, args=replace_each(TensorSpec, _channels_last, self.signature.args))
        if signature.specs[0] == self.signature.specs[0]:
            return None
        return Problem(self.operator, "", self.device, signature.text(), signature, self.operator)


def problem_of(operator: Op[Any], args: Arguments, runs: str, run: Candidate, captured: bool) -> Problem | str:
    """The call's problem, or why it cannot be timed."""
    args, device = args[: len(operator.Args._fields)], device_of(args)  # without the rewriter's hints
    if interpreting():
        return "times under Triton's interpreter would mean nothing"
    if operator.communicates:
        return "it communicates with other ranks"
    if device.type not in ("cpu", "cuda"):
        return f"there is no timer for the {device.type} device"
    if not all(is_plain(each) and not each.is_quantized for each in tensors(args).values()):
        return "an argument is not an ordinary dense tensor"
    signature = Signature.of(args, device)
    # Aligned, as cuDNN faults on views that only a kernel may have been given.
    signature = replace(signature, args=replace_each(TensorSpec, lambda spec: replace(spec, offset=0), signature.args))
    return Problem(operator, runs, device, signature.text(), signature, run, captured)


def _channels_last(spec: TensorSpec) -> TensorSpec:
    is_image = len(spec.shape) in (4, 5) and spec.shape[1] > 1 and max(spec.shape[2:]) > 1
    if is_image and spec.strides == contiguous_strides(spec.shape):
        return replace(spec, strides=channels_last_strides(spec.shape))
    return spec


class Costs(dict[Problem | str, Cost]):
    """Times a problem when it is first looked up."""

    def __missing__(self, problem: Problem | str) -> Cost:
        self[problem] = cost = Cost(untimed=problem) if isinstance(problem, str) else _attempted(problem)
        return cost


def step_microseconds(step: Call, devices: Sequence[torch.device]) -> float | None:
    """The whole step, by the clock, against which the calls are set. None if it cannot be made again."""

    def finished() -> None:
        step()
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    with suppress(Exception):
        return round(1e6 * min(wall_time(finished, devices[0]).seconds for _ in range(STEPS)), 2)
    return None


def _attempted(problem: Problem) -> Cost:
    # With the turn, no operator inside is tuned or recorded.
    with state.turn_to_measure() as may_measure:
        if not may_measure:
            return Cost(untimed="nothing is timed during graph capture or tuning")
        try:
            with scratch.isolated(problem.signature, problem.device):
                return _measured(problem)
        except Exception as error:
            reason = error.reason if isinstance(error, Disqualified) else raised(error)
            return Cost(untimed=OUT_OF_MEMORY if memory.ran_out(error) else f"the call {reason}")


def _measured(problem: Problem) -> Cost:
    operator, device = problem.operator, problem.device
    args = operator.made_realistic(scratch.made_up(problem.signature, device))
    grads, least = _gradients_and_floor(operator, args)
    is_pytorch = problem.runs == PYTORCH and not problem.only_captured
    sides = {_OURS: problem.run} | ({} if is_pytorch else {PYTORCH: operator.reference})
    stopwatch = Stopwatch(sides, args, grads, device, Limits())
    for side in sides:
        stopwatch.warm_up(side, Deadline())
    times = _times(stopwatch.measure, list(sides))
    ours, theirs = times[_OURS], times.get(PYTORCH, times[_OURS])
    if problem.only_captured:
        ours = _times(stopwatch.captured([_OURS]), [_OURS])[_OURS]
    host, their_host = (ours.host, theirs.host) if device.type == "cuda" else (None, None)
    return Cost(ours.device, theirs.device, least, host, their_host, bool(grads), _has_a_choice(operator, args))


def _gradients_and_floor(operator: Op[Any], args: Arguments) -> tuple[list[torch.Tensor], float | None]:
    outputs = operator.reference(*args)
    grads, suite = scratch.gradients_for(differentiable(outputs)), suite_for(operator.name)
    try:
        return grads, sum(floor(suite, args, tensors(outputs)[0], bool(grads))) if suite else None
    except torch.OutOfMemoryError:  # measuring the rates takes more than most problems do
        return grads, None


def _has_a_choice(operator: Op[Any], args: Arguments) -> bool:
    try:
        return len(operator.candidates(operator.problem(*args))) > 1
    except NoKernel:
        return False


class _Times(NamedTuple):
    device: float
    host: float


def _times(measure: Measure, sides: Sequence[str]) -> dict[str, _Times]:
    race = Race(sides, measure, Limits())
    race.screen(sides, Deadline())  # one at a time, until the stopwatch has learnt how long to stall the GPU
    race.go_round(min(LAPS, int(SECONDS / sum(each.elapsed for each in race.evidence.values()))))
    return {side: _microseconds(race.evidence[side]) for side in sides}


def _microseconds(evidence: Evidence) -> _Times:
    """Where the device waits for the host, as a CPU always does, both count as its time."""
    device = evidence.cost(replay=evidence.replayable)
    return _Times(round(1e6 * device, 2), round(1e6 * evidence.host.median, 2))
