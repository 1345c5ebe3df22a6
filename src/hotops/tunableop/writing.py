"""Adds to a file, whole or not at all, and loses nothing that it held."""

import errno
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from hotops.tunableop.merging import Merged, merge
from hotops.tunableop.reading import TunableOpFile, is_tunableop, read
from hotops.tuner.results_file import LOCK_SECONDS, Refused


class Written(NamedTuple):
    added: int
    """Rows that are new, or faster than those they replace."""
    total: int
    notes: list[str]


def add_to(path: Path, files: Sequence[TunableOpFile]) -> Written:
    """If a line changes or goes, the old file is kept with the suffix .bak. Raises `Refused`, or OSError."""
    _merged_into(path, files)  # what is refused leaves no folder or lock behind
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(f"{target}.lock", LOCK_SECONDS, mode=0o666):
            old, merged = _merged_into(path, files)
            notes = [f"{path}: dropped line {number}: {fault}" for number, fault in old.faults.items()] + merged.notes
            before = target.read_bytes() if target.exists() else b""
            after = "".join(f"{line}\n" for line in merged.lines).encode()
            if not after.startswith(before):
                _replace(Path(f"{target}.bak"), before, like=target)
                notes.append(f"{path}: the old file is kept as {target}.bak")
            _replace(target, after, like=target)
    except Timeout as error:
        raise OSError(errno.EBUSY, "another process holds its lock") from error
    except NotImplementedError as error:
        raise OSError(errno.ENOLCK, "its file system has no locks") from error
    return Written(len({row.line for row in merged.rows} - {row.line for row in old.rows}), len(merged.rows), notes)


def _merged_into(path: Path, files: Sequence[TunableOpFile]) -> tuple[TunableOpFile, Merged]:
    old = TunableOpFile(path)
    if path.exists():
        if not path.is_file() or (path.stat().st_size and not is_tunableop(path)):
            raise Refused(f"{path} is refused: it is not a TunableOp file; name another, or move it away")
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        old = read(path)
    others = [file for file in files if file.rows or file.validators]
    if (old.rows or old.validators) and others and old.has_results != any(file.has_results for file in others):
        holds, lacks = ("results", "untuned problems") if old.has_results else ("untuned problems", "results")
        raise Refused(f"{path} is refused: it holds {holds}, and cannot take {lacks}; name another")
    return old, merge([old, *files])


def _replace(path: Path, data: bytes, like: Path) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if like.exists():
            shutil.copymode(like, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
