"""Kernel launches at half the host cost of `kernel[grid](...)`.

The short cut calls the launcher's C function with raw pointers. That is private to Triton, so
it is tried once on a tiny kernel, and every launch takes the ordinary route if it fails there.
"""

import copy
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from hotops.runtime import compiling, memory, signals, toolchain
from hotops.runtime import device as devices
from hotops.runtime.compiling import is_dry_run
from hotops.runtime.modes import capturing

log = logging.getLogger("hotops")

_direct_verdict: bool | None = None

_WORK_PER_LAUNCH = "global_scratch_size", "profile_scratch_size", "gsan_enabled"
"""With any of these set, Triton's launcher makes new arguments for each launch."""


def hidden(values: Iterable[int]) -> tuple[int, ...]:
    """A tuple argument whose values never cause a compilation. The kernel reads each through `jit.revealed`.

    Triton specialises on a tuple's members whatever it is told, so they travel as odd 64-bit numbers.
    """
    return tuple([2 * value + (2**62 + 1) for value in values])


class Launch:
    """A kernel bound to a device, a grid and its fixed arguments.

    The kernel's parameters are its pointers, then the scalars that each call passes, then `fixed`.
    Every call must pass the same dtypes, and `None` in the same places. With `overlap`, the kernel may
    start before the previous one ends, and must call `await_previous_kernel`. `registers` limits a thread's on NVIDIA.
    `stages` is the depth to which the loads that feed a product are pipelined. A dataclass in `fixed` is compiled in.
    """

    __slots__ = ("_direct", "_tail", "device", "fixed", "grid", "kernel", "options")

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        grid: tuple[int, ...],
        *,
        warps: int,
        overlap: bool = False,
        registers: int = 0,
        stages: int = 0,
        **fixed: object,
    ) -> None:
        from hotops.runtime.jit import constants

        self.kernel = kernel
        self.device = device
        self.grid = (*grid, 1, 1)[:3]
        self.fixed = {name: constants(value) if is_dataclass(value) else value for name, value in fixed.items()}
        # Triton 3.9 warns unless told to fuse multiplies with adds, and announces that 3.10 will not fuse them.
        self.options = {"num_warps": warps, "enable_fp_fusion": True} | ({"launch_pdl": True} if overlap else {})
        if stages:
            self.options["num_stages"] = stages
        facts = devices.facts(device)
        if registers and facts.nvidia:
            self.options["maxnreg"] = registers
        if facts.lanes == 64:
            # Tiles give each warp a multiple of 16 x 16. Left to choose 32 x 32, several would hold the same sums.
            self.options["matrix_instr_nonkdim"] = 16
        self._tail = tuple(self.fixed[name] for name in kernel.arg_names if name in fixed)
        self._direct: tuple[Any, ...] | None = None

    def __call__(self, tensors: Sequence[Tensor | None], *scalars: object) -> None:
        if is_dry_run():
            return compiling.defer(self, tensors, scalars)
        pointers, bits = [], 0
        for tensor in tensors:
            pointers.append(pointer := 0 if tensor is None else tensor.data_ptr())
            bits |= pointer
        # Triton compiles for each pointer's alignment; the short cut keeps the all-aligned kernel.
        is_usual = not bits & 15
        if scalars and torch.version.hip and not _are_within_reach(tensors):
            is_usual = False

        if is_usual and self._direct:
            run, before, after, takes_tuple, index, knobs, _ = self._direct
            if index == torch._C._cuda_getDevice() and not _has_launch_hooks(knobs):
                stream = torch._C._cuda_getCurrentRawStream(index)
                if takes_tuple:
                    run(*before, stream, *after, (*pointers, *scalars, *self._tail))
                else:
                    run(*before, stream, *after, *pointers, *scalars, *self._tail)
                return

        compiled = self._ordinary(tensors, scalars)
        if is_usual and compiled is not None and direct_launch_works(self.device):
            self._adopt(compiled)

    def slots(self, dtypes: Sequence[torch.dtype | None], *scalars: object) -> int:
        """How many programs the device runs at once, given the pointers' dtypes. It compiles the kernel to see."""
        facts, warps = devices.facts(self.device), self.options["num_warps"]
        if self.device.type != "cuda" or devices.interpreting() or is_dry_run():
            return 2 * facts.processors
        with torch.cuda.device(self.device), toolchain.in_use():
            compiled = self.kernel.warmup(*dtypes, *scalars, grid=self.grid, **self.fixed, **self.options)
            compiled._init_handles()
        return facts.processors * max(1, facts.resident(warps, compiled.n_regs, compiled.metadata.shared))

    def _ordinary(self, tensors: Sequence[Tensor | None], scalars: Sequence[object]) -> Any:
        """Returns the compiled kernel, or None under the interpreter."""
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1), toolchain.in_use():
            return self.kernel[self.grid](*tensors, *scalars, **self.fixed, **self.options)

    def _adopt(self, compiled: Any) -> None:
        """The kernel itself is kept too: Triton unloads one that is collected, and its handle dies."""
        self._direct = *_entry_point(compiled, self.grid), self.device.index, _knobs(), compiled


def _entry_point(compiled: Any, grid: Sequence[int]) -> tuple[Any, Sequence[Any], Sequence[Any], bool]:
    """What to call, its arguments before the stream and after it, and whether the kernel's follow as one tuple.

    Triton's launcher is Python around a C function, whose arguments vary by release and vendor. One call to a copy
    shows what they are. Where it does not, the launcher itself is called.
    """
    launcher, head = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    if hasattr(launcher, "launch") and not any(getattr(launcher, name, None) for name in _WORK_PER_LAUNCH):
        stream, argument, spy = object(), object(), copy.copy(launcher)
        calls: list[tuple[Any, ...]] = []
        with suppress(AttributeError, TypeError, ValueError):
            spy.launch = lambda *args: calls.append(args)
            spy(*grid, stream, *head, argument)
            ((*passed, last),) = calls
            if last in (argument, (argument,)):
                at = passed.index(stream)
                return launcher.launch, passed[:at], passed[at + 1 :], last is not argument
    return launcher, grid, head, False


def _knobs() -> Any:
    from triton import knobs

    return knobs.runtime


def _has_launch_hooks(knobs: Any) -> bool:
    """Profilers set them, and only the ordinary route calls them. Each is a chain, a function or None."""
    enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _are_within_reach(tensors: Sequence[Tensor | None]) -> bool:
    """On AMD, Triton compiles 32-bit offsets for a tensor whose storage is under 2 GiB.

    A launch that takes scalars, such as a pitch, may reach further in one call than in the one that it was built for.
    """
    return all(tensor is None or tensor.untyped_storage().nbytes() < 2**31 for tensor in tensors)


def direct_launch_works(device: torch.device) -> bool:
    """Runs the self-check once. It reads a result back, so it waits out any graph capture, as well as any hooks."""
    global _direct_verdict
    if _direct_verdict is None:
        if capturing() or _has_launch_hooks(_knobs()):
            return False
        _direct_verdict = False  # the check's own launches must not start another
        with signals.deferred():
            try:
                _check_direct_launch(device)
            except Exception as error:
                if memory.ran_out(error):  # the next launch tries again
                    _direct_verdict = None
                    return False
                log.warning("hotops: using Triton's slower ordinary launch, as the direct one failed: %r", error)
            else:
                _direct_verdict = True
    return _direct_verdict


def rehearse_self_check(device: torch.device) -> None:
    """In a dry run, so that its kernel compiles beside the others."""
    source = torch.empty(0, dtype=torch.float32, device=device)
    _probe(device)((source, None, source), 2.0, hidden((0, 1)))


def _probe(device: torch.device) -> Launch:
    from hotops.runtime.jit import probe

    return Launch(probe, device, (2,), warps=1, size=7, BLOCK=64)


def _check_direct_launch(device: torch.device) -> None:
    launch = _probe(device)
    source = torch.tensor(range(128), dtype=torch.float32, device=device)
    out = torch.empty_like(source)
    launch._adopt(launch._ordinary((source, None, out), (2.0, hidden((0, 1)))))
    launch((source, None, out), 3.0, hidden((0, 16)))
    if out.tolist() != [3.0 * i + 7 + 16 for i in range(128)]:
        raise RuntimeError("the test kernel gave wrong values")
