"""PyTorch's own samples and error inputs. A seeded share of the samples runs, or on a GPU with `TEST_ALL=1` all."""

import functools
import inspect
import random
import sys
import unittest
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import hotops
import hotops.functional as H
from hotops.ops.pool.windows import spatial_rank
from hotops.tuner.arguments import differentiable, map_tensors, tensors
from hotops.tuner.checking import tolerance
from tests.ops.convolving import LAYOUTS, assert_convolves
from tests.ops.normalizing import assert_normalizes
from tests.sampling import EVERYTHING
from tests.support import DEVICE, outcome

pytestmark = pytest.mark.usefixtures("triton_backend")

PRODUCTS = ["linear", "matmul", "mm", "addmm", "bmm"]
APART = (
    "batch_norm",
    "conv",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "lp_pool",
    "scaled_mm",
    *PRODUCTS,
)  # op_db has no Lp pooling
NAMES = [name for name in H.__all__ if not name.startswith(APART)]
CONVOLUTIONS = ["conv1d", "conv2d", "conv3d"]
IN_FULL = EVERYTHING and DEVICE.type == "cuda"
SHARE = 8 if EVERYTHING else 4
SHARDS = 6 if IN_FULL else 1
"""Max pooling has thousands of samples, which are divided so that they compile on many cores."""


@functools.cache
def info(name):
    # PyTorch's test utilities import it for a base class that the samples do not use.
    sys.modules.setdefault("expecttest", SimpleNamespace(TestCase=unittest.TestCase))
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze these flags for all later tests
        from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name.removeprefix("nn.functional.") == name and not op.variant_test_name)


def samples(name, dtype, shard):
    found = [
        (each.input, each.args, each.kwargs) for each in info(name).reference_inputs(DEVICE, dtype, requires_grad=True)
    ]
    if name in ("mean", "amax"):  # the other reductions have no kernel
        found = [each for each in found if spatial_rank(each[0].dim(), each[2].get("dim"))]
    if not IN_FULL:
        return random.Random(name).sample(found, min(SHARE, len(found)))
    # Neighbouring samples share a kernel.
    return (
        found[len(found) * shard // SHARDS : len(found) * (shard + 1) // SHARDS]
        if name.startswith("max_pool")
        else found
    )


def channels_last(name, tensor):
    axis = tensor.dim() - 1 - int(name[-2]) if "pool" in name else 1
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis) if tensor.dim() > 2 else tensor


@pytest.mark.grid
@pytest.mark.parametrize("layout", [lambda _, tensor: tensor, channels_last], ids=["as given", "channels-last"])
@pytest.mark.parametrize(
    ("name", "dtype", "shard"),
    [
        (name, dtype, shard)
        for name in NAMES
        for dtype in [torch.float32] + [torch.bfloat16] * (DEVICE.type == "cuda" and not name.startswith("max_pool"))
        for shard in range(SHARDS if name.startswith("max_pool") else 1)
    ],
    ids=str,
)
def test_samples(name, dtype, shard, layout, launches):
    for given, args, kwargs in samples(name, dtype, shard):
        given, where = map_tensors(functools.partial(layout, name), given), f"{args}, {kwargs}"
        wide = map_tensors(lambda tensor: tensor.cpu().double().contiguous(), given)
        launches.clear()
        ours, stock, exact = (
            list(tensors(function(input, *args, **kwargs)).values())
            for function, input in ((getattr(H, name), given), (info(name).op, given), (info(name).op, wide))
        )
        assert bool(launches) == bool(stock[0].numel()), where
        assert [(each.dtype, each.stride()) for each in ours] == [(each.dtype, each.stride()) for each in stock], where

        grad = torch.randn_like(ours[0])
        ours += torch.autograd.grad(ours[0], list(differentiable(given).values()), grad)
        exact += torch.autograd.grad(exact[0], list(differentiable(wide).values()), grad.cpu().double())
        for found, truth in zip(ours, exact, strict=True):
            torch.testing.assert_close(found.cpu(), truth.to(found.dtype), msg=lambda text, at=where: f"{at}: {text}")


@pytest.mark.grid
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32] + [torch.bfloat16] * (DEVICE.type == "cuda"), ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_grouped_samples(name, dtype, layout, launches):
    function, calls = getattr(H, name), []
    for sample in info(name).reference_inputs(DEVICE, dtype, requires_grad=True):
        bound = inspect.signature(function).bind(sample.input, *sample.args, **sample.kwargs)
        bound.apply_defaults()
        calls += [bound.args] * (bound.arguments["groups"] > 1)
    assert calls
    for x, *rest in calls if IN_FULL else random.Random(name).sample(calls, min(3, len(calls))):
        launches.clear()
        assert_convolves(function, (LAYOUTS[layout](x), *rest))
        assert launches


@pytest.mark.grid
@pytest.mark.parametrize("layout", [lambda _, tensor: tensor, channels_last], ids=["as given", "channels-last"])
@pytest.mark.parametrize("dtype", [torch.float32] + [torch.bfloat16] * (DEVICE.type == "cuda"), ids=str)
def test_batch_norm_samples(dtype, layout, launches):
    def results(function, args, kwargs, grad):
        y = function(*args, **kwargs)
        leaves = list(differentiable((args, kwargs)).values())
        return y, *torch.autograd.grad(y, leaves, grad.to(y)), *tensors(args[1:3]).values()

    for sample in info("batch_norm").reference_inputs(DEVICE, dtype, requires_grad=True):
        call = map_tensors(functools.partial(layout, "batch_norm"), ((sample.input, *sample.args), sample.kwargs))
        grad = torch.randn_like(sample.input)
        stock, wide = map_tensors(torch.clone, call), map_tensors(lambda tensor: tensor.cpu().double(), call)
        if isinstance(expected := outcome(results, F.batch_norm, *stock, grad), Exception):
            assert str(outcome(results, H.batch_norm, *call, grad)) == str(expected)
            continue
        launches.clear()
        ours, exact = results(H.batch_norm, *call, grad), results(F.batch_norm, *wide, grad)
        assert bool(launches) == bool(grad.numel()), sample
        assert (ours[0].dtype, ours[0].stride()) == (expected[0].dtype, expected[0].stride()), sample
        for found, truth in zip(ours, exact, strict=True):
            torch.testing.assert_close(found.cpu(), truth.to(found.dtype), msg=lambda text, at=sample: f"{at}: {text}")


@pytest.mark.parametrize("dtype", [torch.float32] + [torch.bfloat16] * (DEVICE.type == "cuda"), ids=str)
def test_layer_norm_samples(dtype, launches):
    for sample in info("layer_norm").reference_inputs(DEVICE, dtype, requires_grad=True):
        launches.clear()
        assert_normalizes((sample.input, *sample.args), **sample.kwargs)
        assert bool(launches) == bool(sample.input.numel()), sample


@pytest.mark.parametrize("name", PRODUCTS)
def test_product_samples(name, launches):
    """All of them. Those that the kernels refuse must get PyTorch's result under the default backend."""

    def results(function, args, kwargs, grad=None):
        y = function(*args, **kwargs)
        grad = torch.randn_like(y) if grad is None else grad.to(y)
        return grad, y, *torch.autograd.grad(y, list(differentiable((args, kwargs)).values()), grad)

    calls = [
        ((each.input, *each.args), each.kwargs)
        for each in info(name).reference_inputs(DEVICE, torch.float32, requires_grad=True)
    ]
    if name == "addmm":  # none of whose samples adds a vector
        calls += [((b.new_ones(b.shape[1]).requires_grad_(), a, b), {}) for (_, a, b), _ in calls]
    for call in calls:
        grad, *stock = results(info(name).op, *call)
        exact = results(info(name).op, *map_tensors(lambda tensor: tensor.cpu().double(), call), grad)
        try:
            ours = results(getattr(H, name), *call, grad)
        except NotImplementedError:
            with hotops.backend("auto"):
                ours = results(getattr(H, name), *call, grad)
        assert ours[1].stride() == stock[0].stride(), call
        for found, usual, truth in zip(ours[1:], stock, exact[1:], strict=True):
            error, pytorch_error = ((each.cpu() - truth).norm() / (truth.norm() + 1e-300) for each in (found, usual))
            assert (found.shape, found.dtype) == (usual.shape, usual.dtype), call
            assert error <= tolerance(pytorch_error, found.dtype), call
    assert "multiply" in launches


@pytest.mark.parametrize("name", [name for name in NAMES + CONVOLUTIONS if name != "stack"])
def test_error_inputs(name):
    errors = list(info(name).error_inputs(str(DEVICE)))
    assert errors
    for error in errors:
        call = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex or None) as raised:
            getattr(H, name)(call.input, *call.args, **call.kwargs)
        assert "has no kernel" not in str(raised.value)
