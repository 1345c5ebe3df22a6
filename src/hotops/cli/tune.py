"""`hotops tune`."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
import torch

from hotops.cli import models, options
from hotops.cli.files import AnyFile, opened_as_either
from hotops.report.page import Report
from hotops.report.tune import tune, tuning_report
from hotops.runtime.machine import default_device
from hotops.tunableop.calls import entry_for
from hotops.tunableop.offline import Agenda
from hotops.tunableop.reading import TunableOpFile
from hotops.tuner.entry import Entry, Key
from hotops.tuner.limits import Deadline
from hotops.tuner.log import by_cause
from hotops.tuner.ranks import rank
from hotops.tuner.results import Results, results_at, users_results
from hotops.tuner.results_file import ResultsFile, describe
from hotops.tuner.session import Session
from hotops.tuner.settings import named_results_path

Lines = dict[Key, list[tuple[str, int]]]
"""The names of the TunableOp files that have a problem, and its line numbers in them."""


@click.command(name="tune")
@click.argument("names", metavar="MODEL | FILE...", nargs=-1, required=True)
@options.budget(default=60)
@options.batch
@options.size
@options.imports
@options.as_json
def tune_command(names: Sequence[str], budget: float, batch: int | None, size: int | None, as_json: bool) -> None:
    """Tune a model's training step, or the problems in hotops' or TunableOp's files.

    A file's results go to HOTOPS_RESULTS if that is set, and otherwise into the first FILE that is hotops' own, or the
    file in your cache. Under torchrun, the ranks divide the work.

    Of a TunableOp file only the problems are taken, and it is never written. A float32 problem is tuned with TF32 on or
    off, as it was recorded.

    These settings of PyTorch's TunableOp apply to all tuning, with the prefix PYTORCH_TUNABLEOP_:

    \b
    VERBOSE                 stands in for HOTOPS_VERBOSE
    VERBOSE_FILENAME        err (the default), out or a path
    MAX_TUNING_ITERATIONS   timed calls for each candidate: 32; 0 is no limit
    MAX_TUNING_DURATION_MS  the same in time: 1000; 0 is no limit
    MAX_WARMUP_ITERATIONS   untimed calls, after the first: 0
    MAX_WARMUP_DURATION_MS  the same in time: 0
    ROTATING_BUFFER_SIZE    MiB of operands: -1 is L2's size, and 0 is off
    NUMERICAL_CHECK         <atol>_<rtol>: a further bound on each element
    """
    is_model = len(names) == 1 and not _names_a_file(names[0])
    if not is_model and (batch or size):
        raise click.UsageError("--batch and --size are for models: a file's problems have their own sizes")
    files = [] if is_model else [opened_as_either(Path(name).absolute()) for name in names]
    ours = [file.path for file in files if isinstance(file, ResultsFile)]
    results = results_at(named_results_path() or ours[0]) if ours else users_results()
    try:
        results.file.require_writable()
    except OSError as error:
        advice = "set HOTOPS_RESULTS to a file that can be written"
        raise click.ClickException(
            f"cannot write {results.file.path}: {describe(error, results.file.path)}; {advice}"
        ) from error
    with _ranks_joined():
        try:
            if is_model:
                with models.with_images(names[0], batch, size) as (model, images), models.autocast(images):
                    report = tune(model.train(), images, budget=budget)
            else:
                report = _tune_files(files, budget, results)
        except KeyboardInterrupt:
            click.echo(f"hotops: interrupted; what was finished is in {results.file.path}", err=True)
            sys.exit(130)
        if rank() == 0:
            click.echo(report.to_json() if as_json else report)
    if not results.all_saved:
        sys.exit(1)


def _names_a_file(name: str) -> bool:
    """Or a file that is missing: only a model's name after a colon has a dot or a slash."""
    return os.path.isfile(name) or (":" not in name and any(mark in name for mark in "./\\"))


def _tune_files(files: Sequence[AnyFile], budget: float, results: Results) -> Report:
    deadline, session = Deadline(budget), Session(results)
    device = models.device() if any(isinstance(file, TunableOpFile) for file in files) else default_device()
    entries, lines = _entries_in(files, has_gpu=device.type == "cuda")
    if not entries and any(isinstance(file, TunableOpFile) and file.faults for file in files):
        raise click.ClickException("nothing can be tuned: no line can be used")
    agenda = Agenda(entries, device, deadline)
    left_out = sorted(
        (place, reason) for reason, some in agenda.obstacles.items() for each in some for place in _places(each, lines)
    )
    causes = by_cause(((f"{name}, line {n}" if n else name, reason) for (name, n), reason in left_out), "problems")
    if causes and not agenda.tasks and deadline.left > 0:
        raise click.ClickException(f"nothing can be tuned: {'; '.join(causes)}")
    outcomes, names = agenda.tune(session, deadline), ", ".join(file.path.name for file in files)
    notes = [f"Left out {cause}." for cause in causes]
    return tuning_report(names, outcomes, [None] * len(outcomes), results, deadline.spent, notes)


def _entries_in(files: Sequence[AnyFile], has_gpu: bool) -> tuple[list[Entry], Lines]:
    entries: list[Entry] = []
    lines: Lines = {}
    for file in files:
        if isinstance(file, ResultsFile):
            entries += file.index
            continue
        for row, gemm in file.gemms.items():
            entry = entry_for(gemm, has_gpu)
            if entry.key not in lines:
                entries.append(entry)
            lines.setdefault(entry.key, []).append((file.path.name, row.number))
    return entries, lines


def _places(entry: Entry, lines: Lines) -> list[tuple[str, int]]:
    """One of hotops' own entries goes by its problem, and has no line."""
    return lines.get(entry.key) or [(entry.problem, 0)]


@contextmanager
def _ranks_joined() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "LOCAL_RANK" not in os.environ:
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.distributed.init_process_group("gloo")
    try:
        yield
        torch.distributed.barrier()  # the first rank may be serving the store
    finally:
        torch.distributed.destroy_process_group()
