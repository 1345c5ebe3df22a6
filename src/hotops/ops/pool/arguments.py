"""Reads each operator's arguments. Whatever is unusual or invalid raises `NoKernel`, and is left to PyTorch."""

from typing import Any

import torch

from hotops.ops.pool.problem import Windows
from hotops.ops.pool.windows import Axis
from hotops.ops.support import each_axis, is_list, require

_UNUSUAL = "the window's arguments are unusual"


def max_pool(
    sizes: tuple[int, ...], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, return_indices: Any
) -> Windows:
    axes = _sliding(sizes, kernel, stride, padding, dilation, ceil_mode)
    require(not any(axis.has_empty_window for axis in axes), "a window lies wholly in the padding")
    return Windows("max", axes, return_indices=bool(return_indices))


def avg_pool(
    sizes: tuple[int, ...],
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: Any,
    count_include_pad: Any,
    divisor_override: Any = None,
) -> Windows:
    axes = _sliding(sizes, kernel, stride, padding, 1, ceil_mode)
    require(len(axes) < 3 or all(axis.kernel <= axis.size for axis in axes), "the window does not fit")
    require(isinstance(count_include_pad, bool), _UNUSUAL)
    require(divisor_override is None or (type(divisor_override) is int and 0 < abs(divisor_override) < 2**31), _UNUSUAL)
    return Windows("mean", axes, divisor_override, count_include_pad)


def lp_pool(sizes: tuple[int, ...], power: Any, kernel: Any, stride: Any, ceil_mode: Any) -> Windows:
    require(type(power) in (int, float) and 2**-10 <= abs(power) <= 2**10, f"there is no kernel for the power {power}")
    require(type(kernel) is int or (is_list(kernel) and len(kernel) == len(sizes) > 1), _UNUSUAL)
    return avg_pool(sizes, kernel, stride, 0, ceil_mode, True)._replace(fold="lp", power=float(power))


def adaptive_max_pool(sizes: tuple[int, ...], output_size: Any, return_indices: Any) -> Windows:
    return adaptive_avg_pool(sizes, output_size)._replace(fold="max", return_indices=bool(return_indices))


def adaptive_avg_pool(sizes: tuple[int, ...], output_size: Any) -> Windows:
    if is_list(output_size):
        require(len(output_size) == len(sizes), _UNUSUAL)
        if len(sizes) > 1:
            output_size = [size if each is None else each for size, each in zip(sizes, output_size, strict=True)]
    return Windows("mean", tuple(map(Axis.adapted, sizes, each_axis(output_size, len(sizes), 1))), form="adaptive")


def mean(sizes: tuple[int, ...], dim: Any, keepdim: Any, dtype: Any, out: Any) -> Windows:
    require(dtype is None or dtype is torch.float32, f"there is no kernel for dtype={dtype}")
    return amax(sizes, dim, keepdim, out)._replace(fold="mean", dtype=dtype)


def amax(sizes: tuple[int, ...], dim: Any, keepdim: Any, out: Any) -> Windows:
    require(isinstance(keepdim, bool), "keepdim is not a bool")
    require(out is None, "there is no kernel for out=")
    return Windows("amax", tuple(Axis.adapted(size, 1) for size in sizes), keeps_axes=keepdim, form="reduction")


def spatial_rank(rank: int, dim: Any) -> int:
    """How many axes `dim` names if they are those after the channels, batched or not; otherwise 0."""
    dims = dim if is_list(dim) else (dim,)
    if not (1 <= len(dims) <= 3 and all(type(each) is int and -rank <= each < rank for each in dims)):
        return 0
    leading = rank - len(dims)
    return len(dims) if leading in (1, 2) and sorted(each % rank for each in dims) == [*range(leading, rank)] else 0


def _sliding(
    sizes: tuple[int, ...], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Axis, ...]:
    require(isinstance(ceil_mode, bool), "ceil_mode is not a bool")
    if stride is None or (is_list(stride) and not stride):
        stride = kernel
    rank = len(sizes)
    columns = (
        sizes,
        each_axis(kernel, rank, 1),
        each_axis(stride, rank, 1),
        each_axis(padding, rank, 0),
        each_axis(dilation, rank, 1),
    )
    axes = tuple(Axis.sliding(*values, ceil_mode=ceil_mode) for values in zip(*columns, strict=True))
    require(all(2 * axis.padding <= axis.kernel and axis.windows > 0 for axis in axes), "the window does not fit")
    return axes
