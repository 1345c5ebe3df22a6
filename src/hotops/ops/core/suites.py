"""How an operator declares its cases. Tests and benchmarks find them in each folder's `cases.SUITES`."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotops import ops
from hotops.ops.core.checks import FLOATS
from hotops.ops.core.contract import Op
from hotops.runtime.layouts import Shape, dense_strides
from hotops.tuner.arguments import Arguments

FP32, FP16, BF16 = ((dtype,) for dtype in FLOATS)
"""For `Case.dtypes`."""


class Maker:
    """Makes a case's tensors, the same ones for the same seed."""

    def __init__(
        self, device: torch.device | str, dtype: torch.dtype, seed: int = 0, max_batch: int | None = None
    ) -> None:
        self.device, self.dtype, self.max_batch = torch.device(device), dtype, max_batch
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype or self.dtype)

    def images(self, batch: int, *rest: int, contiguous: bool = False) -> Tensor:
        """Normally distributed, and channels-last unless `contiguous`."""
        return self.filters(min(batch, self.max_batch or batch), *rest, contiguous=contiguous)

    def filters(self, *shape: int, contiguous: bool = False) -> Tensor:
        return self._dense(shape, dense_strides(shape, contiguous), self.dtype)

    def like(self, output: Tensor) -> Tensor:
        """A dense gradient for an output."""
        return self._dense(output.shape, torch.empty_like(output).stride(), output.dtype)

    def _dense(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        return self.normal(torch.Size(shape).numel(), dtype=dtype).as_strided(shape, strides).detach()


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[Maker], Arguments]
    """The operator's arguments. Those that require gradients get them checked."""
    dtypes: Sequence[torch.dtype] = FLOATS
    cross_compile: bool = False
    """Set on enough cases to reach every kernel and feature."""


@dataclass(frozen=True)
class Suite:
    operator: Op[Any]
    cases: Sequence[Case]
    """Small and awkward, for the conformance tests."""
    workloads: Sequence[Case]
    """Full size, for the benchmark, which adds a first argument's shape to their names."""
    traffic: Callable[[Arguments, Tensor], tuple[int, int]]
    """The least bytes that forward and backward move, given any call's arguments and its first output.

    The arguments tell which gradients are wanted.
    """
    moves_data_only: bool = False
    """Whether the outputs must be exact."""
    table: str = ""
    """The benchmark's table for the workloads, where suites share one. Otherwise it has the operator's name."""
    compiles: bool = True
    """Whether `torch.compile` is timed too."""
    flops: Callable[[Arguments, Tensor], tuple[int, int]] = lambda args, output: (0, 0)
    """As `traffic`, for an operator whose floor may be its arithmetic."""


def product_traffic(args: Arguments, output: Tensor) -> tuple[int, int]:
    """For a matrix product or a convolution of the first two arguments: a pass for the output and each gradient."""
    return _passes(args, args[0].nbytes + args[1].nbytes + output.nbytes)


def product_flops(args: Arguments, output: Tensor) -> tuple[int, int]:
    return _passes(args, 2 * output.numel() * args[0].shape[-1])


def convolution_flops(args: Arguments, output: Tensor) -> tuple[int, int]:
    return _passes(args, 2 * output.numel() * args[1].shape[1:].numel())


def _passes(args: Arguments, each: int) -> tuple[int, int]:
    return each, each * (args[0].requires_grad + args[1].requires_grad)


def suites() -> list[Suite]:
    folders = (module.name for module in pkgutil.iter_modules(ops.__path__) if module.ispkg and module.name != "core")
    return [suite for folder in folders for suite in importlib.import_module(f"{ops.__name__}.{folder}.cases").SUITES]
