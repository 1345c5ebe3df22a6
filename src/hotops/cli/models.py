"""From a name on the command line to a model."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from typing import Any

import click
from torch import nn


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
        sys.path.append("")  # the user's own file, in the current folder
        module = _import(source)
        require_known(f"factory in {source}", rest, dir(module))
        build = getattr(module, rest)

    try:
        model = build()
    except Exception as error:
        raise click.ClickException(f"cannot build {name}: {one_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise click.ClickException(f"{name} gave a {type(model).__name__}, not a torch.nn.Module")
    return model


def require_known(kind: str, name: str, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        near = difflib.get_close_matches(name, known, n=3) or (known if len(known) <= 5 else [])
        hint = f"; did you mean {' or '.join(near)}?" if near else ""
        raise click.ClickException(f"there is no {kind} named {name!r}{hint}")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a torchvision built for another torch raises RuntimeError
        raise click.ClickException(f"cannot import {module!r}: {one_line(error)}") from error
