"""`hotops results`."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from hotops.cli import options
from hotops.cli.files import AnyFile, counted, failing_clearly, is_standard_output, opened, opened_as_either, warn
from hotops.report.page import table
from hotops.tunableop import calls
from hotops.tunableop.calls import exported
from hotops.tunableop.gemm import Gemm
from hotops.tunableop.reading import TunableOpFile
from hotops.tunableop.writing import Written, add_to
from hotops.tuner.entry import Entry, Index
from hotops.tuner.results import Judge
from hotops.tuner.results_file import ResultsFile
from hotops.tuner.settings import results_path
from hotops.tuner.signature import dtype_name

Listing = tuple[list[dict[str, Any]], str]
"""The items for JSON, and the text."""

_PATH = click.Path(dir_okay=False, path_type=Path)
_file = click.argument("path", metavar="[FILE]", type=_PATH, required=False)


@click.group(invoke_without_command=True)
@click.pass_context
def results(context: click.Context) -> None:
    """Show, merge, prune and export results files.

    FILE is HOTOPS_RESULTS, or the one in your cache, unless given. All but prune also take the files of PyTorch's
    TunableOp.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@results.command()
@_file
@options.imports
@options.as_json
def show(path: Path | None, as_json: bool) -> None:
    """List the entries, and whether each holds on this machine; or the problems in a TunableOp file.

    TunableOp's sizes are column-major, and these are PyTorch's: Linear(40, 24) on 10 rows is tn_24_10_40 in the file,
    and m 10, n 24, k 40 here. In JSON, such a row has line, problem, operator, dtype, layout, bias, m, n, k, batch,
    solution, milliseconds and status, which is "measured", "not measured", "untuned" or "repeats line N".
    """
    file = opened_as_either(path or results_path(), must_exist=path is not None)
    items, text = _listed_rows(file) if isinstance(file, TunableOpFile) else _listed_entries(file)
    click.echo(json.dumps(items, indent=2) if as_json else text)


@results.command()
@click.argument("paths", metavar="FILE...", type=_PATH, nargs=-1, required=True)
@click.option("-o", "--output", type=_PATH, help="The file to add to.  [default: your results file]")
@options.as_json
def merge(paths: Sequence[Path], output: Path | None, as_json: bool) -> None:
    """Add the entries of some files to another.

    Where hotops' files disagree, the last wins. TunableOp's files need --output, and keep the fastest measured row.

    A TunableOp solution is a number in one build of one library, so files from other GPUs or library versions are
    refused. So are results without PT_VERSION, and a mix with hotops' files. If only PT_VERSION differs, the output
    gets the newest, and only that PyTorch loads it. Untuned rows among results are left out, and rows that only a newer
    PyTorch knows are kept.

    The output's own rows take part. It is replaced at one stroke, under the lock OUTPUT.lock, and if a line of it goes,
    the old file is kept as OUTPUT.bak. Load it with torch.cuda.tunable.read_file: PYTORCH_TUNABLEOP_FILENAME=all.csv
    would read all0.csv.
    """
    if output and is_standard_output(output):
        raise click.UsageError("a merge adds to a file, and cannot go to standard output; name one with -o")
    files = [opened_as_either(path, needs_gemms=False) for path in paths]
    ours = [file for file in files if isinstance(file, ResultsFile)]
    theirs = [file for file in files if isinstance(file, TunableOpFile)]
    lines = [line for file in ours for line in file.index.lines()]
    filled = [file for file in theirs if file.rows or file.validators or file.faults]
    if lines and filled:
        our = next(file for file in ours if file.index.count)
        raise click.ClickException(
            f"{our.path} is a hotops results file and {filled[0].path} is TunableOp's, so they cannot be merged; "
            "`hotops tune` takes both"
        )
    if theirs and not lines:
        if output is None:
            raise click.UsageError("name the merged file with -o: TunableOp's rows cannot go into your results file")
        with failing_clearly(output):
            written = add_to(output, theirs)
    else:
        target = opened(output := output or results_path(), must_exist=False)
        with failing_clearly(output):
            written = Written(target.append(lines), len(target.index.lines()), [])
    _report(output, written, as_json)


@results.command()
@click.argument("paths", metavar="[FILE]...", type=_PATH, nargs=-1)
@click.option("-o", "--output", type=_PATH, help="The untuned file to add to.  [default: standard output]")
@options.as_json
def export(paths: Sequence[Path], output: Path | None, as_json: bool) -> None:
    """Write the GEMMs as an untuned file, for torch.cuda.tunable.tune_gemm_in_file.

    hotops records one call for all near sizes, whereas TunableOp's results hold for the exact size only. A GEMM is left
    out, with a warning, if PyTorch would not tune it as it is: a size of 1, in a batch or with most transposes; a bias,
    where both operands or neither are transposed; or a padded operand with more rows in memory than both n and k. torch
    2.11 also ignores padding if every leading dimension equals one of m, n and k.
    """
    files: list[AnyFile] = list(map(opened_as_either, paths or [results_path()]))
    rows, notes = exported(files)
    warn(notes)
    if not rows:
        names = ", ".join(str(file.path) for file in files)
        why = "PyTorch can tune none of the GEMMs offline" if notes else "HOTOPS_MODE=record notes a program's GEMMs"
        raise click.ClickException(f"there is nothing to export in {names}: {why}")
    if output is None or is_standard_output(output):
        lines = [row.line for row in rows]
        click.echo(json.dumps(lines, indent=2) if as_json else "\n".join(lines))
        return
    with failing_clearly(output):
        _report(output, add_to(output, [TunableOpFile(output, rows=rows)]), as_json)


@results.command()
@_file
@click.option("--other-devices", is_flag=True, help="Also drop the results for devices that this machine lacks.")
@click.option("--dry-run", is_flag=True, help="Change nothing.")
@options.imports
@options.as_json
def prune(path: Path | None, other_devices: bool, dry_run: bool, as_json: bool) -> None:
    """Drop stale, superseded and damaged lines, and sort the rest. The old file is kept as FILE.bak.

    Earlier backups move to FILE.bak.1, FILE.bak.2 and so on.

    Results for this device from other library versions count as stale, so try --dry-run first on a file that several
    environments share. A hotops.TunableOp's changed code is noticed only with --import.
    """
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
    click.echo(f"{file.path}: {'would keep' if dry_run else 'kept'} {counted(len(kept))}")
    for reason, count in dropped.items():
        click.echo(f"  {'would drop' if dry_run else 'dropped'} {count}: {reason}")


def _report(path: Path, written: Written, as_json: bool) -> None:
    added, total, notes = written
    warn(notes)
    summary = {"file": str(path), "added": added, "entries": total}
    click.echo(json.dumps(summary, indent=2) if as_json else f"{path}: added {added}, and has {counted(total)}")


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


def _listed_entries(file: ResultsFile) -> Listing:
    judge = Judge(file.index)
    entries = [(entry, judge.status(entry)) for entry in file.index]
    items = [asdict(entry) | {"status": status} | _sizes_of(entry) for entry, status in entries]
    rows = [
        (e.operator, e.problem, e.device, e.search, status, e.choice, e.replay, str(e.cost(e.choice) or ""))
        for e, status in entries
    ]
    header = "operator", "problem", "device", "search", "status", "choice", "replay", "us"
    return items, f"{file.path}: {counted(len(entries))}" + f"\n\n{table(header, rows, 7)}" * bool(rows)


def _listed_rows(file: TunableOpFile) -> Listing:
    items: list[dict[str, Any]] = []
    firsts: dict[object, int] = {}
    for row, gemm in file.gemms.items():
        first = firsts.setdefault((row.key, bool(row.solution)), row.number)
        status = "untuned" if not row.solution else "measured" if row.milliseconds else "not measured"
        items.append(
            {"line": row.number, "operator": calls.operator_name(gemm), "problem": ",".join(row.key)}
            | _description(gemm)
            | {"solution": row.solution or None, "milliseconds": row.milliseconds}
            | {"status": status if first == row.number else f"repeats line {first}"}
        )
    columns = "line operator dtype layout bias status solution batch m n k milliseconds".split()  # noqa: SIM905
    rows = [[str(item[column] or "-") for column in columns] for item in items]
    validators = ", ".join(dict.fromkeys(f"{each.name} {each.value}" for each in file.validators))
    title = f"{file.path}: {counted(len(items))} of TunableOp" + f", for {validators}" * bool(validators)
    return items, title + f"\n\n{table((*columns[:-1], 'ms'), rows, 7)}" * bool(rows)


def _sizes_of(entry: Entry) -> dict[str, int | None]:
    if calls.is_gemm(entry):
        with suppress(ValueError):  # `hotops tune` says what is wrong with the call
            gemm = calls.gemm_of(entry)
            return {**gemm.sizes, "batch": gemm.batch}
    return {}


def _description(gemm: Gemm) -> dict[str, Any]:
    return {
        **gemm.sizes,
        "batch": gemm.batch,
        "dtype": calls.TF32 if gemm.tf32 else dtype_name(gemm.a.dtype),
        "layout": f"a{'.T' * gemm.a.transposed} @ b{'.T' * gemm.b.transposed}",
        "bias": gemm.bias and dtype_name(gemm.bias),
    }
