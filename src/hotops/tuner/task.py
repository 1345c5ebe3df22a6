"""One problem on one device, with all that is needed to tune it."""

from typing import Any

from hotops.runtime import machine
from hotops.runtime.lazy import cached_property
from hotops.tuner import host_cost, scratch
from hotops.tuner.arguments import Arguments, device_of
from hotops.tuner.entry import Entry, Key
from hotops.tuner.operator import Operator
from hotops.tuner.signature import Signature


def is_kernel(name: str) -> bool:
    """Whether a candidate of hotops' own is Triton's work, and not PyTorch's."""
    return name.startswith("triton")


class Task:
    """Raises `NoKernel` for a call that leaves nothing to choose."""

    def __init__(self, operator: Operator[Any], args: Arguments, problem: Any = None) -> None:
        self.operator = operator
        self.problem = operator.problem(*args) if problem is None else problem
        self.candidates = operator.candidates(self.problem)
        self.device = device_of(args)
        self.signature = Signature.of(args, self.device, operator.Args._fields if operator.Args else ())
        self.values = None if operator.ours else args
        """A user's operator may need its real arguments, such as valid indices. They are only ever copied."""

        self.first = next(iter(self.candidates))
        preference = operator.kernel_obstacle(self.problem) or operator.prefers_pytorch(self.problem)
        self.is_host_bound = not (preference or operator.is_pass or self._pays_eagerly())
        """Whether the default kernel is for graphs alone."""
        preference = host_cost.HOST_BOUND if self.is_host_bound else preference
        self.default = operator.composition(self.problem) if preference else self.first
        self.reason = preference or ("the default rule" if operator.ours else "the default")

    def _pays_eagerly(self) -> bool:
        return host_cost.pays_eagerly(self.operator.saving(self.problem), self.host_time(self.first))

    def host_time(self, name: str) -> float:
        """Microseconds beyond the baseline's."""
        operator = self.operator
        return 0.0 if name == operator.baseline else host_cost.time_of(operator.host_work(self.problem, name))

    @cached_property
    def host_seconds(self) -> dict[str, float] | None:
        """What each candidate costs the host beyond the cheapest, by the host-cost rule. None for a user's operator."""
        if not self.operator.ours:
            return None
        times = {name: self.host_time(name) for name in self.candidates}
        return {name: (time - min(times.values())) / 1e6 for name, time in times.items()}

    @cached_property
    def key(self) -> Key:
        operator, device = self.operator, self.device
        family = ", ".join(filter(None, operator.family(self.problem, self.signature)))
        return operator.name, family, machine.device_name(device), machine.libraries(device), operator.revision

    @property
    def order(self) -> list[str]:
        """The candidates, as they are preferred in a tie."""
        return list(dict.fromkeys([self.default, self.operator.baseline, *self.candidates]))

    def __str__(self) -> str:
        return f"{self.key[0]} ({self.key[1]})"

    def operands(self) -> Arguments:
        if self.values is None:
            return self.operator.made_realistic(scratch.made_up(self.signature, self.device))
        return scratch.varied(self.values)

    def proof(self, name: str) -> tuple[str, str, str]:
        """What a check of that candidate vouches for."""
        return self.key[1], self.signature.text(), name

    def entry(self, search: str, **findings: Any) -> Entry:
        return Entry(*self.key, search, self.signature.text(), surroundings=self.operator.surroundings, **findings)
