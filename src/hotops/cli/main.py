"""The commands."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import click
import torch
from torch import Tensor, nn

from hotops.cli import models
from hotops.ops.suites import Maker, suites
from hotops.report.explain import explain
from hotops.report.model_bench import ModelBench, bench_model
from hotops.report.operator_bench import OperatorBench, bench_operators
from hotops.report.timing import default_device
from hotops.tuner.settings import SettingError, current_backend

_batch = click.option(
    "--batch", type=click.IntRange(min=1), help="Images a step.  [default: 256; 64 below 32 GiB; 4 on a CPU]"
)
_size = click.option("--size", type=click.IntRange(min=1), help="Height and width.  [default: 224; 64 on a CPU]")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(name="hotops", invoke_without_command=True)
@click.version_option(package_name="hotops")
@click.pass_context
def commands(context: click.Context) -> None:
    """Faster PyTorch convolutional networks.

    A MODEL is a torchvision name (resnet50), timm:NAME, hf:NAME or package.module:factory.
    """
    current_backend()
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@commands.command()
@click.argument("name", metavar="[MODEL | OPERATOR]", required=False)
@click.option("--ops", is_flag=True, help="Time the operators, or the one named, in place of a model.")
@click.option("--compile", "with_compile", is_flag=True, help="Time torch.compile too.")
@_batch
@_size
@_json
def bench(name: str | None, ops: bool, with_compile: bool, batch: int | None, size: int | None, as_json: bool) -> None:
    """Check and time a training step, with and without hotops."""
    result: ModelBench | OperatorBench
    if ops:
        if batch or size:
            raise click.UsageError("--batch and --size are for models: the operators' workloads are fixed")
        known = {suite.operator.name: suite for suite in suites()}
        if name:
            models.require_known("operator", name, known)
        result = bench_operators([known[name]] if name else list(known.values()), _device(), with_compile)
    elif name:
        with _model_and_images(name, batch, size) as (model, images):
            result = bench_model(name, model, images, with_compile)
    else:
        raise click.UsageError("name a model, as in `hotops bench resnet50`, or pass --ops")
    click.echo(json.dumps(asdict(result), indent=2) if as_json else result)
    if not result.correct:
        sys.exit(1)


@commands.command(name="explain")
@click.argument("name", metavar="MODEL")
@_batch
@_size
@_json
def explain_command(name: str, batch: int | None, size: int | None, as_json: bool) -> None:
    """Show what runs each layer in training, and why."""
    with (
        _model_and_images(name, batch, size) as (model, images),
        torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda),
    ):
        report = explain(model.train(), images)
    click.echo(report.to_json() if as_json else report)


def _device() -> torch.device:
    device = default_device()
    if device.type == "cpu":
        click.echo("No GPU found: running small, on the CPU. hotops' kernels need a GPU, so expect no gain.", err=True)
    return device


@contextmanager
def _model_and_images(name: str, batch: int | None, size: int | None) -> Iterator[tuple[nn.Module, Tensor]]:
    """A channels-last model and a batch for it. Whatever fails on them is reported in one line."""
    torch.manual_seed(0)
    model = models.load(name)
    device = _device()
    if device.type == "cuda":
        roomy = torch.cuda.get_device_properties(device).total_memory > 30 << 30
        batch, size = batch or (256 if roomy else 64), size or 224
    shape = batch or 4, 3, size or 64, size or 64
    try:
        model = model.to(device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        yield model, Maker(device, torch.float32).images(*shape)
    except torch.OutOfMemoryError as error:
        raise click.ClickException(f"out of GPU memory at batch {shape[0]}: try a smaller --batch") from error
    except Exception as error:
        raise click.ClickException(f"{name} failed on images of shape {shape}: {models.one_line(error)}") from error


def main(args: Sequence[str] | None = None) -> None:
    try:
        commands(args, prog_name="hotops", standalone_mode=False)
    except click.ClickException as error:
        _fail(error.format_message())
    except (SettingError, NotImplementedError) as error:
        _fail(str(error))
    except click.Abort:
        sys.exit(130)


def _fail(message: str) -> None:
    click.echo(f"hotops: {message}", err=True)
    sys.exit(2)
