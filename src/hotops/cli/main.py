"""The commands."""

import sys
import warnings
from collections.abc import Sequence

import click
import torch

from hotops.cli import interrupts
from hotops.cli.check import check
from hotops.cli.reports import bench, explain_command
from hotops.cli.results import results
from hotops.cli.tune import tune_command
from hotops.tuner.results_file import Refused
from hotops.tuner.settings import SettingError, check_settings


@click.group(
    name="hotops", commands=[bench, check, explain_command, tune_command, results], invoke_without_command=True
)
@click.version_option(package_name="hotops")
@click.pass_context
def commands(context: click.Context) -> None:
    """Faster PyTorch convolutional networks.

    A MODEL is a torchvision name (resnet50), timm:NAME, hf:NAME or package.module:factory, built with random weights.
    mine:build calls build() in mine.py, in the current folder. Without a GPU the commands say so and run small.

    The exit status is 1 if a check fails or results cannot be saved, 2 for a mistake in the arguments, settings or
    files, and 130 after Ctrl-C.
    """
    check_settings()
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(args: Sequence[str] | None = None) -> None:
    try:
        interrupts.started()
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            commands(args, prog_name="hotops", standalone_mode=False)
    except click.ClickException as error:
        _fail(error.format_message())
    except (SettingError, Refused, NotImplementedError, torch.OutOfMemoryError) as error:
        _fail(str(error))
    except (click.Abort, KeyboardInterrupt):
        sys.exit(interrupts.STATUS)


def _show_warning(message: Warning | str, *_where: object, **__: object) -> None:
    click.echo(message, err=True)


def _fail(message: str) -> None:
    click.echo(f"hotops: {message}", err=True)
    sys.exit(2)
