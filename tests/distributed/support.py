"""What the files in `ranks/` share. Both ranks draw the same numbers, and each takes its part of a batch."""

import torch
import torch.distributed as dist
from torch import nn

from tests.support import DEVICE

FORMATS = {"channels-last": torch.channels_last, "contiguous": torch.contiguous_format}
SYNC_FORWARD = ["partial_moments", "send_moments", "receive_moments", "normalize"]
SYNC_BACKWARD = ["partial_gradient_sums", "send_gradient_sums", "receive_gradient_sums", "input_gradient"]


def mine(joined, sizes):
    return joined.split(list(sizes))[dist.get_rank()]


def summed(tensor):
    total = tensor.detach().to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def own_images(layout, batch=2):
    """Each rank's differ."""
    return mine(torch.randn(2 * batch, 3, 8, 8), (batch, batch)).to(DEVICE).contiguous(memory_format=FORMATS[layout])


class Residual(nn.Module):
    """As in torchvision, the shortcut's norm runs after the branch's."""

    def __init__(self, projects):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.shortcut = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)) if projects else nn.Identity()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += self.shortcut(x)
        return self.relu(out)


class ResNet(nn.Module):
    NORMS = 4

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.blocks = nn.Sequential(Residual(projects=True), Residual(projects=False))
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def resnet(layout="channels-last"):
    torch.manual_seed(0)
    return ResNet().to(DEVICE, memory_format=FORMATS[layout])


def loss_of(output):
    """A sum over images, so that the ranks' losses add up to the joined batch's."""
    return output.to(torch.promote_types(output.dtype, torch.float32)).sin().sum() / 100


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def norms_run(launches):
    """How many norms have had kernels, forward and backward. Each sweeps once."""
    sweeps = ("normalize", "forward_by_columns"), ("input_gradient", "backward_by_columns")
    return tuple(sum(name in kernels for name in launches) for kernels in sweeps)
