"""The commands."""

import json
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict

import click

from hotops.cli import models, options
from hotops.cli.results import results
from hotops.cli.tune import tune_command
from hotops.ops.suites import suites
from hotops.report.explain import explain
from hotops.report.model_bench import ModelBench, bench_model
from hotops.report.operator_bench import OperatorBench, bench_operators
from hotops.rewrite.model import accelerate
from hotops.tuner.results_file import Refused
from hotops.tuner.settings import SettingError, check_settings


@click.group(name="hotops", invoke_without_command=True)
@click.version_option(package_name="hotops")
@click.pass_context
def commands(context: click.Context) -> None:
    """Faster PyTorch convolutional networks.

    A MODEL is a torchvision name (resnet50), timm:NAME, hf:NAME or package.module:factory.
    """
    check_settings()
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@commands.command()
@click.argument("name", metavar="[MODEL | OPERATOR]", required=False)
@click.option("--ops", is_flag=True, help="Time the operators, or the operator or table named, in place of a model.")
@click.option("--compile", "with_compile", is_flag=True, help="Time torch.compile too.")
@options.graphs
@options.batch
@options.size
@options.as_json
def bench(
    name: str | None, ops: bool, with_compile: bool, graphs: bool, batch: int | None, size: int | None, as_json: bool
) -> None:
    """Check and time a training step, with and without hotops."""
    result: ModelBench | OperatorBench
    if ops:
        if batch or size or graphs:
            raise click.UsageError("--batch, --size and --graphs are for models: the operators' workloads are fixed")
        timed = [suite for suite in suites() if suite.workloads]
        if name:
            known = {each for suite in timed for each in (suite.operator.name, suite.table) if each}
            models.require_known("operator", name, known)
            timed = [suite for suite in timed if name in (suite.operator.name, suite.table)]
        result = bench_operators(timed, models.device(), with_compile)
    elif name:
        with models.with_images(name, batch, size) as (model, images):
            result = bench_model(name, model, images, with_compile, graphs)
    else:
        raise click.UsageError("name a model, as in `hotops bench resnet50`, or pass --ops")
    click.echo(json.dumps(asdict(result), indent=2) if as_json else result)
    if not result.correct:
        sys.exit(1)


@commands.command(name="explain")
@click.argument("name", metavar="MODEL")
@options.graphs
@options.batch
@options.size
@options.as_json
def explain_command(name: str, graphs: bool, batch: int | None, size: int | None, as_json: bool) -> None:
    """Show what runs each layer in training, and why."""
    with models.with_images(name, batch, size) as (model, images), models.autocast(images):
        report = explain(accelerate(model.train(), graphs=True) if graphs else model.train(), images)
    click.echo(report.to_json() if as_json else report)


commands.add_command(tune_command)
commands.add_command(results)


def main(args: Sequence[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            commands(args, prog_name="hotops", standalone_mode=False)
    except click.ClickException as error:
        _fail(error.format_message())
    except (SettingError, Refused, NotImplementedError) as error:
        _fail(str(error))
    except click.Abort:
        sys.exit(130)


def _show_warning(message: Warning | str, *_where: object, **__: object) -> None:
    click.echo(message, err=True)


def _fail(message: str) -> None:
    click.echo(f"hotops: {message}", err=True)
    sys.exit(2)
