"""The format of a results file: from its lines to entries, and back. Each line is a JSON object.

| Field | Meaning |
|---|---|
| `hotops_format` | 2. Format 1, of release 0.1.0, is converted as it is read, and stays in the file as it is |
| `operator`, `problem` | What was tuned, with its size rounded |
| `choice`, `replay` | The winner in eager use, and inside a captured graph |
| `search` | `full`; `brief` for a first use or a race cut short; `none` for a problem that is only recorded |
| `device`, `libraries` | Where it holds: the device with its processor count, and the libraries' minor versions |
| `revision` | The operator's version, as `hotops-v1`, or a digest of a `TunableOp`'s code |
| `surroundings` | A digest of the files that hold that code. If it differs, the winner is checked again |
| `call` | The exact arguments, for `hotops tune FILE`. They are parsed, never executed |
| `microseconds` | Each candidate's time on the device and on the host |
| `skipped` | The candidates that were left out, and why |

In a call, a tensor is `dtype[sizes]`, then any of `.channels_last`, `.strides[...]`, `.offset[n]`, `.cpu` and `.grad`.

Of lines that agree in operator, problem, device, libraries, revision and search, the last counts. Unknown fields are
kept. A BOM, CRLF, UTF-16, blank lines and entries joined on one line all load. A cut line or a conflict marker costs
only itself.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from operator import itemgetter
from typing import Any

from hotops.tuner import migration

FORMAT_KEY = "hotops_format"
FORMAT = 2

FULL, BRIEF, UNTUNED = "full", "brief", "none"
"""How thorough the search was. An entry with any other value is kept, and not used."""

Key = tuple[str, str, str, str, str]
"""Operator, problem, device, libraries and revision."""

HEAD = 1 << 18
"""How many leading characters tell what kind of file it is."""

_ORDER = "operator", "problem", "choice", "replay", "search", "device", "libraries", "revision", "surroundings", "call"
"""What a reader looks for comes first."""
_CONFLICT_MARKER = re.compile(r"(<{7,}|={7,}|>{7,}|\|{7,})(\s|$)")
_OPENING = f'{{"{FORMAT_KEY}"'
_KEY_FIELDS = "operator", "problem", "device", "libraries", "revision", "search"
_NEEDED = *_KEY_FIELDS, "call"
_BLANK = " \t\ufeff\0"
"""Joining files leaves a BOM inside, and a power cut can leave zeros."""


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
        """For a line that an `Index` has accepted. Its details are for people, so malformed ones are dropped."""
        fields = json.loads(line)
        if fields[FORMAT_KEY] == 1:
            fields = migration.from_format_1(fields)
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


def _items(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else ()


def _is_pair_of_times(value: Any) -> bool:
    numbers = value if isinstance(value, list) else ()
    return len(numbers) == 2 and all(type(each) in (int, float) and 0 <= each < 1e15 for each in numbers)


class NewerFormat(Exception):
    pass


def split_lines(text: str) -> list[str]:
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")


def looks_like_ours(text: str) -> bool:
    """Whether the first line or most lines are entries, or the unfinished ones that a killed writer leaves."""
    head = text[:HEAD]
    lines = [line.strip(_BLANK) for line in split_lines(head)]
    lines = [line for line in lines if line and not _CONFLICT_MARKER.match(line) and not line.startswith("#")]
    if not lines:
        return "#" not in head and "\0" not in head
    ours = [line for line in lines if _OPENING.startswith(line) or (line[0] == "{" and f'"{FORMAT_KEY}"' in line)]
    is_enough = 2 * len(ours) >= len(lines) or lines[0] in ours[:1]
    return len(ours) == len(lines) or (is_enough and any(FORMAT_KEY in line for line in ours))


class Index:
    """Of entries with the same key and search, the last one counts.

    Lines stay as they were written until one is asked for, which keeps loading fast.
    """

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self._by_problem: dict[str, list[str]] = {}
        self.faults: dict[int, str] = {}
        """By line number."""
        self.count = 0
        """Lines that held an entry, those since replaced included."""

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry.parse, self._lines.values())

    def lines(self) -> list[str]:
        return list(self._lines.values())

    def get(self, key: Key, search: str) -> Entry | None:
        line = self._lines.get("\0".join((*key, search)))
        return None if line is None else Entry.parse(line)

    def others_for(self, key: Key) -> list[Entry]:
        """Some results for the same problem, those from the same device first."""
        problem, here = ("\0".join((*key[:count], "")) for count in (2, 3))
        if problem not in self._by_problem:  # a scan now and then costs less than a second index for every entry
            self._by_problem[problem] = [each for each in self._lines if each.startswith(problem)]
        keys = sorted(self._by_problem[problem], key=lambda each: not each.startswith(here))
        entries = (Entry.parse(self._lines[each]) for each in keys[:20])
        return [entry for entry in entries if entry.search in (FULL, BRIEF)]

    def lacking(self, lines: Iterable[str]) -> list[str]:
        """Those of `lines` that would change something here."""
        other = Index()
        other.add(list(lines), 1)
        return [line for key, line in other._lines.items() if self._lines.get(key) != line]

    def add(self, lines: list[str], first_number: int) -> None:
        decode, needed = json.JSONDecoder().raw_decode, itemgetter(*_KEY_FIELDS)
        by_key, join, count = self._lines, "\0".join, 0
        self._by_problem.clear()
        for number, line in enumerate(lines, first_number):
            line = line.strip(_BLANK)
            if not line:
                continue
            try:
                fields, end = decode(line)
                if end == len(line) and fields[FORMAT_KEY] in (1, FORMAT) and type(fields["call"]) is str:
                    fields["revision"] = migration.REVISIONS.get(fields["revision"], fields["revision"])
                    values = needed(fields)
                    if type(fields.get("choice")) is str or values[-1] not in (FULL, BRIEF):
                        by_key[join(values)] = line
                        count += 1
                        continue
            except (KeyError, RecursionError, TypeError, ValueError):
                pass
            self._salvage(line, number)
        self.count += count

    def _salvage(self, line: str, number: int) -> None:
        """Joining files that lack a last newline puts entries on one line."""
        first, *rest = line[1:].split(_OPENING)
        if not rest:
            self.faults[number] = _fault(line)
            return
        for piece in (line[0] + first, *(_OPENING + each for each in rest)):
            self.add([piece], number)


def _fault(line: str) -> str:
    if _CONFLICT_MARKER.match(line):
        return "a git conflict marker"
    try:
        fields = json.loads(line)
    except (RecursionError, ValueError):
        return "cut short or damaged" if line[0] == "{" else "not JSON"
    if not isinstance(fields, dict) or FORMAT_KEY not in fields:
        return "not an entry"
    version = fields[FORMAT_KEY]
    if isinstance(version, int | float) and version > FORMAT:
        raise NewerFormat(version)
    if version not in (1, FORMAT):
        return f"{FORMAT_KEY} is not a version"
    missing = [name for name in _NEEDED if not isinstance(fields.get(name), str)]
    return f"{(missing or ['choice'])[0]} is missing, or is not text"
