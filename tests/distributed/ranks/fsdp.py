"""FSDP2 with an accelerated model, against the same with the stock one."""

from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import hotops
from hotops.rewrite.model import is_accelerated
from tests.distributed.support import ResNet, gradients, loss_of, norms_run, own_images, resnet
from tests.support import DEVICE, assert_close, needs_gpu

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]

UNITS = {
    "root": lambda model: [model],
    "blocks": lambda model: [*model.blocks, model],
    "part of a Sequential": lambda model: [model.blocks, model],
}


def sharded(model, units):
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)
    for unit in UNITS[units](model):
        fully_shard(unit, mesh=mesh)
    return model


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x in batches:
        optimizer.zero_grad()
        loss_of(y := model(x)).backward()
        optimizer.step()
    return y, [each.to_local() for each in (*model.parameters(), *gradients(model))], list(model.buffers())


@pytest.mark.parametrize(
    ("units", "shards_first", "synchronizes"),
    [("root", True, False), ("blocks", False, True), ("part of a Sequential", True, False)],
    ids=str,
)
def test_training_equals_stock(units, shards_first, synchronizes, graphs, launches):
    def build():
        model = resnet("contiguous")
        if units == "part of a Sequential":
            model = nn.Sequential(OrderedDict(model.named_children()))
        return nn.SyncBatchNorm.convert_sync_batchnorm(model) if synchronizes else model

    stock = sharded(build(), units)
    ours = hotops.accelerate(sharded(build(), units)) if shards_first else sharded(hotops.accelerate(build()), units)
    batches = [own_images("contiguous") for _ in range(3)]

    assert_close(train(ours, batches[:1]), train(stock, batches[:1]))
    traced = len(graphs)
    assert_close(train(ours, batches[1:2]), train(stock, batches[1:2]))
    assert norms_run(launches) == (2 * ResNet.NORMS,) * 2
    assert len(graphs) == traced

    del launches[:]
    assert_close(train(hotops.restore(ours), batches[2:]), train(stock, batches[2:]))
    assert launches == []
    assert not any(map(is_accelerated, ours.modules()))


@needs_gpu
@pytest.mark.parametrize("units", ["root", "blocks"])
def test_graphs(units):
    batches = [own_images("contiguous") for _ in range(5)]
    ours = hotops.accelerate(sharded(resnet("contiguous"), units), graphs=True)
    assert_close(train(ours, batches), train(sharded(resnet("contiguous"), units), batches))
