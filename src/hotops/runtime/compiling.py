"""Compiles many kernels at once. Triton's front end holds the GIL, so that takes processes.

They only fill Triton's cache on disk. Whatever they have not put there is compiled at its first launch, where an error
can be reported. So nothing but time depends on them.
"""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hotops.runtime import kernel_cache, machine, toolchain, workers
from hotops.runtime.scopes import setting
from hotops.runtime.stack import with_room

WORKERS_SETTING = "HOTOPS_COMPILE_WORKERS"
MAX_WORKERS = 16
"""Each takes about 200 MB."""
QUIET_SECONDS = 1.0
"""Before a progress bar shows."""

Effort = tuple[bool, int]
Jobs = dict[tuple[Effort, str], workers.Job]
"""By their effort, and their key in the cache."""

_dry_run: ContextVar[tuple[Jobs, set[Hashable]] | None] = ContextVar("hotops.dry_run", default=None)


class _Missing(Exception):
    """From the cache, under this key."""


def dry_run(jobs: Jobs) -> AbstractContextManager[object]:
    """No launch runs. Those whose kernels are not in the cache add their compilation to `jobs`."""
    return setting(_dry_run, (jobs, set()))


is_dry_run = _dry_run.get


def defer(launch: Any, tensors: Sequence[Tensor | None], scalars: Sequence[object]) -> None:
    """For a launch in a dry run."""
    jobs, seen = _dry_run.get() or ({}, set())
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in tensors)
    if (launch, dtypes) in seen:
        return
    seen.add((launch, dtypes))

    def give_up(key: str) -> None:
        raise _Missing(key)

    build = partial(launch.kernel.warmup, *dtypes, *scalars, grid=launch.grid, **launch.fixed, **launch.options)
    with torch.cuda.device(launch.device if launch.device.type == "cuda" else -1), toolchain.in_use():
        try:
            with kernel_cache.on_miss(give_up):
                build()
        except _Missing as missing:
            jobs[_effort(launch.kernel), missing.args[0]] = partial(_compile, build, _frozen_driver())


@lru_cache
def _effort(kernel: Any) -> Effort:
    """Ranks kernels by their time to compile: whether one multiplies matrices, and the length of all its code."""
    reached = [kernel]
    for function in reached:
        names, scope = function.fn.__code__.co_names, function.fn.__globals__
        scopes = [scope, *(vars(scope[name]) for name in names if isinstance(scope.get(name), ModuleType))]
        for value in (each.get(name) for each in scopes for name in names):
            if isinstance(value, type(kernel)) and not any(value is each for each in reached):
                reached.append(value)
    codes = [function.fn.__code__ for function in reached]
    return any("dot" in code.co_names for code in codes), sum(len(code.co_code) for code in codes)


def most_workers() -> int:
    wanted = os.environ.get(WORKERS_SETTING, "")
    return hasattr(os, "fork") * (int(wanted) if wanted.isdecimal() else min(machine.cores(), MAX_WORKERS))


def compile_all(jobs: Jobs, timeout: float | None) -> None:
    count = min(len(jobs), most_workers())
    if not count or (len(jobs) == 1 and timeout is None):
        return
    # A long job that started last would leave the other workers idle. Under a time limit, the caller's order counts.
    in_order = [jobs[key] for key in (sorted(jobs, reverse=True) if timeout is None else jobs)]
    # Ranks need the same kernels. Each starts at another place, and finds the others' in the cache.
    start = len(jobs) * machine.local_rank() // machine.local_ranks()
    with suppress(OSError), _progress(len(jobs)) as advance:
        kernel_cache.make_room()
        workers.run_all(in_order[start:] + in_order[:start], count, timeout, advance)


def _frozen_driver() -> Any:
    """Answers as Triton's does now, in a forked process, which may not ask the GPU."""
    from triton.runtime import driver

    active = driver.active
    index, target = active.get_current_device(), active.get_current_target()
    return SimpleNamespace(
        get_current_device=lambda: index,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
        launcher_cls=getattr(active, "launcher_cls", lambda *_: None),
    )


def _compile(build: Callable[[], Any], driver: Any) -> None:
    import triton

    triton.runtime.driver.set_active(driver)
    hooks = triton.knobs.runtime  # the program's are called in its own process
    hooks.jit_cache_hook = hooks.jit_post_compile_hook = triton.knobs.compilation.listener = None
    with kernel_cache.checked(), kernel_cache.on_miss(None):
        compiled = with_room(build)
        driver.launcher_cls(compiled.src, compiled.metadata)  # Triton 3.6 builds each with the C compiler


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], object]]:
    """Only where someone is watching."""
    is_watched = getattr(sys.stderr, "isatty", bool)() or type(sys.stderr).__module__.startswith("ipykernel.")
    if machine.local_rank() or not is_watched:
        yield lambda: None
        return
    from tqdm import tqdm

    bar = type("Bar", (tqdm,), {"monitor_interval": 0})  # or it leaves a thread behind
    with bar(total=total, desc="hotops: compiling", unit=" kernels", leave=False, delay=QUIET_SECONDS) as shown:
        yield shown.update
