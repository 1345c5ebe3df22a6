"""From a name on the command line to a model, and a batch for it."""

import difflib
import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import torch
from torch import Tensor, nn

from hotops.ops.core.suites import Maker
from hotops.runtime import machine
from hotops.runtime.machine import default_device
from hotops.tuner.log import one_line
from hotops.tuner.settings import SettingError


def load(name: str) -> nn.Module:
    """`resnet50` (torchvision), `timm:NAME`, `hf:NAME` or `package.module:factory`, with random weights."""
    source, colon, rest = name.partition(":")
    if not colon:
        models = _import("torchvision.models")
        require_known("torchvision model", name.lower(), models.list_models())
        build = lambda: models.get_model(name)  # noqa: E731
    elif source == "timm":
        timm = _import("timm")
        require_known("timm model", rest.partition(".")[0], timm.list_models())
        build = lambda: timm.create_model(rest)  # noqa: E731
    elif source == "hf":
        hf = _import("transformers")
        build = lambda: hf.AutoModelForImageClassification.from_config(hf.AutoConfig.from_pretrained(rest))  # noqa: E731
    else:
        module = import_users(source)
        require_known(f"factory in {source}", rest, dir(module))
        build = getattr(module, rest)

    try:
        model = build()
    except Exception as error:
        raise click.ClickException(f"cannot build {name}: {one_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise click.ClickException(f"{name} gave a {type(model).__name__}, not a torch.nn.Module")
    return model


def device() -> torch.device:
    found = default_device()
    if found.type == "cpu":
        click.echo("No GPU found: running small, on the CPU. hotops' kernels need a GPU, so expect no gain.", err=True)
    return found


@contextmanager
def with_images(name: str, batch: int | None, size: int | None) -> Iterator[tuple[nn.Module, Tensor]]:
    """A channels-last model and a batch for it. Whatever fails on them is reported in one line."""
    torch.manual_seed(0)
    model = load(name)
    where = device()
    if where.type == "cuda":
        roomy = machine.memory_bytes(where) > 30 << 30
        batch, size = batch or (256 if roomy else 64), size or 224
    shape = batch or 4, 3, size or 64, size or 64
    try:
        model = model.to(where).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        yield model, Maker(where, torch.float32).images(*shape)
    except torch.OutOfMemoryError as error:
        raise click.ClickException(f"out of GPU memory at batch {shape[0]}: try a smaller --batch") from error
    except (SettingError, click.ClickException):
        raise
    except Exception as error:
        raise click.ClickException(f"{name} failed on images of shape {shape}: {one_line(error)}") from error


def autocast(images: Tensor) -> torch.autocast:
    return torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda)


def require_known(kind: str, name: str, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        near = difflib.get_close_matches(name, known, n=3) or (known if len(known) <= 5 else [])
        hint = f"; did you mean {' or '.join(near)}?" if near else ""
        raise click.ClickException(f"there is no {kind} named {name!r}{hint}")


def import_users(module: str) -> Any:
    sys.path.append("")  # the user's own file, in the current folder
    return _import(module)


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a torchvision built for another torch raises RuntimeError
        raise click.ClickException(f"cannot import {module!r}: {one_line(error)}") from error
