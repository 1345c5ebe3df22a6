"""`explain`: what runs each layer of a model, why, and at what cost."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from hotops.report.advice import Advice, Totals, advise
from hotops.report.costs import Cost, Costs, step_microseconds
from hotops.report.model_copy import copied
from hotops.report.observer import Call, Graph, Observer, OtherLayers
from hotops.report.page import Line, Notes, Page, Report, Table, duration
from hotops.rewrite.model import capture_obstacle, graph_caches, graphs_setting, require_module
from hotops.rewrite.replay.cache import GraphCache
from hotops.runtime.arenas import NO_GPU
from hotops.runtime.dynamo import Break, noting_breaks
from hotops.runtime.machine import describe
from hotops.runtime.modes import capturing
from hotops.tuner.task import is_kernel

_SERIES = "PyTorch", "hotops"
_FIGURES = "us", "PyTorch", "speed", "of floor"


def explain(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> Report:
    """Runs a copy of `model` as `accelerate` would, and then times each call that hotops handles, and the whole.

    Call it under the autocast and grad mode that you train or infer in. The model, the inputs and the random state stay
    as they are. It also tells where the graph breaks, what cannot be replayed, and why.

    Hooks fire. Each distinct problem is timed up to seven times, with the candidate that a replay would run, and
    nothing is stored. A call is not timed under Triton's interpreter, if memory runs out, if it is a `SyncBatchNorm`,
    or if it takes a tensor subclass. The floor's rates are measured once in a process, which takes 2 GiB for a moment.

    | In `to_json()` | Contents |
    |---|---|
    | `model`, `machine` | The class's name; the device that was timed, or null |
    | `graphs`, `breaks` | How many graphs ran; `file`, `line`, `code` and `cause` for each break |
    | `step_us`, `covered` | PyTorch's step, and the share that kernels cover. Null if not timed |
    | `calls` | One for each call, in order, with the fields below |
    | `totals` | `calls`, the number timed, and the sums of their times. Null if none was timed |
    | `other_layers` | `kind`, `reason` and the names in `layers`, for what is left to PyTorch |
    | `advice` | `topic` (`accelerate`, `graphs`, `channels-last` or `tuning`), `text` and `gain_us` |
    | `notes` | Sentences |

    | In a call | Contents |
    |---|---|
    | `layer`, `operator`, `input`, `runs`, `why` | As in the printed table |
    | `reason` | `why`, but a result's source is just `tuned`, `shipped for this GPU` or `raced briefly` |
    | `us`, `pytorch_us`, `floor_us` | Microseconds on the device |
    | `host_us`, `pytorch_host_us` | Microseconds that the host takes to launch it. Null on the CPU |
    | `backward`, `tunable` | Whether the times include backward, and whether there are candidates to choose among |
    | `untimed` | Null, or why the times are null |
    """
    require_module(model)
    name = type(model).__name__
    if reason := capture_obstacle(model):
        return Explanation(name, [f"It runs unaccelerated: {reason}."]).report()

    with copied(model, inputs, keyword_inputs) as twin, noting_breaks() as breaks:
        seen = Observer(twin.model, graphs_setting(model))
        failure = twin.run_captured(seen.backend)
        devices = list(dict.fromkeys(problem.device for problem in seen.posed))
        step_us = step_microseconds(twin.step, devices) if devices and not (failure or capturing()) else None
    if failure:
        return Explanation(name, [f"It runs unaccelerated: its graph could not be captured ({failure})."]).report()

    costs = Costs()
    calls = [(call, costs[call.problem]) for call in seen.calls]
    advice = advise(model, seen, costs, _totals(calls))
    notes = seen.notes() + _replay_notes(seen.graphs, graphs_setting(model), graph_caches(model))
    if any(device.type == "cpu" for device in devices):
        notes.append("Times on the CPU are rough, and say nothing of a GPU's. There, `accelerate` changes nothing.")
    machine = "; ".join(dict.fromkeys(map(describe, devices))) or None
    places = list({(each.file, each.line): each for each in reversed(breaks)}.values())[::-1]
    others = seen.other_layers()
    return Explanation(name, notes, calls, others, advice, machine, len(seen.graphs), places, step_us).report()


def _replay_notes(graphs: list[Graph], setting: bool | None, in_use: list[GraphCache]) -> list[str]:
    obstacles = [graph.obstacle for graph in graphs]
    if setting is False or (setting is None and set(obstacles) <= {NO_GPU}):
        return []
    notes = [f"Graphs that replay: {obstacles.count(None)} of {len(graphs)}."]
    notes += [f"Graph {i} runs plainly: {reason}." for i, reason in enumerate(obstacles, 1) if reason]
    if calls := sum(cache.calls for cache in in_use):
        notes.append(f"So far, {sum(cache.replays for cache in in_use)} of {calls} calls to a graph were replays.")
    refusals = dict.fromkeys(reason for cache in in_use for reason in cache.reasons())
    return notes + [f"A graph has run plainly: {reason}." for reason in refusals if reason not in obstacles]


Calls = Sequence[tuple[Call, Cost]]


@dataclass(frozen=True)
class Explanation:
    model: str
    notes: list[str]
    calls: Calls = ()
    others: Sequence[OtherLayers] = ()
    advice: Sequence[Advice] = ()
    machine: str | None = None
    graphs: int = 0
    breaks: Sequence[Break] = ()
    step_us: float | None = None

    def report(self) -> Report:
        totals, ours = _totals(self.calls), sum(is_kernel(call.runs) for call, _ in self.calls)
        summary = [f"{self.model}: hotops' kernels run {ours} of {len(self.calls)} operator calls."]
        figures = {"calls run by kernels": f"{ours} of {len(self.calls)}", "graphs": str(self.graphs)}
        if self.graphs:
            summary.append(f"It runs as {_counted(self.graphs, 'graph')}, with {_counted(len(self.breaks), 'break')}.")
        if totals.calls:
            summary.append(self._measurement(totals))
            figures |= {"with hotops": duration(totals.us), "in PyTorch": duration(totals.pytorch_us)}
            figures |= zip(("as fast, in these calls", "of the floor"), _figures(totals)[2:], strict=True)
        if (covered := self._covered()) is not None:
            step = duration(self.step_us or 0)
            summary.append(f"Kernels cover about {covered:.0%} of the step, which takes PyTorch {step} by the clock.")
            figures["of the step covered"] = f"{covered:.0%}"
        untimed = Counter(cost.untimed for _, cost in self.calls if cost.untimed)
        notes = self.notes + [f"{count} of the calls could not be timed: {why}." for why, count in untimed.items()]
        every_call, by_operator, others = self._every_call(totals), self._by_operator(), self._others()
        remarks, advice = Notes("Notes", notes), Notes("Advice", [each.text for each in self.advice])

        breaks, regions = self._breaks(), self._regions()
        sections = advice, remarks, breaks, by_operator, regions, self._fall_backs(), others, every_call
        listed = Notes("", ["Advice:"] * bool(self.advice) + [f"- {each.text}" for each in self.advice])
        data = {
            "model": self.model,
            "machine": self.machine,
            "graphs": self.graphs,
            "breaks": [each._asdict() for each in self.breaks],
            "step_us": self.step_us,
            "covered": covered,
            "calls": [_fields(call) | asdict(cost) for call, cost in self.calls],
            "totals": asdict(totals) if totals.calls else None,
            "other_layers": [each._asdict() for each in self.others],
            "advice": [each._asdict() for each in self.advice],
            "notes": notes,
        }
        page = Page("explain", self.model, summary, sections, figures)
        source = "\n\n".join(dict.fromkeys(call.source for call, _ in self.calls if call.source))
        return Report(page, [every_call, by_operator, regions, others, breaks, remarks, listed], data, source)

    def _covered(self) -> float | None:
        """The host and the device work side by side, so the slower sets the pace. Calls take longer when alone."""
        if not (self.step_us and _totals(self.calls).calls):
            return None
        ours = Totals.of([cost for call, cost in self.calls if is_kernel(call.runs)])
        return round(min(1.0, max(ours.pytorch_us, ours.pytorch_host_us) / self.step_us), 3)

    def _breaks(self) -> Table:
        lines = [Line((f"{each.file}:{each.line}", each.code, each.cause)) for each in self.breaks]
        caption = "These lines run as written, and nothing is fused across them."
        return Table("Graph breaks", ("graph break", "code", "cause"), lines, left=2, remarks=True, caption=caption)

    def _measurement(self, totals: Totals) -> str:
        passes = "forward and backward" if any(cost.backward for _, cost in self.calls) else "forward only"
        subject = "The calls" if totals.calls == len(self.calls) else f"The {totals.calls} calls that were timed"
        return (
            f"{subject} take {duration(totals.us)}, against {duration(totals.pytorch_us)} in PyTorch: "
            f"each alone, {passes}, on {self.machine}."
        )

    def _every_call(self, totals: Totals) -> Table:
        is_timed, lines = bool(totals.calls), []
        for call, cost in self.calls:
            own = Totals.of([cost])
            cells = call.layer, call.operator, call.input, call.runs, *_figures(own) * is_timed, call.why
            lines.append(_line(cells, own))
        header = "layer", "operator", "input", "runs", *_FIGURES * is_timed, "why"
        caption = "In the order in which they run. Microseconds on the device." * is_timed
        return Table("Every call", header, lines, 4, True, _SERIES * is_timed, caption, has_profile=is_timed)

    def _by_operator(self) -> Table:
        groups = defaultdict(list)
        for call, cost in self.calls:
            groups[call.operator].append(cost)
        ranked = sorted(((name, Totals.of(costs)) for name, costs in groups.items()), key=lambda each: -each[1].us)
        lines = [_line((name, str(each.calls), *_figures(each)), each) for name, each in ranked if each.calls]
        caption = "Microseconds on the device, for all the calls together."
        return Table("By operator", ("operator", "calls", *_FIGURES), lines, series=_SERIES, caption=caption)

    def _regions(self) -> Table:
        """A generated source's first line is a comment with its region's steps."""
        groups = Counter((call.operator, call.source.splitlines()[0][2:]) for call, _ in self.calls if call.source)
        lines = [Line((operator, str(count), steps)) for (operator, steps), count in groups.most_common()]
        caption = "Each gets generated kernels, whose text is the report's `source`."
        return Table("Pointwise regions", ("region", "calls", "steps"), lines, remarks=True, caption=caption)

    def _fall_backs(self) -> Table:
        groups = Counter((call.operator, call.why) for call, _ in self.calls if not is_kernel(call.runs))
        lines = [Line((operator, str(count), why)) for (operator, why), count in groups.most_common()]
        return Table("Calls that fall back to PyTorch", ("operator", "calls", "why"), lines, remarks=True)

    def _others(self) -> Table:
        lines = [Line((each.kind, str(len(each.layers)), each.reason)) for each in self.others]
        header, caption = ("left to PyTorch", "layers", "why"), "These are not timed."
        return Table("Other layers", header, lines, remarks=True, caption=caption)


def _totals(calls: Calls) -> Totals:
    return Totals.of([cost for _, cost in calls])


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"


def _fields(call: Call) -> dict[str, str]:
    return {name: getattr(call, name) for name in ("layer", "operator", "input", "runs", "reason", "why")}


def _figures(totals: Totals) -> tuple[str, ...]:
    us, pytorch_us, floor_us = totals.us, totals.pytorch_us, totals.floor_us
    if not us:
        return ("-",) * len(_FIGURES)
    return f"{us:.0f}", f"{pytorch_us:.0f}", f"{pytorch_us / us:.2f}x", f"{floor_us / us:.0%}" if floor_us else "-"


def _line(cells: Sequence[str], totals: Totals) -> Line:
    return Line(cells, (totals.pytorch_us, totals.us) if totals.calls else (), totals.floor_us)
