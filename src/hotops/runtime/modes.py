"""States of PyTorch that decide whether a kernel may stand in for an operator, and whether the tuner may run."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.cuda import is_initialized
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import TorchDispatchMode

from hotops.runtime.layouts import NAMES

T = TypeVar("T")

ORDINARY = Tensor, torch.nn.Parameter

_MODULES_GLOBALS = vars(torch.nn.modules.module)
_is_apart = ContextVar("hotops.apart", default=False)


def interception() -> str | None:
    """Names whatever needs to see PyTorch's own operators just now, or None."""
    if is_dynamo_compiling() or is_exporting():
        return "a compiler or exporter is tracing"
    if _C._is_tracing():
        return "torch.jit is tracing"
    if is_fx_symbolic_tracing() and not _is_apart.get():
        return "torch.fx is tracing"
    if _C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if _C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    if _C._len_torch_function_stack() and has_function_modes(excused=PassiveMode):
        return "a function mode is active"
    return None


def apart(work: Callable[[], T]) -> T:
    """Calls `work` out of a tracer's reach. Most modes belong to a thread, so it gets one of its own."""
    context = copy_context()
    context.run(_is_apart.set, True)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(context.run, work).result()


def has_global_module_hooks() -> bool:
    """Dynamo does not notice one that is added after it has traced."""
    registry = torch.nn.modules.module
    forward = registry._global_forward_pre_hooks or registry._global_forward_hooks
    return bool(forward or registry._global_backward_pre_hooks or registry._global_backward_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def has_node_hook(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks) and not module._is_full_backward_hook


def is_under_node_hook() -> bool:
    """Whether a module that has one is being called."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        is_hooked_call = frame.f_globals is _MODULES_GLOBALS and frame.f_code.co_name == "inner"
        if is_hooked_call and frame.f_locals.get("non_full_backward_hooks"):
            return True
        frame = frame.f_back
    return False


def hooks_made() -> int:
    """So far in this process, on modules and tensors."""
    return torch.utils.hooks.RemovableHandle.next_id


class PassiveMode(torch.overrides.TorchFunctionMode):
    """One of hotops' own. It changes no result, so kernels may run unseen beneath it."""


def has_function_modes(excused: type | tuple[()] = ()) -> bool:
    """Other than the default device's, which a graph's calls meet as the program's would."""
    if not _C._len_torch_function_stack():
        return False
    stack = torch.overrides._get_current_function_mode_stack()
    return any(type(each).__name__ != "DeviceContext" and not isinstance(each, excused) for each in stack)


any_autocast = _C._is_any_autocast_enabled
is_deterministic = _C._get_deterministic_algorithms


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would make of an operand of a product, if it is on and takes that tensor."""
    place = "cuda" if tensor.is_cuda else "cpu"
    is_taken = torch.is_autocast_enabled(place) and tensor.is_floating_point() and tensor.dtype is not torch.float64
    return torch.get_autocast_dtype(place) if is_taken else None


def convolution_switches() -> tuple[bool, str]:
    """The settings that decide a convolution's layout and precision."""
    return _C._get_cudnn_enabled(), _C._get_fp32_precision_getter("cuda", "conv")


def convolutions_may_use_tf32() -> bool:
    return convolution_switches() == (True, "tf32")


def gradients_in_use(ctx: Any, ask_about_leaves: bool) -> Sequence[bool]:
    """`ctx.needs_input_grad`, less those that this call of `autograd.grad` or `backward(inputs=...)` would discard.

    The function's tensors must be its first arguments, with any None after them.
    """
    needed = ctx.needs_input_grad
    if backward_wants_all():
        return needed
    in_use = list(needed)
    for i, (node, _) in enumerate(ctx.next_functions):
        if needed[i] and (ask_about_leaves or not hasattr(node, "variable")):
            in_use[i] = is_awaited(node)
    return in_use


def is_awaited(node: Any) -> bool:
    """Whether the backward pass under way wants a gradient for that node of autograd's."""
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf that `autograd.grad` wants, the engine raises instead. That takes 15 to 150 us.
        return True


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


backward_id = _C._current_graph_task_id
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
backward_wants_all = torch.autograd._is_checkpoint_valid
"""False in `autograd.grad` and `backward(inputs=...)`."""


def wait_for_autograd(device: torch.device) -> None:
    """Its thread for the device lets go of a backward's results only after the caller has them."""
    with torch.enable_grad():
        nothing = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.grad(nothing.view(0), nothing, nothing.detach())


def why_plain_calls() -> str | None:
    """Names whatever needs to see each call of a graph just now, or None."""
    if _C._autograd._profiler_enabled():
        return "a profiler is running"
    return "anomaly detection is on" if torch.is_anomaly_enabled() else interception()


class Interceptor(TorchDispatchMode):
    """Inside it, this thread's operators go through `function(operator, args, kwargs)`."""

    def __init__(self, function: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._function = function

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._function(func, args, kwargs or {})


no_autocast = _C._DisableAutocast


@contextmanager
def no_autocast_cache() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def capturing() -> bool:
    """Whether the current stream is being captured into a CUDA or HIP graph."""
    return is_initialized() and _C._cuda_isCurrentStreamCapturing()


def has_saved_tensor_hooks() -> bool:
    """True inside a checkpoint, which counts what its first run saves and expects the same again."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    autograd, lifted = _C._autograd, []
    try:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            lifted.append(hooks)
        yield
    finally:
        for hooks in reversed(lifted):
            autograd._push_saved_tensors_default_hooks(*hooks)


@contextmanager
def scratch_buffers(module: torch.nn.Module) -> Iterator[None]:
    """`module` runs on copies of its buffers. Copying values back would spoil a backward that has saved them."""
    # Item by item, as that is all that a TorchScript module's buffers allow.
    originals = [
        (each._buffers, name, tensor)
        for each in module.modules()
        for name, tensor in each._buffers.items()
        if tensor is not None and not torch.nn.parameter.is_lazy(tensor)
    ]
    try:
        for buffers, name, tensor in originals:
            buffers[name] = tensor.clone()
        yield
    finally:
        for buffers, name, tensor in originals:
            buffers[name] = tensor


def process_group_store() -> Any:
    """The key-value store behind torch.distributed, or None where this process is alone."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        store = distributed.distributed_c10d._get_default_store()
        return None if store in _inherited_stores else store
    return None


_inherited_stores: list[Any] = []
"""A forked child, such as a data loader's worker, shares its parent's connection and must not use it."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited_stores.append(process_group_store()))


def is_plain(value: Any) -> bool:
    """Whether `value` is an ordinary tensor, whose memory holds its values."""
    return (
        type(value) in ORDINARY
        and value.layout is torch.strided
        and not value.is_nested
        and _C._has_storage(value)
        and not is_lazy(value)
        and not (NAMES and value.has_names())
    )


no_function_overrides = _C.DisableTorchFunctionSubclass


def overrides_functions(kind: Any) -> bool:
    """Whether PyTorch calls a tensor class's `__torch_function__`."""
    return kind is not Tensor and kind.__torch_function__ is not _C._disabled_torch_function_impl


def is_lazy(tensor: Tensor) -> bool:
    """Whether PyTorch applies a conjugation, a negation or zeros as it reads."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def backward_needs_pytorch(grad: Tensor) -> bool:
    """True under `create_graph`, for batched gradients, and wherever a forward call would step aside."""
    return torch.is_grad_enabled() or not is_plain(grad) or interception() is not None


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves what `interception` rules out.

    The engine then calls `backward` directly too: that wrapper only chooses between it and its alias, `vjp`.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
