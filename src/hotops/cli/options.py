"""Options that several commands take."""

import click

from hotops.cli import models

batch = click.option(
    "--batch", type=click.IntRange(min=1), help="Images a step.  [default: 256; 64 below 32 GiB; 4 on a CPU]"
)
size = click.option("--size", type=click.IntRange(min=1), help="Height and width.  [default: 224; 64 on a CPU]")
graphs = click.option("--graphs", is_flag=True, help="With CUDA or HIP graphs, as accelerate(model, graphs=True).")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
imports = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=lambda _context, _option, modules: list(map(models.import_users, modules)),
    help="A module that defines a hotops.TunableOp. May be repeated.",
)
