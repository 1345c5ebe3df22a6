"""Kernels run on the GPU if there is one, and otherwise under Triton's interpreter."""

import dataclasses
import gc
import logging
import os
from contextlib import nullcontext

import pytest
import torch
from filelock import FileLock

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("HOTOPS_BACKEND", None)
# On recent Xeons, PyTorch's float16 convolution on the CPU does not return for some of the cases.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")

import hotops
from hotops.rewrite.model import calls
from hotops.rewrite.replay.segment import TOO_SHORT, Segment
from hotops.runtime import blas, device
from hotops.runtime.launch import Launch
from hotops.runtime.memory import Buffer
from hotops.runtime.tracing import fast_guard
from hotops.tuner import log, results, state
from tests import interpreter

pytest_plugins = ["tests.sampling"]
pytest.register_assert_rewrite("tests.ops.conformance")

torch.set_num_threads(1)  # pytest-xdist has the cores
torch.backends.cudnn.allow_tf32 = False
# pytest gives a handler to each logger that does not propagate, and with one here Dynamo describes all that it does.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    if device.interpreting():
        interpreter.quicken()


@pytest.fixture(autouse=True, scope="session")
def _float8_without_onednn():
    """PyTorch hands the product to oneDNN by the CPU's flags, and under the limit above oneDNN refuses it."""
    stock = blas.scaled_mm

    def scaled_mm(*args, **options):
        was_enabled = torch.backends.mkldnn.enabled
        torch._C._set_mkldnn_enabled(False)  # importing PyTorch's own test helpers freezes the attribute
        try:
            return stock(*args, **options)
        finally:
            torch._C._set_mkldnn_enabled(was_enabled)

    blas.scaled_mm = scaled_mm


@pytest.fixture(autouse=True, scope="session")
def _quicker_garbage_collection():
    """Each full collection would walk all of PyTorch, and every test."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _fast_guards_at_once(monkeypatch):
    """They only stand in front of Dynamo's, so every test of tracing then checks both."""
    monkeypatch.setattr(fast_guard, "WARM_UPS", 1)
    monkeypatch.setattr(fast_guard, "LEAST_TENSORS", 1)


@pytest.fixture(autouse=True)
def _no_rehearsal(request, monkeypatch):
    """It runs only where Triton's cache lacks a kernel, so a test's spies would see its calls on some runs."""
    if not request.node.get_closest_marker("rehearsed"):
        monkeypatch.setattr("hotops.rewrite.precompile._precompile", lambda *_: None)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def results_path(tmp_path, monkeypatch):
    """Each test has a results file of its own, and no choice or warning left over from another."""
    for setting in [name for name in os.environ if name.startswith(("HOTOPS_", "PYTORCH_TUNABLEOP_"))]:
        monkeypatch.delenv(setting)
    path = tmp_path / "results.jsonl"
    monkeypatch.setenv("HOTOPS_RESULTS", str(path))
    state.reconsider_choices()
    log.warn_once.cache_clear()
    yield path
    results.close_all()


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """An element that no kernel writes shows up as NaN, or as an impossible index."""
    allocate = Buffer.__call__
    monkeypatch.setattr(
        Buffer, "__call__", lambda self: allocate(self).fill_(torch.nan if self.dtype.is_floating_point else 127)
    )


@pytest.fixture(autouse=True)
def _no_word_of_missing_kernels(request, monkeypatch):
    """Many tests' models are meant to get none, and make any other warning an error."""
    if not request.node.get_closest_marker("outspoken"):
        monkeypatch.setattr(calls.State, "_say_why_no_kernel", lambda *_: None)


@pytest.fixture(autouse=True)
def _sharing_the_gpu(request, tmp_path_factory):
    """Workers take turns at the tests marked `gib`, and keep little memory between tests."""
    if device.interpreting():
        yield
        return
    need = request.node.get_closest_marker("gib")
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock") if need else nullcontext():
        if need and torch.cuda.mem_get_info()[0] < need.args[0] << 30:
            pytest.skip(f"needs {need.args[0]} GiB of GPU memory")
        yield
        if torch.cuda.memory_reserved(0) > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture
def plain_by_default(monkeypatch):
    """For tests that count calls from Python, which a replay does not make. `graphs=True` still replays."""
    monkeypatch.setattr(Segment, "why_not_worthwhile", lambda *_: TOO_SHORT)


@pytest.fixture
def launches(monkeypatch, plain_by_default):
    """The names of the kernels launched so far."""
    names, launch = [], Launch.__call__

    def spy(self, *args):
        if self.kernel.__name__ != "probe":
            names.append(self.kernel.__name__)
        launch(self, *args)

    monkeypatch.setattr(Launch, "__call__", spy)
    return names


@pytest.fixture
def triton_backend():
    with hotops.backend("triton"):
        yield


@pytest.fixture
def h200(monkeypatch):
    """Rules choose as they would there, with nothing shipped. No kernel may run."""
    device.obstacle(torch.device("cpu"))  # or what it finds under the pretence could stay in its cache
    monkeypatch.setattr(device, "facts", lambda _: device.Facts(processors=132, nvidia=True, shared=227 << 10))
    monkeypatch.setattr(device, "interpreting", lambda: False)
    monkeypatch.setattr(device, "obstacle", lambda _: None)
    monkeypatch.setattr("hotops.tuner.choosing.best_known", lambda _: None)


@pytest.fixture
def hopper(h200, monkeypatch):
    """The same, with its matrix units, and as a family that has been measured."""
    facts = dataclasses.replace(device.facts(None), multiplies_from_shared=True)
    monkeypatch.setattr(device, "facts", lambda _: facts)
    monkeypatch.setattr("hotops.tuner.choosing._is_unmeasured", lambda _: False)
