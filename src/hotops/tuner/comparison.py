"""How far one result is from another, in form and in value."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotops.tuner.arguments import flatten, tensors

Errors = dict[str, list[float]]
"""For each result, the relative error in the 2-norm and in the largest element."""


def widened(tensor: Tensor) -> Tensor:
    """A contiguous copy, in float64 if it holds floats. PyTorch's channels-last GPU kernels have bugs."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def difference_in_form(ours: Any, theirs: Any) -> str | None:
    """What a caller would notice before looking at a tensor's values."""

    def form(value: Any) -> dict[str, Any]:
        if not isinstance(value, Tensor):
            return {"value": value}
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(value.shape, value.stride(), strict=True))
        found = {"shape": tuple(value.shape), "dtype": value.dtype, "device": value.device}
        return found | {"strides": strides if value.numel() else (), "requires_grad": value.requires_grad}

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            return [(name, outline(item)) for name, item in value.items()]
        return list(map(outline, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)

    if outline(ours) != outline(theirs):
        return "is wrong: its outputs differ in number or kind from the reference's"
    for i, (our_form, their_form) in enumerate(
        zip(*(map(form, flatten(each)) for each in (ours, theirs)), strict=True)
    ):
        for aspect, expected in their_form.items():
            if not _is_same(our_form[aspect], expected):
                return f"is wrong: output {i} has {aspect} {our_form[aspect]}, not {expected}"[:200]
    return None


def sharing(*values: Any) -> list[int]:
    """For each tensor, the position of the first that it shares memory with."""
    found = [tensor.untyped_storage().data_ptr() if tensor.numel() else None for tensor in tensors(values).values()]
    return list(map(found.index, found))


def typical_error(found: Tensor, truth: Tensor) -> float:
    """The mean of the elements' own relative errors, each at most 1. In a norm, huge elements hide the rest."""
    truth = widened(truth.detach())
    return float((_gap(found.detach(), truth) / truth.abs().nan_to_num(1, 1)).nan_to_num_(0).clamp_(max=1).mean())


def _is_same(found: Any, expected: Any) -> bool:
    if type(found) is type(expected) is float:  # most likely a float32 tensor's item
        return math.isclose(found, expected, rel_tol=1e-5) or (math.isnan(found) and math.isnan(expected))
    return bool(found == expected)


class Gaps:
    """The distances of several contenders from the truth, gathered part by part."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._norms: dict[str, list[Tensor]] = {}

    def add(self, name: str, truth: Tensor, contenders: Sequence[Tensor]) -> None:
        truth = widened(truth.detach())
        rows = [
            (truth if is_inexact(truth.dtype) else truth.double()).abs().nan_to_num_(0, 0),
            *(_gap(each.detach(), truth) for each in contenders),
        ]
        norms = [torch.stack([row.norm(), row.max() if row.numel() else row.norm()]) for row in rows]
        self._norms.setdefault(name, []).append(torch.stack(norms))

    def relative(self) -> list[Errors]:
        found: list[Errors] = [{} for _ in range(self._count)]
        for name, parts in self._norms.items():
            squares, largest = torch.stack(parts).unbind(-1)
            size, *gaps = torch.stack([squares.norm(dim=0), largest.amax(0)], dim=1)
            for errors, gap in zip(found, gaps, strict=True):
                errors[name] = (gap / size.clamp_min(1e-300)).tolist()
        return found


def _gap(found: Tensor, truth: Tensor) -> Tensor:
    """NaN and infinity are right where the truth has them or overflows to them, and infinitely wrong elsewhere."""
    if not is_inexact(truth.dtype):
        return (found != truth).double()
    overflowed = truth.to(found.dtype) if found.dtype is torch.float16 else truth
    found = widened(found)
    agree = (found.isinf() & (found == overflowed)) | (found == truth) | (found.isnan() & truth.isnan())
    return (found - truth).abs().masked_fill_(agree, 0).nan_to_num_(torch.inf, torch.inf)
