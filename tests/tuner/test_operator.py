import threading
from types import SimpleNamespace

import pytest
import torch

import hotops
from hotops.tuner import choosing, dispatch, host_cost
from hotops.tuner.dispatch import Dispatcher
from hotops.tuner.operator import PYTORCH, NoKernel
from hotops.tuner.settings import current_backend
from tests.support import python


class Toy(Dispatcher):
    """Has no kernel for negative sizes, and prefers PyTorch for small ones."""

    name, version = "toy", 1
    misses = 0

    def reference(self, size):
        return "stock"

    def key(self, size):
        return size

    def problem(self, size):
        self.misses += 1
        if size < 0:
            raise NoKernel("the size is negative")
        return size

    def candidates(self, problem):
        return {"kernel": lambda size: "kernel", PYTORCH: self.reference}

    def prefers_pytorch(self, problem):
        return "small" if problem < 10 else None


def test_the_rule_and_the_backend_decide():
    toy = Toy()
    assert [toy(size) for size in (-1, 1, 100)] == ["stock", "stock", "kernel"]
    assert [toy.choose((size,)).reason for size in (-1, 1)] == ["the size is negative", "small"]
    with hotops.backend("torch"):
        assert toy(100) == "stock"
        with hotops.backend("triton"):
            assert toy(1) == "kernel"
            with pytest.raises(NotImplementedError, match="the size is negative"):
                toy(-1)
        assert toy(100) == "stock"
    assert toy(100) == "kernel"


def test_a_problem_is_examined_once():
    toy = Toy()
    for size in (100, 100, 200, 100, 200):
        toy(size)
    assert toy.misses == 2


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_CHOICES", 5)
    toy = Toy()
    assert {toy(size) for size in range(10, 50)} == {"kernel"}
    assert len(toy._choices) <= 5


def test_the_backend_is_local_to_a_thread():
    seen = []
    with hotops.backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(current_backend()))
        thread.start()
        thread.join()
    assert seen == ["auto"]


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="auto, torch, triton, not 'cuda'"), hotops.backend("cuda"):
        torch.empty(0)


def test_the_environment_sets_the_backend():
    script = "import torch, hotops; hotops.functional.max_pool2d(torch.ones(1, 2, 4, 4), 2)"
    assert "not on a GPU" in python("-c", script, HOTOPS_BACKEND="triton").stderr


class Short(Toy):
    """Its kernel costs the host 5 us, and saves the device 1 us for every 10 of its size."""

    def saving(self, problem):
        return problem / 10

    def host_work(self, problem, candidate):
        return host_cost.Work()


def test_host_time_counts_only_outside_a_graph(hopper):
    short = Short()
    assert [short(size) for size in (49, 50)] == ["stock", "kernel"]
    assert short.choose((49,)).reason == host_cost.HOST_BOUND
    with host_cost.replayed():
        assert [short(size) for size in (1, 49)] == ["stock", "kernel"]


class Glanced(Short):
    def fast_key(self, args):
        return args[0] // 100


def test_a_fast_key_alone_only_falls_back(hopper):
    toy = Glanced()
    assert [toy(size) for size in (1, 99)] == ["stock", "stock"]
    assert toy.misses == 1
    assert [toy(size) for size in (100, 101, 101)] == ["kernel"] * 3
    assert toy.misses == 3
    with hotops.backend("triton"):
        assert [toy(1), toy(99)] == ["kernel"] * 2


def test_a_witness_sees_a_fast_path_to_pytorch(hopper):
    toy = Glanced()
    assert [toy(49), toy(49)] == ["stock"] * 2
    with dispatch.witnessing(until=lambda _: False) as choices:
        toy(49)
    assert [each.reason for each in choices] == [host_cost.HOST_BOUND]


def test_a_fast_path_to_pytorch_is_not_taken_in_a_graph(hopper):
    toy = Glanced()
    assert [toy(49), toy(49)] == ["stock"] * 2
    with host_cost.replayed():
        assert toy(49) == "kernel"


@pytest.mark.parametrize(
    ("family", "processors", "is_unmeasured"), [("sm_90", 132, False), ("sm_90", 78, True), ("sm_80", 132, True)]
)
def test_only_a_gpu_like_the_measured_one_goes_unraced(family, processors, is_unmeasured, monkeypatch):
    monkeypatch.setattr(choosing.machine, "architecture", lambda _: family)
    monkeypatch.setattr(choosing, "facts", lambda _: SimpleNamespace(processors=processors))
    assert choosing._is_unmeasured(torch.device("cuda")) == is_unmeasured


def test_backward_costs_the_host_only_where_there_is_one():
    plain, busy = host_cost.Work(), host_cost.Work(backward_launches=3, by_pass=True)
    assert host_cost.time_of(busy) == host_cost.time_of(plain) == host_cost.CALL
    plain, busy = (host_cost.time_of(each._replace(differentiable=True)) for each in (plain, busy))
    assert busy - plain == 3 * host_cost.LAUNCH + host_cost.PASSES


def test_a_fusion_that_spares_the_host_runs_at_any_size(hopper, monkeypatch):
    fusion = Short()
    monkeypatch.setattr(fusion, "host_work", lambda *_: host_cost.Work(launches=1, replaced=1))
    assert fusion(49) == "kernel"
