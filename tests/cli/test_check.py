"""`hotops check`. A fault that must strike in its second process is planted there by `tampered`."""

import json
import multiprocessing
import os
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hotops.ops.cat import STACK
from hotops.ops.conv import CONV1D
from hotops.ops.core.suites import Case, Maker, suites
from hotops.ops.pool import MAX_POOL1D
from hotops.report.check import plan, report_file, supervisor, system, trials, worker
from hotops.report.check.summary import entries_to_ship, summarize
from hotops.report.check.trials import Finding, Timing
from hotops.report.check.worker import work
from hotops.runtime import compiling, machine
from hotops.tuner import results, state
from hotops.tuner.entry import Entry
from hotops.tuner.limits import Deadline
from hotops.tuner.trial import Trial
from scripts import ship_results
from tests.support import DEVICE, needs_gpu, python

TINY = {
    MAX_POOL1D: lambda make: (make.images(16, 4, 6).requires_grad_(), 2, 2, 0, 1, False, False),
    STACK: lambda make: ([make.images(2, 4, 3), make.images(2, 4, 3)], 1, None),
    CONV1D: lambda make: (make.images(1, 2, 4), make.filters(2, 1, 3).requires_grad_(), None, 1, 1, 1, 2),
}


def tiny_suites():
    """Each has one case, which is its workload too."""
    cases = {operator: [Case("tiny", build, (torch.float32,))] for operator, build in TINY.items()}
    by_operator = {suite.operator: suite for suite in suites()}
    return [replace(by_operator[operator], cases=each, workloads=each) for operator, each in cases.items()]


def altered(operator, change):
    """Its `candidates`, in which `change` is called in place of the default kernel, and given that first."""
    original = operator.candidates
    return lambda problem: (found := original(problem)) | {"triton": partial(change, found["triton"])}


def tampered(tamper, *args):
    plan.suites = tiny_suites
    tamper()
    work(*args)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(hotops, monkeypatch):
    """Runs the command on the tiny suites, and gives its exit status and JSON."""
    monkeypatch.setattr(plan, "suites", tiny_suites)

    def run(*args, tamper=tuple, workloads=False):
        monkeypatch.setattr(worker, "work", partial(tampered, tamper))
        monkeypatch.setattr(plan, "interpreting", lambda: not workloads)
        monkeypatch.setattr(plan, "PROBES", {})
        if DEVICE.type == "cpu":  # where a fork works too, and has nothing to import
            forking = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))
            monkeypatch.setattr(supervisor, "multiprocessing", forking)
        status, out, _ = hotops("check", "--json", "--budget", 600, *args)
        return status, json.loads(out)

    return run


@pytest.fixture
def examine(monkeypatch):
    """Examines the tiny max pool in this process, with its kernel altered."""
    monkeypatch.setattr(plan, "suites", tiny_suites)

    def run(change, kind=plan.SMALL, dtype=torch.float32):
        monkeypatch.setattr(MAX_POOL1D, "candidates", altered(MAX_POOL1D, change))
        item = plan.Item(kind, "tiny", "max_pool1d", dtype)
        return trials.Examiner(item, DEVICE, Deadline(), lambda _: None).examine()

    return run


def statuses(report):
    return {name: each["status"] for name, each in report["operators"].items()}


def test_every_operator_has_a_turn_before_any_has_a_second_and_every_case_has_one(monkeypatch):
    monkeypatch.setattr(plan, "interpreting", lambda: False)
    items = [item for item in plan.plan(plan.operator_names()) if item.kind != plan.PROBE]
    first_round = {(suite.operator.name, plan.SMALL) for suite in suites() if suite.cases}
    first_round |= {(suite.operator.name, plan.FULL_SIZE) for suite in suites() if suite.workloads}
    assert {(item.operator, item.kind) for item in items[: len(first_round)]} == first_round
    assert {item.dtype for item in items[: len(first_round)]} >= {torch.float32, torch.float16, torch.bfloat16}
    count = sum(len(suite.workloads) + sum(len(case.dtypes) for case in suite.cases) for suite in suites())
    assert len(set(items)) == len(items) == count
    assert all(item.find()[1].name == item.name for item in items[:80])


def test_what_matters_most_is_timed_first_and_rarities_last(monkeypatch):
    monkeypatch.setattr(plan, "interpreting", lambda: False)
    turns = [(item.operator, item.kind) for item in plan.plan(plan.operator_names()) if item.kind != plan.PROBE]
    assert turns[:6] == [(name, kind) for kind in (plan.SMALL, plan.FULL_SIZE) for name in plan.FIRST]
    assert list(dict.fromkeys(name for name, kind in turns if kind == plan.FULL_SIZE))[-1] == "conv3d"


def test_a_default_kernel_that_wins_is_checked_once(examine, monkeypatch):
    checked, fault = [], Trial.fault
    monkeypatch.setattr(Trial, "fault", lambda self, name, end: checked.append(name) or fault(self, name, end))
    monkeypatch.setattr(Trial, "winners", lambda self, race, _, end: race.screen(race.names, end) or ("triton",) * 2)
    assert examine(lambda run, *args: run(*args), plan.FULL_SIZE).status == "ok"
    assert checked == ["triton"]


def test_the_report_has_the_system_and_nothing_personal(hotops, monkeypatch, results_path):
    monkeypatch.setenv("HOTOPS_MODE", "record")
    status, out, err = hotops("check", "stack", "--budget", 600)
    (file,) = Path().iterdir()
    assert (status, file.name) == (0, f"hotops-check-{machine.architecture(DEVICE) or 'cpu'}.json")
    assert err.startswith(f"hotops: wrote {file}")
    assert json.loads(file.read_text())["text"] == out.splitlines()
    for expected in (torch.__version__, machine.device_name(DEVICE), "HOTOPS_MODE=record", "3 of 3", "float64"):
        assert expected in out
    assert str(results_path.parent) not in file.read_text()
    assert out.isascii()


@pytest.mark.long
@needs_gpu
def test_on_a_gpu_it_probes_and_times(hotops):
    status, out, _ = hotops("check", "max_pool3d", "--json", "--budget", 600)
    report = json.loads(out)
    assert (status, report["probes"]["direct launch"], report["probes"]["graph capture"]) == (0, "works", "works")
    timed = [row for row in report["rows"] if row["kind"] == plan.FULL_SIZE]
    assert timed
    assert all(row["kernels"] > 0 and row["pytorch"] > 0 and row["floor"] > 0 for row in timed)


def test_it_is_the_kernels_that_run_whatever_the_rule_says(examine, launches, monkeypatch):
    monkeypatch.setattr(MAX_POOL1D, "prefers_pytorch", lambda _: "it is quicker")
    assert examine(lambda run, *args: run(*args)).status == "ok"
    assert {"patch_forward", "patch_backward"} <= set(launches)


def with_a_wrong_gradient(_, *args):
    y = MAX_POOL1D.reference(*args)
    return 2 * y - y.detach()


@pytest.mark.parametrize("kind", [plan.SMALL, plan.FULL_SIZE])
def test_a_wrong_kernel_is_found_even_if_it_would_lose(examine, kind):
    finding = examine(lambda *args: time.sleep(0.02) or with_a_wrong_gradient(*args), kind)
    assert (finding.status, finding.entries) == ("wrong", ())
    assert "'triton' is wrong: gradient 0" in finding.detail


def test_a_compile_error_is_given_by_its_cause(examine):
    from triton.compiler import CompilationError

    def refuse(*_):
        raise CompilationError(None, None) from CompilationError(None, None, "no such\ninstruction")

    finding = examine(refuse)
    assert finding.status == "failed"
    assert finding.detail == "max_pool1d's 'triton' raised CompilationError: no such instruction"


@pytest.mark.skipif(DEVICE.type == "cuda", reason="needs the interpreter")
def test_the_interpreters_bfloat16_convicts_no_kernel(examine):
    finding = examine(with_a_wrong_gradient, dtype=torch.bfloat16)
    assert finding.status == "skipped"
    assert "is wrong: gradient 0" in finding.detail


@pytest.mark.parametrize(("room", "status", "detail"), [(4, "ok", "a batch of 4"), (0, "skipped", "out of memory")])
def test_a_workload_shrinks_to_fit_or_is_skipped(examine, room, status, detail):
    def cramped(run, x, *rest):
        if len(x) > room:
            raise torch.OutOfMemoryError("HIP out of memory")
        return run(x, *rest)

    finding = examine(cramped, plan.FULL_SIZE)
    assert finding.status == status
    assert detail in finding.detail


def crash_in_the_pool():
    def die(*_):
        os.write(2, b"Memory access fault by GPU node-2\n")
        os.kill(os.getpid(), signal.SIGKILL)

    MAX_POOL1D.candidates = altered(MAX_POOL1D, lambda run, *args: (run if compiling.is_dry_run() else die)(*args))


def hang_in_the_pool():
    MAX_POOL1D.candidates = altered(MAX_POOL1D, lambda run, *args: compiling.is_dry_run() or time.sleep(3600))


def crash_in_the_pools_compiler():
    def add_jobs(self, jobs):
        is_pool = self._item.operator == "max_pool1d"
        jobs[self._item] = partial(os._exit, 3) if is_pool else tuple

    trials.Examiner.add_jobs = add_jobs
    compiling.compile_all = lambda jobs, _: [job() for job in jobs.values()]


def poison_in_the_pool():
    def poison(run, x, *rest):
        if not compiling.is_dry_run():
            x.detach()[torch.tensor([len(x)], device=x.device)]
        return run(x, *rest)

    MAX_POOL1D.candidates = altered(MAX_POOL1D, poison)


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (crash_in_the_pool, ["while running max_pool1d's 'triton'", "signal 9", "Memory access fault"]),
        (crash_in_the_pools_compiler, ["while compiling", "exit status 3"]),
        pytest.param(poison_in_the_pool, ["while running max_pool1d's 'triton'"], marks=needs_gpu),
    ],
)
def test_a_crash_is_put_down_to_its_kernel_and_the_rest_goes_on(check, tamper, words):
    status, report = check("max_pool1d", "stack", tamper=tamper)
    assert (status, statuses(report)) == (1, {"max_pool1d": "crashed", "stack": "ok"})
    assert all(each in report["rows"][0]["detail"] for each in words)


def test_so_is_a_hang(check, monkeypatch):
    next_message = supervisor._next_message

    def impatient_with_the_pool(pipe, step, deadline):
        monkeypatch.setattr(supervisor, "HANG_SECONDS", 0 if step.doing == "running max_pool1d's 'triton'" else 600)
        return next_message(pipe, step, deadline)

    monkeypatch.setattr(supervisor, "_next_message", impatient_with_the_pool)
    status, report = check("max_pool1d", "stack", tamper=hang_in_the_pool)
    assert (status, statuses(report)) == (1, {"max_pool1d": "hung", "stack": "ok"})


def test_its_results_merge_into_the_shipped_ones_and_are_used(check, hotops, tmp_path, results_path, monkeypatch):
    monkeypatch.setattr("hotops.cli.check.architecture", lambda _: "gfx0")
    status, report = check("max_pool1d", "conv1d", "-o", tmp_path / "check.jsonl", workloads=True)
    assert (status, report["not_reached"], results_path.exists()) == (0, 0, False)
    status, out, _ = hotops("results", "merge", tmp_path / "check.jsonl", "-o", tmp_path / "merged.jsonl", "--json")
    assert (status, json.loads(out)["added"]) == (0, 3)  # the pool, and two passes of the convolution

    monkeypatch.setattr(ship_results, "SHIPPED", tmp_path)
    ship_results.ship_checks([Path("hotops-check-gfx0.json")] * 2)
    shipped, merged = (Path(name).read_text().splitlines() for name in ("gfx0.jsonl", "merged.jsonl"))
    assert shipped == sorted(merged)

    monkeypatch.setattr(machine, "architecture", lambda _: "gfx0")
    monkeypatch.setattr(results, "SHIPPED", tmp_path)
    results.shipped_results.cache_clear()
    state.reconsider_choices()
    try:
        pool, conv = (TINY[each](Maker(DEVICE, torch.float32)) for each in (MAX_POOL1D, CONV1D))
        for operator, args in [(MAX_POOL1D, pool), *CONV1D.parts(CONV1D.problem(*conv), conv).values()]:
            assert operator.choose(args).reason == "shipped for this GPU"
    finally:
        results.shipped_results.cache_clear()


@pytest.mark.parametrize("folder", ["clients/acme", "./acme", "/data/acme corp/secret"])
def test_a_setting_names_no_folder(folder, monkeypatch):
    monkeypatch.setenv("HOTOPS_RESULTS", f"{folder}/r.jsonl")
    assert system.settings()["HOTOPS_RESULTS"] == ".../r.jsonl"


def test_only_results_fit_for_everyone_are_written():
    def entry(operator, problem):
        return Entry(operator, problem, "", "", "", "full", "", skipped={"torch": "raised in /home/ann/x.py"})

    entries = entry("conv_batch_norm", "training"), entry("conv_batch_norm", "eval")
    (kept,) = entries_to_ship([Finding(plan.Item(plan.FULL_SIZE, ""), "ok", entries=entries)])
    assert (kept.problem, kept.skipped) == ("eval", {"torch": "raised in .../x.py"})


def sent(family="gfx0", revision=MAX_POOL1D.revision, small="ok"):
    """The text of a file with one result."""
    entry = Entry("max_pool1d", "tiny", "a GPU", "torch 2.11", revision, "full", "()", "triton")
    items = [plan.Item(kind, "tiny", "max_pool1d") for kind in (plan.SMALL, plan.FULL_SIZE)]
    findings = [Finding(items[0], small), Finding(items[1], "ok", entries=(entry,))]
    return report_file.content(summarize(items, findings, DEVICE, 3), findings, family)


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Ships files with those texts, and gives the names of the files that the package gains."""
    (folder := tmp_path / "shipped").mkdir()
    monkeypatch.setattr(ship_results, "SHIPPED", folder)

    def run(*texts):
        ship_results.ship_checks([report_file.write(text, Path("sent.json")) for text in texts])
        return [path.name for path in folder.iterdir()]

    return run


def test_no_result_is_shipped_for_other_code_or_for_an_operator_with_a_fault(ship):
    assert ship(sent(revision=MAX_POOL1D.revision + "0"), sent(small="wrong"), sent(small="hung")) == []
    assert ship(sent()) == ["gfx0.jsonl"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lambda: sent()[:-40], "damaged"),
        (lambda: "[]", "not a file that"),
        (lambda: sent().replace('"call"', '"cull"'), "call is missing"),
        (lambda: sent().replace('"hotops_check": 1', '"hotops_check": 2'), "another release"),
        (lambda: sent().replace('"hotops_format": 2', '"hotops_format": 99'), "another release"),
        (lambda: "[" * 100_000, "not a file that"),
        (lambda: sent(family=None), "not from a GPU"),
        (lambda: sent(family="../gfx0"), "not from a GPU"),
    ],
)
def test_a_bad_file_is_refused_before_any_is_shipped(text, words, ship):
    with pytest.raises(SystemExit, match=words):
        ship(sent(), text())
    assert ship() == []


def test_the_file_overwrites_nothing_and_outlasts_a_folder_that_cannot_be_written(hotops, tmp_path, monkeypatch):
    def findings(items, _):
        Path("going").rmdir()
        yield Finding(next(item for item in items if item.operator), "ok")

    monkeypatch.setattr(supervisor, "findings", findings)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("going").mkdir()
    Path("mine.json").write_text("mine")
    status, _, err = hotops("check", "stack", "--report", "going/mine.json")
    assert (status, Path("mine.json").read_text()) == (0, "mine")
    assert f"wrote {tmp_path / 'mine-2.json'}" in err
    assert json.loads(Path("mine-2.json").read_text())["correct"]


def test_the_text_has_times_faults_and_gaps():
    probe, timed, wrong, late = items = [
        plan.Item(plan.PROBE, "floor"),
        plan.Item(plan.FULL_SIZE, "stem", "pool"),
        plan.Item(plan.SMALL, "odd", "norm"),
        plan.Item(plan.SMALL, "odd", "cat"),
    ]
    findings = [
        Finding(probe, "ok", "1.00 TB/s, 100 TFLOP/s"),
        Finding(timed, "ok", shape=(8, 3), timing=Timing(100, 250, 80)),
        Finding(wrong, "wrong", "its output differs"),
    ]
    text = " ".join(str(summarize(items, findings, DEVICE, 3)).split())
    assert "floor: 1.00 TB/s, 100 TFLOP/s" in text
    assert "pool stem (8, 3) 100 250 2.50x 80%" in text
    assert "WRONG: norm, odd, float32: its output differs" in text
    assert f"SOMETHING IS WRONG. In 3 s: 1 ok, 1 wrong, 1 not reached. Not checked at all: {late.operator}." in text


def test_a_check_that_reaches_nothing_does_not_pass(hotops):
    status, out, _ = hotops("check", "--budget", 0)
    assert status == 1
    assert "NOTHING WAS CHECKED" in out


def test_ctrl_c_prints_what_is_finished(hotops, monkeypatch):
    def findings(items, _):
        yield Finding(next(item for item in items if item.operator), "ok")
        raise KeyboardInterrupt

    monkeypatch.setattr(supervisor, "findings", findings)
    status, out, _ = hotops("check", "stack")
    assert status == 130
    assert "1 ok, 2 not reached" in out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("['/usr/bin/gcc', '-I/data/ann/env/include'] 2 TB/s", "['.../gcc', '-I.../include'] 2 TB/s"),
        ("/home/Ann Lee/secret/r.jsonl", ".../r.jsonl"),
        ("/home/Ann Lee", "~"),
        ("/tmp/torchinductor_ann cannot, on node7.lab.org\nor node7", ".../torchinductor_USER cannot, on HOST or HOST"),
    ],
)
def test_names_and_folders_are_hidden(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr("getpass.getuser", lambda: "ann")
    monkeypatch.setattr("platform.node", lambda: "node7.lab.org")
    assert system.anonymous(text) == expected


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["max_pol2d"], "did you mean max_pool2d"),
        (["--budget", "nan"], "number of seconds"),
        (["-o", "-"], "name a file"),
        (["--report", "-"], "--report needs a file"),
        (["--report", "absent/file.json"], "--report needs a file"),
        (["-o", __file__], "not a hotops results file"),
        (["-o", f"{__file__}/below"], "below"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(hotops, args, words, monkeypatch):
    monkeypatch.setattr(supervisor, "findings", None)
    status, out, err = hotops("check", *args)
    assert (status, out) == (2, "")
    assert words in err


def test_without_a_gpu_it_says_so():
    run = python("-m", "hotops", "check", CUDA_VISIBLE_DEVICES="")
    assert (run.returncode, run.stdout) == (2, "")
    assert "finds no GPU" in run.stderr


def test_without_triton_it_says_so():
    run = python("-c", "import sys; sys.modules['triton'] = None; from hotops.cli.main import main; main(['check'])")
    assert run.returncode == 2
    assert "there is nothing to check: Triton is not installed" in run.stderr
