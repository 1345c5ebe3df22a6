"""From a results file's text to its entries. Lines stay text until one is asked for, which keeps loading fast."""

import json
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter

from hotops.tuner.entry import FORMAT, FORMAT_KEY, SEARCHES, UNTUNED, Entry, Key

_CONFLICT_MARKER = re.compile(r"(<{7,}|={7,}|>{7,}|\|{7,})(\s|$)")
_OPENING = f'{{"{FORMAT_KEY}"'
_KEY_FIELDS = "operator", "problem", "device", "libraries", "revision", "search"
_NEEDED = *_KEY_FIELDS, "call"
_BLANK = " \t\ufeff\0"
"""Joining files leaves a BOM inside, and a power cut can leave zeros."""


class NewerFormat(Exception):
    pass


def split_lines(data: bytes) -> list[str]:
    text = data.decode("utf-8", "replace")
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")


def looks_like_ours(head: bytes) -> bool:
    """Whether most lines are entries, or the stumps that a killed writer leaves."""
    lines = [line.strip(_BLANK) for line in split_lines(head)]
    lines = [line for line in lines if line and not _CONFLICT_MARKER.match(line) and not line.startswith("#")]
    if not lines:
        return b"#" not in head and b"\0" not in head
    ours = [line for line in lines if _OPENING.startswith(line) or (line[0] == "{" and f'"{FORMAT_KEY}"' in line)]
    return 2 * len(ours) >= len(lines) and (len(ours) == len(lines) or any(FORMAT_KEY in line for line in ours))


class Index:
    """Of entries with the same key and search, the last one counts."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self._latest: dict[str, str] = {}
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

    def any_for(self, key: Key) -> Entry | None:
        """A result for the same problem, wherever it was measured."""
        line = self._latest.get(key[0] + key[1])
        return None if line is None else Entry.parse(line)

    def lacking(self, lines: Iterable[str]) -> list[str]:
        """Those of `lines` that would change something here."""
        other = Index()
        other.add(list(lines), 1)
        return [line for key, line in other._lines.items() if self._lines.get(key) != line]

    def add(self, lines: list[str], first_number: int) -> None:
        decode, needed = json.JSONDecoder().raw_decode, itemgetter(*_NEEDED)
        by_key, latest, join, count = self._lines, self._latest, "\0".join, 0
        for number, line in enumerate(lines, first_number):
            line = line.strip(_BLANK)
            if not line:
                continue
            try:
                fields, end = decode(line)
                values = needed(fields)
                key, search = join(values[:6]), values[5]
                whole = end == len(line) and fields[FORMAT_KEY] == FORMAT and type(values[6]) is str
                sound = whole and search in SEARCHES and (search == UNTUNED or type(fields["choice"]) is str)
            except (KeyError, RecursionError, TypeError, ValueError):
                sound = False
            if not sound:
                self.faults[number] = _fault(line)
                continue
            by_key[key] = line
            if search != UNTUNED:
                latest[values[0] + values[1]] = line
            count += 1
        self.count += count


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
    if version != FORMAT:
        return f"{FORMAT_KEY} is not a version"
    missing = [name for name in _NEEDED if not isinstance(fields.get(name), str)]
    if not missing and fields["search"] not in SEARCHES:
        return f"search is not one of {', '.join(SEARCHES)}"
    return f"{(missing or ['choice'])[0]} is missing, or is not text"
