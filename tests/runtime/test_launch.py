import importlib
import logging
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import triton

from hotops.runtime import launch as launching
from hotops.runtime.device import Facts
from hotops.runtime.jit import probe
from hotops.runtime.launch import Launch, hidden
from tests.support import DEVICE, needs_gpu, python


def revealed(value):
    return (value - hidden([0])[0]) // 2


class FakeCompiled:
    function = packed_metadata = None

    def __init__(self, run):
        self.run = run


class FakeKernel:
    """Stands in for a compiled `probe`, and notes the route of each launch."""

    arg_names = probe.arg_names

    def __init__(self, direct_gain=1.0):
        self.routes, self.tensors, self.direct_gain = [], {}, direct_gain

    def __getitem__(self, grid):
        def ordinary(source, absent, out, gain, pair, size, **_):
            self.routes.append("ordinary")
            self.tensors |= {source.data_ptr(): source, out.data_ptr(): out}
            out.copy_(source * gain + size + revealed(pair[1]))
            self.compiled = weakref.ref(compiled := FakeCompiled(self.direct))
            return compiled

        return ordinary

    def direct(self, *args):
        self.routes.append("direct")
        source, _, out, gain, pair, size, _ = args[9:]
        self.tensors[out].copy_(self.tensors[source] * gain * self.direct_gain + size + revealed(pair[1]))


@pytest.fixture
def unproven(monkeypatch):
    monkeypatch.setattr(launching, "_direct_verdict", None)


@pytest.fixture
def fake_gpu(monkeypatch, unproven):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr("hotops.runtime.device.facts", lambda _: Facts(processors=2))


def run(kernel, device, offsets):
    launch = Launch(kernel, device, (2,), warps=1, size=5, BLOCK=16)
    source, out = torch.arange(33.0, device=device), torch.empty(32, device=device)
    for gain, offset in enumerate(offsets):
        launch((source[offset : offset + 32], None, out), float(gain), hidden((1, gain)))
        assert torch.equal(out, source[offset : offset + 32] * gain + 5 + gain)
    return launch


def test_aligned_launches_go_direct_once_proven(fake_gpu, monkeypatch):
    monkeypatch.setattr("hotops.runtime.jit.probe", FakeKernel())
    kernel = FakeKernel()
    run(kernel, torch.device("cpu"), offsets=[1, 0, 0, 1, 0])
    assert kernel.routes == ["ordinary", "ordinary", "direct", "ordinary", "direct"]


def test_a_launch_keeps_its_kernel_loaded(fake_gpu, monkeypatch):
    monkeypatch.setattr("hotops.runtime.jit.probe", FakeKernel())
    kernel = FakeKernel()
    launch = run(kernel, torch.device("cpu"), offsets=[0, 0])
    assert kernel.routes == ["ordinary", "direct"]
    assert kernel.compiled() is not None
    del launch
    assert kernel.compiled() is None


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_chained", [True, False])
def test_launches_and_the_self_check_give_way_to_hooks(hook, is_chained, fake_gpu, monkeypatch):
    monkeypatch.setattr("hotops.runtime.jit.probe", check := FakeKernel())
    kernel, source, out = FakeKernel(), torch.ones(32), torch.empty(32)
    launch = Launch(kernel, torch.device("cpu"), (2,), warps=1, size=5, BLOCK=16)
    for is_hooked in True, False, False, True, False:
        with monkeypatch.context() as patch:
            if is_hooked and is_chained:
                patch.setattr(getattr(triton.knobs.runtime, hook), "calls", [print])
            elif is_hooked:
                patch.setattr(triton.knobs.runtime, hook, print)
            launch((source, None, out), 1.0, hidden((0, 0)))
    assert kernel.routes == ["ordinary", "ordinary", "direct", "ordinary", "direct"]
    assert check.routes == ["ordinary", "direct"]


def adopted(launcher, monkeypatch):
    """A launch of `probe` that goes direct, and the arguments that `launcher` would be called with."""
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 77)
    launch, source = Launch(probe, torch.device("cpu"), (2, 3), warps=1, size=5, BLOCK=16), torch.ones(32)
    launch._adopt(SimpleNamespace(run=launcher, function=99, packed_metadata=(1, 1, 0)))
    pointers = source.data_ptr(), 0, source.data_ptr()
    arguments = 2, 3, 1, 77, 99, (1, 1, 0), None, None, None, *pointers, 1.5, (7, 9), 5, 16
    return lambda: launch((source, None, source), 1.5, (7, 9)), arguments


@pytest.mark.parametrize("scratch", [0, 64])
@pytest.mark.parametrize(("vendor", "name"), [("nvidia", "CudaLauncher"), ("amd", "HIPLauncher")])
def test_tritons_c_function_gets_what_its_launcher_would_pass(vendor, name, scratch, fake_gpu, monkeypatch):
    driver = importlib.import_module(f"triton.backends.{vendor}.driver")
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace())
    allocator = SimpleNamespace(get=lambda: lambda size, *_: f"{size} bytes")
    monkeypatch.setattr(driver._allocation, "_profile_allocator", allocator)
    monkeypatch.setattr(driver._allocation, "has_profile_allocator", lambda: True, raising=False)
    launcher, passed, callers = object.__new__(getattr(driver, name)), [], []
    vars(launcher).update(
        launch=lambda *args: (passed.append(args), callers.append(sys._getframe(1).f_globals["__name__"])),
        global_scratch_size=0, global_scratch_align=1, profile_scratch_size=scratch, profile_scratch_align=1,
        launch_cooperative_grid=False, launch_pdl=True, num_ctas=1, warp_size=64, gsan_enabled=False,
        arg_annotations=["annotations"], kernel_signature=b"signature",
    )  # fmt: skip
    launch, arguments = adopted(launcher, monkeypatch)
    launch()
    launcher(*arguments)
    assert passed == [passed[1]] * 2
    assert callers[0] == (driver if scratch else launching).__name__


@pytest.mark.parametrize(
    "body",
    [
        lambda launch, args: launch(*args, "more"),
        lambda launch, args: launch(*args[:3], int(args[3]), *args[4:]),
        lambda launch, args: launch(*args[:3], [args[3]], *args[4:]),
        lambda launch, args: (launch(*args), launch(*args)),
    ],
    ids=["adds an argument", "reads the stream", "wraps the stream", "launches twice"],
)
def test_a_launcher_of_unknown_form_is_called_itself(body, fake_gpu, monkeypatch):
    class Launcher:
        def launch(self, *args):
            passed.append(args)

        def __call__(self, *args):
            body(self.launch, args)

    passed = []
    launch, arguments = adopted(Launcher(), monkeypatch)
    launch()
    direct, passed = passed, []
    Launcher()(*arguments)
    assert direct == passed


def test_every_kernels_constants_reach_a_compilation_hook_as_json():
    script = """
import json, triton
from hotops.ops.core.suites import Maker, suites
from tests.ops.cross_compile import kernel_candidates, launches_of, pretend

pretend("sm_90")
names = set()
# A true answer tells Triton not to compile.
hook = lambda compile, **_: not names.add(json.loads(compile["specialization_data"])["name"])
triton.knobs.runtime.jit_cache_hook = hook
for suite in suites():
    for args in (case.build(Maker("cpu", case.dtypes[0])) for case in suite.cases if case.cross_compile):
        for run in kernel_candidates(suite.operator, args):
            for launch, tensors, scalars in launches_of(run, args):
                launch.kernel.warmup(*tensors, *scalars, grid=launch.grid, **launch.fixed, **launch.options)
print(len(names))
"""
    run = python("-c", script)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) > 30


@pytest.mark.parametrize(("hip", "route"), [("7.1.0", "ordinary"), (None, "direct")])
def test_on_amd_a_kernel_with_short_offsets_is_kept_from_a_view_of_2_gib(hip, route, fake_gpu, monkeypatch):
    monkeypatch.setattr("hotops.runtime.jit.probe", FakeKernel())
    monkeypatch.setattr(torch.version, "hip", hip)
    kernel, small, out = FakeKernel(), torch.ones(32), torch.empty(32)
    view = torch.empty(2**29)[:32].fill_(1)  # the rest is never touched
    kernel.tensors[view.data_ptr()] = view
    launch = Launch(kernel, torch.device("cpu"), (2,), warps=1, size=5, BLOCK=16)
    for source in small, view, small:
        launch((source, None, out), 1.0, hidden((0, 0)))
    assert kernel.routes == ["ordinary", route, "direct"]


@pytest.mark.parametrize("direct_gain", [2.0, None], ids=["wrong values", "raises"])
def test_a_failed_self_check_falls_back_with_one_warning(direct_gain, fake_gpu, monkeypatch, caplog):
    monkeypatch.setattr("hotops.runtime.jit.probe", FakeKernel(direct_gain))
    kernel = FakeKernel(direct_gain)
    with caplog.at_level(logging.WARNING, "hotops"):
        run(kernel, torch.device("cpu"), offsets=[0, 0, 0])
    assert kernel.routes == ["ordinary"] * 3
    assert ["ordinary launch" in message for message in caplog.messages] == [True]


@needs_gpu
def test_the_direct_launch_works_with_this_triton(unproven):
    assert run(probe, DEVICE, offsets=[0, 0, 1, 0])._direct


def test_varying_sizes_compile_nothing_new():
    script = """
import torch, triton, hotops, hotops.functional as H
from hotops.runtime import device
from hotops.runtime.launch import Launch
from tests.ops.cross_compile import count_only, pretend

pretend("sm_90")
count_only()
kernels = set()
Launch.__call__ = lambda self, tensors, *scalars: kernels.add(
    self.kernel.warmup(*tensors, *scalars, grid=self.grid, **self.fixed, **self.options).hash)

def count_after(*sizes):
    for n, h, w in sizes:
        x = torch.randn(n, h, w, 64).permute(0, 3, 1, 2).requires_grad_()
        H.max_pool2d(H.batch_norm_act(x, None, None, training=True), 3, 2, 1).sum().backward()
    return len(kernels)

with hotops.backend("triton"):
    print(count_after((2, 9, 9), (3, 99, 99), (20, 99, 99)))
    print(count_after((1, 2, 2), (16, 16, 32), (1, 1, 7), (5, 224, 33), (32, 64, 64)))
"""
    run = python("-c", script)
    assert run.stdout.split() == ["14", "14"], run.stderr


def test_cat_compiles_a_bounded_number_of_kernels():
    script = """
import random, torch, hotops, hotops.functional as H
from hotops.runtime.launch import Launch
from tests.ops.cross_compile import count_only, pretend

pretend("sm_90")
count_only()
kernels, draw = set(), random.Random(0).randint
Launch.__call__ = lambda self, tensors, *scalars: kernels.add(
    self.kernel.warmup(*tensors, *scalars, grid=self.grid, **self.fixed, **self.options).hash)

with hotops.backend("triton"):
    for _ in range(200):
        rows, dtype = draw(200, 300), [torch.float32, torch.bfloat16][draw(0, 1)]
        H.cat([torch.empty(rows, 8 * draw(70, 140), dtype=dtype) for _ in range(draw(1, 40))], 1)
print(len(kernels))
"""
    run = python("-c", script)
    assert 5 <= int(run.stdout) <= 15, run.stderr  # five counts of slots, by three widths of tile
