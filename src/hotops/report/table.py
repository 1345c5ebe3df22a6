"""Plain-text tables."""

from collections.abc import Iterable, Sequence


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
