"""A results file that many processes read and add to, and any of which may be killed at any moment.

Readers take no lock. Writers take one, and either append whole lines or rename a finished file into place.

A file of another kind, of a newer format or over 1 GiB is refused, and never written. Results that cannot be written,
as with a full disk or a lock held for over 10 s, stay in memory, and are tried again with the next one and at exit.
"""

import errno
import io
import itertools
import json
import os
import re
import stat
import threading
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hotops.tuner import log
from hotops.tuner.entry import FORMAT, FORMAT_KEY, Index, NewerFormat, looks_like_ours, split_lines

MAX_BYTES = 1 << 30
LOCK_SECONDS = 10


class Refused(ValueError):
    """hotops will neither read nor change this file."""


def describe(error: OSError, path: Path) -> str:
    """Names the file at fault if that is another, such as the lock."""
    other = error.filename and os.path.realpath(error.filename) != os.path.realpath(path)
    return f"{error.strerror or error}" + f" ({error.filename})" * bool(other)


def require_within_limit(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise Refused(f"{path} is refused: it is larger than the limit of {MAX_BYTES >> 20} MiB")


def decoded(data: bytes) -> tuple[str, str]:
    """A file's text, and its encoding. PowerShell and Excel write UTF-16, and a power cut can leave leading zeros."""
    data = data.lstrip(b"\0")
    return data.decode(encoding := json.detect_encoding(data), "replace"), encoding


class ResultsFile:
    """Methods raise `Refused`, or OSError. A file that does not exist is empty."""

    _seen: tuple[int, int, int] | None

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reading = threading.Lock()
        self._refusal: tuple[object, str] = None, ""
        self._forget()

    def refresh(self) -> None:
        """Reads what has changed."""
        with self._reading:
            try:
                status = self.path.stat()
            except (FileNotFoundError, NotADirectoryError):
                return self._forget()
            seen = status.st_ino, status.st_size, status.st_mtime_ns
            if seen == self._seen:
                return
            if seen == self._refusal[0]:
                raise Refused(self._refusal[1])
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "it is not an ordinary file")
            try:
                require_within_limit(self.path, status.st_size)
                self._read(self.path.read_bytes())
            except BaseException as error:
                self._forget()
                self._refusal = (seen if isinstance(error, Refused) else None), str(error)
                raise
            self._seen = seen

    def append(self, lines: Iterable[str], patience: float = LOCK_SECONDS) -> int:
        """Adds the entries that it does not hold, and returns their number once they are on disk."""
        with self._locked(patience):
            new = self.index.lacking(lines)
            if not new:
                return 0
            data = "".join(f"{line}\n" for line in new).encode()
            if self._offset + len(data) > MAX_BYTES:
                raise OSError(errno.EFBIG, f"it has reached the limit of {MAX_BYTES >> 20} MiB")
            if not self._is_utf8:
                replace_file(self.path, decoded(self.path.read_bytes())[0].encode(), like=self.path)
            with self.path.open("a+b", buffering=0) as file:
                _append_or_undo(file, data)
            self.refresh()
            return len(new)

    def require_writable(self) -> None:
        with self._locked():
            pass

    @contextmanager
    def rewriting(self) -> Iterator[list[str]]:
        """Gives the entries' lines, to be edited in place. The file as it was is kept, with the suffix .bak."""
        with self._locked():
            lines = self.index.lines()
            yield lines
            data = "".join(f"{line}\n" for line in lines).encode()
            if data != (old := self.path.read_bytes()):
                back_up(self.path, old)
                replace_file(self.path, data, like=self.path)
                self.refresh()

    @contextmanager
    def _locked(self, patience: float = LOCK_SECONDS) -> Iterator[None]:
        self.refresh()  # a file that is refused gets no lock file beside it either
        with locked(self.path, patience):
            self.refresh()
            yield

    def _forget(self) -> None:
        self.index, self._seen, self._is_utf8 = Index(), None, True
        # Where the last whole line ended, and a checksum up to there, to tell growth from an edit.
        self._offset, self._next_number, self._checksum = 0, 1, 0

    def _read(self, data: bytes) -> None:
        has_grown = self._is_utf8 and self._offset and zlib.crc32(memoryview(data)[: self._offset]) == self._checksum
        if not has_grown:
            self._forget()
        new = data[self._offset :]
        text, encoding = decoded(new)
        if not has_grown:
            # Nothing but zeros is no file of ours, though it has no text to say so.
            if not looks_like_ours(text) or (new and not text and b"\0" in new):
                cause = "is not a hotops results file"
                if found := re.match(rf'\s*(\[)?\s*{{\s*"{FORMAT_KEY}"', text):
                    cause = f"is {'a JSON array' if found[1] else 'indented'}, and must have one entry a line"
                raise Refused(f"{self.path} is refused: it {cause}; name another, or move it away")
            log.say(1, f"reading {self.path}")
            self._is_utf8 = encoding.startswith("utf-8")

        known, lines = set(self.index.faults), split_lines(text)
        # An unfinished last line is read again, as it may have been only half written.
        self.index.faults = {n: fault for n, fault in self.index.faults.items() if n < self._next_number}
        try:
            self.index.add(lines, self._next_number)
        except NewerFormat as error:
            newer = f"it has format {error}, and this release of hotops reads format {FORMAT}; upgrade hotops"
            raise Refused(f"{self.path} is refused: {newer}") from None
        if whole := new.rfind(b"\n") + 1:
            self._next_number += len(lines) - 1 - new[whole:].count(b"\r")
            self._offset, self._checksum = self._offset + whole, zlib.crc32(memoryview(new)[:whole], self._checksum)
        if faults := log.by_cause((f"line {n}", fault) for n, fault in self.index.faults.items() if n not in known):
            log.warn_once(f"{self.path}: skipped {'; '.join(faults)}. `hotops results prune` removes such lines")


def _append_or_undo(file: io.FileIO, data: bytes) -> None:
    size = file.seek(0, os.SEEK_END)
    if size:
        file.seek(size - 1)
        if file.read(1) != b"\n":  # a killed writer's unfinished line would spoil this one
            data = b"\n" + data
    try:
        while data:
            data = data[file.write(data) :]
        os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            file.truncate(size)
        raise


@contextmanager
def locked(path: Path, patience: float = LOCK_SECONDS) -> Iterator[None]:
    """Makes the file's folder, and holds a lock beside the file. Raises OSError."""
    from filelock import FileLock, Timeout

    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    try:
        # The lock is open to all, or the first of several users would shut out the rest.
        with FileLock(f"{target}.lock", mode=0o666).acquire(patience, poll_interval=0.005):
            yield
    except Timeout as error:
        raise OSError(errno.EBUSY, "another process holds its lock") from error
    except NotImplementedError as error:
        raise OSError(errno.ENOLCK, "its file system has no locks") from error


def back_up(path: Path, data: bytes) -> Path:
    """Keeps `data` as `path`.bak. An earlier backup moves to the first free name of .bak.1, .bak.2 and so on."""
    backup = Path(f"{path}.bak")
    if os.path.lexists(backup):
        backup.rename(next(name for i in itertools.count(1) if not os.path.lexists(name := f"{backup}.{i}")))
    replace_file(backup, data, like=path)
    return backup


def replace_file(path: Path, data: bytes, like: Path) -> None:
    """At one stroke, with the mode and owner of `like` if that exists."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("xb") as file:
            if like.exists():
                status = like.stat()
                draft.chmod(stat.S_IMODE(status.st_mode))
                with suppress(OSError, AttributeError):  # only root may, and Windows cannot
                    os.chown(draft, status.st_uid, status.st_gid)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
