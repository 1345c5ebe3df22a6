"""What data-parallel training puts around a model, and inside it."""

import sys

from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, whose own `forward` only communicates."""
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def sharded_units(model: nn.Module) -> list[nn.Module]:
    """The modules below `model` that `fully_shard`'s hooks cut off from its graph.

    Dynamo gives up on a loop that breaks the graph, so a `Sequential` with one sharded member loses them all.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and not needed unless the program has
    if fsdp is None:
        return []

    def holds_shards(module: nn.Module) -> bool:
        return any(isinstance(each, fsdp.FSDPModule) for each in module.modules())

    units: list[nn.Module] = []
    for parent in model.modules():
        is_broken_loop = isinstance(parent, nn.Sequential) and any(map(holds_shards, parent.children()))
        units += [child for child in parent.children() if is_broken_loop or isinstance(child, fsdp.FSDPModule)]
    return units
