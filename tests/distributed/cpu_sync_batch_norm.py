"""Lets PyTorch's own `nn.SyncBatchNorm`, and its autograd function, run on the CPU. Only the arithmetic is ours."""

import torch
from torch import nn

from hotops.runtime import patches


def allow(monkeypatch):
    code = nn.SyncBatchNorm.forward.__code__
    assert "hpu" in code.co_consts  # one of the devices that it accepts
    constants = tuple("cpu" if each == "hpu" else each for each in code.co_consts)
    monkeypatch.setattr(nn.SyncBatchNorm.forward, "__code__", code.replace(co_consts=constants))
    monkeypatch.setattr(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)
    functions = stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt
    names = {f"batch_norm_{function.__name__}" for function in functions}
    monkeypatch.setattr(patches, "TORCH_OPERATORS", patches.TORCH_OPERATORS - names)  # they stand for PyTorch's own
    for function in functions:
        monkeypatch.setattr(torch, f"batch_norm_{function.__name__}", function)


def rows(x):
    return x.movedim(1, -1).flatten(0, -2).float()


def like(x, values):
    result = torch.empty_like(x)
    result.movedim(1, -1).copy_(values.view(x.movedim(1, -1).shape))
    return result


def stats(x, eps):
    if torch.overrides.has_torch_function((x,)):
        return torch.overrides.handle_torch_function(STATS, (x,), x, eps)
    return rows(x).mean(0), (rows(x).var(0, correction=0) + eps).rsqrt()


def gather_stats_with_counts(x, means, inverse_deviations, running_mean, running_var, momentum, eps, counts):
    shares = counts / counts.sum()
    mean = shares @ means
    variance = shares @ (inverse_deviations**-2 - eps + (means - mean) ** 2)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, inverse_deviation, eps):
    return like(x, (rows(x) - mean) * inverse_deviation * weight + bias)


def backward_reduce(grad, x, mean, inverse_deviation, weight, *needs):
    total, moment = rows(grad).sum(0), (rows(grad) * (rows(x) - mean)).sum(0)
    return total, moment, moment * inverse_deviation, total


def backward_elemt(grad, x, mean, inverse_deviation, weight, total, moment, counts):
    fit = (total + (rows(x) - mean) * inverse_deviation**2 * moment) / counts.sum()
    return like(x, (rows(grad) - fit) * inverse_deviation * weight)


STATS = torch.batch_norm_stats
