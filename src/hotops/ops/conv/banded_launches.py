"""The banded kernels' launches, which take what those in `launches` do. Importing this imports Triton."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotops.ops.conv import kernels
from hotops.ops.conv.banded import Blocking, Cut
from hotops.ops.conv.geometry import Geometry, Packing
from hotops.ops.conv.launches import combination
from hotops.ops.conv.problem import Problem
from hotops.runtime import device
from hotops.runtime.buffers import Buffer
from hotops.runtime.jit import constants
from hotops.runtime.launch import Launch, hidden
from hotops.runtime.layouts import ceil_div

PROGRAMS_A_PROCESSOR = 4
MAX_BOXES_A_SHARE = 128
"""The matrix units truncate, which would bias a longer sum."""


class BandedConvolution:
    def __init__(self, geometry: Geometry, blocking: Blocking, transposed: bool) -> None:
        cut, place = Cut(geometry, "input_grad" if transposed else "forward", blocking), geometry.device
        bands, matrices = cut.bands, geometry.groups * cut.bands.filter_rows
        self._new_bands = Buffer.flat(matrices * bands.patch[2] * bands.field[2], geometry.dtype, place)
        self._spread = Launch(kernels.spread_filters, place, (matrices,), warps=2, B=constants(bands))
        self._convolve = Launch(
            kernels.convolve_banded, place, (geometry.groups * cut.boxes,), **_common(cut, blocking)
        )

    def __call__(self, tensors: Sequence[Tensor | None]) -> None:
        (source, weight, bias, target), bands = tensors, self._new_bands()
        self._spread((weight, bands))
        self._convolve((source, weight, bands, bias, target))


class BandedCorrelate:
    def __init__(self, problem: Problem, blocking: Blocking) -> None:
        geometry, place = problem.geometry, problem.geometry.device
        cut, packing = Cut(geometry, "weight_grad", blocking), Packing.of(replace(geometry, planar=True))
        programs, wanted = geometry.groups * cut.bands.steps, PROGRAMS_A_PROCESSOR * device.facts(place).processors
        shares = min(cut.boxes, max(ceil_div(wanted, programs), ceil_div(cut.boxes, MAX_BOXES_A_SHARE)))
        parts = shares * math.prod(cut.bands.patch[:2])
        self._new_partial = Buffer.flat(parts * packing.size, torch.float32, place)
        self._correlate = Launch(
            kernels.correlate_banded, place, (programs * shares,), shares=shares, size=packing.size,
            **_common(cut, blocking),
        )  # fmt: skip
        self._combine = combination(problem, packing, parts, has_bias=False, overlap=False)

    def __call__(self, x: Tensor, grad: Tensor, weight_grad: Tensor, bias_grad: Tensor | None) -> None:
        sums = self._new_partial()
        self._correlate((x, grad, sums))
        self._combine((sums, None, weight_grad, None))
        if bias_grad is not None:
            torch.sum(grad, (0, *range(2, grad.dim())), out=bias_grad)


def _common(cut: Cut, blocking: Blocking) -> dict[str, Any]:
    shapes = {"source_shape": hidden(cut.source_shape), "target_shape": hidden(cut.target_shape)}
    return shapes | {"warps": blocking.warps, "stages": blocking.stages, "boxes": cut.boxes, "B": constants(cut.bands)}
