"""A cold start, in a process that has no interpreter. Without a GPU, the kernels compile and do nothing."""

import json

import pytest

from tests.support import python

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
def test_one_rehearsal_finds_every_kernel_and_changes_nothing(tmp_path):
    run = python("-c", SCRIPT, TRITON_CACHE_DIR=str(tmp_path))
    assert (run.returncode, run.stderr) == (0, "")
    seen = json.loads(run.stdout)
    assert seen["unchanged"] == [True]
    assert len(seen["hits"]) >= 6
    assert all(seen["hits"])
