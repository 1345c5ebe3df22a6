"""What data-parallel training puts around a model, and inside it."""

import sys

from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, whose own `forward` only communicates."""
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def sharded_units(model: nn.Module) -> list[nn.Module]:
    """The modules below `model` that were given to `fully_shard`. Its hooks break the graph around each."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and not needed unless the program has
    return [each for each in model.modules() if each is not model and isinstance(each, fsdp.FSDPModule)] if fsdp else []
