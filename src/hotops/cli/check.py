"""`hotops check`."""

import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click
import torch

from hotops.cli import models, options
from hotops.cli.files import counted, failing_clearly, is_standard_output, opened, warn
from hotops.report.check import report_file, supervisor
from hotops.report.check.plan import Item, operator_names, plan
from hotops.report.check.summary import Summary, entries_to_ship, summarize
from hotops.report.check.trials import Finding
from hotops.runtime import toolchain
from hotops.runtime.device import interpreting, obstacle
from hotops.runtime.machine import architecture, default_device
from hotops.tuner import log
from hotops.tuner.limits import Deadline
from hotops.tuner.results_file import ResultsFile, describe


@click.command()
@click.argument("names", metavar="[OPERATOR]...", nargs=-1)
@options.budget(default=110)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A results file to add to.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to send us.  [default: hotops-check-FAMILY.json]",
)
@options.as_json
def check(names: Sequence[str], budget: float, output: Path | None, report: Path | None, as_json: bool) -> None:
    """Verify and time every operator on this GPU. Print a report, and write it to a file that you can send us.

    It checks a small, awkward case of each operator against float64, then checks and tunes a full-size workload, and
    goes on with other cases until the budget is spent. A workload that does not fit is tried with a smaller batch. The
    default kernel is called even where hotops would leave the call to PyTorch. SyncBatchNorm is not covered.

    It uses the first visible GPU, and neither your results file nor your HOTOPS_ and PYTORCH_TUNABLEOP_ settings.
    Without a GPU, TRITON_INTERPRET=1 runs the small cases on the CPU, where a mismatch in bfloat16 is only a skip.

    Times are the device's, forward and backward. "kernels" is the fastest kernel that passed, and "PyTorch" the tuner's
    torch candidate. No file is overwritten: a second report gets a number, and one that cannot be written goes to the
    temporary folder.
    """
    deadline = Deadline(budget)
    device, known = _device(), operator_names()
    for name in names:
        models.require_known("operator", name, known)
    if report and (is_standard_output(report) or not report.parent.is_dir()):
        raise click.UsageError(f"--report needs a file in a folder that exists, which {report} is not")
    file = _writable(output) if output else None

    items = plan(names or known)
    findings, interrupted = _gathered(items, deadline)
    summary = summarize(items, findings, device, deadline.spent)
    click.echo(json.dumps(asdict(summary), indent=2) if as_json else summary)
    saved = file is None or _save(findings, file)
    reported = _write_report(summary, findings, architecture(device), report)
    if interrupted or not (summary.correct and saved and reported):
        sys.exit(130 if interrupted else 1)


def _device() -> torch.device:
    device = default_device()
    if reason := obstacle(device):
        if device.type == "cpu" and not (interpreting() or toolchain.absence()):
            reason = (
                f"torch {torch.__version__} finds no GPU. "
                "With TRITON_INTERPRET=1, the small cases run on the CPU, under Triton's interpreter"
            )
        raise click.ClickException(f"there is nothing to check: {reason}")
    return device


def _writable(path: Path) -> ResultsFile:
    if is_standard_output(path):
        raise click.UsageError("the report goes to standard output; name a file with -o")
    file = opened(path, must_exist=False)
    with failing_clearly(path):
        file.require_writable()
    return file


def _gathered(items: Sequence[Item], deadline: Deadline) -> tuple[list[Finding], bool]:
    """The findings, and whether Ctrl-C ended the run."""
    findings = []
    layout = "hotops: checking: {n} done in {elapsed}{postfix}"
    try:
        with (
            log.progress(None, bar_format=layout) as bar,
            closing(supervisor.findings(items, deadline)) as stream,
        ):
            for finding in stream:
                findings.append(finding)
                bar.set_postfix_str(finding.item.operator, refresh=False)
                bar.update()
    except supervisor.CannotStart as error:
        raise click.ClickException(f"cannot start a process to run the kernels: {error}") from error
    except KeyboardInterrupt:
        return findings, True
    return findings, False


def _write_report(summary: Summary, findings: Sequence[Finding], family: str | None, path: Path | None) -> bool:
    """Minutes of work are not lost to a folder that cannot be written."""
    text, path = report_file.content(summary, findings, family), path or Path(f"hotops-check-{family or 'cpu'}.json")
    for place in path, Path(tempfile.gettempdir(), path.name):
        try:
            warn([f"wrote {report_file.write(text, place)}, which is all that we need from you"])
        except OSError as error:
            warn([f"cannot write {place}: {describe(error, place)}"])
        else:
            return True
    return False


def _save(findings: Sequence[Finding], file: ResultsFile) -> bool:
    entries = entries_to_ship(findings)
    try:
        added = file.append(entry.line for entry in entries)
    except OSError as error:
        warn([f"{file.path}: {describe(error, file.path)}"])
        return False
    warn([f"{file.path}: added {counted(added)}" if entries else f"no workload gave a result for {file.path}"])
    return True
