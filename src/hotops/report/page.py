"""Reports, and the parts that they are made of, as text and as one HTML page."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


def printable(text: str) -> str:
    """Spells out control characters, so that a name from outside cannot break a line or drive a terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1, remarks: bool = False) -> str:
    """Aligns the first `left` columns to the left, and the rest, the figures, to the right. `remarks` come last."""
    lines = [list(map(printable, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    figures = range(left, len(header) - remarks)

    def render(line: Sequence[str]) -> str:
        cells = (cell.rjust(widths[i]) if i in figures else cell.ljust(widths[i]) for i, cell in enumerate(line))
        return "  ".join(cells).rstrip()

    return "\n".join(map(render, lines))


@dataclass(frozen=True)
class Line:
    cells: Sequence[str]
    bars: Sequence[float] = ()
    """One for each of the table's series, or none."""
    floor: float | None = None

    @property
    def reach(self) -> float:
        return max([*self.bars, self.floor or 0])


@dataclass(frozen=True)
class Table:
    """On a page, it is also a bar chart of its `series`, of which there may be four."""

    title: str
    header: Sequence[str]
    lines: Sequence[Line]
    left: int = 1
    remarks: bool = False
    series: Sequence[str] = ()
    caption: str = ""
    one_scale: bool = True
    """Whether all lines' bars share a scale. Otherwise each line's longest bar fills the column."""
    has_profile: bool = False
    """Whether a chart of all the lines, side by side, comes first."""

    @property
    def reach(self) -> float:
        return max((line.reach for line in self.lines), default=0)

    def __str__(self) -> str:
        return table(self.header, (line.cells for line in self.lines), self.left, self.remarks) if self.lines else ""


@dataclass(frozen=True)
class Notes:
    title: str
    lines: Sequence[str]

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines))


@dataclass(frozen=True)
class Page:
    command: str
    subject: str
    summary: Sequence[str]
    sections: Sequence[Table | Notes]
    """Those without lines are left out."""
    figures: Mapping[str, str] = field(default_factory=dict)
    """The headline numbers, by their labels."""

    def to_html(self) -> str:
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("hotops.report"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's markup is a subclass
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        return environment.get_template("page.html").render(page=self, enumerate=enumerate)


def duration(microseconds: float) -> str:
    return f"{microseconds / 1e3:.1f} ms" if microseconds >= 1e3 else f"{microseconds:.0f} us"


class Report:
    """Print it, or take `to_json()` or `to_html()`. `source` has the text of any kernels that were generated."""

    def __init__(self, page: Page, printed: Sequence[Table | Notes], data: dict[str, Any], source: str = "") -> None:
        self._page, self._printed, self._data, self.source = page, printed, data, source

    def __str__(self) -> str:
        return "\n\n".join(filter(None, map(str, [Notes("", self._page.summary), *self._printed])))

    __repr__ = __str__

    def to_json(self) -> str:
        return json.dumps(self._data, indent=2)

    def to_html(self) -> str:
        """A page with charts. It has no script and fetches nothing."""
        return self._page.to_html()
