"""Each recipe of the manual runs as it is printed, with hotops and without."""

import copy
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hotops
from hotops.rewrite import backend
from tests.support import DEVICE, NET_BACKWARD, NET_FORWARD, ROOT, Block, Net, assert_close, images

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]

RECIPES = dict(re.findall(r"## (.+)\n+```python\n([^#](?:.|\n)*?)```", (ROOT / "docs/recipes.md").read_text("utf-8")))
NO_HOTOPS = SimpleNamespace(accelerate=lambda model: model)


def follow(code, **given):
    """What the code leaves in its names without hotops, and with it."""
    for library in (NO_HOTOPS, hotops):
        torch.manual_seed(1)
        names = {"torch": torch, "hotops": library, **copy.deepcopy(given)}
        exec(code, names)
        yield SimpleNamespace(**names)


def gradients(model):
    return [each.grad for each in model.parameters()]


def test_every_recipe_is_run_here():
    assert len(RECIPES) == (ROOT / "docs/recipes.md").read_text("utf-8").count("```python")
    assert set(re.findall(r'RECIPES\["(.+?)"\]', Path(__file__).read_text("utf-8"))) == set(RECIPES)


def write_boxes():
    from PIL import Image

    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for i in range(2):
        Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy()).save(f"images/{i}.png")
        Path(f"labels/{i}.txt").write_text(f"{i} 0.5 0.5 0.6 0.7\n")
    Path("data.yaml").write_text(json.dumps({"path": str(Path.cwd()), "train": "images", "val": "images", "nc": 2}))
    return "data.yaml"


@pytest.mark.long
@pytest.mark.parametrize("from_checkpoint", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ultralytics(from_checkpoint, ultralytics, tiny_yolo, launches, monkeypatch):
    from ultralytics.models.yolo.detect import DetectionPredictor as predictor

    def watch(trainer_or_predictor):
        kernels.append(set(launches))
        launches.clear()

    def keep_scores(predictor, scores, *args, **kwargs):
        outputs.append(scores[0].clone())  # an untrained model finds no box
        return postprocess(predictor, scores, *args, **kwargs)

    kernels, outputs, postprocess = [], [], predictor.postprocess
    monkeypatch.setattr(predictor, "postprocess", keep_scores)
    monkeypatch.setattr(ultralytics.engine.trainer.BaseTrainer, "read_results_csv", lambda _: {})  # imports polars
    for event in ("on_train_epoch_end", "on_val_end", "on_predict_end"):
        monkeypatch.setitem(ultralytics.utils.callbacks.default_callbacks, event, [watch])
    for name, value in {"plots": False, "workers": 0, "project": str(Path.cwd())}.items():
        monkeypatch.setitem(ultralytics.utils.DEFAULT_CFG_DICT, name, value)
        monkeypatch.setattr(ultralytics.utils.DEFAULT_CFG, name, value)
    if from_checkpoint:
        ultralytics.YOLO(tiny_yolo).save(tiny_yolo := "tiny.pt")
    settings = {"epochs": 1, "imgsz": 32, "batch": 2, "amp": False, "optimizer": "SGD", "warmup_epochs": 0}

    stock, ours = follow(
        RECIPES["Ultralytics"],
        weights=tiny_yolo,
        data=write_boxes(),
        settings=settings,
        images=torch.rand(1, 3, 32, 32),
    )

    assert_close(ours.yolo.trainer.loss_items, stock.yolo.trainer.loss_items)
    assert_close(ours.yolo.trainer.model.state_dict(), stock.yolo.trainer.model.state_dict())
    torch.testing.assert_close(outputs[1], outputs[0], rtol=1e-3, atol=1e-3)  # the checkpoint is in float16
    assert ours.metrics.results_dict == stock.metrics.results_dict
    training, average, _, validation, prediction = kernels[5:]  # the third is of the file that it has written
    assert not any(kernels[:5])
    assert "backward_by_columns" in training
    assert all((average, validation, prediction))
    checkpoints = [each.yolo.trainer.best for each in (stock, ours)]
    assert len({frozenset(torch.serialization.get_unsafe_globals_in_checkpoint(each)) for each in checkpoints}) == 1


@pytest.mark.long
def test_diffusers(launches):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    unet = diffusers.UNet2DModel(4, 4, 4, **sizes, **blocks)
    vae = diffusers.AutoencoderKL(**sizes, mid_block_add_attention=False)

    class Latent(diffusers.DiffusionPipeline):
        """Stable Diffusion's outline. The library's own needs transformers."""

        def __init__(self, unet, vae):
            self.register_modules(unet=unet, vae=vae)

        @torch.no_grad()
        def __call__(self, latents):
            for step in (2, 1):
                latents = latents - self.unet(latents, torch.tensor(step, device=DEVICE)).sample
            marks.append(len(launches))
            pictures = self.vae.decode(latents, return_dict=False)[0]
            marks.append(len(launches))
            return diffusers.ImagePipelineOutput(pictures)

    marks, pipeline = [], Latent(unet.eval(), vae.eval()).to(DEVICE)
    prompt = {"latents": images(1, 4, 4, 4).contiguous()}
    stock, ours = follow(RECIPES["diffusers"], pipeline=pipeline, prompt=prompt, images=images(1, 3, 4, 4))
    assert_close((ours.pictures, ours.latents), (stock.pictures, stock.latents))
    assert 0 == marks[1] < marks[2] < marks[3] < len(launches)

    for each, folder in (stock, "stock"), (ours, "ours"):
        each.pipeline.vae.save_pretrained(folder)
    assert Path("ours/config.json").read_text() == Path("stock/config.json").read_text()
    assert type(hotops.restore(ours.pipeline).vae) is diffusers.AutoencoderKL


@pytest.mark.parametrize("has_metadata", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_monai(has_metadata, launches):
    monai = pytest.importorskip("monai")
    network = monai.networks.nets.UNet(3, 1, 2, channels=(4, 8), strides=(2,), act="relu").to(DEVICE)
    volume = torch.randn(1, 1, 4, 4, 10, device=DEVICE)
    volume = monai.data.MetaTensor(volume) if has_metadata else volume
    stock, ours = follow(RECIPES["MONAI"], network=network, volume=volume, window=(4, 4, 4))
    assert type(ours.labels) is type(stock.labels)
    assert_close(ours.labels, stock.labels)
    assert launches


@pytest.mark.parametrize("line_first", [False, True])
def test_hugging_face_accelerate(line_first, launches, request):
    library = pytest.importorskip("accelerate")
    request.addfinalizer(lambda: library.state.AcceleratorState._reset_state(reset_partial_state=True))
    lines = RECIPES["Hugging Face Accelerate"].splitlines()
    if line_first:
        lines.insert(0, lines.pop(next(i for i, line in enumerate(lines) if "hotops" in line)))
    model, x = Block().to(DEVICE, memory_format=torch.channels_last), images(2, 8, 4, 4)
    given = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "criterion": nn.MSELoss(), "images": x}
    stock, ours = follow("\n".join(lines), model=model, labels=images(2, 8, 4, 4), **given)

    found, expected = ((each.loss, each.model.state_dict()) for each in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)  # bfloat16's rounding
    assert {"forward_by_columns", "backward_by_columns"} <= set(launches)

    seen = []
    ours.model.conv.register_forward_hook(lambda _, __, y: seen.append(y.dtype))
    assert (ours.model(x).dtype, seen) == (torch.float32, [torch.bfloat16])
    launches.clear()
    ours.accelerator.unwrap_model(ours.model, keep_fp32_wrapper=False)(x)
    assert (launches, seen[1]) == (["forward_by_columns"], torch.float32)


@pytest.mark.parametrize("builds_late", [False, True])
def test_lightning(builds_late, launches):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def configure_model(self):
            if not hasattr(self, "net"):
                self.net = Net().to(memory_format=torch.channels_last)

        def training_step(self, x):
            self.log("loss", value := self.net(x).sin().mean())
            return value

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    task, quiet = Task(), ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    if not builds_late:
        task.configure_model()
    trainer = lightning.Trainer(accelerator=DEVICE.type, devices=1, max_steps=2, **dict.fromkeys(quiet, False))
    loader = torch.utils.data.DataLoader([images(), images()], batch_size=None)
    stock, ours = follow(RECIPES["Lightning"], task=task, trainer=trainer, loader=loader)
    assert_close(*((each.trainer.callback_metrics, each.task.state_dict()) for each in (ours, stock)))
    assert launches == (NET_FORWARD + NET_BACKWARD) * 2


def test_weight_averaging(launches):
    model = Net().to(DEVICE, memory_format=torch.channels_last)
    stock, ours = follow(RECIPES["Weight averaging"], model=model, images=images())
    assert_close(ours.predictions, stock.predictions)
    assert launches == ["patch_forward", "normalize", "normalize"]


@pytest.mark.long
def test_mask_rcnn(launches, monkeypatch):
    from torchvision.models.detection import MaskRCNN, anchor_utils, faster_rcnn, mask_rcnn

    graphs, backbone = [], Net()
    backbone.out_channels = 8
    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, graphs.append))
    detector = MaskRCNN(
        backbone,
        min_size=16,
        max_size=32,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((8,),), ((1.0,),)),
        box_head=faster_rcnn.TwoMLPHead(8 * 7 * 7, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 2),
        box_batch_size_per_image=4,
        mask_head=mask_rcnn.MaskRCNNHeads(8, [8], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 2),
    ).to(DEVICE)
    target = {"boxes": torch.tensor([[2.0, 2, 12, 12]]), "labels": torch.tensor([1]), "masks": torch.ones(1, 16, 16)}
    given = {"images": [images(1, 3, 16, 16)[0]], "targets": [{name: each.to(DEVICE) for name, each in target.items()}]}
    stock, ours = follow(RECIPES["torchvision's detectors"], detector=detector, **given)
    assert_close((ours.losses, gradients(ours.detector)), (stock.losses, gradients(stock.detector)))
    assert any("backward" in name for name in launches)
    assert len(graphs) == 6  # the backbone, the proposals' head, and a head and a predictor each for boxes and masks
