"""`hotops tune`."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
import torch

from hotops.cli import models, options
from hotops.cli.results import opened
from hotops.report.report import Report
from hotops.report.timing import default_device
from hotops.report.tune import tune, tuning_report
from hotops.tuner.limits import Deadline
from hotops.tuner.offline import tasks_in
from hotops.tuner.ranks import rank
from hotops.tuner.results import Results, results_at, users_results
from hotops.tuner.results_file import ResultsFile, describe
from hotops.tuner.session import Session
from hotops.tuner.settings import named_results_path


@click.command(name="tune")
@click.argument("names", metavar="MODEL | FILE...", nargs=-1, required=True)
@click.option("--budget", type=click.FloatRange(min=0), default=60, show_default=True, help="Seconds in all.")
@options.batch
@options.size
@options.imports
@options.as_json
def tune_command(names: Sequence[str], budget: float, batch: int | None, size: int | None, as_json: bool) -> None:
    """Tune a model's training step, or the problems in results files.

    A file's results go to HOTOPS_RESULTS if that is set, and otherwise into the first FILE. Under torchrun,
    the ranks divide the work.
    """
    if not budget >= 0:
        raise click.UsageError("--budget must be a number of seconds")
    is_model = len(names) == 1 and not _names_a_file(names[0])
    if not is_model and (batch or size):
        raise click.UsageError("--batch and --size are for models: a file's problems have their own sizes")
    files = [] if is_model else [opened(Path(name).absolute()) for name in names]
    results = users_results() if is_model else results_at(named_results_path() or Path(names[0]).absolute())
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


def _tune_files(files: Sequence[ResultsFile], budget: float, results: Results) -> Report:
    start, deadline, session = time.perf_counter(), Deadline(budget), Session(results)
    tasks, obstacles = tasks_in((entry for file in files for entry in file.index), default_device(), deadline)
    if obstacles and not tasks and deadline.left > 0:
        raise click.ClickException(f"nothing can be tuned: {'; '.join(obstacles)}")
    outcomes, names = session.tune_all(tasks, deadline), [file.path.name for file in files]
    notes = [f"Left {count} out: {reason}." for reason, count in obstacles.items()]
    return tuning_report(", ".join(names), outcomes, [None] * len(tasks), results, time.perf_counter() - start, notes)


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
