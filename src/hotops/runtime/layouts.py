"""Memory layouts. Channels-last, a tensor is a matrix: a row for each pixel, a column for each channel."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]

NAMES = hasattr(Tensor, "has_names")
"""Whether this release of PyTorch still has named tensors."""


def channels_last_strides(shape: Sequence[int]) -> Shape:
    channels, *spatial = shape[1:]
    outer = [channels * math.prod(spatial[axis:]) for axis in range(len(spatial) + 1)]
    return (outer[0], 1, *outer[1:])


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense_strides(shape: Sequence[int], contiguous: bool) -> Shape:
    return (contiguous_strides if contiguous else channels_last_strides)(shape)


def lies_as(tensor: Tensor, strides: Shape) -> bool:
    """Whether the elements lie where `strides` put them. Axes of size 1 may have any stride."""
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the elements lie densely, channels innermost."""
    return lies_as(tensor, channels_last_strides(tensor.shape))


def channel_pitch(tensor: Tensor) -> int:
    """How far apart its pixels are, if it is some or all of the channels of a channels-last tensor. Otherwise 0."""
    batch, channels, *sizes = tensor.shape
    pitch = next((tensor.stride(axis) for axis in range(tensor.dim() - 1, 1, -1) if tensor.shape[axis] > 1), 0)
    return pitch if channels <= pitch < 2**31 and lies_as(tensor, channels_last_strides((batch, pitch, *sizes))) else 0


def is_plainly_contiguous(tensor: Tensor) -> bool:
    """Whether it is so beyond doubt, its axes of size 1 included."""
    return tensor.stride() == contiguous_strides(tensor.shape)


def is_plainly_channels_last(tensor: Tensor) -> bool:
    """Whether it is channels-last and nothing else, so that every PyTorch operator keeps the layout."""
    ambiguous = tensor.shape[1] == 1 or (tensor.dim() > 2 and math.prod(tensor.shape[2:]) == 1)
    return not ambiguous and tensor.stride() == channels_last_strides(tensor.shape)


def suggests_channels_last(tensor: Tensor) -> bool:
    """PyTorch's test for an operator's output to be channels-last: strides that grow from C through W and H to N."""
    if tensor.dim() not in (4, 5) or tensor.stride(1) == 0 or 0 in tensor.shape:
        return False
    least = 0
    for axis in (1, *range(tensor.dim() - 1, 1, -1), 0):
        # With one element an image, both layouts fit, and contiguous wins.
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return True


def is_free_of_overlap(tensor: Tensor) -> bool:
    """True only if no two elements share memory: each stride steps over all the smaller ones' reach."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their memory, in whatever order of axes."""
    reach = sum(stride * (size - 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return is_free_of_overlap(tensor) and reach + 1 == tensor.numel()


def gradient_strides(weight: Tensor) -> Shape:
    """Those that autograd keeps a parameter's gradient in."""
    return weight.stride() if is_dense(weight) else contiguous_strides(weight.shape)


def convolves_channels_last(
    x: Tensor, weight: Tensor, stride: Shape, padding: Shape, dilation: Shape, groups: int, transposed: bool = False
) -> bool:
    """Whether PyTorch's convolution of batched input gives a channels-last output, which depends on its backend."""
    if x.dim() == 3:  # it makes the input contiguous, and adds an axis
        x, weight = (x if x.is_contiguous() else x.new_empty(1).expand(x.shape)).unsqueeze(2), weight.unsqueeze(2)
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    if not (suggests_channels_last(x) or suggests_channels_last(weight)):
        return False
    backend = torch._C._select_conv_backend(
        x, weight, None, stride, padding, dilation, transposed, (0,) * len(stride), groups
    )
    return torch._C._conv_determine_backend_memory_format(x, weight, backend) != torch.contiguous_format


def has_channels_last_convolution(rank: int, dtype: torch.dtype, device: torch.device) -> bool:
    shape, ones = (8, 8, *[2] * (rank - 2)), (1,) * (rank - 2)
    x = torch.empty_strided(shape, channels_last_strides(shape), dtype=dtype, device=device)
    return convolves_channels_last(x, x, ones, ones, ones, 1)


def exactly_strided(tensor: Tensor, strides: Shape) -> Tensor:
    """As `with_strides`, with those of axes of size 1 too."""
    tensor = with_strides(tensor, strides)
    return tensor if tensor.stride() == strides else tensor.as_strided(tensor.shape, strides)


def exactly_dense(tensor: Tensor, contiguous: bool) -> Tensor:
    """With the very strides of `new_dense`, which a compiler has been promised."""
    return exactly_strided(tensor, dense_strides(tensor.shape, contiguous))


def new_dense(like: Tensor, shape: Sequence[int], contiguous: bool, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, contiguous), dtype=dtype)


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    """`tensor` if its elements lie where the dense `strides` put them, else a copy whose do."""
    if tensor.stride() == strides or lies_as(tensor, strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def contiguous_view(tensor: Tensor) -> Tensor:
    """A new tensor with a contiguous one's very strides. `contiguous` keeps those of axes of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def in_a_memory_format(tensor: Tensor) -> Tensor:
    """`tensor` if it is contiguous, or channels-last as only images and volumes can be. Else a contiguous copy."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    is_interleaved = tensor.dim() in formats and tensor.is_contiguous(memory_format=formats[tensor.dim()])
    return tensor if is_interleaved else tensor.contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy with the same strides if it is dense and starts off a 16-byte boundary."""
    return tensor.clone() if tensor.data_ptr() % 16 and is_dense(tensor) else tensor


def vector_width(channels: int) -> int:
    """How many channels one aligned access may take: at most 8, which is 16 bytes of halves."""
    return math.gcd(channels, 8)


def elements_per_load(channels: int, dtype: torch.dtype) -> int:
    """A lane's unit of work: 16 bytes, or 4 elements where the channel count only allows narrow accesses."""
    return max(4, min(vector_width(channels), 16 // dtype.itemsize))


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def fingerprints(*tensors: Any) -> tuple[Any, ...]:
    """All that a choice of kernel may depend on. Raises for anything but None or a strided tensor."""
    return tuple(
        [
            None
            if t is None
            else (type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), NAMES and t.has_names())
            for t in tensors
        ]
    )


def matcher(tensors: Sequence[Tensor], of_any_size: Collection[int] = ()) -> Callable[..., bool]:
    """A test that its arguments have these tensors' fingerprints and dispatch keys, in one call to C++.

    It is Dynamo's guard. It may say no when in doubt, as it does for a tensor that is given twice.
    """
    sizes: list[Any] = [list(each.shape) for each in tensors]
    strides: list[Any] = [list(each.stride()) for each in tensors]
    for i in of_any_size:
        sizes[i] = strides[i] = [None] * tensors[i].dim()
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):
        return lambda *_: False
