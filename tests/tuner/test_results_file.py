import codecs
import errno
import json
import multiprocessing
import os
import random
import time
from dataclasses import replace

import filelock
import pytest
import torch

import hotops
from hotops.tuner import results, results_file, state
from hotops.tuner.entry import Entry
from hotops.tuner.results_file import Refused, ResultsFile
from tests.tuner.support import Calls, Counted, entries, tuned_choice

X = torch.arange(64.0)


def line(name, **fields):
    return replace(Entry(name, "problem", "device", "torch 2", "abc", "full", "None", "fast"), **fields).line


A, B, C = map(line, "abc")


def names(path):
    file = ResultsFile(path)
    file.refresh()
    return "".join(entry.operator for entry in file.index)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        f"{A}\r\n{B}\r\n".encode(),
        f"{A}\r{B}\r".encode(),
        codecs.BOM_UTF8 + f"{A}\n".encode() + codecs.BOM_UTF8 + f"{B}\n".encode(),
        f"\n\n{A}\n \t\n  {B} \n\n".encode(),
        f"{A}\n{B}".encode(),
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        codecs.BOM_UTF16_BE + f"{A}\n{B}\n".encode("utf-16-be"),
        bytes(99) + f"\n{A}\n{B}\n".encode(),
        f"{A}\n{json.dumps(json.loads(B) | {'note': 1}, sort_keys=True, separators=(',', ':'))}\n".encode(),
    ],
    ids=["CRLF", "CR", "BOM", "blank lines", "no last newline", "UTF-16", "big-endian", "zeros", "reformatted"],
)
def test_a_file_as_tools_save_it_loads_and_grows(data, results_path):
    results_path.write_bytes(data)
    file = ResultsFile(results_path)
    assert file.append([A, C]) == 1
    assert names(results_path) == "".join(entry.operator for entry in file.index) == "abc"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (f"{A}\n{B}\n{C[:40]}", "line 3: cut short"),
        (f"{A[:9]}\n{A}\r\n\r\n{B}\n", "line 1: cut short"),
        (f"<<<<<<< HEAD\n{A}\n=======\n{B}\n>>>>>>> main\n", "line 1: a git conflict marker; line 3: .*; line 5: "),
        (f"# mine\n{A}\n{B}\n[1]\n", "line 1: not JSON; line 4: not an entry"),
        (f"{A}\n{B}\n{line('c', choice=3)}\n", "line 3: choice is missing, or is not text"),
        (f"{A}\n{B}\n{line(None)}\n", "line 3: operator is missing"),
        (f"{A}{B}\nx\ny\nz\n", "line 2: not JSON"),
        (f"{A}\n{C[:50]}{B}\n", "line 2: cut short or damaged"),
        (f"{A}\n{B}\n{'[' * 100_000}\n", "line 3: not JSON"),
    ],
    ids=range(9),
)
def test_bad_lines_are_named_and_the_rest_load(text, warning, results_path):
    results_path.write_bytes(text.encode())
    file = ResultsFile(results_path)
    with pytest.warns(RuntimeWarning, match=warning):
        file.append([line("d")])
    assert results_path.read_bytes().startswith(text.encode())
    assert names(results_path) == "abd"


@pytest.mark.filterwarnings("ignore:hotops")
def test_a_file_cut_at_any_byte_keeps_its_whole_lines(results_path):
    data = f"{A}\n{B}\n".encode()
    for size in range(len(data)):
        results_path.write_bytes(data[:size])
        ResultsFile(results_path).append([C])
        assert names(results_path) == "a" * (size >= len(A)) + "b" * (size >= len(data) - 1) + "c"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Validator,PT_VERSION,2.5.0\nGemmTunableOp_Half_NN,nn_1_2_3,Default,0.1\n", "not a hotops results file"),
        (b'{"loss": 1.5}\n{"loss": 1.2}\n', "not a hotops results file"),
        (b'{\n"a": 1}\n', "not a hotops results file"),
        (b"# notes\n", "not a hotops results file"),
        (bytes(range(256)) * 9, "not a hotops results file"),
        (bytes(99), "not a hotops results file"),
        (f"Use lines like\n\n{A}\n\nand see.\n".encode(), "not a hotops results file"),
        (f'{A}\n{{"hotops_format": 3, "all": "new"}}\n'.encode(), "format 3, and this release of hotops reads"),
        (json.dumps([json.loads(A)], indent=2).encode(), "is a JSON array, and must have one entry a line"),
        (json.dumps(json.loads(A), indent=2).encode(), "is indented, and must have one entry a line"),
    ],
    ids=range(10),
)
def test_a_foreign_or_newer_file_is_refused_by_name_and_left_alone(data, cause, results_path, monkeypatch):
    results_path.write_bytes(data)
    named = f"results.jsonl is refused: .*{cause}"
    with pytest.raises(Refused, match=named):
        hotops.tune(Calls(), X)
    with pytest.raises(Refused, match=named):
        tuned_choice(Counted().op, X)
    monkeypatch.setenv("HOTOPS_MODE", "tune")
    with pytest.warns(RuntimeWarning, match=named):
        assert Counted().op.choice(X) == "fast"
    assert (results_path.read_bytes(), os.listdir(results_path.parent)) == (data, [results_path.name])


def test_a_file_past_the_limit_is_refused_unread(results_path, monkeypatch):
    with results_path.open("w") as file:
        file.truncate(results_file.MAX_BYTES + 1)
    monkeypatch.setattr(ResultsFile, "_read", None)
    with pytest.raises(Refused, match="larger than the limit of 1024 MiB"):
        names(results_path)


def test_a_file_is_not_grown_past_the_limit(results_path, monkeypatch):
    monkeypatch.setattr(results_file, "MAX_BYTES", len(A) + 9)
    ResultsFile(results_path).append([A])
    with pytest.raises(OSError, match="reached the limit"):
        ResultsFile(results_path).append([B])
    assert names(results_path) == "a"


def test_changes_by_others_are_seen(results_path):
    file = ResultsFile(results_path)
    for text, expected in [(f"{A}\n", "a"), (f"{A}\n{B}", "ab"), (f"{A}\n{B}\n{C}\n", "abc"), (f"{C}\n" * 4, "c")]:
        results_path.write_text(text)
        file.refresh()
        assert "".join(entry.operator for entry in file.index) == expected
    results_path.unlink()
    file.refresh()
    assert list(file.index) == []


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"libraries": "torch 1.0"}, "stale result for a: it was measured with torch 1.0, not torch 2"),
        ({"revision": "0"}, "stale result for a: the operator's code has changed"),
        ({"choice": "__import__('os').abort()"}, "is not one of stock, fast"),
    ],
)
def test_one_stale_entry_is_skipped_with_its_reason(change, warning, results_path):
    a, b = Counted("a").op, Counted("b").op
    assert [tuned_choice(op, X) for op in (a, b)] == ["fast", "fast"]
    first, second = entries(results_path)
    results_path.write_text("\n".join(map(json.dumps, [first | change, first | {"device": "another"}, second])))
    state.reconsider_choices()
    with pytest.warns(RuntimeWarning, match=warning):
        assert [op.choice(X) for op in (a, b)] == ["stock", "fast"]
    assert tuned_choice(a, X) == "fast"


@pytest.mark.filterwarnings("error")
def test_devices_share_a_file(results_path):
    op = Counted().op
    tuned_choice(op, X)
    results_path.write_text(json.dumps(entries(results_path)[0] | {"device": "another"}) + "\n")
    state.reconsider_choices()
    assert op.choice(X) == "stock"
    assert tuned_choice(op, X) == "fast"
    assert len({each["device"] for each in entries(results_path)}) == 2


def test_the_default_file_is_in_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("HOTOPS_RESULTS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tuned_choice(Counted().op, X)
    assert names(tmp_path / "cache/hotops/results.jsonl") == "counted"


def test_a_folder_that_cannot_be_made_is_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # the tests may run as root, whom permissions do not stop
    monkeypatch.setenv("HOTOPS_RESULTS", str(tmp_path / "file/results.jsonl"))
    with pytest.warns(RuntimeWarning, match="cannot write .*file/results.jsonl"):
        assert tuned_choice(Counted().op, X) == "fast"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_is_a_warning_and_is_made_up_for(code, results_path, monkeypatch):
    def fail(_):
        raise OSError(code, os.strerror(code))

    tuned_choice(Counted("a").op, X)
    with monkeypatch.context() as failing, pytest.warns(RuntimeWarning, match=os.strerror(code)):  # noqa: PT031
        failing.setattr(os, "fsync", fail)
        assert tuned_choice(Counted("b").op, X) == "fast"
    assert names(results_path) == "a"
    tuned_choice(Counted("c").op, X)
    assert names(results_path) == "abc"


def test_a_held_lock_is_a_warning_and_the_result_is_written_at_the_end(results_path, monkeypatch):
    monkeypatch.setattr(results, "LOCK_SECONDS", 0.05)
    with hotops.tuning(), filelock.FileLock(f"{results_path}.lock"), pytest.warns(RuntimeWarning, match="its lock"):
        assert Counted().op.choice(X) == "fast"
    assert names(results_path) == "counted"


def test_a_refused_file_is_read_once(results_path, monkeypatch):
    results_path.write_text(f'{A}\n{{"hotops_format": 3}}\n')
    file = ResultsFile(results_path)
    for _ in range(2):
        with pytest.raises(Refused, match="format 3"):
            file.refresh()
        monkeypatch.setattr(ResultsFile, "_read", None)


def write_for_ever(path, name):
    file = ResultsFile(path)
    for i in range(10**6):
        file.append([line(f"{name}-{i}")])
        if i % 7 == 3:
            with file.rewriting() as lines:
                lines.sort()
        (path.parent / f"done {name}-{i}").touch()


@pytest.mark.filterwarnings("ignore:hotops", "ignore:.*fork")
def test_killed_writers_lose_no_finished_result(results_path):
    def start(name):
        writer = multiprocessing.get_context("fork").Process(target=write_for_ever, args=(results_path, name))
        writer.start()
        return writer

    def finished():
        return {path.name.removeprefix("done ") for path in results_path.parent.glob("done *")}

    chance, writers, started = random.Random(0), [start(i) for i in range(8)], 8
    try:
        while started < 30 or (len(finished()) < 30 and started < 999):
            time.sleep(chance.uniform(0, 0.1))
            writers.append(start(started := started + 1))
            victim = writers.pop(chance.randrange(8))
            victim.kill()
            victim.join()
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    file = ResultsFile(results_path)
    file.refresh()
    assert len(finished()) >= 30
    assert finished() <= {entry.operator for entry in file.index}


def test_format_1_opens_whole(results_path):
    results_path.write_text(
        '{"hotops_format": 1, "operator": "op", "problem": "float32[64]", "choice": "b", "replay": "a", '
        '"search": "full", "device": "GPU (sm_90 x 1)", "libraries": "torch 2.11", "revision": "0123456789ab", '
        '"call": "float32[60], {}", "microseconds": {"a": [1.5, 9.0], "b": [2.0, 4.0]}, "skipped": {"c": "raised"}}\n'
    )
    file = ResultsFile(results_path)
    file.refresh()
    (entry,) = file.index
    assert (entry.choice, entry.replay, entry.cost("a"), entry.skipped) == ("b", "a", 10.5, {"c": "raised"})
    assert entry.line.replace('format": 2', 'format": 1') + "\n" == results_path.read_text()
