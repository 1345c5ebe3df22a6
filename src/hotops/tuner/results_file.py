"""A results file that many processes read and add to, and any of which may be killed at any moment.

Readers take no lock. Writers take one, and either append whole lines or rename a finished file into place.
"""

import codecs
import errno
import io
import os
import stat
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hotops.tuner import log
from hotops.tuner.entry import FORMAT
from hotops.tuner.index import Index, NewerFormat, looks_like_ours, split_lines
from hotops.tuner.writing import LOCK_SECONDS, locked, replace

MAX_BYTES = 1 << 30
BLOCK_BYTES = 1 << 18
LISTED_FAULTS = 8


class Refused(ValueError):
    """hotops will neither read nor change this file."""


def describe(error: OSError, path: Path) -> str:
    """Names the file at fault if that is another, such as the lock."""
    other = error.filename and os.path.realpath(error.filename) != os.path.realpath(path)
    return f"{error.strerror or error}" + f" ({error.filename})" * bool(other)


def require_within_limit(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise Refused(f"{path} is refused: it is larger than the limit of {MAX_BYTES >> 20} MiB")


class ResultsFile:
    """Methods raise `Refused`, or OSError. A file that does not exist is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = Index()
        self._reading = threading.Lock()
        self._seen: tuple[int, int, int] | None = None
        # Where the last whole line ended, and a checksum up to there, to tell growth from an edit.
        self._offset, self._next_number, self._checksum = 0, 1, 0
        self._is_utf16 = False
        self._refusal: tuple[object, str] = None, ""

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
                with self.path.open("rb") as file:
                    self._read(file)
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
            if self._is_utf16:
                replace(self.path, _from_utf16(self.path.read_bytes()), like=self.path)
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
                replace(Path(f"{self.path}.bak"), old, like=self.path)
                replace(self.path, data, like=self.path)
                self.refresh()

    @contextmanager
    def _locked(self, patience: float = LOCK_SECONDS) -> Iterator[None]:
        self.refresh()  # a file that is refused gets no lock file beside it either
        with locked(self.path, patience):
            self.refresh()
            yield

    def _forget(self) -> None:
        self.index, self._seen, self._is_utf16 = Index(), None, False
        self._offset, self._next_number, self._checksum = 0, 1, 0

    def _read(self, file: BinaryIO) -> None:
        if self._is_utf16 or not self._offset or _checksum(file, self._offset) != self._checksum:
            file = self._start(file)
        known = set(self.index.faults)
        # An unfinished last line is read again, as it may have been only half written.
        self.index.faults = {n: fault for n, fault in self.index.faults.items() if n < self._next_number}
        try:
            while block := file.read(BLOCK_BYTES) + file.readline():
                lines = split_lines(block)
                self.index.add(lines, self._next_number)
                if whole := block.rfind(b"\n") + 1:
                    self._next_number += len(lines) - 1 - block[whole:].count(b"\r")
                    self._offset, self._checksum = self._offset + whole, zlib.crc32(block[:whole], self._checksum)
                if whole < len(block):
                    break
        except NewerFormat as error:
            newer = f"it has format {error}, and this release of hotops reads format {FORMAT}; upgrade hotops"
            raise Refused(f"{self.path} is refused: {newer}") from None
        if faults := [f"line {n}: {fault}" for n, fault in self.index.faults.items() if n not in known]:
            more = [f"{len(faults) - LISTED_FAULTS} more"] if len(faults) > LISTED_FAULTS else []
            listed = "; ".join(faults[:LISTED_FAULTS] + more)
            log.warn_once(f"{self.path}: skipped {listed}. `hotops results prune` removes such lines")

    def _start(self, file: BinaryIO) -> BinaryIO:
        self._forget()
        file.seek(0)
        self._is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell writes
        file.seek(0)
        if self._is_utf16:
            file = io.BytesIO(_from_utf16(file.read()))
        if not looks_like_ours(file.read(BLOCK_BYTES)):
            raise Refused(f"{self.path} is refused: it is not a hotops results file; name another, or move it away")
        file.seek(0)
        log.say(1, f"reading {self.path}")
        return file


def _checksum(file: BinaryIO, size: int) -> int:
    checksum = 0
    for start in range(0, size, BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(BLOCK_BYTES, size - start)), checksum)
    return checksum


def _from_utf16(data: bytes) -> bytes:
    return data.decode("utf-16", "replace").encode()


def _append_or_undo(file: io.FileIO, data: bytes) -> None:
    size = file.seek(0, os.SEEK_END)
    if size:
        file.seek(size - 1)
        data = data if file.read(1) == b"\n" else b"\n" + data  # or the stump would spoil this line too
    try:
        while data:
            data = data[file.write(data) :]
        os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            file.truncate(size)
        raise
