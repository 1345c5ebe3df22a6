from tests.support import python


def test_importing_loads_nothing_heavy_and_touches_no_gpu():
    script = """
import sys, torch
before = set(sys.modules)
import hotops
packages = {name.split(".")[0] for name in set(sys.modules) - before}
print(torch.cuda.is_initialized(), *packages - sys.stdlib_module_names)
"""
    run = python("-c", script)
    assert run.stdout.split() == ["False", "hotops"], run.stderr


def test_without_triton_everything_runs_in_pytorch():
    script = """
import sys
sys.modules["triton"] = None
import hotops
from tests.support import Net, assert_same_step, images, twins
stock, ours = twins(Net())
assert_same_step(stock, ours, images())
print(hotops.explain(ours, images()))
"""
    run = python("-c", script)
    assert run.stdout.count("Triton is not installed") == 3, run.stderr


def test_accelerating_leaves_no_setting_changed():
    script = """
import torch, torch._dynamo, hotops
def settings():
    return [getattr(torch._dynamo.config, name) for name in hotops.runtime.dynamo.CONFIG]
before = settings()
hotops.accelerate(torch.nn.BatchNorm1d(2))(torch.randn(3, 2))
assert settings() == before
torch.distributions.Normal(0.0, -1.0)
"""
    assert "ValueError: Expected parameter scale" in python("-c", script).stderr
