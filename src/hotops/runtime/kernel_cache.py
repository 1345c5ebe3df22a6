"""Triton's cache on disk, made safe against damaged files and against a folder that cannot be written.

Triton trusts what it finds there, and loading a truncated library or binary kills the process. So each file gets a
*seal*: an empty file beside it, named after its digest. A file without one is built again.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hotops.runtime.scopes import setting

_lock = threading.Lock()
_threads: list[int] = []
"""Those inside `checked`."""
_spares: list[Path] = []
"""Where files go that the cache cannot take."""
_on_miss: ContextVar[Callable[[str], None] | None] = ContextVar("hotops.on_miss", default=None)
_on_first_miss: ContextVar[list[Callable[[], None]] | None] = ContextVar("hotops.on_first_miss", default=None)


@contextmanager
def checked() -> Iterator[None]:
    """What this thread compiles inside is sealed. Other threads, and a program's own cache manager, are left alone."""
    from triton import knobs

    with _lock:
        _threads.append(threading.get_ident())
        if knobs.cache.manager_class is None:
            knobs.cache.manager_class = _manager
    try:
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads and knobs.cache.manager_class is _manager:
                del knobs.cache.manager_class


def on_miss(hook: Callable[[str], None] | None) -> AbstractContextManager[object]:
    """`hook` gets the key of each kernel that Triton is about to compile, and may raise to prevent that."""
    return setting(_on_miss, hook)


def on_first_miss(fill: Callable[[], None]) -> AbstractContextManager[object]:
    """When a kernel first turns out to be missing, `fill` is called, and the cache is asked again."""
    return setting(_on_first_miss, [fill])


def make_room() -> None:
    """Before a fork. A spare folder that the child made would be unknown here."""
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_folder()).close()
    except OSError as error:
        with _lock:
            _spare(_folder(), error.strerror)


def _folder() -> Path:
    from triton import knobs

    return Path(knobs.cache.dir or knobs.cache.get_triton_dir("cache"))


def _manager(key: str, **debugging: bool) -> Any:
    from triton.runtime.cache import FileCacheManager

    if debugging or threading.get_ident() not in _threads:
        return FileCacheManager(key, **debugging)
    return _Entry(_folder(), key)


class _Entry:
    """The files of one kernel or library, laid out as Triton does. The methods are those of its `CacheManager`."""

    def __init__(self, cache: Path, key: str) -> None:
        self._cache, self._key = cache, key

    def get_file(self, filename: str) -> str | None:
        for path in (folder / self._key / filename for folder in (self._cache, *_spares)):
            with suppress(OSError):
                if _seal(path, path.read_bytes()).exists():
                    return str(path)
        return None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            return _write(self._cache / self._key / filename, content)
        except OSError as error:
            with _lock:
                spare = _spare(self._cache, error.strerror)
            return _write(spare / self._key / filename, content)

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        group = self._group(filename)
        if group is None and (fills := _on_first_miss.get()):
            fills.pop()()
            group = self._group(filename)
        if group is None and (hook := _on_miss.get()):
            hook(self._key)
        return group

    def _group(self, filename: str) -> dict[str, str | None] | None:
        """By their names, as the paths in the list do not survive a move of the cache."""
        listing = self.get_file(f"__grp__{filename}")
        if listing is None:
            return None
        group = {name: self.get_file(name) for name in json.loads(Path(listing).read_text())["child_paths"]}
        return group if all(group.values()) else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps({"child_paths": group}), f"__grp__{filename}")


def _seal(path: Path, content: bytes) -> Path:
    return path.with_name(f"{path.name}.{hashlib.sha256(content).hexdigest()[:16]}")


def _write(path: Path, content: bytes) -> str:
    """At one stroke, as other processes may be reading or building the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"tmp.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        _seal(path, content).touch()
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    return str(path)


def _spare(cache: Path, trouble: str | None) -> Path:
    if not _spares:
        _spares.append(Path(tempfile.mkdtemp(prefix="hotops-kernels-")))
        atexit.register(_remove_spare, os.getpid())
        message = f"hotops: cannot write {cache}: {trouble}; each run compiles anew, unless you set TRITON_CACHE_DIR"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _spares[0]


def _remove_spare(owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(_spares[0], ignore_errors=True)


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
