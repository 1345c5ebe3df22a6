"""The tuner on hotops' own operators."""

import copy
import json
import threading

import pytest
import torch

import hotops
import hotops.functional as H
from hotops.ops.core.contract import BY_NAME
from hotops.ops.core.suites import Maker, suites
from hotops.ops.norm import BATCH_NORM
from hotops.ops.pool import MAX_POOL2D
from hotops.report.check.summary import is_for_everyone
from hotops.runtime import machine
from hotops.tuner import choosing, results, state
from hotops.tuner.checking import Checker
from hotops.tuner.limits import Deadline, Limits
from hotops.tuner.results_file import ResultsFile
from hotops.tuner.task import Task
from hotops.tuner.trial import Trial
from tests.sampling import EVERYTHING
from tests.support import DEVICE, Net, assert_close, assert_same_step, images, needs_gpu, python, twins
from tests.tuner.support import entries, slowly


@pytest.fixture(autouse=True)
def _short_races(monkeypatch):
    monkeypatch.setenv("PYTORCH_TUNABLEOP_MAX_TUNING_ITERATIONS", "3")


def pool_arguments(x):
    return x, 3, 2, 1, 1, False, False


def reasons(model, x):
    return [(call["runs"], call["reason"]) for call in json.loads(hotops.explain(model, x).to_json())["calls"]]


def test_tuning_a_model_changes_its_choices_and_nothing_else(results_path, launches):
    stock, model = twins(Net())
    x = images()
    before = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()

    report = json.loads(hotops.tune(model, x, gain=2.0).to_json())

    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert [each["status"] for each in report["problems"]] == ["tuned"] * 3
    assert [each["skipped"] for each in report["problems"]] == [{}] * 3
    assert sorted(map(len, (each["microseconds"] for each in entries(results_path)))) == [
        4 if DEVICE.type == "cpu" else 3,
        4,
        4,
    ]
    assert {"partial_moments", "combine_gradient_sums", "patch_backward"} <= set(launches)
    assert sorted(reasons(model, x)) == sorted((each["choice"], "tuned") for each in entries(results_path))
    assert_same_step(stock, model, x)


def test_a_step_that_tunes_is_an_ordinary_step(results_path):
    with hotops.tuning():
        assert_same_step(*twins(Net()), images())
    assert len(entries(results_path)) == 3


@pytest.mark.parametrize("look", [hotops.tune, hotops.explain])
def test_a_model_that_cannot_be_wholly_copied_keeps_its_statistics(look):
    class Awkward(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lock, self.norm = threading.Lock(), torch.nn.BatchNorm2d(3)
            self.op = hotops.TunableOp("closure", {"a": lambda x: self.norm(x), "b": lambda x: self.norm(x)})

        def forward(self, x):
            return self.op(x)

    model = Awkward().to(DEVICE)
    assert "Awkward" in str(look(model, images()))
    assert model.norm.num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("look", [hotops.tune, hotops.explain])
def test_a_scripted_child_keeps_its_statistics(look):
    child = torch.jit.script(torch.nn.BatchNorm2d(3).to(DEVICE))
    mean = child.running_mean
    assert "Sequential" in str(look(torch.nn.Sequential(child), images()))
    assert (child.num_batches_tracked, child.running_mean.data_ptr()) == (0, mean.data_ptr())


def test_a_model_with_nothing_to_choose_says_why():
    report = hotops.tune(Net().to(DEVICE, torch.float64), images(dtype=torch.float64))
    assert "2 of the calls to batch_norm: there is no kernel for torch.float64" in str(report)


def test_capture_stops_when_the_budget_is_spent(monkeypatch):
    steps = iter(range(100, -(10**6), -1))
    monkeypatch.setattr(Deadline, "left", property(lambda _: next(steps)))
    stock, model = twins(Net())
    assert "too short for the model to run once" in str(hotops.tune(model, images()))
    assert_same_step(stock, model, images())


def test_a_stored_choice_runs_at_near_sizes(results_path, launches):
    def run(*shape):
        launches.clear()
        H.batch_norm(images(*shape), None, None, training=True)
        return launches[:1]

    args = images(2, 8, 8, 8), None, None, None, None, True, 0.1, 1e-5, "", None, None, False
    results_path.write_text(Task(BATCH_NORM, args).entry("full", choice="triton-3").line)
    assert run(2, 8, 8, 8) == run(1, 8, 11, 12) == ["partial_moments"]
    with hotops.backend("triton"):
        assert run(2, 8, 8, 8) == ["partial_moments"]
        assert run(2, 8, 3, 3) == run(2, 16, 8, 8) == ["forward_by_columns"]


@pytest.mark.parametrize("suite", [suite for suite in suites() if suite.cases], ids=lambda suite: suite.operator.name)
def test_every_candidate_passes_the_tuners_check(suite, launches):
    cases = [case for case in suite.cases if case.cross_compile] or suite.cases[-1:]
    for case in cases if EVERYTHING or DEVICE.type == "cuda" else cases[:1]:
        trial = Trial(Task(suite.operator, case.build(Maker(DEVICE, case.dtypes[0]))), Limits())
        assert {name: trial.fault(name, Deadline()) for name in trial.candidates} == dict.fromkeys(trial.candidates)
    assert launches


@pytest.mark.parametrize("frozen", ["mean", "variance"])
def test_the_check_sees_a_missing_term_of_backward_in_bf16(frozen):
    def careless(x, *_):
        wide = x.float()
        statistics = {"mean": wide.mean((0, 2, 3), keepdim=True), "variance": wide.var((0, 2, 3), False, keepdim=True)}
        statistics[frozen] = statistics[frozen].detach()
        return ((wide - statistics["mean"]) * statistics["variance"].rsqrt()).to(x.dtype)

    x = images(8, 4, 64, 64, dtype=torch.bfloat16, grad=True)
    trial = Trial(Task(BATCH_NORM, (x, None, None, None, None, True, 0.1, 1e-5, "", None, None, False)), Limits())
    trial.candidates |= {"careless": careless, "idle": lambda x, *_: x * 1}
    assert "gradient 0" in trial.fault("careless", Deadline())
    assert "output 0" in trial.fault("idle", Deadline())


def test_a_gradient_that_overflows_fp16_is_no_fault():
    x, bias = images(2, 2, 2, 2, dtype=torch.float16), torch.ones(2, device=DEVICE).half().requires_grad_()
    args = x, None, None, torch.ones_like(bias), bias, True, 0.1, 1e-5, "", None, None, False
    reference, grads = Checker(BATCH_NORM.reference, BATCH_NORM.reference), [torch.full_like(x, 6e4)]
    assert reference.fault(BATCH_NORM, args, grads) is None


def test_pytorch_has_no_exemption():
    def wrong_unless_contiguous(x, *rest):
        y = MAX_POOL2D.reference(x, *rest)
        return y if x.is_contiguous() else y.detach() + (y - y.detach()) / 2

    x = images(grad=True)
    reference = Checker(wrong_unless_contiguous, wrong_unless_contiguous)
    args, grads = pool_arguments(x), [images(2, 3, 4, 4)]
    assert "gradient 0 has a relative error of 0.5" in reference.fault(wrong_unless_contiguous, args, grads)
    assert reference.fault(MAX_POOL2D.reference, args, grads) is None


def current_revisions():
    assert suites()  # which defines every operator
    return {operator.name: operator.revision for operator in BY_NAME.values() if hasattr(operator, "version")}


def test_no_shipped_result_is_stale():
    revisions = current_revisions()
    paths = list(results.SHIPPED.glob("*.jsonl"))
    assert paths
    for path in paths:
        file = ResultsFile(path)
        file.refresh()
        assert all(entry.revision == revisions[entry.operator] for entry in file.index), "run scripts/ship_results.py"
        assert all(f"({path.stem} x " in entry.device and entry.search == "full" for entry in file.index)
        assert not file.index.faults
        assert all(map(is_for_everyone, file.index))


@needs_gpu
def test_a_measured_gpu_has_shipped_results_for_every_folder():
    if machine.architecture(DEVICE) not in choosing.MEASURED:
        pytest.skip("the rules have not been measured on this family of GPUs")
    shipped = results.shipped_results(DEVICE)
    assert suites()  # which defines every operator
    folders = {name: type(operator).__module__.split(".")[2] for name, operator in BY_NAME.items()}
    assert {folders[entry.operator] for entry in shipped} == set(folders.values()), "run scripts/ship_results.py"


@pytest.fixture
def new_family(monkeypatch, tmp_path):
    """Makes this device a GPU for which nothing is shipped. Returns where its results would be."""
    machine.device_name(DEVICE)
    monkeypatch.setattr(machine, "architecture", lambda _: "gfx0")
    monkeypatch.setattr(results, "SHIPPED", tmp_path)
    monkeypatch.setattr(MAX_POOL2D, "proven", set())
    results.shipped_results.cache_clear()
    yield tmp_path / "gfx0.jsonl"
    results.shipped_results.cache_clear()


@pytest.fixture
def alter_pool(monkeypatch):
    def alter(name, change):
        def candidates(problem):
            found = original(problem)
            return found | {name: change(found[name])}

        original = MAX_POOL2D.candidates
        monkeypatch.setattr(MAX_POOL2D, "candidates", candidates)

    return alter


def test_the_users_result_comes_before_the_shipped_one(new_family, results_path):
    args = pool_arguments(images())
    task = Task(MAX_POOL2D, args)
    new_family.write_text(task.entry("full", choice="torch").line)
    assert MAX_POOL2D.choose(args)[:2] == ("torch", "shipped for this GPU")
    assert not results_path.exists()
    assert MAX_POOL2D.choose(pool_arguments(images(2, 5, 8, 8))).reason == "raced briefly"
    results_path.write_text(task.entry("full", choice="triton").line)
    state.reconsider_choices()
    assert MAX_POOL2D.choose(args)[:2] == ("triton", "tuned")


def test_a_measured_family_follows_the_rules(new_family, results_path, monkeypatch):
    monkeypatch.setattr(choosing, "MEASURED", {"gfx0": choosing.facts(DEVICE).processors})
    assert MAX_POOL2D.choose(pool_arguments(images()))[:2] == ("triton", "the default rule")
    assert not results_path.exists()


@pytest.mark.parametrize(("slow", "winner"), [("triton", "torch"), ("torch", "triton")])
def test_on_a_new_family_the_first_use_races_pytorch(slow, winner, new_family, alter_pool, results_path, monkeypatch):
    alter_pool(slow, lambda run: slowly(run, 0.4))
    assert MAX_POOL2D.choose(pool_arguments(images()))[:2] == (winner, "raced briefly")
    assert [each["search"] for each in entries(results_path)] == ["brief"]
    monkeypatch.setattr(choosing, "trial", None)
    assert MAX_POOL2D.choose(pool_arguments(images(2, 3, 8, 9))).name == winner


@pytest.mark.filterwarnings("ignore:hotops")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("fault", [lambda run: lambda *args: MAX_POOL2D.reference(*args) * 1.5, lambda run: None])
def test_on_a_new_family_a_faulty_kernel_never_answers(fault, deterministic, new_family, alter_pool, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    alter_pool("triton", fault)
    alter_pool("torch", lambda run: slowly(run, 0.01))
    x = images(grad=True)
    assert_close(H.max_pool2d(x, 3, 2, 1), torch.max_pool2d(x, 3, 2, 1))


def test_deterministic_mode_checks_but_does_not_race(new_family, alter_pool, results_path, launches, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    alter_pool("triton", slowly)
    assert MAX_POOL2D.choose(pool_arguments(images())).name == "triton"
    assert (set(launches), results_path.exists()) == ({"patch_forward"}, False)


def test_capture_neither_tunes_nor_runs_an_unchecked_kernel(new_family, results_path, monkeypatch, launches):
    args = pool_arguments(images())
    with hotops.tuning():
        with monkeypatch.context() as captured:
            captured.setattr(state, "capturing", lambda: True)
            assert (MAX_POOL2D.choose(args).name, launches, results_path.exists()) == ("torch", [], False)
        assert MAX_POOL2D.choose(args).reason == "tuned"


def test_kernels_compile_in_parallel_and_once_each(tmp_path):
    script = """
import torch, triton
from tests.ops.cross_compile import pretend
pretend("sm_90")
from hotops.ops.norm.cases import SUITES
SUITE = SUITES[0]
from hotops.ops.core.suites import Maker
from hotops.runtime import compiling, machine
from hotops.tuner.task import Task
from hotops.tuner.trial import compile_jobs

def jobs():
    found = {}
    for case in SUITE.workloads[2:4]:
        task = Task(SUITE.operator, case.build(Maker("cpu", torch.bfloat16, max_batch=2)))
        compile_jobs(task, ["triton-2"], found)
    return found

hits, machine.cores = [], lambda: 4
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
compiling.compile_all(first := jobs(), timeout=None)
print(len(first), len(jobs()), hits == [True] * 4)
"""
    run = python("-c", script, CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=str(tmp_path))
    assert run.stdout.split() == ["4", "0", "True"], run.stderr
