"""Memory for graphs that is the program's between their runs.

An arena is one ordinary block of the caching allocator, on a stream that nothing else allocates on. It is *leased*
for a step and freed after it, so it is cached like any other memory, and goes back to the driver when the program
needs room. Until then every lease has the same address, which is all that a graph asks.

To capture, the allocator gets a pool whose segments lie inside the block. The first is one large *heap*, in which
freed tensors merge. Small tensors, and what the heap has no gap for, get segments in the *tail* behind it.
"""

import ctypes
import functools
import gc
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hotops.runtime import driver, graphs, leases, modes, toolchain
from hotops.runtime.leases import Lease

T = TypeVar("T")

PAGE = 2 << 20
"""The size of a segment for small tensors, and what larger ones are a multiple of."""
LEAST_HEAP = 20 << 20
"""The allocator would round a smaller segment up to this."""
WIDENINGS = 3
MAX_TRIALS = 12
MAX_VACATED = 64

NO_GPU = "it does not run on a GPU"
_DIVERTED = "the program is capturing a graph, or filling a memory pool"
_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()
lenders: "weakref.WeakKeyDictionary[torch.UntypedStorage, Arena]" = weakref.WeakKeyDictionary()
"""Of each loan. It keeps the arena alive, as no other may move into a home that is still in use."""


class Busy(Exception):
    """Nothing can be captured just now. The message says why."""


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the device can have no arena, or None."""
    if device.type != "cuda":
        return NO_GPU
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        return f"PyTorch's allocator is {allocator}, which cannot lend memory to a graph"
    try:
        _source()
    except Exception as error:
        return f"its memory pool cannot be built ({error})"
    return None


class Claim:
    """While it lives, its thread may run a backward on a capture stream, so no other records. Needs `graphs.lock`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        _claims.add(self)


class _Demand(NamedTuple):
    """What one capture asked for, in bytes."""

    live: int
    """The most that its large tensors were seen to hold at once."""
    small: int
    large: int
    """Segments besides the heap."""
    fits: bool


@dataclass(eq=False)
class _Trial:
    """A capture's pool. Its segments must stay valid for as long as it has a tensor."""

    pool: Any
    device: torch.device
    lease: Lease | None
    spills: list[int] = field(default_factory=list)

    @property
    def has_tensors(self) -> bool:
        return not torch._C._cuda_checkPoolLiveAllocations(self.device.index, self.pool.id, set())


_trials: list[_Trial] = []


class _Homes:
    """A device's streams for arenas. One is used again only once the allocator has nothing cached for it."""

    def __init__(self, device: torch.device) -> None:
        self.vacated: list[torch.cuda.Stream] = []
        self._device, self._empty, self._growth = device, list[torch.cuda.Stream](), 0

    def take(self) -> torch.cuda.Stream:
        return self._empty.pop() if self._empty else driver.new_stream(self._device)

    def make_room(self, nbytes: int) -> None:
        """Emptying the cache costs the program a step's allocations, and other arenas their addresses."""
        self._growth += nbytes
        is_much = self._growth > Pressure.on(self._device).reserved / 8 or room(self._device) < 2 * nbytes
        if is_much or len(self.vacated) > MAX_VACATED:
            count = len(self.vacated)
            torch.cuda.empty_cache()
            self._empty += self.vacated[:count]
            self._growth, self.vacated[:count] = 0, []


_homes = functools.cache(_Homes)


class Arena:
    """For graphs that are replayed on one stream, one after the other."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.nbytes = device, 0
        self.generation = 0
        """It changes with the address and the layout. Graphs of another generation must never run."""
        self._homes = _homes(device)
        self._move_out: Callable[[], object] = lambda: None
        self._move_in()
        self._stream = graphs.capture_stream(device, graphs.current_stream(device))
        self._address = self._heap = self._tail = self._live = self._baseline = self._widenings = 0
        self._has_heap, self._is_expandable = True, False
        self._lease: Callable[[], Lease | None] = lambda: None
        self._loans: list[weakref.ref[torch.UntypedStorage]] = []

    @property
    def is_free(self) -> bool:
        return self._lease() is None and not self.is_pinned

    @property
    def is_pinned(self) -> bool:
        """Whether a loan has outlived its lease."""
        return bool(self._loans) and self._lease() is None and any(each() is not None for each in self._loans)

    def lease(self) -> Lease:
        """Look at `generation` afterwards."""
        lease = Lease(self._home, self.nbytes)
        if lease.address != self._address:
            self._address, self.generation = lease.address, self.generation + 1
        self._lease = weakref.ref(lease)
        return lease

    def lendable(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those of its dense tensors that `lend` can take, in the order that it needs."""
        if self._is_expandable or _limits_splitting(self.device):
            return []
        return leases.separable(range(self._address, self._address + self.nbytes), tensors)

    def lend(self, places: Sequence[Tensor]) -> tuple[Lease, list[Tensor]]:
        """A lease, and a *loan* for each place: an ordinary tensor that lies there. Look at `generation` afterwards."""
        generation, lease = self.generation, self.lease()
        if not places or self.generation != generation:
            return lease, []
        del lease
        divided = leases.divide(self._home, range(self._address, self._address + self.nbytes), places)
        if divided is None:
            self.generation += 1
            return self.lease(), []
        storages = [each.untyped_storage() for each in divided[1]]
        self._lease, self._loans = weakref.ref(divided[0]), list(map(weakref.ref, storages))
        lenders.update(dict.fromkeys(storages, self))
        return divided

    def release(self) -> None:
        """Gives a large block back to the driver. In the cache, it would count as memory that the program needs."""
        if not modes.capturing():
            self._homes.make_room(self.nbytes)

    def run(self, steps: list[graphs.Step]) -> None:
        for step in steps:
            step()

    def note_use(self) -> None:
        """After work on the current stream that reads or writes it."""
        if self._is_expandable:  # such a segment is unmapped as soon as its own stream is idle
            self._home.wait_stream(torch.cuda.current_stream(self.device))

    def record(self, work: Callable[[graphs.Capture], T], estimate: int) -> T:
        """Captures `work`, as often as it takes to learn how much memory that needs. It must leave no tensor alive.

        Nothing runs on the device, so the arena's contents do not matter. `estimate` is in bytes, and may be high.
        """
        with graphs.lock, torch.cuda.device(self.device), driver.beside_any_capture(), graphs.device_to_ourselves():
            if any(each.thread != threading.get_ident() for each in list(_claims)):
                raise Busy("another thread is between a forward and its backward")
            if _anyone_diverts(self.device) or _is_in_a_pool(self.device):
                raise Busy(_DIVERTED)
            _make_blas_workspaces(self._stream)
            if not self.nbytes:
                self._homes.make_room(estimate)  # the cache has the plain steps' activations, which this replaces
            for _ in range(MAX_TRIALS):
                capture, result, demand = self._try(work)
                if demand.fits and self.nbytes:
                    capture.instantiate()
                    return result
                del capture, result
                self._grow(demand)
        raise RuntimeError("each capture asks for more memory than the last")

    def note_memory(self) -> None:
        """For `work` to call where it may hold the most."""
        self._live = max(self._live, _large_tensors(self.device) - self._baseline)

    def _try(self, work: Callable[[graphs.Capture], T]) -> tuple[graphs.Capture, T, _Demand]:
        source = _source()
        source.begin(PAGE + (self.lease().address if self.nbytes else 0), self._heap + self._tail)
        # The allocator would count a whole lease and the pool's tensors. One page is enough to keep the segment, and
        # the pool starts behind it, as no two blocks may have one address.
        trial = _Trial(torch.cuda.MemPool(source.allocator), self.device, Lease(self._home, PAGE * bool(self.nbytes)))
        _trials.append(trial)
        try:
            with graphs.allocating_from(trial.pool.id, self._stream), graphs.capturing_on(self._stream) as capture:
                if self._heap:
                    Lease(self._stream, self._heap)
                self._live, self._baseline = 0, _large_tensors(self.device)
                result = work(capture)
        finally:
            graphs.release(trial.pool.id, self.device)
            sizes, trial.spills = source.end()
            if trial.has_tensors:
                modes.wait_for_autograd(self.device)  # after an error in backward, it holds the traceback
                gc.collect()
            is_kept, trial.lease = trial.has_tensors, None
            end_trials()
            if trial in _trials and self.nbytes:
                trial.lease = self.lease()
        if trial in _trials:
            raise RuntimeError("an operator keeps a tensor for itself") if is_kept else Busy(_DIVERTED)
        sizes = sizes[bool(self._heap) :]
        small = PAGE * sizes.count(PAGE)
        live = min(self._live, self._heap + sum(sizes))  # other threads' tensors were counted too
        return capture, result, _Demand(live, small, sum(sizes) - small, fits=not trial.spills)

    def _move_in(self) -> None:
        self._home = self._homes.take()
        self._move_out = finalizer = weakref.finalize(self, self._homes.vacated.append, self._home)
        finalizer.atexit = False

    def _grow(self, demand: _Demand) -> None:
        if self._has_heap and demand.live > self._heap:
            self._heap, self._widenings = max(LEAST_HEAP, _in_pages(demand.live * 1.02)), WIDENINGS
            self._tail = max(self._tail, demand.small)
        elif self._widenings and demand.large > self._heap / 8 > 0 and not _limits_splitting(self.device):
            # A little more may open a gap for what had none, where the tail would have to hold all of that.
            self._heap, self._widenings = _in_pages(self._heap + demand.large / WIDENINGS), self._widenings - 1
        elif self._heap and demand.large > self._heap:  # `max_split_size_mb` keeps the allocator from dividing it
            self._has_heap, self._heap = False, 0
        else:
            self._tail = max(self._tail, demand.small + demand.large)
        self.nbytes, self.generation = PAGE + self._heap + self._tail, self.generation + 1
        self._move_out()
        self._homes.make_room(self.nbytes)
        self._move_in()
        lease = self.lease()
        self._is_expandable = _segment_at(lease.address).get("is_expandable", False)


def _in_pages(nbytes: float) -> int:
    return -int(-nbytes // PAGE) * PAGE


def _large_tensors(device: torch.device) -> int:
    return int(torch._C._cuda_memoryStats(device.index)["allocated_bytes"]["large_pool"]["current"])


def _limits_splitting(device: torch.device) -> bool:
    return 0 <= torch._C._cuda_memoryStats(device.index)["max_split_size"] < 2**62


def end_trials() -> None:
    """Frees the pools of captures whose last tensor has died."""
    if not _trials:
        return
    with graphs.lock, driver.beside_any_capture():
        for trial in list(_trials):
            if not (trial.has_tensors or _anyone_diverts(trial.device)):
                _trials.remove(trial)
                trial.pool = trial.lease = None
                for address in trial.spills:
                    driver.call("Free", ctypes.c_void_p(address))


def _anyone_diverts(device: torch.device) -> bool:
    """Whether any thread is capturing or, in torch 2.11, filling a pool. Destroying a pool then aborts the process.

    The allocator shows that by reusing no block that a second stream has seen.
    """
    if graphs.is_program_capturing(device):
        return True
    own, second = graphs.capture_stream(device, "probe"), graphs.capture_stream(device, "probe's second")
    with torch.cuda.stream(own):
        probe = torch.empty(1, device=device)
        address = probe.data_ptr()
        probe.record_stream(second)
        del probe
        own.synchronize()
        later = second.record_event()
        while not later.query():  # as the allocator will ask of its own event
            later.synchronize()
        return torch.empty(1, device=device).data_ptr() > address


def _is_in_a_pool(device: torch.device) -> bool:
    probe = Lease(graphs.capture_stream(device, "probe"), 1)
    return tuple(_segment_at(probe.address).get("segment_pool_id", (0, 0))) != (0, 0)


def _segment_at(address: int) -> dict[str, Any]:
    """Not by `torch.cuda.memory_snapshot`, which in torch 2.11 frees its own arguments."""
    segments = torch.cuda.memory._snapshot()["segments"]
    return next((each for each in segments if 0 <= address - each["address"] < each["total_size"]), {})


@functools.cache
def _lasting_pool(stream: torch.cuda.Stream) -> tuple[int, int]:
    return torch.cuda.graph_pool_handle()


def _make_blas_workspaces(stream: torch.cuda.Stream) -> None:
    """For this thread and autograd's. In a pool that lasts, they stay valid for graphs even if PyTorch frees them.

    On ROCm, making hipBLASLt's handle inside a capture would end the process.
    """
    with (
        graphs.allocating_from(_lasting_pool(stream), stream),
        torch.cuda.stream(stream),
        torch.autocast("cuda", enabled=False),
    ):

        def multiply(*_: object) -> None:
            square = torch.zeros(16, 16, dtype=torch.float16, device=stream.device)
            torch.addmm(square[0], square @ square, square)  # one for each library

        multiply()
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device=stream.device, requires_grad=True)
            leaf.register_hook(multiply)
            leaf.view(()).backward()
    stream.synchronize()


class _Source:
    """Python's side of arena_pool.c."""

    def __init__(self) -> None:
        path = toolchain.build_module(Path(__file__).with_name("arena_pool.c")).__file__
        self.allocator = torch.cuda.CUDAPluggableAllocator(path, "take", "give_back").allocator()
        self._library = ctypes.CDLL(path)
        self._word("device_malloc").value = ctypes.cast(driver.function("Malloc"), ctypes.c_void_p).value

    def _word(self, name: str) -> Any:
        return ctypes.c_size_t.in_dll(self._library, name)

    def begin(self, start: int, nbytes: int) -> None:
        for name, value in (("next_free", start), ("range_end", start + nbytes), ("segments", 0)):
            self._word(name).value = value

    def end(self) -> tuple[list[int], list[int]]:
        """The segments' sizes, and the addresses of those outside the range."""
        array: Any = ctypes.c_size_t * self._word("segments").value
        return list(array.in_dll(self._library, "sizes")), list(filter(None, array.in_dll(self._library, "spills")))


_source = functools.cache(_Source)


class Pressure(NamedTuple):
    reserved: int
    share: float
    """Of the device's memory, that the program allows itself."""

    @classmethod
    def on(cls, device: torch.device) -> "Pressure":
        reserved = torch._C._cuda_memoryStats(device.index)["reserved_bytes"]["all"]["current"]
        return cls(reserved, torch.cuda.get_per_process_memory_fraction(device))


def room(device: torch.device) -> int:
    """Bytes that PyTorch could still reserve."""
    (free, total), (reserved, share) = torch.cuda.mem_get_info(device), Pressure.on(device)
    if torch.cuda.get_device_properties(device).is_integrated:  # its driver counts the page cache as taken
        available = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        free = int(available[1]) << 10 if available else free
    return min(free, int(total * share) - reserved)
