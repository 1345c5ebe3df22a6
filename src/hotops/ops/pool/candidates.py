"""Pooling's candidates: chains of kernel passes, and compositions of PyTorch's operators."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.autograd import Implementation, Needs, Tensors
from hotops.ops.core.contract import BY_NAME
from hotops.ops.core.library import Lowering
from hotops.ops.pool.plan import Layout, Pass, Problem, chains
from hotops.runtime.launch import Launch
from hotops.runtime.layouts import Shape, contiguous_view, dense_strides, exactly_dense, new_dense, with_strides
from hotops.runtime.lazy import cached_property
from hotops.runtime.memory import Buffer
from hotops.tuner.arguments import Candidate
from hotops.tuner.dispatch import MAX_CHOICES
from hotops.tuner.operator import PYTORCH


def kernel_chains(problem: Problem) -> "dict[str, Chain]":
    return {name: Chain(problem, jobs, unrolled=name != "triton-loops") for name, jobs in chains(problem).items()}


class _Stage:
    """A pass with its buffers and launches."""

    def __init__(self, job: Pass, unrolled: bool, input: Layout | None, output: Layout | None) -> None:
        self.job, self._unrolled = job, unrolled and job.fits_patches
        flat_input, flat_output = _flat(job, job.pixels, job.contiguous), _flat(job, job.out_pixels, job.out_contiguous)
        self.new_input = Buffer(*(input or flat_input), job.dtype, job.device)
        self.new_output = Buffer(*(output or flat_output), job.out_dtype, job.device)
        self.new_aux = Buffer(*flat_output, job.aux_dtype, job.device) if job.aux_dtype else None

    @cached_property
    def forward(self) -> Launch:
        from hotops.ops.pool import launches

        return launches.forward(self.job, self._unrolled)

    @cached_property
    def backward(self) -> Launch:
        from hotops.ops.pool import launches

        return launches.backward(self.job, self._unrolled)


class Chain(Implementation):
    """It saves the input for "lp" and "amax", the output for "amax", and each stage's `aux`."""

    def __init__(self, problem: Problem, jobs: list[Pass], unrolled: bool) -> None:
        self.problem, self.differentiable = problem, problem.differentiable
        self.stages = [
            _Stage(
                job, unrolled, problem.input if job is jobs[0] else None, problem.output if job is jobs[-1] else None
            )
            for job in jobs
        ]
        wanted = problem.windows.return_indices
        self._new_indices = Buffer(*problem.output, torch.int64, problem.whole.device) if wanted else None
        self._saves_input, self._saves_output = _saves(problem.whole.reduction)

    def __call__(self, x: Tensor, *_: object) -> Any:
        return self.apply(x)

    def forward(self, x: Tensor) -> tuple[Any, Tensors]:
        y, saved = with_strides(x, self.problem.input.strides), [x if self._saves_input else None, None]
        indices = self._new_indices() if self._new_indices else None
        for stage in self.stages:
            source, y = y, stage.new_output()
            aux = stage.new_aux() if self.differentiable and stage.new_aux else None
            stage.forward((source, y, aux, indices))
            saved.append(aux)
        if self._saves_output:
            saved[1] = y
        return y if indices is None else (y, indices), saved

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor, _: None = None) -> Tensors:
        problem, (x, y, *aux_values) = self.problem, saved
        grad = with_strides(grad, problem.output.strides)
        if x is not None:
            x, y = with_strides(x, problem.input.strides), y if y is None else with_strides(y, problem.output.strides)
        for stage in reversed(self.stages):
            aux, source, grad = aux_values.pop(), grad, stage.new_input()
            if stage.new_aux:
                aux = with_strides(aux, stage.new_aux.strides)
            stage.backward((source, aux, x, y, grad))
        return (grad,)

    def reference_backward(self, saved: Tensors, needs: Needs, grad: Tensor, _: None = None) -> Tensors:
        """In float32. Autograd casts it to the input's dtype."""
        problem, (x, _y, *aux_values), grad = self.problem, saved, grad.float()
        if problem.whole.reduction == "max":  # whose input is not saved
            grad = grad.reshape(aux_values[-1].shape)
            for stage, taps in zip(self.stages[::-1], aux_values[::-1], strict=True):
                zeros = torch.zeros((*taps.shape[:2], stage.job.pixels), dtype=torch.float32, device=taps.device)
                grad = zeros.scatter_add(2, _indices(stage.job, taps), grad)
            grad = grad.view(problem.input.shape)
            return (grad if problem.whole.contiguous else _made_channels_last(grad, int(problem.is_batched)),)

        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            if x is None:  # a mean's gradient does not depend on it
                x = torch.zeros(problem.input.shape, device=problem.whole.device, requires_grad=True)
            x = contiguous_view(x.float())  # never the user's own tensor, whose hooks would run twice
            return torch.autograd.grad(problem.reference(x), x, grad.contiguous(), create_graph=create_graph)


@dataclass(frozen=True)
class Lowered(Lowering, called="pool"):
    """Its results are the output, any indices and any `aux`.

    A compiler must know the size of all that backward gets, for any batch. So `aux` is written in one stage.
    """

    operator: str
    arguments: tuple[Any, ...]
    candidate: str
    reduction: str
    contiguous: bool
    out_contiguous: bool
    aux: torch.dtype | None
    indices: bool

    @property
    def outputs(self) -> int:  # type: ignore[override]
        return 1 + self.indices

    def compute(self, x: Tensor) -> list[Tensor]:
        outputs, saved = _chain(self.text, x.shape, x.dtype, x.device).forward(x)
        results = [exactly_dense(each, self.out_contiguous) for each in (outputs if self.indices else [outputs])]
        return [*results, saved[-1].as_strided((saved[-1].numel(),), (1,))] if self.aux else results

    def meta(self, x: Tensor) -> list[Tensor]:
        result = BY_NAME[self.operator].reference(x, *self.arguments)
        shape = (result[0] if self.indices else result).shape
        results = [new_dense(x, shape, self.out_contiguous, dtype) for dtype in (x.dtype, torch.int64)[: self.outputs]]
        return [*results, x.new_empty(results[0].numel(), dtype=self.aux)] if self.aux else results

    def saved(self, inputs: Tensors, results: list[Tensor]) -> Tensors:
        input, output = _saves(self.reduction)
        return inputs[0] if input else None, results[0] if output else None, results[-1] if self.aux else None

    def backward(self, saved: Tensors, needs: Needs, grad: Tensor, _: None = None) -> Tensors:
        return super().backward(saved, needs, exactly_dense(grad, self.out_contiguous))

    def compute_gradients(self, shape: Shape, saved: Tensors, needs: Needs, grad: Tensor) -> list[Tensor]:
        chain, (x, y, aux) = _chain(self.text, shape, grad.dtype, grad.device), saved
        aux_values = [(new := stage.new_aux) and aux.as_strided(new.shape, new.strides) for stage in chain.stages]
        return [exactly_dense(chain.backward((x, y, *aux_values), needs, grad)[0], self.contiguous)]

    def meta_gradients(self, shape: Shape, saved: Tensors, needs: Needs, grad: Tensor) -> list[Tensor]:
        return [new_dense(grad, shape, self.contiguous)]


@functools.lru_cache(MAX_CHOICES)
def _chain(text: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Chain:
    form = Lowered.parse(text)
    x = torch.empty_strided(shape, dense_strides(shape, form.contiguous), dtype=dtype, device=device)
    with torch.autocast(device.type, enabled=False):
        offered = kernel_chains(BY_NAME[form.operator].problem(x, *form.arguments))
    chain = offered.get(form.candidate, offered["triton"])
    chain.differentiable = form.aux is not None
    return chain


def compositions(problem: Problem, reference: Candidate) -> dict[str, Candidate]:
    def through(relayout: Callable[[Tensor], Tensor]) -> Candidate:
        return partial(_restrided, lambda x, *rest: reference(relayout(x), *rest), strides)

    whole, windows, strides = problem.whole, problem.windows, problem.output.strides
    found = {PYTORCH: through(contiguous_view) if pytorch_is_wrong(problem) else reference}
    if whole.device.type == "cpu" and problem.is_batched and len(windows.axes) > 1:
        if not whole.contiguous:
            found[f"{PYTORCH}-contiguous"] = through(contiguous_view)
        elif len(windows.axes) == 2 or not _indices_matter(problem):  # in 3-D, the CPU's indices for -inf are wrong too
            layout = torch.channels_last if len(windows.axes) == 2 else torch.channels_last_3d
            found[f"{PYTORCH}-channels-last"] = through(partial(Tensor.contiguous, memory_format=layout))
    is_global_average = (windows.reduction, windows.form) == ("mean", "sliding") and all(
        axis.is_whole for axis in windows.axes
    )
    if is_global_average and windows.divisor is None and whole.dtype == whole.out_dtype:
        axes = tuple(range(-len(windows.axes), 0))
        found[f"{PYTORCH}-mean"] = partial(_restrided, lambda x, *_: x.mean(axes, keepdim=True), strides)
    return found


def pytorch_is_wrong(problem: Problem) -> bool:
    """PyTorch's channels-last GPU kernels have two faults that its contiguous ones have not.

    A window that is all -inf gets the index 0, and a padded mean's gradient lands on the wrong pixels.
    """
    whole, windows = problem.whole, problem.windows
    if whole.device.type == "cpu" or problem.is_contiguous:
        return False
    return _indices_matter(problem) or (problem.differentiable and any(axis.padding for axis in windows.axes))


def _indices_matter(problem: Problem) -> bool:
    return problem.whole.reduction == "max" and (problem.differentiable or problem.windows.return_indices)


def _restrided(run: Callable[..., Any], strides: Shape, *args: Any) -> Any:
    def restride(output: Tensor) -> Tensor:
        if output.stride() == strides:
            return output
        return output.new_empty_strided(output.shape, strides).copy_(output)

    outputs = run(*args)
    return restride(outputs) if isinstance(outputs, Tensor) else tuple(map(restride, outputs))


def _saves(reduction: str) -> tuple[bool, bool]:
    """Whether backward reads the input, and the output."""
    return reduction in ("lp", "amax"), reduction == "amax"


def _flat(job: Pass, pixels: int, contiguous: bool) -> Layout:
    shape = job.batch, job.channels, pixels
    return Layout(shape, dense_strides(shape, contiguous))


def _made_channels_last(tensor: Tensor, channels: int) -> Tensor:
    order = [axis for axis in range(tensor.dim()) if axis != channels] + [channels]
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])


def _indices(job: Pass, taps: Tensor) -> Tensor:
    """From the tap of each window to its place in the plane."""
    taps, window = taps.long(), torch.arange(job.out_pixels, device=taps.device)
    place, step = torch.zeros_like(window), 1
    for axis in reversed(job.axes):
        own = window % axis.windows
        start = own * axis.size // axis.windows if axis.adaptive else own * axis.stride - axis.padding
        place = place + (start + taps % axis.kernel * axis.dilation) * step
        taps, window, step = taps // axis.kernel, window // axis.windows, step * axis.size
    return place
