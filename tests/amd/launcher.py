"""Stands in for the GPU behind `Launch`: compiles as Triton would for it, and runs the assembly on CPU tensors."""

import functools
import struct
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from hotops.runtime import device
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.memory import Buffer
from tests.amd.emulator.assembly import Kernel
from tests.amd.emulator.dispatch import dispatch
from tests.amd.emulator.memory import Allocation
from tests.ops.cross_compile import amd_registers, pretend

PACKING = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
SCRATCH_POINTERS = [bytes(8)] * 2
"""Triton adds two to each kernel's arguments, for memory that none of ours asks for."""

_parsed = functools.lru_cache(64)(Kernel.parse)


def install(target):
    """For the rest of the process, which must not have Triton's interpreter on."""
    pretend(target)
    torch.set_num_threads(1)
    Launch.slots = slots


@contextmanager
def emulating(edit=lambda assembly: assembly):
    """Gives a list that gains each executed kernel's name. `edit` is for planting faults."""
    executed, addressed, earlier = [], [], {}
    data_ptr, allocate = torch.Tensor.data_ptr, Buffer.__call__

    def noted_address(tensor):
        """A launch may reach the tensors whose addresses were taken for it, or travel among its scalars."""
        addressed.append(tensor)
        return data_ptr(tensor)

    def poisoned(buffer):
        return allocate(buffer).fill_(torch.nan if buffer.dtype.is_floating_point else 127)

    def execute(launch, tensors, *scalars):
        compiled = compile_launch(launch, *tensors, *scalars)
        waves, lds_size = compiled.metadata.num_warps, compiled.metadata.shared
        assert lds_size <= device.facts(launch.device).shared
        values = dict(zip(launch.kernel.arg_names, (*tensors, *scalars), strict=False)) | launch.fixed
        packed = [each for name, kind in compiled.src.signature.items() for each in _packed(kind, values.get(name))]
        earlier.update({hidden([data_ptr(each)])[0]: each for each in addressed})
        carried = [earlier[each] for each in tree_leaves(scalars) if each in earlier]
        reachable, addressed[:] = allocations(addressed + carried), []
        kernel = _parsed(edit(compiled.asm["amdgcn"]))
        dispatch(kernel, launch.grid, waves, lds_size, packed + SCRATCH_POINTERS, reachable)
        executed.append(compiled.name)

    with (
        mock.patch.object(torch.Tensor, "data_ptr", noted_address),
        mock.patch.object(Buffer, "__call__", poisoned),
        mock.patch.object(Launch, "__call__", execute),
    ):
        yield executed


def compile_launch(launch, *arguments):
    return launch.kernel.warmup(*arguments, grid=launch.grid, **launch.fixed, **launch.options)


def without_compiling():
    """For a rehearsal. A plan that asks how many programs fit gets a guess."""
    return mock.patch.object(Launch, "slots", lambda launch, *_: 2 * device.facts(launch.device).processors)


def slots(launch, dtypes, *scalars):
    compiled, facts = compile_launch(launch, *dtypes, *scalars), device.facts(launch.device)
    registers = amd_registers(compiled.asm["amdgcn"])["registers"]
    return facts.processors * max(1, facts.resident(compiled.metadata.num_warps, registers, compiled.metadata.shared))


def allocations(tensors):
    """One for each storage, in which only these tensors' own elements may be used."""
    found = {}
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        storage, size = tensor.untyped_storage(), tensor.itemsize
        if (address := storage.data_ptr()) not in found:
            content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            found[address] = Allocation(address, content, np.zeros(len(content), bool))
        owned = found[address].owned[tensor.storage_offset() * size :]
        strides = *(stride * size for stride in tensor.stride()), 1
        np.lib.stride_tricks.as_strided(owned, (*tensor.shape, size), strides)[...] = True
    return list(found.values())


def _packed(kind, value):
    if isinstance(kind, tuple):
        for member in zip(kind, value, strict=True):
            yield from _packed(*member)
    elif kind.startswith("*"):
        yield struct.pack("Q", value.data_ptr())
    elif kind != "constexpr":
        yield struct.pack(PACKING[kind], value)
