"""A model's layer norms get kernels, which write 16 bits where nothing but autocast's cast would read the 32."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.ops.layer_norm.candidates import LayerNorm
from hotops.ops.layer_norm.plan import MAX_WIDTH
from hotops.rewrite import inductor, layout
from hotops.rewrite.patterns import layer_norm
from tests.ops.normalizing import widening_autocast
from tests.support import DEVICE, assert_as_accurate_in_float16, assert_same_step, images, twins

pytestmark = pytest.mark.filterwarnings("error:hotops")

FP16, FP32 = torch.float16, torch.float32


@pytest.fixture
def written(monkeypatch):
    """The dtypes of the kernel's outputs so far. Short calls get it too."""
    dtypes, forward = [], LayerNorm.forward

    def spy(self, *operands):
        dtypes.append(self.problem.output_dtype)
        return forward(self, *operands)

    monkeypatch.setattr(LayerNorm, "forward", spy)
    with hotops.backend("triton"):
        yield dtypes


class Normed(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.norm, self.linear, self.conv, self.rest = nn.LayerNorm(8), nn.Linear(8, 8), nn.Conv2d(8, 8, 2), rest
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        return self.rest(self, self.norm(x))


def step(model, x, autocast=True):
    x = x.detach().to(next(model.parameters()).dtype).requires_grad_()
    with torch.autocast(DEVICE.type, FP16, enabled=autocast):
        outputs = model(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum(each.to(x.dtype).sin().sum() for each in outputs).backward()
    # On an axis of size 1, a weight's gradient keeps the weight's stride, where cuDNN's follows the input.
    return [*outputs, x.grad, *(each.grad.squeeze() for each in model.parameters() if each.grad is not None)]


def outside_autocast(m, y):
    with torch.autocast(DEVICE.type, enabled=False):
        return m.linear(y)


def in_its_own_autocast(m, y):
    with torch.autocast(DEVICE.type, FP16):
        return m.linear(y)


READERS = {
    "linear": (lambda m, y: m.linear(y), FP16),
    "convolution": (lambda m, y: m.conv(y.permute(0, 3, 1, 2)), FP16),
    "flattened": (lambda m, y: m.linear(y.transpose(1, 2).reshape(y.size(0), -1, 8)), FP16),
    "returned": (lambda m, y: y, FP32),
    "returned as a view": (lambda m, y: (m.linear(v := y.flatten(0, 1)), v), FP32),
    "residual": (lambda m, y: m.linear(y) + y, FP32),
    "two products": (lambda m, y: m.linear(y) + m.linear(y), FP32),
    "both operands": (lambda m, y: F.linear(v := y.view(-1, 8), v), FP32),
    "overwritten": (lambda m, y: m.linear(y.mul_(3)), FP32),
    "sliced": (lambda m, y: m.linear(y[:, 1]), FP32),
    "outside autocast": (outside_autocast, FP32),
}


@pytest.mark.parametrize(("rest", "dtype"), READERS.values(), ids=READERS)
def test_the_output_is_rounded_only_where_nothing_can_tell(rest, dtype, written):
    model, x = Normed(rest).to(DEVICE), torch.randn(2, 3, 4, 8, device=DEVICE)
    models = copy.deepcopy(model).double(), hotops.accelerate(copy.deepcopy(model)), model
    assert_as_accurate_in_float16(*(step(each, x) for each in models))
    assert written == [dtype]


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_rounding_early_changes_no_bit(backend, written, monkeypatch):
    """The kernels' backward is compiled for its gradient's dtype, and so may add in another order."""
    model, x = Normed(in_its_own_autocast).to(DEVICE), torch.randn(2, 3, 4, 8, device=DEVICE)
    with hotops.backend(backend):
        early = step(hotops.accelerate(copy.deepcopy(model)), x, autocast=False)
        monkeypatch.setattr(layer_norm, "rounded_to", lambda _: None)
        late = step(hotops.accelerate(model), x, autocast=False)
    assert written == ([FP16, FP32] if backend == "triton" else [])
    exact = slice(1 if backend == "triton" else None)
    torch.testing.assert_close(early[exact], late[exact], rtol=0, atol=0)
    torch.testing.assert_close(early, late)


class OverwritesItsInput(Normed):
    def forward(self, x):
        x = self.linear(x)
        x += self.linear(self.norm(x))
        return x


@pytest.mark.parametrize(
    "run", [lambda m, x: m(x), partial(checkpoint, use_reentrant=False)], ids=["plain", "recomputed"]
)
def test_under_autocast_the_input_may_be_overwritten(run, written):
    model, x = OverwritesItsInput(None).to(DEVICE), torch.randn(6, 8, device=DEVICE, requires_grad=True)

    def gradients(model):
        with widening_autocast():
            return torch.autograd.grad(run(model, x).float().sin().sum(), (x, model.norm.weight))

    for ours, stock in zip(gradients(hotops.accelerate(copy.deepcopy(model))), gradients(model), strict=True):
        assert (ours - stock).norm() < 4 * torch.finfo(FP16).eps * stock.norm()
    assert set(written) == {FP16}


def test_each_mode_has_its_own_dtype(written):
    model, x = hotops.accelerate(Normed(READERS["two products"][0]).to(DEVICE)), torch.randn(3, 8, device=DEVICE)
    for dtype in (FP16, None, torch.bfloat16):
        with torch.no_grad(), torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
            model(x)
    assert written == [FP16, FP32, torch.bfloat16]


def test_a_hook_sees_float32(written):
    model, seen = hotops.accelerate(Normed(READERS["linear"][0]).to(DEVICE)), []
    step(model, x := torch.randn(3, 8, device=DEVICE))
    model.norm.register_forward_hook(lambda module, args, output: seen.append(output))
    step(model, x)
    assert written == [FP16, FP32]
    assert seen[0].dtype is FP32


def test_inside_a_checkpoint(written):
    def rest(m, y):
        return checkpoint(lambda y: m.linear(m.norm(y)), y, use_reentrant=False)

    model, x = Normed(rest).to(DEVICE), torch.randn(3, 8, device=DEVICE)
    models = copy.deepcopy(model).double(), hotops.accelerate(copy.deepcopy(model)), model
    assert_as_accurate_in_float16(*(step(each, x) for each in models))
    assert written == [FP32, FP16, FP16]


def test_changing_sizes_and_other_spellings(written):
    stock, ours = twins(Normed(lambda m, y: torch.layer_norm(y, y.shape[-2:], eps=0.5)))
    for length in (2, 3, 5):
        assert_same_step(stock, ours, torch.randn(2, length, 8, device=DEVICE))
    assert written == [FP32] * 6


def test_a_norm_without_a_kernel_does_not_shut_the_model_out(written):
    assert_same_step(*twins(nn.LayerNorm(MAX_WIDTH + 1)), torch.randn(2, MAX_WIDTH + 1, device=DEVICE))
    assert not written


def test_inductor_keeps_its_layer_norms(written):
    model = Normed(lambda m, y: hotops.functional.layer_norm(y, (8,))).to(DEVICE)
    targets = []

    def backend(module, _):
        targets.extend(node.target for node in inductor.rewrite(module).graph.nodes)
        return module

    torch.compile(model, backend=backend)(torch.randn(3, 8, device=DEVICE))
    assert targets.count(F.layer_norm) == 2
    assert not written


def torchvisions():
    convnext = pytest.importorskip("torchvision.models.convnext")
    stages = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return convnext.ConvNeXt(stages, layer_scale=1.0, num_classes=4), [FP16] * 4


def timms():
    convnext = pytest.importorskip("timm.models.convnext")
    model = convnext.ConvNeXt(depths=(0, 0, 0, 1), dims=(8, 8, 8, 16), ls_init_value=1.0, num_classes=4)
    return model, [FP16] * 5


@pytest.mark.grid(on="cpu")
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("make", [torchvisions, timms])
def test_convnext(make, memory_format, written, monkeypatch):
    monkeypatch.setattr(layout, "_is_faster_turned", lambda _: True)
    model, dtypes = make()
    model, x = model.to(DEVICE, memory_format=memory_format), images(2, 3, 32, 32)
    models = copy.deepcopy(model).double(), hotops.accelerate(copy.deepcopy(model)), model
    assert_as_accurate_in_float16(*(step(each, x.contiguous(memory_format=memory_format)) for each in models))
    assert written == [FP32 if DEVICE.type == "cuda" else FP16, *dtypes]  # the stem's: only a GPU's autocast widens it
