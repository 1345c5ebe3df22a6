"""`hotops.TunableOp`: a user's own candidates, under the same tuner as hotops'."""

import enum
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from hotops.runtime import dynamo
from hotops.runtime.lazy import cached_property
from hotops.runtime.modes import direct_apply, is_plain, scratch_buffers
from hotops.runtime.randomness import private_randomness
from hotops.tuner import revision
from hotops.tuner.arguments import Candidate, device_of, flatten, replace_each, tensors
from hotops.tuner.checking import Checker, UserChecker
from hotops.tuner.dispatch import Dispatcher
from hotops.tuner.operator import NoKernel
from hotops.tuner.signature import ALIGNMENT, Signature

_PLAIN = NoneType, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.memory_format


class TunableOp:
    """Runs the fastest of several implementations that agrees with the first.

    The first is the default and the reference. Candidates take tensors and plain values, also inside tuples, lists and
    dicts. Pass them all that they write or differentiate: tuning works on copies of the arguments, and checks the
    arguments' gradients.

    - It works on the GPU and the CPU. With any other kind of argument, the first candidate runs. Pass a number that
      changes on every call as a tensor, as each new value is a new call to check.
    - Trials also copy the buffers of any module that a candidate is, closes over or names. A module, or its method, has
      a result for each train mode. Candidates are called one at a time, and must not communicate with other ranks.
    - Outputs must have the first candidate's shapes, dtypes, strides and sharing of memory. A value's error against
      float64 may be twice the first's, or else 1 unit in the last place for 16-bit results and 32 for wider ones. Where
      the first cannot serve in float64, the difference from it may be four times those units.
    - Dimensions and integers above 8 are rounded, so near sizes share a result. It is checked on the first call at each
      new size. A candidate that was skipped at one size is left out at the near ones.
    - Editing a candidate, or a function or class of yours that it names, makes the results stale. After any other edit
      to their files, the winner is checked once in each process.
    - In an accelerated model the call breaks the graph. `torch.compile` and `torch.export` see the first candidate.
    - `hotops tune FILE --import MODULE` tunes it offline, on random floats, unless it takes integer tensors, enums or
      complex numbers.
    """

    __module__ = "hotops"  # pickles name this class, and only the public path is stable

    def __init__(self, name: str, candidates: Mapping[str, Candidate]) -> None:
        if not isinstance(candidates, Mapping):
            raise TypeError(f"the candidates must be a dict of names and functions, not {type(candidates).__name__}")
        if not candidates:
            raise ValueError("there must be at least one candidate")
        for each in (name, *candidates):
            if not isinstance(each, str):
                raise TypeError(f"a name must be a string, not {each!r}")
            if not each or not each.isprintable():
                raise ValueError(f"a name must be printable and not empty, unlike {each!r}")
        for each, function in candidates.items():
            if not callable(function):
                raise TypeError(f"the candidate {each!r} must be callable, not {type(function).__name__}")
        self.__setstate__({"name": name, "candidates": dict(candidates)})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if dynamo.traces_for_hotops():
                return dynamo.untraced(self._operator, *args, kwargs)
            return self._first(*args, **kwargs)
        call = *args, kwargs
        return self._operator.choose(call).run(*call)

    def choice(self, /, *args: Any, **kwargs: Any) -> str:
        """The name of the candidate that this call would run."""
        return self._operator.choose((*args, kwargs)).name

    def __repr__(self) -> str:
        return f"TunableOp({self._operator.name!r}, {', '.join(self._operator.functions)})"

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self._operator.name, "candidates": self._operator.functions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._operator = _UsersOperator(state["name"], state["candidates"])
        self._first = next(iter(state["candidates"].values()))


class _UsersOperator(Dispatcher[None]):
    """Takes the positional arguments, and then the keyword arguments as one dict."""

    ours = False

    def __init__(self, name: str, functions: dict[str, Candidate]) -> None:
        self.name, self.functions, self.baseline = name, functions, next(iter(functions))
        self._candidates: dict[str, Candidate] = {name: partial(_call, each) for name, each in functions.items()}
        owners = (getattr(each, "__self__", each) for each in functions.values())
        self._modules = [owner for owner in owners if isinstance(owner, nn.Module)]
        super().__init__()

    @cached_property
    def revision(self) -> str:
        return revision.of_candidates(self.functions)

    @cached_property
    def surroundings(self) -> str:  # type: ignore[override]
        return revision.of_surroundings(self.functions)

    def reference(self, *args: Any) -> Any:
        return self._candidates[self.baseline](*args)

    def key(self, *args: Any) -> Hashable:
        autocast = [torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cuda", "cpu")]
        return _fingerprint(args), torch.is_grad_enabled(), *autocast, *[each.training for each in self._modules]

    def problem(self, *args: Any) -> None:
        for value in flatten(args):
            if not isinstance(value, _PLAIN) and not (is_plain(value) and not value.is_quantized):
                raise NoKernel(f"a {type(value).__name__} among the arguments cannot be copied for a trial")
        if device_of(args).type not in ("cpu", "cuda"):
            raise NoKernel(f"there is no timer for the {device_of(args).type} device")
        if len({tensor.device for tensor in tensors(args).values() if not tensor.is_cpu}) > 1:
            raise NoKernel("the arguments are on several devices")

    def candidates(self, problem: None) -> dict[str, Candidate]:
        return self._candidates

    def family(self, problem: None, signature: Signature) -> list[str]:
        modes = ["training" if each.training else "eval" for each in self._modules]
        return [signature.text(rounded=True).replace(", {}", "", 1), *modes]

    def checker(self, problem: object, baseline: Candidate, device: torch.device) -> Checker:
        return UserChecker(baseline, baseline, partial(self.sandbox, device))

    def on_scratch(self, run: Candidate) -> Candidate:
        return lambda *args: run(*replace_each(Tensor, _writable, args))

    @contextmanager
    def sandbox(self, device: torch.device) -> Iterator[None]:
        with private_randomness(), ExitStack() as undo:
            for each in revision.named_by(self.functions):
                if isinstance(each, nn.Module):
                    undo.enter_context(scratch_buffers(each))
            yield


def _call(function: Candidate, *args: Any) -> Any:
    return function(*args[:-1], **args[-1])


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Tensor):
        layout = value.shape, value.stride(), value.data_ptr() % ALIGNMENT
        return type(value), *layout, value.dtype, value.device, value.requires_grad, value.is_conj()
    if isinstance(value, tuple | list):
        return type(value), *map(_fingerprint, value)
    if isinstance(value, dict):
        return dict, *value, *map(_fingerprint, value.values())
    if isinstance(value, float):
        return value.hex()  # NaN equals nothing, and -0.0 equals 0.0
    return (type(value), value) if isinstance(value, _PLAIN) else type(value)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_alias = direct_apply(_Alias)


def _writable(tensor: Tensor) -> Tensor:
    """Scratch tensors are leaves, which autograd forbids a candidate to overwrite. The user's may not have been."""
    return _alias(tensor) if tensor.requires_grad else tensor
