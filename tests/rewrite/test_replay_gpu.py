"""What replay must leave alone on a real GPU: the program's graphs, threads, streams, children and memory."""

import copy
import gc
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import hotops
from hotops.rewrite.model import graph_caches
from hotops.runtime import arenas
from tests.support import DEVICE, Block, assert_close, images, needs_gpu, python, twins

pytestmark = [needs_gpu, pytest.mark.rehearsed]
either = pytest.mark.parametrize("graphs", [None, True], ids=repr)

MIB = 1 << 20
BIG = 64, 8, 128, 128
"""An activation takes 32 MiB."""
IMAGES = 96, 3, 224, 224


class Deep(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*(Block() for _ in range(depth))), nn.Linear(8, 16)

    def forward(self, x):
        return self.head(F.dropout(self.blocks(x).mean((2, 3)), 0.5, self.training))


def pair(graphs, model=None):
    stock, ours = twins(model or Deep())
    return stock, hotops.accelerate(ours, graphs)


def train(model, steps=1, shape=(4, 8, 8, 8)):
    for _ in range(steps):
        model.zero_grad()
        model(images(*shape)).square().mean().backward()


@contextmanager
def replaying(model, at_least=1):
    (cache,) = graph_caches(model)
    before = cache.replays
    yield
    assert cache.replays - before >= at_least, cache.reasons()


def alone(call, **environment):
    """In a process whose memory, allocator and threads no other test has touched."""
    run = python("-c", f"from tests.rewrite.test_replay_gpu import *; {call}", timeout=280, **environment)
    print(run.stdout)
    assert run.returncode == 0, run.stderr[-3000:]


def peak(work):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


@pytest.fixture
def own_trials(monkeypatch):
    """An earlier test's uncollected garbage may hold on to others."""
    monkeypatch.setattr(arenas, "_trials", trials := [])
    return trials


def cap(nbytes):
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])


def test_a_replay_launches_nothing_from_python(launches):
    _, ours = pair(True)
    train(ours, 2)
    assert {"forward_by_columns", "backward_by_columns"} <= set(launches)
    launches.clear()
    with replaying(ours):
        train(ours)
    assert not launches


@either
def test_the_programs_own_graph_keeps_its_workspace(graphs):
    a, b = torch.randn(2, 32, 1 << 16, device=DEVICE, dtype=torch.half).unbind()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = a @ b.T
    with torch.cuda.graph(graph, stream=stream):
        product = a @ b.T
    _, ours = pair(graphs)
    with replaying(ours):
        train(ours, 3)
    del ours
    gc.collect()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        bystanders = [torch.zeros(32 * MIB, dtype=torch.uint8, device=DEVICE) for _ in range(8)]
        graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(product, expected)
    assert not any(each.any() for each in bystanders)


@either
def test_our_graphs_outlive_pytorchs_workspaces(graphs):
    stock, ours = (each.eval() for each in pair(graphs))
    x = images(4, 8, 8, 8)
    with torch.no_grad(), replaying(ours, 2):
        ours(x), ours(x)
        torch._C._cuda_clearCublasWorkspaces()
        assert_close(ours(x), stock(x))


@either
@pytest.mark.parametrize("activity", ["rand", "synchronize", "streams", "empty_cache", "item"])
def test_another_thread_is_undisturbed(activity, graphs):
    def on_streams():
        with torch.cuda.stream(torch.cuda.Stream()):  # the pool's, one after the other
            assert torch.ones(4, device=DEVICE).sum().item() == 4

    work = {
        "rand": lambda: torch.rand(8, device=DEVICE),
        "synchronize": lambda: torch.cuda.synchronize(),
        "streams": on_streams,
        "empty_cache": lambda: torch.cuda.empty_cache(),
        "item": lambda: torch.ones(1, pin_memory=True).to(DEVICE).item(),
    }[activity]
    errors, done = [], threading.Event()

    def busy():
        try:
            while not done.wait(2e-4):
                work()
        except BaseException as error:
            errors.append(error)

    stock, ours = (each.eval() for each in pair(graphs))
    train(ours)
    (thread := threading.Thread(target=busy)).start()
    try:
        for _ in range(4):
            graph_caches(ours)[0].clear()
            train(ours, 3)
        x = images(4, 8, 8, 8)
        assert_close(ours(x), stock(x))
    finally:
        done.set()
        thread.join()
    assert not errors
    assert activity == "empty_cache" or graph_caches(ours)[0].replays >= 4


@either
def test_dropout_on_two_streams(graphs):
    x, streams, seen = images(64, 8, 8, 8), [torch.cuda.Stream(), torch.cuda.Stream()], []
    stock, ours = pair(graphs)
    torch.cuda.synchronize()
    for model in (stock, ours):
        torch.manual_seed(0)
        seen.append([])
        for stream in streams * 4:
            with torch.cuda.stream(stream), torch.no_grad():
                seen[-1].append(model(x))
        torch.cuda.synchronize()
    assert_close(seen[1], seen[0])
    assert graph_caches(ours)[0].replays >= 4


def lend_memory(graphs):
    stock, ours = pair(graphs, resnet18())
    train(stock, 1, IMAGES)
    eager = peak(lambda: train(stock, 2, IMAGES))
    reserved = torch.cuda.memory_reserved()
    train(ours, 1, IMAGES)
    between = torch.cuda.memory_allocated()
    with replaying(ours, 3):
        assert (used := peak(lambda: train(ours, 3, IMAGES))) <= 1.1 * eager, (used, eager)
    assert torch.cuda.memory_allocated() <= between + 140 * MIB  # the BLAS workspaces of one more stream

    cap(1.1 * reserved)
    torch.empty(int(0.8 * eager), dtype=torch.uint8, device=DEVICE)
    train(ours, 3, IMAGES)
    with torch.no_grad():
        for _ in range(3):
            ours.eval()(images(2 * IMAGES[0], *IMAGES[1:]))
    train(stock, 1, IMAGES)
    train(ours.train(), 3, IMAGES)
    cap(torch.cuda.mem_get_info()[1])
    with replaying(ours):
        train(ours, 40, IMAGES)


def fit_under_a_cap(graphs):
    stock, ours = pair(graphs, resnet18())
    cap(1.1 * peak(lambda: train(stock, 2, IMAGES)))
    torch.cuda.empty_cache()
    train(ours, 30, IMAGES)


def feed_many_sizes(graphs):
    def rounds(model, count):
        for side in [*range(128, 228, 4)] * count:
            train(model, 1, (96, 3, side, side))

    stock, ours = pair(graphs, resnet18())
    eager = peak(lambda: rounds(stock, 1))
    with replaying(ours, 25 * bool(graphs)):
        used = peak(lambda: rounds(ours, 5))
    print(f"{used / eager:.2f} of eager's peak")
    assert used <= 1.1 * eager


def fork_with_garbage(graphs):
    _, ours = pair(graphs)
    with replaying(ours):
        train(ours, 3)
    gc.disable()
    ours.cycle = [ours, ours(images(4, 8, 8, 8))]
    del ours
    loader = DataLoader(range(4), num_workers=2, worker_init_fn=lambda _: gc.collect(), multiprocessing_context="fork")
    assert len(list(loader)) == 4


def agree_with_stock(graphs, replays):
    seen = []
    for model in (models := pair(graphs)):
        torch.manual_seed(0)
        for _ in range(6):
            train(model, 2, BIG)
            torch.cuda.empty_cache()
        seen.append(([each.grad for each in model.parameters()], model.state_dict()))
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-2, atol=1e-3)
    assert bool(graph_caches(models[1])[0].replays) == replays
    assert replays or "cudaMallocAsync" in str(hotops.explain(models[1], images(4, 8, 8, 8)))


def stay_flat(graphs):
    _, ours = pair(graphs, Deep(2))
    data = TensorDataset(torch.randn(800, 8, 8, 8))
    loader = DataLoader(data, batch_size=4, num_workers=2, pin_memory=True, persistent_workers=True)
    optimizer, done, readings = torch.optim.SGD(ours.parameters(), 1e-3, 0.9), threading.Event(), []

    def log():
        while not done.wait(0.01):
            torch.rand(8, device=DEVICE).sum().item()
            torch.cuda.synchronize()

    (thread := threading.Thread(target=log, daemon=True)).start()
    with replaying(ours, 1950):
        for _ in range(10):
            for (x,) in loader:
                optimizer.zero_grad()
                ours.train()(x.to(DEVICE, non_blocking=True)).square().mean().backward()
                optimizer.step()
            with torch.no_grad():
                for batch in (16, 16, 16, 5):
                    ours.eval()(images(batch, 8, 8, 8))
            gc.collect()
            readings.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), len(gc.get_objects())))
    assert thread.is_alive()
    done.set()
    thread.join()
    for before, after, slack in zip(readings[4], readings[-1], (4096, 2 * MIB, 500), strict=True):
        assert after <= before + slack, readings


def resume(graphs):
    def steps(model, optimizer, count):
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(images(16, 3, 64, 64)).float().square().mean()
            loss.backward()
            optimizer.step()

    def started(model):
        return hotops.accelerate(model, graphs), torch.optim.SGD(model.parameters(), 0.01, 0.9)

    torch.use_deterministic_algorithms(True)
    for name in ("resnet18", "efficientnet_b0"):
        model = torchvision.models.get_model(name).to(DEVICE, memory_format=torch.channels_last)
        spare, (model, optimizer) = copy.deepcopy(model), started(model)
        with replaying(model, 3):
            steps(model, optimizer, 4)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict())), torch.cuda.get_rng_state()
        steps(model, optimizer, 4)
        resumed = started(spare)
        for each, state in zip(resumed, saved[0], strict=True):
            each.load_state_dict(state)
        torch.cuda.set_rng_state(saved[1])
        steps(*resumed, 4)
        torch.testing.assert_close(resumed[0].state_dict(), model.state_dict(), rtol=0, atol=0)


@either
@pytest.mark.long
@pytest.mark.parametrize(
    "program", [lend_memory, fit_under_a_cap, feed_many_sizes, fork_with_garbage, stay_flat, resume]
)
def test_a_whole_program(program, graphs):
    alone(f"{program.__name__}({graphs})", CUBLAS_WORKSPACE_CONFIG=":4096:8")


@pytest.mark.long
@pytest.mark.parametrize(
    ("setting", "graphs"),
    [
        ("backend:cudaMallocAsync", None),
        ("backend:cudaMallocAsync", True),
        ("expandable_segments:True", None),
        ("max_split_size_mb:64", None),
    ],
)
def test_another_allocator(setting, graphs):
    program = f"torch.backends.cudnn.allow_tf32 = False; agree_with_stock({graphs}, {'Async' not in setting})"
    alone(program, PYTORCH_CUDA_ALLOC_CONF=setting)


def test_nothing_is_recorded_inside_the_programs_memory_pool(own_trials):
    _, ours = pair(True)
    train(ours)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        train(ours, 2)
    assert not graph_caches(ours)[0].recordings()
    with replaying(ours):
        train(ours, 3)
    assert not own_trials


def test_nothing_is_recorded_while_another_thread_captures():
    _, ours = pair(True)
    x, graph, inside, done = images(4, 8, 8, 8), torch.cuda.CUDAGraph(), threading.Event(), threading.Event()

    def capture():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            x.zero_()
            inside.set()
            done.wait(60)

    ours.eval()(x).sum().backward()
    (thread := threading.Thread(target=capture)).start()
    inside.wait(60)
    try:
        for _ in range(3):
            ours(x).sum().backward()
        assert not graph_caches(ours)[0].recordings()
    finally:
        done.set()
        thread.join()
    graph.replay()
    assert not x.any()


def test_hundreds_of_recordings(own_trials):
    _, ours = pair(True, Block())
    with replaying(ours, 150):
        for _ in range(150):
            graph_caches(ours)[0].clear()
            train(ours, 2)
    assert not own_trials


def test_a_failed_capture_keeps_no_memory():
    class Waiting(Deep):
        def forward(self, x):
            return super().forward(x)[:, [1, 0]]

    _, ours = pair(True, Waiting())
    train(ours, 1, BIG)
    arenas._make_blas_workspaces(arenas.Arena(images().device)._stream)
    peak(lambda: None)
    before = torch.cuda.memory_reserved()
    train(ours, 3, BIG)
    assert "capture failed" in graph_caches(ours)[0].reasons()[0]
    peak(lambda: None)
    assert torch.cuda.memory_reserved() <= before + 24 * MIB


def test_an_arena_widens_a_little_for_a_tensor_that_finds_no_gap():
    arena = arenas.Arena(torch.device("cuda", torch.cuda.current_device()))

    def zeros(mebibytes):
        tensor = torch.zeros(mebibytes * MIB, dtype=torch.uint8, device="cuda")
        arena.note_memory()
        return tensor

    def work(capture):
        zeros(256)
        tensors = [zeros(128), zeros(16)]
        del tensors[0]
        zeros(144)

    arena.record(work, 0)
    assert (128 + 16 + 144) * MIB <= arena.nbytes < 320 * MIB
