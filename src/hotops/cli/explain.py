"""`hotops explain`."""

from pathlib import Path

import click

from hotops.cli import models, options
from hotops.report.explain import explain
from hotops.rewrite.model import accelerate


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
