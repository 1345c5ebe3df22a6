"""Hollow tensors: ordinary ones, on their device, with no memory behind them.

Code that refuses a fake tensor takes these, and autograd differentiates them. They must never meet a kernel, so they
live only inside `rehearsal`, where PyTorch's operators work out the forms of their results and compute nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.node import map_aggregate

from hotops.runtime import quiet
from hotops.runtime.modes import Interceptor
from hotops.runtime.scopes import setting

_META = torch.device("meta")
_RESIZES = "upsample_", "_upsample_"
"""With few channels, a fake on the GPU would lose the layout, which the real kernels keep."""

_rehearsing = ContextVar("hotops.rehearsing", default=False)
is_rehearsing = _rehearsing.get
for_real = torch._C._DisableTorchDispatch
"""Inside it, a rehearsal computes. New tensors get memory, and no hollow one may be read."""


@contextmanager
def rehearsal() -> Iterator[None]:
    with (
        setting(_rehearsing, True),
        quiet.about_fakes(is_rehearsing),
        torch.autograd.set_multithreading_enabled(False),
        Interceptor(partial(_predict, FakeTensorMode(allow_fallback_kernels=False))),
    ):
        yield


def like(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """With its sizes, strides and alignment. It takes no gradient."""
    with torch._C._DisableTorchDispatch():
        device, size = device or tensor.device, tensor.untyped_storage().nbytes()
        if device == _META:
            storage: Any = torch.UntypedStorage(size, device=device)
        else:
            storage = torch._C._construct_storage_from_data_pointer(0, device, size)
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _predict(mode: FakeTensorMode, operator: Any, args: Any, keywords: Any) -> Any:
    if operator is torch.ops.aten.detach.default:
        return like(args[0])
    if operator is torch.ops.aten.empty_strided.default:
        device = torch.empty(0, device=keywords.get("device")).device  # with its index
        return like(operator(*args, **keywords | {"device": _META}), device)
    if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_cpu and _is_solid(args[0]):
        return operator(*args)  # a number that Dynamo passes as a tensor
    if operator.__name__.startswith(_RESIZES):
        return like(operator(like(args[0], _META), *args[1:], **keywords), args[0].device)
    given: dict[int, Any] = {}

    def faked(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        fake = FakeTensor(mode, like(value, _META), value.device)
        given[id(fake)] = value
        return fake

    def hollowed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in given:
            return like(value)
        return given[id(value)].set_(like(value)) if torch.Tag.inplace_view in operator.tags else given[id(value)]

    args, keywords = map_aggregate((args, keywords), faked)
    with mode:
        results = operator(*args, **keywords)
    return type(results)(map(hollowed, results)) if isinstance(results, tuple | list) else hollowed(results)


def _is_solid(tensor: Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() != 0
