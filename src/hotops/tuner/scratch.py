"""The tensors that the tuner works on, and the state that it works in. None of it is the user's."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hotops.runtime import blas, machine
from hotops.runtime.layouts import ceil_div
from hotops.runtime.modes import no_saved_tensor_hooks
from hotops.tuner.arguments import Arguments, map_tensors, replace_each, tensors
from hotops.tuner.signature import Signature, TensorSpec

MAX_COPIES = 1024
SLOT_BYTES = 512
"""Copies lie a multiple of this apart, as the allocator's blocks do."""


@contextmanager
def isolated(signature: Signature, device: torch.device) -> Iterator[None]:
    """The call's own grad mode and autocast, out of reach of any checkpoint or inference mode around it."""
    autocast = signature.autocast
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(not signature.no_grad),
        # Its cache would keep every scratch tensor alive until the user's own autocast ends.
        torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False),
        torch.cuda.device(device if device.type == "cuda" else -1),
        no_saved_tensor_hooks(),
        blas.tunableop_paused(device),
    ):
        yield


def made_up(signature: Signature, device: torch.device, filled: bool = True) -> Arguments:
    """Arguments with normally distributed floats and integers of zero, the same ones every time; or left unfilled."""
    if signature.nbytes > machine.memory_bytes(device):
        raise MemoryError(f"its tensors take {signature.nbytes / 2**30:.3g} GiB, more than the device has")
    seeds = itertools.count()

    def make(spec: TensorSpec) -> Tensor:
        where = torch.device("cpu") if spec.cpu else device
        memory = (torch.zeros if filled else torch.empty)(spec.offset + spec.span, dtype=spec.dtype, device=where)
        if filled and (memory.is_floating_point() or memory.is_complex()):
            _fill(memory, next(seeds))
        return memory.as_strided(spec.shape, spec.strides, spec.offset).detach().requires_grad_(spec.grad)

    return replace_each(TensorSpec, make, signature.args)


def gradients_for(outputs: dict[int, Tensor]) -> list[Tensor]:
    """Noise with a mean, that leans the way of the output. On plain noise, whole terms of a backward vanish."""
    grads = []
    for i, output in outputs.items():
        grad = _fill(torch.empty_like(output.detach()), seed=2**20 + i)  # apart from the arguments' seeds
        if grad.is_floating_point() and grad.element_size() > 1:
            grad.add_(output.detach().nan_to_num().clamp_(-2, 2), alpha=0.5).add_(0.5)
        grads.append(grad)
    return grads


def copy(tensor: Tensor) -> Tensor:
    """With the same strides, gaps, overlaps and alignment, which `clone` does not keep."""
    return _Copies(tensor, 1)[0]


def varied(args: Arguments) -> Arguments:
    """Copies, in which constant tensors vary. On a dummy input or a mask of ones, wrong candidates look right."""
    seeds = itertools.count()

    def vary(tensor: Tensor) -> Tensor:
        tensor = copy(tensor)
        if tensor.is_complex() or not tensor.numel() or (tensor.is_floating_point() and tensor.element_size() == 1):
            return tensor
        value, memory = tensor[(0,) * tensor.dim()].item(), _memory(tensor)
        if not (tensor == value).all() or not math.isfinite(value):
            return tensor
        # Values stay between 0 and what they were, or 1: a GPU's assertion about a bad one would end the process.
        share = _fill(torch.empty_like(memory, dtype=torch.float32), next(seeds)).sigmoid_()
        if tensor.is_floating_point():
            memory.copy_(share * (value or 1))
        elif tensor.numel() > 1 and (value == 1 or tensor.dtype is torch.bool):
            memory.copy_(share > 0.5)
        return tensor

    return map_tensors(vary, args)


def spread_channels(pieces: list[Tensor], running_var: Tensor | None) -> None:
    """For a norm's made-up arguments. Unless each channel has its own mean and spread, a no-op would pass."""
    for piece in pieces:
        if 0 not in piece.stride():
            ramp = torch.linspace(2, 0.5, piece.shape[1], device=piece.device).view(-1, *[1] * (piece.dim() - 2))
            piece.detach().mul_(ramp).add_(ramp.flip(0))
    if running_var is not None:
        running_var.abs_().add_(0.5)


class Rotation(Iterator[Arguments]):
    """Copies of `operands` in turn, so many that each has left the cache before it comes round again."""

    def __init__(self, operands: Arguments, cache_bytes: int) -> None:
        self._operands = operands
        size = sum(max(_memory(tensor).nbytes, SLOT_BYTES) for tensor in tensors(operands).values())
        # Operands several times the cache's size evict themselves.
        self._count = 1 if size > 4 * cache_bytes else min(MAX_COPIES, 1 + ceil_div(cache_bytes, max(size, 1)))
        self._turns = itertools.cycle(range(self._count))
        self._copies = [_Copies(tensor.detach(), self._count) for tensor in tensors(operands).values()]
        self._made: dict[int, Arguments] = {}

    def __next__(self) -> Arguments:
        turn = next(self._turns)
        if turn not in self._made:  # a short race needs few of them
            copies = iter(self._copies)
            self._made[turn] = replace_each(
                Tensor, lambda like: next(copies)[turn].requires_grad_(like.requires_grad), self._operands
            )
        return self._made[turn]


class _Copies:
    """Copies of one tensor, allocated and filled at one go."""

    def __init__(self, tensor: Tensor, count: int) -> None:
        self._spec = spec = TensorSpec.of(tensor)
        slot, end = SLOT_BYTES // tensor.element_size(), spec.offset + spec.span
        self._slots = tensor.new_empty(count, ceil_div(end, slot) * slot)
        self._slots[:, spec.offset : end] = _memory(tensor)

    def __getitem__(self, index: int) -> Tensor:
        spec = self._spec
        return self._slots.as_strided(spec.shape, spec.strides, index * self._slots.shape[1] + spec.offset).detach()


def _memory(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((TensorSpec.of(tensor).span,), (1,))


def _fill(tensor: Tensor, seed: int) -> Tensor:
    if tensor.element_size() == 1:  # nothing draws 8-bit floats
        return tensor.copy_(_fill(torch.empty_like(tensor, dtype=torch.float32), seed))
    return tensor.normal_(generator=torch.Generator(tensor.device).manual_seed(seed))
