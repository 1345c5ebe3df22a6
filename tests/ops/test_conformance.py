"""Every candidate of every operator, on every case that the operator declares, against CPU float64."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from hotops.ops.core.contract import APART
from hotops.ops.core.suites import Maker, suites
from hotops.ops.norm import BATCH_NORM
from hotops.ops.norm.reference import Call
from hotops.ops.norm.sync import KERNELS, SYNC_BATCH_NORM
from hotops.runtime.collectives import ALONE
from hotops.tuner import checking
from hotops.tuner.arguments import differentiable, map_tensors, tensors
from hotops.tuner.limits import Deadline
from hotops.tuner.operator import PYTORCH
from hotops.tuner.task import is_kernel
from tests.ops.conformance import assert_conforms, candidates, in_float64, incoming_gradients, stock_outputs
from tests.support import DEVICE


def combinations(cases=lambda suite: suite.cases, dtypes=lambda case: case.dtypes):
    return [
        pytest.param(suite, case, dtype, name, id=f"{suite.operator.name}-{case.name}-{str(dtype)[6:]}-{name}")
        for suite in suites()
        for case in cases(suite)
        for dtype in dtypes(case)
        for name, run in candidates(suite, case.build(Maker(DEVICE, dtype))).items()
        if not (DEVICE.type == "cpu" and run == suite.operator.reference)  # which is the reference itself
        and name != APART  # whose steps have cases of their own
        and not (name == PYTORCH and is_rough_in_pytorch(suite, case))
    ]


def each_candidate_and_dtype(suite, dtype, name, **_):
    return (suite.operator.name, name), (suite.operator.name, dtype)


def each_case_too(suite, case, dtype, name):
    """A case counts only where a kernel runs it."""
    return *each_candidate_and_dtype(suite, dtype, name), *[(suite.operator.name, case.name)] * is_kernel(name)


def each_layout_too(suite, case, dtype, name, layout):
    return (suite.operator.name, name), (type(suite.operator), is_kernel(name), layout)


def is_rough_in_pytorch(suite, case):
    """Its GPU kernels for contiguous batch norm round more than its CPU's: in bfloat16, each term of a sum."""
    return suite.operator.name.startswith("batch_norm") and ("contiguous" in case.name or "sequences" in case.name)


def second_order(run, args, grads):
    """Differentiates a weighted sum of the gradients, by the arguments and by the incoming gradients."""
    grads = [grad.detach().requires_grad_() for grad in grads]
    first = {
        n: t for n, t in checking.evaluate(run, args, grads, create_graph=True).items() if n.startswith("gradient")
    }
    weights = [(torch.arange(t.numel(), device=t.device) % 7 - 3).view(t.shape) for t in first.values()]
    penalty = sum((t * w).sum() for t, w in zip(first.values(), weights, strict=True))
    wanted = [*differentiable(args).values(), *grads]
    second = torch.autograd.grad(penalty, wanted, allow_unused=True, materialize_grads=True)
    return first | {f"second {i}": each for i, each in enumerate(second)}


@pytest.mark.grid(facets=each_case_too)
@pytest.mark.parametrize(("suite", "case", "dtype", "name"), combinations())
def test_candidate_conforms(suite, case, dtype, name, launches):
    found = assert_conforms(suite, case, dtype, name, incoming_gradients(suite, case, dtype))

    assert bool(launches) == is_kernel(name)
    for i, output in enumerate(stock_outputs(suite, case, dtype)):
        assert found[f"output {i}"].stride() == output.stride()
        assert found[f"output {i}"].requires_grad == output.requires_grad


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        pytest.param(suite, case, id=case.name)
        for suite in suites()
        for case in suite.cases
        if is_rough_in_pytorch(suite, case)
    ],
)
def test_pytorchs_rough_candidates_pass_the_tuners_check(suite, case):
    for dtype in case.dtypes:
        args = case.build(Maker(DEVICE, dtype))
        run = candidates(suite, args)[PYTORCH]
        check = suite.operator.checker(suite.operator.problem(*args), run, DEVICE)
        assert check.fault(run, args, incoming_gradients(suite, case, dtype)) is None


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        pytest.param(suite, case, id=case.name)
        for suite in suites()
        for case in suite.cases
        if suite.operator is BATCH_NORM and Call(*case.build(Maker(DEVICE, case.dtypes[0]))).training
    ],
)
def test_a_synchronised_norm_on_one_rank_is_batch_norm(suite, case, launches):
    def kernels(problem):
        return {KERNELS: lambda *args: SYNC_BATCH_NORM.candidates(problem)[KERNELS](*args, ALONE)}

    alone = SimpleNamespace(
        reference=BATCH_NORM.reference, problem=lambda *args: SYNC_BATCH_NORM.problem(*args, ALONE), candidates=kernels
    )
    grads = incoming_gradients(suite, case, case.dtypes[0])
    assert_conforms(dataclasses.replace(suite, operator=alone), case, case.dtypes[0], KERNELS, grads)
    assert "receive_moments" in launches


def with_gradients(suite):
    return [case for case in suite.cases if differentiable(case.build(Maker(DEVICE, case.dtypes[0])))]


@pytest.mark.grid(facets=each_candidate_and_dtype)
@pytest.mark.parametrize(
    ("suite", "case", "dtype", "name"),
    combinations(with_gradients, lambda case: case.dtypes[:1]),
)
def test_second_order_gradients_conform(suite, case, dtype, name, launches):
    assert_conforms(suite, case, dtype, name, incoming_gradients(suite, case, dtype), second_order)
    assert bool(launches) == is_kernel(name)


def first_with_gradients(suite):
    if suite.table == "gemm":  # whose kernels are cross-compiled through the operators that have no gradients
        return with_gradients(suite)[:1]
    return [case for case in suite.cases if case.cross_compile][:1]


RELAYOUTS = {
    "contiguous": lambda g: g.contiguous(),
    "slice of a cat": lambda g: torch.cat([g[:, :3], g], 1)[:, 3:],
    "expanded": lambda g: g[(slice(1),) * g.dim()].expand_as(g),
    "odd offset": lambda g: g.new_empty(g.numel() + 1).as_strided(g.shape, g.stride(), 1).copy_(g),
}


@pytest.mark.grid(facets=each_layout_too)
@pytest.mark.parametrize("layout", RELAYOUTS)
@pytest.mark.parametrize(
    ("suite", "case", "dtype", "name"),
    combinations(first_with_gradients, lambda case: case.dtypes[:1]),
)
def test_incoming_gradients_may_have_any_strides(suite, case, dtype, name, layout, launches):
    grads = [RELAYOUTS[layout](grad) for grad in incoming_gradients(suite, case, dtype)]
    assert_conforms(suite, case, dtype, name, grads)
    assert bool(launches) == is_kernel(name)


@pytest.mark.parametrize("suite", [suite for suite in suites() if suite.cases], ids=lambda suite: suite.operator.name)
def test_reference_on_the_device_agrees_with_the_cpu(suite):
    case, stock = suite.cases[0], suite.operator.reference
    args, grads = case.build(Maker(DEVICE, torch.float32)), incoming_gradients(suite, case, torch.float32)
    wide = [map_tensors(lambda t: checking.widened(t.cpu()), each) for each in (args, grads)]
    exact = {
        name: value.detach().to(DEVICE) for name, value in checking.evaluate(in_float64(suite.operator), *wide).items()
    }
    victim = next((name for name in exact if name.startswith("gradient")), "output 0")
    spoiled = exact | {victim: exact[victim] * 1.25}

    problem = suite.operator.problem(*case.build(Maker(DEVICE, case.dtypes[0])))
    whole = suite.operator.checker(problem, stock, DEVICE)
    in_chunks = dataclasses.replace(whole, chunk=tensors(args)[0].numel() // 5)
    right, wrong = in_chunks.errors(args, grads, [exact, spoiled], Deadline())

    assert max(map(max, right.values())) < 1e-12
    assert wrong[victim] == pytest.approx([0.25, 0.25] if exact[victim].is_floating_point() else [1, 1])
