"""Finding a graph's kernels, and compiling them at once. Without a GPU, they compile and do nothing."""

import io
import json
import os
import sys
import threading
from functools import partial

import pytest
import torch
from torch import fx

import hotops
from hotops.ops.conv_norm.kernels import backward, tiles
from hotops.ops.core.suites import Maker, suites
from hotops.rewrite import precompile
from hotops.runtime import compiling, hollow
from hotops.runtime.lazy import cached_property
from hotops.tuner import dispatch
from hotops.tuner.arguments import replace_each
from tests.ops.cross_compile import kernel_candidates, launches_of
from tests.support import DEVICE, Net, python

SCRIPT = """
import copy, json, threading, types, torch, triton, hotops
from torch import nn
from hotops.rewrite import precompile
from hotops.runtime import compiling, launch, machine
from tests.ops.cross_compile import pretend
from tests.support import DEVICE, Net, images

if DEVICE.type == "cpu":
    pretend("sm_90")
    driver, launch._direct_verdict = triton.runtime.driver.active, False
    driver.launcher_cls = lambda *_: lambda *_: None
    driver.utils = types.SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": 1 << 20},
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
    )

def state():
    on_gpu = [torch.cuda.get_rng_state().tolist(), torch.cuda.max_memory_allocated()] if x.is_cuda else []
    tensors = [(each._version, each.tolist(), each.grad) for each in (*model.parameters(), *model.buffers(), x)]
    return repr([torch.get_rng_state().tolist(), on_gpu, tensors, threading.active_count(), torch.is_grad_enabled()])

def watched(*args):
    before = state()
    rehearse(*args)
    seen["unchanged"].append(state() == before)

seen, machine.cores = {"unchanged": [], "hits": []}, lambda: 2
rehearse, precompile._precompile = precompile._precompile, watched
triton.knobs.compilation.listener = lambda cache_hit, **_: seen["hits"].append(cache_hit)
net = nn.Sequential(Net(), nn.Dropout(), nn.AdaptiveAvgPool2d(1)).to(DEVICE, memory_format=torch.channels_last)
x = images()
for start in "cold", "warm":
    model = hotops.accelerate(copy.deepcopy(net))
    with hotops.backend("triton"):
        model(x).sum().backward()
print(json.dumps(seen))
"""


@pytest.mark.long
@pytest.mark.parametrize("is_writable", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_one_rehearsal_finds_every_kernel_and_changes_nothing(is_writable, tmp_path):
    (tmp_path / "file").touch()
    run = python("-c", SCRIPT, TRITON_CACHE_DIR=str(tmp_path if is_writable else tmp_path / "file" / "cache"))
    assert run.returncode == 0, run.stderr
    assert not run.stderr if is_writable else run.stderr.count("hotops: cannot write") == 1
    seen = json.loads(run.stdout)
    assert seen["unchanged"] == [True]
    assert len(seen["hits"]) >= 6
    assert all(seen["hits"])


@pytest.mark.parametrize("suite", suites(), ids=lambda suite: suite.table or suite.operator.name)
def test_on_hollow_tensors_a_family_makes_the_same_launches(suite):
    def kernels(args):
        made = launches_of(kernel_candidates(suite.operator, args)[0], args)
        return [(each.kernel, [x if x is None else (x.dtype, x.stride()) for x in xs]) for each, xs, _ in made]

    for case in (case for case in suite.cases if case.cross_compile):
        args = case.build(Maker(DEVICE, case.dtypes[0]))
        twins = replace_each(torch.Tensor, lambda each: hollow.like(each).requires_grad_(each.requires_grad), args)
        with compiling.dry_run({}):
            expected = kernels(args)
            with dispatch.forecasting(), hollow.rehearsal():
                assert kernels(twins) == expected, case.name


def test_a_rehearsal_passes_over_collectives_and_calls_that_fail(monkeypatch):
    def collective(x):
        seen.append("collective")

    def noted(x):
        (y := x * 2).register_hook(lambda grad: seen.append(tuple(grad.shape)))
        return y

    seen, graph = [], fx.Graph()
    value = graph.placeholder("x")
    for size, target in enumerate([collective, lambda x: x.sum().item()], 2):
        value = graph.call_function(target, (graph.call_function(noted, (value,)),))
        value.meta["example_value"] = torch.ones(size, requires_grad=True)
    graph.output(graph.call_function(noted, (value,)))
    monkeypatch.setattr(precompile.effects, "communicates", lambda node: node.target is collective)
    with hollow.rehearsal():
        precompile._rehearse(fx.GraphModule({}, graph), [torch.ones(1, requires_grad=True)])
    assert seen == [(3,), (2,), (1,)]


@pytest.mark.parametrize(("is_terminal", "rank", "shows"), [(True, 0, True), (False, 0, False), (True, 1, False)])
def test_progress_shows_on_the_first_ranks_terminal_alone(is_terminal, rank, shows, monkeypatch, tmp_path):
    stream, threads = io.StringIO(), set(threading.enumerate())
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(compiling, "QUIET_SECONDS", 0)
    for name, value in {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2, "TRITON_CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    compiling.compile_all({i: (tmp_path / str(i)).touch for i in range(3)}, timeout=None)
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]
    assert "hotops: compiling" in stream.getvalue() if shows else not stream.getvalue()
    assert set(threading.enumerate()) <= threads


def test_the_longest_compilations_start_first_unless_time_is_limited(monkeypatch):
    # The third multiplies matrices only in a helper of another module.
    kernels, orders = [tiles.combine_splits, backward.parameter_gradients, backward.recheck_slopes], []
    monkeypatch.setenv("HOTOPS_COMPILE_WORKERS", "2")
    monkeypatch.setattr(compiling.workers, "run_all", lambda jobs, *_: orders.append(jobs))
    for timeout in None, 60:
        compiling.compile_all({(compiling._effort(each), "key"): each for each in kernels}, timeout)
    assert orders == [kernels[::-1], kernels]


def test_a_launch_that_is_being_built_may_wait_for_a_rehearsal():
    class Candidate:
        @cached_property
        def launch(self):
            if self is real:
                (thread := threading.Thread(target=lambda: rehearsed.launch, daemon=True)).start()
                thread.join(10)
            return list(vars(rehearsed))

    real, rehearsed = Candidate(), Candidate()
    assert real.launch == ["launch"]
    assert real.launch is real.launch


def test_a_setting_forbids_forking(monkeypatch):
    monkeypatch.setattr(os, "fork", partial(pytest.fail, "it forked"))
    monkeypatch.setenv("HOTOPS_COMPILE_WORKERS", "0")
    compiling.compile_all({1: tuple, 2: tuple}, timeout=None)
    monkeypatch.setenv("HOTOPS_COMPILE_WORKERS", "many")
    with pytest.raises(ValueError, match="HOTOPS_COMPILE_WORKERS must be a whole number, not 'many'"):
        hotops.accelerate(Net())
