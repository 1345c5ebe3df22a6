"""Compiles many kernels at once, on threads: Triton's passes, its assembler and the C compiler leave the GIL."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from hotops.runtime import machine, toolchain

Jobs = dict[Hashable, Callable[[], object]]

_jobs: ContextVar[Jobs | None] = ContextVar("hotops.compile_jobs", default=None)
_compiled: set[Hashable] = set()


@contextmanager
def dry_run(jobs: Jobs) -> Iterator[None]:
    """Launches that have never run add their compilation to `jobs`, and do not run."""
    token = _jobs.set(jobs)
    try:
        yield
    finally:
        _jobs.reset(token)


def is_dry_run() -> bool:
    return _jobs.get() is not None


def defer(launch: Any, tensors: Sequence[Tensor | None], scalars: Sequence[object]) -> bool:
    """Whether a dry run has taken this launch."""
    jobs = _jobs.get()
    if jobs is None:
        return False
    from hotops.runtime.jit import constant

    kernel, dtypes = launch.kernel, tuple(None if tensor is None else tensor.dtype for tensor in tensors)
    constants = {parameter.name for parameter in getattr(kernel, "params", ()) if parameter.is_constexpr}
    built_in = {
        name: repr(value if name in constants else _form(value))
        for name, value in launch.fixed.items()
        if name not in kernel.do_not_specialize or isinstance(value, constant)
    }
    key = kernel.fn, launch.device, dtypes, *built_in.items(), *launch.options.items()

    def build() -> object:
        with torch.cuda.device(launch.device if launch.device.type == "cuda" else -1), toolchain.in_use():
            compiled = kernel.warmup(*dtypes, *scalars, grid=launch.grid, **launch.fixed, **launch.options)
            _compiled.add(key)
            return compiled.run  # asking for the launcher builds it

    if key not in _compiled:
        jobs[key] = build
    return True


def _form(value: object) -> object:
    """What the compiler sees of a run-time argument: not a float's value, nor a hidden integer's."""
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    return type(value) if type(value) is float or (type(value) is int and value > 2**61) else value


def compile_all(jobs: Jobs, timeout: float | None) -> None:
    """A kernel that fails to compile here fails again at its first launch, where someone can report it."""
    if not jobs:
        return
    import triton

    with toolchain.in_use():
        triton.runtime.driver.active.get_current_target()  # builds the driver once, not on every thread
    pool = ThreadPoolExecutor(machine.cores(), thread_name_prefix="hotops-compile")
    try:
        wait(map(pool.submit, jobs.values()), timeout)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
