"""Graph capture for the CPU. As on a GPU, capturing computes nothing, and a replay runs no Python of the model's."""

import weakref
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from hotops.runtime import arenas
from hotops.runtime.memory import borrowed


class Capture(TorchDispatchMode):
    outside = staticmethod(_disable_current_modes)

    def __init__(self):
        super().__init__()
        self.steps, self.before, self.made, self.tensors = [], {}, {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs or {}))
        given = {each.untyped_storage() for each in tree_leaves(call) if isinstance(each, torch.Tensor)}
        given = {each.data_ptr(): each for each in given if each.device.type == "cpu" and each.nbytes()}
        self.before |= {
            at: (given[at], given[at].clone()) for at in given.keys() - self.before.keys() - self.made.keys()
        }
        result = func(*args, **(kwargs or {}))
        fresh = {
            i: each.data
            for i, each in enumerate(tree_leaves(result))
            if isinstance(each, torch.Tensor) and each.is_cpu and each.untyped_storage().data_ptr() not in given
        }
        draws = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func)
        assert not draws or tree_leaves(result)[0].is_meta, "a graph cannot draw"
        self.made |= {each.untyped_storage().data_ptr(): each.untyped_storage() for each in fresh.values()}
        for each in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.numel()):
            if self.made.get(each.untyped_storage().data_ptr()) is each.untyped_storage():
                self.tensors.append(weakref.ref(each))
        if not draws and "empty" not in str(func):
            self.steps.append(partial(rerun, func, *call, fresh))
        return result

    def interpose(self, step):
        self.steps.append(step)

    def take(self):
        steps, self.steps = self.steps, []
        return steps


def rerun(func, args, kwargs, fresh):
    with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
        results = tree_leaves(func(*args, **kwargs))
        for i, memory in fresh.items():
            memory.untyped_storage().copy_(results[i].untyped_storage())


def spoil(storages):
    with _disable_current_modes():
        for each in storages:
            each.fill_(255)


class Lease:
    pass


class Arena:
    """Its memory is spoilt whenever nobody has a lease."""

    def __init__(self, device):
        self.device, self.nbytes, self.generation = device, 0, 0
        self._storages, self._lease = [], lambda: None
        self._loans = weakref.WeakSet()

    @property
    def is_free(self):
        return self._lease() is None and not self._loans

    @property
    def is_pinned(self):
        return self._lease() is None and bool(self._loans)

    def lendable(self, tensors):
        return list({each.data_ptr(): each for each in tensors}.values())

    def lend(self, places):
        loans, at = list(map(borrowed, places)), {each.data_ptr() for each in places}
        self._lease = weakref.ref(lease := Lease())
        weakref.finalize(lease, spoil, [each for each in self._storages if each.data_ptr() not in at]).atexit = False
        for storage in (each.untyped_storage() for each in loans):
            self._loans.add(storage)
            arenas.lenders[storage] = self
        return lease, loans

    def record(self, work, estimate):
        try:
            with Capture() as capture:
                result = work(capture)
            assert not [each() for each in capture.tensors if each() is not None], "tensors outlive the capture"
            return result
        finally:
            for memory, contents in capture.before.values():
                memory.copy_(contents)
            self._storages += capture.made.values()
            self.nbytes = sum(each.nbytes() for each in self._storages)
            spoil(self._storages)

    def run(self, steps):
        for step in steps:
            step()

    def note_memory(self):
        pass

    release = note_use = note_memory


def install(monkeypatch):
    monkeypatch.setattr(arenas, "Arena", Arena)
    monkeypatch.setattr(arenas, "obstacle", lambda device: None)
    monkeypatch.setattr(arenas, "room", lambda device: 1 << 40)
    monkeypatch.setattr(arenas.Pressure, "on", lambda device: None)
