"""Changing a file that other processes use too, any of which may be killed at any moment."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK_SECONDS = 10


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


def replace(path: Path, data: bytes, like: Path) -> None:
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
