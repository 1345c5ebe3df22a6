"""`hotops bench` and `hotops explain`: the commands that report on a model or on the operators."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import click

from hotops.cli import models, options
from hotops.ops.core.suites import suites
from hotops.report.explain import explain
from hotops.report.model_bench import ModelBench, bench_model
from hotops.report.operator_bench import OperatorBench, bench_operators
from hotops.rewrite.model import accelerate


@click.command()
@click.argument("name", metavar="[MODEL | OPERATOR]", required=False)
@click.option("--ops", is_flag=True, help="Time the operators, or the operator or table named, in place of a model.")
@click.option("--compile", "with_compile", is_flag=True, help="Time torch.compile too.")
@options.graphs
@options.batch
@options.size
@options.as_json
@options.html
def bench(
    name: str | None,
    ops: bool,
    with_compile: bool,
    graphs: bool,
    batch: int | None,
    size: int | None,
    as_json: bool,
    html: Path | None,
) -> None:
    """Check and time a training step, with and without hotops.

    Outputs, gradients and buffers are compared with a run in higher precision, and must be within twice PyTorch's own
    error. With --ops, each workload is checked against float64, and timed beside PyTorch and its floor.
    """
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
            if not any(each.requires_grad for each in model.parameters()):
                raise click.ClickException(f"bench times a training step, and {name} has no parameter to train")
            result = bench_model(name, model, images, with_compile, graphs)
    else:
        raise click.UsageError("name a model, as in `hotops bench resnet50`, or pass --ops")
    click.echo(json.dumps(asdict(result), indent=2) if as_json else result)
    if html:
        options.write_page(html, result.to_html())
    if not result.correct:
        sys.exit(1)


@click.command(name="explain")
@click.argument("name", metavar="MODEL")
@options.graphs
@options.batch
@options.size
@options.as_json
@options.html
def explain_command(
    name: str, graphs: bool, batch: int | None, size: int | None, as_json: bool, html: Path | None
) -> None:
    """Show what runs each layer in training, why, and at what cost."""
    with models.with_images(name, batch, size) as (model, images), models.autocast(images):
        report = explain(accelerate(model.train(), graphs=True) if graphs else model.train(), images)
    click.echo(report.to_json() if as_json else report)
    if html:
        options.write_page(html, report.to_html())
