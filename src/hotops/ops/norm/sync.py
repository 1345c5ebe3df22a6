"""Batch norm over the joined batch of several ranks.

Every implementation sends what `nn.SyncBatchNorm` sends, so each rank may choose for itself, and none waits in vain.

That is one `all_gather` forward and, if the input needs a gradient, one `all_reduce` backward. To keep their order, a
synchronised norm is never moved past another norm or a parameter. It is neither tuned nor checked on first use.

Batches may differ in size: every value counts the same. A rank with an empty batch takes part in both collectives, and
its parameters' gradients are zeros. Those gradients are each rank's share, for DDP or FSDP2 to combine. In eval mode,
or with one rank, this is an ordinary batch norm. A second derivative raises, as in PyTorch.
"""

from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hotops.ops.core.autograd import Needs, Tensors
from hotops.ops.core.checks import require_floats
from hotops.ops.core.contract import Op
from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm.candidates import Norm
from hotops.ops.norm.geometry import Tiling, folded, natural
from hotops.ops.norm.plan import Problem, problem_of
from hotops.ops.norm.reference import Call
from hotops.ops.norm.schedules import Backward, Pointers, ThreeLaunches
from hotops.runtime.collectives import ALONE, Peers, SyncBatchNormFunction, is_isolated
from hotops.runtime.layouts import in_a_memory_format, next_power_of_two
from hotops.runtime.memory import Buffer
from hotops.runtime.modes import is_awaited, is_plain
from hotops.tuner import state
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.dispatch import Choice
from hotops.tuner.operator import PYTORCH, NoWork
from hotops.tuner.profiling import current_profiling_run

KERNELS = "triton-sync"


class _SyncBatchNorm(Op[tuple[Problem, Peers]]):
    """It is never tuned: ranks meet different problems, and each waits for the others."""

    name, version = "sync_batch_norm", 1
    Args = namedtuple("Args", (*Call._fields, "peers"))  # type: ignore[misc]
    mutates, communicates, keeps_layout = BATCH_NORM.mutates, True, True

    def reference(self, *args: Any) -> Any:
        call = Call(*args[:-1])
        y = _finished(call, _normalized(call, _peers(args)))
        return (y, y) if call.fork else y

    def describe(self, *args: Any) -> str:
        return self.name + Call(*args[:-1]).suffix

    def key(self, *args: Any) -> tuple[Any, ...]:
        return BATCH_NORM.key(*args[:-1]), _peers(args)

    def problem(self, *args: Any) -> tuple[Problem, Peers]:
        call = Call(*args[:-1])
        require_floats(call.x)
        if call.x.dim() > 1 and call.x.numel() == call.x.size(1):
            raise NoWork("this rank has one value per channel")
        return problem_of(call, _laid_as_output), _peers(args)

    def candidates(self, problem: tuple[Problem, Peers]) -> dict[str, Candidate]:
        return {KERNELS: _SyncNorm(Synchronized(*problem)), PYTORCH: self.reference}

    def _settle(self, args: Arguments, backend: str, epoch: int) -> Choice:
        if current_profiling_run():
            raise NoWork("it communicates, so it is not tuned")
        return Choice(KERNELS, "the only kernels", self.candidates(self.problem(*args))[KERNELS], backend, epoch)


def _peers(args: Arguments) -> Peers:
    """The other ranks take no part in this one's runs of a copied model, profiling runs and trials."""
    return ALONE if is_isolated() or current_profiling_run() or state.is_measuring() else args[-1]


def _finished(call: Call, z: Tensor) -> Tensor:
    return call.activated(z if call.residual is None else z + call.residual)


def _laid_as_output(*fields: Any) -> Tensor:
    """Finds PyTorch's strides without communicating."""
    call = Call(*fields)
    return _finished(call, torch.zeros_like(in_a_memory_format(call.x)))


class Synchronized(ThreeLaunches):
    """Batch norm's three steps, with a collective in the middle of the second."""

    def __init__(self, problem: Problem, peers: Peers) -> None:
        matrix = natural(problem)
        is_narrow = matrix.vector * problem.dtype.itemsize < 16
        super().__init__(problem, (is_narrow and folded(problem)) or matrix)
        self.peers = peers
        self.new_stats = Buffer.flat(5 * problem.channels + 1, torch.float32, problem.device)

    def _finish_forward(self, fixed: dict[str, Any], overlap: bool) -> Callable[..., None]:
        from hotops.ops.norm.kernels.forward import normalize, receive_moments, send_moments

        problem, peers, early = self.problem, self.peers, self._overlap
        ranks = {"ranks": peers.size, "ROWS": next_power_of_two(peers.size)}
        send = self.tiling.combination(send_moments, fixed, overlap=overlap)
        receive = self.tiling.combination(receive_moments, ranks, admits=early, cumulative=problem.cumulative)
        elementwise = self._elementwise_tiling(output=True).elementwise(normalize, overlap=early, **self._features)
        new_message = Buffer.flat(2 * problem.channels + 1, torch.float32, problem.device)

        def finish(tensors: Pointers, partials: Tensor, earlier: None, momentum: float, pieces: None) -> None:
            x, residual, *state, stats, y, aux = tensors
            send((partials, message := new_message()))
            receive((peers.gather(message), *state, stats), momentum)
            elementwise((x, residual, None, None, None, None, stats, y, aux), pieces)

        return finish

    def _finish_backward(self, reduction: Tiling, features: dict[str, Any]) -> Backward:
        from hotops.ops.norm.kernels.backward import input_gradient, receive_gradient_sums, send_gradient_sums

        problem, peers, early = self.problem, self.peers, self._overlap
        send = reduction.combination(send_gradient_sums, overlap=early)
        receive = reduction.combination(receive_gradient_sums, admits=early)
        elementwise = self._elementwise_tiling(output=False).elementwise(input_gradient, overlap=early, **features)
        new_pair = Buffer.flat(2 * problem.channels, torch.float32, problem.device)

        def finish(tensors: Pointers, *scalars: Any) -> None:
            *inputs, stats, carried, x_grad, weight_grad, bias_grad, _, partials = tensors
            send((partials, stats, weight_grad, bias_grad, message := new_pair()))
            if x_grad is not None:
                peers.add_up(message)
                receive((message, stats, fit := new_pair()))
                elementwise((*inputs, stats, carried, x_grad, fit, None), *scalars)

        return finish


class _SyncNorm(Norm):
    """Its backward never falls back, and takes no short cut that would leave the other ranks waiting."""

    communicates = True

    def __init__(self, schedule: Synchronized) -> None:
        super().__init__(schedule)
        self._has_third_output = False

    def needs(self, ctx: Any) -> Needs:
        # For the residual's gradient alone, a rank that has not fused the add never reaches its norm.
        if ctx.needs_input_grad[3] and not any(is_awaited(node) for node, _ in ctx.next_functions[:-1]):
            return False, False, False, True, False
        return ctx.needs_input_grad

    def backward(self, saved: Tensors, needs: Needs, *incoming: Any) -> Tensors:  # type: ignore[override]
        (x, weight, stats, aux, _), new_output = saved, self.schedule.new_output
        given = [grad for grad in incoming if grad is not None] or [new_output().zero_()]
        with torch.no_grad():
            readable = [grad if is_plain(grad) else new_output().copy_(grad) for grad in given]
            grads = self.launch_backward(needs, [x], stats, aux, *readable)
        return _first_order_only(grads, x, weight, *given)

    reference_backward = backward  # type: ignore[assignment]


def _normalized(call: Call, peers: Peers) -> Tensor:
    """The reference, up to the residual: PyTorch's own function where that serves, and plain operators elsewhere."""
    x, running_mean, running_var, weight, bias, _, momentum, eps = call[:8]
    for name, vector in zip(call._fields[1:5], call[1:5], strict=True):
        if isinstance(vector, Tensor) and vector.shape != (x.size(1),):
            raise RuntimeError(f"{name} should contain {x.size(1)} elements not {vector.numel()}")
    if call.batches is not None:
        call.batches.add_(1)
    # PyTorch's has no CPU kernels. Given an empty batch of 16-bit values, it sends a message of the wrong size.
    if x.is_cpu or x.numel() == 0 or peers.size == 1:
        return _Portable.apply(x, weight, bias, call, peers)
    if momentum is None and call.batches is not None:
        momentum = 1 / float(call.batches)
    return SyncBatchNormFunction.apply(
        x, weight, bias, running_mean, running_var, eps, momentum, peers.group, peers.size
    )


class _Portable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, peers: Peers) -> Tensor:
        dense = in_a_memory_format(x)
        wide, (pixels, along) = _widened(dense), _axes(x)
        count, mean, squares = _moments(wide, pixels, call.eps, peers)
        _track(call, mean, squares / (count - 1))
        inverse_deviation = torch.rsqrt(squares / count.clamp_min(1) + call.eps)
        ctx.save_for_backward(x, weight, mean, inverse_deviation, count)
        ctx.peers = peers
        z = (wide - mean.view(along)) * _scale(weight, inverse_deviation).view(along)
        return torch.empty_like(dense).copy_(z if bias is None else z + bias.view(along))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation, count = ctx.saved_tensors
        (needs_input, needs_weight, needs_bias), (pixels, along) = ctx.needs_input_grad[:3], _axes(x)
        with torch.no_grad():
            g, centred, x_grad = _widened(grad), _widened(x) - mean.view(along), None
            total, moment = g.sum(pixels), (g * centred).sum(pixels)
            if needs_input:
                ctx.peers.add_up(message := torch.cat([total, moment]))
                intercept, incline = (message / count).chunk(2)
                fit = intercept.view(along) + centred * (incline * inverse_deviation.square()).view(along)
                x_grad = torch.empty_like(in_a_memory_format(x))
                x_grad.copy_((g - fit) * _scale(weight, inverse_deviation).view(along))
            grads = x_grad, moment * inverse_deviation if needs_weight else None, total if needs_bias else None
        return *_first_order_only(grads, x, weight, grad), None, None


def _moments(x: Tensor, pixels: tuple[int, ...], eps: float, peers: Peers) -> tuple[Tensor, Tensor, Tensor]:
    """The count, the mean and the squared deviations of the joined batch. All are zero if that is empty."""
    channels = x.size(1)
    if x.numel():
        variance, mean = torch.var_mean(x, pixels, correction=0)
        message = torch.cat([mean, torch.rsqrt(variance + eps), x.new_full((1,), x.numel() // channels)])
    else:
        message = x.new_zeros(2 * channels + 1)
    means, inverse_deviations, counts = peers.gather(message).split([channels, channels, 1], 1)
    variances = (inverse_deviations.pow(-2) - eps).clamp_min(0).where(counts > 0, 0)
    count = counts.sum()
    mean = (counts / count.clamp_min(1) * means).sum(0)
    return count, mean, (counts * (variances + (means - mean).square())).sum(0)


def _track(call: Call, mean: Tensor, variance: Tensor) -> None:
    momentum: Any = call.momentum
    if momentum is None and call.batches is not None:
        momentum = 1 / call.batches.to(mean.dtype)
    for running, value in (call.running_mean, mean), (call.running_var, variance):
        if running is not None:  # through `data`, as PyTorch's kernels leave the version alone
            running.data.copy_((1 - momentum) * running.to(value.dtype) + momentum * value)


def _scale(weight: Tensor | None, inverse_deviation: Tensor) -> Tensor:
    return inverse_deviation if weight is None else inverse_deviation * weight


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _axes(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those that a channel's values lie along, and the shape in which a vector of channels broadcasts."""
    return (0, *range(2, x.dim())), (-1, *[1] * (x.dim() - 2))


def _first_order_only(grads: Sequence[Tensor | None], *sources: Tensor | None) -> Sequence[Tensor | None]:
    """`grads`, whose derivative by `sources` raises. `once_differentiable` would overlook saved tensors."""
    return _DeadEnd.apply(grads, *sources) if torch.is_grad_enabled() else grads


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: Sequence[Tensor | None], *sources: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("a synchronised batch norm has no second derivative")


SYNC_BATCH_NORM = _SyncBatchNorm()
