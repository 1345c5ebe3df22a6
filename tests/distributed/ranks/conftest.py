import pytest
import torch.distributed as dist

from hotops.rewrite import backend, layout
from tests.distributed import cpu_sync_batch_norm
from tests.support import DEVICE


@pytest.fixture(autouse=True)
def _like_a_gpu(monkeypatch):
    """On the CPU too, `nn.SyncBatchNorm` runs. A contiguous model runs channels-last, although TF32 is off."""
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    if DEVICE.type == "cpu":
        cpu_sync_batch_norm.allow(monkeypatch)


@pytest.fixture
def collectives(monkeypatch):
    """The name, size and dtype of each that Python has started."""
    seen = []

    def spy_on(name, position):
        original = getattr(dist, name)

        def spy(*args, **keywords):
            seen.append((name, args[position].numel(), args[position].dtype))
            return original(*args, **keywords)

        monkeypatch.setattr(dist, name, spy)

    spy_on("all_gather", 1)
    spy_on("all_reduce", 0)
    return seen


@pytest.fixture
def graphs(monkeypatch):
    """Those rewritten so far."""
    seen = []
    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, seen.append))
    return seen
