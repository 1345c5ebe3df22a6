"""The manual's examples run, its commands parse, and its links lead somewhere."""

import copy
import os
import pydoc
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import click
import pytest
import torch
import torch.distributed as dist
from markdown_it import MarkdownIt

import hotops
from hotops.cli.main import commands
from tests.support import DEVICE, IMPORT_PATH, ROOT, Net, assert_close, images
from tests.tunableop.support import HEADER, LINEAR, write
from tests.tuner.support import entries

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@cache
def tokens(page):
    parsed = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in parsed for token in (block, *(block.children or ()))]


def blocks(page, *languages):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info in languages]


def on_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def stand_ins():
    """What the examples leave to the reader."""
    model = Net().to(DEVICE)
    model.blocks = [model.stem, model.block]
    norm = torch.nn.BatchNorm2d(8, device=DEVICE)
    return {
        "model": model,
        "images": images(),
        "loader": [(images(), torch.zeros(2, 3, 3, dtype=torch.long))],
        "criterion": torch.nn.CrossEntropyLoss(),
        "x": images(2, 8, 6, 6),
        "shortcut": images(2, 8, 6, 6),
        "my_softmax": lambda x, dim: x.log_softmax(dim).exp(),
        **{name: getattr(norm, name) for name in ("running_mean", "running_var", "weight", "bias")},
    }


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@on_each([page for page in PAGES if blocks(page, "python") and page.name != "recipes.md"])  # see test_recipes
@pytest.mark.filterwarnings("error:hotops")
def test_the_examples_run_and_leave_the_model_right(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    needs_entry_point = any('backend="hotops"' in code for code in blocks(page, "python"))
    if needs_entry_point and not metadata.entry_points(group="torch_dynamo_backends", name="hotops"):
        pytest.skip("hotops is not installed")
    if any("torch.distributed" in code for code in blocks(page, "python")):
        request.getfixturevalue("one_rank")
    names = {"torch": torch, "hotops": hotops, "Path": Path}
    for code in blocks(page, "python"):
        names |= stand_ins()
        stock, batch = copy.deepcopy(names["model"]), names["images"]
        exec(code.replace('"cuda"', repr(DEVICE.type)), names)
        if "optimizer.step()" in code:
            stock.load_state_dict(names["model"].state_dict())
        assert_close(names["model"](batch), stock(batch))


def command_lines(page, program):
    """The arguments after `program`, in shell blocks and in `code`. What is [optional] is taken."""
    lines = [line for block in blocks(page, "sh", "console") for line in block.replace("\\\n", " ").splitlines()]
    lines += [token.content for token in tokens(page) if token.type == "code_inline"]
    for line in lines:
        if found := re.match(rf"(?:\$ )?(?:\w+=\S+ )*(?:\S+/bin/|\S+ -m )?{program} ([^|>;&]+)", line):
            yield shlex.split(re.sub(r"[][]|\.\.\.", "", found[1]), comments=True)


def parse(words):
    """Goes no further than the words: the files that they name need not exist."""
    command = commands
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_parser(click.Context(command)).parse_args(words)[1]


def test_the_commands_parse():
    found = [(page.name, words) for page in PAGES for words in command_lines(page, "hotops")]
    assert ("tuning.md", ["tune", "job.jsonl"]) in found
    assert [(name, words) for name, words in found if parse(list(words))] == []


TRAIN = """
import torch, hotops.functional as H
from tests.support import DEVICE
H.max_pool2d(torch.randn(2, 8, 6, 6, device=DEVICE), 2)
"""


def run_in_a_shell(examples, folder, after=""):
    """Gives the output. `after` follows each `hotops` command."""
    programs = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; hotops() {{ python -m hotops "$@" {after}; }}\n'
    command = ["bash", "-ec", "".join([programs, *examples])]
    return subprocess.check_output(command, cwd=folder, env=os.environ | IMPORT_PATH, text=True)


@pytest.mark.long
def test_the_shell_examples_check_the_operators(tmp_path):
    """A slow machine may reach no case within this budget, and the status is then 1."""
    examples = [block for block in blocks(ROOT / "docs/amd.md", "sh") if block.startswith("hotops")]
    output = run_in_a_shell(examples, tmp_path, "--budget 5 || [ $? = 1 ]")
    assert len(re.findall("All that was checked matches|NOTHING WAS CHECKED", output)) == 2
    assert len(list(tmp_path.glob("hotops-check-*.json"))) == 2


@pytest.mark.long
def test_the_shell_examples_tune_and_keep_results(tmp_path, results_path):
    (tmp_path / "train.py").write_text(TRAIN)
    write(tmp_path / "tunableop_results0.csv", *HEADER, f"{LINEAR},Default,0.1")
    write(tmp_path / "tunableop_untuned0.csv", LINEAR)
    run_in_a_shell(blocks(ROOT / "docs/tuning.md", "sh"), tmp_path)
    assert "max_pool2d" in {each["operator"] for each in entries(results_path) if "choice" in each}
    assert all(LINEAR in (tmp_path / name).read_text() for name in ("all.csv", "untuned.csv"))


@pytest.fixture
def clone(tmp_path):
    """Its .venv is set up, and runs this Python. Each program gets a small part of its usual work."""
    built = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("src", "tests", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=built, copy_function=shutil.copy)  # make compares times
    for name in ("Makefile", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    programs = {
        "python": '"$@"',
        "hotops": '-m hotops "$@" --batch 2 --size 32',
        "pytest": '-m pytest "$@" --collect-only --quiet',
        "pip": '-m pip "$@" --no-deps --no-index --no-build-isolation --no-compile --target site',
    }
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, arguments in programs.items():
        (program := tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{shlex.quote(sys.executable)} {arguments}\n")
        program.chmod(0o755)
    for extra in ("bench", "test"):
        (tmp_path / f".venv/{extra}.ready").touch()
    return tmp_path


def run_in_a_clone(example, clone):
    """Gives the output. This run's own options, from pytest and from make, stay here."""
    inherited = {name: value for name, value in os.environ.items() if not re.match("PYTEST|MAKE|TRITON_INTER", name)}
    own = {
        "PATH": f"{clone}/.venv/bin:{os.environ['PATH']}",
        "PYTHONPATH": f"{clone}/src",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",  # pytest-xdist has the cores
        "PYTEST_XDIST_AUTO_NUM_WORKERS": "0",
        "TESTS": "tests/test_package.py::test_the_torch_range_that_is_stated_is_the_one_that_is_tested",
    }
    return subprocess.check_output(["bash", "-ec", example], cwd=clone, env=inherited | own, text=True)


@pytest.mark.long
def test_the_readmes_commands_install_demonstrate_and_test(clone):
    output = run_in_a_clone(*blocks(ROOT / "README.md", "sh"), clone)
    assert (clone / "site/bin/hotops").exists()
    assert "resnet50, training" in output
    assert "1 passed" in output


@pytest.mark.long
def test_the_shell_examples_test_for_amd(clone):
    (example,) = (block for block in blocks(ROOT / "docs/amd.md", "sh") if block.startswith("make"))
    output = run_in_a_clone(example.replace("amd_kernels", "amd_kernels cat-in-networks-cat-1 --target gfx942"), clone)
    assert "1 passed" in output
    assert "tests/amd/test_operators.py::" in output
    assert re.search(r"^  \w+ +gfx942 +\d+", output, re.MULTILINE)


def test_the_make_targets_and_files_that_are_named_exist():
    targets = {words[0] for page in PAGES for words in command_lines(page, "make")}
    assert {"demo", "test"} <= targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    code = " ".join(token.content for page in PAGES for token in tokens(page) if token.type == "code_inline")
    paths = re.findall(r"(?<![\w/])(?:benchmarks|scripts|tests)/[\w/.-]+", code)
    assert "scripts/ship_results.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    titles = (parsed[i + 1].content for i, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for token in tokens(page):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@on_each(PAGES)
def test_the_links_resolve(page):
    assert [(path, at) for path, at in links(page) if not path.exists() or (at and at not in anchors(path))] == []


def test_the_help_that_is_named_exists():
    code = [token.content for page in PAGES for token in tokens(page) if token.type == "code_inline"]
    names = {found[1] for each in code if (found := re.fullmatch(r'help\("?([\w.]+)"?\)', each))}
    assert "hotops.functional" in names
    assert [name for name in names if "\n\n" not in pydoc.locate(name).__doc__] == []


def test_every_public_name_is_in_the_manual():
    text = " ".join(page.read_text("utf-8") for page in PAGES)
    names = [*hotops.__all__, *(re.sub(r"(?<=pool)\dd", "", name) for name in hotops.functional.__all__)]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


def test_every_page_is_within_two_links_of_the_readme():
    listed = {path for path, _ in links(PAGES[0])} & set(PAGES)
    assert set(PAGES[1:]) <= listed | {path for page in listed for path, _ in links(page)}
