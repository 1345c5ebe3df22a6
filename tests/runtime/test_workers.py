import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from hotops.runtime import workers


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """For the jobs' notes. Temporary files must all be gone afterwards."""
    (scratch := tmp_path / "scratch").mkdir()
    (notes := tmp_path / "notes").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield notes
    assert not list(scratch.iterdir())


def note(path):
    path.write_text(str(os.getpid()))


def is_running(pid):
    """A process that has been killed may take a moment to go."""
    for _ in range(500):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return False
        except OSError:
            return False
        time.sleep(0.01)
    return True


def test_jobs_share_a_few_silent_processes_and_outlive_each_others_faults(folder, capfd):
    faults = [partial(os._exit, 3), lambda: 1 / 0, lambda: print("noise", flush=True), partial(os.write, 2, b"noise")]
    done = []
    workers.run_all([*faults, *(partial(note, folder / str(i)) for i in range(9))], 2, None, lambda: done.append(1))
    pids = {int(path.read_text()) for path in folder.iterdir()}
    assert (len(list(folder.iterdir())), len(done), capfd.readouterr()) == (9, 13, ("", ""))
    assert os.getpid() not in pids
    assert len(pids) <= 2
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_ctrl_c_ends_the_workers_and_their_compilers(folder):
    def job():
        tempfile.mkstemp()
        compiler = subprocess.Popen(["sleep", "600"])
        (folder / "pids").write_text(f"{os.getpid()} {compiler.pid}")
        os.kill(os.getppid(), signal.SIGINT)
        compiler.wait()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            workers.run_all([job], 2, None, tuple)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not any(map(is_running, (folder / "pids").read_text().split()))


def test_a_job_that_hangs_is_given_up(folder, monkeypatch):
    workers.run_all([signal.pause, partial(note, folder / "late")], 1, 0.05, tuple)
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.05)
    done = []
    workers.run_all([signal.pause] * 2, 1, None, lambda: done.append(1))
    assert (len(done), list(folder.iterdir())) == (2, [])


def test_the_programs_signal_handlers_do_not_run_in_a_worker(folder):
    def job():
        os.kill(os.getpid(), signal.SIGUSR1)
        note(folder / "job")

    handler = signal.signal(signal.SIGUSR1, lambda *_: note(folder / "checkpoint"))
    try:
        workers.run_all([job], 1, None, tuple)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert [path.name for path in folder.iterdir()] == ["job"]


def test_where_no_process_can_start_nothing_runs(folder, monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    workers.run_all([partial(note, folder / "job")], 2, None, sys.exit)
    assert not list(folder.iterdir())
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
