"""Quicker ways to the fake tensors that Dynamo would make, for the usual cases. All others are left to it."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic

from hotops.runtime import layouts, modes, switches

_REPEATED = {
    F.conv1d, F.conv2d, F.conv3d, F.linear, F.batch_norm, F.group_norm, F.layer_norm,
    F.relu, F.leaky_relu, F.silu, F.gelu, F.hardtanh, F.hardswish, torch.sigmoid, "sigmoid",
    operator.add, operator.iadd, "add_", operator.mul,
}  # fmt: skip
"""Each gives a new tensor, or writes its first argument and returns that."""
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
    fake: Any = _new(mode, _form(real)).requires_grad_(real.requires_grad)
    if type(real) is nn.Parameter:
        fake._is_param = True
    converter.meta_converter.describer.get_tensor_id(real)
    converter.set_tensor_memo(real, fake)
    return fake


class Results:
    """One trace's. Each takes milliseconds to derive, or tens of them with symbolic sizes, and layers repeat."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Form, bool] | None] = {}
        """With whether it takes a gradient. None for a call that is in place."""

    def of(self, function: Any, args: Any, keywords: Any, derive: Callable[[], Any]) -> Any:
        if function is F.interpolate:
            return _laid_as_in_eager(derive(), *args, **keywords)
        if function not in _REPEATED or not args or type(x := args[0]) is not FakeTensor:
            return derive()
        try:
            settings = x.fake_mode, *switches.positions(), modes.convolution_switches()
            key = function, _described((args, [*keywords.items()])), *settings
        except _Unusual:
            return derive()
        if not _is_fixed(x):
            x.fake_mode.cache_enabled = False  # with symbolic sizes, PyTorch's own costs more than it saves
        if function is F.batch_norm and not keywords and _is_fixed(x) and _is_usual_norm(*args):
            learns = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in args[:5])
            self._known[key] = _form(x), learns
        if key not in self._known:
            return self._learn(key, x, derive)
        if (known := self._known[key]) is None:
            torch.autograd.graph.increment_version(x)
            return x
        form, learns = known
        mode = x.fake_mode
        return _Derived.apply(mode, form, torch.empty(0).requires_grad_()) if learns else _new(mode, form)

    def _learn(self, key: Hashable, x: Tensor, derive: Callable[[], Any]) -> Any:
        before, result = _described(x), derive()
        if result is x:
            if _described(x) == before and not x._is_view():  # autograd forbids writing some views
                self._known[key] = None
        elif type(result) is FakeTensor and not (result._is_view() or _formula(result.storage_offset())):
            self._known[key] = _form(result), result.requires_grad
        return result


def _laid_as_in_eager(
    result: Any, input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **__: Any
) -> Any:
    """With few channels on a GPU, PyTorch's decomposition of resizing drops channels-last. Its kernels do not."""
    runs_a_kernel = mode.startswith("nearest") or (mode.endswith("linear") and not modes.is_deterministic())
    if not (runs_a_kernel and input.is_cuda and type(result) is FakeTensor):
        return result
    layout = suggest_memory_format(input)
    return result if suggest_memory_format(result) == layout else result.clone(memory_format=layout)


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
    return not fake._has_symbolic_sizes_strides


def _formula(size: Any) -> Hashable:
    """Comparing symbolic sizes themselves would make a guard."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _described(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if type(value) is FakeTensor and value.layout is torch.strided and value.constant is None:
        shape, strides, *rest = _form(value)
        if not (value.is_inference() or modes.is_lazy(value)):
            return *map(_formula, shape + strides), *rest, value.requires_grad, value.is_leaf, value._is_view()
    if type(value) in _LITERALS:
        return repr(value)  # which tells 1 from 1.0
    raise _Unusual


def _is_usual_norm(x: Any, *rest: Any) -> bool:
    """Whether the call is valid beyond doubt, and gives a tensor like `x`."""
    if len(rest) != 7 or x.dtype not in _FLOATS or x.dim() not in (4, 5):
        return False
    *vectors, training, momentum, eps = rest
    vector = (x.shape[1],), (1,), torch.float32, x.device
    return (
        min(x.shape[1:]) > 1
        and x.numel() > 0
        and (layouts.is_plainly_contiguous(x) or layouts.is_plainly_channels_last(x))
        and all(type(each) is FakeTensor and _is_fixed(each) and _form(each) == vector for each in vectors)
        and not any(each.requires_grad for each in vectors[:2])
        and (type(training), type(momentum), type(eps)) == (bool, float, float)
        and eps > 0
    )
