"""Options that several commands take."""

import os
from functools import partial
from pathlib import Path

import click

from hotops.cli import models
from hotops.cli.files import failing_clearly, is_standard_output


def _writable(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Tries the path before the work starts, and leaves it as it was."""
    if path is None:
        return None
    if is_standard_output(path):
        raise click.BadParameter("name a file: the report itself goes to standard output")
    with failing_clearly(path):
        if not path.exists():
            target = Path(os.path.realpath(path))
            target.touch(exist_ok=False)
            target.unlink()
        elif not path.is_fifo():  # whose reader would take this for the end
            path.open("a").close()
    return path.absolute()  # a user's model may change folder


def _seconds(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    if not seconds >= 0:  # NaN is in every range
        raise click.UsageError("--budget must be a number of seconds")
    return seconds


def write_page(path: Path, page: str) -> None:
    with failing_clearly(path):
        path.write_text(page, encoding="utf-8")


batch = click.option(
    "--batch", type=click.IntRange(min=1), help="Images a step.  [default: 256; 64 below 32 GiB; 4 on a CPU]"
)
size = click.option("--size", type=click.IntRange(min=1), help="Height and width.  [default: 224; 64 on a CPU]")
budget = partial(
    click.option, "--budget", type=click.FloatRange(min=0), callback=_seconds, show_default=True, help="Seconds in all."
)
graphs = click.option("--graphs", is_flag=True, help="Replay even where it may not pay, as graphs=True does.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
html = click.option(
    "--html",
    metavar="FILE",
    type=click.Path(readable=False, path_type=Path),
    callback=_writable,
    help="Also write the report as a page with charts.",
)
imports = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=lambda _context, _option, modules: list(map(models.import_users, modules)),
    help="A module that defines a hotops.TunableOp. May be repeated.",
)
