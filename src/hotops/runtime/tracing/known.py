"""The values and calls that a trace reproduces exactly. Whatever is not named here runs as the Python it is."""

import abc
import argparse
import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import sys
import types
import typing
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._device import DeviceContext

from hotops.runtime import patches
from hotops.runtime.dynamo import ANNOUNCEMENTS


def _named(library: object, names: str) -> set[Any]:
    return {getattr(library, name) for name in names.split()}


def _all_of(*libraries: object) -> set[Any]:
    members = (getattr(library, name) for library in libraries for name in dir(library) if not name.startswith("__"))
    return {each for each in members if isinstance(each, types.BuiltinFunctionType)}


ON_NUMBERS = _named(builtins, "bool divmod float int max min round str") | _all_of(math)
"""Known unless they are given a tensor: Dynamo makes `max` an elementwise operator, for example."""

COMPILER_QUERIES = {
    *_named(torch.compiler, "is_compiling is_dynamo_compiling is_exporting"),
    torch._utils.is_compiling,
    torch._dynamo.external_utils.is_compiling,
    torch.nn.modules.activation._is_make_fx_tracing,
}
"""Dynamo answers True, and the program would take a branch that it does not take in stock PyTorch."""

GROUP_QUERIES = (
    _named(torch.distributed, "is_initialized get_rank get_world_size") if torch.distributed.is_available() else set()
)
"""Dynamo folds them with no guard, so a trace that asks one lasts only as long as the default process group."""

WEIGHT_HOOKS = {each.__call__.__code__ for each in (BasePruningMethod, SpectralNorm, WeightNorm)}
"""Each sets a layer's weight anew before every call, so no call reads one that an error has left unset."""

_TENSOR_FUNCTIONS = _all_of(*_named(torch._C, "_VariableFunctions _nn _fft _linalg _special")) - {torch.detach_}
_OPERATORS = _all_of(operator) - _named(operator, "iadd iand iconcat imul ior isub ixor")  # they may change a container
_GUARDED_QUERIES = {
    *_named(torch, "is_tensor is_grad_enabled is_autocast_enabled get_autocast_dtype get_default_dtype"),
    *_named(torch, "is_autocast_cache_enabled are_deterministic_algorithms_enabled"),
    *_named(torch.overrides, "has_torch_function has_torch_function_unary has_torch_function_variadic"),
}
_TRACER_QUERIES = {  # false whenever hotops traces
    *_named(torch.jit, "is_scripting is_tracing"),
    *_named(torch.fx._symbolic_trace, "is_fx_tracing is_fx_symbolic_tracing"),
    *_named(torch._C, "_get_tracing_state _is_tracing"),
    torch.onnx.is_in_onnx_export,
}
_SUBSTITUTED = {
    *_TENSOR_FUNCTIONS, *_GUARDED_QUERIES, *_TRACER_QUERIES, *COMPILER_QUERIES, *ANNOUNCEMENTS, *ON_NUMBERS,
    *_named(builtins, "abs all any callable getattr hasattr isinstance issubclass iter len next pow setattr"),
    *_named(nn.modules.utils, "_single _pair _triple _quadruple"), *_OPERATORS,
    inspect.signature, sorted, sum, functools.reduce, torch.jit.annotate, torch.jit.isinstance,
    *GROUP_QUERIES, torch.distributed.is_available, torch._C._get_privateuse1_backend_name,
    object.__new__, tuple.__new__, dict.__new__,
}  # fmt: skip
_OPERATOR_FILES = "torch.functional", "torch.nn.functional", "torch._jit_internal", "torch._tensor"

_CONTAINERS = {dict, frozenset, list, set, tuple, OrderedDict, torch.Size}
_MODES = {torch.no_grad, torch.enable_grad, torch.autocast, torch.cuda.amp.autocast, contextlib.nullcontext}
_CONSTRUCTORS = {
    *_CONTAINERS, *_MODES, *ON_NUMBERS, *_named(builtins, "enumerate filter map range reversed slice super type zip"),
    *_named(itertools, "accumulate chain islice product repeat zip_longest"), *_named(torch, "device finfo iinfo"),
    functools.partial, collections.defaultdict, torch._C.DisableTorchFunctionSubclass,
}  # fmt: skip
_VALUES = {
    *_CONTAINERS, *_MODES, bool, bytes, classmethod, complex, float, int, property, range, staticmethod, str,
    *_named(torch, "device dtype finfo iinfo layout memory_format"), argparse.Namespace,
    *_named(types, "CellType CodeType EllipsisType GenericAlias MappingProxyType NoneType NotImplementedType"),
    *_named(types, "GetSetDescriptorType MemberDescriptorType MethodDescriptorType WrapperDescriptorType"),
    *_named(types, "ClassMethodDescriptorType SimpleNamespace UnionType"),
    inspect.Signature, object, type(torch._C._VariableFunctions), DeviceContext,
}  # fmt: skip
_BASES = {object, dict, list, tuple, OrderedDict, abc.ABC, typing.Generic, *Tensor.__mro__}
_PURE_LIBRARIES = {"abc", "collections", "_collections_abc", "dataclasses", "enum", "typing"}
"""Of the standard library. Dynamo does not guard the state of the others, such as `os.environ`."""

TENSOR_ATTRIBUTES = {
    "H", "T", "data", "device", "dtype", "imag", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_quantized",
    "is_sparse", "layout", "mH", "mT", "ndim", "real", "requires_grad", "shape", "__class__",
}  # fmt: skip
_PYTHON_METHODS = {"split", "norm", "unflatten", "as_subclass", "type", "new"}
_INEXACT_METHODS = {
    # They hand the tensor to Python, or to autograd.
    "apply_", "backward", "data_ptr", "item", "numpy", "record_stream", "requires_grad_", "retain_grad",
    "tolist",
    # A fake tensor's strides are a prediction.
    "is_contiguous", "storage_offset", "stride", "untyped_storage",
    "__format__", "__hash__", "__repr__", "__str__",
}  # fmt: skip

RESHAPES_IN_PLACE = {
    "as_strided_", "detach_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_",
    "unsqueeze_",
}  # fmt: skip
"""A node has one example, which could not show a tensor both before and after one of these."""

FLOATS_ONLY_SCALE = {
    "alpha_dropout", "batch_norm", "bernoulli", "celu", "clamp", "dropout", "dropout1d", "dropout2d", "dropout3d",
    "elu", "fill", "full", "full_like", "group_norm", "hardtanh", "instance_norm", "layer_norm", "leaky_relu", "lerp",
    "masked_fill", "normal", "pow", "scaled_dot_product_attention", "softplus", "sync_batch_norm", "uniform",
}  # fmt: skip
"""Operators whose floats decide no size or dtype, so that one graph serves every rate and momentum."""


def module_of(function: types.FunctionType) -> str:
    """Where its code is from. `__module__` may have been copied from a function that it wraps."""
    return str(function.__globals__.get("__name__"))


def is_library(module: str) -> bool:
    """Whether it is Python's own or NumPy, which hold no layers."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package == "numpy"


def is_trusted(function: types.FunctionType) -> bool:
    """Whether it is from Python, NumPy, PyTorch or hotops, whose closures and defaults do not change."""
    return is_library(module := module_of(function)) or module.startswith(("torch.", "hotops."))


def is_substituted(function: object) -> bool:
    """Whether Dynamo may make it a node, fold it, or use its own version."""
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return str(function).startswith("aten.")  # any other may be Python, and change what the trace has read
    if isinstance(function, types.FunctionType) and function.__module__ in ("torch.functional", "torch.nn.functional"):
        return module_of(function).startswith("torch.")
    return isinstance(function, types.FunctionType | types.BuiltinFunctionType) and function in _SUBSTITUTED


def leads_to_a_patch(function: Any) -> bool:
    """Whether the program has replaced it, or an operator that it may call. A graph would not call the replacement."""
    return bool(replaced := patches.replaced()) and not replaced.isdisjoint(_names_behind(function, set()))


def _names_behind(function: Any, seen: set[Any]) -> set[str]:
    names = {getattr(function, "__name__", "")}
    if type(function) is types.FunctionType and function not in seen:
        seen.add(function)
        code, homes = function.__code__, (vars(torch), vars(Tensor), function.__globals__)
        inner = [code, *(each for each in code.co_consts if type(each) is types.CodeType)]
        used = {name for each in inner for name in each.co_names}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        callees = [*cells, *(home.get(name) for home in homes for name in used)]
        operators = (
            each for each in callees if type(each) is types.FunctionType and module_of(each) in _OPERATOR_FILES
        )
        names = names.union(used, *(_names_behind(each, seen) for each in operators))
    return names


def is_value(value: Any) -> bool:
    """Whether a trace may look at it. A Python function is then inlined, unless it `is_substituted`."""
    kind = type(value)
    if kind in (types.FunctionType, types.BuiltinFunctionType) and is_substituted(value):
        return not leads_to_a_patch(value)
    if kind is slice:
        return all(map(is_value, (value.start, value.stop, value.step)))
    if kind in _VALUES or issubclass(kind, Tensor | enum.Enum | type | types.ModuleType) or is_substituted(value):
        return True
    if issubclass(kind, collections.defaultdict):  # reading it changes it
        return False
    if kind is types.MethodType:
        return is_value(value.__func__) and is_value(value.__self__)
    if kind is types.MethodWrapperType:  # `Tensor.grad.__get__`, which a subclass's `__torch_function__` compares with
        return type(value.__self__) is types.GetSetDescriptorType
    if kind is functools.partial:
        return is_value(value.func)
    if kind is functools._lru_cache_wrapper:  # Dynamo calls the function, and leaves the cache out
        return str(value.__module__).startswith("torch.")
    if value is inspect.Signature.parameters.fget:  # type: ignore[attr-defined]
        return True
    if kind is types.FunctionType:
        module = module_of(value)
        is_vouched_for = hasattr(value, "_dynamo_marked_constant") and not module.startswith("hotops.")
        return not (is_vouched_for or is_compiled(value) or _is_impure(module))
    return _is_written_in_python(kind) or (kind.__name__ == "ProcessGroup" and kind.__module__.startswith("torch."))


def is_compiled(value: object) -> bool:
    """Whether it is from `torch.compile`. Dynamo would inline the function inside."""
    function = value.__func__ if type(value) is types.MethodType else value
    return type(function) is types.FunctionType and hasattr(function, "_torchdynamo_inline")


def is_constructor(cls: type) -> bool:
    if cls in _CONSTRUCTORS or issubclass(cls, BaseException | enum.Enum):
        return True
    sets_its_own_way = issubclass(cls, OrderedDict) and cls.__setitem__ is not OrderedDict.__setitem__
    if sets_its_own_way and not dataclasses.is_dataclass(cls):  # Dynamo's model of `__init__` would not call that
        return False
    is_ordinary = type(cls).__call__ is type.__call__ and not hasattr(cls, "__del__")
    return is_ordinary and _is_written_in_python(cls) and not issubclass(cls, Tensor)


def is_tensor_method(name: str) -> bool:
    is_operator = name.startswith("__") or hasattr(torch._C.TensorBase, name) or name in _PYTHON_METHODS
    is_replaced = name in patches.replaced() or leads_to_a_patch(vars(Tensor).get(name))
    return is_operator and not is_replaced and name not in _INEXACT_METHODS | RESHAPES_IN_PLACE


def _is_impure(module: str) -> bool:
    return is_library(module) and module.partition(".")[0] not in _PURE_LIBRARIES


def _is_written_in_python(cls: type) -> bool:
    """Whether its instances are only their attributes, as far as Dynamo is concerned."""
    modules = [str(each.__module__) for each in cls.__mro__ if each not in _BASES]
    ordinary = (
        "torch.nn.",
        "torch.fx.graph_module",
        "torch.return_types",
        "torch.distributed.fsdp.",
        "torch._dynamo.polyfills",
    )
    is_special = (
        _is_impure(each) or (each.split(".")[0] == "torch" and not each.startswith(ordinary)) for each in modules
    )
    return not any(is_special)
