"""One line of a results file. docs/results.md describes the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_KEY = "hotops_format"
FORMAT = 1

FULL, BRIEF, UNTUNED = "full", "brief", "none"
"""How thorough the search was. An entry with any other value is kept, and not used."""

Key = tuple[str, str, str, str, str]
"""Operator, problem, device, libraries and revision."""


@dataclass(frozen=True)
class Entry:
    operator: str
    problem: str
    device: str
    libraries: str
    revision: str
    search: str
    call: str
    choice: str = ""
    replay: str = ""
    surroundings: str = ""
    microseconds: Mapping[str, list[float]] = field(default_factory=dict)
    """Each candidate's median on the device and on the host."""
    skipped: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, line: str) -> "Entry":
        """Of a line that has loaded. Its details are for people, so any that are malformed are dropped."""
        fields = json.loads(line)
        times = {name: pair for name, pair in _items(fields.get("microseconds")) if _is_pair_of_times(pair)}
        skipped = {name: reason for name, reason in _items(fields.get("skipped")) if isinstance(reason, str)}
        texts = {name: fields[name] for name in _ORDER if isinstance(fields.get(name), str)}
        return cls(**texts, microseconds=times, skipped=skipped)

    @property
    def key(self) -> Key:
        return self.operator, self.problem, self.device, self.libraries, self.revision

    @property
    def line(self) -> str:
        fields = asdict(self)
        ordered = {name: fields[name] for name in (*_ORDER, "microseconds", "skipped")}
        return json.dumps({FORMAT_KEY: FORMAT} | {name: value for name, value in ordered.items() if value})

    def cost(self, name: str) -> float | None:
        """Microseconds in eager use."""
        return round(sum(self.microseconds[name]), 1) if name in self.microseconds else None

    def mismatch(self, device: str, libraries: str, revision: str) -> str | None:
        """Why this does not hold there, or None."""
        if self.device != device:
            return f"it was measured on {self.device}, not {device}"
        if self.libraries != libraries:
            return f"it was measured with {self.libraries}, not {libraries}"
        if self.revision != revision:
            return "the operator's code has changed since"
        return None


_ORDER = "operator", "problem", "choice", "replay", "search", "device", "libraries", "revision", "surroundings", "call"
"""What a reader looks for comes first."""


def _items(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else ()


def _is_pair_of_times(value: Any) -> bool:
    numbers = value if isinstance(value, list) else ()
    return len(numbers) == 2 and all(type(each) in (int, float) and 0 <= each < 1e15 for each in numbers)
