"""A grouped convolution in inference, with the batch norm and the activation after it as its kernel's epilogue.

It has no results of its own, and runs the forward pass's candidate. If that is the vendor's, its steps run apart.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch import Tensor

from hotops.ops.conv import CONV1D, CONV2D, CONV3D, Conv
from hotops.ops.conv.candidates import Convolution
from hotops.ops.conv.plan import Epilogue, Whole
from hotops.ops.conv.tiles import DEFAULT_BANDED_TAPS
from hotops.ops.core.activations import ACTIVATIONS
from hotops.ops.core.checks import require, wanted_gradients
from hotops.ops.core.contract import APART, Fusion, Op
from hotops.ops.core.convolution.per_pass import ConvPerPass
from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm.reference import Call
from hotops.ops.pointwise import POINTWISE
from hotops.runtime.modes import any_autocast, autocast_dtype, convolution_switches
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.dispatch import Choice, Guarded, Parts
from hotops.tuner.host_cost import Work
from hotops.tuner.profiling import current_profiling_run
from hotops.tuner.scratch import spread_channels
from hotops.tuner.task import is_kernel

TENSORS = 7
MAX_GROUP = 64
"""Output channels. The tile for more has no registers to spare."""


class Args(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    running_mean: Tensor | None
    """None where there is no norm."""
    running_var: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    activation: str = ""
    slope: float = 0.01
    eps: float = 0.0
    frozen: str = ""
    region: str = ""
    """The pointwise program that an activation has when it runs apart. With none, it is left to PyTorch."""

    @property
    def operator(self) -> Conv:
        return CONV1D if self.weight.dim() == 3 else CONV3D if self.weight.dim() == 5 else CONV2D

    @property
    def convolution(self) -> Arguments:
        return self.x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups

    def norm_of(self, z: Tensor) -> Call:
        vectors = self.running_mean, self.running_var, self.norm_weight, self.norm_bias
        return Call(z, *vectors, False, 0.0, self.eps, self.activation, None, None, False, self.slope, self.frozen)


class _FusedConv(Fusion[Whole], ConvPerPass[Whole]):
    name, Args, keeps_layout = "conv_epilogue", Args, True
    rest = slice(TENSORS, None)

    def reference(self, *args: Any) -> Any:
        return self.apart(*args, through=lambda operator: operator.reference)

    def apart(self, *args: Any, through: Callable[[Op[Any]], Candidate] = lambda operator: operator) -> Any:
        call = Args(*args)
        z = through(call.operator)(*call.convolution)
        if call.running_mean is not None:
            return through(BATCH_NORM)(*call.norm_of(z))
        if call.region:
            return through(POINTWISE)([z], call.region, (), (), ("x0",))[0]
        return ACTIVATIONS[call.activation](z, call.slope)

    def describe(self, *args: Any) -> str:
        call = Args(*args)
        steps = call.operator.name, "batch_norm" * (call.running_mean is not None), call.activation
        return "+".join(filter(None, steps))

    def guarded(self, args: Arguments) -> Guarded:
        absent, autocast = [each is None for each in args[2:TENSORS]], any_autocast() and autocast_dtype(args[0])
        # `repr` takes lists, and tells 2 from 2.0, which PyTorch refuses.
        settings = repr((absent, args[TENSORS:])), autocast, convolution_switches()
        return [each for each in args[:TENSORS] if each is not None], settings

    def problem(self, *args: Any) -> Whole:
        call = Args(*args)
        whole = call.operator.problem(*call.convolution)
        geometry, shape = whole.problem.geometry, whole.problem.geometry.output_shape
        require(not any(wanted_gradients(*args[:TENSORS])), "they are fused only where no gradient is needed")
        # With one pixel, each of PyTorch's operators has its own rule for strides.
        require(whole.preparation.is_batched and math.prod(shape[2:]) > 1, "the output has no batch, or one pixel")
        require(geometry.group_out <= MAX_GROUP, f"a group has more than {MAX_GROUP} outputs")
        is_matrix = not geometry.is_depthwise or geometry.taps >= DEFAULT_BANDED_TAPS
        require(call.activation != "gelu" or not is_matrix, "the matrix kernels have no registers for an exact GELU")
        require(isinstance(call.slope, int | float), "the slope is unusual")
        if call.running_mean is not None:
            z = call.x.new_empty_strided(shape, geometry.strides(shape), dtype=geometry.dtype)
            norm = BATCH_NORM.problem(*call.norm_of(z))
            require((norm.out_dtype, norm.strides) == (z.dtype, z.stride()), "the norm changes the dtype or the layout")
        dtypes = tuple(each if each is None else each.dtype for each in args[3:TENSORS])
        epilogue = Epilogue(dtypes, float(call.eps), call.activation, float(call.slope), geometry.dtype.itemsize == 4)
        return whole._replace(problem=replace(whole.problem, epilogue=epilogue))

    def parts(self, whole: Whole, args: Arguments) -> Parts:
        call = Args(*args)
        return call.operator.parts(whole, call.convolution)

    def candidates_by_role(self, whole: Whole) -> dict[str, dict[str, Candidate]]:
        return CONV2D.candidates_by_role(whole)

    def assembled(self, whole: Whole, runs: dict[str, Candidate]) -> Candidate:
        convolve = cast(Convolution, runs["forward"]).followed_by(whole.problem.epilogue)
        return lambda *args: convolve(*whole.preparation(*args[:3]), norm=args[3:TENSORS])

    def host_work(self, whole: Whole, candidate: str) -> Work:
        return Work(replaced=1)

    def made_realistic(self, args: Arguments) -> Arguments:
        spread_channels([], Args(*args).running_var)
        return args

    def _settle(self, args: Arguments, backend: str, epoch: int) -> Choice:
        if current_profiling_run():  # it should meet each step, as the vendor's convolution may win
            return Choice(APART, "a profiling run", self.apart, backend)
        choice = super()._settle(args, backend, epoch)
        is_fused = is_kernel(choice.name) and is_kernel(choice.replay or choice.name)
        return choice if is_fused else Choice(APART, choice.reason, self.apart, backend, choice.epoch)


FUSED_CONV = _FusedConv()
