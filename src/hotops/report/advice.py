"""What would make a model faster, from what `explain` saw and measured. Small gains go unmentioned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from hotops.report.costs import Cost, Costs
from hotops.report.observer import Observer
from hotops.report.page import duration
from hotops.rewrite.model import graphs_setting, is_accelerated
from hotops.runtime.layouts import is_channels_last
from hotops.runtime.modes import is_plain
from hotops.tuner.settings import current_backend

WORTH_SAYING = 0.1
"""A gain, as a share of the time that the calls take."""
LEAST_MICROSECONDS = 100
FAR_FROM_THE_FLOOR = 0.5
LAYOUTS = {4: "torch.channels_last", 5: "torch.channels_last_3d"}


class Advice(NamedTuple):
    topic: str
    text: str
    gain_us: float | None


@dataclass(frozen=True)
class Totals:
    """Microseconds, over the calls that were timed."""

    calls: int
    us: float
    pytorch_us: float
    host_us: float
    pytorch_host_us: float
    floor_us: float | None
    """None unless every one has a floor."""

    @classmethod
    def of(cls, costs: Sequence[Cost]) -> "Totals":
        timed = [cost for cost in costs if not cost.untimed]

        def total(clock: str) -> float:
            return round(sum(getattr(cost, clock) or 0 for cost in timed), 2)

        floor = total("floor_us") if timed and all(cost.floor_us is not None for cost in timed) else None
        return cls(len(timed), total("us"), total("pytorch_us"), total("host_us"), total("pytorch_host_us"), floor)

    def is_worth(self, gain: float) -> bool:
        return gain >= max(WORTH_SAYING * self.us, LEAST_MICROSECONDS)


def advise(model: nn.Module, seen: Observer, costs: Costs, totals: Totals) -> list[Advice]:
    has_graphs = graphs_setting(model) is not False
    found = [
        None if any(map(is_accelerated, model.modules())) else _accelerate(totals),
        None if has_graphs else _graphs(seen, totals),
        _channels_last(layout, seen, costs, totals) if (layout := _missing_layout(model)) else None,
        _tuning(seen, costs, totals, has_graphs) if current_backend() == "auto" else None,
    ]
    return list(filter(None, found))


def _accelerate(totals: Totals) -> Advice | None:
    if not totals.is_worth(gain := totals.pytorch_us - totals.us):
        return None
    text = f"Call hotops.accelerate(model), as these times assume. It saves the device about {duration(gain)}."
    return Advice("accelerate", text, gain)


def _graphs(seen: Observer, totals: Totals) -> Advice | None:
    if not totals.is_worth(gain := totals.host_us - totals.us) or all(graph.obstacle for graph in seen.graphs):
        return None
    text = (
        f"Leave out graphs=False. The host takes {duration(totals.host_us)} to launch these calls "
        f"({duration(totals.pytorch_host_us)} in PyTorch) and the GPU {duration(totals.us)} to run them, so it may "
        f"idle for up to {duration(gain)}."
    )
    return Advice("graphs", text, gain)


def _missing_layout(model: nn.Module) -> str | None:
    """Sequences have none. Nor has a model with filters of both ranks, as `.to` would raise."""
    filters = [each for each in model.parameters() if is_plain(each) and each.dim() in (4, 5)]
    ranks = {each.dim() for each in (*filters, *filter(is_plain, model.buffers()))} & LAYOUTS.keys()
    if not filters or len(ranks) > 1 or any(is_channels_last(each) and not each.is_contiguous() for each in filters):
        return None
    return LAYOUTS[ranks.pop()]


def _channels_last(layout: str, seen: Observer, costs: Costs, totals: Totals) -> Advice | None:
    """A model whose one graph already runs channels-last inside gains next to nothing."""
    gain, how = 0.0, f"Convert the model and its inputs with .to(memory_format={layout})."
    for problem in seen.posed:
        if getattr(problem.operator, "takes_images", False) and (turned := problem.channels_last()):
            before, after = costs[problem].us, costs[turned].us
            gain += before - after if before and after else 0
    if totals.is_worth(gain):
        text = f"{how} Timed that way, these calls took {duration(gain)} less. Check the step: other layers change too."
        return Advice("channels-last", text, gain)
    if (count := sum(graph.turns for graph in seen.graphs)) > 1:
        return Advice("channels-last", f"{how} As it is, {count} graphs each convert their inputs and outputs.", None)
    return None


def _tuning(seen: Observer, costs: Costs, totals: Totals, has_graphs: bool) -> Advice | None:
    """For untuned calls that the host does not bound, and that trail PyTorch or are far from their floor."""
    room, losses = [], 0.0
    for cost in (costs[call.problem] for call in seen.calls if not call.is_tuned):
        if cost.tunable and cost.us and cost.pytorch_us and (has_graphs or cost.us > (cost.host_us or 0)):
            least = min(cost.pytorch_us, cost.floor_us or cost.us)
            if cost.us > (1 + WORTH_SAYING) * cost.pytorch_us or least < FAR_FROM_THE_FLOOR * cost.us:
                room.append(cost.us - least)
                losses += max(0, cost.us - cost.pytorch_us)
    if not totals.is_worth(gain := sum(room)):
        return None
    text = (
        f"Run hotops.tune(model, *inputs). In {len(room)} of the calls, an untuned choice trails PyTorch or runs at "
        f"under half of its floor. The most that tuning could gain there is {duration(gain)}"
    )
    behind = f", and PyTorch alone would gain {duration(losses)}" * (losses >= LEAST_MICROSECONDS)
    return Advice("tuning", f"{text}{behind}.", gain)
