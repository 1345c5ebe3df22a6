"""What people do with a model, done to an accelerated one and to its stock twin."""

import copy
import json

import pytest
import torch
from torch import nn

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
