"""The sweep's models, each with a batch and a loss. All have random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet1_0
    mobilenet_v2 mobilenet_v3_large regnet_y_800mf resnet50 resnext50_32x4d shufflenet_v2_x1_0 squeezenet1_1 swin_t
    swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2
""".split()  # noqa: SIM905
TIMM = """
    convmixer_768_32 cspdarknet53 dla34 dpn68 ecaresnet26t ese_vovnet19b_dw ghostnet_100 hrnet_w18_small
    legacy_xception levit_128s mixnet_s mobilevit_xxs nf_resnet26 repvgg_a0 res2net50_26w_4s resnest14d resnetv2_50
    rexnet_100 selecsls42 skresnet18
""".split()  # noqa: SIM905
SIDES = {"inception_v3": 299, "legacy_xception": 299, "mobilevit_xxs": 256}
LARGE = """
    convmixer_768_32 convnext_tiny cspdarknet53 densenet121 dpn68 ecaresnet26t efficientnet_v2_s inception_v3
    legacy_xception maxvit_t nf_resnet26 res2net50_26w_4s resnest14d resnet50 resnetv2_50 resnext50_32x4d swin_t
    swin_v2_t vgg11_bn wide_resnet50_2 RegNet ResNet
""".split()  # noqa: SIM905
"""They get half of the usual batch of 256, so that several fit on a GPU at once."""
FIXED_SIZE = "inception_v3", "levit_128s", "maxvit_t", "vit_b_32"


def _call(model: nn.Module, images: Tensor) -> Any:
    return model(images)


@dataclass(frozen=True)
class Subject:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]
    """For the CPU."""
    call: Callable[[nn.Module, Tensor], Any] = _call


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        steps = list(zip(widths, widths[1:], strict=False))  # noqa: RUF007
        self.first, self.last = self.block(1, widths[0]), nn.Conv3d(widths[0], 4, 1)
        self.downs = nn.ModuleList(nn.Sequential(nn.MaxPool3d(2), self.block(*step)) for step in steps)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(steps))
        self.merges = nn.ModuleList(self.block(2 * narrow, narrow) for narrow, _ in reversed(steps))

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        def layer(inputs: int) -> list[nn.Module]:
            return [nn.Conv3d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.LeakyReLU()]

        return nn.Sequential(*layer(inputs), *layer(outputs))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.first(x)]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.last(x)


def _torchvision(name: str, **options: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _transformers(family: str) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=1000)
    return getattr(transformers, f"{family}ForImageClassification")(config)


def _faster_rcnn() -> nn.Module:
    """With frozen batch norms and a frozen stem, as it is built for pretrained weights."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    for name, buffer in backbone.named_buffers():
        if name.endswith("bn3.weight"):  # frozen norms do not normalise, so random blocks would grow without bound
            buffer.fill_(0.1)
    return FasterRCNN(
        backbone, 91, **({} if torch.cuda.is_available() else {"min_size": 96, "box_batch_size_per_image": 8})
    )


def _detect(model: nn.Module, images: Tensor) -> Any:
    height, width = images.shape[-2:]
    boxes = images.new_tensor([[0.1, 0.2, 0.6, 0.7], [0.4, 0.1, 0.9, 0.5]]) * images.new_tensor([width, height] * 2)
    labels = torch.tensor([1, 7], device=images.device)
    return model(list(images), [{"boxes": boxes, "labels": labels} for _ in images])


def _classifier(name: str, build: Callable[[], nn.Module]) -> Subject:
    side = SIDES.get(name, 224)
    return Subject(
        build, (128 if name in LARGE else 256, 3, side, side), (4, 3, *[side if name in FIXED_SIZE else 96] * 2)
    )


def subjects() -> dict[str, Subject]:
    options = {name: {"init_weights": True} for name in ("googlenet", "inception_v3")}
    deeplab = partial(_torchvision, "deeplabv3_resnet50", weights_backbone=None)
    return {
        "faster_rcnn": Subject(_faster_rcnn, (4, 3, 800, 1216), (2, 3, 96, 128), _detect),
        **{name: _classifier(name, partial(_torchvision, name, **options.get(name, {}))) for name in TORCHVISION},
        "deeplabv3": Subject(deeplab, (8, 3, 513, 513), (4, 3, 65, 65)),
        "r3d_18": Subject(partial(_torchvision, "r3d_18"), (32, 3, 16, 112, 112), (2, 3, 8, 32, 32)),
        "unet3d": Subject(UNet3d, (2, 1, 128, 128, 128), (2, 1, 16, 16, 16)),
        **{f"timm:{name}": _classifier(name, partial(_timm, name)) for name in TIMM},
        **{f"hf:{name}": _classifier(name, partial(_transformers, name)) for name in ("ResNet", "RegNet")},
    }


def loss_of(outputs: list[Tensor]) -> Tensor:
    """Losses are taken as they are, and anything else as scores for each class."""

    def term(output: Tensor) -> Tensor:
        if output.dim() == 0:
            return output
        count, classes, *pixels = output.shape
        labels = torch.arange(count, device=output.device) % classes
        return F.cross_entropy(output, labels.view(-1, *[1] * len(pixels)).expand(count, *pixels))

    return sum(map(term, outputs[1:]), term(outputs[0]))
