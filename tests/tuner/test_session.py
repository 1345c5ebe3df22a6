"""Budgets, modes, settings and diagnostics."""

import json
import logging
import re
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import hotops
from hotops.tuner import scratch
from hotops.tuner.limits import OUT_OF_TIME, Limits
from hotops.tuner.signature import Signature
from tests.support import python
from tests.tuner.support import Calls, Counted, double, entries, slowly, tuned_choice

X = torch.arange(64.0)


@pytest.fixture
def spend(monkeypatch):
    """Makes candidates that take their seconds from a clock which nothing else moves."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def taking(seconds, function=double):
        def candidate(x):
            now[0] += seconds
            return function(x)

        return candidate

    return taking


def timed_op(spend, name, seconds):
    return hotops.TunableOp(name, {"stock": spend(seconds), "fast": spend(seconds / 2)})


def statuses(report):
    return [(each["operator"], each["status"]) for each in json.loads(report.to_json())["problems"]]


def test_the_costliest_problems_come_first_and_the_budget_holds(spend):
    small, often, large = timed_op(spend, "small", 0.1), timed_op(spend, "often", 0.1), timed_op(spend, "large", 0.2)
    report = hotops.tune(Calls(small, often, large, often, often), X, budget=2.85)
    assert statuses(report) == [("often", "tuned"), ("large", "tuned"), ("small", OUT_OF_TIME)]
    assert [op.choice(X) for op in (often, large, small)] == ["fast", "fast", "stock"]
    assert time.perf_counter() <= 2.85 + 0.2


@pytest.mark.parametrize("budget", [0, 0.05, 0.3, 0.7, 1.1, 2, 5])
def test_a_budget_is_overrun_by_little_more_than_a_call(budget, spend):
    ops = [timed_op(spend, f"op{i}", 0.06) for i in range(20)]
    hotops.tune(Calls(*ops), X, budget=budget)
    assert time.perf_counter() <= budget + 0.5 + 0.06


def test_only_tuning_counts_against_the_budget_of_a_with(spend, results_path):
    ops = [timed_op(spend, f"op{i}", 0.1) for i in range(5)]
    with hotops.tuning(budget=1.6):
        for op in ops:
            spend(100)(X)
            assert torch.equal(op(X), X * 2)
    assert [op.choice(X) for op in ops] == ["fast", "fast", "stock", "stock", "stock"]


def test_checks_at_near_sizes_count_against_the_budget(spend):
    op = hotops.TunableOp("op", {"stock": spend(0.1), "fast": spend(0.0)})
    tuned_choice(op, torch.randn(1000))
    start = time.perf_counter()
    with hotops.tuning(budget=0.5):
        choices = [op.choice(torch.randn(size)) for size in range(1001, 1020)]
    assert (choices[0], choices[-1], op.choice(torch.randn(1019))) == ("fast", "stock", "fast")
    assert time.perf_counter() - start < 0.5 + 0.1 + 0.2 + 1e-6


def test_a_hopeless_candidate_that_eats_the_budget_does_not_lose_the_result(spend, results_path):
    op = hotops.TunableOp("op", {"stock": spend(0.01), "fast": spend(0.001), "hopeless": spend(29)})
    with hotops.tuning(budget=1):
        op(X)
    assert time.perf_counter() < 30
    assert (op.choice(X), entries(results_path)[0]["search"]) == ("fast", "brief")
    assert tuned_choice(op, X) == "fast"
    assert [each["search"] for each in entries(results_path)] == ["brief", "full"]
    assert time.perf_counter() < 30 + 2 * 29 + 1


def test_an_interrupt_keeps_what_is_finished(spend, results_path):
    def interrupt(x):
        torch.rand(1)
        raise KeyboardInterrupt

    first, second = timed_op(spend, "first", 0.1), hotops.TunableOp("second", {"stock": double, "stop": interrupt})
    random_state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        hotops.tune(Calls(second, first), X)
    assert [each["operator"] for each in entries(results_path)] == ["first"]
    assert (first.choice(X), second.choice(X)) == ("fast", "stock")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert tuned_choice(timed_op(spend, "third", 0.1), X) == "fast"


def test_a_second_tuning_repeats_nothing(capsys):
    toy = Counted()
    assert statuses(hotops.tune(Calls(toy.op), X)) == [("counted", "tuned")]
    assert "hotops: tuning" in capsys.readouterr().err
    assert statuses(hotops.tune(Calls(toy.op), X)) == [("counted", "known")]


@pytest.mark.parametrize(("budget", "error"), [(-1, ValueError), (float("nan"), ValueError), ("60", TypeError)])
def test_a_bad_budget_is_named(budget, error):
    with pytest.raises(error, match="the budget must be"):
        hotops.tune(Calls(), X, budget=budget)
    with pytest.raises(error, match="the budget must be"), hotops.tuning(budget):
        pytest.fail("the body ran")


def test_mode_tune_tunes_an_unchanged_program(monkeypatch):
    monkeypatch.setenv("HOTOPS_MODE", "tune")
    assert Counted().op.choice(X) == "fast"


def test_mode_record_notes_each_problem_once_and_runs_nothing_else(monkeypatch, results_path):
    monkeypatch.setenv("HOTOPS_MODE", "record")
    toy = Counted()
    for size in (64, 65, 64, 1000):
        toy.op(torch.ones(size))
    assert [(each["search"], each["call"]) for each in entries(results_path)] == [
        ("none", "float32[64].cpu, {}"),
        ("none", "float32[1000].cpu, {}"),
    ]
    assert toy.calls == {"stock": 4}


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode_follows_results_and_never_races(deterministic):
    known, new = Counted("known"), Counted("new")
    tuned_choice(known.op, X)
    deterministic(True)
    with pytest.warns(RuntimeWarning, match="deterministic mode"):
        assert [tuned_choice(toy.op, X) for toy in (known, new)] == ["fast", "stock"]
    assert new.calls == {"stock": 1}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"MAX_TUNING_ITERATIONS": "7", "MAX_TUNING_DURATION_MS": "50"}, {"calls": 7, "seconds": 0.05}),
        ({"MAX_TUNING_ITERATIONS": "0"}, {"calls": float("inf")}),
        ({"MAX_TUNING_DURATION_MS": "0"}, {"seconds": float("inf")}),
        ({"MAX_WARMUP_ITERATIONS": "3"}, {"warmup_calls": 3, "warmup_seconds": float("inf")}),
        ({"MAX_TUNING_DURATION_MS": "-1", "MAX_WARMUP_ITERATIONS": "-5"}, {"seconds": float("inf")}),
        ({"ROTATING_BUFFER_SIZE": "-1"}, {}),
        ({"ROTATING_BUFFER_SIZE": "2"}, {"rotated_bytes": 2 << 20}),
        ({"NUMERICAL_CHECK": "1e-3_1e-5"}, {"bound": (1e-3, 1e-5)}),
        ({"NUMERICAL_CHECK": "0", "ENABLED": "0", "TUNING": "0"}, {}),
    ],
)
def test_tunableops_settings(settings, expected, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(f"PYTORCH_TUNABLEOP_{name}", value)
    assert Limits.from_environment() == Limits(**expected)


@pytest.mark.parametrize("switches", [(True, False), (False, True), (True, True)])
def test_pytorchs_tuner_sits_out_a_trial(switches, monkeypatch):
    now = dict(zip(("tuning", "record_untuned"), switches, strict=True))
    monkeypatch.setattr(torch.cuda.tunable, "is_enabled", lambda: True)
    for name in now:
        monkeypatch.setattr(torch.cuda.tunable, f"{name}_is_enabled", partial(now.get, name))
        monkeypatch.setattr(torch.cuda.tunable, f"{name}_enable", partial(now.__setitem__, name))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with scratch.isolated(Signature(()), torch.device("cuda")):
        assert not any(now.values())
    assert tuple(now.values()) == switches


def test_iterations_and_warm_up_are_honoured(monkeypatch):
    monkeypatch.setenv("PYTORCH_TUNABLEOP_MAX_TUNING_ITERATIONS", "1")
    monkeypatch.setenv("PYTORCH_TUNABLEOP_MAX_WARMUP_ITERATIONS", "5")
    toy = Counted(slower=slowly(double, 0.03))
    tuned_choice(toy.op, X)
    assert toy.calls["slower"] == 1 + 5 + 1


def test_the_numerical_check_is_an_added_bound(monkeypatch):
    def nearly(x):
        return x * 2 * (1 + 1e-6)

    assert tuned_choice(Counted("a", fast=nearly).op, X) == "fast"
    monkeypatch.setenv("PYTORCH_TUNABLEOP_NUMERICAL_CHECK", "1e-9_1e-9")
    assert tuned_choice(Counted("b", fast=nearly).op, X) == "stock"
    monkeypatch.setenv("PYTORCH_TUNABLEOP_NUMERICAL_CHECK", "100_100")
    assert tuned_choice(Counted("c", fast=lambda x: x * 3).op, X) == "stock"


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("HOTOPS_MODE", "tuen"),
        ("HOTOPS_VERBOSE", "4"),
        ("PYTORCH_TUNABLEOP_MAX_TUNING_ITERATIONS", "many"),
        ("PYTORCH_TUNABLEOP_MAX_TUNING_DURATION_MS", "nan"),
        ("PYTORCH_TUNABLEOP_NUMERICAL_CHECK", "1e-5"),
    ],
)
def test_a_bad_setting_is_named(setting, value, monkeypatch):
    monkeypatch.setenv(setting, value)
    with pytest.raises(ValueError, match=f"{setting} must be .*'{value}'"):
        tuned_choice(Counted().op, X)


@pytest.mark.parametrize("setting", ["HOTOPS_VERBOSE", "PYTORCH_TUNABLEOP_VERBOSE"])
@pytest.mark.parametrize("level", range(4))
def test_each_verbosity_adds_to_the_last(setting, level, monkeypatch, caplog):
    monkeypatch.setenv(setting, str(level))
    caplog.set_level(logging.DEBUG, "hotops")
    tuned_choice(Counted(fast=double, broken=lambda x: x.nothing).op, X)
    said = [
        (1, r"wrote counted .* to .*results.jsonl"),
        (1, r"results must match .*torch \d"),
        (2, "searching stock, fast, broken"),
        (2, r"chose fast.* median [\d.]+ \(95% interval"),
        (2, "skipped broken, which raised AttributeError"),
        (3, r"stock: \d+ calls; host us: median .* min .* max .* mean .* standard deviation"),
        (3, "runs fast: tuned"),
    ]
    assert [bool(re.search(words, caplog.text)) for _, words in said] == [level >= least for least, _ in said]


@pytest.mark.parametrize(("setting", "bars"), [({}, ["ends", "terminal"]), ({"TQDM_DISABLE": "1"}, [])])
def test_progress_shows_unless_it_is_disabled_or_would_fill_a_log(setting, bars, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    script = """
import sys
from types import SimpleNamespace
from hotops.tuner import log
log.progress(3, desc="ends")
log.progress(None, desc="endless")
sys.stderr.isatty = lambda: True
log.progress(None, desc="terminal")
sys.stderr = SimpleNamespace(write=sys.stderr.write, flush=sys.stderr.flush)
log.progress(None, desc="tee")
"""
    run = python("-c", script, **setting)
    assert (run.returncode, re.findall(r"([a-z]+): ", run.stderr)) == (0, bars)


def test_diagnostics_show_with_no_logging_set_up(tmp_path):
    script = """
import os, torch, hotops
from tests.tuner.support import Counted, tuned_choice
tuned_choice(Counted("first").op, torch.ones(3))
os.environ["PYTORCH_TUNABLEOP_VERBOSE_FILENAME"] = os.environ["LOG"]
tuned_choice(Counted("second").op, torch.ones(3))
"""
    run = python("-c", script, HOTOPS_VERBOSE="2", LOG=str(tmp_path / "log"))
    assert "hotops: first (float32[3].cpu): chose fast" in run.stderr
    assert "hotops: second (float32[3].cpu): chose fast" in (tmp_path / "log").read_text()
