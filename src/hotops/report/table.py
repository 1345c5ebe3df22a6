"""Plain-text tables."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    """Aligns the first `left` columns to the left, and the rest, the figures, to the right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def render(line: Sequence[str]) -> str:
        cells = (cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line))
        return "  ".join(cells).rstrip()

    return "\n".join(map(render, lines))
