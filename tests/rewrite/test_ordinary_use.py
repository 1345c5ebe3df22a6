"""What people do with a model, done to an accelerated one and to its stock twin."""

import copy
import json
import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.rewrite import backend
from hotops.runtime.launch import Launch
from hotops.tuner import dispatch, operator
from tests.support import (
    DEVICE,
    NET_BACKWARD,
    NET_FORWARD,
    STEM_BACKWARD,
    STEM_FORWARD,
    Net,
    assert_close,
    assert_same_step,
    images,
    twins,
)

pytestmark = [pytest.mark.usefixtures("triton_backend"), pytest.mark.filterwarnings("error:hotops")]

NET_STEP = NET_FORWARD + NET_BACKWARD
NET_EVAL = ["patch_forward", "normalize", "normalize"]


def assert_same(use, stock, ours):
    """Compares what `use(model)` returns, and the gradients and state that it leaves."""
    seen = [(use(model), [each.grad for each in model.parameters()], model.state_dict()) for model in (stock, ours)]
    assert_close(seen[1], seen[0])


def loss(y):
    return y.float().sin().sum()


def test_switching_between_train_and_eval(launches):
    stock, ours = twins(Net())
    for training in (True, False, True, False):
        launches.clear()
        assert_same_step(stock.train(training), ours.train(training), images())
        assert launches[:3] == (NET_FORWARD if training else NET_EVAL)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_then_with_them(mode, training, launches):
    stock, ours = twins(Net().train(training))
    with mode():
        x = images()
        found, expected = ours(x), stock(x)
    assert_close((found, ours.state_dict()), (expected, stock.state_dict()))
    assert (found.requires_grad, found.is_inference()) == (False, expected.is_inference())
    assert launches == (NET_FORWARD if training else NET_EVAL)

    assert_same_step(stock.train(), ours.train(), images())
    assert launches[3:] == NET_STEP


def test_autocast_with_a_grad_scaler(launches):
    x, seen = images(), []
    for model in twins(Net()):
        # The first scale overflows float16, so that step must be skipped.
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**30, backoff_factor=2.0**-20)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.float16):
                y = model(x)
            scaler.scale(y.float().sin().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**10
        seen.append((y, [each.grad for each in model.parameters()], model.state_dict()))
    torch.testing.assert_close(seen[1], seen[0], rtol=5e-3, atol=5e-3)
    assert launches == (STEM_FORWARD + NET_STEP + STEM_BACKWARD) * 2


@pytest.mark.parametrize("graphs", [None, False])
@pytest.mark.parametrize("training", [True, False])
def test_weights_that_change_inside_one_autocast_block_take_effect(training, graphs):
    _, ours = twins(nn.Sequential(Net(), nn.Conv2d(8, 8, 3, groups=8), nn.Linear(1, 4)).train(training))
    hotops.accelerate(ours, graphs=graphs)
    x = images()
    with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, torch.float16):
        before = ours(x)
        ours.load_state_dict({name: each * 2 for name, each in ours.state_dict().items()})
        after = ours(x)
    with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, torch.float16):
        torch.testing.assert_close(after, ours(x), rtol=5e-3, atol=5e-3)
    assert not torch.allclose(before, after, rtol=0.1)


def casts_of(weight, outputs):
    """How many copies of it autocast has made for them."""
    nodes, seen = {each.grad_fn for each in outputs}, set()
    while nodes:
        seen |= nodes
        nodes = {child for node in nodes for child, _ in node.next_functions if child} - seen
    return sum(getattr(child, "variable", None) is weight for node in seen for child, _ in node.next_functions)


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_layer_that_runs_many_times_has_one_cast(max_norm):
    _, ours = twins(nn.Sequential(nn.Embedding(5, 4, max_norm=max_norm), nn.Linear(4, 4)))
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.float16), hotops.backend("torch"):
            outputs = [hotops.accelerate(ours, graphs=False)(torch.arange(2, device=DEVICE)) for _ in range(3)]
        assert casts_of(ours[1].weight, outputs) == 1
        nn.init.normal_(ours[1].weight)


def test_a_step_of_the_optimizer_clears_the_casts_once():
    shared, *blocks = (nn.Sequential(nn.Linear(4, 4, device=DEVICE)) for _ in range(6))
    for _ in range(3):
        x = torch.ones(2, 4, device=DEVICE)
        with torch.autocast(DEVICE.type, torch.float16), hotops.backend("torch"):
            for block in blocks:
                x = shared(hotops.accelerate(block)(x))
        assert casts_of(shared[0].weight, [x]) == 1
        for block in blocks:
            nn.init.normal_(block[0].weight)


def test_gradient_accumulation(launches):
    batches = [images() for _ in range(3)]
    assert_same(lambda model: [loss(model(x)).backward() for x in batches], *twins(Net()))
    assert launches == NET_STEP * 3


def test_two_forwards_before_one_backward(launches):
    first, second = images(), images()
    assert_same(lambda model: loss(model(first) - model(second)).backward(), *twins(Net()))
    assert launches == NET_FORWARD * 2 + NET_BACKWARD * 2


def test_retain_graph(launches):
    def twice(model, x):
        y = model(x)
        y.square().mean().backward(retain_graph=True)
        return y

    assert_same_step(*twins(Net()), images(), twice)
    assert launches == NET_STEP + NET_BACKWARD


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty(training, launches):
    def penalty(model, x):
        (grad,) = torch.autograd.grad(loss(model(x)), x, create_graph=True)
        return (grad.flatten(1).norm(dim=1) - 1).square().mean() / 100

    assert_same_step(*twins(Net().train(training)), images(), penalty)
    assert launches[:3] == (NET_FORWARD if training else NET_EVAL)


def watch_by_module_hooks(layer, seen):
    layer.register_forward_hook(lambda _, __, y: seen.update(activation=y))
    layer.register_full_backward_hook(lambda _, __, grads: seen.update(grad=grads[0]))


def watch_by_tensor_hook(layer, seen):
    def hook(_, __, y):
        seen.update(activation=y)
        y.register_hook(lambda grad: seen.update(grad=grad))

    layer.register_forward_hook(hook)


@pytest.mark.grid(on="cpu")
@pytest.mark.parametrize("hooks_first", [True, False])
@pytest.mark.parametrize(("layer", "norms"), [("block", 2), ("block.conv", 2), ("stem.2", 1)])
@pytest.mark.parametrize("watch", [watch_by_module_hooks, watch_by_tensor_hook])
def test_grad_cam_gives_the_same_map(watch, layer, norms, hooks_first, launches):
    x, maps = images(grad=True), []
    stock = Net().eval().to(DEVICE, memory_format=torch.channels_last)
    for model, prepare in ((stock, lambda model: model), (copy.deepcopy(stock), hotops.accelerate)):
        if not hooks_first:
            prepare(model)(x)
        watch(model.get_submodule(layer), seen := {})
        launches.clear()
        loss(prepare(model)(x)).backward()
        maps.append(((seen["grad"].mean((2, 3), keepdim=True) * seen["activation"]).sum(1).relu(), seen))
    assert maps[0][0].any()
    assert_close(maps[1], maps[0])
    # Such hooks break the graph, which may leave the layers of an nn.Sequential around them to PyTorch.
    assert launches.count("normalize") == launches.count("backward_by_columns") >= norms


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("layer", ["", "0", "0.block"], ids=["its caller", "itself", "a child"])
def test_a_hook_on_a_layers_last_node_sees_pytorchs_node(layer, launches):
    stock, ours = map(nn.Sequential, twins(Net()))
    assert_same_step(stock, ours, images())
    launches.clear()
    seen = []

    def guide(_, grad_inputs, grad_outputs):
        seen.append((grad_inputs, grad_outputs))
        return grad_inputs[0].clamp(min=0), *grad_inputs[1:]

    handles = [model.get_submodule(layer).register_backward_hook(guide) for model in (stock, ours)]
    with pytest.warns(RuntimeWarning, match="runs unaccelerated.*register_full_backward_hook"):
        assert_same_step(stock, ours, images())
    assert_close(*seen)
    for handle in handles:
        handle.remove()
    assert_same_step(stock, ours, images())
    assert launches == NET_STEP


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False).sin()


def hook_last_node(layer):
    return layer.register_backward_hook(lambda *_: None)


def hooked_around(model, x):
    with hook_last_node(model):
        return model(x)


def hooked_in_forward_only(model, x):
    with hook_last_node(model[0].block):
        return model(x)


def hooked_in_backward_only(model, x):
    y = model(x)
    hook_last_node(model[0].block)
    return y


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("call", [hooked_around, hooked_in_forward_only, hooked_in_backward_only])
def test_a_checkpoint_recomputes_as_it_ran_whatever_hooks_have_come_or_gone(call, launches):
    warnings.filterwarnings("ignore", "hotops.*register_backward_hook")  # a mark would lose to the module's
    assert_same_step(*map(Checkpointed, twins(Net())), images(), call)
    assert bool(launches) == (call is hooked_in_backward_only)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_explain_names_a_hook_on_a_layers_last_node():
    model = Net().to(DEVICE)
    hook_last_node(model.block)
    assert re.search("runs unaccelerated.*register_full_backward_hook", str(hotops.explain(model, images())), re.DOTALL)


def freeze_parameters(model):
    model.stem.requires_grad_(False)


def freeze_a_norm(model):
    model.block.norm.eval().requires_grad_(False)


def replace_a_norm(model):
    model.block.norm = nn.BatchNorm2d(8, eps=0.1, device=DEVICE)


def replace_a_norm_by_another_kind(model):
    model.block.norm = nn.GroupNorm(2, 8, device=DEVICE)


def replace_an_activation(model):
    model.stem[3] = nn.SiLU()


def replace_a_parameter(model):
    model.block.norm.weight = nn.Parameter(torch.linspace(-1, 1, 8, device=DEVICE))


def reorder_layers(model):
    model.stem[2], model.stem[3] = model.stem[3], model.stem[2]


@pytest.mark.parametrize(
    ("change", "kernels"),
    [
        (freeze_parameters, NET_FORWARD),
        (freeze_a_norm, [*NET_FORWARD[:2], "normalize"]),
        (replace_a_norm, NET_FORWARD),
        (replace_a_norm_by_another_kind, NET_FORWARD[:2]),
        (replace_an_activation, NET_FORWARD),
        (replace_a_parameter, NET_FORWARD),
        (reorder_layers, NET_FORWARD),
    ],
)
def test_layers_changed_after_the_first_call(change, kernels, launches):
    stock, ours = twins(Net())
    assert_same_step(stock, ours, images())
    change(stock), change(ours)
    launches.clear()
    assert_same_step(stock, ours, images())
    assert launches[: len(kernels)] == kernels
    assert "backward_by_columns" in launches


def test_moving_to_another_dtype_after_the_first_call(launches):
    stock, ours = twins(Net())
    assert_same_step(stock, ours, images())
    x = images(dtype=torch.float16)
    found, expected = ((model.half()(x), model.state_dict()) for model in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3)
    ours.float().load_state_dict(stock.float().state_dict())  # the statistics were rounded apart
    assert_same_step(stock, ours, images())
    assert launches == NET_STEP + STEM_FORWARD + NET_FORWARD + NET_STEP


def test_moving_to_another_layout_after_the_first_call(launches):
    stock, ours = twins(Net())
    for layout in (torch.channels_last, torch.contiguous_format, torch.channels_last):
        launches.clear()
        stock.to(memory_format=layout), ours.to(memory_format=layout)
        assert_same_step(stock, ours, images().contiguous(memory_format=layout))
        assert [each.grad.stride() for each in ours.parameters()] == [each.grad.stride() for each in stock.parameters()]
        assert launches.count("forward_by_columns") == launches.count("backward_by_columns") == 2


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("into_ours", [False, True])
def test_state_dict_both_ways(into_ours, assign, launches):
    stock, ours = twins(Net())[0], twins(Net())[1]
    stock(images()), ours(images())
    source, target = (stock, ours) if into_ours else (ours, stock)
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    assert_same_step(stock, ours, images())
    assert launches == NET_FORWARD + NET_STEP


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export(dynamo, tmp_path, launches):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    stock, ours = twins(nn.Sequential(Net()))  # the older exporter would make `gain` an input
    assert_same_step(stock, ours, images())
    x, path = images(), str(tmp_path / "model.onnx")
    torch.onnx.export(ours.eval(), (images(),), path, input_names=["x"], dynamo=dynamo)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (exported,) = session.run(None, {"x": x.cpu().contiguous().numpy()})
    assert_close(torch.from_numpy(exported).to(DEVICE), stock.eval()(x))
    assert launches == NET_STEP

    assert_close(ours(x), stock(x))
    assert launches == NET_STEP + NET_EVAL


class Branching(Net):
    def forward(self, x):
        y = self.stem(x)
        return self.block(y) if x.mean() > 0 else -y


class Looping(Net):
    def forward(self, x):
        y = self.stem(x)
        for _ in range(int(x.mean().round().item()) + 1):
            y = self.block(y)
        return y


@pytest.mark.parametrize(("model", "blocks"), [(Branching, 1), (Looping, 2)])
def test_data_dependent_control_flow(model, blocks, launches):
    stock, ours = twins(model())
    for mean in (1, -1, 1):
        launches.clear()
        assert_same_step(stock, ours, images() + mean)
        norms = 1 + blocks * (mean > 0)
        assert launches.count("forward_by_columns") == launches.count("backward_by_columns") == norms


class TwoNorms(nn.Module):
    def __init__(self, width, breaks):
        super().__init__()
        self.first, self.second, self.breaks = nn.BatchNorm2d(width), nn.BatchNorm2d(width), breaks

    def forward(self, x):
        y = self.first(x).relu()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.second(y + x).relu()


@pytest.mark.grid
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("widths", [[4] * 20, range(1, 21)], ids=["alike", "different"])
def test_twenty_models_of_one_class(widths, breaks, launches):
    pairs = [twins(TwoNorms(width, breaks)) for width in widths]
    for width, (stock, ours) in zip(widths, pairs, strict=True):
        x = images(2, width, 2, 2)
        assert_close((ours(x), ours.state_dict()), (stock(x), stock.state_dict()))
    assert launches == ["forward_by_columns"] * 40


def test_timms_forward_features(launches):
    resnet = pytest.importorskip("timm.models.resnet")
    model = resnet.ResNet(
        resnet.BasicBlock, (1,) * 4, channels=(8,) * 4, stem_type="deep", stem_width=4, zero_init_last=False
    )
    stock, ours = twins(model.eval())  # its last maps have too few values for statistics
    assert_same_step(stock, ours, images(1, 3, 16, 16), lambda model, x: model.forward_features(x))
    assert launches.count("normalize") == sum(isinstance(each, nn.BatchNorm2d) for each in stock.modules())


@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm2d(8), nn.LazyBatchNorm2d], ids=["convolution", "norm too"])
def test_a_lazy_module_is_explained_and_stays_lazy(norm, launches):
    def lazy():
        return nn.Sequential(nn.LazyConv2d(8, 3, bias=False), norm(), nn.ReLU()).to(DEVICE)

    stock, ours = lazy(), hotops.accelerate(lazy())
    calls = json.loads(hotops.explain(ours, images()).to_json())["calls"]
    assert [(call["layer"], call["operator"]) for call in calls] == [("1", "batch_norm+relu")]
    assert ours[0].has_uninitialized_params()

    for _ in range(2):
        launches.clear()
        assert_same_step(stock, ours, images())
    assert launches == ["forward_by_columns", "backward_by_columns"]


def test_a_cumulative_average_inside_a_sequential(launches):
    model = Net()
    model.stem[2].momentum = None
    stock, ours = twins(model)
    for step in range(4):
        assert_same_step(stock, ours, images() * (step + 1))
    assert launches.count("forward_by_columns") == launches.count("backward_by_columns") == 2 * 4
    assert launches.count("patch_forward") == 4


def test_two_hundred_image_sizes(h200, monkeypatch):
    graphs, kernels, counts = [], set(), []

    def record(self, tensors, *scalars):
        constants = [(name, repr(value)) for name, value in self.fixed.items() if name.isupper()]
        kernels.add((self.kernel.__name__, *constants, *self.options.items()))

    monkeypatch.setattr(backend, "PATTERNS", (*backend.PATTERNS, graphs.append))
    monkeypatch.setattr(Launch, "__call__", record)
    monkeypatch.setattr(dispatch, "MAX_CHOICES", 16)
    operators = [each for reference in operator._operators if (each := reference())]
    for each in operators:
        monkeypatch.setattr(each, "_choices", {})

    # On the CPU everywhere, so that the count does not depend on the GPU.
    ours = hotops.accelerate(Net().to(memory_format=torch.channels_last))
    for size in torch.randperm(100 * 100)[:200].tolist():
        ours(images(2, 3, 200 + size // 100, 200 + size % 100).cpu()).sum().backward()
        counts.append((len(graphs), len(kernels)))
        assert 0 < max(len(each._choices) for each in operators) <= 16
    assert counts[-1] == counts[4]
