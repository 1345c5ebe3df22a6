"""`hotops results`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import click

from hotops.cli import options
from hotops.report.table import table
from hotops.tuner.entry import Entry
from hotops.tuner.index import Index
from hotops.tuner.results import results_at
from hotops.tuner.results_file import ResultsFile, describe
from hotops.tuner.settings import results_path
from hotops.tuner.upkeep import Judge

_PATH = click.Path(dir_okay=False, path_type=Path)
_file = click.argument("path", metavar="[FILE]", type=_PATH, required=False)


@click.group(invoke_without_command=True)
@click.pass_context
def results(context: click.Context) -> None:
    """Show, merge and prune results files. FILE is HOTOPS_RESULTS, or the one in your cache, unless given."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@results.command()
@_file
@options.imports
@options.as_json
def show(path: Path | None, as_json: bool) -> None:
    """List the entries, and whether each holds on this machine."""
    file = opened(path or results_path(), must_exist=path is not None)
    judge = Judge(file.index)
    entries = [(entry, judge.status(entry)) for entry in file.index]
    if as_json:
        click.echo(json.dumps([asdict(entry) | {"status": status} for entry, status in entries], indent=2))
        return
    click.echo(f"{file.path}: {_entries(len(entries))}")
    rows = [
        (e.operator, e.problem, e.device, e.search, status, e.choice, e.replay, str(e.cost(e.choice) or ""))
        for e, status in entries
    ]
    if rows:
        click.echo(
            "\n" + table(("operator", "problem", "device", "search", "status", "choice", "replay", "us"), rows, 7)
        )


@results.command()
@click.argument("paths", metavar="FILE...", type=_PATH, nargs=-1, required=True)
@click.option("-o", "--output", type=_PATH, help="The file to add to.  [default: your results file]")
@options.as_json
def merge(paths: Sequence[Path], output: Path | None, as_json: bool) -> None:
    """Add the entries of some files to another. Where they disagree, the last file wins."""
    lines = [line for path in paths for line in opened(path).index.lines()]
    target = opened(output or results_path(), must_exist=False)
    with failing_clearly(target.path):
        added = target.append(lines)
    total = len(target.index.lines())
    summary = {"file": str(target.path), "added": added, "entries": total}
    click.echo(json.dumps(summary, indent=2) if as_json else f"{target.path}: added {added}, and has {_entries(total)}")


@results.command()
@_file
@click.option("--other-devices", is_flag=True, help="Also drop the results for devices that this machine lacks.")
@click.option("--dry-run", is_flag=True, help="Change nothing.")
@options.imports
@options.as_json
def prune(path: Path | None, other_devices: bool, dry_run: bool, as_json: bool) -> None:
    """Drop stale, superseded and damaged lines, and sort the rest. The old file is kept as FILE.bak."""
    file = opened(path or results_path())
    if dry_run:
        kept, dropped = _pruned(file.index, other_devices)
    else:
        with failing_clearly(file.path), file.rewriting() as lines:
            kept, dropped = _pruned(file.index, other_devices)
            lines[:] = kept
    if as_json:
        click.echo(json.dumps({"file": str(file.path), "kept": len(kept), "dropped": dropped}, indent=2))
        return
    click.echo(f"{file.path}: {'would keep' if dry_run else 'kept'} {_entries(len(kept))}")
    for reason, count in dropped.items():
        click.echo(f"  {'would drop' if dry_run else 'dropped'} {count}: {reason}")


def opened(path: Path, must_exist: bool = True) -> ResultsFile:
    """Shared with the tuner and with other mentions of the path, so that a file is read once."""
    file = results_at(path).file
    with failing_clearly(path):
        if must_exist:
            path.stat()
        file.refresh()
    return file


@contextmanager
def failing_clearly(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.ClickException(f"{path}: {describe(error, path)}") from error


def _pruned(index: Index, other_devices: bool) -> tuple[list[str], Counter[str]]:
    judge, lines, kept = Judge(index), index.lines(), []
    dropped = Counter({"damaged": len(index.faults), "superseded": index.count - len(lines)})
    for line in lines:
        entry = Entry.parse(line)
        if judge.staleness(entry) or judge.is_superseded(entry) or (other_devices and judge.is_from_elsewhere(entry)):
            dropped[judge.status(entry)] += 1
        else:
            kept.append(line)
    return sorted(kept), +dropped


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"
