"""Whether Triton works on this machine, and how it is called upon to compile or load a kernel."""

import functools
import importlib
import importlib.util
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from hotops.runtime import kernel_cache, memory, signals
from hotops.runtime.modes import capturing

_early_builds: list[Future[str | None]] = []


def absence() -> str | None:
    """Asking imports nothing."""
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


@functools.cache
def fault(compiles: bool) -> str | None:
    """Why Triton cannot run kernels, or None. The interpreter `compiles` nothing."""
    reason = absence() or _import_fault()
    if compiles and not reason:
        reason = _early_builds.pop().result() if _early_builds else _build_fault()
    return announced(reason) if reason else None


@contextmanager
def warming_up() -> Iterator[None]:
    """Meanwhile, threads do what the first launch would wait a second for, or three with an empty cache."""
    is_due = torch.cuda.is_initialized() and not (_early_builds or fault.cache_info().currsize)
    with ThreadPoolExecutor(2) as threads:
        if is_due and not (absence() or _import_fault()):
            with suppress(RuntimeError):  # a limit on threads
                _early_builds.append(threads.submit(_build_fault))
                threads.submit(_hash_triton)
        yield


@functools.cache
def announced(reason: str) -> str:
    """Warns once that no kernel can run, however many devices the reason holds for."""
    warnings.warn(f"hotops: no kernel can run, so PyTorch does the work: {reason}", RuntimeWarning, stacklevel=1)
    return reason


@contextmanager
def in_use() -> Iterator[None]:
    """Around any call to Triton that may compile or load a kernel."""
    try:
        with kernel_cache.checked():
            yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not memory.ran_out(error):
            raise
        if not capturing():
            torch.cuda.empty_cache()  # the driver cannot take what PyTorch has cached, and would fail again
        # Batch-size finders know PyTorch's error by its type, or by its first words.
        message = f"{'HIP' if torch.version.hip else 'CUDA'} out of memory. A kernel could not be loaded: {error}"
        raise torch.OutOfMemoryError(message) from memory.unpinned(error)


def build_module(source: Path) -> Any:
    """A C extension, built with Triton's compiler and kept in its cache."""
    from triton.runtime.build import compile_module_from_src

    with kernel_cache.checked():
        return compile_module_from_src(source.read_text(), source.stem)


@signals.deferred()
def _import_fault() -> str | None:
    try:
        importlib.import_module("hotops.runtime.jit")
    except Exception as error:
        return f"Triton cannot be imported ({error!r})"
    return None


@signals.deferred()
def _build_fault() -> str | None:
    from triton.runtime import driver

    try:
        with kernel_cache.checked():
            utilities = getattr(driver.active, "utils", None)
        # Triton 3.6 builds a launcher for each kernel, so that a cached driver proves nothing.
        if not hasattr(utilities, "launch"):
            _build_a_library()
    except subprocess.CalledProcessError as error:
        return f"Triton needs a C compiler and Python's headers, but {error.cmd[0]} failed"
    except Exception as error:
        return f"Triton cannot build its launcher ({error})"
    return None


def _hash_triton() -> None:
    """Every key of its cache holds a digest of its 400 MB."""
    from triton.runtime.cache import triton_key

    triton_key()


def _build_a_library() -> None:
    from triton.runtime.build import _build

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.c")
        source.write_text("#include <Python.h>\n")
        _build("empty", str(source), folder, [], [], [], [])
