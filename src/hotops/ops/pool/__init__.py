"""Pooling, under PyTorch's names and signatures."""

import math
from collections import namedtuple
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotops.ops.core.checks import require, require_floats, require_kernels
from hotops.ops.core.contract import window_text
from hotops.ops.core.library import Lowerable
from hotops.ops.pool import windows as readers
from hotops.ops.pool.candidates import Lowered, compositions, kernel_chains, pytorch_is_wrong
from hotops.ops.pool.plan import Problem, chains, leaves_the_gpu_idle, problem_of
from hotops.ops.pool.windows import Windows
from hotops.runtime import device
from hotops.runtime.layouts import fingerprints
from hotops.runtime.modes import any_autocast, is_deterministic
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.checking import Checker
from hotops.tuner.dispatch import Guarded
from hotops.tuner.host_cost import Work
from hotops.tuner.signature import Signature, dtype_name, near
from hotops.tuner.task import is_kernel

Sizes = int | Sequence[int]


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool1d`."""
    return MAX_POOL1D(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`."""
    return MAX_POOL2D(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool3d`."""
    return MAX_POOL3D(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`torch.nn.functional.avg_pool1d`."""
    return AVG_POOL1D(input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`."""
    return AVG_POOL2D(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool3d`."""
    return AVG_POOL3D(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Tensor:
    """`torch.nn.functional.lp_pool1d`."""
    return LP_POOL1D(input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Tensor:
    """`torch.nn.functional.lp_pool2d`."""
    return LP_POOL2D(input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Tensor:
    """`torch.nn.functional.lp_pool3d`."""
    return LP_POOL3D(input, norm_type, kernel_size, stride, ceil_mode)


def adaptive_max_pool1d(input: Tensor, output_size: Sizes, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool1d`."""
    return ADAPTIVE_MAX_POOL1D(input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool2d`."""
    return ADAPTIVE_MAX_POOL2D(input, output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool3d`."""
    return ADAPTIVE_MAX_POOL3D(input, output_size, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool1d`."""
    return ADAPTIVE_AVG_POOL1D(input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`."""
    return ADAPTIVE_AVG_POOL2D(input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool3d`."""
    return ADAPTIVE_AVG_POOL3D(input, output_size)


def mean(
    input: Tensor,
    dim: Sizes | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.mean`. Over the axes after the channels, it is global average pooling."""
    return MEAN(input, dim, keepdim, dtype, out)


def amax(input: Tensor, dim: Sizes = (), keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`torch.amax`. Over the axes after the channels, it is global max pooling whose ties share the gradient."""
    return AMAX(input, dim, keepdim, out)


SAVING = 10, 20
"""Microseconds on the device for 2^20 elements, without a backward and with one."""
GLOBAL_MEAN_SAVING, CHANNELS_LAST_MEAN_SAVING = (2.5, 5), (0.625, 5)
"""The same for global means, where PyTorch is much closer to the floor."""


class Pool(Lowerable[Problem]):
    """One of PyTorch's pooling functions. They differ only in how they read their arguments."""

    version, keeps_layout, follows_lookalikes = 1, True, False

    def __init__(self, name: str, function: Candidate, read: Callable[..., Windows], fields: str) -> None:
        """Unless the name ends in a rank, the second argument names the axes."""
        self.name, self.reference, self._read = name, function, read
        self.Args = namedtuple("Args", f"x {fields}")  # type: ignore[misc]
        self.mutates = ("out",) if "out" in self.Args._fields else ()
        self._rank = int(name[-2]) if name[-2].isdigit() else None
        super().__init__()

    def fast_key(self, args: Arguments) -> Hashable:
        return (args[0].shape, self._settings(args)) if type(args[0]) is Tensor else None

    def guarded(self, args: Arguments) -> Guarded:
        return args[:1], None

    def key(self, *args: Any) -> Hashable:
        return fingerprints(args[0]), self._settings(args)

    def _settings(self, args: Arguments) -> Hashable:
        # `repr` takes lists, and tells 2 from 2.0, which PyTorch refuses. But `out` must not be printed.
        text = repr(args[1:] if self._rank else (*args[1:-1], args[-1] is None))
        autocast = any_autocast() and torch.is_autocast_enabled(args[0].device.type)
        return text, torch.is_grad_enabled(), autocast, is_deterministic()

    def problem(self, *args: Any) -> Problem:
        x = args[0]
        require_floats(x)
        if not x.is_cpu:  # where PyTorch's compositions are still worth tuning
            require_kernels(x.device)
        rank = self._rank or readers.spatial_rank(x.dim(), args[1])
        require(rank, "the axes are not those after the channels")
        require(x.dim() - rank in (1, 2), f"there is no kernel for {x.dim()}-dimensional input")
        return problem_of(self._read(tuple(x.shape[-rank:]), *args[1:]), self.reference, args)

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {
            **({} if self.kernel_obstacle(problem) else kernel_chains(problem)),
            **compositions(problem, self.reference),
        }

    def kernel_obstacle(self, problem: Problem) -> str | None:
        return device.obstacle(problem.whole.device)

    def needs_kernel(self, problem: Problem) -> str | None:
        whole = problem.whole
        scatters = problem.windows.form == "adaptive" or self._rank == 3
        if scatters and problem.differentiable and whole.device.type == "cuda" and is_deterministic():
            return None if self.kernel_obstacle(problem) else "PyTorch's backward is not deterministic"
        return None

    def prefers_pytorch(self, problem: Problem) -> str | None:
        if problem.whole.reduction == "amax" and leaves_the_gpu_idle(problem.whole) and not device.interpreting():
            return "PyTorch spreads so few windows over more of the GPU"
        return None

    def saving(self, problem: Problem) -> float:
        whole = problem.whole
        if whole.reduction == "lp" or pytorch_is_wrong(problem):  # the first is six operators in PyTorch
            return math.inf
        if whole.reduction == "max" and not (whole.contiguous or problem.differentiable):
            return math.inf  # PyTorch finds indices regardless
        rates: tuple[float, float] = SAVING
        if whole.reduction == "mean" and whole.out_pixels == 1 and problem.windows.form != "sliding":
            rates = GLOBAL_MEAN_SAVING if whole.contiguous else CHANNELS_LAST_MEAN_SAVING
        return rates[problem.differentiable] * whole.elements * whole.reach / 2**20

    def host_work(self, problem: Problem, candidate: str) -> Work:
        if not is_kernel(candidate):  # another layout adds a copy at either end
            return Work(problem.differentiable, launches=2 * candidate.endswith(("contiguous", "last")), calls=0)
        offered = chains(problem)
        launches = len(offered[candidate]) - len(next(iter(offered.values())))
        return Work(problem.differentiable, launches, replaced=5 * (problem.whole.reduction == "lp"))

    def may_lower(self, *args: Any) -> bool:
        return self._rank is not None or args[-1] is None

    def lowered(self, problem: Problem, candidate: str, *args: Any) -> Any:
        x, whole, windows = args[0], problem.whole, problem.windows
        aux = whole.aux_dtype if problem.differentiable else None
        # The dtype of `aux` depends on the window's size.
        follows_the_image = aux and windows.form != "sliding" and not all(type(size) is int for size in x.shape[2:])
        if whole.out_dtype != x.dtype or not problem.is_batched or follows_the_image:
            return self.reference(*args)
        if aux and len(chains(problem)[candidate]) > 1:
            candidate = "triton"
        layouts = whole.contiguous, whole.out_contiguous
        return Lowered(self.name, args[1:], candidate, whole.reduction, *layouts, aux, windows.return_indices)(x)

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        whole, windows = problem.whole, problem.windows
        kind = [_described(windows), dtype_name(whole.dtype), "contiguous" * whole.contiguous]
        kind += ["to " + dtype_name(whole.out_dtype)] * (whole.out_dtype != whole.dtype)
        kind += ["unbatched" * (not problem.is_batched), "divisor" * (windows.divisor is not None)]
        kind += ["counted" * whole.counted, "indices" * windows.return_indices, "grad" * problem.differentiable]
        width = f"width ~{near(whole.axes[-1].size)}" if whole.contiguous else ""
        return [*kind, f"{whole.channels} channels", f"~{near(whole.batch * whole.pixels)} pixels", width]

    def made_realistic(self, args: Arguments) -> Arguments:
        if self._read is readers.lp_pool:  # most powers of a negative number are NaN, and odd ones cancel
            args[0].detach().abs_().add_(0.125)
        return args

    def checker(self, problem: Problem, baseline: Candidate, device: torch.device) -> Checker:
        exact = (lambda *args: self.reference(*args[:3], None, None)) if problem.windows.dtype else self.reference
        return Checker(exact, baseline, axis=int(problem.is_batched))


def _described(windows: Windows) -> str:
    def joined(values: Any) -> str:
        return "x".join(map(str, values))

    _, counts, *geometry, adaptive = zip(*windows.axes, strict=True)
    if all(axis.is_whole for axis in windows.axes):
        text = f"global ~{near(math.prod(geometry[0]))}"
    elif any(adaptive):
        text = f"k~{joined(map(near, geometry[0]))} to {joined(counts)}"
    else:
        text = window_text("kspd", geometry)
    return text + f" power {windows.power:g}" * (windows.reduction == "lp")


def _mean(x: Tensor, dim: Any, keepdim: bool, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
    return torch.mean(x, dim, keepdim, dtype=dtype, out=out)


def _amax(x: Tensor, dim: Any, keepdim: bool, out: Tensor | None) -> Tensor:
    return torch.amax(x, dim, keepdim, out=out)


def _ranks(read: Callable[..., Windows], fields: str, after_1d: str = "") -> list[Pool]:
    names = {f"{read.__name__}{rank}d": fields + after_1d * (rank > 1) for rank in (1, 2, 3)}
    return [Pool(name, getattr(F, name), read, fields) for name, fields in names.items()]


MAX_POOL1D, MAX_POOL2D, MAX_POOL3D = _ranks(
    readers.max_pool, "kernel_size stride padding dilation ceil_mode return_indices"
)
AVG_POOL1D, AVG_POOL2D, AVG_POOL3D = _ranks(
    readers.avg_pool, "kernel_size stride padding ceil_mode count_include_pad", after_1d=" divisor_override"
)
LP_POOL1D, LP_POOL2D, LP_POOL3D = _ranks(readers.lp_pool, "norm_type kernel_size stride ceil_mode")
ADAPTIVE_MAX_POOL1D, ADAPTIVE_MAX_POOL2D, ADAPTIVE_MAX_POOL3D = _ranks(
    readers.adaptive_max_pool, "output_size return_indices"
)
ADAPTIVE_AVG_POOL1D, ADAPTIVE_AVG_POOL2D, ADAPTIVE_AVG_POOL3D = _ranks(readers.adaptive_avg_pool, "output_size")
MEAN = Pool("mean", _mean, readers.mean, "dim keepdim dtype out")
AMAX = Pool("amax", _amax, readers.amax, "dim keepdim out")
