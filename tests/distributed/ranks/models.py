"""Accelerated models with `nn.SyncBatchNorm` on two ranks, against one process with the joined batch in float64."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotops
from hotops.ops.norm.reference import Call
from hotops.ops.norm.sync import SYNC_BATCH_NORM
from hotops.rewrite import layout
from hotops.rewrite.patterns.batch_norm import norms
from tests.distributed.support import (
    FORMATS,
    SYNC_BACKWARD,
    SYNC_FORWARD,
    ResNet,
    gradients,
    loss_of,
    mine,
    own_images,
    resnet,
    summed,
)
from tests.support import DEVICE, STEM_BACKWARD, STEM_FORWARD, assert_close

pytestmark = pytest.mark.filterwarnings("error:hotops")

synchronize = nn.SyncBatchNorm.convert_sync_batchnorm
STOCK_FORWARD = nn.SyncBatchNorm.forward.__code__
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter truncates to bfloat16
STEP = SYNC_FORWARD * ResNet.NORMS + SYNC_BACKWARD * ResNet.NORMS


def widened(model):
    return copy.deepcopy(model).to("cpu", torch.float64)


def step(model, x, autocast=False):
    model.zero_grad()
    with torch.autocast(x.device.type, HALF, enabled=autocast):
        y = model(x)
    loss_of(y).backward()
    return y


def assert_step_matches(ours, exact, sizes=(3, 2), layout="channels-last"):
    x = torch.randn(sum(sizes), 3, 8, 8).contiguous(memory_format=FORMATS[layout])
    x[: sizes[0]] += 1
    expected, y = step(exact, x.double()), step(ours, mine(x, sizes).to(DEVICE))
    assert_close(list(map(summed, gradients(ours))), gradients(exact))
    assert_close(y.cpu().double(), mine(expected, sizes))
    assert_close([each.cpu().double() for each in ours.buffers()], [each.double() for each in exact.buffers()])
    assert y.is_contiguous(memory_format=FORMATS[layout]) or not len(y)


def fusions(graph):
    calls = [Call(*norm.args[: len(Call._fields)]) for norm in norms(graph)]
    return [call.suffix + ", counted" * (call.batches is not None) + ", forked" * call.fork for call in calls]


@pytest.mark.parametrize(("form", "converts_first"), [("channels-last", True), ("contiguous", False)])
def test_one_graph_of_fused_norms(form, converts_first, graphs, launches, collectives):
    model = resnet(form)
    exact = widened(model)
    ours = hotops.accelerate(synchronize(model)) if converts_first else synchronize(hotops.accelerate(model))
    assert_step_matches(ours, exact, layout=form)

    (graph,) = graphs
    assert {node.target for node in norms(graph)} == {SYNC_BATCH_NORM}
    # The shortcut's norm takes the sum, so that the collectives keep their order.
    assert fusions(graph) == ["+relu, counted, forked", ", counted", "+add+relu, counted, forked", "+add+relu, counted"]
    assert any(node.target is layout.turned for node in graph.nodes) == (form == "contiguous")
    assert launches == STEP
    names = [name for name, _, dtype in collectives if dtype is torch.float32]
    assert names == ["all_gather"] * ResNet.NORMS + ["all_reduce"] * ResNet.NORMS


@pytest.mark.grid(on="cpu", facets=lambda form: ["autocast"])
@pytest.mark.parametrize("form", FORMATS)
def test_autocast_is_as_accurate_as_one_stock_process(form, launches):
    stock, sizes = resnet(form), (5, 3)
    exact, ours = widened(stock), hotops.accelerate(synchronize(copy.deepcopy(stock)))
    x = torch.randn(sum(sizes), 3, 34, 34).contiguous(memory_format=FORMATS[form])
    x[: sizes[0]] += 1

    def results(model, y, add_up=lambda grad: grad):
        groups = [y], map(add_up, gradients(model)), model.buffers()
        return [torch.cat([each.cpu().double().flatten() for each in group]) for group in groups]

    truths = results(exact, mine(step(exact, x.double()), sizes))
    theirs = results(stock, mine(step(stock, x.to(DEVICE), autocast=True), sizes))
    found = results(ours, step(ours, mine(x, sizes).to(DEVICE), autocast=True), summed)
    for name, truth, their, our in zip(("output", "gradients", "buffers"), truths, theirs, found, strict=True):
        assert (our - truth).norm() <= 2 * (their - truth).norm(), name
    # On a GPU, the rule leaves so small a stem to PyTorch.
    assert launches == (STEP if DEVICE.type == "cuda" else STEM_FORWARD + STEP + STEM_BACKWARD)


def small(norm):
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), norm, nn.ReLU()).to(DEVICE, memory_format=torch.channels_last)


def test_batches_that_change_and_run_dry_with_a_cumulative_average(graphs, launches):
    """The ranks trace at different steps."""
    model = small(nn.BatchNorm2d(8, momentum=None))
    exact, ours = widened(model), hotops.accelerate(synchronize(model))
    schedule = (3, 2), (3, 0), (2, 2)
    for sizes in schedule:
        assert_step_matches(ours, exact, sizes)
    assert [fusions(graph) for graph in graphs] == [["+relu, counted"]] * 2
    assert launches == (SYNC_FORWARD + SYNC_BACKWARD) * sum(sizes[dist.get_rank()] > 0 for sizes in schedule)


def test_a_momentum_schedule_and_then_eval(launches, collectives):
    model = small(nn.BatchNorm2d(8))
    exact, ours = widened(model), hotops.accelerate(synchronize(model))
    for exact[1].momentum in (0.5, 0.25):
        ours[1].momentum = exact[1].momentum
        assert_step_matches(ours, exact)
    assert launches == (SYNC_FORWARD + SYNC_BACKWARD) * 2

    del launches[:], collectives[:]
    x = own_images("channels-last")
    with torch.no_grad(), hotops.backend("triton"):
        assert_close(ours.eval()(x).cpu().double(), exact.eval()(x.cpu().double()))
    assert (launches, collectives) == (["normalize"], [])


def test_a_layer_follows_its_process_group(launches, collectives):
    both, alone = dist.new_group([0, 1]), [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model = small(nn.BatchNorm2d(8, momentum=None))
    exact, ours = widened(model), hotops.accelerate(synchronize(model, both))
    assert_step_matches(ours, exact)
    assert launches == SYNC_FORWARD + SYNC_BACKWARD

    ours[1].process_group = dist.new_group([0, 1])
    dist.destroy_process_group(both)
    assert_step_matches(ours, exact)

    ours[1].process_group = alone
    del collectives[:]
    x = own_images("channels-last")
    assert_close(ours(x).cpu().double(), exact(x.cpu().double()))
    assert_close(ours[1].running_var.cpu().double(), exact[1].running_var)
    assert collectives == []


def test_timms_norm_with_an_activation(graphs, launches):
    layers = pytest.importorskip("timm.layers")
    model = small(layers.BatchNormAct2d(8, act_layer=nn.SiLU))[:2]
    assert_step_matches(hotops.accelerate(layers.convert_sync_batchnorm(copy.deepcopy(model))), widened(model))
    assert list(map(fusions, graphs)) == [["+silu, counted"]]
    assert launches == SYNC_FORWARD + SYNC_BACKWARD


def test_a_bare_layer_with_a_cumulative_average():
    """Its own frame is traced, where reading the counter breaks the graph."""
    model = nn.Sequential(small(nn.Identity())[0], nn.BatchNorm2d(8, momentum=None).to(DEVICE))
    exact, ours = widened(model), synchronize(model)
    hotops.accelerate(ours[1])
    for _ in range(2):
        assert_step_matches(ours, exact)


def test_the_cpu_is_refused_as_by_pytorch(monkeypatch):
    warnings.filterwarnings("ignore", "hotops.*it is on the CPU")  # the module's marker would override a marker
    monkeypatch.setattr(nn.SyncBatchNorm.forward, "__code__", STOCK_FORWARD)
    with pytest.raises(ValueError, match="expected input tensor to be on GPU"):
        hotops.accelerate(nn.Sequential(nn.SyncBatchNorm(3)))(torch.randn(2, 3, 4, 4))


def test_checkpointed(launches):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    model = Checkpointed(small(nn.BatchNorm2d(8, track_running_stats=False)))
    exact = widened(model)
    assert_step_matches(hotops.accelerate(synchronize(model)), exact)
    assert launches == SYNC_FORWARD * 2 + SYNC_BACKWARD


@pytest.mark.parametrize("other", ["as written", "torch backend"])
def test_the_other_rank_runs_pytorch(other, launches):
    model, rank = resnet(), dist.get_rank()
    exact, ours = widened(model), synchronize(model)
    with hotops.backend("torch" if rank else "triton"):
        assert_step_matches(ours if rank and other == "as written" else hotops.accelerate(ours), exact)
    assert launches == ([] if rank else STEP)


def test_one_rank_explains_and_the_other_tunes(collectives):
    model, x = synchronize(small(nn.BatchNorm2d(8))), own_images("channels-last")
    before = copy.deepcopy(model.state_dict())
    if dist.get_rank():
        assert "sync_batch_norm: it communicates, so it is not tuned" in str(hotops.tune(model, x))
    else:
        assert "sync_batch_norm+relu" in (report := str(hotops.explain(model, x)))
        assert "kernels run 1 of 1" in report
    assert collectives == []
    assert_close(model.state_dict(), before)


def test_tuning_leaves_it_alone(launches, results_path):
    model = small(nn.BatchNorm2d(8))
    exact = widened(model)
    with hotops.tuning():
        assert_step_matches(hotops.accelerate(synchronize(model)), exact)
    assert launches == SYNC_FORWARD + SYNC_BACKWARD
    assert not results_path.exists() or "batch_norm" not in results_path.read_text()
