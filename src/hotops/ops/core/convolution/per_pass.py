"""What grouped and dense convolution's operators have in common: their keys."""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hotops.ops.core.contract import PerPass
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import ORDINARY, any_autocast
from hotops.tuner.arguments import Arguments

VENDOR_WINS = "the vendor's kernel is as fast here"

P = TypeVar("P")


class ConvPerPass(PerPass[P]):
    """Its arguments begin with the input and the weight."""

    rest: slice
    """Selects the arguments that follow the tensors, up to any hint."""

    def fast_key(self, args: Arguments) -> Hashable:
        x, weight = args[0], args[1]
        if type(x) is not Tensor or type(weight) not in ORDINARY:
            return None
        needs_grad = torch.is_grad_enabled() and (x.requires_grad, weight.requires_grad)
        return x.shape, x.is_contiguous(), x.dtype, x.is_cuda, weight.shape, args[self.rest], needs_grad, any_autocast()

    def key(self, *args: Any) -> tuple[Any, ...]:
        tensors, settings = self.guarded(args)
        return fingerprints(*tensors), settings, torch.is_grad_enabled()
