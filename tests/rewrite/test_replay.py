"""Replay. Without a GPU, a stand-in for graph capture serves all but the last few tests."""

import copy
import gc
import io
import re
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.rewrite.model import graph_caches
from hotops.rewrite.replay import cache, forward, segment, stages
from hotops.runtime import arenas
from tests.rewrite import pretend_graphs
from tests.support import DEVICE, Block, Net, assert_close, images, needs_gpu, twins


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """An entry for each forward, and each stage of a backward, that has been replayed."""
    if DEVICE.type != "cuda":
        pretend_graphs.install(monkeypatch)
    seen, run = [], arenas.Arena.run
    monkeypatch.setattr(arenas.Arena, "run", lambda self, steps: (seen.append(None), run(self, steps)))
    with hotops.backend("auto" if DEVICE.type == "cuda" else "torch"):  # the stand-in cannot see kernels
        yield seen


class Classifier(Net):
    def __init__(self, tail=lambda model, y: y):
        super().__init__()
        self.head, self.spare, self.tail = nn.Linear(8, 4), nn.Linear(8, 2), tail

    def forward(self, x, gain=1.0):
        return self.tail(self, self.head(F.dropout(super().forward(x, gain).mean((2, 3)), 0.3, self.training)))


def pair(model=None, graphs=True):
    stock, ours = twins(model or Classifier())
    return stock, hotops.accelerate(ours, graphs=graphs)


either = pytest.mark.parametrize("graphs", [None, True] if DEVICE.type == "cuda" else [None], ids=repr)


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


def recordings(model):
    return graph_caches(model)[0].recordings()


def reasons(model):
    return graph_caches(model)[0].reasons()


@either
def test_training_with_dropout(graphs, replays):
    assert_same_training(*pair(graphs=graphs), usual_step)
    assert len(replays) == 4 + 4  # the first step is plain


WEIGHT_HOOKS = {
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("hook", WEIGHT_HOOKS.values(), ids=WEIGHT_HOOKS)
def test_a_hook_that_computes_a_weight_breaks_no_graph(hook, replays):
    def hooked():
        torch.manual_seed(0)
        shared = hook(nn.Conv2d(4, 4, 3, padding=1))
        return nn.Sequential(hook(nn.Conv2d(3, 4, 3)), nn.ReLU(), shared, nn.ReLU(), shared).to(DEVICE)

    def step(model, i):
        if i == 3:
            with pytest.raises(RuntimeError, match="channels"):
                model(images(2, 5, 8, 8))
        y = model.train(i != 5)(images(2, 3, 8, 8))
        weights = [model[0].weight, model[2].weight]
        weights[0].retain_grad()
        (weights[1].square().sum() + (0 if i == 4 else y.sum())).backward()
        return y, weights, weights[0].grad

    ours = hotops.accelerate(hooked(), graphs=True)
    assert_same_training(hooked(), ours, step, steps=3)
    assert (graph_caches(ours)[0].calls, replays) == (3, [])
    assert segment.HOOKED in str(hotops.explain(ours, images()))

    def inference(model, i):
        with torch.no_grad():
            next(model.parameters()).add_(1)
            return model(images(2, 3, 8, 8)), model[0].weight, model[2].weight

    assert_same_training(hooked(), hotops.accelerate(hooked(), graphs=True), inference, steps=4)
    assert len(replays) == 3
    assert_same_training(hooked(), hotops.accelerate(hooked(), graphs=True), step, steps=7)


@pytest.mark.parametrize("assign", [False, True])
def test_parameters_may_be_swapped(assign, replays, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)

    def step(model, i):
        if i == 3:
            model.load_state_dict({name: each * 2 for name, each in model.state_dict().items()}, assign=assign)
        if i == 5:
            model.to(memory_format=torch.contiguous_format)
        return [each.detach().clone() for each in usual_step(model, i)[:2]]

    seen = []
    for model in pair():
        torch.manual_seed(1)
        seen.append([(step(model, i), [each.grad.clone() for each in model.stem.parameters()]) for i in range(8)])
    assert_close(*seen)
    assert replays


def test_graphs_false_never_records(replays):
    assert_same_training(*pair(graphs=False), usual_step, steps=3)
    assert not replays


def test_by_default_only_what_pays_is_recorded(replays, monkeypatch):
    stock, ours = pair(nn.Conv2d(3, 3, 1), graphs=None)
    assert_same_training(stock, ours, usual_step, steps=3)
    assert (replays, reasons(ours)) == ([], [segment.TOO_SHORT])
    monkeypatch.setattr(segment, "BYTES_A_MICROSECOND", 1e-3)
    stock, ours = pair(graphs=None)
    assert_same_training(stock, ours, usual_step, steps=3)
    assert (replays, reasons(ours)) == ([], [segment.GPU_BOUND])
    assert segment.GPU_BOUND in str(hotops.explain(ours, images()))


def checkpointed_step(model, step):
    checkpoint(model, images(), use_reentrant=False).sum().backward()


def step_that_detects_anomalies(model, step):
    with torch.autograd.set_detect_anomaly(True):
        usual_step(model, step)


@pytest.mark.parametrize(
    ("build", "step", "reasons"),
    [
        (Classifier, usual_step, []),
        (lambda: nn.Conv2d(3, 3, 1), usual_step, [segment.TOO_SHORT]),
        (Classifier, lambda model, step: usual_step(model, 0, 2 + step), [cache.CHANGING]),
        (Classifier, checkpointed_step, [cache.NESTED]),
        (Classifier, step_that_detects_anomalies, ["anomaly detection is on"]),
    ],
)
def test_each_reason_to_run_plainly_is_logged_once(build, step, reasons, monkeypatch, caplog):
    monkeypatch.setenv("HOTOPS_VERBOSE", "1")
    caplog.set_level("INFO", "hotops")
    _, ours = pair(build(), graphs=None)
    for number in range(7):
        step(ours, number)
    assert re.findall("a graph runs plainly: (.*)", caplog.text) == reasons


def test_sizes_that_keep_changing_are_not_recorded(replays):
    _, ours = pair(graphs=None)
    for batch in [*range(2, 9)] * 3:
        usual_step(ours, 0, batch)
    assert (replays, set(reasons(ours))) == ([], {cache.CHANGING})
    for _ in range(9):
        usual_step(ours, 0, 8)
    assert replays


def test_occasional_sizes_are_recorded_as_the_run_can_afford_it(monkeypatch):
    monkeypatch.setattr(cache, "ALLOWANCE", 0.2)
    ours, counts = pair(graphs=None)[1].eval().requires_grad_(False), []
    for _ in range(18):
        for batch in range(2, 8):
            ours(images(batch, 3, 8, 8))
        counts.append(len(recordings(ours)))
    assert (counts[7], counts[8], counts[-1]) == (0, 1, 2)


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
        assert_same_training(hotops.accelerate(stock, graphs=False), ours, step)
    assert len(replays) == 8


def test_gradient_accumulation(replays):
    stock, ours = pair()
    assert_same_training(stock, ours, lambda model, i: [usual_step(model, i) for _ in range(3)], steps=3)
    assert (len(replays), len(recordings(ours))) == (8 + 8, 1)


def test_two_forwards_before_one_backward(replays):
    def step(model, i):
        first, second = model(images()), model(images())
        (first * second).sum().backward()
        return first, second

    stock, ours = pair()
    assert_same_training(stock, ours, step)
    assert (len(replays), len(recordings(ours))) == (8 + 8, 2)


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


def after_usual_steps(step):
    """So that `step` meets a recording that did not expect it."""
    return lambda model, i: (step if i >= 2 else usual_step)(model, i)


def test_backward_twice(replays):
    @after_usual_steps
    def step(model, i):
        loss = model(images(grad=True)).square().sum()
        loss.backward(retain_graph=True)
        model(images())
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()

    assert_same_training(*pair(), step)
    assert len(replays) > 2


def test_retain_graph_on_every_step(replays):
    def step(model, i):
        loss = model(images()).square().sum()
        for _ in range(1 + (i == 3)):
            loss.backward(retain_graph=True)

    assert_same_training(*pair(), step)
    assert len(replays) == 4 + 5


def test_a_gradient_penalty(replays):
    @after_usual_steps
    def step(model, i):
        x = images(grad=True)
        y = model(x)
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        model(images(grad=True))
        (grad.square().sum() + y.sum()).backward()
        return grad, x.grad

    stock, ours = pair()
    assert_same_training(stock, ours, step, steps=7)
    assert len(replays) > 2
    assert reasons(ours) == [cache.IRREGULAR]


def test_an_output_that_the_loss_leaves_out_gives_no_gradient(replays):
    def step(model, i):
        main, spare, index = model(images())
        (main.sum() + spare.sum() if i == 3 else main.sum()).backward()
        return main.relu_(), spare, index

    model = Classifier(lambda model, y: (y + 1, model.spare(y.repeat(1, 2)), y.argmax(1)))
    assert_same_training(*pair(model), step, steps=7)
    assert len(replays) >= 6 + 5 * 2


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
        if i < 3:
            (logits.square().mean() + features.mean() + probed.mean()).backward()
            return features.grad
        (direct,) = torch.autograd.grad(logits.mean(), features, create_graph=True)
        (logits.square().mean() + features.mean() + direct.square().sum()).backward()
        probed.mean().backward()
        return features.grad, direct

    stock, ours = pair(Stages())
    assert_same_training(stock, ours, step)
    assert len(replays) == 4 + 2 * 3


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b = Net(), nn.Conv2d(8, 4, 1), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        features = self.trunk(x)
        return self.a(features).tanh(), self.b(features).tanh()


def descend(parameter):
    with torch.no_grad():
        parameter -= 0.1 * parameter.grad
    parameter.grad = None


def one_head_after_the_other(model, a, b):
    a.sum().backward(retain_graph=True)
    list(map(descend, model.a.parameters()))
    b.sum().backward()


def gradient_of_one_head(model, a, b):
    with pytest.raises(RuntimeError, match="not have been used in the graph"):
        torch.autograd.grad(a.sum(), model.b.weight, retain_graph=True)
    return torch.autograd.grad(a.sum(), model.a.weight), torch.autograd.grad(b.sum(), [*model.trunk.parameters()])


def clipping_in_hooks(model, a, b):
    hooks = [each.register_hook(lambda grad: grad.clamp(-0.1, 0.1)) for each in model.parameters()]
    a.sum().backward()
    [each.remove() for each in hooks]


def stepping_inside_backward(model, a, b):
    hooks = [each.register_post_accumulate_grad_hook(descend) for each in model.parameters()]
    b.square().mean().backward()
    [each.remove() for each in hooks]


@either
@pytest.mark.parametrize("start", [0, 2], ids=["always", "after recording"])
@pytest.mark.parametrize(
    "use", [one_head_after_the_other, gradient_of_one_head, clipping_in_hooks, stepping_inside_backward]
)
def test_two_heads_on_one_trunk(use, start, graphs, replays):
    def step(model, i):
        a, b = model(images())
        return use(model, a, b) if i >= start else (a.mean() + b.mean()).backward()

    assert_same_training(*pair(Heads(), graphs), step, steps=4)
    assert replays or (not start and use in (one_head_after_the_other, gradient_of_one_head))


def test_an_unused_head_does_not_hold_the_arena_and_can_still_be_differentiated():
    def step(model, i):
        a, b = model(images())
        a.sum().backward()
        held.append(b)
        return torch.autograd.grad(held[-2].sum(), model.b.bias) if i == 4 else None

    (stock, ours), held = pair(Heads()), []
    stock.b.weight.requires_grad_(False), ours.b.weight.requires_grad_(False)
    assert_same_training(stock, ours, step)
    assert len(recordings(ours)) == 1


@either
@pytest.mark.parametrize("start", [0, 2], ids=["always", "after recording"])
def test_only_the_gradients_that_are_asked_for_are_computed(start, graphs, replays, monkeypatch):
    def step(model, i):
        x = images(grad=True)
        return torch.autograd.grad(model(x).square().sum(), x) if i >= start else usual_step(model, i)

    stock, ours = pair(graphs=graphs)
    assert_same_training(stock, ours, step, steps=8)
    (recording,) = recordings(ours)
    assert [sum(each.wanted) for each in recording.backwards] == [1]
    assert recording.replays > recording.surprises == 0


@either
def test_gradients_arrive_while_backward_runs_and_with_the_same_bits(graphs, replays, monkeypatch):
    monkeypatch.setattr(stages, "BUCKET_BYTES", 1024)
    _, ours = pair(nn.Sequential(Net(), Block(), Block()), graphs)
    arrivals, grads, x = [], [], images()
    for each in ours.parameters():
        each.register_post_accumulate_grad_hook(lambda _: arrivals.append(len(replays)))
    with torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
        for _ in range(2):
            arrivals.clear()
            ours.zero_grad()
            ours(x).square().sum().backward()
            grads.append([each.grad for each in ours.parameters()])
    assert len(set(arrivals)) >= 3
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_surprise_half_way_through_backward(replays, monkeypatch):
    def step(model, i):
        with torch.autograd.set_detect_anomaly(False):
            hook = model[2].conv.weight.register_hook(lambda _: torch.set_anomaly_enabled(i == 3))
            usual_step(model, i)
            hook.remove()

    monkeypatch.setattr(stages, "BUCKET_BYTES", 1024)
    stock, ours = pair(nn.Sequential(Net(), Block(), Block()))
    assert_same_training(stock, ours, step)
    assert [each.surprises for each in recordings(ours)] == [1]


class Viewing(Classifier):
    def forward(self, x):
        y = super().forward(x)
        return [y, y[:, :2], y[1:].t()], {"x": x[:, 0], "mean": y.mean(0).expand(3, -1), "y": y.detach()}


@either
def test_lists_and_views_of_outputs(graphs, replays):
    def step(model, i):
        x = images(grad=True)
        (y, left, last), named = model(x)
        left.mul_(2)
        (last.square().sum() + named["x"].sum() + named["mean"].sin().sum()).backward()
        assert named["x"].data_ptr() == x.data_ptr()
        return y, last, named, x.grad, named["mean"].stride()

    assert_same_training(*pair(Viewing(), graphs), step)
    assert len(replays) >= 8


@pytest.mark.parametrize(
    "tail",
    [
        lambda model, y: (
            y * y.new_empty(len(y), 1).bernoulli_(0.7) + torch.randn_like(y) * torch.rand(4, device=y.device)
        ),
        lambda model, y: F.dropout1d(y, 0.5) * torch.bernoulli(y.detach().sigmoid()),
        lambda model, y: y * y.new_tensor([1.0, 2, 3, 4]) + torch.tensor(0.5, device=y.device),
        lambda model, y: setattr(model, "features", square := y * y) or square + y,
    ],
    ids=["draws", "draws from data", "constants", "an output that bypasses another"],
)
def test_what_replays(tail, replays):
    stock, ours = pair(Classifier(tail))
    assert_same_training(stock, ours, usual_step)
    assert len(replays) >= 8, reasons(ours)


@needs_gpu
@either
def test_a_kernel_that_keeps_a_computed_operand(graphs, replays):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.time, self.norm = Net(), nn.Linear(3, 8), nn.GroupNorm(2, 8)

        def forward(self, x):
            return F.silu(self.norm(self.net(x) + self.time(x.mean((2, 3)))[:, :, None, None]))

    stock, ours = pair(Shifted(), graphs)
    assert_same_training(stock, ours, usual_step, steps=3)
    assert len(replays) == 4, reasons(ours)


def reshaped_later(model, y):
    row = y[0]
    y.unsqueeze_(0)
    return y, row


def viewed_without_grad(model, y):
    with torch.no_grad():
        flat = y.flatten()
    return y, flat


def split_and_partly_used(model, y):
    box, score = y.split([3, 1], 1)
    return y, box, score.sigmoid()


def best_of_the_best(model, y):
    values, _ = y.topk(3)
    return values, values[:, 0]


@pytest.mark.parametrize("tail", [reshaped_later, viewed_without_grad, split_and_partly_used, best_of_the_best])
def test_awkward_views(tail, replays):
    def step(model, i):
        outputs = model(images())
        sum(each.square().sum() for each in outputs).backward()
        return outputs

    assert_same_training(*pair(Classifier(tail)), step, steps=3)
    assert replays or tail in (reshaped_later, viewed_without_grad)


def test_a_backward_inside_a_backward(replays):
    def step(model, i):
        a, b = model(images())
        if i == 3:
            model.b.weight.register_hook(lambda _: inner.append(torch.autograd.grad(total, first, retain_graph=True)))
        first, total, inner = model.trunk.stem[0].weight, a.sum(), []
        (a.square().sum() + b.square().sum()).backward()
        return inner

    assert_same_training(*pair(Heads()), step, steps=4)
    assert replays


def test_an_expanded_input(replays):
    def step(model, i):
        y = model(images(2, 1, 8, 8).expand(-1, 3, -1, -1))
        y.sum().backward()
        return y

    assert_same_training(*pair(), step)
    assert len(replays) == 8


@either
def test_a_profiler_sees_the_operators(graphs, replays):
    _, ours = pair(graphs=graphs)
    for i in range(3):
        usual_step(ours, i)
    with torch.profiler.profile() as profile:
        usual_step(ours, 3)
    assert {"aten::convolution", "aten::convolution_backward"} <= {each.name for each in profile.events()}
    usual_step(ours, 4)
    assert len(replays) == 6


@either
def test_a_global_switch_is_obeyed(graphs, replays):
    def attend(model, y):
        y = y.repeat(1, 16).view(1, 1, 4, 32)
        return F.scaled_dot_product_attention(y, y, y)

    _, ours = pair(Classifier(attend), graphs)
    for i in range(3):
        usual_step(ours, i)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RuntimeError, match=r"No (available|viable)"):
        ours(images(grad=True))  # it has no float32
    assert len(replays) == 4


@either
def test_a_custom_operator_runs_on_each_call(graphs, replays):
    def step(model, i):
        STATE[:] = [i]
        return usual_step(model, i), list(STATE)

    assert_same_training(*pair(Classifier(lambda model, y: y * stateful(y.detach())), graphs), step)
    assert replays


STATE = []


@torch.library.custom_op("hotops_tests::stateful", mutates_args=())
def stateful(x: torch.Tensor) -> torch.Tensor:
    STATE.append(STATE[0] + 1)
    return torch.full_like(x, STATE[1])


stateful.register_fake(torch.empty_like)


@either
def test_a_sparse_embedding(graphs):
    model = Classifier(lambda model, y: y + model.table(y.argmax(1)))
    model.table = nn.Embedding(4, 4, sparse=True)
    grads = []
    for each in pair(model, graphs):
        torch.manual_seed(1)
        for _ in range(4):
            each(images()).sum().backward()
        grads.append(each.table.weight.grad)
    assert grads[1].is_sparse
    assert_close(grads[1].to_dense(), grads[0].to_dense())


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
    ours(images(2, 8, 4, 4, grad=True) * 1)
    for _ in range(11):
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

    monkeypatch.setattr(forward.Forward, "call_function", failing)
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
    assert len(replays) <= 8
    assert cache.CHANGING in str(hotops.explain(ours, images()))


def test_parameters_that_are_detached_anew_for_each_call_are_given_up(replays):
    _, ours = pair(nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), *(nn.Softplus() for _ in range(9))), graphs=None)
    x = images()
    for _ in range(400):
        torch.func.functional_call(ours, {name: each.detach() for name, each in ours.named_parameters()}, x)
    assert len(replays) <= 10  # each recording is replayed about once, and the pauses between them double
    assert cache.CHANGING in reasons(ours)


def test_a_buffer_that_is_replaced_on_each_call_is_explained():
    _, ours = pair()
    for i in range(5):
        ours.stem[2].running_mean = ours.stem[2].running_mean.clone()
        usual_step(ours, i)
    assert cache.CHANGING in str(hotops.explain(ours, images()))


def test_layers_that_share_a_graph_each_replay(replays):
    class Broken(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model = nn.Sequential(*(Broken(8, 8) for _ in range(3)))
    assert_same_training(*pair(model), usual_step, steps=3)
    assert len(replays) == 4 * len(model)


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
        self.rows, self.total = torch.ones(2, 3, device=DEVICE), torch.ones(3, device=DEVICE)

    def forward(self, x):
        self.total.data.add_(x.detach().mean())
        return F.batch_norm(x, self.rows[0], self.rows[1], self.gain, training=True).sin()


@either
def test_writes_to_plain_attributes_are_kept(graphs, replays):
    def step(model, i):
        return usual_step(model, i), model.rows.clone(), model.total.clone()

    assert_same_training(*pair(Tracking(), graphs), step)
    assert replays


class Remembering(Classifier):
    def __init__(self):
        super().__init__()
        self.memory = nn.Buffer(torch.randn(4, 3, 8, 8))

    def forward(self, x):
        self.memory.neg_()
        return super().forward(x)


@either
def test_an_input_that_is_a_view_of_a_buffer_that_forward_writes(graphs, replays):
    def step(model, i):
        y = model(model.memory[:2] if i > 2 else images())
        y.sum().backward()
        return y

    assert_same_training(*pair(Remembering(), graphs), step, steps=6)
    assert len(replays) == 4


class Overwriting(Classifier):
    def forward(self, x):
        x.detach().mul_(2)
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Overwriting, "it overwrites an input"),
        pytest.param(lambda: Classifier(lambda model, y: y * torch.rand(())), "cpu and cuda", marks=needs_gpu),
        pytest.param(lambda: Classifier(lambda model, y: y[:, [1, 0]]), "capture failed", marks=needs_gpu),
    ],
)
def test_what_cannot_be_captured_runs_plainly(model, reason, replays):
    stock, ours = pair(model())
    assert reason in str(hotops.explain(ours, images()))
    assert_same_training(stock, ours, usual_step)
    assert not replays
    assert_same_training(*pair(), usual_step)
    assert replays


def test_explain_tells_of_replays():
    _, ours = pair()
    for i in range(3):
        usual_step(ours, i)
    report = str(hotops.explain(ours, images()))
    assert "Graphs that replay: 1 of 1." in report
    assert "2 of 3 calls to a graph were replays" in report
    assert report.count("stem.2") == 1
    assert "replay" not in str(hotops.explain(hotops.accelerate(ours, graphs=False), images()))


def test_without_a_gpu_it_runs_plainly(monkeypatch, replays):
    monkeypatch.setattr(arenas, "obstacle", lambda device: arenas.NO_GPU)
    stock, ours = pair()
    assert_same_training(stock, ours, usual_step)
    assert not replays
    assert "it does not run on a GPU" in str(hotops.explain(ours, images()))


def test_without_room_it_runs_plainly(monkeypatch):
    monkeypatch.setattr(arenas, "room", lambda device: 0)
    stock, ours = pair()
    assert_same_training(stock, ours, usual_step)
    assert not recordings(ours)
    assert "too little of the GPU's memory" in str(hotops.explain(ours, images()))


def test_recordings_are_bounded_and_make_way(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY", 30)
    monkeypatch.setattr(cache, "MAX_RECORDINGS", 3)
    stock, ours = (each.eval().requires_grad_(False) for each in pair())
    for batch in [*range(2, 9)] * 3:
        x = images(batch, 3, 8, 8)
        assert_close(ours(x), stock(x))
    assert len(recordings(ours)) == 1 + 3  # the first size has a trace of its own
    for _ in range(40):
        ours(images(30, 3, 8, 8))
    assert len(recordings(ours)) == 1


@pytest.mark.parametrize("end", [hotops.restore, lambda model: hotops.accelerate(model, False), nn.Module.double, None])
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
        assert len(replays) == 8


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
    assert len(replays) == 13, (reasons(ours), [each.replays for each in recordings(ours)])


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
