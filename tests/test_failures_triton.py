"""A Triton that is broken or cannot build, and a kernel cache that is damaged or cannot be written."""

import site
import sysconfig
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime import build, cache

import hotops
import hotops.functional as H
from hotops.runtime import device, kernel_cache, machine, toolchain
from hotops.runtime.launch import Launch
from tests.support import DEVICE, Net, assert_same_step, images, python, twins

PRETENDED = """
import os, pathlib, types, torch, triton
from triton.runtime.build import compile_module_from_src
from hotops.runtime import launch
from hotops.runtime.jit import probe
from tests.ops.cross_compile import pretend

LAUNCHER = '''#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }'''

pretend("sm_90")
driver, loaded, hits, launch._direct_verdict = triton.runtime.driver.active, [], [], False
driver.launcher_cls = lambda *_: compile_module_from_src(LAUNCHER, "launcher") and (lambda *_: None)
driver.utils = types.SimpleNamespace(
    get_device_properties=lambda _: {"max_shared_mem": 1},
    load_binary=lambda _, binary, *__: loaded.append(binary) or (1, 1, 0, 0, 1024),
    unload_module=lambda _: None,
)
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

def comes_from_the_cache():
    '''Launches a kernel as a new process would, up to the driver.'''
    probe.device_caches.clear()
    x = torch.empty(64)
    launch.Launch(probe, x.device, (1,), warps=1, size=7, BLOCK=64)((x, None, x), 2.0, launch.hidden((0, 1)))
    assert loaded[-1] == loaded[0] and triton.knobs.cache.manager_class is None
    return hits[-1]
"""


def pretended(script, **environment):
    run = python("-c", PRETENDED + script, CUDA_VISIBLE_DEVICES="", **environment)
    assert run.returncode == 0, run.stderr
    return run


def lose_the_home_folder(tmp_path, monkeypatch):
    """Nothing below a plain file can be written, even by root."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYTHONUSERBASE", site.getuserbase())
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME", "XDG_CACHE_HOME", "HOTOPS_RESULTS"):
        monkeypatch.delenv(name, raising=False)


def lose_the_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)


def test_a_damaged_file_is_built_again_and_nothing_else_is_touched(tmp_path):
    (others := tmp_path / "another entry").write_text("kept")
    script = """
def rewriting(change):  # a new file, as this process may have the old one mapped
    return lambda path: (content := path.read_bytes(), path.unlink(), path.write_bytes(change(content)))

DAMAGES = {
    "missing": pathlib.Path.unlink,
    "empty": rewriting(lambda _: b""),
    "truncated": rewriting(lambda content: content[: len(content) // 2]),
    "altered": rewriting(lambda content: content[:-9] + bytes([content[-9] ^ 128]) + content[-8:]),
}
folder = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
assert [comes_from_the_cache() for _ in range(2)] == [False, True]
for pattern in ("__grp__*.json", "probe.json", "*.ptx", "*.cubin", "*.so"):
    for name, damage in DAMAGES.items():
        (path,) = folder.glob(f"*/{pattern}")
        size = path.stat().st_size
        damage(path)
        assert [comes_from_the_cache() for _ in range(2)] == [pattern == "*.so", True], (pattern, name)
        assert path.stat().st_size == size
"""
    pretended(script, TRITON_CACHE_DIR=str(tmp_path))
    assert others.read_text() == "kept"


def test_without_a_home_to_write_in_kernels_go_to_a_folder_that_ends_with_the_process(tmp_path, monkeypatch):
    lose_the_home_folder(tmp_path, monkeypatch)
    script = """
assert [comes_from_the_cache() for _ in range(2)] == [False, True]
assert "TRITON_CACHE_DIR" not in os.environ
(spare,) = pathlib.Path(os.environ["TMPDIR"]).glob("hotops-*")
assert spare.stat().st_mode & 0o777 == 0o700
"""
    run = pretended(script, TMPDIR=str(tmp_path))
    assert run.stderr.count("hotops: cannot write") == 1
    assert not list(tmp_path.glob("hotops-*"))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_cache_that_has_moved_is_still_read(cache_folder, monkeypatch):
    with kernel_cache.checked():
        entry = cache.get_cache_manager("00")
        entry.put_group("kernel", {"binary": entry.put(b"code", "binary")})
        monkeypatch.setenv("TRITON_CACHE_DIR", str(moved := cache_folder.rename(cache_folder.with_name("moved"))))
        assert cache.get_cache_manager("00").get_group("kernel") == {"binary": str(moved / "AA" / "binary")}


def test_other_threads_and_a_programs_own_manager_are_left_alone(cache_folder, monkeypatch):
    found = []
    with kernel_cache.checked():
        thread = threading.Thread(target=lambda: found.append(cache.get_cache_manager("00")))
        thread.start()
        thread.join()
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:FileCacheManager")
    with kernel_cache.checked():
        found.append(cache.get_cache_manager("00"))
    assert list(map(type, found)) == [cache.FileCacheManager] * 2


def test_a_kernel_that_the_driver_has_no_room_for_raises_pytorchs_error():
    class Unloadable:
        arg_names = ()

        def __getitem__(self, grid):
            raise RuntimeError("Triton Error [CUDA]: out of memory")

    with pytest.raises(torch.OutOfMemoryError, match=r"^(CUDA|HIP) out of memory\."):
        Launch(Unloadable(), DEVICE, (1,), warps=1)(())


@pytest.fixture
def building(monkeypatch):
    """As with Triton 3.6 on a GPU, when its driver comes from the cache."""
    caches = toolchain.fault, toolchain.announced, device.obstacle, machine.libraries
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=None))
    monkeypatch.setattr(device, "obstacle", lambda _: toolchain.fault(compiles=True))
    if hasattr(build, "_find_compiler"):
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    toolchain.fault.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


def test_a_working_compiler_is_no_obstacle(building):
    assert device.obstacle(DEVICE) is None


@pytest.mark.parametrize(
    ("remove", "reason"),
    [
        (lose_the_compiler, "Failed to find C compiler"),
        (lambda patch: patch.setenv("CC", "no-such-cc"), "no-such-cc"),
        (lambda patch: patch.setattr(sysconfig, "get_paths", lambda **_: {"include": "absent"}), "Python's headers"),
    ],
    ids=["no compiler", "a wrong CC", "no Python.h"],
)
def test_without_the_means_to_build_pytorch_runs_with_one_warning(remove, reason, building, monkeypatch, launches):
    remove(monkeypatch)
    stock, ours = twins(Net())
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert_same_step(stock, ours, images())
    assert (sum("hotops" in str(each.message) for each in caught), launches) == (1, [])
    assert str(hotops.explain(ours, images())).count(reason) == 3
    with hotops.backend("triton"), pytest.raises(NotImplementedError, match=reason):
        H.max_pool2d(images(), 2)


@pytest.mark.parametrize(
    "source",
    [
        "",
        pytest.param("raise ImportError('a symbol is missing')", marks=pytest.mark.slow(on="cpu")),
        "raise OSError('a library is missing')",
    ],
)
def test_with_a_triton_that_cannot_be_imported_pytorch_runs(source, tmp_path):
    (tmp_path / "triton.py").write_text(source)
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import torch, hotops.functional as H
from tests.support import Net, assert_same_step, images, twins
stock, ours = twins(Net())
for x in (images(), images()):
    assert torch.equal(H.max_pool2d(x, 2), torch.max_pool2d(x, 2))
    assert_same_step(stock, ours, x)
"""
    run = python("-c", script, TRITON_INTERPRET="1")
    assert (run.returncode, run.stderr.count("Triton cannot be imported")) == (0, 1), run.stderr
