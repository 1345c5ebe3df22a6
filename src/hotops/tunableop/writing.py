"""Adds to a file, whole or not at all, and loses nothing that it held."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hotops.tunableop.merging import Merged, merge
from hotops.tunableop.reading import TunableOpFile, is_tunableop, read
from hotops.tuner.results_file import Refused
from hotops.tuner.writing import locked, replace


class Written(NamedTuple):
    added: int
    """Rows that are new, or faster than those they replace."""
    total: int
    notes: list[str]


def add_to(path: Path, files: Sequence[TunableOpFile]) -> Written:
    """If a line changes or goes, the old file is kept with the suffix .bak. Raises `Refused`, or OSError."""
    _merged_into(path, files)  # what is refused leaves no folder or lock behind
    with locked(path):
        old, merged = _merged_into(path, files)
        notes = [f"{path}: dropped line {number}: {fault}" for number, fault in old.faults.items()] + merged.notes
        before = path.read_bytes() if path.exists() else b""
        after = "".join(f"{line}\n" for line in merged.lines).encode()
        if not after.startswith(before):
            replace(Path(f"{path}.bak"), before, like=path)
            notes.append(f"{path}: the old file is kept as {path}.bak")
        replace(path, after, like=path)
    return Written(len({row.line for row in merged.rows} - {row.line for row in old.rows}), len(merged.rows), notes)


def _merged_into(path: Path, files: Sequence[TunableOpFile]) -> tuple[TunableOpFile, Merged]:
    old = TunableOpFile(path)
    if path.exists():
        if not path.is_file() or (path.stat().st_size and not is_tunableop(path)):
            raise Refused(f"{path} is refused: it is not a TunableOp file; name another, or move it away")
        old = read(path)
    others = [file for file in files if file.rows or file.validators]
    if (old.rows or old.validators) and others and old.has_results != any(file.has_results for file in others):
        holds, lacks = ("results", "untuned problems") if old.has_results else ("untuned problems", "results")
        raise Refused(f"{path} is refused: it holds {holds}, and cannot take {lacks}; name another")
    return old, merge([old, *files])
