"""Quicker ways to the fake tensors that Dynamo would make, for the usual cases. All others are left to it."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic

from hotops.runtime import layouts, modes, switches

_MAKE_NEW_TENSORS = {F.conv1d, F.conv2d, F.conv3d, F.linear}
_LITERALS = bool, int, float, str, type(None)
_FLOATS = torch.float32, torch.float16, torch.bfloat16

Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]


class _Unusual(Exception):
    pass


def of_state(convert: Callable[..., Any], mode: FakeTensorMode, real: Any, **options: Any) -> Any:
    """In place of `from_tensor`, for a tensor of fixed sizes that has its memory to itself, as a layer's do."""
    sizes = getattr(options.get("symbolic_context"), "dynamic_sizes", [None])
    is_usual = (
        all(size is DimDynamic.STATIC for size in sizes)
        and modes.is_plain(real)
        and real.is_leaf
        and not (real.storage_offset() or real.is_inference() or real.is_meta)
        and (real.dim() or not real.is_cpu)  # it may stand for a number
        and layouts.is_dense(real)
        and real.untyped_storage().nbytes() == real.nbytes
        and torch._C._storage_Use_Count(real.untyped_storage()._cdata) == 2  # the tensor's, and Python's object
        and not torch.is_inference_mode_enabled()
    )
    converter = mode.fake_tensor_converter
    if not is_usual or converter._get_memo(real) is not None:
        return convert(mode, real, **options)
    fake = _new(mode, _form(real)).requires_grad_(real.requires_grad)
    if type(real) is nn.Parameter:
        fake._is_param = True  # type: ignore[attr-defined]
    converter.meta_converter.describer.get_tensor_id(real)
    converter.set_tensor_memo(real, fake)
    return fake


class Results:
    """One trace's. A batch norm's takes milliseconds to derive, and layers repeat."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Form, bool]] = {}

    def of(self, function: Any, args: Any, keywords: Any, derive: Callable[[], Any]) -> Any:
        if not (function is F.batch_norm or function in _MAKE_NEW_TENSORS) or keywords or not args:
            return derive()
        try:
            key = function, _described(args), *switches.positions(), modes.convolution_switches()
        except _Unusual:
            return derive()
        if function is F.batch_norm and _is_usual_norm(*args):
            learns = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in args[:5])
            self._known[key] = _form(args[0]), learns
        if key not in self._known:
            result = derive()
            if type(result) is FakeTensor and _is_fixed(result) and not (result._is_view() or result.storage_offset()):
                self._known[key] = _form(result), result.requires_grad
            return result
        form, learns = self._known[key]
        mode = args[0].fake_mode
        return _Derived.apply(mode, form, torch.empty(0).requires_grad_()) if learns else _new(mode, form)


class _Derived(torch.autograd.Function):
    """Gives a tensor that is no leaf, and so may be written."""

    @staticmethod
    def forward(ctx: Any, mode: FakeTensorMode, form: Form, _: Tensor) -> Tensor:
        return _new(mode, form)


def _new(mode: FakeTensorMode, form: Form) -> Tensor:
    shape, strides, dtype, device = form
    with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
        return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)


def _form(tensor: Tensor) -> Form:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _is_fixed(fake: Tensor) -> bool:
    return fake.layout is torch.strided and not fake._has_symbolic_sizes_strides


def _described(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if type(value) is FakeTensor and _is_fixed(value) and not value.is_inference():
        return _form(value), value.requires_grad
    if type(value) in _LITERALS:
        return type(value), value
    raise _Unusual


def _is_usual_norm(x: Any, *rest: Any) -> bool:
    """Whether the call is valid beyond doubt, and gives a tensor like `x`."""
    if len(rest) != 7 or type(x) is not FakeTensor or x.dtype not in _FLOATS or x.dim() not in (4, 5):
        return False
    *vectors, training, momentum, eps = rest
    vector = (x.shape[1],), (1,), torch.float32, x.device
    return (
        min(x.shape[1:]) > 1
        and x.numel() > 0
        and (layouts.is_plainly_contiguous(x) or layouts.is_plainly_channels_last(x))
        and all(type(each) is FakeTensor and _form(each) == vector for each in vectors)
        and not any(each.requires_grad for each in vectors[:2])
        and (type(training), type(momentum), type(eps)) == (bool, float, float)
        and eps > 0
    )
