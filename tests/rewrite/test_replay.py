"""`graphs=True`. Without a GPU, a stand-in for graph capture serves all but the last few tests."""

import copy
import gc
import io
import threading
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.rewrite.model import shelves
from hotops.rewrite.replay import parts, shelf
from hotops.runtime import graphs
from tests.rewrite import pretend_graphs
from tests.support import DEVICE, Block, Net, assert_close, images, needs_gpu, twins


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """An entry for each graph replayed so far, forward or backward."""
    if DEVICE.type != "cuda":
        monkeypatch.setattr(graphs, "Arena", pretend_graphs.Arena)
        monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    seen, capture = [], graphs.Arena.capture

    def counting(self, work):
        replay, result = capture(self, work)
        return lambda: (seen.append(None), replay()), result

    monkeypatch.setattr(graphs.Arena, "capture", counting)
    with hotops.backend("auto" if DEVICE.type == "cuda" else "torch"):  # the stand-in cannot see kernels
        yield seen


class Classifier(Net):
    def __init__(self, tail=lambda model, y: y):
        super().__init__()
        self.head, self.spare, self.tail = nn.Linear(8, 4), nn.Linear(8, 2), tail

    def forward(self, x, gain=1.0):
        self.features = None
        return self.tail(self, self.head(F.dropout(super().forward(x, gain).mean((2, 3)), 0.3, self.training)))


def pair(model=None):
    stock, ours = twins(model or Classifier())
    return stock, hotops.accelerate(ours, graphs=True)


def random_state():
    return torch.cuda.get_rng_state() if DEVICE.type == "cuda" else torch.get_rng_state()


def assert_same_training(stock, ours, step, steps=5):
    """Compares only at the end, so whatever a replay overwrites shows."""
    seen = []
    for model in (stock, ours):
        torch.manual_seed(1)
        optimizer, history = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1), []
        for i in range(steps):
            optimizer.zero_grad()
            history += [step(model, i), [each.grad for each in model.parameters()]]
            optimizer.step()
        seen.append((history, model.state_dict(), random_state()))
    assert_close(seen[1][:2], seen[0][:2])
    assert torch.equal(seen[1][2], seen[0][2])


def usual_step(model, i, batch=2):
    x = images(batch, 3, 8, 8, grad=True)
    y = model(x)
    y.square().mean().backward()
    return y, x.grad, y.stride(), [each.grad.stride() for each in model.parameters() if each.grad is not None]


def kinds(model):
    return shelves(model)[0]._kinds


def recordings(model):
    return [each for kind in kinds(model).values() for each in kind.recordings]


def test_training_with_dropout(replays):
    assert_same_training(*pair(), usual_step)
    assert len(replays) == 4 + 3  # the first forward is plain, and the first backward through the recording eager


def test_autocast_with_a_scaler(replays):
    def step(model, i):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = model(images())
        (y.float().sum() * 1024).backward()
        for each in model.parameters():
            each.grad = each.grad if each.grad is None else each.grad.div_(1024)
        return y

    stock, ours = pair()
    with hotops.backend("triton" if DEVICE.type == "cuda" else "torch"):
        assert_same_training(hotops.accelerate(stock), ours, step)
    assert len(replays) == 7


def test_gradient_accumulation(replays):
    stock, ours = pair()
    assert_same_training(stock, ours, lambda model, i: [usual_step(model, i) for _ in range(3)], steps=3)
    assert (len(replays), len(recordings(ours))) == (8 + 7, 1)


def test_two_forwards_before_one_backward(replays):
    def step(model, i):
        first, second = model(images()), model(images())
        (first * second).sum().backward()
        return first, second

    stock, ours = pair()
    assert_same_training(stock, ours, step)
    assert (len(replays), len(recordings(ours))) == (9 + 7, 2)


def test_a_smaller_last_batch_and_evaluation(replays):
    def epoch(model, i):
        trained = [usual_step(model.train(), i, batch) for batch in (4, 4, 3)]
        with torch.no_grad():
            checked = [model.eval()(images(batch, 3, 8, 8)) for batch in (4, 4, 3)]
        with torch.inference_mode():
            return trained, checked, model(images())

    stock, ours = pair()
    assert_same_training(stock, ours, epoch, steps=4)
    replays.clear()
    epoch(ours, 0)
    assert len(replays) == 3 * 2 + 3 + 1


def test_backward_twice():
    def step(model, i):
        loss = model(images()).square().sum()
        loss.backward(retain_graph=True)
        model(images())
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()

    assert_same_training(*pair(), step)


def test_a_gradient_penalty(replays):
    def step(model, i):
        x = images(grad=True)
        y = model(x)
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        model(images(grad=True))
        (grad.square().sum() + y.sum()).backward()
        return grad, x.grad

    assert_same_training(*pair(), step)
    assert replays


def test_an_output_that_the_loss_leaves_out_gives_no_gradient(replays):
    def step(model, i):
        main, spare, index = model(images())
        (main.sum() + spare.sum() if i % 2 else main.sum()).backward()
        return main.relu_(), spare, index

    model = Classifier(lambda model, y: (y + 1, model.spare(y.repeat(1, 2)), y.argmax(1)))
    assert_same_training(*pair(model), step, steps=7)
    assert len(replays) == 6 + 4


class Stages(nn.Module):
    """Features, logits made of them, and a probe with a history of its own."""

    def __init__(self):
        super().__init__()
        self.net, self.head, self.probe = Net(), nn.Linear(8, 4), nn.Linear(8, 2)

    def forward(self, x):
        features = self.net(x)
        pooled = features.mean((2, 3))
        return features, self.head(pooled), self.probe(pooled.detach())


def test_gradients_pass_through_an_output_that_feeds_another(replays):
    def step(model, i):
        features, logits, probed = model(images())
        features.retain_grad()
        features.register_hook(lambda grad: -grad)
        (direct,) = torch.autograd.grad(logits.mean(), features, create_graph=True)
        (logits.square().mean() + features.mean() + direct.square().sum()).backward()
        probed.mean().backward()
        return features.grad, direct

    stock, ours = pair(Stages())
    assert_same_training(stock, ours, step)
    assert len(replays) == 4 + 3 * 3


def test_grad_mode_turned_on_inside(replays):
    class Adapting(Classifier):
        def forward(self, x):
            with torch.enable_grad():
                return super().forward(x)

    def step(model, i):
        with torch.no_grad():
            y = model(images())
        y.mean().backward()

    assert_same_training(*pair(Adapting()), step)
    assert replays


def test_a_model_made_in_inference_mode(replays):
    with torch.inference_mode():
        stock, ours = (each.eval() for each in pair())
        for x in [images() for _ in range(3)]:
            assert_close(ours(x), stock(x))
    assert len(replays) == 2


def test_an_input_that_is_overwritten_later_frees_the_recording(replays):
    _, ours = pair(Block())
    for _ in range(12):
        x = images(2, 8, 4, 4, grad=True) * 1
        x += ours(x)
        del x
    assert (len(replays), len(recordings(ours))) == (11, 1)


def test_a_failed_capture_leaves_autocast_as_it_was(monkeypatch):
    def tail(model, y):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return torch.sin(model.spare(y.repeat(1, 2)))

    def failing(self, target, *call):
        if target is torch.sin and torch.is_autocast_enabled(DEVICE.type):
            raise RuntimeError("not now")
        return fx.Interpreter.call_function(self, target, *call)

    monkeypatch.setattr(parts.Cutting, "call_function", failing)
    assert "not now" in str(hotops.explain(pair(Classifier(tail))[1], images()))
    assert not torch.is_autocast_enabled(DEVICE.type)
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


def test_memory_given_to_a_buffer_inside_forward_is_kept():
    class Counting(Classifier):
        def forward(self, x):
            self.count.data = self.count.data + 1
            return super().forward(x)

    model = Counting()
    model.count = nn.Buffer(torch.zeros(1))
    assert_same_training(*pair(model), usual_step, steps=12)


def test_parameters_that_keep_moving_are_given_up(replays):
    _, ours = pair()
    homes = [ours.head.weight.data.clone() for _ in range(20)]
    for i in range(40):
        ours.head.weight.data = homes[i // 2]
        usual_step(ours, i)
    assert len(replays) <= shelf.MAX_MOVES + 1
    assert shelf.MOVING in str(hotops.explain(ours, images()))


def test_a_buffer_that_is_replaced_on_each_call_is_explained():
    _, ours = pair()
    for i in range(5):
        ours.stem[2].running_mean = ours.stem[2].running_mean.clone()
        usual_step(ours, i)
    assert shelf.MOVING in str(hotops.explain(ours, images()))


def test_layers_that_share_a_graph_each_replay(replays):
    class Broken(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model = nn.Sequential(*(Broken(8, 8) for _ in range(shelf.MAX_RECORDINGS + 2)))
    assert_same_training(*pair(model), usual_step, steps=3)
    assert len(replays) == 3 * len(model)


def test_a_number_that_changes_is_not_frozen(replays):
    def step(model, i):
        y = model(images(), gain=[1.5, 2.5, 3.5][i % 3])
        y.mean().backward()
        return y

    assert_same_training(*pair(), step, steps=10)
    assert replays


def test_graph_breaks(replays):
    def tail(model, y):
        if y.sum() > 1e9:
            return -y
        return model.spare(y.repeat(1, 2))

    assert_same_training(*pair(Classifier(tail)), usual_step)
    assert len(replays) >= 2 * 7


@pytest.mark.parametrize("change", ["replace", "swap data", "load", "freeze"])
def test_parameters_may_change(change, replays):
    def step(model, i):
        weight = model.head.weight
        if i == 3 and change == "replace":
            model.head.weight = nn.Parameter(weight.detach() * 2)
        elif i == 3 and change == "swap data":
            weight.data = weight.data * 2
        elif i == 3 and change == "load":
            model.load_state_dict({name: each * 2 for name, each in model.state_dict().items()})
        elif i == 3:
            weight.requires_grad_(False)
        model.zero_grad()
        return usual_step(model, i)

    assert_same_training(*pair(), step, steps=7)
    assert len(replays) >= 8


def test_changing_a_saved_parameter_before_backward_is_an_error():
    _, ours = pair()
    for i in range(3):
        usual_step(ours, i)
    y = ours(images())
    with torch.no_grad():
        ours.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_hooks_on_parameters_fire_once_a_step():
    _, ours = pair()
    fired = []
    ours.head.weight.register_hook(lambda grad: fired.append(grad.shape))
    for i in range(4):
        usual_step(ours, i)
    assert fired == [(4, 8)] * 4


class Tracking(nn.Module):
    """Its state is in plain attributes."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))
        self.mean, self.variance, self.total = torch.ones(3, 3, device=DEVICE).unbind()
        self.mean, self.variance, self.total = self.mean.clone(), self.variance.clone(), self.total.clone()

    def forward(self, x):
        self.total.data.add_(x.detach().mean())
        return F.batch_norm(x, self.mean, self.variance, self.gain, training=True)


def test_writes_to_plain_attributes_are_kept(replays):
    def step(model, i):
        return usual_step(model, i), model.mean.clone(), model.total.clone()

    assert_same_training(*pair(Tracking()), step)
    assert replays


class Overwriting(Classifier):
    def forward(self, x):
        x.detach().mul_(2)
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Overwriting, "it overwrites an input"),
        (lambda: Classifier(lambda model, y: checkpoint(F.dropout, y, use_reentrant=False)), "checkpointing"),
        (lambda: Classifier(lambda model, y: setattr(model, "features", y[0]) or y), "a view of"),
        (lambda: Classifier(lambda model, y: setattr(model, "features", y * y) or model.features + y), "from another"),
        pytest.param(lambda: Classifier(lambda model, y: y * torch.rand(())), "cpu and cuda", marks=needs_gpu),
        pytest.param(lambda: Classifier(lambda model, y: y[:, [1, 0]]), "capture failed", marks=needs_gpu),
        pytest.param(lambda: Classifier(lambda model, y: y * waiting(y.detach())), "capture failed", marks=needs_gpu),
    ],
)
def test_what_cannot_be_captured_runs_plainly(model, reason, replays):
    stock, ours = pair(model())
    assert reason in str(hotops.explain(ours, images()))
    assert_same_training(stock, ours, usual_step)
    assert not replays
    assert_same_training(*pair(), usual_step)
    assert replays


@torch.library.custom_op("hotops_tests::waiting", mutates_args=())
def waiting(x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, x.sum().item())


waiting.register_fake(torch.empty_like)


def test_explain_tells_of_replays():
    _, ours = pair()
    for i in range(3):
        usual_step(ours, i)
    report = str(hotops.explain(ours, images()))
    assert "Graphs that replay: 1 of 1." in report
    assert "2 of 3 calls to a graph were replays" in report
    assert report.count("stem.2") == 1
    assert "replay" not in str(hotops.explain(hotops.accelerate(ours), images()))


def test_without_a_gpu_it_runs_plainly(monkeypatch, replays):
    monkeypatch.setattr(graphs, "has_graphs", lambda device: False)
    stock, ours = pair()
    assert_same_training(stock, ours, usual_step)
    assert not replays
    assert "it does not run on a GPU" in str(hotops.explain(ours, images()))


@pytest.mark.parametrize("captures", [0, 1])
def test_without_room_it_runs_plainly(captures, monkeypatch):
    answers = iter([True] * captures)
    monkeypatch.setattr(graphs.Arena, "leaves_room", lambda self: next(answers, False))
    stock, ours = pair()
    assert_same_training(stock, ours, usual_step)
    assert not recordings(ours)
    assert "too little of the GPU's memory" in str(hotops.explain(ours, images()))


def test_surplus_recordings_are_freed(monkeypatch):
    monkeypatch.setattr(shelf, "MEMORY", 10)
    _, ours = pair()
    sum(ours(images(grad=True)).sum() for _ in range(5)).backward()
    assert len(recordings(ours)) == 4
    for i in range(12):
        usual_step(ours, i)
    assert len(recordings(ours)) == 1


def test_recordings_are_bounded_and_make_way(monkeypatch):
    monkeypatch.setattr(shelf, "MEMORY", 100)
    stock, ours = (each.eval().requires_grad_(False) for each in pair())
    for batch in [*range(2, 20)] * 3:
        x = images(batch, 3, 8, 8)
        assert_close(ours(x), stock(x))
    assert (
        max(Counter(key.segment for key, kind in kinds(ours).items() for _ in kind.recordings).values())
        == shelf.MAX_RECORDINGS
    )
    for _ in range(120):
        ours(images(30, 3, 8, 8))
    assert len(recordings(ours)) == len(kinds(ours)) == 1


@pytest.mark.parametrize("end", [hotops.restore, hotops.accelerate, nn.Module.double, None])
def test_recordings_are_freed(end):
    _, ours = pair()
    for i in range(3):
        usual_step(ours, i)
    recording = weakref.ref(*recordings(ours))
    if end:
        end(ours)
    else:
        del ours
        gc.collect()
    assert recording() is None


def test_copies_replay_on_their_own(replays):
    _, ours = pair(Net())
    for i in range(3):
        usual_step(ours, i)
    torch.save(ours, file := io.BytesIO())
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        replays.clear()
        assert_same_training(hotops.restore(copy.deepcopy(ours)), twin, usual_step)
        assert len(replays) == 7


def test_threads(replays):
    stock, ours = (each.eval().requires_grad_(False) for each in pair())
    inputs, outputs = [images() for _ in range(12)], {}

    def work(share):
        with hotops.backend("torch"):
            outputs.update({i: ours(inputs[i]) for i in share})

    work(range(2))
    threads = [threading.Thread(target=work, args=(range(start, 12, 3),)) for start in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_close([outputs[i] for i in range(12)], list(map(stock, inputs)))
    assert len(replays) == 13


def test_inside_a_checkpoint():
    def step(model, i):
        y = checkpoint(model, images(grad=True), use_reentrant=i % 2 == 0)
        y.sum().backward()
        return y

    assert_same_training(*pair(), step)


def test_graphs_must_be_a_bool():
    with pytest.raises(TypeError, match="graphs must be True or False"):
        hotops.accelerate(Net(), graphs="yes")


@needs_gpu
def test_a_replay_runs_the_kernels_and_launches_none(launches):
    _, ours = pair(Net())
    for i in range(4):
        launches.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            usual_step(ours, i)
            torch.cuda.synchronize()
    assert not launches
    assert {"patch_forward", "forward_by_columns", "backward_by_columns"} <= {each.name for each in profile.events()}


@needs_gpu
def test_memory_stays_flat_and_is_given_back():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    _, ours = pair()
    usual_step(ours, 0, batch=65536)
    before, readings = reserved(), set()
    for i in range(50):
        usual_step(ours, i, batch=65536)
        readings |= {torch.cuda.memory_allocated()} if i > 3 else set()
    assert len(readings) == 1
    assert reserved() > before + (100 << 20)
    hotops.restore(ours)
    assert reserved() <= before + (40 << 20)


@needs_gpu
def test_inside_the_programs_own_graph():
    stock, ours = (each.eval().requires_grad_(False) for each in pair())
    x, graph = images(), torch.cuda.CUDAGraph()
    for _ in range(3):
        ours(x)
    with torch.cuda.graph(graph):
        y = ours(x)
    x.normal_()
    graph.replay()
    assert_close(y, stock(x))
